/*
 * A shard: one lcore's part of every table, its connections to workers, and the rounds, collectives and calls on them.
 * It reads no clock and starts no thread, except that its stores allocate memory in the background. So a server, a
 * worker or the simulator can host it. Only one thread at a time may use it.
 */
#ifndef PS_SHARD_H
#define PS_SHARD_H

#include "protocol/message.h"
#include "protocol/partition.h"
#include "protocol/parts.h"
#include "store/store.h"
#include "transport/acceptor.h"

struct ps_shard;
struct ps_table;
struct ps_call;

enum ps_shard_role {
	PS_ONLY_COPY, /* The job has no replicas. */
	PS_PRIMARY,
	PS_BACKUP,
};

struct ps_shard_options {
	uint32_t index;
	uint32_t count;
	enum ps_shard_role role; /* At first. */
	uint32_t epoch;          /* Of this copy; see protocol/partition.h. */
	uint32_t worker_count;
	uint32_t worker_capacity;
	uint32_t reader_capacity; /* Readers' ranks follow the workers', from worker_capacity on. */
	bool read_only;           /* It serves checkpoints, so its tables never change. */
	uint32_t credits;         /* For each connection. */
	/* Unless the depth is 0, workers are granted only what lets this many senders fit a receive ring that deep. */
	uint32_t ring_senders;
	uint32_t ring_depth;
	int numa_node;
	uint8_t token[PS_TOKEN_BYTES];
	uint64_t slow_ns;     /* A request that waits this long is told which workers it waits for. */
	uint64_t message_max; /* The largest call, tensor or share of a collective. */
	void *context;
	/* A worker's connection broke some time ago, yet the worker is still in the job and may not have noticed. */
	void (*broken)(void *context, uint32_t rank, const char *why);
	/* A whole call has arrived. The host must pass it to ps_call_answer() or ps_call_refuse(), now or later. */
	void (*called)(void *context, struct ps_call *call);
	/* With replicas: news of the shard's backup, which has this @epoch, for the scheduler. */
	void (*report)(void *context, uint32_t shard, uint32_t epoch, enum ps_shard_report report, const char *why);
};

int ps_shard_create(const struct ps_shard_options *options, struct ps_shard **shard);
/* Destroy its channels and leave the stack. The tables stay, for frames that still point to them. */
void ps_shard_stop(struct ps_shard *shard);
/* Also stops it, and destroys its tables. */
void ps_shard_destroy(struct ps_shard *shard);
struct ps_acceptor ps_shard_acceptor(struct ps_shard *shard);

/* Send ready replies and advance long tasks by one step. Call it after every receive. Returns 0 if it was idle. */
unsigned ps_shard_work(struct ps_shard *shard, uint64_t now_ns);
uint64_t ps_shard_next_deadline(const struct ps_shard *shard);
/* Whether answers are ready that are not yet all sent and acknowledged. */
bool ps_shard_is_sending(const struct ps_shard *shard);

/* Whether the next ps_shard_work() has answers to send. */
bool ps_shard_has_answers(const struct ps_shard *shard);

/*
 * With replicas: this copy is the primary of @partition. A backup takes over, logs start or stop to suit the other
 * copies, and it hands over if it is to. An address has no transport while it is not known. Not from an event handler.
 */
int ps_shard_lead(struct ps_shard *shard, const struct ps_partition *partition, const struct ps_shard_address *backup,
                  const struct ps_shard_address *successor);
bool ps_shard_is_handing_over(const struct ps_shard *shard);
/* A primary that has handed over is now the backup of @epoch. */
void ps_shard_become_backup(struct ps_shard *shard, uint32_t epoch);
/* Whether it takes no requests: it is a backup, a successor, or a primary that hands over. */
bool ps_shard_is_backup(const struct ps_shard *shard);

/* Any thread may read these. */
struct ps_replica_stats {
	_Atomic uint64_t lag_bytes;    /* The log that the backup has not confirmed. */
	_Atomic uint64_t lag_since_ns; /* When the oldest part of that was committed, or 0. */
};

const struct ps_replica_stats *ps_shard_replica_stats(const struct ps_shard *shard);

/* These two also take a reader's rank. */
void ps_shard_worker_joined(struct ps_shard *shard, uint32_t rank, uint32_t incarnation);
void ps_shard_worker_gone(struct ps_shard *shard, uint32_t rank, bool died);
/* These two are for a shard with replicas whose job has no scheduler. A present worker that has said it is done, or -1.
 */
int ps_shard_find_finished(const struct ps_shard *shard);
/*
 * Whether a worker or reader is connected or, on a backup, the log has brought anything since the last call. It also
 * probes each connection, so that one whose other end is dead closes.
 */
bool ps_shard_probe_use(struct ps_shard *shard);
/*
 * Fails if a worker has died after pushing to a sync table here. Even if this shard is between two rounds, another may
 * not be, and the worker's last reported position may be older than the table.
 */
int ps_shard_check_rounds(const struct ps_shard *shard);

/* Allocate and initialize a table. This is slow, so it may run on any thread; it only reads the shard's options. */
int ps_table_create(const struct ps_shard *shard, uint32_t id, const struct ps_table_spec *spec,
                    struct ps_table **table);
void ps_table_destroy(struct ps_table *table);
struct ps_store *ps_table_store(const struct ps_table *table);
const char *ps_table_name(const struct ps_table *table);
/* The values that the table's answers could be sent from without a copy. Empty if that is not safe, or not worth it. */
struct til_ps_part ps_table_zero_copy_values(const struct ps_table *table);
/* Call it before the table is served, if @stack's links read those values in place. On failure they must not. */
int ps_table_start_zero_copy(struct ps_table *table, struct til_stack *stack);
/* Undo that, if it was done. No request on the table may be open. */
void ps_table_stop_zero_copy(struct ps_table *table);
/* Start serving @table, which the shard now owns. */
void ps_shard_add_table(struct ps_shard *shard, struct ps_table *table);
/* Stop serving the table, if there is one, and fail the requests on it that are not yet answered. */
void ps_shard_drop_table(struct ps_shard *shard, uint32_t id);
/* Give the caller a dropped table to destroy, or NULL if there is none. -EBUSY while answers from it are on their way.
 */
int ps_shard_take_dropped(struct ps_shard *shard, struct ps_table **table);
/* Close the connections of the readers that still keep a dropped table from being taken. */
void ps_shard_disconnect_late_readers(struct ps_shard *shard);
/* On a read-only shard: give a table to the caller. Requests that have begun on it go on. */
void ps_shard_withdraw_table(struct ps_shard *shard, uint32_t id);
/* Whether a reader's request is still open on @table, which must then not be destroyed. */
bool ps_shard_readers_use(const struct ps_shard *shard, const struct ps_table *table);
/* On a read-only shard: the number that answers carry, by which a reader notices that shards serve different ones. */
void ps_table_set_version(struct ps_table *table, uint32_t version);
/* One more than the highest table id. This and the next two functions may be called from any thread. */
uint32_t ps_shard_table_limit(const struct ps_shard *shard);
struct ps_table *ps_shard_table(const struct ps_shard *shard, uint32_t id);
/* The number of rounds in which worker @rank was the last to arrive. */
uint64_t ps_shard_times_last(const struct ps_shard *shard, uint32_t rank);

/* Any thread may read these with til_counter_read(). */
struct ps_reader_stats {
	uint64_t pulls;
	uint64_t pulled_bytes;
};

const struct ps_reader_stats *ps_shard_reader_stats(const struct ps_shard *shard);

#endif

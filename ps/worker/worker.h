/*
 * A worker: it splits each request into one subrequest per shard, sends those as credits allow, and stores the replies
 * in the caller's memory. It reads no clock, starts no thread, and reaches the network only through channels. Only one
 * thread at a time may use it.
 */
#ifndef PS_WORKER_H
#define PS_WORKER_H

#include "protocol/message.h"
#include "protocol/round.h"
#include "protocol/table_spec.h"
#include "transport/channel.h"
#include <tillite/ps_collective.h>
#include <tillite/segment.h>

/* From this many requests in flight, small ones are bundled and wait for ps_worker_flush(). */
#define PS_DEEP_PIPELINE 8u

struct ps_worker;

/* The calls of tillite/segment.h, with the worker's context in place of an lcore. */
struct ps_segment_ops {
	int (*create)(void *context, size_t bytes, struct til_segment_offer *offer, struct til_segment **segment);
	int (*open)(void *context, const struct til_segment_offer *offer, size_t bytes, struct til_segment **segment);
	void (*withdraw)(struct til_segment *segment);
	void *(*memory)(const struct til_segment *segment);
	void (*wake_owner)(struct til_segment *segment);
	void (*close)(struct til_segment *segment);
};

struct ps_worker_options {
	uint32_t rank;
	uint32_t incarnation;
	bool is_reader; /* Readers' ranks follow the workers', from worker_capacity on. */
	uint32_t worker_count;
	uint32_t worker_capacity;
	uint32_t shard_count;
	uint8_t token[PS_TOKEN_BYTES];
	uint64_t timeout_ns;
	uint64_t slow_ns; /* How long a collective waits in shared memory before a warning says for whom. */
	uint64_t first_step;
	bool hosts_shard;         /* The job has no servers, so each worker has the shard of its own rank. */
	bool has_replicas;        /* A shard may move to another primary. */
	bool moves_device_memory; /* Its transport can move memory that the CPU must not touch. */
	const struct ps_segment_ops *segments; /* NULL if it shares no memory with other workers. */
	const char *connect_hint;              /* Goes before the cause of a failure to connect. May be NULL. */
	void *context;
	/* The worker cannot go on. The host answers with ps_worker_fail(), now or soon. */
	void (*broken)(void *context, const char *why);
	/* During a hold: the worker must run up to @step, and has joined these rounds. Pass both to every worker. */
	void (*held)(void *context, uint64_t step, const struct ps_round *rounds, size_t count);
	/* The worker has finished every change before the step given to ps_worker_advance_to(), and has stopped. */
	void (*reached)(void *context, uint64_t step);
	/* With replicas, once a second: the shard's primary of @epoch cannot be reached. Tell the scheduler. */
	void (*unreachable)(void *context, uint32_t shard, uint32_t epoch, const char *why);
};

/* Other threads read these with til_counter_read(). */
struct ps_worker_stats {
	uint64_t pushed_bytes;
	uint64_t pulled_bytes;
	struct til_histogram latency;
};

int ps_worker_create(const struct ps_worker_options *options, struct ps_worker **worker);
/* Also destroys its channels, tables and requests. Call ps_worker_fail() first if any is running. */
void ps_worker_destroy(struct ps_worker *worker);
/*
 * Say where a shard's primary is: before connecting and, with replicas, whenever it moves. What is unanswered is then
 * sent again. With replicas the address may have no transport yet. Must not be called from an event handler.
 */
void ps_worker_move_shard(struct ps_worker *worker, uint32_t shard, const struct ps_shard_address *address);
/* Start the connections of one priority to every shard. */
int ps_worker_connect(struct ps_worker *worker, bool urgent, uint64_t timeout_ns);
bool ps_worker_is_connected(const struct ps_worker *worker);
/*
 * With replicas and no scheduler: tell the shards that this worker has finished. Call it again and again; it returns
 * true once they have all closed their connections.
 */
bool ps_worker_take_leave(struct ps_worker *worker);
/* Stop the channels and end every request, now and in future, with -ECONNABORTED and @why. */
void ps_worker_fail(struct ps_worker *worker, const char *why);

/*
 * Send queued messages, complete requests and check deadlines. Call it after every receive. Returns 0 if it was idle.
 */
unsigned ps_worker_work(struct ps_worker *worker, uint64_t now_ns);
/* Send queued messages, as far as credits allow. */
unsigned ps_worker_flush(struct ps_worker *worker);
uint64_t ps_worker_next_deadline(const struct ps_worker *worker);
/* The process was suspended for @extra_ns since the last ps_worker_work(): that time counts against no request. */
void ps_worker_extend_deadlines(struct ps_worker *worker, uint64_t extra_ns);
/* Requests that have started and not ended, counting those whose callback has not returned. */
uint32_t ps_worker_running(const struct ps_worker *worker);
/* Whether some request that has not ended moves more than a chunk, pushed and pulled together. */
bool ps_worker_is_streaming(const struct ps_worker *worker);
const struct ps_worker_stats *ps_worker_stats(const struct ps_worker *worker);
/* 0, or the first error of a request that had neither a handle nor a callback. */
int ps_worker_unreported_error(const struct ps_worker *worker);

/* The handle of table @id, which is created on the first call. */
int ps_worker_table(struct ps_worker *worker, uint32_t id, const struct ps_table_spec *spec, bool restored,
                    struct til_ps_table **table);
/* Whether preparing a dense push reads all its values. */
bool ps_table_checks_values(const struct til_ps_table *table);
uint32_t ps_table_id(const struct til_ps_table *table);
const struct ps_table_spec *ps_table_spec_of(const struct til_ps_table *table);
/* The context of the worker's options. */
void *ps_table_host(const struct til_ps_table *table);
void *ps_request_host(const struct til_ps_request *request);
/* Record or forget a buffer that only the NIC may access, such as GPU memory. */
int ps_worker_add_device_memory(struct ps_worker *worker, void *address, size_t bytes);
void ps_worker_remove_device_memory(struct ps_worker *worker, void *address);

/*
 * Create a request, fill it in with one of the ps_prepare_*() functions, then submit or discard it. Preparing touches
 * only the request, so it needs no lock.
 */
struct til_ps_request *ps_request_create(struct ps_worker *worker);
/* With @held, the caller must later call ps_request_collect(). On failure the request is freed. */
int ps_request_submit(struct til_ps_request *request, const struct til_ps_how *how, bool held);
void ps_request_discard(struct til_ps_request *request);
/* May be called from any thread. */
bool ps_request_has_ended(const struct til_ps_request *request);
/* Free an ended request and return its status. If that is an error, til_last_error() says why. */
int ps_request_collect(struct til_ps_request *request);
/* End a request early with @error. If the network may still access the caller's memory, the whole worker fails. */
void ps_request_cancel(struct til_ps_request *request, int error, const char *why);

/*
 * Completion callbacks, for one thread at a time. The first function retires the requests whose callbacks have run, and
 * returns whether more are due. The second runs some of those and needs no lock. A callback may itself call both.
 */
bool ps_worker_gather_callbacks(struct ps_worker *worker);
void ps_worker_run_callbacks(struct ps_worker *worker);

int ps_prepare_dense(struct til_ps_request *request, struct til_ps_table *table, enum til_ps_operation operation,
                     const void *values, void *result);
int ps_prepare_rows(struct til_ps_request *request, struct til_ps_table *table, enum til_ps_operation operation,
                    const uint64_t *ids, size_t count, const void *rows, void *result);
int ps_prepare_delete(struct til_ps_request *request, struct til_ps_table *table, const uint64_t *ids, size_t count);
int ps_prepare_count(struct til_ps_request *request, struct til_ps_table *table, uint64_t *count);

/* One slice of a shard's ids. The answer's cursor is also what the next request sends; see ps_sparse_list(). */
struct ps_id_slice {
	uint32_t shard;
	size_t count;
	struct {
		uint64_t cursor;
		uint64_t ids[PS_LIST_IDS];
	} answer;
};

int ps_prepare_list(struct til_ps_request *request, struct til_ps_table *table, struct ps_id_slice *slice);

struct ps_item_block;

/* Overwrite the items in @block, which is copied. */
int ps_prepare_import(struct til_ps_request *request, struct til_ps_table *table, const struct ps_import_prefix *prefix,
                      const struct ps_item_block *block);
/* A change that sends nothing. It ends when a real one could begin: after a checkpoint's cut, and in its table's order.
 */
int ps_prepare_turn(struct til_ps_request *request, struct til_ps_table *table);
int ps_prepare_rate(struct til_ps_request *request, struct til_ps_table *table, double learning_rate);
int ps_prepare_call(struct til_ps_request *request, uint32_t shard, unsigned service,
                    const struct til_ps_message *message, struct til_ps_message *reply);
int ps_prepare_put(struct til_ps_request *request, int to, const char *name, const void *data, size_t bytes);
int ps_prepare_take(struct til_ps_request *request, int from, const char *name, void **data, size_t *bytes);

/* Groups and collectives, as tillite/ps_collective.h describes them. */

/* What a kind of collective does not use is zero. A buffer that this member does not use is ignored. */
struct ps_collective_arguments {
	enum ps_collective_kind kind;
	const void *values;
	void *result;
	size_t count; /* Of one member's block: in elements if it reduces, otherwise in bytes. */
	enum til_ps_type type;
	enum til_ps_reduction reduction;
	int root;
	const size_t *send_bytes;
	const size_t *receive_bytes;
};

int ps_group_open(struct ps_worker *worker, const int *ranks, int count, const char *name, struct til_ps_group **group);
/* The group of the calls that name none. */
int ps_group_of_all(struct ps_worker *worker, struct til_ps_group **group);
void ps_group_close(struct til_ps_group *group);
void *ps_group_host(const struct til_ps_group *group);
/* Worker @rank has left the job or died, so the collectives that still need it fail. */
void ps_worker_note_loss(struct ps_worker *worker, uint32_t rank, bool died);
/* Unlike the other ps_prepare_*() functions, these need the lock. A NULL @group of a collective is that of all. */
int ps_prepare_collective(struct til_ps_request *request, struct til_ps_group *group,
                          const struct ps_collective_arguments *arguments);
int ps_prepare_group_send(struct til_ps_request *request, struct til_ps_group *group, int to, int tag, const void *data,
                          size_t bytes);
int ps_prepare_group_receive(struct til_ps_request *request, struct til_ps_group *group, int from, int tag, void *data,
                             size_t bytes, int *sender);

/* Steps, for checkpoints. Between ps_worker_hold() and ps_worker_release(), changes of later steps wait. */

/* End a step. Call it only if ps_worker_may_step(). */
void ps_worker_step(struct ps_worker *worker);
bool ps_worker_may_step(const struct ps_worker *worker);
/* The application is waiting for a checkpoint, so the checkpoint must not wait for it to end its first step. */
void ps_worker_pause(struct ps_worker *worker);
uint64_t ps_worker_steps(const struct ps_worker *worker);
/* Whether a table has been changed since the last call, or a change was running then. */
bool ps_worker_take_changed(struct ps_worker *worker);
/* Hold at the earliest step that has not begun, call options.held, and return that step. */
uint64_t ps_worker_hold(struct ps_worker *worker);
/* Another worker has joined @round, so this one must not stop before it. Call ps_worker_advance_to() afterwards. */
void ps_worker_expect_round(struct ps_worker *worker, struct ps_round round);
/*
 * Run up to @step and through the expected rounds, then call options.reached. It may be called again, to go further.
 * A worker that need not stop gets TIL_NEVER and no hold: then only sync tables wait, and it returns whether the caller
 * should report at once.
 */
bool ps_worker_advance_to(struct ps_worker *worker, uint64_t step);
void ps_worker_release(struct ps_worker *worker);
/* From now on only ps_worker_step() counts, not pushes. */
void ps_worker_use_explicit_steps(struct ps_worker *worker);

/* Attached state. Once a worker has given any, it stops only at a step whose state it has given. */

/* Whether a checkpoint needs the state of the step that has just ended. */
bool ps_worker_needs_state(const struct ps_worker *worker);
/* Whether one is due that lacks the present state. It is false in the middle of a step, unless @even_mid_step. */
bool ps_worker_awaits_state(const struct ps_worker *worker, bool even_mid_step);
/* With @is_idle, the state covers the pushes since the last step too. Returns true if the caller must now report. */
bool ps_worker_state_saved(struct ps_worker *worker, bool is_idle);
/* The program could not give it, so a checkpoint that is due moves on to the next step. */
void ps_worker_state_failed(struct ps_worker *worker);

#endif

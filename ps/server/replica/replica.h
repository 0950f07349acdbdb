/*
 * What a shard has in a job with replicas, where it is one of two copies: the primary or the backup.
 *
 * The primary logs each change (changes.c, log.c) and withholds its answers until the backup has confirmed them
 * (withhold.c). The backup applies the log (backup.c). Both remember how far each worker's requests have come
 * (progress.c), so a worker whose primary is lost can send them again and have each byte applied once (resume.c). A new
 * backup is filled through the same log (copy.c). primary.c runs the logs, and replica.c follows the partition map.
 */
#ifndef PS_REPLICA_H
#define PS_REPLICA_H

#include "server/replica/log.h"
#include "server/table.h"

/*
 * A confirmation shows that the backup had not taken over when the transaction was committed. For this long after
 * that, the primary may answer a pull without asking again. A longer lease saves idle readers a round trip, and makes
 * every failover longer.
 */
#define PS_LEASE_NS UINT64_C(20000000)
/* How long a backup waits before it serves as the primary. The margin is for clocks that run at different rates. */
#define PS_TAKE_OVER_NS (PS_LEASE_NS + PS_LEASE_NS / 4)

/* With this much of the log unconfirmed, workers are told to pause. */
#define PS_LOG_FULL_BYTES (8u << 20)
/*
 * The same for bulk connections while a new copy is filled. Answers do not wait for that copy, so nothing else keeps
 * workers from outrunning it, filling the log, and then pausing for as long as all of that takes to drain.
 */
#define PS_LOG_COPYING_BYTES (128u << 10)

/*
 * The latest request that a worker has sent from one of its subrequests, if it may change anything. A worker reuses a
 * subrequest only once that is answered, so the next request from it shows that this one is over.
 */
struct ps_progress {
	struct ps_progress_record record;
	uint32_t rank;
	char *error_text;
	struct ps_call *kept; /* The tensor or the collective's result that answers it, or NULL. */
	bool is_unlogged;
	LIST_ENTRY(ps_progress) unlogged_link;
};

/* Where the copying of the tables to a new backup stands. */
struct ps_copy {
	uint32_t table;
	uint32_t table_limit; /* Later tables are made on both copies alike. */
	bool in_counters;
	bool has_begun;       /* With this table, or its counters. */
	uint64_t cursor;      /* An item of a dense table, or as for ps_sparse_list(). */
	uint64_t last_commit; /* The transaction that has the latest slice. */
};

/* Of the newest copy: the successor if there is one, and otherwise the backup. */
enum ps_log_stage {
	PS_LOG_COPYING,   /* Answers do not wait, as the backup could not take over yet. */
	PS_LOG_FINISHING, /* All is copied and answers wait, but the backup has not confirmed the last slice. */
	PS_LOG_CAUGHT_UP,
};

/* The backup's end of the log. */
struct ps_log_receiver {
	struct ps_channel *channel;
	struct ps_channel *replaced; /* To be destroyed, outside any event handler. */
	struct ps_buffer inbox;      /* The part of a transaction that has come. */
	uint64_t received;
	struct ps_call *tensor; /* The latest one; see record.h. */
	bool has_begun;
	bool has_news;   /* Since ps_shard_probe_use(). */
	bool has_failed; /* It may lack what the primary takes to be confirmed, so it must never take over. */
};

struct ps_replica {
	bool is_backup; /* It takes no requests. That is also so of a primary that hands over. */
	bool is_handing_over;
	uint64_t serves_at_ns;      /* After a promotion: TIL_NEVER until the next pass, then a time, then 0. */
	struct ps_buffer *progress; /* For each worker, struct ps_progress * by slot. */
	struct ps_log_receiver receiver;
	struct ps_replica_stats stats;

	/* The log to the backup's successor, or NULL. Its transactions are those of shard->log, with the same numbers,
	 * plus the slices of the copy. */
	struct ps_log *successor;
	uint64_t last_commit; /* While handing over: the transaction to report once it is confirmed, or 0. */
	enum ps_log_stage stage;
	struct ps_copy copy;
	LIST_HEAD(, ps_progress) unlogged_progress;
	struct ps_buffer unlogged_tables; /* Their ids. */
	uint32_t unlogged_table_count;
	struct ps_exchange_list awaiting_commit; /* In the order of their transactions. */
	struct ps_exchange_list awaiting_clock;  /* Pulls that the lease covers, if a later clock reading agrees. */
	uint64_t passes;
	uint32_t paused_connections;
};

/* replica.c */

int ps_replica_create(struct ps_shard *shard);
void ps_replica_stop(struct ps_shard *shard);
void ps_replica_destroy(struct ps_shard *shard);
/* Fails unless this copy is the one that @hello asks for, and is ready for it. */
int ps_replica_validate(const struct ps_shard *shard, const struct ps_hello *hello);
unsigned ps_replica_work(struct ps_shard *shard);
uint64_t ps_replica_next_deadline(const struct ps_shard *shard);

/* primary.c */

/* Start and stop logs to suit @partition. The addresses are as for ps_shard_lead(). */
int ps_primary_update_logs(struct ps_shard *shard, const struct ps_partition *partition,
                           const struct ps_shard_address *backup, const struct ps_shard_address *successor);
void ps_primary_stop_logs(struct ps_shard *shard);
/* The rest only while shard->log is set. */
unsigned ps_primary_work(struct ps_shard *shard);
uint64_t ps_primary_next_deadline(const struct ps_shard *shard);

/* A transaction's number, and when it was committed. */
struct ps_confirmation {
	uint64_t number;
	uint64_t committed_ns;
};

/* The latest that has been confirmed by every copy which may take over. */
struct ps_confirmation ps_primary_confirmed(const struct ps_shard *shard);
bool ps_primary_is_full(const struct ps_shard *shard);
/* Whether the worker should send nothing on @connection. A pause lasts until the log is down to half of its limit. */
bool ps_primary_holds_back(const struct ps_connection *connection);
/* Whether every change so far is confirmed. */
bool ps_primary_is_settled(const struct ps_shard *shard);

/* changes.c. Call these only while shard->log is set. */

/* The table's state, and the rows that its store has noted, are to be logged when the transaction ends. */
void ps_log_table_later(struct ps_table *table);
void ps_log_tables_now(struct ps_shard *shard);
void ps_log_clock(const struct ps_table *table, uint32_t rank);
void ps_log_gradient(const struct ps_table *table, const struct ps_update *update, uint64_t at, size_t count,
                     const void *values);
/* Log the sum of @last and @wide_sum, one of which may be NULL. Returns it, or NULL if the log is broken. */
const void *ps_log_total(const struct ps_table *table, uint64_t at, size_t count, const void *last,
                         const void *wide_sum);
void ps_log_set(const struct ps_table *table, uint64_t at, size_t count, const void *values);
/* Log some items of a dense table as they are now. */
void ps_log_items(const struct ps_table *table, uint64_t first, size_t count);
/* The closing round has updated these of its ids. */
void ps_log_round_ids(const struct ps_table *table, uint32_t first, uint32_t count);
/* Make @tensor the backup's latest one. */
void ps_log_tensor(const struct ps_shard *shard, const struct ps_call *tensor);
void ps_log_mailbox(const struct ps_shard *shard, enum ps_record_type type, uint32_t from, uint32_t to,
                    const char *name);

/* copy.c */

/* Log all the shard's state but its tables' items and its named tensors. */
void ps_copy_state(struct ps_shard *shard);
/* The same with the named tensors, and set out to copy the items. */
void ps_copy_begin(struct ps_shard *shard);
bool ps_copy_is_done(const struct ps_shard *shard);
/* False while too much of the new copy's @log is unconfirmed. */
bool ps_copy_may_advance(const struct ps_shard *shard, const struct ps_log *log);
/* Log the next slice. The tables' states must have been logged, as the backup judges a row's age by them. */
void ps_copy_advance(struct ps_shard *shard);

/* backup.c */

void ps_backup_accept(struct ps_shard *shard, struct ps_channel *channel, struct ps_accepted *accepted);
/* Close the log, so that the old primary can confirm nothing more. */
void ps_backup_stop(struct ps_shard *shard);

/* take_over.c */

void ps_table_take_over(struct ps_table *table);

/* progress.c */

/* The progress of the request with this id and serial number. It is blank if that is new. NULL if out of memory. */
struct ps_progress *ps_progress_find(struct ps_connection *connection, uint32_t request, uint64_t serial);
/* The sink for a worker's SENDs. It takes PS_OP_FORGET, which may come in the middle of a request, and passes on the
 * rest. */
til_sink_fn ps_progress_on_send;
void ps_progress_begin_update(struct ps_exchange *exchange);
/* The exchange's progress, which the caller is about to change. */
struct ps_progress_record *ps_progress_edit(struct ps_exchange *exchange);
void ps_progress_note_error(struct ps_exchange *exchange, int error, const char *text);
/* Keep @tensor, which must be the backup's latest one, until the worker has its answer. */
void ps_progress_keep(struct ps_exchange *exchange, struct ps_call *tensor);
void ps_progress_log_changed(struct ps_shard *shard);
void ps_progress_log_all(struct ps_shard *shard);
/* On the backup. Fails with -ENOMEM. */
int ps_progress_apply(struct ps_shard *shard, uint32_t rank, const struct ps_progress_record *record, const char *text,
                      size_t text_bytes);
void ps_progress_forget_worker(struct ps_shard *shard, uint32_t rank);

/* Begin the optimizer's step for a push that takes part in no round, unless an earlier primary has begun it. */
static inline void ps_exchange_begin_update(struct ps_exchange *exchange, const struct ps_table *table)
{
	if (exchange->body.progress)
		ps_progress_begin_update(exchange);
	else
		ps_store_begin_update(table->store, 1, &exchange->update);
}

/* resume.c */

/*
 * Called for each header, before its operation begins. Returns false if the operation must not begin, as the request
 * has been dealt with here. @extension is the header's first after the window.
 */
bool ps_resume_begin(struct ps_exchange *exchange, const void *serial_extension, const uint8_t *extension);
/* Passes a piece of the body to the operation, without the bytes that an earlier primary has applied. */
ps_body_fn ps_resume_receive;

/* withhold.c */

/* Allow the first @ready bytes of the reply to be sent, once that is safe. Only while shard->withholds. */
void ps_withhold(struct ps_exchange *exchange, uint64_t ready);
/* The exchange is being freed. */
void ps_withheld_drop(struct ps_exchange *exchange);
/* Release the replies that are now safe: all of them unless shard->withholds. Returns 0 if it was idle. */
unsigned ps_withheld_release(struct ps_shard *shard);
/* Tell the worker to send no more on @connection until the log has drained. */
void ps_connection_pause(struct ps_connection *connection);
unsigned ps_connections_resume(struct ps_shard *shard);

#endif

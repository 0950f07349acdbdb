/* The types and functions that the files of ps/worker share. */
#ifndef PS_WORKER_STATE_H
#define PS_WORKER_STATE_H

#include "protocol/heap.h"
#include "protocol/id_index.h"
#include "protocol/layout.h"
#include "protocol/parts.h"
#include "transport/outbox.h"
#include "transport/redial.h"
#include "worker/worker.h"
#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

struct ps_subrequest;
TAILQ_HEAD(ps_request_list, til_ps_request);

struct til_ps_table {
	struct ps_worker *worker;
	struct ps_table_spec spec;
	uint32_t id;
	uint32_t pushes;
	uint32_t first_shard; /* A dense table is on shard_span shards, starting with this one and wrapping around. */
	uint32_t shard_span;
	struct ps_range first_range;
	bool restored;
	bool out_of_step; /* A push was given up, so the rounds are out of step. */
	/* A sync table runs either one change or any number of pulls at a time, so a pull sees exactly one round. */
	bool changing;
	uint32_t pulling;
	struct ps_request_list waiting;
	/* Pushes to a bounded-staleness table must arrive in order, so those in flight share one priority. */
	uint32_t clocked_pushes;
	bool clocked_urgent;
	uint32_t held;       /* Its requests in ps_steps.held. */
	uint64_t rounds;     /* The sync rounds that this worker has joined. */
	uint64_t rounds_due; /* During a hold: the latest round that any worker has announced. */
};

struct ps_request_kind {
	const char *name;
	/* Create and send the subrequests. A failure is fatal to the worker, because some may have been sent. */
	int (*issue)(struct til_ps_request *request);
	/*
	 * Both may be NULL. begin_reply() gets the header of a successful reply, and may fail the subrequest. end()
	 * runs when the whole request has ended.
	 */
	int (*begin_reply)(struct ps_subrequest *sub, const struct ps_header *header,
	                   const struct ps_parts_extension *parts);
	void (*end)(struct til_ps_request *request);
	/* Handles the next piece of a reply, at offset sub->rx.received. If NULL, it is copied to sub->result. */
	void (*deliver)(struct ps_subrequest *sub, const uint8_t *data, size_t bytes);
	bool shard_keeps_deadline;
};

enum ps_request_stage {
	PS_WAITING_FOR_CHECKPOINT,
	PS_WAITING_FOR_TABLE,
	PS_ISSUED,
	PS_ENDING,
	PS_CALLING_BACK
};

/* The rounds from which shards have answered an observer's pull of a sync table. */
struct ps_pull_rounds {
	uint32_t first;  /* The lowest in the first attempt. */
	uint32_t lowest; /* These two are of the current attempt, if has_reply. */
	uint32_t highest;
	uint32_t wanted;      /* What the current attempt asks for. */
	uint8_t wait_log2_ns; /* As in struct ps_header. 0 in the first attempt. */
	bool has_reply;
};

/* Requests are reused, so each group of members says who sets it. */
struct til_ps_request {
	struct ps_worker *worker;
	LIST_HEAD(, ps_subrequest) subrequests;
	struct ps_group_op *group_op; /* While it is a collective that is running; otherwise NULL. */
	char *error_text; /* The error message or, before any error, a shard's report of what it waits for. */

	/* Cleared by ps_request_create(). */
	struct til_ps_table *table; /* NULL for collectives and calls. */
	uint64_t pushed_bytes;
	uint64_t pulled_bytes;
	uint64_t started_ns; /* 0 until the next ps_worker_work(). */
	unsigned operation;
	int status;
	bool changes_table;
	atomic_bool ended;

	/* Set by ps_request_submit(). */
	enum ps_request_stage stage;
	bool urgent;
	bool held;    /* The caller will collect it, so it is not freed when it ends. */
	bool streams; /* It moves more than one chunk. */
	til_ps_done_fn *done;
	void *context;
	uint64_t step;
	uint64_t timeout_ns;

	/* Set by the ps_prepare_*() functions that need them. */
	const struct ps_request_kind *kind;
	const void *values;
	void *result;
	union {
		double learning_rate;
		struct {
			struct ps_collective_call call;
			struct til_ps_group *group;
			uint32_t root;
		} collective;
		struct {
			struct til_ps_group *group;
			uint32_t from; /* A rank in the job, or PS_FROM_ANYONE. */
			int *sender;
			char name[TIL_PS_NAME_MAX];
		} receive;
		struct {
			const uint64_t *ids;
			size_t count;
		} rows;
		struct {
			uint8_t op;
			uint32_t shard;
			uint32_t target;
			struct til_ps_message message;
			struct til_ps_message answer;
			struct til_ps_message *reply;
			unsigned allocated; /* A bit for each part of the answer that the library allocated. */
			size_t *taken_bytes;
			char name[TIL_PS_NAME_MAX];
		} call;
	};
	struct ps_buffer staged; /* Pushed batches, by shard. */
	struct ps_buffer sorted; /* Pulled ids and their places, by shard. */
	struct ps_buffer counts; /* For each shard, the ids pushed and pulled; or an all-to-all's offsets. */
	struct ps_buffer scratch;
	struct ps_id_index index;
	struct ps_pull_rounds rounds; /* Cleared when a request on a sync table is issued. */
	uint64_t further_sends;       /* Its part of the worker's. 0 again once it has ended. */
	struct ps_heap_node by_deadline;
	TAILQ_ENTRY(til_ps_request) link; /* In the worker's list for its stage. */
	TAILQ_ENTRY(til_ps_request) waiting_link;
	LIST_ENTRY(til_ps_request) all_link;
};

/* How much of a subrequest has been sent. */
struct ps_send_state {
	uint64_t body_sent;
	uint32_t header_bytes;   /* The header and its extensions. */
	uint32_t unacknowledged; /* Messages sent without a copy, whose ACKs have not arrived. */
	bool header_sent;
	bool queued;   /* It is in its connection's outgoing list. */
	bool was_sent; /* An earlier primary has been sent it. */
};

/* How much of a subrequest's reply has arrived. */
struct ps_receive_state {
	uint64_t result_bytes; /* The size that the worker expects. */
	uint64_t reply_bytes;  /* The size that the reply's header gives. */
	uint64_t received;
	uint8_t status; /* 0, or a positive errno. */
	bool windowed;  /* The shard WRITEs the reply straight into the result. */
	bool window_open;
	bool replying; /* The reply's header has arrived. */
	bool answered; /* So has all of its body. */
	bool is_kept;  /* The shard keeps the answer until it is told that it has arrived. */
};

/* The part of a request that goes to one shard. Subrequests are reused; ps_subrequest_create() clears tx and rx. */
struct ps_subrequest {
	/* On the wire. Low 24 bits: its index in the worker's array, plus 1. High bits: a generation count. */
	uint32_t id;
	struct ps_worker_conn *conn;
	struct til_ps_request *request; /* NULL once the request has been cancelled; the reply is then discarded. */
	struct ps_send_state tx;
	struct ps_receive_state rx;
	union {
		struct ps_header header;
		uint8_t header_and_extensions[PS_HEADER_MAX];
	};
	struct til_ps_part body[TIL_PS_MAX_PARTS]; /* Only the parts that cover header.bytes are valid. */
	void *result;
	const uint32_t *places; /* The index in the result of each pulled row. */
	struct ps_window window;
	uint64_t serial; /* With replicas: its place among all that the worker has sent. */
	TAILQ_ENTRY(ps_subrequest) outgoing;
	LIST_ENTRY(ps_subrequest) sibling;
};

/* A connection to a shard. */
struct ps_worker_conn {
	struct ps_worker *worker;
	const struct ps_shard_address *shard;
	struct ps_channel *channel;
	struct ps_outbox outbox;
	TAILQ_HEAD(, ps_subrequest) outgoing;
	struct ps_subrequest *arriving; /* The subrequest whose reply is partly received. */
	uint32_t sink_rkey;
	uint32_t subrequests; /* How many are open and not cancelled. */
	bool connected;
	bool scheduled;
	bool is_wanted;  /* ps_worker_connect() has asked for it. */
	bool is_awaited; /* It has yet to be made for the first time. */
	bool is_dialling;
	bool has_left;    /* It has carried PS_OP_LEAVE. */
	uint16_t credits; /* As the shard granted them. The outbox has none while the shard wants a pause. */
	char *closed_why;
	struct ps_redial *redial; /* NULL in a job without replicas. */
	struct ps_buffer forgets; /* Each a struct ps_forget_message that waits to be sent. */
	uint32_t forget_count;
	TAILQ_ENTRY(ps_worker_conn) link;
};

enum ps_step_mode {
	PS_STEPS_UNKNOWN,
	PS_STEPS_EXPLICIT,
	PS_STEPS_BY_ROUND
};

struct ps_steps {
	uint64_t count;
	uint64_t hold_at; /* Changes of this step and later wait for a checkpoint. TIL_NEVER if none is due. */
	uint64_t first_step_deadline_ns;
	uint64_t grace_end_ns; /* When the worker becomes @overdue; 0 while it owes nothing. */
	uint64_t announce_ns;  /* The earliest time for the next announcement. */
	uint64_t state_step;   /* The step at whose end the program last gave its state, or TIL_NEVER. */
	uint32_t owed;         /* Tables whose rounds are behind their rounds_due. */
	uint32_t times_overdue;
	uint32_t changes_running;
	enum ps_step_mode mode;
	bool begun; /* There has been a push since the last step. */
	bool paused;
	bool to_report;
	bool quiesced;   /* It has stopped, and starts no change until it is told to advance or is released. */
	bool holding;    /* A checkpoint is due. With a @hold_at of TIL_NEVER, only changes to sync tables wait. */
	bool overdue;    /* It has owed a round for long, and so holds nothing back until it has caught up. */
	bool has_news;   /* It has gone further than it has announced. */
	bool changed;    /* It has changed a table since ps_worker_take_changed(). */
	bool has_state;  /* The program has attached state. */
	bool owes_state; /* It need not stop, but must give its state and report at the end of this step. */
	struct ps_request_list held;
};

struct ps_groups {
	LIST_HEAD(, til_ps_group) all;
	LIST_HEAD(, til_ps_group) busy; /* Those with collectives running. */
	struct til_ps_group *of_all;    /* For the calls that name no group. NULL until the first. */
	void *opened;                   /* A tsearch() tree that counts the groups of each identity. */
	uint8_t *losses;                /* An enum ps_loss for each worker that started the job. */
	TAILQ_HEAD(, ps_group_op) spare_ops;
	uint32_t spare_op_count;
};

struct ps_worker {
	struct ps_worker_options options;
	char name[24]; /* For errors, as "worker 3". */
	struct ps_shard_address *shards;
	struct ps_worker_conn *conns; /* Two for each shard: bulk, urgent. */
	struct ps_redial *redials;    /* With replicas, one for each of those. */
	uint64_t connect_timeout_ns;
	uint64_t serials;
	uint64_t probe_ns;
	uint32_t connecting;
	uint32_t running_count;
	uint32_t streaming_count;
	uint64_t now_ns; /* As of the last ps_worker_work(). */
	uint64_t next_deadline_ns;
	struct ps_heap_node *deadlines; /* Of the requests that were running at the last ps_check_deadlines(). */
	TAILQ_HEAD(, ps_worker_conn) scheduled;
	struct ps_request_list running; /* In the order of their submission. */
	struct ps_request_list ending;
	struct ps_request_list callbacks;
	struct ps_request_list callbacks_taken; /* These two belong to the thread that runs callbacks. */
	struct ps_request_list callbacks_run;
	struct ps_request_list spare_requests;
	LIST_HEAD(, til_ps_request) all_requests;
	LIST_HEAD(, ps_subrequest) spare_subrequests;
	struct ps_buffer subrequests; /* struct ps_subrequest *, by the index in its id. */
	uint32_t subrequest_count;
	uint8_t *spare_bundle;
	struct ps_buffer tables; /* struct til_ps_table *, by id. NULL for those that this worker has not opened. */
	uint32_t table_limit;
	void *device_memory; /* A tsearch() tree of struct til_ps_part. */
	atomic_size_t device_count;
	pthread_mutex_t device_lock;
	struct ps_steps steps;
	struct ps_groups groups;
	bool broken;
	bool failed;
	int unreported_status;
	char failure[TIL_ERROR_MAX];
	char unreported_text[TIL_ERROR_MAX];
	struct ps_worker_stats stats;
	uint64_t further_sends; /* The SENDs of long answers to running requests, beyond the first of each. */
};

static inline bool ps_overlap(const void *a, uint64_t a_bytes, const void *b, uint64_t b_bytes)
{
	return (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

/* Where the shard enforces a request's deadline, the worker waits this much longer before it gives up. */
#define PS_SHARD_GRACE_NS UINT64_C(5000000000)

static inline bool ps_is_on_sync_table(const struct til_ps_request *request)
{
	return request->table && request->table->spec.options.consistency == TIL_PS_SYNC;
}

static inline uint64_t ps_deadline_of(const struct til_ps_request *request)
{
	return request->started_ns + request->timeout_ns +
	       (request->kind->shard_keeps_deadline ? PS_SHARD_GRACE_NS : 0);
}

/* What is sent to a worker waits on its shard, which is the worker's own in a job without servers. */
static inline uint32_t ps_shard_of_receiver(const struct ps_worker *worker, uint32_t rank)
{
	return rank % worker->options.shard_count;
}

/* collective/ */

int ps_groups_init(struct ps_worker *worker);
void ps_groups_destroy(struct ps_worker *worker);
unsigned ps_groups_work(struct ps_worker *worker, uint64_t now_ns);
/* Forget every running collective, without ending its request. Their subrequests must have been freed. */
void ps_groups_abort(struct ps_worker *worker);
/* The rest are for a request with a group_op. The first says that it has no subrequests left. */
void ps_collective_answered(struct til_ps_request *request);
/* Returns false if a shard knows better what it waits for. */
bool ps_collective_describe_wait(const struct til_ps_request *request, char text[TIL_ERROR_MAX]);
/* Let the collective go on without the request and the caller's memory, if it is small. Returns whether it does. */
bool ps_collective_detach(struct til_ps_request *request);

/* deadline.c */

void ps_check_deadlines(struct ps_worker *worker, uint64_t now_ns);

/* failover.c. Call these only in a job with replicas. */

/* Add the serial number, as the header's last extension. */
void ps_failover_number(struct ps_subrequest *sub);
/* Tell the shard that it need keep the answer no longer. */
void ps_failover_forget(const struct ps_subrequest *sub);
void ps_failover_send_forgets(struct ps_worker_conn *conn);
/* Drop the connection's channel, if it has one, and try for a new one. */
void ps_failover_dial(struct ps_worker_conn *conn);
/* Make or report the connections that are missing. Returns when to call it again. */
uint64_t ps_failover_tend(struct ps_worker *worker, uint64_t now_ns);

/* observer.c */

/* A shard has answered the request from @round. */
__attribute__((cold)) void ps_observer_note_round(struct til_ps_request *request, uint32_t round);
/* If @sub belongs to a repeated pull, put the wanted round in its header. */
void ps_observer_ask_for_round(struct ps_subrequest *sub);
/* Whether an answered pull of a sync table mixes rounds. If so, this also chooses the round to ask for next. */
bool ps_observer_must_repeat(struct til_ps_request *request);

/* worker.c */

void ps_worker_report_fatal(struct ps_worker *worker, const char *format, ...) TIL_PRINTF(2, 3);

/* device_memory.c */

bool ps_worker_find_device_memory(struct ps_worker *worker, const void *address, size_t bytes);

static inline bool ps_worker_is_device_memory(struct ps_worker *worker, const void *address, size_t bytes)
{
	return atomic_load_explicit(&worker->device_count, memory_order_relaxed) &&
	       ps_worker_find_device_memory(worker, address, bytes);
}

/* request.c */

/* Record an error, unless the request has one already. */
void ps_request_note_error(struct til_ps_request *request, int error, const char *error_text);
void ps_request_note_waiting(struct til_ps_request *request, const char *error_text);
/* End an issued request that has no subrequests left. */
void ps_request_end(struct til_ps_request *request);
/* End a request that has no subrequests, at any stage, removing it from the queue in which it waits. */
void ps_request_withdraw(struct til_ps_request *request);
/* Issue a request that no checkpoint holds back, or queue it behind earlier requests on its sync table. */
void ps_request_admit(struct til_ps_request *request);
unsigned ps_requests_work(struct ps_worker *worker, uint64_t now_ns);
void ps_requests_destroy(struct ps_worker *worker);

/* steps.c */

/* Count the request's step. If it must wait for a checkpoint, queue it and return true. */
bool ps_steps_hold(struct til_ps_request *request);
void ps_steps_report(struct ps_worker *worker, uint64_t now_ns);

/* subrequest.c */

/* Create a subrequest for @shard. The caller completes its header and body, then calls ps_subrequest_send(). */
struct ps_subrequest *ps_subrequest_create(struct til_ps_request *request, uint32_t shard, enum ps_op op,
                                           uint32_t target);
/* Have the transport prepare for an answer of @bytes that comes as a run of SENDs. */
void ps_subrequest_expect_sends(struct ps_subrequest *sub, uint64_t bytes);
/* Undo that for all of a request's subrequests, when it ends. */
void ps_request_forget_sends(struct til_ps_request *request);
void ps_subrequest_add_extension(struct ps_subrequest *sub, const void *extension, size_t bytes);
/* Free the subrequest if it is answered and acknowledged. Freeing the last one ends the request. */
void ps_subrequest_try_finish(struct ps_subrequest *sub);
/* Free the subrequest at once. Either its channel has stopped, or it has sent nothing. */
void ps_subrequest_free(struct ps_subrequest *sub);
void ps_subrequests_free_all(struct ps_worker *worker);
void ps_subrequests_destroy(struct ps_worker *worker);

/* Say where the reply's body goes. If it is large or goes to device memory, the shard WRITEs it there directly. */
static inline void ps_subrequest_set_result(struct ps_subrequest *sub, void *result, uint64_t bytes)
{
	sub->result = result;
	sub->rx.result_bytes = bytes;
	sub->rx.windowed = bytes > PS_SEND_MAX - sizeof(struct ps_header) ||
	                   ps_worker_is_device_memory(sub->conn->worker, result, bytes);
	if (sub->rx.windowed) {
		sub->header.flags |= PS_FLAG_WINDOW;
		sub->tx.header_bytes += sizeof(struct ps_window_extension);
	}
}

static inline struct ps_subrequest *ps_subrequest_find(const struct ps_worker_conn *conn, uint32_t id)
{
	const struct ps_worker *worker = conn->worker;
	struct ps_subrequest *const *all = worker->subrequests.data;
	uint32_t index = (id & PS_SUBREQUEST_INDEX_MASK) - 1;
	struct ps_subrequest *sub = index < worker->subrequest_count ? all[index] : NULL;

	return sub && sub->id == id && sub->conn == conn && sub->tx.header_sent ? sub : NULL;
}

static inline void ps_subrequest_close_window(struct ps_subrequest *sub, bool filled)
{
	struct ps_channel *channel = sub->conn->channel;

	if (sub->rx.window_open)
		channel->ops->close_window(channel, &sub->window, filled);
	sub->rx.window_open = false;
}

/* connection.c */

int ps_worker_conn_dial(struct ps_worker_conn *conn);
/* Have the next flush call ps_worker_conn_transmit(). */
void ps_worker_conn_schedule(struct ps_worker_conn *conn);
void ps_worker_conn_pause(struct ps_worker_conn *conn, bool pauses);
void ps_subrequest_send(struct ps_subrequest *sub);
unsigned ps_worker_conn_transmit(struct ps_worker_conn *conn);

/* reply.c */

void ps_worker_conn_receive(void *context, const struct til_payload *payload);

static inline int ps_check_operation(const struct til_ps_table *table, bool sparse, enum til_ps_operation operation)
{
	if (ps_spec_is_sparse(&table->spec) != sparse)
		return til_fail(-EINVAL, "table \"%s\" is %s", table->spec.name,
		                sparse ? "dense: use the calls without _rows"
		                       : "sparse: use the calls that end in _rows");
	if ((operation < TIL_PS_PUSH || operation > TIL_PS_SET) && !(sparse && operation == TIL_PS_READ))
		return til_fail(-EINVAL, "%d is no enum til_ps_operation of a %s table", (int)operation,
		                sparse ? "sparse" : "dense");
	return 0;
}

/* table.c */

int ps_check_finite(const struct til_ps_table *table, const void *values, size_t count);

#endif

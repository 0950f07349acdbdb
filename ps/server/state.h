/* The types and functions that the files of ps/server share. */
#ifndef PS_SERVER_STATE_H
#define PS_SERVER_STATE_H

#include "protocol/buffer.h"
#include "protocol/heap.h"
#include "protocol/layout.h"
#include "protocol/parts.h"
#include "server/call.h"
#include "server/shard.h"
#include "transport/outbox.h"
#include <assert.h>

#define PS_RANKS_TEXT_MAX 160

struct ps_exchange;
TAILQ_HEAD(ps_exchange_list, ps_exchange);

/* Handles the next piece of a request's body. exchange->body.received is the piece's offset in the body. */
typedef void ps_body_fn(struct ps_exchange *exchange, const uint8_t *data, size_t bytes);
/* Fills @block with the reply from offset exchange->reply.sent on. Returns the byte count, or a negative errno. */
typedef long ps_gather_fn(struct ps_exchange *exchange, uint8_t *block);

/* A buffer for reply bytes that cannot be sent straight from a table. It is kept until they are acknowledged. */
struct ps_block {
	struct ps_block *next;
	uint32_t bytes;
	uint32_t sent;
	uint32_t until; /* It may be freed when reply.acknowledged reaches this count. */
	_Alignas(64) uint8_t data[PS_CHUNK_BYTES];
};

/* The receiving of a request's body. The operation's ps_*_begin() function sets the two handlers. */
struct ps_body {
	uint64_t received;
	ps_body_fn *on_data;                          /* NULL discards the body. */
	void (*on_end)(struct ps_exchange *exchange); /* Runs once the whole body has arrived. May be NULL. */
	struct ps_progress *progress; /* With replicas, unless the request only reads; otherwise NULL. */
};

/* The sending of a reply. Its bytes come from the exchange's sources, end to end, or from gather if that is set. */
struct ps_reply {
	uint64_t bytes;
	uint64_t ready; /* How many leading bytes are final and may be sent. */
	uint64_t sent;
	ps_gather_fn *gather;
	struct ps_block *blocks; /* What gather has produced, oldest first. */
	struct ps_block *newest_block;
	uint32_t lent; /* Messages sent without a copy, whose memory must stay valid until they are acknowledged. */
	uint32_t acknowledged;
	uint8_t status; /* 0, or a positive errno. */
	bool complete;  /* The operation has ended; the reply only has to be sent. */
	bool in_parts;
	bool header_sent; /* PS_OP_REPLY has been sent, so further SENDs are PS_OP_MORE. */
	bool answered;    /* The last message has been sent. */
	bool queued;      /* The exchange is in its connection's outgoing list. */
	bool is_withheld; /* It waits for the backup, and must not end yet. */
};

/* A callback for when an exchange is freed, and so no longer needs the memory that its reply was sent from. */
struct ps_cleanup {
	void (*run)(void *context);
	void *context;
};

/* An exchange's place in a queue of requests that wait for other workers. */
struct ps_wait_entry {
	struct ps_exchange_list *queue; /* NULL unless it is waiting. */
	uint64_t since_ns;              /* 0 until the shard's timer first sees it. */
	TAILQ_ENTRY(ps_exchange) link;
	struct ps_heap_node by_round;    /* A pull's place in its table's pulls_by_round. */
	struct ps_heap_node by_deadline; /* Its place in the shard's deadlines, if it has one. */
	uint64_t timeout_ns;             /* What is still to be added to that deadline. */
	void (*on_deadline)(struct ps_exchange *exchange);
};

/* A reply's place in a queue of those that wait for the backup; see replica/withhold.c. */
struct ps_withheld {
	struct ps_exchange_list *queue;
	TAILQ_ENTRY(ps_exchange) link;
	uint64_t number; /* Of the transaction that it waits for, or of the pass in which it was queued. */
	uint64_t ready;  /* What was ready when it was queued. */
	uint64_t latest_ready;
	bool has_more; /* More has become ready since, or it has ended. */
};

/* One request and its reply. Exchanges are reused, and ps_exchange_create() clears only the first group of members. */
struct ps_exchange {
	struct ps_body body;
	struct ps_reply reply;
	struct ps_cleanup cleanup;

	struct ps_header header;
	struct ps_connection *connection;
	struct ps_wait_entry wait;
	TAILQ_ENTRY(ps_exchange) outgoing;
	LIST_ENTRY(ps_exchange) sibling;

	/* Only some operations set these; for the others they hold stale values. */
	struct ps_table *table;
	struct ps_mailbox_slot *slot;
	void *work; /* The collective, call or snapshot that it belongs to. */
	struct til_ps_part sources[TIL_PS_MAX_PARTS];
	struct ps_window_extension window;
	struct ps_update update;
	/* Where its body goes in a collective's share, how many ids it has deleted, or a receive's place in line. */
	uint64_t offset;
	uint64_t reply_offset;  /* Where its reply begins in a collective's share. */
	uint64_t staged;        /* How many leading bytes of a set wait in @owned. */
	struct ps_buffer owned; /* Holds a pull's ids, a set's values, a copy of the reply, or an error message. */
	uint64_t skipped; /* With body.progress: the leading bytes of the body that an earlier primary has applied. */
	struct ps_withheld withheld;
};

struct ps_connection {
	struct ps_shard *shard;
	struct ps_exchange *arriving; /* The request whose body is still coming. */
	struct ps_outbox outbox;
	struct ps_exchange_list outgoing;
	LIST_HEAD(, ps_exchange) exchanges;
	struct ps_peer *peer;
	uint32_t rank; /* All readers have worker_capacity, whose clock in a table is never a member. */
	bool is_reader;
	bool urgent;
	bool scheduled;
	bool closed;
	bool is_used;   /* With replicas: a request has come on it. Until then the worker may give it up and dial again.
	                 */
	bool is_paused; /* The worker has been told to send nothing on it. */
	uint8_t serial_bytes;   /* The size of a request's serial number: 0 without replicas. */
	struct ps_buffer carry; /* A record that has only partly arrived. */
	size_t carried;
	TAILQ_ENTRY(ps_connection) link;
};

enum ps_peer_state {
	PS_PEER_ABSENT,
	PS_PEER_PRESENT,
	PS_PEER_LEFT,
	PS_PEER_DIED
};

struct ps_peer {
	struct ps_connection *connections[2]; /* The bulk connection, then the urgent one. */
	enum ps_peer_state state;
	/* The state of the process that started the job with this rank. A replacement takes no part in rounds. */
	enum ps_peer_state initial_member;
	uint32_t incarnation;
	bool has_finished; /* It has sent PS_OP_LEAVE. */
	uint64_t times_last;
	uint64_t disconnect_report_ns; /* When to report a broken connection; 0 if none has broken. */
	char *disconnect_why;
};

struct ps_collectives {
	LIST_HEAD(, ps_collective) open;
	/* The same ones, hashed by identity. There are at least as many buckets as collectives, and a power of two. */
	LIST_HEAD(ps_collective_bucket, ps_collective) * buckets;
	uint32_t bucket_count;
	uint32_t open_count;
	LIST_HEAD(, ps_collective) spares;
	uint32_t spare_count;
};

/* Named tensors and the receives that wait for them, in one slot for each sender, receiver and name. */
struct ps_mailbox {
	void *tree; /* The slots, for tsearch(). */
	LIST_HEAD(, ps_mailbox_slot) slots;
	uint64_t receives; /* How many have come. */
};

struct ps_shard {
	struct ps_shard_options options;
	struct ps_table *_Atomic *tables;
	_Atomic uint32_t table_limit;
	struct ps_peer *peers;
	struct ps_replica *replica; /* NULL in a job without replicas. */
	struct ps_log *log;         /* NULL unless it is a primary that sends its changes to a backup. */
	bool withholds;             /* Its answers wait for that backup. */
	uint64_t now_ns;
	uint64_t timer_ns;
	uint64_t next_report_ns;               /* Waiting requests are checked for slowness no sooner than this. */
	struct ps_heap_node *deadlines;        /* Of waiting exchanges. */
	uint64_t lent;                         /* Replies sent without a copy and not yet acknowledged. */
	TAILQ_HEAD(, ps_connection) scheduled; /* Connections with something to send. */
	TAILQ_HEAD(, ps_connection) closed;
	TAILQ_HEAD(, ps_table) busy_tables; /* Those with work in slices; see ps_shard_schedule_table(). */
	LIST_HEAD(, ps_exchange) spare_exchanges;
	struct ps_block *spare_blocks;
	uint8_t *spare_bundle;
	LIST_HEAD(, ps_call) calls;
	struct ps_collectives collectives;
	struct ps_mailbox mailbox;
	struct ps_reader_stats readers;
	uint32_t disconnects;      /* Peers whose broken connection is yet to be reported. */
	uint64_t awake_ns;         /* The clock of @deadlines, which stands still while the process is suspended. */
	uint64_t awake_updated_ns; /* What @now_ns was when that clock last advanced. */
	TAILQ_HEAD(, ps_table) dropped_tables; /* Out of service, but answers may still be sent from them. */
};

static inline const struct ps_shard_options *ps_options_of(const struct ps_exchange *exchange)
{
	return &exchange->connection->shard->options;
}

/* How many entries shard->peers has: the workers, then the readers. */
static inline uint32_t ps_shard_peer_count(const struct ps_shard *shard)
{
	return shard->options.worker_capacity + shard->options.reader_capacity;
}

/* Make the shard check its waiting requests no later than @when_ns. */
static inline void ps_shard_arm_timer(struct ps_shard *shard, uint64_t when_ns)
{
	if (when_ns < shard->timer_ns)
		shard->timer_ns = when_ns;
}

/* shard.c */

void ps_shard_close_connections(struct ps_shard *shard);
void ps_shard_note_disconnect(struct ps_shard *shard, uint32_t rank, const char *why);
void ps_shard_count_straggler(struct ps_shard *shard, uint32_t rank);
const char *ps_shard_loss_reason(const struct ps_shard *shard, uint32_t rank);
/* List the ranks for which @is_late returns true, as "worker 3" or "workers 1, 2 and 40 more". */
const char *ps_shard_name_ranks(const struct ps_shard *shard, bool (*is_late)(const void *context, uint32_t rank),
                                const void *context, char text[PS_RANKS_TEXT_MAX]);

/* connection.c */

/* Stop the connection and drop its requests; the next ps_shard_work() frees it. */
void ps_connection_close(struct ps_connection *connection);
void ps_connection_destroy(struct ps_connection *connection);

/* receive.c */

/* The sinks for a worker's SENDs and WRITEs. Their context is the connection. */
til_sink_fn ps_connection_on_send, ps_connection_on_write;
/*
 * Reassemble a body into records of @record_bytes, however the network has split it. The last record may be short.
 * @each is called for each whole record, with the record's offset in the body.
 */
void ps_connection_assemble(struct ps_exchange *exchange, const uint8_t *data, size_t bytes, size_t record_bytes,
                            void (*each)(struct ps_exchange *exchange, uint64_t offset, const uint8_t *data,
                                         size_t bytes));

/* exchange.c */

struct ps_exchange *ps_exchange_create(struct ps_connection *connection);
/* Free an exchange without replying. Its connection must have stopped. */
void ps_exchange_drop(struct ps_exchange *exchange);
/* Free an exchange whose reply has been sent and acknowledged. */
void ps_exchange_recycle(struct ps_exchange *exchange);
void ps_exchange_free_spares(struct ps_shard *shard);
/* The outbox's callback: one lent message of the exchange @owner has been acknowledged. */
void ps_exchange_acknowledged(void *owner);

static inline void ps_exchange_dequeue(struct ps_exchange *exchange)
{
	if (exchange->reply.queued)
		TAILQ_REMOVE(&exchange->connection->outgoing, exchange, outgoing);
	exchange->reply.queued = false;
}

/* reply.c */

/* Allow the first @ready bytes of the reply to be sent. */
void ps_exchange_set_ready(struct ps_exchange *exchange, uint64_t ready);
/* The same, without waiting for the backup. */
void ps_exchange_allow(struct ps_exchange *exchange, uint64_t ready);
/* Send the whole reply, as soon as the request's body has arrived. This may free the exchange. */
void ps_exchange_finish(struct ps_exchange *exchange);
/* Reply with an error in place of whatever has not been sent, and discard the rest of the request's body. */
void ps_exchange_fail(struct ps_exchange *exchange, int error, const char *format, ...) TIL_PRINTF(3, 4);
/* Send the connection's queued replies, as far as credits allow. Returns the number of messages sent. */
unsigned ps_connection_transmit(struct ps_connection *connection);
void ps_connection_schedule(struct ps_connection *connection);

/* wait_queue.c */

void ps_exchange_wait(struct ps_exchange *exchange, struct ps_exchange_list *list);
/* If the waiting exchange still waits after @timeout_ns, end its wait and call @on_deadline. */
void ps_exchange_set_deadline(struct ps_exchange *exchange, uint64_t timeout_ns,
                              void (*on_deadline)(struct ps_exchange *exchange));
void ps_exchange_expire_deadlines(struct ps_shard *shard);
void ps_exchange_leave_queue(struct ps_exchange *exchange);
void ps_exchange_fail_all(struct ps_exchange_list *list, int error, const char *text);
/* Send @text, which says what the requests in @list wait for, to each worker that has waited too long. */
void ps_exchange_report_slow(struct ps_shard *shard, struct ps_exchange_list *list, const char *text);

static inline void ps_exchange_stop_waiting(struct ps_exchange *exchange)
{
	if (exchange->wait.queue)
		ps_exchange_leave_queue(exchange);
}

/*
 * One function for each operation, called when its header arrives. It sets the body's handlers or fails the exchange.
 */

void ps_reader_begin(struct ps_exchange *exchange); /* Any request of a reader. */
void ps_dense_begin(struct ps_exchange *exchange);
void ps_rows_begin(struct ps_exchange *exchange);
void ps_row_set_begin(struct ps_exchange *exchange);
void ps_import_begin(struct ps_exchange *exchange);
void ps_rate_begin(struct ps_exchange *exchange);
void ps_collective_begin(struct ps_exchange *exchange, const struct ps_collective_extension *shape);
void ps_call_begin(struct ps_exchange *exchange, const struct ps_parts_extension *parts);

/* After a failover, these three answer a request that has already taken effect. They discard its body. */
void ps_dense_begin_answer(struct ps_exchange *exchange);
void ps_collective_answer_again(struct ps_exchange *exchange, const void *extension, struct ps_call *result);
void ps_mailbox_answer(struct ps_exchange *receive, uint32_t sender, struct ps_call *tensor);

/* collective.c and collective_pool.c */

void ps_collectives_on_timer(struct ps_shard *shard);
void ps_collectives_close_all(struct ps_shard *shard);
void ps_collectives_destroy(struct ps_shard *shard);

/* mailbox.c: named tensors arrive as calls, which the shard answers itself. */

void ps_mailbox_handle_call(struct ps_shard *shard, struct ps_call *call);
/* Fail the receives that wait for a worker that has left or died. */
void ps_mailbox_worker_gone(struct ps_shard *shard);
void ps_mailbox_destroy(struct ps_shard *shard);
void ps_mailbox_log_all(const struct ps_shard *shard);
/* On a backup. The first takes a reference, or fails with -ENOMEM. The second gives one, or NULL. */
int ps_mailbox_add(struct ps_shard *shard, uint32_t from, uint32_t to, const char *name, struct ps_call *tensor);
struct ps_call *ps_mailbox_remove(struct ps_shard *shard, uint32_t from, uint32_t to, const char *name);

/* call.c */

/* Mark the call as answered. Returns the exchange on which to reply, or NULL if its worker has gone. */
struct ps_exchange *ps_call_take_exchange(struct ps_call *call);
/* As ps_call_refuse(), with an errno of the caller's choice. */
void ps_call_fail(struct ps_call *call, int error, const char *reason);
/* Detach an unanswered call from its exchange, which is being freed. A later answer is discarded. */
void ps_call_orphan(struct ps_exchange *exchange);
void ps_calls_detach(struct ps_shard *shard);
/* A tensor is a call whose second part is its bytes. This makes one with no name, or fails with NULL. */
struct ps_call *ps_tensor_create(const void *data, uint64_t bytes);
/* Answer with some of @tensor's bytes, once the request's body has arrived. The exchange takes a reference. */
void ps_tensor_answer(struct ps_exchange *exchange, struct ps_call *tensor, uint64_t at, uint64_t bytes);

static inline struct til_ps_part ps_tensor_bytes(const struct ps_call *tensor)
{
	return tensor->incoming.message.parts[1];
}

#endif

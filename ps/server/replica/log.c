#include "server/replica/log.h"

#include "protocol/buffer.h"

/* A transaction of this size is committed even if it cannot be sent yet, as the backup applies each in one go. */
#define FULL_TRANSACTION_BYTES (64u << 10)
/* Above this, a transaction's memory is freed rather than kept for the next. */
#define KEPT_BUFFER_BYTES (1u << 20)

struct ps_transaction {
	struct ps_log *log;
	struct ps_buffer buffer; /* Retransmission rereads it, so it does not change once it is committed. */
	uint64_t bytes;
	uint64_t sent;
	uint32_t unacknowledged;
	uint64_t committed_ns;
	TAILQ_ENTRY(ps_transaction) link;
};

struct ps_log *ps_log_create(const struct ps_hello *hello)
{
	struct ps_log *log = calloc(1, sizeof(*log));

	if (!log)
		return NULL;
	TAILQ_INIT(&log->committed);
	TAILQ_INIT(&log->spares);
	log->hello = *hello;
	ps_redial_note_failure(&log->redial, "its address cannot be reached");
	log->redial.dial_ns = 1; /* The first try is at once. */
	return log;
}

static void hang_up(struct ps_log *log)
{
	if (log->channel)
		log->channel->ops->destroy(log->channel);
	log->channel = NULL;
}

void ps_log_destroy(struct ps_log *log)
{
	hang_up(log);
	ps_outbox_free(&log->outbox);
	TAILQ_CONCAT(&log->spares, &log->committed, link);
	if (log->open)
		TAILQ_INSERT_TAIL(&log->spares, log->open, link);
	for (struct ps_transaction *transaction = TAILQ_FIRST(&log->spares), *next; transaction; transaction = next) {
		next = TAILQ_NEXT(transaction, link);
		ps_buffer_free(&transaction->buffer);
		free(transaction);
	}
	free(log);
}

static void close_log(struct ps_log *log, const char *why)
{
	if (log->is_closed)
		return;
	log->is_closed = true;
	log->is_dialling = false;
	ps_redial_note_failure(&log->redial, why);
	if (log->channel)
		log->channel->ops->stop(log->channel);
}

void ps_log_break(struct ps_log *log, const char *why)
{
	close_log(log, why);
	log->is_broken = true;
}

/* Collecting */

static bool open_transaction(struct ps_log *log)
{
	struct ps_transaction *transaction = TAILQ_FIRST(&log->spares);

	if (transaction)
		TAILQ_REMOVE(&log->spares, transaction, link);
	else if (!(transaction = calloc(1, sizeof(*transaction))))
		return false;
	*transaction = (struct ps_transaction){log, transaction->buffer, .bytes = sizeof(uint64_t)};
	log->open = transaction;
	return true;
}

static bool make_room(struct ps_log *log, uint64_t bytes)
{
	if (!log->is_broken &&
	    ((!log->open && !open_transaction(log)) || ps_buffer_reserve(&log->open->buffer, log->open->bytes + bytes)))
		ps_log_break(log, "the primary has no memory for its log");
	return !log->is_broken;
}

uint64_t ps_log_begin(struct ps_log *log)
{
	make_room(log, 0);
	return log->commits + 1;
}

void *ps_log_append(struct ps_log *log, enum ps_record_type type, uint32_t target, uint64_t bytes)
{
	uint64_t size = ps_record_size(bytes);

	if (!make_room(log, size))
		return NULL;

	uint8_t *start = (uint8_t *)log->open->buffer.data + log->open->bytes;

	memset(start + size - sizeof(uint64_t), 0, sizeof(uint64_t));
	*(struct ps_record *)start = (struct ps_record){type, target, bytes};
	log->open->bytes += size;
	return start + sizeof(struct ps_record);
}

void ps_log_append_open(struct ps_log *log, const struct ps_log *from)
{
	if (from->is_broken) {
		ps_log_break(log, "the log to the backup that it was to replace has broken");
		return;
	}

	uint64_t bytes = from->open->bytes - sizeof(uint64_t);

	if (!make_room(log, bytes))
		return;
	memcpy((uint8_t *)log->open->buffer.data + log->open->bytes, (const uint64_t *)from->open->buffer.data + 1,
	       bytes);
	log->open->bytes += bytes;
}

void ps_log_shorten(struct ps_log *log, void *body, uint64_t bytes)
{
	struct ps_record *record = (struct ps_record *)body - 1;

	log->open->bytes -= ps_record_size(record->bytes) - ps_record_size(bytes);
	record->bytes = bytes;
	memset((uint8_t *)body + bytes, 0, -bytes % sizeof(uint64_t));
}

bool ps_log_should_commit(const struct ps_log *log)
{
	return log->open && !log->is_broken && (!log->unsent || log->open->bytes >= FULL_TRANSACTION_BYTES);
}

void ps_log_commit(struct ps_log *log, uint64_t now_ns)
{
	struct ps_transaction *transaction = log->open;

	if (log->is_broken)
		return;
	*(uint64_t *)transaction->buffer.data = transaction->bytes;
	transaction->committed_ns = now_ns;
	TAILQ_INSERT_TAIL(&log->committed, transaction, link);
	if (!log->unsent)
		log->unsent = transaction;
	log->committed_bytes += transaction->bytes;
	log->commits++;
	log->open = NULL;
}

uint64_t ps_log_unconfirmed_bytes(const struct ps_log *log)
{
	return log->committed_bytes + (log->open ? log->open->bytes : 0);
}

uint64_t ps_log_oldest_ns(const struct ps_log *log)
{
	return TAILQ_EMPTY(&log->committed) ? 0 : TAILQ_FIRST(&log->committed)->committed_ns;
}

/* Sending */

static void acknowledged(void *owner)
{
	struct ps_transaction *transaction = owner;
	struct ps_log *log = transaction->log;

	if (--transaction->unacknowledged || transaction->sent < transaction->bytes)
		return;
	assert(transaction == TAILQ_FIRST(&log->committed));
	log->confirmed++;
	log->confirmed_ns = transaction->committed_ns;
	log->committed_bytes -= transaction->bytes;
	if (transaction->buffer.capacity > KEPT_BUFFER_BYTES)
		ps_buffer_free(&transaction->buffer);
	TAILQ_REMOVE(&log->committed, transaction, link);
	TAILQ_INSERT_HEAD(&log->spares, transaction, link);
}

static void on_sent(void *context, void *cookie)
{
	ps_outbox_acknowledge(&((struct ps_log *)context)->outbox, cookie, acknowledged);
}

bool ps_log_is_connected(const struct ps_log *log)
{
	return log->outbox.entries && !log->is_closed;
}

/* The backup may refuse at first, as it may hear of the new map later than its primary. */
static void on_closed(void *context, const char *why)
{
	struct ps_log *log = context;

	if (ps_log_is_connected(log))
		close_log(log, why);
	else
		ps_redial_note_failure(&log->redial, why);
	log->is_dialling = false;
}

static void on_connected(void *context, const void *accept_data, size_t bytes)
{
	struct ps_log *log = context;
	struct ps_welcome welcome = {0};

	memcpy(&welcome, accept_data, til_min(bytes, sizeof(welcome)));
	log->sink_rkey = welcome.sink_rkey;
	log->is_dialling = false;
	if (welcome.magic != PS_MAGIC || welcome.version != PS_PROTOCOL_VERSION)
		ps_log_break(log, "it does not speak this release's protocol version");
	else if (ps_outbox_init(&log->outbox, log->channel, welcome.credits, NULL))
		ps_log_break(log, til_last_error());
}

static void on_received(void *context, const struct til_payload *payload)
{
	(void)payload;
	ps_log_break(context, "the backup sent a message, which no backup does");
}

static unsigned dial(struct ps_log *log, uint64_t now_ns)
{
	static const struct ps_channel_events events = {on_connected, on_received, on_sent, on_closed};
	struct ps_connect how = {
	        .peer = log->backup.peer,
	        .service = log->backup.service,
	        .peer_lcore = log->backup.lcore,
	        .request_data = &log->hello,
	        .request_bytes = sizeof(log->hello),
	        .timeout_ns = PS_REDIAL_TIMEOUT_NS,
	        .events = &events,
	        .context = log,
	};

	ps_redial_stamp(&log->redial, now_ns);
	if (log->is_closed || log->is_dialling || !log->backup.transport || now_ns < log->redial.dial_ns)
		return 0;
	hang_up(log);
	log->is_dialling = !log->backup.transport->ops->connect(log->backup.transport, &how, &log->channel);
	if (!log->is_dialling)
		ps_redial_note_failure(&log->redial, til_last_error());
	return 1;
}

unsigned ps_log_transmit(struct ps_log *log, uint64_t now_ns)
{
	struct ps_transaction *transaction;
	unsigned count = 0;

	if (!ps_log_is_connected(log))
		return dial(log, now_ns);
	log->redial.since_ns = 0;
	while ((transaction = log->unsent) && ps_outbox_has_credit(&log->outbox)) {
		uint32_t bytes = (uint32_t)til_min(transaction->bytes - transaction->sent, log->outbox.write_max);

		count++;
		if (ps_outbox_write(&log->outbox, (const uint8_t *)transaction->buffer.data + transaction->sent, bytes,
		                    0, log->sink_rkey, transaction) < 0)
			break;
		transaction->unacknowledged++;
		transaction->sent += bytes;
		if (transaction->sent == transaction->bytes)
			log->unsent = TAILQ_NEXT(transaction, link);
	}
	return count;
}

bool ps_log_must_report(struct ps_log *log, uint64_t now_ns)
{
	return !ps_log_is_connected(log) && ps_redial_must_report(&log->redial, now_ns, log->is_dialling);
}

uint64_t ps_log_next_deadline(const struct ps_log *log)
{
	if (ps_log_is_connected(log))
		return TIL_NEVER;
	if (log->is_closed || log->is_dialling || !log->backup.transport)
		return log->redial.since_ns ? log->redial.report_ns : 0;
	return til_min(log->redial.dial_ns, log->redial.report_ns);
}

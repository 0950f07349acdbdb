/* The backup's end of the log: it gathers each transaction and applies its records. Nothing from the wire is trusted.
 */
#include "server/replica/replica.h"

/* Above this, the inbox is freed rather than kept for the next transaction. */
#define KEPT_BUFFER_BYTES (4u << 20)

/* The part of a record's body that has yet to be read. */
struct body {
	const uint8_t *next;
	uint64_t left;
};

/* NULL if there are fewer than @bytes. */
static const void *take(struct body *body, uint64_t bytes)
{
	if (bytes > body->left)
		return NULL;
	body->next += bytes;
	body->left -= bytes;
	return body->next - bytes;
}

static int malformed(void)
{
	return til_fail(-EPROTO, "its primary sent a malformed log");
}

/* Whether the span lies within @length, and the rest of the body is its items, of @size bytes each. */
static bool span_fits(const struct ps_span_record *span, uint64_t length, const struct body *body, size_t size)
{
	return span && span->at <= length && span->count <= length - span->at && body->left == span->count * size;
}

static int apply_table(struct ps_table *table, struct body body)
{
	const struct ps_table_record *record = take(&body, sizeof(*record));

	if (!record || record->missing >= (int32_t)table->shard->options.worker_capacity ||
	    (record->finished && record->finished >= table->round.options.length))
		return malformed();
	ps_store_set_state(table->store, &record->store);
	table->update = record->update;
	table->updating = record->updating;
	table->round_status = (uint8_t)record->round_status;
	table->round.finished = record->finished;
	table->slowest = record->slowest;
	table->missing = record->missing;
	return 0;
}

static int apply_clock(struct ps_table *table, struct body body)
{
	const struct ps_clock_record *record = take(&body, sizeof(*record));

	if (!record || record->rank >= table->shard->options.worker_capacity)
		return malformed();
	table->clocks[record->rank] = (struct ps_clock){record->pushes, record->incarnation, record->is_member};
	return 0;
}

static int apply_gradient(const struct ps_table *table, struct body body, bool is_total)
{
	const struct ps_span_record *span = take(&body, sizeof(*span));
	const struct ps_update *update = take(&body, sizeof(*update));
	size_t size = ps_type_size(is_total ? ps_state_type(table->options.type) : table->options.type);
	uint64_t unit = ps_updates_whole_rows(&table->options) ? table->options.row_length : 1;

	if (!update || !span_fits(span, table->bytes >> table->shift, &body, size) || span->at % unit ||
	    span->count % unit)
		return malformed();
	ps_dense_update(table->store, update, span->at, span->count, is_total ? NULL : body.next,
	                is_total ? body.next : NULL);
	return 0;
}

static int apply_to_dense(const struct ps_table *table, enum ps_record_type type, struct body body)
{
	if (type == PS_RECORD_GRADIENT || type == PS_RECORD_TOTAL)
		return apply_gradient(table, body, type == PS_RECORD_TOTAL);

	const struct ps_span_record *span = take(&body, sizeof(*span));

	if (type == PS_RECORD_SET && span_fits(span, table->bytes >> table->shift, &body, (size_t)1 << table->shift))
		ps_dense_set(table->store, span->at, span->count, body.next);
	else if (type == PS_RECORD_ITEMS &&
	         span_fits(span, ps_dense_item_count(table->store), &body, ps_store_export_bytes(table->store)))
		ps_dense_put(table->store, span->at, span->count, body.next);
	else
		return malformed();
	return 0;
}

static int apply_rows(struct ps_store *store, struct body body)
{
	const struct ps_rows_record *rows = take(&body, sizeof(*rows));
	const uint64_t *ids = rows ? take(&body, (uint64_t)rows->id_count * sizeof(*ids)) : NULL;

	if (!store || !ids || rows->id_count > PS_EXPORT_IDS || rows->row_count > rows->id_count ||
	    body.left != rows->row_count * ps_store_export_bytes(store))
		return malformed();
	return ps_sparse_put(store, ids, rows->id_count, body.next, rows->row_count);
}

static int apply_round_ids(struct ps_table *table, struct body body)
{
	const struct ps_span_record *span = take(&body, sizeof(*span));
	struct ps_id_index *index = &table->rows.index;

	if (!span_fits(span, UINT32_MAX, &body, sizeof(uint64_t)))
		return malformed();
	if (!span->at)
		ps_id_index_clear(index);

	int status = ps_id_index_reserve(index, span->count);

	for (size_t i = 0; !status && i < span->count; i++)
		ps_id_index_add(index, ps_id_at(body.next, i));
	return status;
}

static int apply_to_table(struct ps_table *table, enum ps_record_type type, struct body body)
{
	/* Each copy makes and drops its tables when the scheduler tells it to. No request comes before both have made
	 * one. */
	if (!table)
		return 0;
	if (type == PS_RECORD_TABLE)
		return apply_table(table, body);
	if (type == PS_RECORD_CLOCK)
		return apply_clock(table, body);
	if (table->options.length)
		return apply_to_dense(table, type, body);
	if (type == PS_RECORD_ROWS || type == PS_RECORD_COUNTERS)
		return apply_rows(type == PS_RECORD_ROWS ? table->store : ps_store_counters(table->store), body);
	return type == PS_RECORD_ROUND_IDS ? apply_round_ids(table, body) : malformed();
}

static void set_tensor(struct ps_log_receiver *receiver, struct ps_call *tensor)
{
	if (receiver->tensor)
		ps_call_release(receiver->tensor);
	receiver->tensor = tensor;
}

static int apply_to_mailbox(struct ps_shard *shard, const struct ps_record *record, struct body body)
{
	const struct ps_mailbox_record *names = take(&body, sizeof(*names));
	struct ps_log_receiver *receiver = &shard->replica->receiver;

	if (!names || names->sender >= shard->options.worker_capacity || !memchr(names->name, 0, sizeof(names->name)))
		return malformed();
	if (record->type == PS_RECORD_TAKEN)
		set_tensor(receiver, ps_mailbox_remove(shard, (uint32_t)names->sender, record->target, names->name));
	if (!receiver->tensor)
		return malformed();
	if (record->type == PS_RECORD_TAKEN)
		return 0;

	int status = ps_mailbox_add(shard, (uint32_t)names->sender, record->target, names->name, receiver->tensor);

	/* A tensor can be in only one queue. */
	set_tensor(receiver, NULL);
	return status;
}

static int apply_to_worker(struct ps_shard *shard, const struct ps_record *record, struct body body)
{
	if (record->type == PS_RECORD_WORKER_GONE) {
		const uint64_t *state = take(&body, sizeof(*state));

		if (!state)
			return malformed();
		shard->peers[record->target].initial_member = *state == PS_PEER_LEFT ? PS_PEER_LEFT : PS_PEER_DIED;
		return 0;
	}

	const struct ps_progress_record *progress = take(&body, sizeof(*progress));

	if (!progress || progress->slot > PS_SUBREQUEST_INDEX_MASK ||
	    (progress->flags & PS_PROGRESS_KEEPS_LATEST && !shard->replica->receiver.tensor))
		return malformed();
	return ps_progress_apply(shard, record->target, progress, (const char *)body.next, body.left);
}

static int apply_record(struct ps_shard *shard, const struct ps_record *record, struct body body)
{
	struct ps_log_receiver *receiver = &shard->replica->receiver;

	if (record->type <= PS_RECORD_ROUND_IDS)
		return apply_to_table(ps_shard_table(shard, record->target), record->type, body);
	if (record->type == PS_RECORD_TENSOR) {
		set_tensor(receiver, ps_tensor_create(body.next, body.left));
		return receiver->tensor ? 0 : -ENOMEM;
	}
	if (record->type > PS_RECORD_TAKEN || record->target >= shard->options.worker_capacity)
		return malformed();
	return (record->type <= PS_RECORD_WORKER_GONE ? apply_to_worker : apply_to_mailbox)(shard, record, body);
}

static int apply_transaction(struct ps_shard *shard, struct body records)
{
	int status = 0;

	/* An empty transaction is a probe or renews the lease, and shows no use. */
	shard->replica->receiver.has_news |= records.left != 0;
	while (!status && records.left) {
		const struct ps_record *record = take(&records, sizeof(*record));
		const uint8_t *body = record && record->bytes <= records.left
		                              ? take(&records, ps_record_size(record->bytes) - sizeof(*record))
		                              : NULL;

		status = body ? apply_record(shard, record, (struct body){body, record->bytes}) : malformed();
	}
	set_tensor(&shard->replica->receiver, NULL);
	return status;
}

/* No packet spans two transactions, and a transaction's first packet holds at least its 8-byte size. */
static int gather(struct ps_shard *shard, const uint8_t *data, size_t bytes)
{
	struct ps_log_receiver *receiver = &shard->replica->receiver;

	if (ps_buffer_reserve(&receiver->inbox, receiver->received + bytes))
		return -ENOMEM;
	if (bytes)
		memcpy((uint8_t *)receiver->inbox.data + receiver->received, data, bytes);
	receiver->received += bytes;
	if (receiver->received < sizeof(uint64_t))
		return malformed();

	const uint64_t *size = receiver->inbox.data;

	if (receiver->received != *size)
		return receiver->received < *size ? 0 : malformed();

	int status = apply_transaction(shard, (struct body){(const uint8_t *)(size + 1), *size - sizeof(*size)});

	receiver->received = 0;
	if (receiver->inbox.capacity > KEPT_BUFFER_BYTES)
		ps_buffer_free(&receiver->inbox);
	return status;
}

static void fail(struct ps_shard *shard)
{
	struct ps_log_receiver *receiver = &shard->replica->receiver;

	receiver->has_failed = true;
	receiver->channel->ops->stop(receiver->channel);
	shard->options.report(shard->options.context, shard->options.index, shard->options.epoch, PS_BACKUP_FAILED,
	                      til_last_error());
}

static void on_write(void *context, const struct til_payload *payload)
{
	struct ps_shard *shard = context;

	shard->replica->receiver.has_begun = true;
	if (gather(shard, payload->data, payload->length))
		fail(shard);
}

static void on_send(void *context, const struct til_payload *payload)
{
	(void)payload;
	malformed();
	fail(context);
}

/* The primary reports a broken log, or else the scheduler notices that the primary has gone. */
static void on_closed(void *context, const char *why)
{
	(void)context, (void)why;
}

void ps_backup_accept(struct ps_shard *shard, struct ps_channel *channel, struct ps_accepted *accepted)
{
	static const struct ps_channel_events events = {.received = on_send, .closed = on_closed};
	struct ps_log_receiver *receiver = &shard->replica->receiver;

	/* The primary gave up on an earlier attempt, which had been accepted here. */
	if (receiver->channel)
		receiver->channel->ops->stop(receiver->channel);
	receiver->replaced = receiver->channel;
	receiver->channel = channel;
	*accepted = (struct ps_accepted){&events, on_write, shard};
}

void ps_backup_stop(struct ps_shard *shard)
{
	struct ps_log_receiver *receiver = &shard->replica->receiver;

	if (receiver->channel)
		receiver->channel->ops->destroy(receiver->channel);
	if (receiver->replaced)
		receiver->replaced->ops->destroy(receiver->replaced);
	ps_buffer_free(&receiver->inbox);
	*receiver = (struct ps_log_receiver){.has_begun = true, .has_failed = receiver->has_failed};
}

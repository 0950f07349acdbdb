/*
 * How far each request has come. It is logged in the same transaction as the changes that it counts.
 *
 * After a failover a worker sends every unanswered request again, whole and with the same serial number. The bytes that
 * were applied are skipped. That also makes a push-pull in place safe: an answer overwrites only bytes whose effect
 * the backup has confirmed.
 */
#include "server/replica/replica.h"

static struct ps_progress **slots_of(const struct ps_shard *shard, uint32_t rank, size_t *count)
{
	const struct ps_buffer *slots = &shard->replica->progress[rank];

	*count = slots->capacity / sizeof(struct ps_progress *);
	return slots->data;
}

/* It is made if need be. NULL if out of memory. */
static struct ps_progress *find(struct ps_shard *shard, uint32_t rank, uint32_t slot)
{
	struct ps_buffer *buffer = &shard->replica->progress[rank];
	size_t known_bytes = buffer->capacity;

	if (ps_buffer_reserve(buffer, (slot + (size_t)1) * sizeof(struct ps_progress *)))
		return NULL;
	memset((uint8_t *)buffer->data + known_bytes, 0, buffer->capacity - known_bytes);

	struct ps_progress **place = (struct ps_progress **)buffer->data + slot;

	if (!*place && (*place = calloc(1, sizeof(**place)))) {
		(*place)->rank = rank;
		(*place)->record.slot = slot;
	}
	return *place;
}

static void set_kept(struct ps_progress *progress, struct ps_call *tensor)
{
	if (tensor)
		tensor->references++;
	if (progress->kept)
		ps_call_release(progress->kept);
	progress->kept = tensor;
	progress->record.flags = (uint16_t)((progress->record.flags & ~(PS_PROGRESS_KEEPS | PS_PROGRESS_KEEPS_LATEST)) |
	                                    (tensor ? PS_PROGRESS_KEEPS : 0));
}

static void set_error_text(struct ps_progress *progress, const char *text, size_t bytes)
{
	free(progress->error_text);
	progress->error_text = bytes ? strndup(text, bytes) : NULL;
}

void ps_progress_forget_worker(struct ps_shard *shard, uint32_t rank)
{
	size_t count;
	struct ps_progress **slots = slots_of(shard, rank, &count);

	for (size_t slot = 0; slot < count; slot++) {
		if (!slots[slot])
			continue;
		if (slots[slot]->is_unlogged)
			LIST_REMOVE(slots[slot], unlogged_link);
		set_kept(slots[slot], NULL);
		free(slots[slot]->error_text);
		free(slots[slot]);
	}
	ps_buffer_free(&shard->replica->progress[rank]);
}

/* The log */

static void log_progress(const struct ps_shard *shard, const struct ps_progress *progress, bool keeps_latest)
{
	size_t text_bytes = progress->error_text ? strlen(progress->error_text) : 0;
	struct ps_progress_record *record =
	        ps_log_append(shard->log, PS_RECORD_PROGRESS, progress->rank, sizeof(*record) + text_bytes);

	if (!record)
		return;
	*record = progress->record;
	record->flags |= keeps_latest ? PS_PROGRESS_KEEPS_LATEST : 0;
	if (text_bytes)
		memcpy(record + 1, progress->error_text, text_bytes);
}

static void log_later(struct ps_shard *shard, struct ps_progress *progress)
{
	if (!shard->log || progress->is_unlogged)
		return;
	progress->is_unlogged = true;
	LIST_INSERT_HEAD(&shard->replica->unlogged_progress, progress, unlogged_link);
	ps_log_begin(shard->log);
}

void ps_progress_log_changed(struct ps_shard *shard)
{
	for (struct ps_progress *progress; (progress = LIST_FIRST(&shard->replica->unlogged_progress));) {
		LIST_REMOVE(progress, unlogged_link);
		progress->is_unlogged = false;
		log_progress(shard, progress, false);
	}
}

void ps_progress_log_all(struct ps_shard *shard)
{
	for (uint32_t rank = 0; rank < shard->options.worker_capacity; rank++) {
		size_t count;
		struct ps_progress *const *slots = slots_of(shard, rank, &count);

		for (size_t slot = 0; slot < count; slot++) {
			if (slots[slot] && slots[slot]->kept)
				ps_log_tensor(shard, slots[slot]->kept);
			if (slots[slot])
				log_progress(shard, slots[slot], slots[slot]->kept);
		}
	}
}

int ps_progress_apply(struct ps_shard *shard, uint32_t rank, const struct ps_progress_record *record, const char *text,
                      size_t text_bytes)
{
	/* The backup may hear that a worker has gone before the log brings its last requests. */
	if (shard->peers[rank].state != PS_PEER_PRESENT || shard->peers[rank].incarnation != record->incarnation)
		return 0;

	struct ps_progress *progress = find(shard, rank, record->slot);

	if (!progress)
		return til_fail(-ENOMEM, "out of memory for the progress of requests");
	progress->record = *record;
	set_error_text(progress, text, text_bytes);
	set_kept(progress, record->flags & PS_PROGRESS_KEEPS_LATEST ? shard->replica->receiver.tensor
	                   : record->flags & PS_PROGRESS_KEEPS      ? progress->kept
	                                                            : NULL);
	return 0;
}

/* Running requests */

struct ps_progress_record *ps_progress_edit(struct ps_exchange *exchange)
{
	log_later(exchange->connection->shard, exchange->body.progress);
	return &exchange->body.progress->record;
}

void ps_progress_begin_update(struct ps_exchange *exchange)
{
	struct ps_progress_record *record = ps_progress_edit(exchange);

	if (!(record->flags & PS_PROGRESS_STEPPED))
		ps_store_begin_update(exchange->table->store, 1, &record->update);
	record->flags |= PS_PROGRESS_STEPPED;
	exchange->update = record->update;
}

void ps_progress_note_error(struct ps_exchange *exchange, int error, const char *text)
{
	ps_progress_edit(exchange)->status = (uint16_t)-error;
	set_error_text(exchange->body.progress, text, strlen(text));
}

void ps_progress_keep(struct ps_exchange *exchange, struct ps_call *tensor)
{
	const struct ps_shard *shard = exchange->connection->shard;

	set_kept(exchange->body.progress, tensor);
	if (shard->log)
		log_progress(shard, exchange->body.progress, true);
}

static bool is_on_table(const struct ps_header *header)
{
	return header->op != PS_OP_COLLECTIVE && !(header->flags & PS_FLAG_PARTS);
}

/* NULL if it names none. */
static struct ps_table *table_of(const struct ps_exchange *exchange)
{
	return is_on_table(&exchange->header) ? ps_shard_table(exchange->connection->shard, exchange->header.target)
	                                      : NULL;
}

static bool carries_values(const struct ps_header *header)
{
	return (header->op == PS_OP_DENSE || header->op == PS_OP_ROWS) && header->flags & (PS_FLAG_PUSH | PS_FLAG_SET);
}

/* The sums of an open round are not logged, so every worker sends its push again from where the round had closed. */
static bool is_round_push(const struct ps_header *header, const struct ps_table *table)
{
	return carries_values(header) && !(header->flags & PS_FLAG_SET) && table &&
	       table->options.consistency == TIL_PS_SYNC;
}

static bool is_applied_as_it_arrives(const struct ps_header *header, const struct ps_table *table)
{
	return carries_values(header) && !is_round_push(header, table);
}

static void pause_if_full(struct ps_connection *connection)
{
	if (connection->shard->log && ps_primary_holds_back(connection))
		ps_connection_pause(connection);
}

void ps_progress_receive(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	const struct ps_header *header = &exchange->header;
	struct ps_connection *connection = exchange->connection;
	struct ps_table *table = table_of(exchange);
	uint64_t begin = exchange->body.received, end = begin + bytes;
	uint64_t skipped = til_min(til_max(exchange->skipped, begin), end) - begin;
	bool as_it_arrives = is_applied_as_it_arrives(header, table);

	exchange->body.received += skipped;
	if (exchange->body.on_data && skipped < bytes)
		exchange->body.on_data(exchange, data + skipped, bytes - skipped);
	exchange->body.received = begin;
	if (as_it_arrives && skipped < bytes)
		ps_progress_edit(exchange)->applied = end - connection->carried;
	/* The caller runs on_end next, which completes these operations in this same transaction. */
	if (end == header->bytes &&
	    (as_it_arrives || header->op == PS_OP_RATE || header->op == PS_OP_IMPORT || header->op == PS_OP_PUT))
		ps_progress_edit(exchange)->flags |= PS_PROGRESS_APPLIED;
	if (table && connection->shard->log)
		ps_log_table_later(table);
	pause_if_full(connection);
}

/* The subrequest may since have been used again, on the worker's other connection. */
static void forget(struct ps_connection *connection, const struct ps_forget_message *message)
{
	uint32_t slot = message->header.request & PS_SUBREQUEST_INDEX_MASK;
	size_t count;
	struct ps_progress *const *slots = slots_of(connection->shard, connection->rank, &count);

	if (slot >= count || !slots[slot] || slots[slot]->record.serial != message->serial)
		return;
	set_kept(slots[slot], NULL);
	log_later(connection->shard, slots[slot]);
}

void ps_progress_on_send(void *connection, const struct til_payload *payload)
{
	struct ps_forget_message message = {0};

	if (payload->flags & TIL_PAYLOAD_FIRST && payload->length == sizeof(message))
		memcpy(&message, payload->data, sizeof(message));
	if (message.header.magic == PS_MAGIC && message.header.op == PS_OP_FORGET)
		forget(connection, &message);
	else
		ps_connection_on_send(connection, payload);
}

/* Requests that come again */

static void answer_again(struct ps_exchange *exchange)
{
	/* The answer to a tensor that was sent is a message of empty parts. */
	exchange->reply.in_parts = exchange->header.op == PS_OP_PUT;
	memset(exchange->sources, 0, sizeof(exchange->sources));
	if (exchange->header.op == PS_OP_DENSE && exchange->header.flags & PS_FLAG_PULL)
		ps_dense_begin_answer(exchange);
	else
		exchange->body.on_end = ps_exchange_finish;
}

static void fail_again(struct ps_exchange *exchange, const struct ps_progress *progress)
{
	int error = til_fail(-progress->record.status, "%s", progress->error_text ? progress->error_text : "");

	exchange->table = table_of(exchange);
	/* A refused push still counts, once all of it has come. */
	if (exchange->table && is_applied_as_it_arrives(&exchange->header, exchange->table) &&
	    !(progress->record.flags & PS_PROGRESS_APPLIED))
		ps_table_fail_change(exchange, error);
	else
		ps_exchange_fail(exchange, error, "%s", til_last_error());
}

/* Returns whether the operation has more to do. */
static bool resume(struct ps_exchange *exchange, const struct ps_progress *progress, const uint8_t *extension)
{
	const struct ps_progress_record *record = &progress->record;

	if (record->flags & PS_PROGRESS_NAMES_ROUND) {
		exchange->header.flags |= PS_FLAG_ROUND;
		exchange->header.round = record->number;
	}
	if (record->status)
		fail_again(exchange, progress);
	else if (progress->kept && exchange->header.op == PS_OP_COLLECTIVE)
		ps_collective_answer_again(exchange, extension, progress->kept);
	else if (progress->kept && exchange->header.op == PS_OP_TAKE)
		ps_mailbox_answer(exchange, record->number, progress->kept);
	else if (record->flags & PS_PROGRESS_APPLIED)
		answer_again(exchange);
	else
		return true;
	return false;
}

static bool only_reads(const struct ps_header *header)
{
	if (header->op == PS_OP_DENSE || header->op == PS_OP_ROWS)
		return !carries_values(header);
	return header->op == PS_OP_READ || header->op == PS_OP_COUNT || header->op == PS_OP_LIST;
}

/* Returns whether the round that the push names is still open. */
static bool rejoin_round(struct ps_exchange *exchange, const struct ps_table *table)
{
	if (table->clocks[exchange->connection->rank].is_member && exchange->header.round + 1 == table->slowest) {
		/* A worker that hung up before the round closed has no error in its progress. */
		if (table->round_status)
			ps_exchange_fail(exchange, -table->round_status,
			                 "round %u of table \"%s\" made only some of its rows; raise its memory_limit, "
			                 "or add servers or memory",
			                 table->slowest, table->name);
		else
			answer_again(exchange);
		return false;
	}
	/* Without a failover this is 0, as no element is finished before every push has begun. */
	exchange->skipped = table->round.finished << table->shift;
	return true;
}

bool ps_progress_begin(struct ps_exchange *exchange, const void *serial_extension, const uint8_t *extension)
{
	const struct ps_header *header = &exchange->header;
	struct ps_connection *connection = exchange->connection;
	const struct ps_table *table = table_of(exchange);
	uint64_t serial;

	memcpy(&serial, serial_extension, sizeof(serial));
	connection->is_used = true;
	/* A pull may make rows, which are logged. */
	if (header->op == PS_OP_ROWS && !connection->is_reader)
		pause_if_full(connection);
	if (connection->is_reader || only_reads(header))
		return true;
	exchange->table = NULL;
	exchange->work = NULL;
	connection->carried = 0;
	if (header->op == PS_OP_LEAVE) {
		connection->peer->has_finished = true;
		exchange->body.on_end = ps_exchange_recycle;
		return false;
	}

	struct ps_progress *progress =
	        find(connection->shard, connection->rank, header->request & PS_SUBREQUEST_INDEX_MASK);

	if (!progress) {
		ps_exchange_fail(exchange, -ECONNABORTED, "the server has no memory for the progress of a request");
		return false;
	}
	exchange->body.progress = progress;
	exchange->skipped = 0;
	if (progress->record.serial != serial) {
		if (progress->kept)
			log_later(connection->shard, progress);
		set_kept(progress, NULL);
		set_error_text(progress, NULL, 0);
		progress->record = (struct ps_progress_record){serial, .slot = progress->record.slot,
		                                               .incarnation = connection->peer->incarnation};
	} else if (!resume(exchange, progress, extension)) {
		return false;
	}
	if (is_round_push(header, table))
		return rejoin_round(exchange, table);
	if (carries_values(header))
		exchange->skipped = progress->record.applied;
	if (!table || !table->options.length || !ps_updates_whole_rows(&table->options) ||
	    header->flags & PS_FLAG_SET || exchange->skipped % table->row_bytes == 0)
		return true;
	ps_exchange_fail(exchange, -EPROTO, "worker %u gave two requests one serial number", connection->rank);
	return false;
}

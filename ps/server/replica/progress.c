/* How far each request has come. It is logged in the same transaction as the changes that it counts. */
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

struct ps_progress *ps_progress_find(struct ps_connection *connection, uint32_t request, uint64_t serial)
{
	struct ps_progress *progress = find(connection->shard, connection->rank, request & PS_SUBREQUEST_INDEX_MASK);

	if (!progress || progress->record.serial == serial)
		return progress;
	if (progress->kept)
		log_later(connection->shard, progress);
	set_kept(progress, NULL);
	set_error_text(progress, NULL, 0);
	progress->record = (struct ps_progress_record){serial, .slot = progress->record.slot,
	                                               .incarnation = connection->peer->incarnation};
	return progress;
}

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

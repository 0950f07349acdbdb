#include "cluster/message.h"

#include "protocol/placement.h"
#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are copied to the wire as they are");

enum {
	SMALLEST_BUFFER = 256,
	LARGEST_IDLE_BUFFER = 1 << 17
};

static bool make_room(struct ps_bytes *buffer, size_t bytes)
{
	size_t size = ps_bytes_size(buffer);

	if (buffer->capacity - buffer->end >= bytes)
		return true;
	/* Compact only when that frees more bytes than it moves, which keeps the total cost linear. */
	if (buffer->begin > size) {
		memmove(buffer->data, buffer->data + buffer->begin, size);
		buffer->begin = 0;
		buffer->end = size;
		if (buffer->capacity - size >= bytes)
			return true;
	}
	size_t capacity = buffer->end + buffer->end / 2 + bytes + SMALLEST_BUFFER;
	uint8_t *data = realloc(buffer->data, capacity);

	if (!data)
		return false;
	buffer->data = data;
	buffer->capacity = capacity;
	return true;
}

void ps_bytes_append(struct ps_bytes *buffer, const void *data, size_t bytes)
{
	if (!bytes || buffer->broken)
		return;
	if (buffer->on_append)
		buffer->on_append(buffer);
	if (!make_room(buffer, bytes)) {
		buffer->broken = true;
		return;
	}
	memcpy(buffer->data + buffer->end, data, bytes);
	buffer->end += bytes;
}

void ps_bytes_consume(struct ps_bytes *buffer, size_t bytes)
{
	assert(bytes <= ps_bytes_size(buffer));
	buffer->begin += bytes;
	if (buffer->begin < buffer->end)
		return;
	buffer->begin = buffer->end = 0;
	if (buffer->capacity > LARGEST_IDLE_BUFFER && !buffer->broken)
		ps_bytes_free(buffer);
}

void ps_bytes_free(struct ps_bytes *buffer)
{
	free(buffer->data);
	*buffer = (struct ps_bytes){.on_append = buffer->on_append};
}

static void code_bytes(struct ps_codec *codec, void *data, size_t bytes)
{
	if (codec->out) {
		ps_bytes_append(codec->out, data, bytes);
	} else if (codec->bad || bytes > codec->left) {
		codec->bad = true;
		memset(data, 0, bytes);
	} else if (bytes) {
		memcpy(data, codec->next, bytes);
		codec->next += bytes;
		codec->left -= bytes;
	}
}

/* Copies a field as raw bytes. Not for a bool, of which only two bit patterns are valid. */
#define CODE(codec, field) code_bytes(codec, &(field), sizeof(field))

static void code_flag(struct ps_codec *codec, bool *flag)
{
	uint8_t byte = codec->out && *flag;

	CODE(codec, byte);
	*flag = byte;
}

static void code_text(struct ps_codec *codec, char *text, size_t size)
{
	uint32_t length = codec->out ? (uint32_t)strlen(text) : 0;

	CODE(codec, length);
	if (length >= size) {
		codec->bad = true;
		length = 0;
	}
	code_bytes(codec, text, length);
	text[length] = '\0';
}

static void make_printable(char *text, size_t length)
{
	for (size_t at = 0; at < length; at++)
		if ((unsigned char)text[at] < ' ' || text[at] == 0x7f)
			text[at] = ' ';
}

static void code_header(struct ps_codec *codec, struct ps_message *message)
{
	uint32_t bytes = (uint32_t)message->bytes;

	CODE(codec, bytes);
	CODE(codec, message->type);
	CODE(codec, message->id);
	CODE(codec, message->status);
	CODE(codec, message->role);
	CODE(codec, message->rank);
	CODE(codec, message->number);
	message->bytes = bytes;
}

void ps_message_put(struct ps_bytes *out, const struct ps_message *message)
{
	struct ps_message header = *message;

	code_header(&(struct ps_codec){.out = out}, &header);
	ps_bytes_append(out, message->body, message->bytes);
}

void ps_message_put_text(struct ps_bytes *out, struct ps_message message, const char *text)
{
	message.body = text;
	message.bytes = strlen(text);
	ps_message_put(out, &message);
}

void ps_message_put_body(struct ps_bytes *out, struct ps_message message, struct ps_bytes *body)
{
	message.body = body->data;
	message.bytes = body->end;
	ps_message_put(out, &message);
	out->broken |= body->broken;
	ps_bytes_free(body);
}

int ps_message_peek(const struct ps_bytes *in, size_t max_body, struct ps_message *message)
{
	if (ps_bytes_size(in) < PS_HEADER_BYTES)
		return 0;
	struct ps_codec codec = {.next = in->data + in->begin, .left = ps_bytes_size(in)};

	*message = (struct ps_message){0};
	code_header(&codec, message);
	if (message->bytes > max_body || !message->type || message->type >= PS_MESSAGE_TYPES)
		return -EPROTO;
	message->body = codec.next;
	return codec.left >= message->bytes;
}

const char *ps_message_text(const struct ps_message *message, char *text, size_t size)
{
	size_t length = message->bytes < size ? message->bytes : size - 1;

	if (length)
		memcpy(text, message->body, length);
	make_printable(text, length);
	text[length] = '\0';
	return text;
}

bool ps_code_hello(struct ps_codec *codec, struct ps_control_hello *hello)
{
	code_text(codec, hello->token, sizeof(hello->token));
	code_text(codec, hello->hostname, sizeof(hello->hostname));
	make_printable(hello->hostname, strlen(hello->hostname));
	code_text(codec, hello->machine, sizeof(hello->machine));
	CODE(codec, hello->network);
	code_text(codec, hello->from_address, sizeof(hello->from_address));
	make_printable(hello->from_address, strlen(hello->from_address));
	code_text(codec, hello->to_address, sizeof(hello->to_address));
	make_printable(hello->to_address, strlen(hello->to_address));
	CODE(codec, hello->pid);
	CODE(codec, hello->roles);
	CODE(codec, hello->rank);
	CODE(codec, hello->workers);
	CODE(codec, hello->servers);
	CODE(codec, hello->lcores);
	CODE(codec, hello->replicas);
	CODE(codec, hello->join_timeout_ns);
	code_flag(codec, &hello->serves_checkpoints);
	code_text(codec, hello->checkpoints.dir, sizeof(hello->checkpoints.dir));
	CODE(codec, hello->checkpoints.every_ns);
	CODE(codec, hello->checkpoints.timeout_ns);
	CODE(codec, hello->checkpoints.keep);
	code_flag(codec, &hello->checkpoints.incremental);
	return !codec->bad;
}

bool ps_code_welcome(struct ps_codec *codec, struct ps_control_welcome *welcome)
{
	struct ps_membership *membership = &welcome->membership;
	uint32_t position_bytes = (uint32_t)membership->restored_position_bytes;

	CODE(codec, membership->worker_rank);
	CODE(codec, membership->server_rank);
	CODE(codec, membership->incarnation);
	CODE(codec, membership->worker_count);
	CODE(codec, membership->worker_capacity);
	CODE(codec, membership->reader_capacity);
	CODE(codec, membership->reader_rank);
	code_flag(codec, &membership->is_reader);
	CODE(codec, membership->server_count);
	CODE(codec, membership->replicas);
	CODE(codec, membership->host);
	CODE(codec, membership->lcores);
	CODE(codec, membership->host_capacity);
	CODE(codec, membership->busy_threads_on_host);
	code_flag(codec, &membership->one_host);
	code_flag(codec, &membership->elastic);
	code_flag(codec, &membership->replacement);
	CODE(codec, membership->token);
	CODE(codec, membership->restored_number);
	CODE(codec, membership->restored_step);
	code_flag(codec, &membership->has_restored_state);
	code_flag(codec, &membership->tracks_changes);
	code_text(codec, membership->translation, sizeof(membership->translation));
	code_text(codec, welcome->scheduler_name, sizeof(welcome->scheduler_name));
	code_text(codec, welcome->scheduler_address, sizeof(welcome->scheduler_address));
	code_text(codec, welcome->checkpoint_dir, sizeof(welcome->checkpoint_dir));
	code_flag(codec, &welcome->one_machine);
	CODE(codec, position_bytes);
	if (position_bytes > sizeof(welcome->position))
		return false;
	code_bytes(codec, welcome->position, position_bytes);
	membership->restored_position_bytes = position_bytes;
	return !codec->bad;
}

bool ps_code_host(struct ps_codec *codec, struct ps_host *host)
{
	code_text(codec, host->endpoint_address, sizeof(host->endpoint_address));
	code_text(codec, host->name, sizeof(host->name));
	CODE(codec, host->lcores);
	CODE(codec, host->incarnation);
	return !codec->bad;
}

static void code_copy(struct ps_codec *codec, struct ps_place *place, uint32_t *epoch, enum ps_backup_state *state)
{
	uint8_t byte = (uint8_t)*state;

	CODE(codec, *place);
	CODE(codec, *epoch);
	CODE(codec, byte);
	*state = byte;
}

static bool is_valid_place(struct ps_place place, uint32_t host_count)
{
	return place.host < host_count && place.lcore < PS_VIRTUAL_SHARDS;
}

static bool is_valid_partition(const struct ps_partition *shard, uint32_t host_count)
{
	bool has_successor = shard->successor_state != PS_NO_BACKUP;

	if (shard->backup_state > PS_BACKUP_CURRENT || shard->successor_state >= PS_BACKUP_CURRENT ||
	    has_successor + shard->is_handing_over > (shard->backup_state == PS_BACKUP_CURRENT))
		return false;
	if (!is_valid_place(shard->primary, host_count) || !is_valid_place(shard->backup, host_count) ||
	    !is_valid_place(shard->successor, host_count))
		return false;
	return !ps_is_backup(shard, shard->primary.host) && !ps_is_successor(shard, shard->primary.host) &&
	       !ps_is_successor(shard, shard->backup.host);
}

static void code_partition(struct ps_codec *codec, struct ps_partition *shard, uint32_t host_count)
{
	CODE(codec, shard->primary);
	CODE(codec, shard->primary_epoch);
	code_copy(codec, &shard->backup, &shard->backup_epoch, &shard->backup_state);
	code_copy(codec, &shard->successor, &shard->successor_epoch, &shard->successor_state);
	code_flag(codec, &shard->is_handing_over);
	codec->bad |= !is_valid_partition(shard, host_count);
}

bool ps_code_map(struct ps_codec *codec, struct ps_partition_map **map, uint32_t host_count)
{
	uint32_t count = codec->out ? (*map)->count : 0;

	CODE(codec, count);
	if (!codec->out) {
		*map = count && count <= PS_VIRTUAL_SHARDS ? calloc(1, ps_map_bytes(count)) : NULL;
		if (!*map)
			return false;
		(*map)->count = count;
	}
	CODE(codec, (*map)->epoch);
	for (uint32_t shard = 0; shard < count; shard++)
		code_partition(codec, &(*map)->shards[shard], host_count);
	if (codec->bad && !codec->out) {
		free(*map);
		*map = NULL;
	}
	return !codec->bad;
}

static void code_optimizer(struct ps_codec *codec, struct til_ps_optimizer *optimizer)
{
	CODE(codec, optimizer->rule);
	code_flag(codec, &optimizer->nesterov);
	CODE(codec, optimizer->learning_rate);
	CODE(codec, optimizer->momentum);
	CODE(codec, optimizer->dampening);
	CODE(codec, optimizer->weight_decay);
	CODE(codec, optimizer->learning_rate_decay);
	CODE(codec, optimizer->initial_accumulator);
	CODE(codec, optimizer->beta1);
	CODE(codec, optimizer->beta2);
	CODE(codec, optimizer->epsilon);
	CODE(codec, optimizer->l1);
	CODE(codec, optimizer->l2);
	CODE(codec, optimizer->reserved);
}

bool ps_code_spec(struct ps_codec *codec, struct ps_table_spec *spec)
{
	struct til_ps_table_options *options = &spec->options;

	if (!codec->out) {
		memset(spec, 0, sizeof(*spec));
		options->size = sizeof(*options);
	}
	code_text(codec, spec->name, sizeof(spec->name));
	CODE(codec, options->length);
	CODE(codec, options->row_length);
	CODE(codec, options->type);
	CODE(codec, options->consistency);
	CODE(codec, options->staleness);
	CODE(codec, options->flags);
	CODE(codec, options->initializer);
	CODE(codec, options->initial_mean);
	CODE(codec, options->initial_scale);
	CODE(codec, options->seed);
	CODE(codec, options->memory_limit);
	code_optimizer(codec, &options->optimizer);
	CODE(codec, options->storage);
	CODE(codec, options->admit_after);
	CODE(codec, options->admit_memory);
	CODE(codec, options->expire_after);
	return !codec->bad;
}

bool ps_code_served_table(struct ps_codec *codec, struct ps_served_table *table)
{
	CODE(codec, table->id);
	return ps_code_spec(codec, &table->spec);
}

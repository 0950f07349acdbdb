#include "server/state.h"

#include <inttypes.h>
#include <string.h>

enum {
	PART_ALIGNMENT = 16
};

static size_t aligned(size_t bytes)
{
	return (bytes + PART_ALIGNMENT - 1) / PART_ALIGNMENT * PART_ALIGNMENT;
}

void ps_call_release(struct ps_call *call)
{
	if (atomic_load_explicit(&call->references, memory_order_acquire) == 1 ||
	    atomic_fetch_sub_explicit(&call->references, 1, memory_order_acq_rel) == 1)
		free(call);
}

/* NULL if out of memory. */
static struct ps_call *create_call(const struct ps_parts_extension *parts, uint64_t total)
{
	size_t room = aligned(sizeof(struct ps_call));
	struct ps_call *call = malloc(room + total + (size_t)TIL_PS_MAX_PARTS * PART_ALIGNMENT);

	if (!call)
		return NULL;
	for (int part = 0; part < TIL_PS_MAX_PARTS; part++) {
		call->incoming.message.parts[part] = (struct til_ps_part){(uint8_t *)call + room, parts->bytes[part]};
		room += aligned(parts->bytes[part]);
	}
	atomic_init(&call->references, 1);
	return call;
}

struct ps_call *ps_tensor_create(const void *data, uint64_t bytes)
{
	struct ps_call *tensor = create_call(&(struct ps_parts_extension){{0, bytes}}, bytes);

	if (!tensor)
		til_fail(-ENOMEM, "the server has no memory to keep an answer of %" PRIu64 " bytes", bytes);
	else if (bytes)
		memcpy(ps_tensor_bytes(tensor).data, data, bytes);
	return tensor;
}

static void release_tensor(void *context)
{
	ps_call_release(context);
}

void ps_tensor_answer(struct ps_exchange *exchange, struct ps_call *tensor, uint64_t at, uint64_t bytes)
{
	tensor->references++;
	memset(exchange->sources, 0, sizeof(exchange->sources));
	exchange->sources[0] = (struct til_ps_part){(uint8_t *)ps_tensor_bytes(tensor).data + at, bytes};
	exchange->reply.bytes = bytes;
	exchange->cleanup = (struct ps_cleanup){release_tensor, tensor};
	if (exchange == exchange->connection->arriving)
		exchange->body.on_end = ps_exchange_finish;
	else
		ps_exchange_finish(exchange);
}

static void receive_parts(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	ps_scatter(((struct ps_call *)exchange->work)->incoming.message.parts, exchange->body.received, data, bytes);
}

static void dispatch_call(struct ps_exchange *exchange)
{
	struct ps_shard *shard = exchange->connection->shard;
	struct ps_call *call = exchange->work;

	exchange->body.on_end = NULL;
	atomic_store_explicit(&call->host, shard->options.context, memory_order_relaxed);
	LIST_INSERT_HEAD(&shard->calls, call, unanswered);
	if (exchange->header.op != PS_OP_CALL)
		ps_mailbox_handle_call(shard, call);
	else if (shard->options.called && call->service < TIL_PS_MAX_SERVICES)
		shard->options.called(shard->options.context, call);
	else
		ps_call_fail(call, -ENOENT, "the server has no such service");
}

void ps_call_begin(struct ps_exchange *exchange, const struct ps_parts_extension *parts)
{
	uint64_t limit = ps_options_of(exchange)->message_max, total = 0;
	struct ps_call *call;
	bool fits = true;

	exchange->work = NULL;
	for (int part = 0; part < TIL_PS_MAX_PARTS; part++) {
		fits &= parts->bytes[part] <= limit;
		total += parts->bytes[part];
	}
	if (total != exchange->header.bytes) {
		ps_exchange_fail(exchange, -EPROTO, "a call's parts do not add up to its size");
		return;
	}
	call = fits && total <= limit ? create_call(parts, total) : NULL;
	if (!call) {
		ps_exchange_fail(exchange, -ENOMEM, "the server has no memory for a message of %" PRIu64 " bytes",
		                 total);
		return;
	}
	call->incoming.worker = (int)exchange->connection->rank;
	call->incoming.priority = exchange->connection->urgent;
	call->service = exchange->header.target;
	call->exchange = exchange;
	exchange->work = call;
	exchange->body.on_data = receive_parts;
	exchange->body.on_end = dispatch_call;
}

void ps_call_orphan(struct ps_exchange *exchange)
{
	struct ps_call *call = exchange->work;

	call->exchange = NULL;
	if (exchange->body.on_end == dispatch_call)
		ps_call_release(call);
}

void ps_calls_detach(struct ps_shard *shard)
{
	/* Once its host is gone, a call's owner may free it at any time. */
	for (struct ps_call *call; (call = LIST_FIRST(&shard->calls));) {
		LIST_REMOVE(call, unanswered);
		call->host = NULL;
	}
}

struct ps_exchange *ps_call_take_exchange(struct ps_call *call)
{
	struct ps_exchange *exchange = call->exchange;

	LIST_REMOVE(call, unanswered);
	atomic_store_explicit(&call->host, NULL, memory_order_relaxed);
	call->exchange = NULL;
	if (exchange)
		exchange->work = NULL;
	return exchange;
}

void ps_call_fail(struct ps_call *call, int error, const char *reason)
{
	struct ps_exchange *exchange = ps_call_take_exchange(call);

	if (exchange)
		ps_exchange_fail(exchange, error, "%s", reason);
	ps_call_release(call);
}

void ps_call_refuse(struct ps_call *call, const char *reason)
{
	ps_call_fail(call, -EREMOTEIO, reason);
}

static int copy_sources(struct ps_exchange *exchange)
{
	uint8_t *to;

	if (ps_buffer_reserve(&exchange->owned, exchange->reply.bytes))
		return -ENOMEM;
	to = exchange->owned.data;
	for (int part = 0; part < TIL_PS_MAX_PARTS; part++) {
		struct til_ps_part *source = &exchange->sources[part];

		if (source->bytes) {
			source->data = memcpy(to, source->data, source->bytes);
			to += source->bytes;
		}
	}
	return 0;
}

/* A reply sent without a copy keeps a reference to its call, because it may point into the call's message. */
struct held_reply {
	struct ps_call *call;
	void (*sent)(void *context);
	void *context;
};

static void release_held_reply(void *context)
{
	struct held_reply *held = context;

	held->sent(held->context);
	ps_call_release(held->call);
}

int ps_call_answer(struct ps_call *call, const struct til_ps_message *reply, void (*sent)(void *context), void *context)
{
	struct ps_exchange *exchange = ps_call_take_exchange(call);
	struct held_reply held = {call, sent, context};
	int status = 0;

	if (exchange) {
		exchange->reply.in_parts = true;
		for (int part = 0; part < TIL_PS_MAX_PARTS; part++) {
			exchange->sources[part] = reply ? reply->parts[part] : (struct til_ps_part){0};
			exchange->reply.bytes += exchange->sources[part].bytes;
		}
		status = sent ? ps_buffer_reserve(&exchange->owned, sizeof(held)) : copy_sources(exchange);
	}
	if (exchange && !status && sent) {
		exchange->cleanup.run = release_held_reply;
		exchange->cleanup.context = memcpy(exchange->owned.data, &held, sizeof(held));
		ps_exchange_finish(exchange);
		return 0;
	}
	if (status)
		ps_exchange_fail(exchange, status, "the server has no memory for its answer");
	else if (exchange)
		ps_exchange_finish(exchange);
	if (sent)
		sent(context);
	ps_call_release(call);
	return status;
}

/* Sending replies, as far as each is ready and its connection has credit. */
#include "server/replica/replica.h"

#include <stdarg.h>
#include <stdio.h>

/* The fixed cost of one call of a gather function, expressed as the number of bytes that would take as long. */
#define GATHER_OVERHEAD_BYTES 256u

static void set_error(struct ps_exchange *exchange, int error, const char *text)
{
	size_t bytes = strlen(text);

	if (exchange->body.progress)
		ps_progress_note_error(exchange, error, text);

	if (ps_buffer_reserve(&exchange->owned, bytes + 1))
		bytes = 0;
	else
		memcpy(exchange->owned.data, text, bytes);
	ps_exchange_stop_waiting(exchange);
	exchange->reply.status = (uint8_t)-error;
	exchange->sources[0] = (struct til_ps_part){exchange->owned.data, bytes};
	exchange->reply.bytes = exchange->reply.ready = bytes;
	exchange->reply.sent = 0;
	exchange->reply.gather = NULL;
	exchange->body.on_data = NULL;
	exchange->body.on_end = NULL;
	exchange->reply.in_parts = exchange->reply.header_sent = false;
	exchange->header.flags &= (uint8_t)~PS_FLAG_WINDOW;
	exchange->reply.complete = true;
}

static int gather_block(struct ps_exchange *exchange)
{
	struct ps_shard *shard = exchange->connection->shard;
	struct ps_block *block = shard->spare_blocks;
	long bytes;

	if (!block) {
		block = aligned_alloc(_Alignof(struct ps_block), sizeof(*block));
		if (!block)
			return til_fail(-ENOMEM, "the server is out of memory for a reply");
		block->next = NULL;
		shard->spare_blocks = block;
	}
	bytes = exchange->reply.gather(exchange, block->data);
	if (bytes < 0)
		return (int)bytes;
	shard->spare_blocks = block->next;
	block->next = NULL;
	block->bytes = (uint32_t)bytes;
	block->sent = 0;
	*(exchange->reply.newest_block ? &exchange->reply.newest_block->next : &exchange->reply.blocks) = block;
	exchange->reply.newest_block = block;
	return 0;
}

static bool needs_gathering(const struct ps_reply *reply)
{
	const struct ps_block *block = reply->newest_block;

	return reply->gather && reply->sent < reply->ready && (!block || block->sent == block->bytes);
}

/* The next contiguous bytes of the reply that are ready to send. */
static struct til_ps_part next_bytes(const struct ps_exchange *exchange)
{
	struct til_ps_part next;

	if (exchange->reply.sent == exchange->reply.ready)
		return (struct til_ps_part){0};
	if (exchange->reply.gather) {
		struct ps_block *block = exchange->reply.newest_block;

		return (struct til_ps_part){block->data + block->sent, block->bytes - block->sent};
	}
	next = ps_parts_at(exchange->sources, exchange->reply.sent);
	return (struct til_ps_part){next.data, til_min(next.bytes, exchange->reply.ready - exchange->reply.sent)};
}

static void count_sent(struct ps_exchange *exchange, uint32_t bytes, int lent)
{
	exchange->reply.lent += (uint32_t)lent;
	exchange->connection->shard->lent += (uint32_t)lent;
	exchange->reply.sent += bytes;
	assert(exchange->reply.sent <= exchange->reply.ready);
	if (exchange->reply.gather && bytes) {
		exchange->reply.newest_block->sent += bytes;
		exchange->reply.newest_block->until = exchange->reply.lent;
	}
}

static int write_to_window(struct ps_exchange *exchange)
{
	struct ps_outbox *outbox = &exchange->connection->outbox;
	struct til_ps_part next = next_bytes(exchange);
	uint32_t bytes = (uint32_t)til_min(next.bytes, outbox->write_max);
	int lent = ps_outbox_write(outbox, next.data, bytes, exchange->window.address + exchange->reply.sent,
	                           exchange->window.rkey, exchange);

	if (lent >= 0)
		count_sent(exchange, bytes, lent);
	return lent;
}

static int send_reply(struct ps_exchange *exchange)
{
	struct ps_reply *reply = &exchange->reply;
	struct {
		struct ps_header header;
		struct ps_parts_extension parts;
	} message;
	uint8_t joined[PS_INLINE_MAX - sizeof(message)];
	struct til_ps_part next = next_bytes(exchange);
	uint32_t header_bytes = sizeof(message.header), bytes;
	int lent;

	message.header = (struct ps_header){
	        .magic = PS_MAGIC,
	        .op = reply->header_sent ? PS_OP_MORE : PS_OP_REPLY,
	        .flags = exchange->header.flags & (PS_FLAG_WINDOW | PS_FLAG_ROUND),
	        .status = reply->status,
	        .request = exchange->header.request,
	        .target = exchange->header.target,
	        .round = exchange->header.round,
	        .bytes = reply->bytes,
	        .count = reply->sent,
	};
	if (reply->in_parts && !reply->header_sent) {
		message.header.flags |= PS_FLAG_PARTS;
		for (int part = 0; part < TIL_PS_MAX_PARTS; part++)
			message.parts.bytes[part] = exchange->sources[part].bytes;
		header_bytes = sizeof(message);
		/* Copy small parts together, so that they go as one inline message and not one message each. */
		if (reply->bytes <= sizeof(joined)) {
			ps_gather(joined, exchange->sources);
			next = (struct til_ps_part){joined, reply->bytes};
		}
	}
	bytes = (uint32_t)til_min(next.bytes, PS_SEND_MAX - header_bytes);
	lent = ps_outbox_send(&exchange->connection->outbox, &message, header_bytes, next.data, bytes,
	                      reply->sent + bytes == reply->bytes, exchange);
	if (lent < 0)
		return lent;
	count_sent(exchange, bytes, lent);
	reply->header_sent = true;
	reply->answered = reply->sent == reply->bytes;
	return 0;
}

static bool can_write(const struct ps_exchange *exchange)
{
	return exchange->header.flags & PS_FLAG_WINDOW && exchange->reply.sent < exchange->reply.ready;
}

static bool has_output(const struct ps_exchange *exchange)
{
	return can_write(exchange) || (exchange->reply.complete && !exchange->reply.is_withheld &&
	                               exchange->body.received == exchange->header.bytes);
}

/* Send the exchange's next message, and dequeue the exchange if nothing more is ready. */
static int send_next(struct ps_exchange *exchange)
{
	int status = needs_gathering(&exchange->reply) ? gather_block(exchange) : 0;

	if (status)
		set_error(exchange, status, til_last_error());
	if (has_output(exchange) && (can_write(exchange) ? write_to_window(exchange) : send_reply(exchange)) < 0)
		return -EAGAIN;
	if (exchange->reply.answered || !has_output(exchange))
		ps_exchange_dequeue(exchange);
	if (exchange->reply.answered && exchange->reply.acknowledged == exchange->reply.lent)
		ps_exchange_recycle(exchange);
	return 0;
}

unsigned ps_connection_transmit(struct ps_connection *connection)
{
	struct ps_exchange *exchange;
	unsigned count = 0;
	uint64_t gathered = 0;

	if (TAILQ_FIRST(&connection->outgoing) != TAILQ_LAST(&connection->outgoing, ps_exchange_list))
		ps_outbox_cork(&connection->outbox);
	while ((exchange = TAILQ_FIRST(&connection->outgoing)) && ps_outbox_has_credit(&connection->outbox)) {
		const struct ps_reply *reply = &exchange->reply;
		uint64_t gathers = needs_gathering(reply) ? reply->ready - reply->sent + GATHER_OVERHEAD_BYTES : 0;

		/*
		 * Gather about one batch per pass of the loop. That takes microseconds, in which the worker unpacks the
		 * last one.
		 */
		if ((gathers && gathered >= PS_BATCH_BYTES) || send_next(exchange)) {
			ps_connection_schedule(connection);
			break;
		}
		gathered += gathers;
		count++;
	}
	if (ps_outbox_uncork(&connection->outbox))
		ps_connection_schedule(connection);
	return count;
}

void ps_connection_schedule(struct ps_connection *connection)
{
	if (connection->scheduled || connection->closed)
		return;
	connection->scheduled = true;
	if (connection->urgent)
		TAILQ_INSERT_HEAD(&connection->shard->scheduled, connection, link);
	else
		TAILQ_INSERT_TAIL(&connection->shard->scheduled, connection, link);
}

static void enqueue(struct ps_exchange *exchange)
{
	if (exchange->reply.queued || !has_output(exchange))
		return;
	exchange->reply.queued = true;
	TAILQ_INSERT_TAIL(&exchange->connection->outgoing, exchange, outgoing);
	ps_connection_schedule(exchange->connection);
}

void ps_exchange_allow(struct ps_exchange *exchange, uint64_t ready)
{
	exchange->reply.ready = til_min(ready, exchange->reply.bytes);
	enqueue(exchange);
}

void ps_exchange_set_ready(struct ps_exchange *exchange, uint64_t ready)
{
	if (exchange->connection->shard->withholds)
		ps_withhold(exchange, ready);
	else
		ps_exchange_allow(exchange, ready);
}

static bool answers_in_one_small_message(const struct ps_exchange *exchange)
{
	return exchange->reply.bytes <= PS_INLINE_MAX - sizeof(struct ps_header) - sizeof(struct ps_parts_extension) &&
	       !exchange->reply.gather && !(exchange->header.flags & PS_FLAG_WINDOW) &&
	       exchange->body.received == exchange->header.bytes;
}

void ps_exchange_finish(struct ps_exchange *exchange)
{
	struct ps_connection *connection = exchange->connection;

	ps_exchange_stop_waiting(exchange);
	exchange->reply.complete = true;
	if (connection->shard->withholds) {
		ps_withhold(exchange, exchange->reply.bytes);
		return;
	}
	exchange->reply.ready = exchange->reply.bytes;
	if (answers_in_one_small_message(exchange) && TAILQ_EMPTY(&connection->outgoing) && !exchange->reply.lent &&
	    ps_outbox_has_credit(&connection->outbox) && !send_reply(exchange))
		ps_exchange_recycle(exchange);
	else
		enqueue(exchange);
}

void ps_exchange_fail(struct ps_exchange *exchange, int error, const char *format, ...)
{
	char text[TIL_ERROR_MAX];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	set_error(exchange, error, text);
	ps_exchange_set_ready(exchange, exchange->reply.bytes);
}

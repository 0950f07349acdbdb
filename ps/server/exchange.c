/* The life of a request on a shard, and the sending of its answer. */
#include "server/state.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Above this, a buffer is freed rather than kept for the next request. */
#define KEPT_BUFFER_BYTES (1u << 20)
/* What a gathering costs besides its bytes, as that many more. */
#define GATHER_OVERHEAD_BYTES 256u

struct ps_exchange *ps_exchange_create(struct ps_connection *connection)
{
	struct ps_exchange *exchange = LIST_FIRST(&connection->shard->spare_exchanges);

	if (exchange) {
		LIST_REMOVE(exchange, sibling);
		memset(&exchange->table, 0,
		       offsetof(struct ps_exchange, sources) - offsetof(struct ps_exchange, table));
	} else if (!(exchange = calloc(1, sizeof(*exchange)))) {
		return NULL;
	}
	exchange->connection = connection;
	LIST_INSERT_HEAD(&connection->exchanges, exchange, sibling);
	return exchange;
}

static void free_oldest_block(struct ps_exchange *exchange)
{
	struct ps_shard *shard = exchange->connection->shard;
	struct ps_block *block = exchange->blocks;

	exchange->blocks = block->next;
	if (!block->next)
		exchange->newest_block = NULL;
	block->next = shard->spare_blocks;
	shard->spare_blocks = block;
}

static void dequeue(struct ps_exchange *exchange)
{
	if (exchange->queued)
		TAILQ_REMOVE(&exchange->connection->outgoing, exchange, outgoing);
	exchange->queued = false;
}

static void recycle(struct ps_exchange *exchange)
{
	while (exchange->blocks)
		free_oldest_block(exchange);
	if (exchange->release)
		exchange->release(exchange->release_context);
	if (exchange->owned.capacity > KEPT_BUFFER_BYTES)
		ps_buffer_free(&exchange->owned);
	LIST_REMOVE(exchange, sibling);
	LIST_INSERT_HEAD(&exchange->connection->shard->spare_exchanges, exchange, sibling);
}

void ps_exchange_drop(struct ps_exchange *exchange)
{
	ps_exchange_unpark(exchange);
	dequeue(exchange);
	exchange->connection->shard->lent -= exchange->lent - exchange->acknowledged;
	if (exchange->head.flags & PS_FLAG_PARTS && exchange->work)
		ps_call_orphan(exchange);
	recycle(exchange);
}

void ps_exchange_free_spares(struct ps_shard *shard)
{
	for (struct ps_exchange *exchange = LIST_FIRST(&shard->spare_exchanges), *next; exchange; exchange = next) {
		next = LIST_NEXT(exchange, sibling);
		ps_buffer_free(&exchange->owned);
		free(exchange);
	}
	for (struct ps_block *block = shard->spare_blocks, *next; block; block = next) {
		next = block->next;
		free(block);
	}
}

void ps_exchange_acknowledged(void *owner)
{
	struct ps_exchange *exchange = owner;

	exchange->acknowledged++;
	exchange->connection->shard->lent--;
	while (exchange->blocks && exchange->blocks->sent == exchange->blocks->bytes &&
	       (int32_t)(exchange->acknowledged - exchange->blocks->until) >= 0)
		free_oldest_block(exchange);
	if (exchange->answered && exchange->acknowledged == exchange->lent)
		recycle(exchange);
}

static void set_error(struct ps_exchange *exchange, int error, const char *sentence)
{
	size_t bytes = strlen(sentence);

	if (ps_buffer_reserve(&exchange->owned, bytes + 1))
		bytes = 0;
	else
		memcpy(exchange->owned.data, sentence, bytes);
	exchange->status = (uint8_t)-error;
	exchange->sources[0] = (struct til_ps_part){exchange->owned.data, bytes};
	exchange->reply_bytes = exchange->ready = bytes;
	exchange->sent = 0;
	exchange->gather = NULL;
	exchange->take = NULL;
	exchange->taken = NULL;
	exchange->in_parts = exchange->announced = false;
	exchange->head.flags &= (uint8_t)~PS_FLAG_WINDOW;
	exchange->complete = true;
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
	bytes = exchange->gather(exchange, block->data);
	if (bytes < 0)
		return (int)bytes;
	shard->spare_blocks = block->next;
	block->next = NULL;
	block->bytes = (uint32_t)bytes;
	block->sent = 0;
	*(exchange->newest_block ? &exchange->newest_block->next : &exchange->blocks) = block;
	exchange->newest_block = block;
	return 0;
}

static bool needs_gathering(const struct ps_exchange *exchange)
{
	const struct ps_block *block = exchange->newest_block;

	return exchange->gather && exchange->sent < exchange->ready && (!block || block->sent == block->bytes);
}

/* The reply's next bytes that lie together and may go. */
static struct til_ps_part next_bytes(const struct ps_exchange *exchange)
{
	struct til_ps_part next;

	if (exchange->sent == exchange->ready)
		return (struct til_ps_part){0};
	if (exchange->gather) {
		struct ps_block *block = exchange->newest_block;

		return (struct til_ps_part){block->data + block->sent, block->bytes - block->sent};
	}
	next = ps_parts_at(exchange->sources, exchange->sent);
	return (struct til_ps_part){next.data, til_min(next.bytes, exchange->ready - exchange->sent)};
}

static void count_sent(struct ps_exchange *exchange, uint32_t bytes, int lent)
{
	exchange->lent += (uint32_t)lent;
	exchange->connection->shard->lent += (uint32_t)lent;
	exchange->sent += bytes;
	if (exchange->gather && bytes) {
		exchange->newest_block->sent += bytes;
		exchange->newest_block->until = exchange->lent;
	}
}

static int write_to_window(struct ps_exchange *exchange)
{
	struct ps_outbox *outbox = &exchange->connection->outbox;
	struct til_ps_part next = next_bytes(exchange);
	uint32_t bytes = (uint32_t)til_min(next.bytes, outbox->write_max);
	int lent = ps_outbox_write(outbox, next.data, bytes, exchange->window.address + exchange->sent,
	                           exchange->window.rkey, exchange);

	if (lent >= 0)
		count_sent(exchange, bytes, lent);
	return lent;
}

static int send_reply(struct ps_exchange *exchange)
{
	struct {
		struct ps_head head;
		struct ps_parts_extension parts;
	} message;
	uint8_t joined[PS_INLINE_MAX - sizeof(message)];
	struct til_ps_part next = next_bytes(exchange);
	uint32_t head_bytes = sizeof(message.head), bytes;
	int lent;

	message.head = (struct ps_head){
	        .magic = PS_MAGIC,
	        .op = exchange->announced ? PS_OP_MORE : PS_OP_REPLY,
	        .flags = exchange->head.flags & PS_FLAG_WINDOW,
	        .status = exchange->status,
	        .request = exchange->head.request,
	        .target = exchange->head.target,
	        .bytes = exchange->reply_bytes,
	        .count = exchange->sent,
	};
	if (exchange->in_parts && !exchange->announced) {
		message.head.flags |= PS_FLAG_PARTS;
		for (int part = 0; part < TIL_PS_MAX_PARTS; part++)
			message.parts.bytes[part] = exchange->sources[part].bytes;
		head_bytes = sizeof(message);
		/* Joined, they fit one inline message; apart they would be one message each. */
		if (exchange->reply_bytes <= sizeof(joined)) {
			ps_gather(joined, exchange->sources);
			next = (struct til_ps_part){joined, exchange->reply_bytes};
		}
	}
	bytes = (uint32_t)til_min(next.bytes, PS_SEND_MAX - head_bytes);
	lent = ps_outbox_send(&exchange->connection->outbox, &message, head_bytes, next.data, bytes,
	                      exchange->sent + bytes == exchange->reply_bytes, exchange);
	if (lent < 0)
		return lent;
	count_sent(exchange, bytes, lent);
	exchange->announced = true;
	exchange->answered = exchange->sent == exchange->reply_bytes;
	return 0;
}

static bool has_output(const struct ps_exchange *exchange)
{
	if (exchange->head.flags & PS_FLAG_WINDOW && exchange->sent < exchange->ready)
		return true;
	return exchange->complete && exchange->received == exchange->head.bytes;
}

/* Send the exchange's next message, and let it go if that was its last for now. */
static int send_next(struct ps_exchange *exchange)
{
	int status = needs_gathering(exchange) ? gather_block(exchange) : 0;

	if (status)
		set_error(exchange, status, til_last_error());
	if (has_output(exchange)) {
		bool to_window = exchange->head.flags & PS_FLAG_WINDOW && exchange->sent < exchange->ready;

		if ((to_window ? write_to_window(exchange) : send_reply(exchange)) < 0)
			return -EAGAIN;
	}
	if (exchange->answered || !has_output(exchange))
		dequeue(exchange);
	if (exchange->answered && exchange->acknowledged == exchange->lent)
		recycle(exchange);
	return 0;
}

unsigned ps_connection_pump(struct ps_connection *connection)
{
	struct ps_exchange *exchange;
	unsigned count = 0;
	uint64_t gathered = 0;

	if (TAILQ_FIRST(&connection->outgoing) != TAILQ_LAST(&connection->outgoing, ps_exchange_list))
		ps_outbox_cork(&connection->outbox);
	while ((exchange = TAILQ_FIRST(&connection->outgoing)) && ps_outbox_has_credit(&connection->outbox)) {
		uint64_t gathers =
		        needs_gathering(exchange) ? exchange->ready - exchange->sent + GATHER_OVERHEAD_BYTES : 0;

		/* One slice of gathering a pass: it takes microseconds, and the worker unpacks it meanwhile. */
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
	if (exchange->queued || !has_output(exchange))
		return;
	exchange->queued = true;
	TAILQ_INSERT_TAIL(&exchange->connection->outgoing, exchange, outgoing);
	ps_connection_schedule(exchange->connection);
}

void ps_exchange_offer(struct ps_exchange *exchange, uint64_t ready)
{
	exchange->ready = til_min(ready, exchange->reply_bytes);
	enqueue(exchange);
}

static bool answers_in_one_small_message(const struct ps_exchange *exchange)
{
	return exchange->reply_bytes <= PS_INLINE_MAX - sizeof(struct ps_head) - sizeof(struct ps_parts_extension) &&
	       !exchange->gather && !(exchange->head.flags & PS_FLAG_WINDOW) &&
	       exchange->received == exchange->head.bytes;
}

void ps_exchange_finish(struct ps_exchange *exchange)
{
	struct ps_connection *connection = exchange->connection;

	ps_exchange_unpark(exchange);
	exchange->complete = true;
	exchange->ready = exchange->reply_bytes;
	if (answers_in_one_small_message(exchange) && TAILQ_EMPTY(&connection->outgoing) && !exchange->lent &&
	    ps_outbox_has_credit(&connection->outbox) && !send_reply(exchange))
		recycle(exchange);
	else
		enqueue(exchange);
}

void ps_exchange_fail(struct ps_exchange *exchange, int error, const char *format, ...)
{
	char sentence[TIL_ERROR_MAX];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(sentence, sizeof(sentence), format, arguments);
	va_end(arguments);
	ps_exchange_unpark(exchange);
	set_error(exchange, error, sentence);
	enqueue(exchange);
}

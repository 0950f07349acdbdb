/* Allocating a shard's exchanges, and freeing each once its reply has been sent and acknowledged. */
#include "server/replica/replica.h"

/* Above this, a buffer is freed rather than kept for the next request. */
#define KEPT_BUFFER_BYTES (1u << 20)

struct ps_exchange *ps_exchange_create(struct ps_connection *connection)
{
	struct ps_exchange *exchange = LIST_FIRST(&connection->shard->spare_exchanges);

	if (exchange)
		LIST_REMOVE(exchange, sibling);
	else if (!(exchange = calloc(1, sizeof(*exchange))))
		return NULL;
	exchange->body = (struct ps_body){0};
	exchange->reply = (struct ps_reply){0};
	exchange->cleanup = (struct ps_cleanup){0};
	exchange->connection = connection;
	LIST_INSERT_HEAD(&connection->exchanges, exchange, sibling);
	return exchange;
}

static void free_oldest_block(struct ps_exchange *exchange)
{
	struct ps_shard *shard = exchange->connection->shard;
	struct ps_block *block = exchange->reply.blocks;

	exchange->reply.blocks = block->next;
	if (!block->next)
		exchange->reply.newest_block = NULL;
	block->next = shard->spare_blocks;
	shard->spare_blocks = block;
}

void ps_exchange_recycle(struct ps_exchange *exchange)
{
	assert(!exchange->wait.queue && !exchange->reply.queued);
	while (exchange->reply.blocks)
		free_oldest_block(exchange);
	if (exchange->cleanup.run)
		exchange->cleanup.run(exchange->cleanup.context);
	if (exchange->owned.capacity > KEPT_BUFFER_BYTES)
		ps_buffer_free(&exchange->owned);
	LIST_REMOVE(exchange, sibling);
	LIST_INSERT_HEAD(&exchange->connection->shard->spare_exchanges, exchange, sibling);
}

void ps_exchange_drop(struct ps_exchange *exchange)
{
	ps_exchange_stop_waiting(exchange);
	ps_exchange_dequeue(exchange);
	if (exchange->reply.is_withheld)
		ps_withheld_drop(exchange);
	exchange->connection->shard->lent -= exchange->reply.lent - exchange->reply.acknowledged;
	if (exchange->header.flags & PS_FLAG_PARTS && exchange->work)
		ps_call_orphan(exchange);
	ps_exchange_recycle(exchange);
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

	assert(exchange->reply.acknowledged != exchange->reply.lent && exchange->connection->shard->lent);
	exchange->reply.acknowledged++;
	exchange->connection->shard->lent--;
	while (exchange->reply.blocks && exchange->reply.blocks->sent == exchange->reply.blocks->bytes &&
	       (int32_t)(exchange->reply.acknowledged - exchange->reply.blocks->until) >= 0)
		free_oldest_block(exchange);
	if (exchange->reply.answered && exchange->reply.acknowledged == exchange->reply.lent)
		ps_exchange_recycle(exchange);
}

/* Requests on dense tables. Pushed values are applied straight from the receive buffer. */
#include "server/replica/replica.h"

#include "store/reduce.h"
#include <inttypes.h>

static long gather_narrowed(struct ps_exchange *exchange, uint8_t *block)
{
	const struct ps_table *table = exchange->table;
	size_t bytes = til_min(exchange->reply.ready - exchange->reply.sent, PS_CHUNK_BYTES);

	ps_narrow(block, (const float *)ps_dense_values(table->store) + (exchange->reply.sent >> table->shift),
	          bytes >> table->shift, table->options.type);
	return (long)bytes;
}

static void prepare_reply(struct ps_exchange *exchange, const struct ps_table *table)
{
	exchange->reply.bytes = table->bytes;
	if (ps_state_type(table->options.type) == table->options.type)
		exchange->sources[0] = (struct til_ps_part){(void *)ps_dense_values(table->store), table->bytes};
	else
		exchange->reply.gather = gather_narrowed;
}

static void receive_set(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	const struct ps_table *table = exchange->table;

	if (table->shard->log)
		ps_log_set(table, exchange->body.received >> table->shift, bytes >> table->shift, data);
	ps_dense_set(table->store, exchange->body.received >> table->shift, bytes >> table->shift, data);
}

__attribute__((noinline)) static void log_and_apply(struct ps_exchange *exchange, uint64_t at, size_t count,
                                                    const uint8_t *data)
{
	ps_log_gradient(exchange->table, &exchange->update, at, count, data);
	ps_dense_update(exchange->table->store, &exchange->update, at, count, data, NULL);
}

static void apply(struct ps_exchange *exchange, uint64_t offset, const uint8_t *data, size_t bytes)
{
	const struct ps_table *table = exchange->table;

	if (table->shard->log)
		log_and_apply(exchange, offset >> table->shift, bytes >> table->shift, data);
	else
		ps_dense_update(table->store, &exchange->update, offset >> table->shift, bytes >> table->shift, data,
		                NULL);
}

static void receive_push(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	apply(exchange, exchange->body.received, data, bytes);
}

/* The reply follows the push chunk by chunk, while each is still in the cache. */
static void receive_push_and_reply(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	uint64_t applied = (exchange->body.received + bytes) / PS_CHUNK_BYTES * PS_CHUNK_BYTES;

	apply(exchange, exchange->body.received, data, bytes);
	if (applied > exchange->reply.ready)
		ps_exchange_set_ready(exchange, applied);
}

static void receive_rows(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	ps_connection_assemble(exchange, data, bytes, exchange->table->row_bytes, apply);
}

static void push_received(struct ps_exchange *exchange)
{
	ps_table_count_push(exchange);
	if (exchange->header.flags & PS_FLAG_PULL)
		ps_table_answer_pull(exchange);
	else
		ps_exchange_finish(exchange);
}

static void begin_push(struct ps_exchange *exchange, const struct ps_table *table)
{
	bool answers_early = exchange->header.flags & PS_FLAG_WINDOW && table->options.consistency == TIL_PS_ASYNC;

	ps_exchange_begin_update(exchange, table);
	exchange->body.on_data = ps_updates_whole_rows(&table->options) ? receive_rows
	                         : answers_early                        ? receive_push_and_reply
	                                                                : receive_push;
	exchange->body.on_end = push_received;
}

static void finish_elements(void *context, uint64_t at, size_t count, const void *last, void *wide_sum)
{
	struct ps_table *table = context;

	ps_table_begin_round_update(table);
	if (table->snapshot)
		ps_observer_save(table, at + count);
	if (table->zero_copy.fanout)
		til_fanout_invalidate(table->zero_copy.fanout, at << table->shift, count << table->shift);

	const void *total = table->shard->log ? ps_log_total(table, at, count, last, wide_sum) : NULL;

	ps_dense_update(table->store, &table->update, at, count, total ? NULL : last, total ? total : wide_sum);
}

static void send_closed_chunks(struct ps_table *table)
{
	uint64_t closed = ps_round_closed(&table->round) << table->shift;
	struct ps_exchange *exchange;

	if (closed == table->ready_bytes || closed == table->bytes)
		return;
	table->ready_bytes = closed;
	/* Chunks of whole rows end anywhere, but a payload's CRC is shared only if it starts on a boundary. */
	if (table->zero_copy.fanout)
		closed -= closed % TIL_FANOUT_BLOCK;
	TAILQ_FOREACH (exchange, &table->pushes, wait.link)
		ps_exchange_set_ready(exchange, closed);
}

static bool end_round_if_closed(struct ps_table *table)
{
	if (table->round.finished != table->round.options.length)
		return false;
	ps_round_restart(&table->round);
	table->ready_bytes = 0;
	ps_table_end_round(table);
	return true;
}

static void receive_round_push(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	struct ps_table *table = exchange->table;

	ps_round_add(&table->round, exchange->connection->rank, exchange->body.received >> table->shift,
	             bytes >> table->shift, data);
	send_closed_chunks(table);
}

static void round_push_received(struct ps_exchange *exchange)
{
	struct ps_table *table = exchange->table;
	uint32_t rank = exchange->connection->rank; /* Ending the round may free the exchange. */

	if (end_round_if_closed(table))
		ps_shard_count_straggler(table->shard, rank);
}

void ps_dense_remove_worker(struct ps_table *table, uint32_t rank)
{
	ps_round_remove_worker(&table->round, rank);
	if (!end_round_if_closed(table))
		send_closed_chunks(table);
}

/* With many workers each WRITE is small, and closing chunks of that size lets answers leave while pushes arrive. */
static uint64_t round_chunk_length(const struct ps_table *table)
{
	if (ps_updates_whole_rows(&table->options))
		return ps_chunk_length(&table->options);
	return ps_write_size(table->shard->options.credits) >> table->shift;
}

int ps_dense_init_round(struct ps_table *table, uint32_t workers)
{
	struct ps_round_options options = {
	        .length = table->bytes >> table->shift,
	        .chunk_length = round_chunk_length(table),
	        .type = table->options.type,
	        .reduction = TIL_PS_REDUCE_SUM,
	        .workers = workers,
	        .numa_node = table->shard->options.numa_node,
	        .in_rank_order = table->options.flags & TIL_PS_DETERMINISTIC,
	        .whole_chunks = ps_updates_whole_rows(&table->options),
	        .context = table,
	        .finish = finish_elements,
	};

	return ps_round_init(&table->round, &options, true);
}

void ps_dense_begin_answer(struct ps_exchange *exchange)
{
	const struct ps_table *table = ps_table_of(exchange, false);

	if (!table)
		return;
	prepare_reply(exchange, table);
	exchange->body.on_end = ps_table_answer_pull;
}

void ps_dense_begin(struct ps_exchange *exchange)
{
	struct ps_table *table = ps_table_of(exchange, false);
	unsigned operation = exchange->header.flags & PS_FLAG_OPERATION;

	if (!table)
		return;
	if (!operation || operation > TIL_PS_SET || !table->bytes ||
	    exchange->header.bytes != (operation == TIL_PS_PULL ? 0 : table->bytes)) {
		ps_exchange_fail(exchange, -EPROTO,
		                 "operation %u with %" PRIu64 " bytes does not fit the %" PRIu64
		                 " of table \"%s\" here",
		                 operation, exchange->header.bytes, table->bytes, table->name);
		return;
	}
	if (operation & TIL_PS_PULL)
		prepare_reply(exchange, table);
	if (operation == TIL_PS_PULL) {
		exchange->body.on_end = ps_table_answer_pull;
	} else if (operation == TIL_PS_SET && table->zero_copy.fanout) {
		ps_zero_copy_begin_set(exchange);
	} else if (operation == TIL_PS_SET) {
		exchange->body.on_data = receive_set;
		exchange->body.on_end = ps_exchange_finish;
	} else if (table->options.consistency != TIL_PS_SYNC) {
		begin_push(exchange, table);
	} else if (ps_table_join_round(exchange)) {
		exchange->body.on_data = receive_round_push;
		exchange->body.on_end = round_push_received;
	}
}

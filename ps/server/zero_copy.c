/*
 * Answers that the NIC reads from a dense sync table's live values. Those bytes must not change before it has.
 *
 * Rounds need no guard. An element changes only once every member has pushed it, and a member pushes only when it has
 * its last answer, so the NIC has read that. If the ACK is lost, the stack copies what it sends again. Observers are
 * answered from a copy, and checkpoints only read.
 *
 * A set can come at any time. While one is open, new frames are copied; and until the answers that had begun before it
 * are acknowledged, its values are staged in its exchange. The log has no record of that, so with replicas all answers
 * are copied.
 */
#include "server/table.h"

/* Below this, the copies cost too little to spend one of the port's few regions on them. */
#define SMALLEST_SHARE_BYTES 65536u

struct til_ps_part ps_table_zero_copy_values(const struct ps_table *table)
{
	if (table->options.consistency != TIL_PS_SYNC || table->bytes < SMALLEST_SHARE_BYTES ||
	    ps_state_type(table->options.type) != table->options.type || table->shard->replica)
		return (struct til_ps_part){0};
	return (struct til_ps_part){(void *)ps_dense_values(table->store), table->bytes};
}

int ps_table_start_zero_copy(struct ps_table *table, struct til_stack *stack)
{
	assert(!table->zero_copy.fanout && ps_table_zero_copy_values(table).bytes);
	TAILQ_INIT(&table->zero_copy.staged_sets);
	return til_fanout_create(stack, ps_dense_values(table->store), table->bytes, &table->zero_copy.fanout);
}

void ps_table_stop_zero_copy(struct ps_table *table)
{
	assert(!table->zero_copy.open_sets && !table->zero_copy.earlier_answers);
	til_fanout_destroy(table->zero_copy.fanout);
	table->zero_copy.fanout = NULL;
}

static void on_answer_ended(void *context)
{
	struct ps_table *table = context;

	if (!--table->zero_copy.earlier_answers && !TAILQ_EMPTY(&table->zero_copy.staged_sets))
		ps_shard_schedule_table(table);
}

/* An answer that has not begun is left out: it may be waiting for the push that follows the set. */
static bool is_answering_from(const struct ps_exchange *exchange, const struct ps_table *table)
{
	return exchange->header.op == PS_OP_DENSE && exchange->header.target == table->id &&
	       exchange->header.flags & PS_FLAG_PULL && !exchange->reply.gather &&
	       (exchange->reply.ready || exchange->reply.lent);
}

static void await_answers(struct ps_table *table, const struct ps_connection *connection)
{
	struct ps_exchange *exchange;

	LIST_FOREACH (exchange, &connection->exchanges, sibling) {
		/* One with a cleanup is still counted, for an earlier set that was dropped. */
		if (!is_answering_from(exchange, table) || exchange->cleanup.run)
			continue;
		exchange->cleanup = (struct ps_cleanup){on_answer_ended, table};
		table->zero_copy.earlier_answers++;
	}
}

static void on_set_ended(void *context)
{
	struct ps_table *table = context;

	if (!--table->zero_copy.open_sets)
		til_fanout_pause(table->zero_copy.fanout, false);
}

static void store_values(const struct ps_table *table, uint64_t offset, const uint8_t *data, size_t bytes)
{
	til_fanout_invalidate(table->zero_copy.fanout, offset, bytes);
	ps_dense_set(table->store, offset >> table->shift, bytes >> table->shift, data);
}

/* While a set is open the count of earlier answers only falls, so what is staged is the start of the body. */
static void receive_set(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	const struct ps_table *table = exchange->table;

	if (!table->zero_copy.earlier_answers) {
		store_values(table, exchange->body.received, data, bytes);
	} else if (ps_buffer_reserve(&exchange->owned, exchange->staged + bytes)) {
		ps_exchange_fail(exchange, -ENOMEM,
		                 "the server has no memory to hold a set of table \"%s\" while other workers pull it; "
		                 "call a barrier first",
		                 table->name);
	} else {
		assert(exchange->staged == exchange->body.received);
		memcpy((uint8_t *)exchange->owned.data + exchange->staged, data, bytes);
		exchange->staged += bytes;
	}
}

static void set_received(struct ps_exchange *exchange)
{
	if (!exchange->staged) {
		ps_exchange_finish(exchange);
		return;
	}
	ps_exchange_wait(exchange, &exchange->table->zero_copy.staged_sets);
	ps_shard_schedule_table(exchange->table);
}

void ps_zero_copy_begin_set(struct ps_exchange *exchange)
{
	struct ps_table *table = exchange->table;
	const struct ps_shard *shard = table->shard;

	exchange->staged = 0;
	exchange->body.on_data = receive_set;
	exchange->body.on_end = set_received;
	exchange->cleanup = (struct ps_cleanup){on_set_ended, table};
	if (table->zero_copy.open_sets++)
		return;
	til_fanout_pause(table->zero_copy.fanout, true);
	for (uint32_t rank = 0; rank < shard->options.worker_capacity; rank++)
		for (int urgent = 0; urgent < 2; urgent++)
			if (shard->peers[rank].connections[urgent])
				await_answers(table, shard->peers[rank].connections[urgent]);
}

bool ps_zero_copy_apply_staged(struct ps_table *table)
{
	struct ps_exchange *exchange = TAILQ_FIRST(&table->zero_copy.staged_sets);

	if (!exchange || table->zero_copy.earlier_answers)
		return false;

	size_t bytes = til_min(exchange->staged, PS_CHUNK_BYTES);

	exchange->staged -= bytes;
	store_values(table, exchange->staged, (const uint8_t *)exchange->owned.data + exchange->staged, bytes);
	if (!exchange->staged)
		ps_exchange_finish(exchange);
	return true;
}

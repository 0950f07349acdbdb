/*
 * Pulls of a sync table by an observer: a worker that takes no part in its rounds, as it joined the job later.
 *
 * A member's pull is safe to send from the live values, since no round can close without that member. Rounds do not
 * wait for an observer, so its pull starts between two rounds and is sent from a copy. The reply names the round. If
 * shards name different ones, the worker asks them all for one later round (see ps/worker/observer.c).
 */
#include "server/table.h"

#include "store/reduce.h"

/* A dense share as it was after one round. It is filled lazily, just before the next round overwrites each part. */
struct ps_pull_snapshot {
	struct ps_table *table;
	struct ps_pages values; /* In the table's state type. */
	uint64_t saved;         /* How many leading elements are in values. The rest are unchanged in the table. */
	uint32_t references;
};

static size_t state_size(const struct ps_table *table)
{
	return ps_type_size(ps_state_type(table->options.type));
}

void ps_observer_save(struct ps_table *table, uint64_t end)
{
	struct ps_pull_snapshot *snapshot = table->snapshot;
	size_t offset = snapshot->saved * state_size(table);

	assert(end >= snapshot->saved);
	memcpy((uint8_t *)snapshot->values.data + offset, (const uint8_t *)ps_dense_values(table->store) + offset,
	       (end - snapshot->saved) * state_size(table));
	snapshot->saved = end;
	if (end == table->bytes >> table->shift)
		table->snapshot = NULL;
}

static long gather_snapshot(struct ps_exchange *exchange, uint8_t *block)
{
	const struct ps_pull_snapshot *snapshot = exchange->work;
	const struct ps_table *table = exchange->table;
	uint64_t at = exchange->reply.sent >> table->shift;
	bool is_saved = at < snapshot->saved;
	const uint8_t *values = is_saved ? snapshot->values.data : ps_dense_values(table->store);
	uint64_t end = is_saved ? snapshot->saved : table->bytes >> table->shift;
	size_t count = til_min(end - at, PS_CHUNK_BYTES >> table->shift);

	ps_narrow(block, values + at * state_size(table), count, table->options.type);
	return (long)(count << table->shift);
}

static void release_snapshot(void *context)
{
	struct ps_pull_snapshot *snapshot = context;

	if (--snapshot->references)
		return;
	if (snapshot->table->snapshot == snapshot)
		snapshot->table->snapshot = NULL;
	ps_pages_free(&snapshot->values);
	free(snapshot);
}

/* Pulls of the same round share one snapshot. */
static int start_dense(struct ps_exchange *exchange)
{
	struct ps_table *table = exchange->table;
	struct ps_pull_snapshot *snapshot = table->snapshot ? table->snapshot : calloc(1, sizeof(*snapshot));

	if (!snapshot)
		return -ENOMEM;
	snapshot->table = table;
	snapshot->references++;
	exchange->cleanup = (struct ps_cleanup){release_snapshot, snapshot};
	if (ps_pages_reserve(&snapshot->values, (table->bytes >> table->shift) * state_size(table),
	                     table->shard->options.numa_node))
		return -ENOMEM;
	exchange->work = table->snapshot = snapshot;
	exchange->reply.gather = gather_snapshot;
	ps_exchange_finish(exchange);
	return 0;
}

/*
 * The rows are copied into the exchange's buffer, after the ids, before the next round may close. That takes no
 * longer than gathering them would have, and does not depend on how fast the observer receives.
 */
static int start_rows(struct ps_exchange *exchange)
{
	if (ps_buffer_reserve(&exchange->owned, exchange->header.bytes + exchange->reply.bytes + 1))
		return -ENOMEM;
	exchange->sources[0] = (struct til_ps_part){(uint8_t *)exchange->owned.data + exchange->header.bytes, 0};
	exchange->reply.gather = NULL;
	ps_exchange_wait(exchange, &exchange->table->copying);
	ps_shard_schedule_table(exchange->table);
	return 0;
}

void ps_observer_copy_rows(struct ps_table *table)
{
	struct ps_exchange *exchange = TAILQ_FIRST(&table->copying);
	struct til_ps_part *rows = &exchange->sources[0];
	long bytes = ps_rows_read(exchange, rows->bytes, (uint8_t *)rows->data + rows->bytes);

	if (bytes < 0)
		ps_exchange_fail(exchange, (int)bytes, "%s", til_last_error());
	else if ((rows->bytes += (size_t)bytes) == exchange->reply.bytes)
		ps_exchange_finish(exchange);
}

/* Training has paused or ended short of the round that the pull asked for. */
static void accept_any_round(struct ps_exchange *exchange)
{
	exchange->header.wait_log2_ns = 0;
	ps_observer_pull(exchange);
}

void ps_observer_pull(struct ps_exchange *exchange)
{
	struct ps_table *table = exchange->table;
	struct ps_header *header = &exchange->header;
	bool is_mid_round = table->updating || table->rows.closing;
	bool is_early = header->wait_log2_ns && (int32_t)(header->round - table->slowest) > 0;

	if (table->missing >= 0 &&
	    (is_mid_round || (is_early && table->shard->peers[table->missing].initial_member == PS_PEER_DIED))) {
		ps_table_fail_for_missing(exchange);
	} else if (is_early) {
		ps_table_wait_for_round(exchange, header->round);
		ps_exchange_set_deadline(exchange, UINT64_C(1) << (header->wait_log2_ns % 64), accept_any_round);
	} else if (is_mid_round) {
		ps_table_wait_for_round(exchange, table->slowest + 1);
	} else {
		header->flags |= PS_FLAG_ROUND;
		header->round = table->slowest;
		if (table->options.length ? start_dense(exchange) : start_rows(exchange))
			ps_exchange_fail(
			        exchange, -ENOMEM,
			        "the server has no memory to copy table \"%s\" for a worker that joined later; "
			        "add memory or servers",
			        table->name);
	}
}

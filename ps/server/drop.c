/* Taking a table out of service while requests on it may be open. */
#include "server/table.h"

/* An exchange of any other operation has a stale table. */
static bool is_on_table(const struct ps_exchange *exchange, const struct ps_table *table)
{
	switch (exchange->header.op) {
	case PS_OP_DENSE:
	case PS_OP_ROWS:
	case PS_OP_RATE:
	case PS_OP_READ:
	case PS_OP_DELETE:
	case PS_OP_COUNT:
	case PS_OP_LIST:
	case PS_OP_IMPORT:
		return exchange->table == table;
	default:
		return false;
	}
}

/* Returns whether any is open. An answer that is complete is left to go out, as part of it may be lent. */
static bool fail_requests(const struct ps_connection *connection, const struct ps_table *table)
{
	struct ps_exchange *exchange;
	bool is_any_open = false;

	LIST_FOREACH (exchange, &connection->exchanges, sibling) {
		if (!is_on_table(exchange, table))
			continue;
		is_any_open = true;
		if (!exchange->reply.complete)
			ps_exchange_fail(exchange, -ENOENT, "table \"%s\" has been dropped", table->name);
	}
	return is_any_open;
}

static bool fail_all_requests(const struct ps_table *table)
{
	const struct ps_shard *shard = table->shard;
	bool is_any_open = false;

	for (uint32_t rank = 0; rank < ps_shard_peer_count(shard); rank++)
		for (int urgent = 0; urgent < 2; urgent++)
			if (shard->peers[rank].connections[urgent])
				is_any_open |= fail_requests(shard->peers[rank].connections[urgent], table);
	return is_any_open;
}

void ps_shard_drop_table(struct ps_shard *shard, uint32_t id)
{
	struct ps_table *table = ps_shard_table(shard, id);

	if (!table)
		return;
	shard->tables[id] = NULL;
	if (table->is_busy)
		TAILQ_REMOVE(&shard->busy_tables, table, busy_link);
	table->is_busy = false;
	TAILQ_INSERT_TAIL(&shard->dropped_tables, table, busy_link);
	fail_all_requests(table);
}

int ps_shard_take_dropped(struct ps_shard *shard, struct ps_table **taken)
{
	struct ps_table *table = *taken = TAILQ_FIRST(&shard->dropped_tables);

	if (!table)
		return 0;
	if (fail_all_requests(table))
		return -EBUSY;
	TAILQ_REMOVE(&shard->dropped_tables, table, busy_link);
	ps_table_stop_zero_copy(table);
	return 0;
}

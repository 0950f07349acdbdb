/* The requests of readers, which may only pull, count and list rows. No round waits for them, and they change nothing
 * in a table. */
#include "server/table.h"

static void answer(struct ps_exchange *exchange)
{
	const struct ps_table *table = exchange->table;
	struct ps_shard *shard = table->shard;

	til_counter_add(&shard->readers.pulls, 1);
	til_counter_add(&shard->readers.pulled_bytes, exchange->reply.bytes);
	if (shard->options.read_only) {
		/* The reader repeats a pull to which the shards gave different versions; see ps/worker/observer.c. */
		exchange->header.flags |= PS_FLAG_ROUND;
		exchange->header.round = table->slowest;
		ps_exchange_finish(exchange);
	} else if (table->options.length) {
		ps_table_answer_pull(exchange);
	} else {
		/* Rows are updated whole and copied whole, so they need not wait for the end of a round. */
		ps_exchange_finish(exchange);
	}
}

static bool is_pull(const struct ps_header *header)
{
	return (header->flags & PS_FLAG_OPERATION) == PS_FLAG_PULL &&
	       (header->op == PS_OP_DENSE || header->op == PS_OP_ROWS || header->op == PS_OP_READ);
}

void ps_reader_begin(struct ps_exchange *exchange)
{
	struct ps_header *header = &exchange->header;
	bool counts_or_lists = header->op == PS_OP_COUNT || header->op == PS_OP_LIST;

	exchange->table = NULL;
	exchange->work = NULL;
	header->flags &= (uint8_t) ~(PS_FLAG_ROUND | PS_FLAG_AFTER_PUSH);
	if (!is_pull(header) && !counts_or_lists) {
		ps_exchange_fail(exchange, -EPERM, "a reader can only pull; join the job as a worker to do more");
	} else if (!ps_shard_table(exchange->connection->shard, header->target)) {
		ps_exchange_fail(exchange, -ENOENT,
		                 "the table has been dropped, or has changed its shape or type; open it again");
	} else if (counts_or_lists) {
		ps_row_set_begin(exchange);
		return;
	} else if (header->op == PS_OP_DENSE) {
		ps_dense_begin(exchange);
	} else {
		header->op = PS_OP_READ;
		ps_rows_begin(exchange);
	}
	if (exchange->body.on_end)
		exchange->body.on_end = answer;
}

void ps_shard_withdraw_table(struct ps_shard *shard, uint32_t id)
{
	assert(shard->options.read_only);
	shard->tables[id] = NULL;
}

void ps_table_set_version(struct ps_table *table, uint32_t version)
{
	assert(table->shard->options.read_only);
	table->slowest = version;
}

static bool uses(const struct ps_connection *connection, const struct ps_table *table)
{
	const struct ps_exchange *exchange;

	LIST_FOREACH (exchange, &connection->exchanges, sibling)
		if (exchange->table == table)
			return true;
	return false;
}

static struct ps_connection *find_reader_of(const struct ps_shard *shard, const struct ps_table *table)
{
	for (uint32_t rank = shard->options.worker_capacity; rank < ps_shard_peer_count(shard); rank++)
		for (int urgent = 0; urgent < 2; urgent++)
			if (shard->peers[rank].connections[urgent] &&
			    uses(shard->peers[rank].connections[urgent], table))
				return shard->peers[rank].connections[urgent];
	return NULL;
}

bool ps_shard_readers_use(const struct ps_shard *shard, const struct ps_table *table)
{
	return find_reader_of(shard, table);
}

void ps_shard_disconnect_late_readers(struct ps_shard *shard)
{
	const struct ps_table *table;

	TAILQ_FOREACH (table, &shard->dropped_tables, busy_link)
		for (struct ps_connection *connection; (connection = find_reader_of(shard, table));)
			ps_connection_close(connection);
}

const struct ps_reader_stats *ps_shard_reader_stats(const struct ps_shard *shard)
{
	return &shard->readers;
}

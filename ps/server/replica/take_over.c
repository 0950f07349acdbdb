/* A table on a backup that becomes the primary: its round or its clocks go on from where the log has left them. */
#include "server/replica/replica.h"

/* The old primary may not have heard that the worker has gone, or not have logged it. */
static bool has_gone(const struct ps_table *table, uint32_t rank)
{
	const struct ps_peer *peer = &table->shard->peers[rank];

	return peer->state != PS_PEER_PRESENT || peer->incarnation != table->clocks[rank].incarnation;
}

static void reopen_round(struct ps_table *table)
{
	uint32_t workers = table->shard->options.worker_count;
	uint64_t finished = table->round.finished;

	if (!table->updating)
		ps_id_index_clear(&table->rows.index);
	table->rows.applied = table->rows.index.count;
	if (table->bytes)
		ps_round_resume(&table->round, finished);
	table->members = 0;
	for (uint32_t rank = 0; rank < workers; rank++) {
		table->clocks[rank].pushes = table->slowest;
		table->members += table->clocks[rank].is_member;
		if (table->bytes && !table->clocks[rank].is_member)
			ps_round_remove_worker(&table->round, rank);
	}
	for (uint32_t rank = 0; rank < workers; rank++)
		if (has_gone(table, rank))
			ps_table_remove_worker(table, rank);
}

void ps_table_take_over(struct ps_table *table)
{
	ps_store_take_over(table->store);
	if (table->options.consistency == TIL_PS_SYNC) {
		reopen_round(table);
		return;
	}
	table->members = 0;
	for (uint32_t rank = 0; rank < table->shard->options.worker_capacity; rank++) {
		table->clocks[rank].is_member &= !has_gone(table, rank);
		table->members += table->clocks[rank].is_member;
	}
	ps_table_find_slowest(table);
}

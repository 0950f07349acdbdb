/*
 * Filling a new backup while the shard goes on serving. The tables are not frozen: each slice is logged as it is at
 * that moment, among the changes. A change to what has been copied finds it there, and a change to anything else is
 * overwritten when its slice comes.
 */
#include "server/replica/replica.h"

/* One slice goes in each pass of the loop, so an urgent request waits for at most this much. */
#define SLICE_BYTES PS_BATCH_BYTES
/* With more of the log unconfirmed, a slice waits until the last one is confirmed. Workers resume above it. */
#define WINDOW_BYTES (PS_LOG_COPYING_BYTES / 4)

static void log_table_state(struct ps_table *table)
{
	ps_store_note_touched(table->store, true);
	ps_log_table_later(table);
	/* The backup has made the table with every initial worker as a member. */
	for (uint32_t rank = 0; rank < table->shard->options.worker_capacity; rank++)
		if (table->options.consistency != TIL_PS_ASYNC &&
		    (table->clocks[rank].is_member || rank < table->shard->options.worker_count))
			ps_log_clock(table, rank);
	if (table->rows.applied)
		ps_log_round_ids(table, 0, table->rows.applied);
}

void ps_copy_state(struct ps_shard *shard)
{
	for (uint32_t rank = 0; rank < shard->options.worker_count; rank++) {
		enum ps_peer_state state = shard->peers[rank].initial_member;
		uint64_t *record = state == PS_PEER_PRESENT
		                           ? NULL
		                           : ps_log_append(shard->log, PS_RECORD_WORKER_GONE, rank, sizeof(*record));

		if (record)
			*record = state;
	}
	for (uint32_t id = 0; id < shard->table_limit; id++)
		if (shard->tables[id])
			log_table_state(shard->tables[id]);
	ps_log_tables_now(shard);
	ps_progress_log_all(shard);
}

void ps_copy_begin(struct ps_shard *shard)
{
	shard->replica->copy =
	        (struct ps_copy){.table_limit = shard->table_limit, .last_commit = ps_log_begin(shard->log)};
	ps_copy_state(shard);
	ps_mailbox_log_all(shard);
}

bool ps_copy_is_done(const struct ps_shard *shard)
{
	return shard->replica->copy.table >= shard->replica->copy.table_limit;
}

static size_t slice_items(const struct ps_store *store)
{
	return til_max(SLICE_BYTES / ps_store_export_bytes(store), 1);
}

/* Both return whether more is left. */
static bool copy_items(const struct ps_table *table, struct ps_copy *copy)
{
	uint64_t total = ps_dense_item_count(table->store), first = copy->has_begun ? copy->cursor : 0;
	size_t count = til_min(total - first, slice_items(table->store));

	ps_log_items(table, first, count);
	copy->cursor = first + count;
	return copy->cursor < total;
}

static bool copy_rows(const struct ps_table *table, struct ps_copy *copy)
{
	const struct ps_store *store = copy->in_counters ? ps_store_counters(table->store) : table->store;

	if (!copy->has_begun)
		copy->cursor = UINT64_MAX;

	size_t count = til_min(ps_sparse_rows_before(store, copy->cursor), til_min(slice_items(store), PS_EXPORT_IDS));
	size_t ids_end = sizeof(struct ps_rows_record) + count * sizeof(uint64_t);
	struct ps_rows_record *rows =
	        ps_log_append(table->shard->log, copy->in_counters ? PS_RECORD_COUNTERS : PS_RECORD_ROWS, table->id,
	                      ids_end + count * ps_store_export_bytes(store));

	if (!rows)
		return true;
	rows->id_count = rows->row_count = (uint32_t)count;
	ps_sparse_export_next(store, &copy->cursor, count, (uint64_t *)(rows + 1), (uint8_t *)rows + ids_end);
	return copy->cursor;
}

bool ps_copy_may_advance(const struct ps_shard *shard, const struct ps_log *log)
{
	return !log->is_broken &&
	       (ps_log_unconfirmed_bytes(log) < WINDOW_BYTES || log->confirmed >= shard->replica->copy.last_commit);
}

void ps_copy_advance(struct ps_shard *shard)
{
	struct ps_copy *copy = &shard->replica->copy;
	const struct ps_table *table = ps_shard_table(shard, copy->table);

	copy->has_begun = table && (table->options.length ? copy_items(table, copy) : copy_rows(table, copy));
	copy->last_commit = ps_log_begin(shard->log);
	if (!copy->has_begun) {
		copy->in_counters = table && !copy->in_counters && ps_store_counters(table->store);
		copy->table += !copy->in_counters;
	}
}

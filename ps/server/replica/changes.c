/* The primary's changes, as records of the log. Dense tables log gradients, which are smaller than values and state. */
#include "server/replica/replica.h"
#include "store/reduce.h"

static size_t state_size(const struct ps_table *table)
{
	return ps_type_size(ps_state_type(table->options.type));
}

void ps_log_table_later(struct ps_table *table)
{
	struct ps_replica *replica = table->shard->replica;

	if (table->is_unlogged)
		return;
	if (ps_buffer_reserve(&replica->unlogged_tables, (replica->unlogged_table_count + 1) * sizeof(uint32_t))) {
		ps_log_break(table->shard->log, til_last_error());
		return;
	}
	((uint32_t *)replica->unlogged_tables.data)[replica->unlogged_table_count++] = table->id;
	table->is_unlogged = true;
	ps_log_begin(table->shard->log);
}

static void log_touched_rows(const struct ps_table *table, const struct ps_store *store, enum ps_record_type type)
{
	struct ps_touched_ids *touched = store ? ps_store_touched(store) : NULL;
	struct ps_log *log = table->shard->log;

	if (!touched)
		return;
	if (touched->is_incomplete)
		ps_log_break(log, "the primary has no memory to note the rows that change");
	for (uint32_t done = 0, count; done < touched->index.count; done += count) {
		count = (uint32_t)til_min(touched->index.count - done, PS_EXPORT_IDS);

		size_t ids_end = sizeof(struct ps_rows_record) + count * sizeof(uint64_t);
		struct ps_rows_record *rows =
		        ps_log_append(log, type, table->id, ids_end + count * ps_store_export_bytes(store));

		if (!rows)
			break;
		rows->id_count = count;
		rows->row_count = (uint32_t)ps_sparse_export(store, (const uint64_t *)touched->index.ids.data + done,
		                                             count, (uint64_t *)(rows + 1), (uint8_t *)rows + ids_end);
		ps_log_shorten(log, rows, ids_end + rows->row_count * ps_store_export_bytes(store));
	}
	ps_id_index_clear(&touched->index);
}

static void log_table(struct ps_table *table)
{
	struct ps_table_record *record = ps_log_append(table->shard->log, PS_RECORD_TABLE, table->id, sizeof(*record));

	if (record)
		*record = (struct ps_table_record){
		        .store = ps_store_state(table->store),
		        .update = table->update,
		        .finished = table->round.finished,
		        .slowest = table->slowest,
		        .missing = table->missing,
		        .updating = table->updating,
		        .round_status = table->round_status,
		};
	log_touched_rows(table, table->store, PS_RECORD_ROWS);
	log_touched_rows(table, ps_store_counters(table->store), PS_RECORD_COUNTERS);
	table->is_unlogged = false;
}

void ps_log_tables_now(struct ps_shard *shard)
{
	struct ps_replica *replica = shard->replica;

	for (uint32_t i = 0; i < replica->unlogged_table_count; i++) {
		struct ps_table *table = ps_shard_table(shard, ((const uint32_t *)replica->unlogged_tables.data)[i]);

		if (table)
			log_table(table);
	}
	replica->unlogged_table_count = 0;
}

void ps_log_clock(const struct ps_table *table, uint32_t rank)
{
	struct ps_clock_record *record = ps_log_append(table->shard->log, PS_RECORD_CLOCK, table->id, sizeof(*record));
	const struct ps_clock *clock = &table->clocks[rank];

	if (record)
		*record = (struct ps_clock_record){rank, clock->pushes, clock->incarnation, clock->is_member};
}

/* Returns where the @bytes after the span go, or NULL. */
static void *append_span(const struct ps_table *table, enum ps_record_type type, uint64_t at, uint64_t count,
                         size_t bytes)
{
	struct ps_span_record *span = ps_log_append(table->shard->log, type, table->id, sizeof(*span) + bytes);

	if (!span)
		return NULL;
	*span = (struct ps_span_record){at, count};
	return span + 1;
}

void ps_log_gradient(const struct ps_table *table, const struct ps_update *update, uint64_t at, size_t count,
                     const void *values)
{
	void *to = append_span(table, PS_RECORD_GRADIENT, at, count, sizeof(*update) + (count << table->shift));

	if (to)
		memcpy(mempcpy(to, update, sizeof(*update)), values, count << table->shift);
}

const void *ps_log_total(const struct ps_table *table, uint64_t at, size_t count, const void *last,
                         const void *wide_sum)
{
	void *total = append_span(table, PS_RECORD_TOTAL, at, count, sizeof(table->update) + count * state_size(table));

	if (!total)
		return NULL;
	total = mempcpy(total, &table->update, sizeof(table->update));
	if (!wide_sum)
		ps_widen(total, last, count, table->options.type);
	else
		memcpy(total, wide_sum, count * state_size(table));
	if (wide_sum && last)
		ps_reduce(total, last, count, table->options.type, TIL_PS_REDUCE_SUM);
	return total;
}

void ps_log_set(const struct ps_table *table, uint64_t at, size_t count, const void *values)
{
	void *to = append_span(table, PS_RECORD_SET, at, count, count << table->shift);

	if (to)
		memcpy(to, values, count << table->shift);
}

void ps_log_items(const struct ps_table *table, uint64_t first, size_t count)
{
	void *to = append_span(table, PS_RECORD_ITEMS, first, count, count * ps_store_export_bytes(table->store));

	if (to)
		ps_dense_export(table->store, first, count, to);
}

void ps_log_round_ids(const struct ps_table *table, uint32_t first, uint32_t count)
{
	void *to = append_span(table, PS_RECORD_ROUND_IDS, first, count, count * sizeof(uint64_t));

	if (to)
		memcpy(to, (const uint64_t *)table->rows.index.ids.data + first, count * sizeof(uint64_t));
}

void ps_log_tensor(const struct ps_shard *shard, const struct ps_call *tensor)
{
	struct til_ps_part bytes = ps_tensor_bytes(tensor);
	void *to = ps_log_append(shard->log, PS_RECORD_TENSOR, 0, bytes.bytes);

	if (to)
		memcpy(to, bytes.data, bytes.bytes);
}

void ps_log_mailbox(const struct ps_shard *shard, enum ps_record_type type, uint32_t from, uint32_t to,
                    const char *name)
{
	struct ps_mailbox_record *record = ps_log_append(shard->log, type, to, sizeof(*record));

	if (!record)
		return;
	memcpy(record->name, name, sizeof(record->name));
	record->sender = from;
}

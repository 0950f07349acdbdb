#include "replica.h"
#include "sparse.h"

_Static_assert(PS_EXPORT_IDS <= PS_BATCH, "an export is one batch");

/* With more steps than this at once, counting every row's age anew is quicker than going through each step. */
#define MOST_SINGLE_STEPS 4096u

struct ps_store_state ps_store_state(const struct ps_store *store)
{
	return (struct ps_store_state){
	        .steps = ps_peek(&store->steps),
	        .learning_rate = store->learning_rate,
	        .evictions = ps_peek(&store->evictions),
	        .eviction_epoch = store->sparse ? store->sparse->epoch : 0,
	        .counters_eviction_epoch = store->counters ? store->counters->sparse->epoch : 0,
	};
}

static void follow_steps(struct ps_store *store, uint64_t steps)
{
	uint64_t more = steps - ps_peek(&store->steps);

	if (more > MOST_SINGLE_STEPS) {
		ps_store_set_steps(store, steps);
		return;
	}
	for (; store; store = store->counters) {
		ps_publish(&store->steps, steps);
		for (uint64_t step = 0; store->spec.options.expire_after && step < more; step++)
			ps_expiry_advance(store);
	}
}

void ps_store_set_state(struct ps_store *store, const struct ps_store_state *state)
{
	follow_steps(store, state->steps);
	ps_store_set_learning_rate(store, state->learning_rate);
	ps_publish(&store->evictions, state->evictions);
	if (store->sparse)
		store->sparse->epoch = (uint8_t)state->eviction_epoch;
	if (store->counters)
		store->counters->sparse->epoch = (uint8_t)state->counters_eviction_epoch;
}

void ps_store_take_over(struct ps_store *store)
{
	struct ps_store *counters = store->counters;

	/* Beginning a step computes the counters' scalars, but a resumed push uses them without beginning one. */
	if (counters)
		ps_scalars_compute(&counters->spec, counters->learning_rate, 1, &counters->scalars);
	for (; store; store = store->counters) {
		/* It was not in the last checkpoint's cut, so its next snapshot must be whole. */
		store->checkpoint = 0;
		if (store->sparse)
			store->sparse->made_in_epoch = 0;
	}
}

/* If rows are evicted, each is followed by the stamp of its last use. */
size_t ps_store_export_bytes(const struct ps_store *store)
{
	return store->layout.item_bytes + (store->sparse && store->sparse->evicts);
}

/* Dense */

uint64_t ps_dense_item_count(const struct ps_store *store)
{
	return store->dense.item_count;
}

static char *item_in_column(const struct ps_store *store, uint64_t item, uint32_t column)
{
	return store->dense.values + column * store->dense.column_stride + item * store->layout.columns[column].bytes;
}

void ps_dense_export(const struct ps_store *store, uint64_t first, size_t count, void *items)
{
	for (uint32_t i = 0; i < store->layout.column_count; i++)
		items = mempcpy(items, item_in_column(store, first, i), count * store->layout.columns[i].bytes);
}

void ps_dense_put(struct ps_store *store, uint64_t first, size_t count, const void *items)
{
	struct ps_item_block block = {.count = count};
	char *next = (char *)items;

	for (uint32_t i = 0; i < store->layout.column_count; next += count * store->layout.columns[i++].bytes)
		block.columns[i] = next;
	ps_dense_load(store, &block, store->place.range.begin / store->layout.item_length + first);
}

/* Sparse */

void ps_store_note_touched(struct ps_store *store, bool notes)
{
	for (; store && store->sparse; store = store->counters) {
		ps_id_index_free(&store->sparse->touched.index);
		store->sparse->touched.is_incomplete = false;
		store->sparse->notes_touched = notes;
		ps_store_update_watch(store);
	}
}

struct ps_touched_ids *ps_store_touched(const struct ps_store *store)
{
	return store->sparse && store->sparse->notes_touched ? &store->sparse->touched : NULL;
}

void ps_rows_note_touched(struct ps_sparse *sparse, const uint32_t *rows, size_t count)
{
	struct ps_touched_ids *touched = &sparse->touched;

	if (ps_id_index_reserve(&touched->index, count)) {
		touched->is_incomplete = true;
		return;
	}
	for (size_t i = 0; i < count; i++)
		ps_id_index_add(&touched->index, *ps_id_of_row(sparse, rows[i]));
}

static char *export_row(const struct ps_store *store, uint32_t row, char *to)
{
	to = mempcpy(to, ps_array_at(&store->sparse->rows, row), store->layout.item_bytes);
	return store->sparse->evicts ? mempcpy(to, ps_stamp_of_row(store->sparse, row), 1) : to;
}

size_t ps_sparse_export(const struct ps_store *store, const uint64_t *ids, size_t count, uint64_t *sorted, void *rows)
{
	uint8_t absent[PS_BATCH];
	struct ps_batch batch;
	size_t absent_count = ps_rows_find(store, ids, count, &batch, absent), row_count = 0;

	for (size_t i = 0; i < count; i++) {
		if (batch.numbers[i] == PS_NO_ROW)
			continue;
		sorted[row_count++] = ids[i];
		rows = export_row(store, batch.numbers[i], rows);
	}
	for (size_t i = 0; i < absent_count; i++)
		sorted[row_count + i] = ids[absent[i]];
	return row_count;
}

uint64_t ps_sparse_rows_before(const struct ps_store *store, uint64_t cursor)
{
	return til_min(cursor, store->sparse->row_count);
}

void ps_sparse_export_next(const struct ps_store *store, uint64_t *cursor, size_t count, uint64_t *ids, void *rows)
{
	uint32_t end = (uint32_t)ps_sparse_rows_before(store, *cursor);

	*cursor = end - count;
	for (uint32_t row = (uint32_t)*cursor; row < end; row++) {
		*ids++ = *ps_id_of_row(store->sparse, row);
		rows = export_row(store, row, rows);
	}
}

int ps_sparse_put(struct ps_store *store, const uint64_t *ids, size_t count, const void *rows, size_t row_count)
{
	struct ps_sparse *sparse = store->sparse;
	uint32_t capacity = sparse->capacity;
	const uint8_t *next = rows;
	struct ps_batch batch;

	ps_rows_delete(store, ids + row_count, count - row_count);
	/* A row may come before the removal that made room for it. */
	sparse->capacity = PS_ROWS_MAX;
	sparse->made_in_epoch = 0;
	ps_array_loading = true;
	int status = ps_rows_resolve_to_change(store, ids, row_count, &batch);

	ps_array_loading = false;
	sparse->capacity = capacity;
	for (size_t i = 0; i < batch.count; i++, next += ps_store_export_bytes(store)) {
		if (sparse->expiry.after)
			ps_expiry_uncount(store, batch.rows[i]);
		memcpy(batch.rows[i], next, store->layout.item_bytes);
		if (sparse->expiry.after)
			ps_expiry_count(store, batch.rows[i]);
		if (sparse->evicts)
			*ps_stamp_of_row(sparse, batch.numbers[i]) = next[store->layout.item_bytes];
	}
	ps_rows_publish_size(store);
	return status;
}

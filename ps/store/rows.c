/*
 * Finding, making and removing a sparse store's rows, which are numbered from 0 without gaps. Ids are looked up a batch
 * at a time and in stages, each of which starts the memory reads that the next one needs, so that their cache misses
 * overlap.
 */
#include "changes.h"
#include "initial.h"

#include <errno.h>
#include <inttypes.h>
#include <tillite/background.h>

enum {
	CACHE_LINE = 64,
	PREFETCH_MOST_BYTES = 256, /* Of a row. The CPU follows a longer one by itself. */
	REMOVAL_LOOKAHEAD = 8,
};

/* The one place where an id leaves the table, whether it is deleted, evicted or has expired. */
static void forget_row(struct ps_store *store, uint32_t row)
{
	struct ps_sparse *sparse = store->sparse;

	if (store->frozen)
		ps_frozen_copy_row(store->frozen, row);
	if (sparse->changes)
		ps_changes_note_forgotten(store, row);
	if (sparse->notes_touched)
		ps_rows_note_touched(sparse, &row, 1);
	if (sparse->expiry.after)
		ps_expiry_uncount(store, ps_array_at(&sparse->rows, row));
	ps_index_remove(&sparse->index, *ps_id_of_row(sparse, row));
}

/* Row @to must have been forgotten. */
static void move_row(struct ps_store *store, uint32_t from, uint32_t to)
{
	struct ps_sparse *sparse = store->sparse;
	uint64_t id = *ps_id_of_row(sparse, from);

	if (store->frozen)
		ps_frozen_copy_row(store->frozen, from);
	memcpy(ps_array_at(&sparse->rows, to), ps_array_at(&sparse->rows, from), store->layout.item_bytes);
	*ps_id_of_row(sparse, to) = id;
	if (sparse->evicts)
		*ps_stamp_of_row(sparse, to) = *ps_stamp_of_row(sparse, from);
	if (sparse->changes)
		ps_changes_note_moved(sparse->changes, from, to);
	ps_index_renumber(&sparse->index, id, to);
}

static void prefetch_bucket(const struct ps_sparse *sparse, uint32_t row)
{
	__builtin_prefetch(ps_index_bucket(&sparse->index, *ps_id_of_row(sparse, row)));
}

void ps_rows_remove(struct ps_store *store, uint32_t row)
{
	struct ps_sparse *sparse = store->sparse;
	uint32_t last = --sparse->row_count;

	if (last >= REMOVAL_LOOKAHEAD)
		prefetch_bucket(sparse, last - REMOVAL_LOOKAHEAD);
	forget_row(store, row);
	if (row != last)
		move_row(store, last, row);
	if (sparse->hand == last)
		sparse->hand = 0;
}

static uint32_t evict_row(struct ps_store *store, const struct ps_batch *batch)
{
	struct ps_sparse *sparse = store->sparse;
	uint32_t row = ps_eviction_choose(sparse, batch);

	if (row + REMOVAL_LOOKAHEAD < sparse->row_count)
		prefetch_bucket(sparse, row + REMOVAL_LOOKAHEAD);
	forget_row(store, row);
	ps_publish(&store->evictions, ps_peek(&store->evictions) + 1);
	return row;
}

static bool reserve_row(struct ps_sparse *sparse)
{
	uint64_t count = sparse->row_count + UINT64_C(1), words = sparse->row_count / PS_WORD_BITS + 1;

	return ps_array_reserve(&sparse->rows, count) && ps_array_reserve(&sparse->ids, count) &&
	       ps_array_reserve(&sparse->bitmap, words) &&
	       (!sparse->changes || ps_array_reserve(&sparse->changes->words, words)) &&
	       (!sparse->evicts || ps_array_reserve(&sparse->stamps, count));
}

static uint32_t append_row(struct ps_store *store)
{
	struct ps_sparse *sparse = store->sparse;
	uint32_t row = sparse->row_count++;

	if (row % PS_WORD_BITS == 0)
		ps_publish(ps_array_at(&sparse->bitmap, row / PS_WORD_BITS), store->all_copied);
	return row;
}

/* The rows that count towards the capacity. */
static uint32_t counted_rows(const struct ps_sparse *sparse)
{
	return sparse->row_count - (uint32_t)til_min(sparse->expiry.overdue, sparse->expiry.spare_rows);
}

__attribute__((cold)) static int refuse_row(const struct ps_store *store, bool at_limit)
{
	const char *name = store->spec.name;
	uint32_t rows = counted_rows(store->sparse), shard = store->place.shard;

	if (!at_limit) {
		til_fail(-ENOMEM,
		         "table \"%s\" cannot grow past %" PRIu32 " rows on shard %" PRIu32
		         ", as its memory is used up; add servers or memory, or set a memory_limit with eviction",
		         name, rows, shard);
		return ps_memory_refused() ? til_blame_address_space(-ENOMEM, ps_memory_refused()) : -ENOMEM;
	}
	if (rows == PS_ROWS_MAX)
		return til_fail(-ENOSPC,
		                "table \"%s\" has the most rows that a shard holds, %" PRIu32 "; add lcores or servers",
		                name, rows);
	return til_fail(-ENOSPC,
	                "table \"%s\" has reached its memory limit of %" PRIu64 " bytes, with %" PRIu32
	                " rows on shard %" PRIu32 "; raise memory_limit or turn on eviction",
	                name, store->spec.options.memory_limit, rows, shard);
}

static void initialize_row(struct ps_store *store, uint64_t id, char *row)
{
	const struct ps_layout *layout = &store->layout;
	char *values = store->sparse->wide_row ? store->sparse->wide_row : row, *state = values + layout->wide_bytes;
	const char *end = state + layout->state_bytes;

	ps_initialize(&store->spec, values, id, 0, layout->item_length);
	for (const struct ps_column *column = &layout->columns[1]; state < end; state += column++->bytes)
		ps_fill(state, column->length, column->type, column->initial);
	if (values != row)
		ps_storage_narrow(store, row);
	if (store->sparse->expiry.after)
		ps_expiry_stamp(store, row);
}

static int make_row(struct ps_store *store, uint64_t id, const struct ps_batch *batch, uint32_t *number)
{
	struct ps_sparse *sparse = store->sparse;
	bool full = sparse->row_count >= sparse->capacity;

	if (full && !sparse->evicts) {
		if (counted_rows(sparse) >= sparse->capacity)
			return refuse_row(store, true);
		full = false;
	}
	if (!ps_index_reserve(&sparse->index) || (!full && !reserve_row(sparse)))
		return refuse_row(store, false);
	*number = full ? evict_row(store, batch) : append_row(store);
	*ps_id_of_row(sparse, *number) = id;
	ps_index_insert(&sparse->index, id, *number);
	if (sparse->evicts)
		ps_eviction_stamp_new(sparse, *number);
	if (sparse->changes)
		ps_changes_note_made(sparse->changes, *number);
	if (sparse->notes_touched)
		ps_rows_note_touched(sparse, number, 1);
	initialize_row(store, id, ps_array_at(&sparse->rows, *number));
	return 0;
}

void ps_rows_publish_size(struct ps_store *store)
{
	const struct ps_sparse *sparse = store->sparse;

	ps_publish(&store->rows, ps_sparse_live_rows(store));
	ps_publish(&store->bytes,
	           sparse->row_count * (sparse->rows.stride + sizeof(uint64_t)) + ps_index_bytes(&sparse->index));
}

/* Prefetch each row from its second cache line on. ps_array_locate() has prefetched the first. */
static void prefetch_rest(const struct ps_batch *batch, size_t bytes, size_t stride)
{
	size_t reach = til_min(bytes, PREFETCH_MOST_BYTES);

	for (size_t at = CACHE_LINE; at < reach; at += CACHE_LINE)
		for (size_t i = 0; i < batch->count; i++)
			__builtin_prefetch(batch->rows[i] + at);
	for (size_t i = 0; stride % CACHE_LINE && CACHE_LINE % stride && i < batch->count; i++)
		__builtin_prefetch(batch->rows[i] + reach - 1);
}

/* Look in each id's first bucket. Returns how many were not there, and lists their places in @missed. */
static inline size_t probe(const struct ps_store *store, const void *ids, struct ps_batch *batch, uint8_t *missed)
{
	const struct ps_index *index = &store->sparse->index;
	char *buckets[PS_BATCH];

	store->kernels->choose_buckets(batch->numbers, ids, batch->count, index->mask, index->bucket_count);
	ps_array_locate(&index->buckets, batch->numbers, batch->count, buckets);

	size_t miss_count = store->kernels->search_buckets(batch->numbers, buckets, ids, batch->count, missed);

	for (size_t m = 0; m < miss_count; m++)
		__builtin_prefetch(ps_array_at(&index->overflow, ((struct ps_bucket *)buckets[missed[m]])->next));
	return miss_count;
}

size_t ps_rows_find(const struct ps_store *store, const void *ids, size_t count, struct ps_batch *batch,
                    uint8_t *absent)
{
	const struct ps_sparse *sparse = store->sparse;

	batch->count = count;

	size_t miss_count = probe(store, ids, batch, absent), absent_count = 0;

	for (size_t m = 0; m < miss_count; m++) {
		uint32_t row = ps_index_find(&sparse->index, ps_id_at(ids, absent[m]));

		/* Row 0 always has memory. */
		batch->numbers[absent[m]] = row == PS_NO_ROW ? 0 : row;
		if (row == PS_NO_ROW)
			absent[absent_count++] = absent[m];
	}
	ps_array_locate(&sparse->rows, batch->numbers, count, batch->rows);
	prefetch_rest(batch, store->layout.columns[0].bytes, sparse->rows.stride);
	for (size_t m = 0; m < absent_count; m++)
		batch->numbers[absent[m]] = PS_NO_ROW;
	return absent_count;
}

int ps_rows_resolve(struct ps_store *store, const void *ids, size_t count, size_t wanted_bytes, struct ps_batch *batch)
{
	struct ps_sparse *sparse = store->sparse;
	uint8_t missed[PS_BATCH];

	batch->count = til_min(til_min(count, PS_BATCH), sparse->capacity);

	size_t miss_count = probe(store, ids, batch, missed);
	bool has_made_rows = false;
	int status = 0;

	batch->first_epoch = sparse->epoch;
	if (sparse->evicts)
		ps_eviction_stamp(sparse, batch);
	for (size_t m = 0; m < miss_count && !status; m++) {
		size_t i = missed[m];
		uint32_t row = ps_index_find(&sparse->index, ps_id_at(ids, i));

		has_made_rows |= row == PS_NO_ROW;
		if (row == PS_NO_ROW && (status = make_row(store, ps_id_at(ids, i), batch, &row)))
			batch->count = i;
		else if (sparse->evicts)
			*ps_stamp_of_row(sparse, row) = sparse->epoch;
		batch->numbers[i] = row;
	}
	if (has_made_rows) {
		ps_rows_publish_size(store);
		til_pass_note(sparse->evicts && sparse->row_count >= sparse->capacity ? "eviction" : "new rows");
	}
	ps_array_locate(&sparse->rows, batch->numbers, batch->count, batch->rows);
	prefetch_rest(batch, wanted_bytes, sparse->rows.stride);
	if (sparse->evicts && sparse->epoch != batch->first_epoch)
		ps_eviction_stamp(sparse, batch);
	return status;
}

__attribute__((noinline)) static void announce_change(struct ps_store *store, const struct ps_batch *batch)
{
	if (store->sparse->changes)
		ps_changes_note_changed(store->sparse->changes, batch->numbers, batch->count);
	if (store->sparse->notes_touched)
		ps_rows_note_touched(store->sparse, batch->numbers, batch->count);
	if (store->frozen)
		til_pass_note("copy-on-write");
	for (size_t i = 0; store->frozen && i < batch->count; i++)
		ps_frozen_copy_row(store->frozen, batch->numbers[i]);
}

int ps_rows_resolve_to_change(struct ps_store *store, const void *ids, size_t count, struct ps_batch *batch)
{
	int status = ps_rows_resolve(store, ids, count, store->layout.item_bytes, batch);

	if (store->is_watched)
		announce_change(store, batch);
	return status;
}

void ps_rows_delete(struct ps_store *store, const void *ids, size_t count)
{
	uint8_t absent[PS_BATCH];
	struct ps_batch batch;

	ps_rows_find(store, ids, count, &batch, absent);
	for (size_t i = 0; i < count; i++) {
		/* An earlier removal may have renumbered the row, or removed it if the id is repeated. */
		uint32_t row = batch.numbers[i] == PS_NO_ROW ? PS_NO_ROW
		                                             : ps_index_find(&store->sparse->index, ps_id_at(ids, i));

		if (row != PS_NO_ROW)
			ps_rows_remove(store, row);
	}
	ps_rows_publish_size(store);
}

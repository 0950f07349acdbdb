/*
 * A shard's rows of a sparse table. Ids are looked up a batch at a time and in stages, each of which starts the
 * memory reads that the next one needs, so that their cache misses overlap.
 */
#include "initial.h"
#include "internal.h"
#include "protocol/layout.h"
#include "reduce.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/background.h>

enum {
	BATCH = 256, /* A multiple of 8, for the vector kernels; at most 256, so that a position fits a byte. */
	CACHE_LINE = 64,
	PREFETCH_MOST_BYTES = 256, /* Of a row. The CPU follows a longer one by itself. */
};

/* Eviction. Time is counted in epochs, each of which makes a sixteenth of the table's capacity in new rows. */
enum {
	EPOCHS_PER_CAPACITY = 16,
	OLD_AGE = 8,
	SEARCH_RUN = 32,
	SEARCH_MOST = 256,
	EVICT_LOOKAHEAD = 8,
};

#define ROWS_MAX (UINT32_MAX - PS_WORD_BITS)

struct batch {
	size_t count;
	uint8_t first_epoch; /* While rows are evicted for it, its own rows have this stamp or a later one. */
	uint32_t numbers[BATCH];
	char *rows[BATCH];
};

int ps_sparse_init(struct ps_store *store)
{
	uint64_t limit = store->spec.options.memory_limit;
	uint64_t row_cost = store->layout.item_bytes + sizeof(uint64_t) + PS_INDEX_BYTES_PER_ID + 1;
	uint64_t capacity = limit ? til_min(limit / store->place.shard_count / row_cost, ROWS_MAX) : ROWS_MAX;
	uint64_t words = capacity / PS_WORD_BITS + 1;
	int node = store->place.numa_node;

	if (!capacity)
		return til_fail(-EINVAL,
		                "table \"%s\": a memory_limit of %" PRIu64
		                " bytes holds no row; raise it to at least %" PRIu64,
		                store->spec.name, limit, row_cost * store->place.shard_count);

	struct ps_sparse *sparse = store->sparse = calloc(1, sizeof(*sparse));
	bool evicts = store->spec.options.flags & TIL_PS_EVICT;

	if (!sparse || !ps_index_init(&sparse->index, capacity, node) ||
	    !ps_array_init(&sparse->rows, store->layout.item_bytes, capacity, node) ||
	    !ps_array_init(&sparse->ids, sizeof(uint64_t), capacity, node) ||
	    !ps_array_init(&sparse->bitmap, sizeof(uint64_t), words, node) ||
	    (evicts && !ps_array_init(&sparse->stamps, 1, capacity, node)))
		return til_blame_address_space(
		        til_fail(-ENOMEM, "no memory for table \"%s\"; add memory or servers", store->spec.name),
		        ps_memory_refused());
	sparse->capacity = (uint32_t)capacity;
	sparse->evicts = evicts;
	return 0;
}

void ps_sparse_free(struct ps_store *store)
{
	struct ps_sparse *sparse = store->sparse;

	if (!sparse)
		return;
	ps_index_free(&sparse->index);
	ps_array_free(&sparse->rows);
	ps_array_free(&sparse->ids);
	ps_array_free(&sparse->bitmap);
	ps_array_free(&sparse->stamps);
	free(sparse);
}

static uint64_t *id_of_row(const struct ps_sparse *sparse, uint32_t row)
{
	return ps_array_at(&sparse->ids, row);
}

static uint8_t *stamp_of_row(const struct ps_sparse *sparse, uint32_t row)
{
	return ps_array_at(&sparse->stamps, row);
}

static bool batch_holds(const struct batch *batch, uint32_t row)
{
	uint32_t found = 0;

	for (size_t i = 0; i < batch->count; i++)
		found |= batch->numbers[i] == row;
	return found;
}

/* How far the CLOCK hand jumps: about the golden section of the table, so that it lands far from earlier jumps. */
static uint32_t jump_rows(const struct ps_sparse *sparse)
{
	return sparse->row_count / 34 * 13;
}

/*
 * The first old row after the hand or, after a short search, the oldest seen. Rows in heavy use tend to lie together,
 * so the hand jumps out of a run of young ones. A batch is no longer than the capacity, so some row is outside it.
 */
static uint32_t choose_victim(struct ps_sparse *sparse, const struct batch *batch)
{
	uint32_t victim = PS_NO_ROW;
	int victim_age = -1;

	for (int seen = 1; victim == PS_NO_ROW || (victim_age < OLD_AGE && seen <= SEARCH_MOST); seen++) {
		int age = (uint8_t)(sparse->epoch - *stamp_of_row(sparse, sparse->hand));
		bool jumps = seen % SEARCH_RUN == 0 && seen <= SEARCH_MOST;
		uint64_t next = sparse->hand + UINT64_C(1) + (jumps ? jump_rows(sparse) : 0);
		bool is_older_than_batch = age > (uint8_t)(sparse->epoch - batch->first_epoch);

		if (age > victim_age && (is_older_than_batch || !batch_holds(batch, sparse->hand))) {
			victim = sparse->hand;
			victim_age = age;
		}
		sparse->hand = (uint32_t)(next < sparse->row_count ? next : next - sparse->row_count);
	}
	return victim;
}

static void stamp_new_row(struct ps_sparse *sparse, uint32_t row)
{
	if (++sparse->made_in_epoch > sparse->capacity / EPOCHS_PER_CAPACITY) {
		sparse->made_in_epoch = 0;
		sparse->epoch++;
	}
	*stamp_of_row(sparse, row) = sparse->epoch;
}

static uint32_t evict_row(struct ps_store *store, const struct batch *batch)
{
	struct ps_sparse *sparse = store->sparse;
	uint32_t row = choose_victim(sparse, batch);

	if (row + EVICT_LOOKAHEAD < sparse->row_count)
		__builtin_prefetch(ps_index_bucket(&sparse->index, *id_of_row(sparse, row + EVICT_LOOKAHEAD)));
	if (store->frozen)
		ps_frozen_copy_row(store->frozen, row);
	ps_index_remove(&sparse->index, *id_of_row(sparse, row));
	ps_publish(&store->evictions, ps_peek(&store->evictions) + 1);
	return row;
}

static bool reserve_row(struct ps_sparse *sparse)
{
	uint64_t count = sparse->row_count + UINT64_C(1), words = sparse->row_count / PS_WORD_BITS + 1;

	return ps_array_reserve(&sparse->rows, count) && ps_array_reserve(&sparse->ids, count) &&
	       ps_array_reserve(&sparse->bitmap, words) &&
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

__attribute__((cold)) static int refuse_row(const struct ps_store *store, bool at_limit)
{
	const char *name = store->spec.name;
	uint32_t rows = store->sparse->row_count, shard = store->place.shard;

	if (!at_limit) {
		til_fail(-ENOMEM,
		         "table \"%s\" cannot grow past %" PRIu32 " rows on shard %" PRIu32
		         ", as its memory is used up; add servers or memory, or set a memory_limit with eviction",
		         name, rows, shard);
		return ps_memory_refused() ? til_blame_address_space(-ENOMEM, ps_memory_refused()) : -ENOMEM;
	}
	if (rows == ROWS_MAX)
		return til_fail(-ENOSPC,
		                "table \"%s\" has the most rows that a shard holds, %" PRIu32 "; add lcores or servers",
		                name, rows);
	return til_fail(-ENOSPC,
	                "table \"%s\" has reached its memory limit of %" PRIu64 " bytes, with %" PRIu32
	                " rows on shard %" PRIu32 "; raise memory_limit or turn on eviction",
	                name, store->spec.options.memory_limit, rows, shard);
}

static int make_row(struct ps_store *store, uint64_t id, const struct batch *batch, uint32_t *number)
{
	struct ps_sparse *sparse = store->sparse;
	const struct ps_layout *layout = &store->layout;
	bool full = sparse->row_count >= sparse->capacity;

	if (full && !sparse->evicts)
		return refuse_row(store, true);
	if (!ps_index_reserve(&sparse->index) || (!full && !reserve_row(sparse)))
		return refuse_row(store, false);
	*number = full ? evict_row(store, batch) : append_row(store);
	*id_of_row(sparse, *number) = id;
	ps_index_insert(&sparse->index, id, *number);
	if (sparse->evicts)
		stamp_new_row(sparse, *number);

	char *column = ps_array_at(&sparse->rows, *number);

	ps_initialize(&store->spec, column, id, 0, layout->item_length);
	for (uint32_t i = 1; i < layout->column_count; i++) {
		column += layout->columns[i - 1].bytes;
		ps_fill(column, layout->columns[i].length, store->spec.options.type, layout->columns[i].initial);
	}
	return 0;
}

static void publish_size(struct ps_store *store)
{
	const struct ps_sparse *sparse = store->sparse;

	ps_publish(&store->rows, sparse->row_count);
	ps_publish(&store->bytes,
	           sparse->row_count * (store->layout.item_bytes + sizeof(uint64_t)) + ps_index_bytes(&sparse->index));
}

/* Prefetch each row from its second cache line on. ps_array_locate() has prefetched the first. */
static void prefetch_rest(const struct batch *batch, size_t bytes, size_t stride)
{
	size_t reach = til_min(bytes, PREFETCH_MOST_BYTES);

	for (size_t at = CACHE_LINE; at < reach; at += CACHE_LINE)
		for (size_t i = 0; i < batch->count; i++)
			__builtin_prefetch(batch->rows[i] + at);
	for (size_t i = 0; stride % CACHE_LINE && CACHE_LINE % stride && i < batch->count; i++)
		__builtin_prefetch(batch->rows[i] + reach - 1);
}

/* Look in each id's first bucket. Returns how many were not there, and lists their places in @missed. */
static size_t probe(const struct ps_store *store, const char *ids, struct batch *batch, uint8_t *missed)
{
	const struct ps_index *index = &store->sparse->index;
	char *buckets[BATCH];

	store->kernels->choose_buckets(batch->numbers, ids, batch->count, index->mask, index->bucket_count);
	ps_array_locate(&index->buckets, batch->numbers, batch->count, buckets);

	size_t miss_count = store->kernels->search_buckets(batch->numbers, buckets, ids, batch->count, missed);

	for (size_t m = 0; m < miss_count; m++)
		__builtin_prefetch(ps_array_at(&index->overflow, ((struct ps_bucket *)buckets[missed[m]])->next));
	return miss_count;
}

static void stamp_rows(struct ps_sparse *sparse, const struct batch *batch)
{
	for (size_t i = 0; i < batch->count; i++)
		if (batch->numbers[i] != PS_NO_ROW)
			*stamp_of_row(sparse, batch->numbers[i]) = sparse->epoch;
}

/*
 * Find or make the rows of the first few of @count ids, and start reading @wanted_bytes of each. On an error, the
 * batch holds the ids before the one that failed.
 */
static int resolve(struct ps_store *store, const char *ids, size_t count, size_t wanted_bytes, struct batch *batch)
{
	struct ps_sparse *sparse = store->sparse;
	uint8_t missed[BATCH];

	batch->count = til_min(til_min(count, BATCH), sparse->capacity);

	size_t miss_count = probe(store, ids, batch, missed);
	bool has_made_rows = false;
	int status = 0;

	batch->first_epoch = sparse->epoch;
	if (sparse->evicts)
		stamp_rows(sparse, batch);
	for (size_t m = 0; m < miss_count && !status; m++) {
		size_t i = missed[m];
		uint32_t row = ps_index_find(&sparse->index, ps_id_at(ids, i));

		has_made_rows |= row == PS_NO_ROW;
		if (row == PS_NO_ROW && (status = make_row(store, ps_id_at(ids, i), batch, &row)))
			batch->count = i;
		else if (sparse->evicts)
			*stamp_of_row(sparse, row) = sparse->epoch;
		batch->numbers[i] = row;
	}
	if (has_made_rows) {
		publish_size(store);
		til_pass_note(sparse->evicts && sparse->row_count >= sparse->capacity ? "eviction" : "new rows");
	}
	ps_array_locate(&sparse->rows, batch->numbers, batch->count, batch->rows);
	prefetch_rest(batch, wanted_bytes, sparse->rows.stride);
	if (sparse->evicts && sparse->epoch != batch->first_epoch)
		stamp_rows(sparse, batch);
	return status;
}

static int resolve_to_change(struct ps_store *store, const char *ids, size_t count, struct batch *batch)
{
	int status = resolve(store, ids, count, store->layout.item_bytes, batch);

	if (store->frozen)
		til_pass_note("copy-on-write");
	for (size_t i = 0; store->frozen && i < batch->count; i++)
		ps_frozen_copy_row(store->frozen, batch->numbers[i]);
	return status;
}

/* Copy the batch's values to @rows, in the table's type. */
static inline void gather_values(const struct ps_store *store, struct batch *batch, char *rows)
{
	size_t length = store->layout.item_length, bytes = store->layout.columns[0].bytes;

	if (store->is_wide)
		store->kernels->gather(rows, batch->rows, batch->count, bytes);
	else
		for (size_t i = 0; i < batch->count; i++)
			store->pushed_kernels->narrow(rows + i * bytes / 2, batch->rows[i], length);
}

static void read_initial_values(const struct ps_store *store, uint64_t id, char *row)
{
	enum {
		PIECE = 256
	};
	enum til_ps_type type = store->spec.options.type;
	double wide[PIECE];

	for (uint32_t at = 0; at < store->layout.item_length; at += PIECE) {
		size_t count = til_min(store->layout.item_length - at, PIECE);

		ps_initialize(&store->spec, wide, id, at, count);
		ps_narrow(row + at * ps_type_size(type), wide, count, type);
	}
}

static void read_batch(const struct ps_store *store, const char *ids, size_t count, char *rows)
{
	const struct ps_sparse *sparse = store->sparse;
	uint8_t missed[BATCH];
	struct batch batch;

	batch.count = count;

	size_t miss_count = probe(store, ids, &batch, missed), absent_count = 0;

	for (size_t m = 0; m < miss_count; m++) {
		uint32_t row = ps_index_find(&sparse->index, ps_id_at(ids, missed[m]));

		/* Row 0 always has memory, so it stands in until the initial values replace it. */
		batch.numbers[missed[m]] = row == PS_NO_ROW ? 0 : row;
		if (row == PS_NO_ROW)
			missed[absent_count++] = missed[m];
	}
	ps_array_locate(&sparse->rows, batch.numbers, count, batch.rows);
	prefetch_rest(&batch, store->layout.columns[0].bytes, sparse->rows.stride);
	gather_values(store, &batch, rows);
	for (size_t m = 0; m < absent_count; m++)
		read_initial_values(store, ps_id_at(ids, missed[m]),
		                    rows + missed[m] * ps_row_bytes(&store->spec.options));
}

void ps_sparse_read(const struct ps_store *store, const void *ids, size_t count, void *rows)
{
	for (size_t done = 0; done < count; done += BATCH)
		read_batch(store, (const char *)ids + done * sizeof(uint64_t), til_min(count - done, BATCH),
		           (char *)rows + done * ps_row_bytes(&store->spec.options));
}

int ps_sparse_pull(struct ps_store *store, const void *ids, size_t count, void *rows)
{
	size_t bytes = store->layout.columns[0].bytes;
	struct batch batch;
	int status = 0;

	for (size_t done = 0; done < count && !status; done += batch.count) {
		status = resolve(store, (const char *)ids + done * sizeof(uint64_t), count - done, bytes, &batch);
		gather_values(store, &batch, (char *)rows + done * ps_row_bytes(&store->spec.options));
	}
	return status;
}

int ps_sparse_update(struct ps_store *store, const struct ps_update *update, const void *ids, size_t count,
                     const void *gradients, bool wide)
{
	ps_rows_fn *apply = store->kernels->of[ps_state_type(store->spec.options.type)]->rows[store->formula];
	size_t bytes = store->layout.columns[0].bytes;
	struct batch batch;
	int status = 0;

	wide |= store->is_wide;
	for (size_t done = 0; done < count && !status; done += batch.count) {
		size_t most = wide ? count - done : til_min(count - done, store->scratch_items);

		status = resolve_to_change(store, (const char *)ids + done * sizeof(uint64_t), most, &batch);
		if (!wide)
			store->pushed_kernels->widen(store->scratch, (const char *)gradients + done * bytes / 2,
			                             batch.count * store->layout.item_length);
		apply(update, batch.rows, batch.count, wide ? (const char *)gradients + done * bytes : store->scratch,
		      bytes);
	}
	return status;
}

int ps_sparse_set(struct ps_store *store, const void *ids, size_t count, const void *rows)
{
	size_t length = store->layout.item_length, bytes = length * ps_type_size(store->spec.options.type);
	struct batch batch;
	int status = 0;

	for (size_t done = 0; done < count && !status; done += batch.count) {
		status = resolve_to_change(store, (const char *)ids + done * sizeof(uint64_t), count - done, &batch);
		for (size_t i = 0; i < batch.count; i++)
			store->pushed_kernels->widen(batch.rows[i], (const char *)rows + (done + i) * bytes, length);
	}
	return status;
}

static int load_rows(struct ps_store *store, const struct ps_item_block *block, const uint64_t *ids,
                     const size_t *places, size_t count)
{
	struct batch batch;
	int status = resolve(store, (const char *)ids, count, store->layout.item_bytes, &batch);

	for (size_t i = 0; i < batch.count; i++) {
		char *to = batch.rows[i];

		for (uint32_t column = 0; column < store->layout.column_count; column++) {
			size_t bytes = store->layout.columns[column].bytes;

			to = mempcpy(to, block->columns[column] + places[i] * bytes, bytes);
		}
	}
	return status;
}

/* Rows spread differently over another cluster shape, so a shard takes all of its own even past its memory limit. */
int ps_sparse_load(struct ps_store *store, const struct ps_item_block *block)
{
	uint32_t capacity = store->sparse->capacity;
	int status = 0;

	store->sparse->capacity = ROWS_MAX;
	for (size_t at = 0; at < block->count && !status;) {
		uint64_t ids[BATCH];
		size_t places[BATCH], count = 0;

		for (; at < block->count && count < BATCH; at++) {
			ids[count] = block->ids[at];
			places[count] = at;
			count += ps_shard_of_id(ids[count], store->place.shard_count) == store->place.shard;
		}
		status = load_rows(store, block, ids, places, count);
		til_background_yield();
	}
	store->sparse->capacity = capacity;
	return status;
}

#include "changes.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/background.h>
#include <unistd.h>

enum {
	BLOCK_BYTES = 1 << 20,
	SHADOW_AHEAD_BYTES = 1 << 20, /* How much of the shadow area the reader faults in before the lcore needs it. */
	SPINS_BEFORE_SLEEP = 10000,   /* Outlasts a usual copy. After that, the reader may need this CPU to finish. */
};

int ps_item_block_init(struct ps_item_block *block, const struct ps_table_spec *spec, uint64_t most_items)
{
	struct ps_layout layout = ps_layout_of(spec);
	size_t id_bytes = ps_spec_is_sparse(spec) ? sizeof(uint64_t) : 0;
	size_t unit = id_bytes ? 1 : ps_unit_items(&layout);
	size_t units = til_min(BLOCK_BYTES / (layout.item_bytes + id_bytes), most_items) / unit + 1;
	char *memory = malloc(units * unit * (layout.item_bytes + id_bytes));

	*block = (struct ps_item_block){.capacity = units * unit, .ids = (uint64_t *)memory};
	if (!memory)
		return til_fail(-ENOMEM, "no memory to copy table \"%s\"", spec->name);
	memory += block->capacity * id_bytes;
	for (uint32_t i = 0; i < layout.column_count; i++) {
		block->columns[i] = memory;
		memory += block->capacity * layout.columns[i].bytes;
	}
	return 0;
}

void ps_item_block_free(struct ps_item_block *block)
{
	free(block->ids);
}

/* A sparse table's shadow area is a log of such records, an id and its row. A dense table's mirrors its memory. */
static size_t record_bytes(const struct ps_layout *layout)
{
	return sizeof(uint64_t) + layout->item_bytes;
}

bool ps_store_is_frozen(const struct ps_store *store)
{
	return store->frozen;
}

size_t ps_store_shadow_bytes(const struct ps_store *store)
{
	size_t bytes =
	        store->sparse ? store->sparse->row_count * record_bytes(&store->layout) : store->dense.mapped_bytes;

	return (bytes + 63) / 64 * 64;
}

void ps_store_freeze(struct ps_store *store, char *shadow, struct ps_series series, struct ps_frozen *frozen)
{
	uint64_t items = store->sparse ? store->sparse->row_count : store->dense.item_count;
	uint64_t unit = store->sparse ? 1 : ps_unit_items(&store->layout);

	assert(!store->frozen);
	store->all_copied = ~store->all_copied;
	store->frozen = frozen;
	*frozen = (struct ps_frozen){
	        .store = store,
	        .spec = &store->spec,
	        .layout = &store->layout,
	        .steps = ps_peek(&store->steps),
	        .learning_rate = store->learning_rate,
	        .first_item = store->sparse ? 0 : store->place.range.begin / store->layout.item_length,
	        .item_count = store->sparse ? ps_sparse_live_rows(store) : items,
	        .unit_count = (items + unit - 1) / unit,
	        .all_copied = store->all_copied,
	        .shadow = shadow,
	};
	ps_store_update_watch(store);
	if (store->sparse && store->sparse->changes)
		ps_changes_freeze(frozen, series);
}

void ps_store_thaw(struct ps_frozen *frozen)
{
	ps_frozen_abandon(frozen);
	frozen->store->frozen = NULL;
	ps_store_update_watch(frozen->store);
}

static _Atomic uint64_t *bitmap_word(const struct ps_frozen *frozen, uint64_t unit)
{
	const struct ps_store *store = frozen->store;

	if (store->sparse)
		return ps_array_at(&store->sparse->bitmap, (uint32_t)(unit / PS_WORD_BITS));
	return &store->dense.bitmap[unit / PS_WORD_BITS];
}

static bool is_copied(const struct ps_frozen *frozen, uint64_t unit)
{
	return !((*bitmap_word(frozen, unit) ^ frozen->all_copied) >> unit % PS_WORD_BITS & 1);
}

/* The reader sets @reading before it marks a unit, so an lcore that has seen the mark also sees the copy under way. */
static void await_reader(const struct ps_frozen *frozen, uint64_t place)
{
	for (unsigned spins = 0; frozen->reading == place + 1; spins++)
		if (spins > SPINS_BEFORE_SLEEP)
			usleep(1);
}

/* Mark @count units of one word as copied. Returns a bit for each, from bit 0, set where the caller was first. */
static uint64_t mark_copied(const struct ps_frozen *frozen, uint64_t unit, uint64_t count)
{
	_Atomic uint64_t *word = bitmap_word(frozen, unit);
	uint64_t mask = UINT64_MAX >> (PS_WORD_BITS - count) << unit % PS_WORD_BITS;
	uint64_t before = frozen->all_copied ? atomic_fetch_or(word, mask) : atomic_fetch_and(word, ~mask);

	return ((before ^ frozen->all_copied) & mask) >> unit % PS_WORD_BITS;
}

void ps_frozen_abandon(struct ps_frozen *frozen)
{
	if (frozen->changes && !frozen->is_abandoned)
		ps_changes_clear(frozen);
	frozen->is_abandoned = true;
	for (uint64_t unit = frozen->next_unit / PS_WORD_BITS * PS_WORD_BITS; unit < frozen->unit_count;
	     unit += PS_WORD_BITS)
		mark_copied(frozen, unit, PS_WORD_BITS);
	frozen->next_unit = frozen->unit_count;
}

/* Dense */

static size_t unit_length(const struct ps_frozen *frozen, uint64_t unit)
{
	uint64_t items = ps_unit_items(frozen->layout);

	return til_min(items, frozen->item_count - unit * items);
}

static size_t unit_offset(const struct ps_frozen *frozen, uint64_t unit, uint32_t column)
{
	return column * frozen->store->dense.column_stride +
	       unit * ps_unit_items(frozen->layout) * frozen->layout->columns[column].bytes;
}

void ps_frozen_copy_items(struct ps_frozen *frozen, uint64_t first, uint64_t count)
{
	const struct ps_layout *layout = frozen->layout;
	uint64_t items = ps_unit_items(layout);

	for (uint64_t unit = first / items; unit * items < first + count; unit++) {
		bool is_first = !is_copied(frozen, unit);

		for (uint32_t i = 0; is_first && i < layout->column_count; i++) {
			size_t offset = unit_offset(frozen, unit, i);

			memcpy(frozen->shadow + offset, frozen->store->dense.values + offset,
			       unit_length(frozen, unit) * layout->columns[i].bytes);
		}
		if (!is_first || !mark_copied(frozen, unit, 1))
			await_reader(frozen, unit);
	}
}

static void read_unit(const struct ps_frozen *frozen, uint64_t unit, const char *source, struct ps_item_block *block)
{
	for (uint32_t i = 0; i < frozen->layout->column_count; i++) {
		size_t bytes = frozen->layout->columns[i].bytes;

		memcpy(block->columns[i] + block->count * bytes, source + unit_offset(frozen, unit, i),
		       unit_length(frozen, unit) * bytes);
	}
}

static void read_dense(struct ps_frozen *frozen, struct ps_item_block *block)
{
	uint64_t first = frozen->next_unit;
	bool used_shadow = false;

	for (; frozen->next_unit < frozen->unit_count && block->count < block->capacity; frozen->next_unit++) {
		uint64_t unit = frozen->next_unit;

		frozen->reading = unit + 1;
		bool is_live = mark_copied(frozen, unit, 1);

		if (is_live)
			read_unit(frozen, unit, frozen->store->dense.values, block);
		frozen->reading = 0;
		if (!is_live)
			read_unit(frozen, unit, frozen->shadow, block);
		used_shadow |= !is_live;
		block->count += unit_length(frozen, unit);
		til_background_yield();
	}
	for (uint32_t i = 0; used_shadow && i < frozen->layout->column_count; i++)
		ps_memory_forget(frozen->shadow + unit_offset(frozen, first, i),
		                 block->count * frozen->layout->columns[i].bytes);
}

/* Sparse */

/* Returns false if the reader marked the row first. */
static bool log_row(struct ps_frozen *frozen, uint32_t row)
{
	const struct ps_sparse *sparse = frozen->store->sparse;
	uint64_t copied = ps_peek(&frozen->rows_copied);
	char *record = frozen->shadow + copied * record_bytes(frozen->layout);

	memcpy(record, ps_array_at(&sparse->ids, row), sizeof(uint64_t));
	memcpy(record + sizeof(uint64_t), ps_array_at(&sparse->rows, row), frozen->layout->item_bytes);
	if (!mark_copied(frozen, row, 1))
		return false;
	atomic_store_explicit(&frozen->rows_copied, copied + 1, memory_order_release);
	return true;
}

/* A bit for @row and for each later row of its word, from bit 0, set if the snapshot holds that row. */
static uint64_t rows_wanted(const struct ps_frozen *frozen, uint32_t row)
{
	if (!frozen->is_delta)
		return UINT64_MAX;
	return ps_change_word_of(frozen->changes, row)->changed[frozen->side] >> row % PS_WORD_BITS;
}

void ps_frozen_copy_row(struct ps_frozen *frozen, uint32_t row)
{
	if (row < frozen->unit_count && rows_wanted(frozen, row) & 1 &&
	    (is_copied(frozen, row) || !log_row(frozen, row)))
		await_reader(frozen, row / PS_WORD_BITS);
}

/* An expired row is left out, as it may or may not have been swept away. A delta has already counted it. */
static void put_row(const struct ps_frozen *frozen, struct ps_item_block *block, const void *id, const char *row)
{
	const struct ps_layout *layout = frozen->layout;
	uint64_t expire_after = frozen->spec->options.expire_after;

	if (expire_after && !frozen->is_delta && ps_row_age(layout, row, (uint32_t)frozen->steps) >= expire_after)
		return;

	size_t place = block->count++;

	memcpy(&block->ids[place], id, sizeof(uint64_t));
	for (uint32_t i = 0; i < layout->column_count; row += layout->columns[i++].bytes)
		memcpy(block->columns[i] + place * layout->columns[i].bytes, row, layout->columns[i].bytes);
}

/* Take the rows that the lcore copied, release their pages, and fault in the pages that it will copy into next. */
static void read_copies(struct ps_frozen *frozen, struct ps_item_block *block)
{
	size_t bytes = record_bytes(frozen->layout), shadow_bytes = frozen->unit_count * bytes;
	uint64_t copied = atomic_load_explicit(&frozen->rows_copied, memory_order_acquire);
	size_t begin = frozen->copies_read * bytes / SHADOW_AHEAD_BYTES * SHADOW_AHEAD_BYTES;

	for (; frozen->copies_read < copied && block->count < block->capacity; frozen->copies_read++) {
		const char *record = frozen->shadow + frozen->copies_read * bytes;

		put_row(frozen, block, record, record + sizeof(uint64_t));
		if (block->count % PS_WORD_BITS == 0)
			til_background_yield();
	}
	ps_memory_forget(frozen->shadow + begin,
	                 frozen->copies_read * bytes / SHADOW_AHEAD_BYTES * SHADOW_AHEAD_BYTES - begin);

	size_t from = frozen->shadow_touched > copied * bytes ? frozen->shadow_touched : copied * bytes;

	frozen->shadow_touched = til_min(copied * bytes + SHADOW_AHEAD_BYTES, shadow_bytes);
	if (from < frozen->shadow_touched)
		ps_memory_touch(frozen->shadow + from, frozen->shadow_touched - from);
}

static void read_live_rows(struct ps_frozen *frozen, struct ps_item_block *block)
{
	const struct ps_sparse *sparse = frozen->store->sparse;

	while (frozen->next_unit < frozen->unit_count && block->count < block->capacity) {
		uint32_t first = (uint32_t)frozen->next_unit;
		size_t count = til_min(frozen->unit_count - first, block->capacity - block->count);

		count = til_min(count, PS_WORD_BITS - first % PS_WORD_BITS);
		frozen->reading = first / PS_WORD_BITS + 1;
		for (uint64_t won = mark_copied(frozen, first, count) & rows_wanted(frozen, first); won;
		     won &= won - 1) {
			uint32_t row = first + (uint32_t)__builtin_ctzll(won);

			put_row(frozen, block, ps_array_at(&sparse->ids, row), ps_array_at(&sparse->rows, row));
		}
		frozen->reading = 0;
		frozen->next_unit += count;
		til_background_yield();
	}
}

bool ps_frozen_read(struct ps_frozen *frozen, struct ps_item_block *block)
{
	block->count = 0;
	if (frozen->items_read == frozen->item_count)
		return false;
	if (frozen->store->sparse) {
		read_copies(frozen, block);
		read_live_rows(frozen, block);
	} else {
		read_dense(frozen, block);
	}
	/* Nothing was ready: the lcore has marked a row as copied, and has yet to count it in rows_copied. */
	if (!block->count)
		sched_yield();
	frozen->items_read += block->count;
	assert(frozen->items_read <= frozen->item_count);
	return true;
}

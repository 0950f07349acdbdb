#include "internal.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

enum {
	BLOCK_BYTES = 1 << 20,
	ROOM_AHEAD_BYTES = 1 << 20,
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

/* The room holds a sparse table's rows in the order copied, each after its id; it mirrors a dense table's memory. */
static size_t record_bytes(const struct ps_layout *layout)
{
	return sizeof(uint64_t) + layout->item_bytes;
}

bool ps_store_is_frozen(const struct ps_store *store)
{
	return store->frozen;
}

size_t ps_store_room_bytes(const struct ps_store *store)
{
	size_t bytes =
	        store->sparse ? store->sparse->row_count * record_bytes(&store->layout) : store->dense.mapped_bytes;

	return (bytes + 63) / 64 * 64;
}

void ps_store_freeze(struct ps_store *store, char *room, struct ps_frozen *frozen)
{
	uint64_t items = store->sparse ? store->sparse->row_count : store->dense.item_count;
	uint64_t unit = store->sparse ? 1 : ps_unit_items(&store->layout);

	store->turned = ~store->turned;
	store->frozen = frozen;
	*frozen = (struct ps_frozen){
	        .store = store,
	        .spec = &store->spec,
	        .layout = &store->layout,
	        .steps = ps_peek(&store->steps),
	        .learning_rate = store->learning_rate,
	        .first_item = store->sparse ? 0 : store->place.range.begin / store->layout.item_length,
	        .item_count = items,
	        .unit_count = (items + unit - 1) / unit,
	        .turned = store->turned,
	        .room = room,
	};
}

void ps_store_thaw(struct ps_frozen *frozen)
{
	ps_frozen_abandon(frozen);
	frozen->store->frozen = NULL;
}

static _Atomic uint64_t *mark_word(const struct ps_frozen *frozen, uint64_t unit)
{
	const struct ps_store *store = frozen->store;

	if (store->sparse)
		return ps_array_at(&store->sparse->marks, (uint32_t)(unit / PS_WORD_BITS));
	return &store->dense.marks[unit / PS_WORD_BITS];
}

static bool is_turned(const struct ps_frozen *frozen, uint64_t unit)
{
	return !((atomic_load_explicit(mark_word(frozen, unit), memory_order_acquire) ^ frozen->turned) >>
	                 unit % PS_WORD_BITS &
	         1);
}

/* Turn the marks of @count units in one word. Returns a bit for each, from bit 0, set where the caller was first. */
static uint64_t turn(const struct ps_frozen *frozen, uint64_t unit, uint64_t count)
{
	_Atomic uint64_t *word = mark_word(frozen, unit);
	uint64_t mask = UINT64_MAX >> (PS_WORD_BITS - count) << unit % PS_WORD_BITS;
	uint64_t before = frozen->turned ? atomic_fetch_or(word, mask) : atomic_fetch_and(word, ~mask);

	return ((before ^ frozen->turned) & mask) >> unit % PS_WORD_BITS;
}

void ps_frozen_abandon(struct ps_frozen *frozen)
{
	for (uint64_t unit = frozen->next_unit / PS_WORD_BITS * PS_WORD_BITS; unit < frozen->unit_count;
	     unit += PS_WORD_BITS)
		turn(frozen, unit, PS_WORD_BITS);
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

void ps_frozen_keep_items(struct ps_frozen *frozen, uint64_t first, uint64_t count)
{
	const struct ps_layout *layout = frozen->layout;
	uint64_t items = ps_unit_items(layout);

	for (uint64_t unit = first / items; unit * items < first + count; unit++) {
		if (is_turned(frozen, unit))
			continue;
		for (uint32_t i = 0; i < layout->column_count; i++) {
			size_t offset = unit_offset(frozen, unit, i);

			memcpy(frozen->room + offset, frozen->store->dense.values + offset,
			       unit_length(frozen, unit) * layout->columns[i].bytes);
		}
		turn(frozen, unit, 1);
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
	bool used_room = false;

	for (; frozen->next_unit < frozen->unit_count && block->count < block->capacity; frozen->next_unit++) {
		uint64_t unit = frozen->next_unit;

		if (!is_turned(frozen, unit))
			read_unit(frozen, unit, frozen->store->dense.values, block);
		if (!turn(frozen, unit, 1)) {
			read_unit(frozen, unit, frozen->room, block);
			used_room = true;
		}
		block->count += unit_length(frozen, unit);
	}
	for (uint32_t i = 0; used_room && i < frozen->layout->column_count; i++)
		ps_memory_forget(frozen->room + unit_offset(frozen, first, i),
		                 block->count * frozen->layout->columns[i].bytes);
}

/* Sparse */

void ps_frozen_keep_row(struct ps_frozen *frozen, uint32_t row)
{
	if (row >= frozen->unit_count || is_turned(frozen, row))
		return;

	const struct ps_sparse *sparse = frozen->store->sparse;
	uint64_t copied = ps_peek(&frozen->rows_copied);
	char *record = frozen->room + copied * record_bytes(frozen->layout);

	memcpy(record, ps_array_at(&sparse->ids, row), sizeof(uint64_t));
	memcpy(record + sizeof(uint64_t), ps_array_at(&sparse->rows, row), frozen->layout->item_bytes);
	if (turn(frozen, row, 1))
		atomic_store_explicit(&frozen->rows_copied, copied + 1, memory_order_release);
}

static void put_row(const struct ps_layout *layout, struct ps_item_block *block, size_t place, const void *id,
                    const char *row)
{
	memcpy(&block->ids[place], id, sizeof(uint64_t));
	for (uint32_t i = 0; i < layout->column_count; row += layout->columns[i++].bytes)
		memcpy(block->columns[i] + place * layout->columns[i].bytes, row, layout->columns[i].bytes);
}

static void move_row(const struct ps_layout *layout, struct ps_item_block *block, size_t to, size_t from)
{
	block->ids[to] = block->ids[from];
	for (uint32_t i = 0; i < layout->column_count; i++) {
		size_t bytes = layout->columns[i].bytes;

		memcpy(block->columns[i] + to * bytes, block->columns[i] + from * bytes, bytes);
	}
}

/* Take the lcore's copies, give back their memory, and touch what it will copy into next. */
static void read_copies(struct ps_frozen *frozen, struct ps_item_block *block)
{
	size_t bytes = record_bytes(frozen->layout), room_bytes = frozen->item_count * bytes;
	uint64_t copied = atomic_load_explicit(&frozen->rows_copied, memory_order_acquire);
	size_t begin = frozen->copies_read * bytes / ROOM_AHEAD_BYTES * ROOM_AHEAD_BYTES;

	for (; frozen->copies_read < copied && block->count < block->capacity; frozen->copies_read++) {
		const char *record = frozen->room + frozen->copies_read * bytes;

		put_row(frozen->layout, block, block->count++, record, record + sizeof(uint64_t));
	}
	ps_memory_forget(frozen->room + begin,
	                 frozen->copies_read * bytes / ROOM_AHEAD_BYTES * ROOM_AHEAD_BYTES - begin);

	size_t from = frozen->room_touched > copied * bytes ? frozen->room_touched : copied * bytes;

	frozen->room_touched = til_min(copied * bytes + ROOM_AHEAD_BYTES, room_bytes);
	if (from < frozen->room_touched)
		ps_memory_touch(frozen->room + from, frozen->room_touched - from);
}

static void read_live_rows(struct ps_frozen *frozen, struct ps_item_block *block)
{
	const struct ps_sparse *sparse = frozen->store->sparse;

	while (frozen->next_unit < frozen->unit_count && block->count < block->capacity) {
		uint32_t first = (uint32_t)frozen->next_unit;
		size_t start = block->count, count = til_min(frozen->unit_count - first, block->capacity - start);

		count = til_min(count, PS_WORD_BITS - first % PS_WORD_BITS);
		for (uint32_t i = 0; i < count; i++)
			put_row(frozen->layout, block, start + i, ps_array_at(&sparse->ids, first + i),
			        ps_array_at(&sparse->rows, first + i));
		for (uint64_t won = turn(frozen, first, count); won; won &= won - 1, block->count++) {
			size_t place = start + (size_t)__builtin_ctzll(won);

			if (place != block->count)
				move_row(frozen->layout, block, block->count, place);
		}
		frozen->next_unit += count;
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
	/* The lcore has turned a mark and is about to count its copy. */
	if (!block->count)
		sched_yield();
	frozen->items_read += block->count;
	return true;
}

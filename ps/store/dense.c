/* A shard's range of a dense table: one array of values and one for each column of state. */
#include "headroom.h"
#include "initial.h"
#include "internal.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/background.h>

enum {
	DRAW_LENGTH = 1 << 16, /* Initial values are drawn as if the whole table had rows of this length. */
	STEP_LENGTH = 1 << 12, /* How many are set between yields. It divides DRAW_LENGTH. */
};

#define SMALL_BYTES 2048

static void set_initial_values(struct ps_store *store)
{
	const struct ps_layout *layout = &store->layout;
	struct ps_range range = store->place.range;

	for (uint64_t at = range.begin, count; at < range.end; at += count) {
		count = til_min(range.end - at, STEP_LENGTH - at % STEP_LENGTH);
		ps_initialize(&store->spec, store->dense.values + (at - range.begin) * store->state_size,
		              at / DRAW_LENGTH, at % DRAW_LENGTH, count);
		til_background_yield();
	}
	for (uint32_t i = 1; i < layout->column_count; i++) {
		char *column = store->dense.values + i * store->dense.column_stride;
		uint64_t length = store->dense.item_count * layout->columns[i].length;

		for (uint64_t at = 0; layout->columns[i].initial != 0 && at < length; at += STEP_LENGTH) {
			ps_fill(column + at * store->state_size, til_min(length - at, STEP_LENGTH),
			        store->spec.options.type, layout->columns[i].initial);
			til_background_yield();
		}
	}
}

/* Columns a multiple of 4 KiB apart would compete for the same cache sets. */
static size_t column_stride(size_t bytes)
{
	enum {
		PAGE = 4096,
		STAGGER = 1344
	};

	return bytes < PAGE ? bytes / 64 * 64 + 64 : (bytes + PAGE - 1) / PAGE * PAGE + STAGGER;
}

/* Small tables come from the heap. With a page each, they would compete for the same cache sets and fill the TLB. */
static bool is_small(const struct ps_dense *dense)
{
	return dense->mapped_bytes <= SMALL_BYTES;
}

static int allocate(struct ps_store *store)
{
	struct ps_dense *dense = &store->dense;
	uint64_t headroom = dense->mapped_bytes > PS_HUGEPAGE_BYTES ? ps_memory_headroom() : UINT64_MAX;
	size_t mib = (dense->mapped_bytes >> 20) + 1;

	if (dense->mapped_bytes > headroom)
		return til_fail(-ENOMEM,
		                "table \"%s\" needs %zu MiB on shard %" PRIu32
		                " for its values and optimizer state, but its "
		                "machine or control group has %" PRIu64 " MiB to spare; add servers or memory",
		                store->spec.name, mib, store->place.shard, headroom >> 20);
	dense->values = is_small(dense) ? ps_memory_allocate(dense->mapped_bytes)
	                                : ps_memory_map(dense->mapped_bytes, store->place.numa_node, PS_MEMORY_HUGE);
	if (dense->values)
		dense->bitmap =
		        calloc(dense->item_count / ps_unit_items(&store->layout) / PS_WORD_BITS + 1, sizeof(uint64_t));
	if (!dense->bitmap)
		return til_blame_address_space(
		        til_fail(-ENOMEM, "table \"%s\" needs %zu MiB on shard %" PRIu32 ", which the system refuses",
		                 store->spec.name, mib, store->place.shard),
		        dense->mapped_bytes);
	return 0;
}

int ps_dense_init(struct ps_store *store)
{
	const struct ps_layout *layout = &store->layout;
	struct ps_dense *dense = &store->dense;
	uint64_t length = store->place.range.end - store->place.range.begin;
	uint32_t last = layout->column_count - 1, row_length = store->spec.options.row_length;

	dense->update = store->kernels->of[ps_state_type(store->spec.options.type)]->span[store->formula];
	dense->item_count = length / layout->item_length;
	dense->column_stride = column_stride(length * store->state_size);
	dense->mapped_bytes = last * dense->column_stride + dense->item_count * layout->columns[last].bytes + !length;

	int status = allocate(store);

	if (status)
		return status;
	if (!is_small(dense))
		ps_memory_touch(dense->values, dense->mapped_bytes);
	set_initial_values(store);
	ps_publish(&store->rows, row_length ? length / row_length : 0);
	ps_publish(&store->bytes, dense->item_count * layout->item_bytes);
	return 0;
}

void ps_dense_free(struct ps_store *store)
{
	if (is_small(&store->dense))
		free(store->dense.values);
	else
		ps_memory_unmap(store->dense.values, store->dense.mapped_bytes);
	free(store->dense.bitmap);
}

static void copy_on_write(struct ps_store *store, uint64_t at, size_t count)
{
	if (store->frozen && count) {
		uint64_t first = at / store->layout.item_length, last = (at + count - 1) / store->layout.item_length;

		til_pass_note("copy-on-write");
		ps_frozen_copy_items(store->frozen, first, last - first + 1);
	}
}

static void update_wide(struct ps_store *store, const struct ps_update *update, uint64_t at, size_t count,
                        const char *gradient, const char *addend)
{
	const struct ps_dense *dense = &store->dense;
	size_t size = store->state_size, row_bytes = store->layout.columns[0].bytes;
	char *values = dense->values + at * size;

	if (store->formula != PS_FORMULA_ROWWISE) {
		dense->update(update, values, dense->column_stride, gradient, addend, count * size);
		return;
	}

	char *accumulator = dense->values + dense->column_stride + at / store->layout.item_length * size;

	for (size_t done = 0; done < count * size; done += row_bytes, accumulator += size)
		dense->update(update, values + done, (size_t)(accumulator - (values + done)), gradient + done,
		              addend ? addend + done : NULL, row_bytes);
}

/* The slow path: a snapshot is being saved, the gradients have 16 bits, or the optimizer's state is row-wise. */
__attribute__((noinline)) static void update_rare(struct ps_store *store, const struct ps_update *update, uint64_t at,
                                                  size_t count, const char *pushed, const char *wide_sum)
{
	copy_on_write(store, at, count);
	if (!pushed || store->is_wide) {
		update_wide(store, update, at, count, pushed ? pushed : wide_sum, pushed ? wide_sum : NULL);
		return;
	}
	for (size_t done = 0, piece; done < count; done += piece) {
		piece = til_min(count - done, store->scratch_items * store->layout.item_length);
		store->pushed_kernels->widen(store->scratch, pushed + done * sizeof(uint16_t), piece);
		update_wide(store, update, at + done, piece, store->scratch,
		            wide_sum ? wide_sum + done * sizeof(float) : NULL);
	}
}

void ps_dense_update(struct ps_store *store, const struct ps_update *update, uint64_t at, size_t count,
                     const void *pushed, const void *wide_sum)
{
	const struct ps_dense *dense = &store->dense;

	assert(at + count <= store->place.range.end - store->place.range.begin);
	if (__builtin_expect(store->frozen || !store->is_wide || store->formula == PS_FORMULA_ROWWISE, 0))
		update_rare(store, update, at, count, pushed, wide_sum);
	else
		dense->update(update, dense->values + at * store->state_size, dense->column_stride,
		              pushed ? pushed : wide_sum, pushed ? wide_sum : NULL, count * store->state_size);
}

void ps_dense_set(struct ps_store *store, uint64_t at, size_t count, const void *values)
{
	assert(at + count <= store->place.range.end - store->place.range.begin);
	copy_on_write(store, at, count);
	store->pushed_kernels->widen(store->dense.values + at * store->state_size, values, count);
}

const void *ps_dense_values(const struct ps_store *store)
{
	return store->dense.values;
}

void ps_dense_load(struct ps_store *store, const struct ps_item_block *block, uint64_t first_item)
{
	const struct ps_dense *dense = &store->dense;
	uint64_t own_first = store->place.range.begin / store->layout.item_length;
	uint64_t begin = first_item > own_first ? first_item : own_first;
	uint64_t end = til_min(first_item + block->count, own_first + dense->item_count);

	if (begin < end)
		copy_on_write(store, (begin - own_first) * store->layout.item_length,
		              (end - begin) * store->layout.item_length);
	for (uint32_t i = !block->columns[0]; begin < end && i < store->layout.column_count; i++) {
		size_t bytes = store->layout.columns[i].bytes, total = (end - begin) * bytes;
		char *to = dense->values + i * dense->column_stride + (begin - own_first) * bytes;
		const char *from = block->columns[i] + (begin - first_item) * bytes;

		for (size_t done = 0; done < total; done += TIL_BACKGROUND_STEP_BYTES) {
			memcpy(to + done, from + done, til_min(total - done, TIL_BACKGROUND_STEP_BYTES));
			til_background_yield();
		}
	}
}

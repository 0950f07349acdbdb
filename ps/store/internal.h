/* What the store's own files share. */
#ifndef PS_STORE_INTERNAL_H
#define PS_STORE_INTERNAL_H

#include "frozen.h"
#include "index.h"

/* Marks come in words. */
#define PS_WORD_BITS 64

struct ps_dense {
	char *values; /* The state's columns follow, each @column_stride after the last. */
	size_t column_stride;
	ps_span_fn *update;
	size_t mapped_bytes;
	uint64_t item_count;
	_Atomic uint64_t *marks;
};

struct ps_sparse {
	struct ps_index index;
	struct ps_array rows;   /* Values, then state. */
	struct ps_array ids;    /* By row. */
	struct ps_array marks;  /* Words of them. */
	struct ps_array stamps; /* With eviction, a byte per row: the epoch of its last use. */
	uint32_t row_count;
	uint32_t capacity;
	uint32_t hand;
	uint32_t made_in_epoch;
	uint8_t epoch;
	bool evicts;
};

struct ps_store {
	struct ps_frozen *frozen; /* Or NULL. */
	const struct ps_typed_kernels *pushed_kernels;
	size_t state_size; /* Of an element. */
	enum ps_formula formula;
	bool is_wide; /* Whether pushes come in the state type. */
	bool scalars_follow_step;
	uint32_t scalars_workers; /* What @scalars was computed for; 0 if it is out of date. */
	struct ps_dense dense;
	_Atomic uint64_t steps;
	struct ps_update scalars;

	struct ps_sparse *sparse; /* Or NULL. */
	const struct ps_kernels *kernels;
	struct ps_layout layout;
	char *scratch; /* For 16-bit gradients, widened. */
	size_t scratch_items;
	double learning_rate;
	uint64_t turned; /* The value of every word of marks between snapshots. */
	_Atomic uint64_t rows;
	_Atomic uint64_t bytes;
	_Atomic uint64_t evictions;
	struct ps_store_place place;
	struct ps_table_spec spec;
};

int ps_dense_init(struct ps_store *store);
void ps_dense_free(struct ps_store *store);
void ps_dense_load(struct ps_store *store, const struct ps_item_block *block, uint64_t first_item);

int ps_sparse_init(struct ps_store *store);
void ps_sparse_free(struct ps_store *store);
int ps_sparse_load(struct ps_store *store, const struct ps_item_block *block);

/* The items in a unit of a dense table. */
static inline uint64_t ps_unit_items(const struct ps_layout *layout)
{
	enum {
		UNIT_BYTES = 4096
	};

	return (UNIT_BYTES + layout->columns[0].bytes - 1) / layout->columns[0].bytes;
}

/* On the lcore, before a change to a frozen store. */
void ps_frozen_keep_items(struct ps_frozen *frozen, uint64_t first, uint64_t count);
void ps_frozen_keep_row(struct ps_frozen *frozen, uint32_t row);

/* For counters that only the lcore writes. */
static inline void ps_publish(_Atomic uint64_t *counter, uint64_t value)
{
	atomic_store_explicit(counter, value, memory_order_relaxed);
}

static inline uint64_t ps_peek(const _Atomic uint64_t *counter)
{
	return atomic_load_explicit(counter, memory_order_relaxed);
}

#endif

/* What the store's own files share. */
#ifndef PS_STORE_INTERNAL_H
#define PS_STORE_INTERNAL_H

#include "frozen.h"
#include "index.h"
#include "replica.h"

#include <assert.h>

/* The size of a word of a snapshot's bitmap; see frozen.h. */
#define PS_WORD_BITS 64
/* About how much is widened to float32 at a time. It stays in the first-level cache. */
#define PS_SCRATCH_BYTES 8192

struct ps_dense {
	char *values; /* The state's columns follow, each @column_stride after the last. */
	size_t column_stride;
	ps_span_fn *update;
	size_t mapped_bytes;
	uint64_t item_count;
	_Atomic uint64_t *bitmap;
};

/* See expiry.c. */
struct ps_expiry {
	uint32_t after;        /* The table's expire_after; 0 if its rows never expire. */
	uint32_t now;          /* The low bits of the store's steps. */
	uint32_t *rows_by_age; /* A ring of @after + 1 counts. Age 0 is at @newest, and older ones lie before it. */
	uint32_t newest;
	uint32_t overdue;    /* How many rows are older than those. */
	uint32_t hand;       /* Where the sweep looks next. */
	uint32_t spare_rows; /* How many overdue rows the table may hold on top of its capacity. */
};

struct ps_sparse {
	struct ps_index index;
	struct ps_array rows;   /* The layout's columns, one after the other. */
	struct ps_array ids;    /* By row. */
	struct ps_array bitmap; /* The words of the snapshot's bitmap. */
	struct ps_array stamps; /* With eviction, a byte per row: the epoch of its last use. */
	uint32_t row_count;
	uint32_t capacity;
	uint32_t hand; /* Where eviction looks next, as in the CLOCK algorithm. */
	uint32_t made_in_epoch;
	uint8_t epoch;
	bool evicts;
	char *wide_row;        /* Scratch memory if the values are stored in 16 bits, and otherwise NULL. */
	size_t wide_row_count; /* How many rows fit there. */
	struct ps_expiry expiry;
	struct ps_changes *changes; /* NULL unless checkpoints are incremental. */
	bool notes_touched;         /* It lists changed ids in @touched, for its backup. */
	struct ps_touched_ids touched;
};

struct ps_store {
	struct ps_frozen *frozen; /* Or NULL. */
	const struct ps_typed_kernels *pushed_kernels;
	size_t state_size; /* Of an element. */
	enum ps_formula formula;
	bool is_wide;             /* Whether pushes come in the state type. */
	bool each_step_differs;   /* A step has more to do than to copy @scalars. */
	bool has_row_options;     /* As ps_spec_has_row_options(). */
	bool is_watched;          /* A snapshot, a delta or a backup must be told of each changed row. */
	uint32_t scalars_workers; /* What @scalars was computed for; 0 if it is out of date. */
	struct ps_dense dense;
	_Atomic uint64_t steps;
	struct ps_update scalars;

	struct ps_sparse *sparse;  /* Or NULL. */
	struct ps_store *counters; /* Or NULL; see admission.c. */
	const struct ps_kernels *kernels;
	struct ps_layout layout;
	char *scratch; /* For 16-bit gradients, widened. */
	size_t scratch_items;
	double learning_rate;
	uint64_t all_copied; /* The value of every word of the snapshot's bitmap between snapshots. */
	uint64_t checkpoint; /* The number of the one since which its changes are tracked, or 0. */
	_Atomic uint64_t rows;
	_Atomic uint64_t bytes;
	_Atomic uint64_t evictions;
	struct ps_store_place place;
	struct ps_table_spec spec;
};

static inline void ps_store_update_watch(struct ps_store *store)
{
	store->is_watched =
	        store->frozen || (store->sparse && (store->sparse->changes || store->sparse->notes_touched));
}

int ps_dense_init(struct ps_store *store);
void ps_dense_free(struct ps_store *store);
void ps_dense_load(struct ps_store *store, const struct ps_item_block *block, uint64_t first_item);

int ps_sparse_init(struct ps_store *store);
void ps_sparse_free(struct ps_store *store);
/* Leaves out those that have expired. */
uint32_t ps_sparse_live_rows(const struct ps_store *store);
int ps_sparse_load(struct ps_store *store, const struct ps_item_block *block);
int ps_sparse_import(struct ps_store *store, const struct ps_item_block *block);

/* How many items of a dense table a snapshot copies at a time. */
static inline uint64_t ps_unit_items(const struct ps_layout *layout)
{
	enum {
		UNIT_BYTES = 4096
	};

	return (UNIT_BYTES + layout->columns[0].bytes - 1) / layout->columns[0].bytes;
}

/* Copy on write: the lcore calls these before it changes items, or a row, of a frozen store. */
void ps_frozen_copy_items(struct ps_frozen *frozen, uint64_t first, uint64_t count);
void ps_frozen_copy_row(struct ps_frozen *frozen, uint32_t row);

/* Relaxed store and load, for counters that the lcore writes and any thread reads. */
static inline void ps_publish(_Atomic uint64_t *counter, uint64_t value)
{
	atomic_store_explicit(counter, value, memory_order_relaxed);
}

static inline uint64_t ps_peek(const _Atomic uint64_t *counter)
{
	return atomic_load_explicit(counter, memory_order_relaxed);
}

#endif

/*
 * One shard's part of one table: values, optimizer state and snapshots. It knows nothing of workers or the network.
 * Once created it belongs to one lcore. Each call takes time in proportion to its count, so the caller slices long
 * jobs. None blocks, except on a snapshot's copy of the very rows that it changes; see frozen.h.
 * Ids, gradients and results may be unaligned.
 */
#ifndef PS_STORE_H
#define PS_STORE_H

#include "protocol/placement.h"
#include "protocol/table_spec.h"

struct ps_store;

struct ps_store_place {
	uint32_t shard;
	uint32_t shard_count;
	struct ps_range range; /* Of a dense table; may be empty. Whole rows, if the table has rows. */
	int numa_node;         /* Or -1. */
	bool read_only;        /* It is only loaded from a checkpoint and read, so it keeps no optimizer state. */
};

#define PS_SCALAR_COUNT 10

/* One optimizer step's scalars, worked out once for all its pieces. */
struct ps_update {
	uint64_t step;
	union {
		float float32[PS_SCALAR_COUNT];
		double float64[PS_SCALAR_COUNT];
	};
};

/* Slow: it touches and initializes the memory, so call it off the lcore. Fails with -ENOMEM. */
int ps_store_create(const struct ps_table_spec *spec, const struct ps_store_place *place, struct ps_store **store);
void ps_store_destroy(struct ps_store *store);

/* Count one more step. @workers is how many pushes its gradient sums, for TIL_PS_MEAN and TIL_PS_AVERAGE. */
void ps_store_begin_update(struct ps_store *store, uint32_t workers, struct ps_update *update);
void ps_store_set_learning_rate(struct ps_store *store, double learning_rate);

/* Dense. @at counts elements from the start of the shard's range. Row-wise Adagrad is given whole rows. */

/* The gradient is @pushed, in the table's type, plus @wide_sum, in its state type. One may be NULL. */
void ps_dense_update(struct ps_store *store, const struct ps_update *update, uint64_t at, size_t count,
                     const void *pushed, const void *wide_sum);
void ps_dense_set(struct ps_store *store, uint64_t at, size_t count, const void *values);
/* The live values, in the state type. The address never changes. */
const void *ps_dense_values(const struct ps_store *store);

/* Sparse. Rows are made on first use; -ENOSPC at the memory limit or -ENOMEM leaves the earlier ids done. */

int ps_sparse_pull(struct ps_store *store, const void *ids, size_t count, void *rows);
/* A pull that changes nothing. An id that has no row gives its initial values. */
void ps_sparse_read(const struct ps_store *store, const void *ids, size_t count, void *rows);
/* The ids are distinct. @wide says that the gradients are in the state type instead of the table's. */
int ps_sparse_update(struct ps_store *store, const struct ps_update *update, const void *ids, size_t count,
                     const void *gradients, bool wide);
int ps_sparse_set(struct ps_store *store, const void *ids, size_t count, const void *rows);
/* Ids that have no row are ignored. */
void ps_sparse_delete(struct ps_store *store, const void *ids, size_t count);
/*
 * Give the ids among the next @most rows, and return how many. @cursor starts as UINT64_MAX, and is 0 at the end. An id
 * that has a row throughout is given at least once, and only once unless rows are removed between the calls.
 */
size_t ps_sparse_list(const struct ps_store *store, uint64_t *cursor, size_t most, uint64_t *ids);
/* The store that counts pushes for admit_after, or NULL. It must be saved and restored with its table. */
struct ps_store *ps_store_counters(const struct ps_store *store);

struct ps_store_usage {
	uint64_t rows; /* Without those that have expired. */
	uint64_t bytes;
	uint64_t evictions;
	uint64_t steps;
};

/* Any thread. */
struct ps_store_usage ps_store_usage(const struct ps_store *store);

#endif

/*
 * Keeping a second store equal to a first. Rows travel whole, with their optimizer state, so the second never has to
 * choose what to evict or admit. Items may be copied a slice at a time while the first store changes, as long as the
 * slices and the changes are applied in the order in which they were taken.
 */
#ifndef PS_STORE_REPLICA_H
#define PS_STORE_REPLICA_H

#include "protocol/id_index.h"
#include "store/store.h"

/* The most ids in one ps_sparse_export() or ps_sparse_put(). */
#define PS_EXPORT_IDS 256u

/* What a store holds besides its items. */
struct ps_store_state {
	uint64_t steps;
	double learning_rate;
	uint64_t evictions;
	uint32_t eviction_epoch;
	uint32_t counters_eviction_epoch;
};

struct ps_store_state ps_store_state(const struct ps_store *store);
/* Call it before putting the rows that were changed in the new steps. */
void ps_store_set_state(struct ps_store *store, const struct ps_store_state *state);
/* The second store is about to take requests itself. */
void ps_store_take_over(struct ps_store *store);

/* The size of one exported item. For a sparse store that is without its id. */
size_t ps_store_export_bytes(const struct ps_store *store);

/* Dense. Exported items lie column by column. @first counts from the start of the shard's range. */

uint64_t ps_dense_item_count(const struct ps_store *store);
void ps_dense_export(const struct ps_store *store, uint64_t first, size_t count, void *items);
void ps_dense_put(struct ps_store *store, uint64_t first, size_t count, const void *items);

/* Sparse */

/* The ids whose rows have been made, changed or removed. The caller clears it. */
struct ps_touched_ids {
	struct ps_id_index index;
	bool is_incomplete; /* Memory ran out. */
};

/* Start or stop noting them, here and in the store's counters. Does nothing to a dense store. */
void ps_store_note_touched(struct ps_store *store, bool notes);
/* NULL unless it notes them. */
struct ps_touched_ids *ps_store_touched(const struct ps_store *store);

/* Copy @ids to @sorted, those that have a row first, and those rows to @rows. Returns how many have one. */
size_t ps_sparse_export(const struct ps_store *store, const uint64_t *ids, size_t count, uint64_t *sorted, void *rows);
/* For exporting every row. @cursor is as for ps_sparse_list(), and @count at most ps_sparse_rows_before() it. */
uint64_t ps_sparse_rows_before(const struct ps_store *store, uint64_t cursor);
void ps_sparse_export_next(const struct ps_store *store, uint64_t *cursor, size_t count, uint64_t *ids, void *rows);
/* Give the first @row_count of @count ids those rows, and remove the rows of the rest. Fails with -ENOMEM. */
int ps_sparse_put(struct ps_store *store, const uint64_t *ids, size_t count, const void *rows, size_t row_count);

#endif

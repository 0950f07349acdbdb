/* What the files of a sparse store share. */
#ifndef PS_SPARSE_H
#define PS_SPARSE_H

#include "internal.h"

#include <string.h>

/* A multiple of 8, for the vector kernels; at most 256, so that a position fits a byte. */
#define PS_BATCH 256
#define PS_ROWS_MAX (UINT32_MAX - PS_WORD_BITS)

/* The rows of some ids. They are valid until a row is next made or removed. */
struct ps_batch {
	size_t count;
	uint8_t first_epoch; /* Its rows have this eviction stamp or a later one. */
	uint32_t numbers[PS_BATCH];
	char *rows[PS_BATCH];
};

static inline uint64_t *ps_id_of_row(const struct ps_sparse *sparse, uint32_t row)
{
	return ps_array_at(&sparse->ids, row);
}

static inline uint8_t *ps_stamp_of_row(const struct ps_sparse *sparse, uint32_t row)
{
	return ps_array_at(&sparse->stamps, row);
}

/* rows.c */

/*
 * Find the rows of @count ids, at most PS_BATCH, and start reading them. Returns how many ids have none, and lists
 * their places in @absent. Those get PS_NO_ROW, and the address of some row that may be read.
 */
size_t ps_rows_find(const struct ps_store *store, const void *ids, size_t count, struct ps_batch *batch,
                    uint8_t *absent);
/*
 * Find or make the rows of the first few of @count ids, and start reading @wanted_bytes of each. On an error, the
 * batch holds the ids before the one that failed.
 */
int ps_rows_resolve(struct ps_store *store, const void *ids, size_t count, size_t wanted_bytes, struct ps_batch *batch);
/* The same, for rows that the caller will change. */
int ps_rows_resolve_to_change(struct ps_store *store, const void *ids, size_t count, struct ps_batch *batch);
/* The last row takes the number of the removed one. Call ps_rows_publish_size() after a run of these. */
void ps_rows_remove(struct ps_store *store, uint32_t row);
void ps_rows_publish_size(struct ps_store *store);
/* Remove the rows of @count ids, at most PS_BATCH. Those that have none are ignored. */
void ps_rows_delete(struct ps_store *store, const void *ids, size_t count);

/* replica.c. Call it only if sparse->notes_touched. */

void ps_rows_note_touched(struct ps_sparse *sparse, const uint32_t *rows, size_t count);

/* eviction.c */

/* A row that has long been unused, and is not in @batch. */
uint32_t ps_eviction_choose(struct ps_sparse *sparse, const struct ps_batch *batch);
void ps_eviction_stamp_new(struct ps_sparse *sparse, uint32_t row);
void ps_eviction_stamp(struct ps_sparse *sparse, const struct ps_batch *batch);

/* expiry.c. Call these only for a table that has expire_after. @row is a row's address. */

/* The steps since the row was last changed, at step @now. That step is the last column of a row. */
static inline uint32_t ps_row_age(const struct ps_layout *layout, const char *row, uint32_t now)
{
	uint32_t last_step;

	memcpy(&last_step, row + layout->item_bytes - sizeof(last_step), sizeof(last_step));
	return now - last_step;
}

static inline bool ps_row_is_expired(const struct ps_store *store, const char *row)
{
	return ps_row_age(&store->layout, row, store->sparse->expiry.now) >= store->sparse->expiry.after;
}

bool ps_expiry_init(struct ps_expiry *expiry, uint32_t after);
/* For a table that refuses rows at its capacity: keep part of that for expired rows which the sweep has yet to find. */
void ps_expiry_set_aside_rows(struct ps_sparse *sparse);
/* Every row is counted by its age. Uncount it before its last step is overwritten or it is removed. */
void ps_expiry_count(struct ps_store *store, const char *row);
void ps_expiry_uncount(struct ps_store *store, const char *row);
/* Make the current step that of a row which is not counted, and count it. */
void ps_expiry_stamp(struct ps_store *store, char *row);
/* Go to the next step, or to any. The latter visits every row. */
void ps_expiry_advance(struct ps_store *store);
void ps_expiry_set_step(struct ps_store *store, uint64_t step);
/* Remove the expired rows of @count ids, at most PS_BATCH. Returns how many of the ids then have no row. */
size_t ps_expiry_remove_named(struct ps_store *store, const void *ids, size_t count, bool for_update);
/* Remove some expired rows, as @new_rows are about to be made. */
void ps_expiry_sweep(struct ps_store *store, size_t new_rows);

/* admission.c. Call these only for a table that has admit_after. */

int ps_admission_init(struct ps_store *store);
/*
 * Count a push of @count distinct ids, at most PS_BATCH. Sets is_refused[i] for each id that has no row and is not to
 * get one yet. Returns how many are to get one, or a negative errno.
 */
int ps_admission_count_push(struct ps_store *store, const void *ids, size_t count, bool *is_refused);

/* storage.c. Call these only for a table that stores 16-bit values. */

bool ps_storage_init(struct ps_store *store);
/* Copy sparse->wide_row, which is float32 values and then their state, to a row. Values are rounded to the nearest. */
void ps_storage_narrow(const struct ps_store *store, char *row);
/*
 * Apply float32 gradients to at most sparse->wide_row_count rows. Each new value is rounded up or down at random, so
 * that small updates count on average.
 */
void ps_storage_update(const struct ps_store *store, const struct ps_update *update, const uint64_t *ids,
                       char *const *rows, size_t count, const char *gradients);
/* Convert rows' values to and from the table's type. */
void ps_storage_get(const struct ps_store *store, char *values, char *const *rows, size_t count);
void ps_storage_set(const struct ps_store *store, char *row, const char *values);

#endif

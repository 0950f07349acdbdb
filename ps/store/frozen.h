/*
 * A copy-on-write snapshot of a store, which a reader thread saves while the lcore goes on changing the store.
 *
 * Each unit (a sparse row, or about 4 KiB of a dense table) has a bit, and whoever marks it first supplies the unit.
 * The lcore copies a unit into the shadow area and marks it, just before it first changes it. The reader marks a unit
 * and then copies it from live memory.
 *
 * The reader announces what it is copying in @reading, like a hazard pointer. The lcore waits only if it must change
 * that very unit during that one copy, so no byte is ever read and written at once.
 *
 * A snapshot of a sparse store may be a delta. Then only the rows that changed since the last one take part.
 */
#ifndef PS_FROZEN_H
#define PS_FROZEN_H

#include "optimizer.h"

#include <stdatomic.h>

/* A checkpoint's number, and that of the checkpoint whose changes it may hold in place of whole tables, or 0. */
struct ps_series {
	uint64_t number;
	uint64_t parent;
};

struct ps_frozen {
	struct ps_store *store;
	const struct ps_table_spec *spec;
	const struct ps_layout *layout;
	uint64_t steps;
	double learning_rate;
	uint64_t first_item; /* In the whole of a dense table. */
	uint64_t item_count;
	uint64_t unit_count;
	uint64_t all_copied; /* A bitmap word that says "copied": 0 or ~0 by turns, so the bitmap needs no clearing. */
	char *shadow;
	struct ps_changes *changes;                /* Or NULL; see changes.h. */
	unsigned side;                             /* Which of its two records is this snapshot's. */
	bool is_delta;                             /* Its items are only the changed rows. */
	uint64_t live_rows;                        /* Of a delta: how many rows a whole snapshot would have. */
	uint64_t deleted_count;                    /* Of a delta. */
	_Alignas(64) _Atomic uint64_t rows_copied; /* How many rows the lcore has put in @shadow. */
	/* Only the reader writes the rest. */
	_Alignas(64) _Atomic uint64_t reading; /* One more than the dense unit, or the word of rows; 0 for none. */
	uint64_t next_unit;
	uint64_t items_read;
	uint64_t copies_read;
	size_t shadow_touched;
	bool is_abandoned;
};

/* A batch of items (see struct ps_layout), column by column. Those of a sparse table are in no particular order. */
struct ps_item_block {
	size_t capacity;
	size_t count;
	uint64_t *ids; /* Of a sparse table. */
	char *columns[PS_COLUMNS_MAX];
};

/* Allocate a block of about 1 MiB, or less if @most_items fit in less. Not on the lcore. */
int ps_item_block_init(struct ps_item_block *block, const struct ps_table_spec *spec, uint64_t most_items);
void ps_item_block_free(struct ps_item_block *block);

/* On the lcore. @shadow is untouched memory of ps_store_shadow_bytes(), which is 0 or a multiple of 64. */
bool ps_store_is_frozen(const struct ps_store *store);
size_t ps_store_shadow_bytes(const struct ps_store *store);
void ps_store_freeze(struct ps_store *store, char *shadow, struct ps_series series, struct ps_frozen *frozen);
/* End the snapshot, on the lcore, once the reader has stopped. */
void ps_store_thaw(struct ps_frozen *frozen);

/* On the reader's thread: fill @block with the next items, perhaps none. Returns false once all have been read. */
bool ps_frozen_read(struct ps_frozen *frozen, struct ps_item_block *block);
/* On the reader's thread: some of the ids that have left a delta's store. */
void ps_frozen_read_deleted(const struct ps_frozen *frozen, uint64_t first, size_t count, uint64_t *ids);
/* On the reader's thread: mark the unread units as copied, so that the lcore stops copying. */
void ps_frozen_abandon(struct ps_frozen *frozen);

/*
 * On the lcore: overwrite items as a set would, and their state too. A sparse block has only this shard's ids, and its
 * rows count as changed in the present step. A dense one starts at @first_item, and may have NULL for its values.
 */
int ps_store_import(struct ps_store *store, const struct ps_item_block *block, uint64_t first_item);

/* Restoring, before the store goes to its lcore. */

const struct ps_table_spec *ps_store_spec(const struct ps_store *store);
const struct ps_store_place *ps_store_place(const struct ps_store *store);
void ps_store_set_steps(struct ps_store *store, uint64_t steps);
/* Take those of @block's items that belong here. A dense block starts at item @first_item of the whole table. */
int ps_store_load(struct ps_store *store, const struct ps_item_block *block, uint64_t first_item);
/* Say that the store holds just what checkpoint @number does, so that the next one may be a delta of that. */
void ps_store_set_checkpoint(struct ps_store *store, uint64_t number);
/* After any loading: have a sparse store note its changes from now on, which deltas need. */
int ps_store_track_changes(struct ps_store *store);

#endif

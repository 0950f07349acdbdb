/*
 * A store as it was at one moment, which another thread reads while the lcore goes on changing it.
 *
 * Each unit (a sparse row, or about 4 KiB of a dense table) has a mark, and whoever turns the mark first supplies the
 * unit. Both sides copy first and turn afterwards: the reader from live memory, throwing its copy away if it loses;
 * the lcore into spare room, just before its first change. So the lcore never waits and copies only what it changes.
 */
#ifndef PS_FROZEN_H
#define PS_FROZEN_H

#include "optimizer.h"

#include <stdatomic.h>

struct ps_frozen {
	struct ps_store *store;
	const struct ps_table_spec *spec;
	const struct ps_layout *layout;
	uint64_t steps;
	double learning_rate;
	uint64_t first_item; /* In the whole of a dense table. */
	uint64_t item_count;
	uint64_t unit_count;
	uint64_t turned; /* A word of turned marks. It flips at each freeze, so that marks need no clearing. */
	char *room;
	_Alignas(64) _Atomic uint64_t rows_copied; /* By the lcore, into the room. */
	/* The reader's. */
	_Alignas(64) uint64_t next_unit;
	uint64_t items_read;
	uint64_t copies_read;
	size_t room_touched;
};

/* Items, column by column. A dense table's come in order, and a sparse table's in any. */
struct ps_item_block {
	size_t capacity;
	size_t count;
	uint64_t *ids; /* Of a sparse table. */
	char *columns[PS_COLUMNS_MAX];
};

/* Off the lcore. One allocation holds the ids and columns, and ps_item_block_free() ends it. */
int ps_item_block_init(struct ps_item_block *block, const struct ps_table_spec *spec, uint64_t most_items);
void ps_item_block_free(struct ps_item_block *block);

/* On the lcore. The room is address space of ps_store_room_bytes(), which is 0 or a multiple of 64. */
bool ps_store_is_frozen(const struct ps_store *store);
size_t ps_store_room_bytes(const struct ps_store *store);
void ps_store_freeze(struct ps_store *store, char *room, struct ps_frozen *frozen);
/* Once the reader has stopped. */
void ps_store_thaw(struct ps_frozen *frozen);

/* The reader's. Fill @block, perhaps with nothing. Returns false instead once every item has been read. */
bool ps_frozen_read(struct ps_frozen *frozen, struct ps_item_block *block);
/* Give up on the rest, so that the lcore stops copying. */
void ps_frozen_abandon(struct ps_frozen *frozen);

/* Restoring, before the store goes to its lcore. */

const struct ps_table_spec *ps_store_spec(const struct ps_store *store);
const struct ps_store_place *ps_store_place(const struct ps_store *store);
void ps_store_set_steps(struct ps_store *store, uint64_t steps);
/* Take those of @block's items that belong here. A dense block starts at item @first_item of the whole table. */
int ps_store_load(struct ps_store *store, const struct ps_item_block *block, uint64_t first_item);

#endif

/*
 * Which rows of a sparse store have changed since its last snapshot, and which ids have left it.
 *
 * There are two records, which change places at each snapshot. The lcore fills one, while the snapshot's reader has the
 * other, and clears it when it is done. A row's bits move with the row.
 */
#ifndef PS_CHANGES_H
#define PS_CHANGES_H

#include "sparse.h"

/* A bit for each of PS_WORD_BITS rows, in each record. */
struct ps_change_word {
	_Atomic uint64_t changed[2];
	/* The row was made since the last snapshot, so its id need not go into deleted_ids if it is removed. */
	_Atomic uint64_t made[2];
};

struct ps_changes {
	struct ps_array words;
	struct ps_array deleted_ids[2];
	unsigned side; /* The lcore's record. */
	uint32_t changed_count;
	uint32_t deleted_count;
};

static inline struct ps_change_word *ps_change_word_of(const struct ps_changes *changes, uint64_t row)
{
	return ps_array_at(&changes->words, (uint32_t)(row / PS_WORD_BITS));
}

void ps_changes_free(struct ps_changes *changes);

/* On the lcore, for a store that has them. Row @to must have been forgotten, or be new. */
void ps_changes_note_changed(struct ps_changes *changes, const uint32_t *rows, size_t count);
void ps_changes_note_made(struct ps_changes *changes, uint32_t row);
void ps_changes_note_forgotten(struct ps_store *store, uint32_t row);
void ps_changes_note_moved(struct ps_changes *changes, uint32_t from, uint32_t to);
/* Hand the lcore's record to @frozen, which holds only those changes if they are all that @series's parent lacks. */
void ps_changes_freeze(struct ps_frozen *frozen, struct ps_series series);

/* Once the reader has read all that it will. */
void ps_changes_clear(const struct ps_frozen *frozen);

#endif

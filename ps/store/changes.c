#include "changes.h"

#include <errno.h>
#include <stdlib.h>

static int track(struct ps_store *store)
{
	struct ps_sparse *sparse = store->sparse;
	struct ps_changes *changes = sparse->changes = calloc(1, sizeof(*changes));
	int node = store->place.numa_node;

	if (!changes ||
	    !ps_array_init(&changes->words, sizeof(struct ps_change_word), sparse->capacity / PS_WORD_BITS + 1, node) ||
	    !ps_array_init(&changes->deleted_ids[0], sizeof(uint64_t), sparse->capacity, node) ||
	    !ps_array_init(&changes->deleted_ids[1], sizeof(uint64_t), sparse->capacity, node) ||
	    !ps_array_reserve(&changes->words, sparse->row_count / PS_WORD_BITS + 1))
		return til_fail(-ENOMEM, "no memory to track the changes of table \"%s\"", store->spec.name);
	ps_store_update_watch(store);
	return 0;
}

int ps_store_track_changes(struct ps_store *store)
{
	int status = 0;

	for (; !status && store && store->sparse; store = store->counters)
		status = track(store);
	return status;
}

void ps_store_set_checkpoint(struct ps_store *store, uint64_t number)
{
	store->checkpoint = number;
}

void ps_changes_free(struct ps_changes *changes)
{
	if (!changes)
		return;
	ps_array_free(&changes->words);
	ps_array_free(&changes->deleted_ids[0]);
	ps_array_free(&changes->deleted_ids[1]);
	free(changes);
}

/* Returns what the bit was. */
static bool put_bit(_Atomic uint64_t *word, uint32_t row, bool value)
{
	uint64_t before = ps_peek(word), bit = UINT64_C(1) << row % PS_WORD_BITS;

	ps_publish(word, value ? before | bit : before & ~bit);
	return before & bit;
}

void ps_changes_note_changed(struct ps_changes *changes, const uint32_t *rows, size_t count)
{
	for (size_t i = 0; i < count; i++)
		changes->changed_count +=
		        !put_bit(&ps_change_word_of(changes, rows[i])->changed[changes->side], rows[i], true);
}

void ps_changes_note_made(struct ps_changes *changes, uint32_t row)
{
	ps_changes_note_changed(changes, &row, 1);
	put_bit(&ps_change_word_of(changes, row)->made[changes->side], row, true);
}

void ps_changes_note_forgotten(struct ps_store *store, uint32_t row)
{
	struct ps_changes *changes = store->sparse->changes;
	struct ps_change_word *word = ps_change_word_of(changes, row);
	struct ps_array *deleted = &changes->deleted_ids[changes->side];

	changes->changed_count -= put_bit(&word->changed[changes->side], row, false);
	if (put_bit(&word->made[changes->side], row, false))
		return;
	/* Without room for the entry, the next snapshot must be whole. */
	if (ps_array_reserve(deleted, changes->deleted_count + UINT64_C(1)))
		*(uint64_t *)ps_array_at(deleted, changes->deleted_count++) = *ps_id_of_row(store->sparse, row);
	else
		store->checkpoint = 0;
}

void ps_changes_note_moved(struct ps_changes *changes, uint32_t from, uint32_t to)
{
	struct ps_change_word *source = ps_change_word_of(changes, from), *target = ps_change_word_of(changes, to);
	unsigned side = changes->side;

	put_bit(&target->changed[side], to, put_bit(&source->changed[side], from, false));
	put_bit(&target->made[side], to, put_bit(&source->made[side], from, false));
}

void ps_changes_freeze(struct ps_frozen *frozen, struct ps_series series)
{
	struct ps_store *store = frozen->store;
	struct ps_changes *changes = store->sparse->changes;

	frozen->changes = changes;
	frozen->side = changes->side;
	frozen->is_delta = series.parent && series.parent == store->checkpoint;
	if (frozen->is_delta) {
		frozen->live_rows = frozen->item_count;
		frozen->item_count = changes->changed_count;
		frozen->deleted_count = changes->deleted_count;
	}
	store->checkpoint = series.number;
	changes->side ^= 1;
	changes->changed_count = changes->deleted_count = 0;
}

/* The lcore overwrites a row without waiting once it sees its bit clear, so these stores release. */
void ps_changes_clear(const struct ps_frozen *frozen)
{
	for (uint64_t row = 0; row < frozen->unit_count; row += PS_WORD_BITS) {
		struct ps_change_word *word = ps_change_word_of(frozen->changes, row);

		atomic_store_explicit(&word->changed[frozen->side], 0, memory_order_release);
		ps_publish(&word->made[frozen->side], 0);
	}
}

void ps_frozen_read_deleted(const struct ps_frozen *frozen, uint64_t first, size_t count, uint64_t *ids)
{
	for (size_t i = 0; i < count; i++)
		ids[i] = *(const uint64_t *)ps_array_at(&frozen->changes->deleted_ids[frozen->side],
		                                        (uint32_t)(first + i));
}

/*
 * Rows that expire some steps after their last change.
 *
 * Every access tests a row's age, so an expired row is as good as gone, and the sweep only frees its memory. A count
 * of the rows of each age says how many are alive, and whether there is anything to sweep.
 *
 * An update must find the rows that were alive when its step began, which are one step older by the time it reaches
 * them. So updates and the sweep remove only *overdue* rows: those that expired before the current step.
 */
#include "sparse.h"

#include <stdlib.h>
#include <tillite/background.h>

enum {
	/* While a table grows by an eighth, the sweep goes once round it. More would cost time and save memory. */
	LOOKS_PER_NEW_ROW = 8,
	/* Each step sweeps as for this many new rows, so that no row lasts until its 32-bit age wraps around. */
	ROWS_PER_STEP = 4,
};

bool ps_expiry_init(struct ps_expiry *expiry, uint32_t after)
{
	*expiry = (struct ps_expiry){.after = after, .rows_by_age = calloc(after + UINT64_C(1), sizeof(uint32_t))};
	return expiry->rows_by_age;
}

/*
 * Without spare rows, a full table with a single overdue row would search all its rows before it made each new one.
 * With them, memory runs out only when a fixed share of the rows is overdue, so a search pays for its length.
 */
void ps_expiry_set_aside_rows(struct ps_sparse *sparse)
{
	sparse->expiry.spare_rows = sparse->capacity / LOOKS_PER_NEW_ROW;
	sparse->capacity -= sparse->expiry.spare_rows;
}

static uint32_t *rows_of_age(struct ps_expiry *expiry, uint32_t age)
{
	if (age > expiry->after)
		return &expiry->overdue;
	return &expiry->rows_by_age[expiry->newest - age + (age > expiry->newest ? expiry->after + 1 : 0)];
}

static uint32_t age_of(const struct ps_store *store, const char *row)
{
	return ps_row_age(&store->layout, row, store->sparse->expiry.now);
}

uint32_t ps_sparse_live_rows(const struct ps_store *store)
{
	struct ps_expiry *expiry = &store->sparse->expiry;

	return store->sparse->row_count - (expiry->after ? expiry->overdue + *rows_of_age(expiry, expiry->after) : 0);
}

void ps_expiry_count(struct ps_store *store, const char *row)
{
	++*rows_of_age(&store->sparse->expiry, age_of(store, row));
}

void ps_expiry_uncount(struct ps_store *store, const char *row)
{
	uint32_t *count = rows_of_age(&store->sparse->expiry, age_of(store, row));

	assert(*count);
	--*count;
}

void ps_expiry_stamp(struct ps_store *store, char *row)
{
	struct ps_expiry *expiry = &store->sparse->expiry;

	memcpy(row + store->layout.item_bytes - sizeof(expiry->now), &expiry->now, sizeof(expiry->now));
	expiry->rows_by_age[expiry->newest]++;
}

void ps_expiry_advance(struct ps_store *store)
{
	struct ps_expiry *expiry = &store->sparse->expiry;

	expiry->now++;
	expiry->newest = expiry->newest == expiry->after ? 0 : expiry->newest + 1;
	expiry->overdue += expiry->rows_by_age[expiry->newest];
	expiry->rows_by_age[expiry->newest] = 0;
	ps_expiry_sweep(store, ROWS_PER_STEP);
	ps_rows_publish_size(store);
}

void ps_expiry_set_step(struct ps_store *store, uint64_t step)
{
	struct ps_sparse *sparse = store->sparse;

	for (uint32_t row = 0; row < sparse->row_count; row++)
		ps_expiry_uncount(store, ps_array_at(&sparse->rows, row));
	sparse->expiry.now = (uint32_t)step;
	for (uint32_t row = 0; row < sparse->row_count; row++)
		ps_expiry_count(store, ps_array_at(&sparse->rows, row));
	ps_rows_publish_size(store);
}

size_t ps_expiry_remove_named(struct ps_store *store, const void *ids, size_t count, bool for_update)
{
	struct ps_sparse *sparse = store->sparse;
	uint8_t places[PS_BATCH];
	struct ps_batch batch;
	size_t absent_count = ps_rows_find(store, ids, count, &batch, places), expired_count = 0;

	for (size_t i = 0; i < count; i++)
		if (batch.numbers[i] != PS_NO_ROW && age_of(store, batch.rows[i]) >= sparse->expiry.after + for_update)
			places[expired_count++] = (uint8_t)i;
	/* Each removal renumbers a row, and an id may be named twice, so they are looked up again. */
	for (size_t i = 0; i < expired_count; i++) {
		uint32_t row = ps_index_find(&sparse->index, ps_id_at(ids, places[i]));

		if (row != PS_NO_ROW)
			ps_rows_remove(store, row);
	}
	if (expired_count)
		ps_rows_publish_size(store);
	return absent_count + expired_count;
}

/* Whether a new row might be refused because of overdue ones. The sweep then goes on past its usual length. */
static bool lacks_room(const struct ps_sparse *sparse, size_t new_rows)
{
	const struct ps_expiry *expiry = &sparse->expiry;

	return !sparse->evicts && expiry->overdue > expiry->spare_rows &&
	       sparse->row_count + new_rows > (size_t)sparse->capacity + expiry->spare_rows;
}

void ps_expiry_sweep(struct ps_store *store, size_t new_rows)
{
	struct ps_sparse *sparse = store->sparse;
	struct ps_expiry *expiry = &sparse->expiry;
	size_t most_removals = new_rows + new_rows / 4, removals = 0;

	for (size_t looks = 0; expiry->overdue; looks++) {
		if (removals >= most_removals ||
		    (looks >= LOOKS_PER_NEW_ROW * new_rows && !lacks_room(sparse, new_rows)))
			break;
		if (expiry->hand >= sparse->row_count)
			expiry->hand = 0;
		if (age_of(store, ps_array_at(&sparse->rows, expiry->hand)) > expiry->after) {
			ps_rows_remove(store, expiry->hand);
			removals++;
		} else {
			expiry->hand++;
		}
	}
	if (removals) {
		ps_rows_publish_size(store);
		til_pass_note("expiry");
	}
}

/*
 * Which row a full table gives up for a new one: a variant of the CLOCK algorithm. Time is counted in epochs, each of
 * which makes a sixteenth of the table's capacity in new rows.
 */
#include "sparse.h"

enum {
	EPOCHS_PER_CAPACITY = 16,
	OLD_AGE = 8,
	SEARCH_RUN = 32,
	SEARCH_MOST = 256,
};

static bool batch_holds(const struct ps_batch *batch, uint32_t row)
{
	uint32_t found = 0;

	for (size_t i = 0; i < batch->count; i++)
		found |= batch->numbers[i] == row;
	return found;
}

/* How far the CLOCK hand jumps: about the golden section of the table, so that it lands far from earlier jumps. */
static uint32_t jump_rows(const struct ps_sparse *sparse)
{
	return sparse->row_count / 34 * 13;
}

/*
 * The first old row after the hand or, after a short search, the oldest seen. Rows in heavy use tend to lie together,
 * so the hand jumps out of a run of young ones. A batch is no longer than the capacity, so some row is outside it.
 */
uint32_t ps_eviction_choose(struct ps_sparse *sparse, const struct ps_batch *batch)
{
	uint32_t victim = PS_NO_ROW;
	int victim_age = -1;

	for (int seen = 1; victim == PS_NO_ROW || (victim_age < OLD_AGE && seen <= SEARCH_MOST); seen++) {
		int age = (uint8_t)(sparse->epoch - *ps_stamp_of_row(sparse, sparse->hand));
		bool jumps = seen % SEARCH_RUN == 0 && seen <= SEARCH_MOST;
		uint64_t next = sparse->hand + UINT64_C(1) + (jumps ? jump_rows(sparse) : 0);
		bool is_older_than_batch = age > (uint8_t)(sparse->epoch - batch->first_epoch);

		if (age > victim_age && (is_older_than_batch || !batch_holds(batch, sparse->hand))) {
			victim = sparse->hand;
			victim_age = age;
		}
		sparse->hand = (uint32_t)(next < sparse->row_count ? next : next - sparse->row_count);
	}
	return victim;
}

void ps_eviction_stamp_new(struct ps_sparse *sparse, uint32_t row)
{
	if (++sparse->made_in_epoch > sparse->capacity / EPOCHS_PER_CAPACITY) {
		sparse->made_in_epoch = 0;
		sparse->epoch++;
	}
	*ps_stamp_of_row(sparse, row) = sparse->epoch;
}

void ps_eviction_stamp(struct ps_sparse *sparse, const struct ps_batch *batch)
{
	for (size_t i = 0; i < batch->count; i++)
		if (batch->numbers[i] != PS_NO_ROW)
			*ps_stamp_of_row(sparse, batch->numbers[i]) = sparse->epoch;
}

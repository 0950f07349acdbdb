/* Rows whose values are stored in 16 bits. They are computed on in float32, one at a time, in a scratch row. */
#include "sparse.h"

static const struct ps_typed_kernels *stored_kernels(const struct ps_store *store)
{
	return store->kernels->of[store->layout.columns[0].type];
}

char *ps_storage_widen(const struct ps_store *store, const char *row)
{
	const struct ps_layout *layout = &store->layout;
	char *wide = store->sparse->wide_row;

	stored_kernels(store)->widen(wide, row, layout->item_length);
	memcpy(wide + layout->wide_bytes, row + layout->columns[0].bytes, layout->state_bytes);
	return wide;
}

void ps_storage_narrow(const struct ps_store *store, char *row)
{
	const struct ps_layout *layout = &store->layout;
	const char *wide = store->sparse->wide_row;

	stored_kernels(store)->narrow(row, wide, layout->item_length);
	memcpy(row + layout->columns[0].bytes, wide + layout->wide_bytes, layout->state_bytes);
}

/* The random bits depend on nothing but the seed, the step, the id and the place in the row, so that runs repeat. */
void ps_storage_round_randomly(const struct ps_store *store, uint64_t id, uint64_t step)
{
	uint64_t key = ps_hash_id(id + ps_hash_id(step + ps_hash_id(store->spec.options.seed + 1)));

	store->kernels->round_randomly(store->sparse->wide_row, key, store->layout.item_length,
	                               store->layout.columns[0].type);
}

void ps_storage_get(const struct ps_store *store, char *values, const char *row)
{
	size_t length = store->layout.item_length;
	char *wide = store->is_wide ? values : store->sparse->wide_row;

	stored_kernels(store)->widen(wide, row, length);
	if (!store->is_wide)
		store->pushed_kernels->narrow(values, wide, length);
}

void ps_storage_set(const struct ps_store *store, char *row, const char *values)
{
	store->pushed_kernels->widen(store->sparse->wide_row, values, store->layout.item_length);
	stored_kernels(store)->narrow(row, store->sparse->wide_row, store->layout.item_length);
}

/* Rows whose values are stored in 16 bits. They are computed on in float32, a few at a time, in scratch memory. */
#include "sparse.h"

static const struct ps_typed_kernels *stored_kernels(const struct ps_store *store)
{
	return store->kernels->of[store->layout.columns[0].type];
}

bool ps_storage_init(struct ps_store *store)
{
	struct ps_sparse *sparse = store->sparse;
	size_t bytes = store->layout.wide_bytes + store->layout.state_bytes;

	sparse->wide_row_count = til_max(PS_SCRATCH_BYTES / bytes, 1);
	sparse->wide_row = ps_memory_allocate(sparse->wide_row_count * bytes);
	return sparse->wide_row;
}

void ps_storage_narrow(const struct ps_store *store, char *row)
{
	const struct ps_layout *layout = &store->layout;
	const char *wide = store->sparse->wide_row;

	stored_kernels(store)->narrow(row, wide, layout->item_length);
	memcpy(row + layout->columns[0].bytes, wide + layout->wide_bytes, layout->state_bytes);
}

/* The random bits depend on nothing but the seed, the step, the id and the place in the row, so that runs repeat. */
void ps_storage_update(const struct ps_store *store, const struct ps_update *update, const uint64_t *ids,
                       char *const *rows, size_t count, const char *gradients)
{
	size_t bytes = store->layout.wide_bytes, state_bytes = store->layout.state_bytes;
	uint32_t keys[PS_BATCH];
	uint64_t step_key = ps_hash_id(update->step + ps_hash_id(store->spec.options.seed + 1));
	char *wide = store->sparse->wide_row, *wide_rows[PS_BATCH];

	assert(count && count <= store->sparse->wide_row_count && count <= PS_BATCH);
	for (size_t i = 0; i < count; i++) {
		wide_rows[i] = wide + i * (bytes + state_bytes);
		keys[i] = (uint32_t)ps_hash_id(ids[i] + step_key);
	}
	stored_kernels(store)->widen_rows(wide, rows, count, bytes, state_bytes);
	store->kernels->of[TIL_PS_FLOAT32]->rows[store->formula](update, wide_rows, count, gradients, bytes);
	stored_kernels(store)->round_rows(rows, wide, keys, count, bytes, state_bytes);
}

void ps_storage_get(const struct ps_store *store, char *values, char *const *rows, size_t count)
{
	size_t length = store->layout.item_length, bytes = store->layout.wide_bytes;

	if (store->is_wide) {
		stored_kernels(store)->widen_rows(values, rows, count, bytes, 0);
		return;
	}
	for (size_t i = 0; i < count; i++) {
		stored_kernels(store)->widen(store->sparse->wide_row, rows[i], length);
		store->pushed_kernels->narrow(values + i * bytes / 2, store->sparse->wide_row, length);
	}
}

void ps_storage_set(const struct ps_store *store, char *row, const char *values)
{
	store->pushed_kernels->widen(store->sparse->wide_row, values, store->layout.item_length);
	stored_kernels(store)->narrow(row, store->sparse->wide_row, store->layout.item_length);
}

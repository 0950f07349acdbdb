/* What dense and sparse stores have in common. */
#include "internal.h"

#include <errno.h>
#include <stdlib.h>

enum {
	SCRATCH_BYTES = 8192
};

static int make_scratch(struct ps_store *store)
{
	size_t item_bytes = store->layout.columns[0].bytes;

	store->scratch_items = (SCRATCH_BYTES + item_bytes - 1) / item_bytes;
	store->scratch = ps_memory_allocate(store->scratch_items * item_bytes);
	return store->scratch ? 0 : til_fail(-ENOMEM, "no memory for table \"%s\"", store->spec.name);
}

static void drop_optimizer_state(struct ps_layout *layout)
{
	layout->column_count = 1;
	layout->item_bytes = layout->columns[0].bytes;
}

int ps_store_create(const struct ps_table_spec *spec, const struct ps_store_place *place, struct ps_store **store)
{
	enum til_ps_type type = spec->options.type;
	struct ps_store *made = ps_memory_allocate(sizeof(*made));

	if (!made)
		return til_fail(-ENOMEM, "no memory for table \"%s\"", spec->name);
	*made = (struct ps_store){
	        .kernels = ps_kernels,
	        .pushed_kernels = ps_kernels->of[type],
	        .state_size = ps_type_size(ps_state_type(type)),
	        .formula = ps_formula_of(spec),
	        .is_wide = type == ps_state_type(type),
	        .scalars_follow_step = ps_scalars_follow_step(spec),
	        .layout = ps_layout_of(spec),
	        .learning_rate = spec->options.optimizer.learning_rate,
	        .place = *place,
	        .spec = *spec,
	};

	if (place->read_only)
		drop_optimizer_state(&made->layout);

	int status = made->is_wide ? 0 : make_scratch(made);

	if (!status)
		status = ps_spec_is_sparse(spec) ? ps_sparse_init(made) : ps_dense_init(made);
	if (status) {
		ps_store_destroy(made);
		return status;
	}
	*store = made;
	return 0;
}

void ps_store_destroy(struct ps_store *store)
{
	if (!store)
		return;
	ps_dense_free(store);
	ps_sparse_free(store);
	free(store->scratch);
	free(store);
}

void ps_store_begin_update(struct ps_store *store, uint32_t workers, struct ps_update *update)
{
	uint64_t step = ps_peek(&store->steps) + 1;

	ps_publish(&store->steps, step);
	if (workers != store->scalars_workers || !workers || store->scalars_follow_step) {
		store->scalars.step = step;
		ps_scalars_compute(&store->spec, store->learning_rate, workers, &store->scalars);
		store->scalars_workers = workers;
	}
	*update = store->scalars;
	update->step = step;
}

void ps_store_set_learning_rate(struct ps_store *store, double learning_rate)
{
	store->learning_rate = learning_rate;
	store->scalars_workers = 0;
}

struct ps_store_usage ps_store_usage(const struct ps_store *store)
{
	return (struct ps_store_usage){
	        .rows = ps_peek(&store->rows),
	        .bytes = ps_peek(&store->bytes),
	        .evictions = ps_peek(&store->evictions),
	        .steps = ps_peek(&store->steps),
	};
}

const struct ps_table_spec *ps_store_spec(const struct ps_store *store)
{
	return &store->spec;
}

const struct ps_store_place *ps_store_place(const struct ps_store *store)
{
	return &store->place;
}

void ps_store_set_steps(struct ps_store *store, uint64_t steps)
{
	ps_publish(&store->steps, steps);
}

int ps_store_load(struct ps_store *store, const struct ps_item_block *block, uint64_t first_item)
{
	if (store->sparse)
		return ps_sparse_load(store, block);
	ps_dense_load(store, block, first_item);
	return 0;
}

/* What dense and sparse stores have in common. */
#include "sparse.h"

#include <errno.h>
#include <stdlib.h>

static int make_scratch(struct ps_store *store)
{
	size_t item_bytes = store->layout.wide_bytes;

	store->scratch_items = (PS_SCRATCH_BYTES + item_bytes - 1) / item_bytes;
	store->scratch = ps_memory_allocate(store->scratch_items * item_bytes);
	return store->scratch ? 0 : til_fail(-ENOMEM, "no memory for table \"%s\"", store->spec.name);
}

/* If rows expire, their last column stays, and keeps the number that it has in a checkpoint. */
static void drop_optimizer_state(struct ps_layout *layout, bool expires)
{
	if (!expires)
		layout->column_count = 1;
	for (uint32_t i = 1; i + 1 < layout->column_count; i++)
		layout->columns[i].bytes = 0;
	layout->item_bytes -= layout->state_bytes;
	layout->state_bytes = 0;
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
	        .each_step_differs = ps_steps_matter(spec),
	        .has_row_options = ps_spec_has_row_options(spec),
	        .layout = ps_layout_of(spec),
	        .learning_rate = spec->options.optimizer.learning_rate,
	        .place = *place,
	        .spec = *spec,
	};

	if (place->read_only)
		drop_optimizer_state(&made->layout, spec->options.expire_after);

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
	ps_store_destroy(store->counters);
	free(store->scratch);
	free(store);
}

static void enter_step(struct ps_store *store, uint32_t workers, uint64_t step)
{
	store->scalars.step = step;
	ps_scalars_compute(&store->spec, store->learning_rate, workers, &store->scalars);
	store->scalars_workers = workers;
	if (store->spec.options.expire_after)
		ps_expiry_advance(store);
}

__attribute__((noinline)) static void prepare_step(struct ps_store *store, uint32_t workers, uint64_t step)
{
	enter_step(store, workers, step);
	if (store->counters) {
		ps_publish(&store->counters->steps, step);
		enter_step(store->counters, 1, step);
	}
}

void ps_store_begin_update(struct ps_store *store, uint32_t workers, struct ps_update *update)
{
	uint64_t step = ps_peek(&store->steps) + 1;

	ps_publish(&store->steps, step);
	if (workers != store->scalars_workers || !workers || store->each_step_differs)
		prepare_step(store, workers, step);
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
	        .bytes = ps_peek(&store->bytes) + (store->counters ? ps_peek(&store->counters->bytes) : 0),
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
	for (; store; store = store->counters) {
		ps_publish(&store->steps, steps);
		if (store->spec.options.expire_after)
			ps_expiry_set_step(store, steps);
	}
}

struct ps_store *ps_store_counters(const struct ps_store *store)
{
	return store->counters;
}

int ps_store_load(struct ps_store *store, const struct ps_item_block *block, uint64_t first_item)
{
	if (store->sparse)
		return ps_sparse_load(store, block);
	ps_dense_load(store, block, first_item);
	return 0;
}

int ps_store_import(struct ps_store *store, const struct ps_item_block *block, uint64_t first_item)
{
	return store->sparse ? ps_sparse_import(store, block) : ps_store_load(store, block, first_item);
}

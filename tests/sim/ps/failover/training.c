/* Optimizers on random gradients, which are compared with an undisturbed job's, and eviction. */
#include "exercises.h"

#include "store/reduce.h"
#include <stdlib.h>

/* The ids drift, so rows are made, revisited and left. */
static void draw_gradients(struct flight *flight)
{
	const struct lane *lane = flight->lane;
	enum til_ps_type type = lane->spec.options.type;

	for (size_t i = 0; i < lane->items; i++)
		flight->ids[i] = flight->step * lane->items / 2 + draw(flight, i) % (2 * lane->items);
	for (size_t at = 0; at < element_count(lane); at++)
		ps_narrow((char *)flight->values + at * ps_type_size(type),
		          &(float){(float)(draw(flight, at) % 20011) / 9973 - 1}, 1, type);
}

void start_round(struct flight *flight)
{
	draw_gradients(flight);
	start_operation(flight, TIL_PS_PUSH_PULL, 0);
}

/*
 * A pull could see the changes that follow it, so there is none where several requests are in flight. Rows are only
 * read, since one that a pull has just made, and that holds only its initial values, may be gone after a failover.
 */
void start_mixed(struct flight *flight)
{
	const struct lane *lane = flight->lane;
	bool is_sparse = ps_spec_is_sparse(&lane->spec), may_pull = !lane->exercise->depth;
	uint32_t turn = flight->step % 8;

	draw_gradients(flight);
	flight->result = flight->room;
	flight->blocks = turn == 1 || (turn == 3 && is_sparse);
	if (turn == 1) {
		submit(flight, ps_prepare_rate(create_request(flight), lane->table, 1.0 / (8 + flight->step)));
	} else if (turn == 3 && is_sparse) {
		submit(flight, ps_prepare_delete(create_request(flight), lane->table, flight->ids, lane->items));
	} else if (turn == 5) {
		start_operation(flight, TIL_PS_SET, 0);
	} else if (turn == 6 && may_pull) {
		start_operation(flight, is_sparse ? TIL_PS_READ : TIL_PS_PULL, 0);
	} else if (turn == 7 && may_pull && is_sparse) {
		flight->result_bytes = sizeof(uint64_t);
		submit(flight, ps_prepare_count(create_request(flight), lane->table, flight->result));
	} else {
		start_operation(flight, may_pull ? TIL_PS_PUSH_PULL : TIL_PS_PUSH, 0);
	}
}

void verify_refusals(struct lane *lane)
{
	cr_assert_gt(lane->refusals, 0, "%s was never full", lane->exercise->name);
}

/* Eviction. After a failover other rows may go, but a row holds all pushes since it was made, each once. */

enum {
	IDS_PER_PUSH = 6 /* The table sees this many times as many ids as one push names. */
};

void start_evicting(struct flight *flight)
{
	const struct lane *lane = flight->lane;

	for (size_t i = 0; i < lane->items; i++)
		flight->ids[i] = i * IDS_PER_PUSH + draw(flight, i) % IDS_PER_PUSH;
	for (size_t at = 0; at < element_count(lane); at++)
		((int64_t *)flight->values)[at] = 1000 + flight->step;
	start_operation(flight, flight->step % 4 == 2 ? TIL_PS_PULL : TIL_PS_PUSH_PULL, 0);
}

void check_evicting(struct flight *flight)
{
	struct lane *lane = flight->lane;
	uint32_t row_length = lane->spec.options.row_length;
	int64_t pushed = flight->step % 4 == 2 ? 0 : 1000 + flight->step;

	if (!lane->model)
		lane->model = calloc(lane->items * IDS_PER_PUSH, sizeof(*lane->model));
	for (size_t i = 0; i < lane->items; i++) {
		const int64_t *row = (int64_t *)flight->result + i * row_length;
		int64_t *known = &lane->model[flight->ids[i]];

		lane_assert(flight, (*row == *known + pushed || *row == pushed) && *row == row[row_length - 1],
		            "row %lu was %ld, and is %ld", (unsigned long)flight->ids[i], (long)*known, (long)*row);
		if (pushed)
			*known = *row;
	}
}

void verify_evictions(struct lane *lane)
{
	await_backups(lane->trial);
	cr_assert_gt(ps_store_usage(primary_store(lane->trial->job, 0, ps_table_id(lane->table))).evictions, 0);
}

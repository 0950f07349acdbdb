/* Collectives, named tensors, and calls to the scheduler. */
#include "exercises.h"

#include <stdlib.h>

void start_next_collective(struct flight *flight)
{
	static const enum ps_collective_kind kinds[] = {PS_ALLREDUCE,     PS_BROADCAST,     PS_ALLREDUCE,
	                                                PS_ALLGATHER,     PS_ALLTOALL,      PS_REDUCE,
	                                                PS_GROUP_BARRIER, PS_REDUCE_SCATTER};
	const struct lane *lane = flight->lane;
	size_t count = flight->step % 3 == 2 ? 3 : lane->items, bytes = count * sizeof(int64_t);
	size_t sizes[MOST_WORKERS] = {bytes, bytes, bytes};
	enum ps_collective_kind kind = kinds[flight->step % COUNT_OF(kinds)];
	bool reduces = kind == PS_ALLREDUCE || kind == PS_REDUCE || kind == PS_REDUCE_SCATTER;
	struct ps_collective_arguments call = {kind};

	flight->result = flight->step % COUNT_OF(kinds) < 2 ? flight->values : flight->room;
	flight->result_bytes = worker_count(lane) * bytes;
	memset(flight->room, 0, flight->result_bytes);
	for (size_t at = 0; at < worker_count(lane) * count; at++)
		((int64_t *)flight->values)[at] = (int64_t)draw(flight, at);
	if (kind == PS_ALLTOALL)
		call = (struct ps_collective_arguments){kind, flight->values, flight->result, .send_bytes = sizes,
		                                        sizes};
	else if (kind != PS_GROUP_BARRIER)
		call = (struct ps_collective_arguments){kind, flight->values, flight->result, reduces ? count : bytes,
		                                        reduces ? TIL_PS_INT64 : 0};
	submit(flight, ps_prepare_collective(create_request(flight), NULL, &call));
}

static size_t tensor_length(const struct flight *flight)
{
	return flight->step / 2 % 2 ? flight->lane->items : 1;
}

static int prepare_receive(struct flight *flight)
{
	const struct lane *lane = flight->lane;

	return ps_prepare_take(create_request(flight),
	                       (int)((lane->rank + worker_count(lane) - 1) % worker_count(lane)), "ring",
	                       &flight->tensor.data, &flight->tensor.bytes);
}

/* Each worker sends to the next, and receives from the one before, all under one name. */
void start_tensor(struct flight *flight)
{
	const struct lane *lane = flight->lane;

	if (flight->step % 2) {
		submit(flight, prepare_receive(flight));
		return;
	}
	for (size_t at = 0; at < tensor_length(flight); at++)
		((uint64_t *)flight->values)[at] = at * 1000 + flight->step / 2;
	submit(flight, ps_prepare_put(create_request(flight), (int)((lane->rank + 1) % worker_count(lane)), "ring",
	                              flight->values, tensor_length(flight) * sizeof(uint64_t)));
}

void check_tensor(struct flight *flight)
{
	const uint64_t *words = flight->tensor.data;

	if (!(flight->step % 2))
		return;
	lane_assert(flight, flight->tensor.bytes == tensor_length(flight) * sizeof(*words), "it has another size");
	for (size_t at = 0; at < tensor_length(flight); at++)
		lane_assert(flight, words[at] == at * 1000 + flight->step / 2, "it holds %lu at %zu",
		            (unsigned long)words[at], at);
	free(flight->tensor.data);
	flight->tensor.data = NULL;
}

void verify_no_tensor_is_left(struct lane *first)
{
	for (struct lane *lane = first; lane < first + worker_count(first); lane++) {
		struct flight *flight = lane->flights;
		int status = prepare_receive(flight);

		sim_job_submit(flight->request, status, &(struct til_ps_how){.timeout_ns = SIM_MS});
		status = sim_job_wait(lane->trial->job, flight->request, TIME_LIMIT);
		lane_assert(flight, status == -ETIMEDOUT, "one more receive gave %d", status);
	}
}

/* Calls to the scheduler */

void start_barrier(struct flight *flight)
{
	ps_member_begin_barrier(flight->lane->process->ps->member, &flight->control, TIL_PS_WORKER, 0, 0);
}

void check_barrier(struct flight *flight)
{
	for (uint32_t rank = 0; rank < worker_count(flight->lane); rank++)
		lane_assert(flight, flight->lane->workers[rank].started > flight->step, "worker %u has not come", rank);
}

/* Open a table, push-pull once, and drop it. */
void start_brief_table(struct flight *flight)
{
	struct til_ps_table_options options = {sizeof(options), "brief",     flight->lane->items, 1,
	                                       TIL_PS_INT64,    TIL_PS_ASYNC};
	struct lane *lane = flight->lane;

	if (flight->step % 3 == 0) {
		cr_assert_eq(ps_spec_from_options(&options, &lane->spec), 0);
		ps_member_begin_open_table(lane->process->ps->member, &flight->control, &lane->spec);
	} else if (flight->step % 3 == 1) {
		for (size_t at = 0; at < lane->items; at++)
			((int64_t *)flight->values)[at] = flight->step;
		start_operation(flight, TIL_PS_PUSH_PULL, 0);
	} else {
		ps_member_begin_drop_table(lane->process->ps->member, &flight->control, ps_table_id(lane->table));
	}
}

void check_brief_table(struct flight *flight)
{
	struct lane *lane = flight->lane;

	if (flight->step % 3 == 0)
		cr_assert_eq(ps_worker_table(lane->process->worker, (uint32_t)flight->control.number, &lane->spec,
		                             false, &lane->table),
		             0);
	for (size_t at = 0; flight->step % 3 == 1 && at < lane->items; at++)
		lane_assert(flight, ((int64_t *)flight->result)[at] == flight->step, "element %zu is wrong", at);
}

void start_checkpoint(struct flight *flight)
{
	ps_member_begin_checkpoint(flight->lane->process->ps->member, &flight->control);
	ps_worker_pause(flight->lane->process->worker);
}

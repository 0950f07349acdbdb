/* Integer sums. Each worker adds to a field of its own in every element, which so tells how many of its pushes it has.
 */
#include "exercises.h"

enum {
	FIELD_BITS = 16
};

static const enum til_ps_operation count_cycle[] = {TIL_PS_PUSH_PULL, TIL_PS_PUSH, TIL_PS_PULL, TIL_PS_PUSH_PULL};

static uint32_t pushes_in(uint32_t steps)
{
	return steps - (steps + 1) / 4;
}

/* It differs between neighbours, so that bytes in the wrong place are noticed. */
static int64_t weight(const struct flight *flight, size_t at)
{
	uint32_t row_length = flight->lane->spec.options.row_length;

	return (int64_t)(1 + (flight->ids[at / row_length] * row_length + at % row_length) % 7);
}

/* A worker that joins later takes no part in rounds. */
static bool pushes(const struct lane *lane)
{
	return lane->process &&
	       (lane->rank < MOST_WORKERS || (!lane->is_reader && lane->spec.options.consistency != TIL_PS_SYNC));
}

void start_count(struct flight *flight)
{
	const struct lane *lane = flight->lane;
	enum til_ps_operation operation = count_cycle[flight->step % 4];
	int64_t times = operation & TIL_PS_PUSH ? INT64_C(1) << FIELD_BITS * lane->rank : 0;
	bool is_sparse = ps_spec_is_sparse(&lane->spec);

	if (!pushes(lane) || flight->step >= lane->steps)
		operation = is_sparse ? TIL_PS_READ : TIL_PS_PULL;
	/* A guest gets ahead of the others' last step, where its pulls would wait for ever. */
	else if (lane->rank == MOST_WORKERS && lane->spec.options.consistency == TIL_PS_STALE)
		operation = TIL_PS_PUSH;
	for (size_t i = 0; i < lane->items; i++)
		flight->ids[i] = is_sparse ? (i + 5 * lane->rank + 3 * flight->step) % lane->items : i;
	for (size_t at = 0; at < element_count(lane); at++)
		((int64_t *)flight->values)[at] = weight(flight, at) * times;
	start_operation(flight, operation, lane->rank == 1 && lane->spec.options.consistency == TIL_PS_ASYNC);
}

/* How many pushes of worker @rank the answer may hold. */
static struct ps_range possible_counts(const struct flight *flight, uint32_t rank)
{
	const struct lane *lane = flight->lane, *pusher = &lane->workers[rank];
	const struct til_ps_table_options *options = &lane->spec.options;
	uint64_t least = pushes_in(flight->finished_before[rank]), own = pushes_in(flight->step + 1);

	if (!pushes(pusher))
		return (struct ps_range){0, 1};
	if (!pushes(lane) || flight->step >= lane->steps || (rank == MOST_WORKERS && pusher != lane))
		return (struct ps_range){least, pushes_in(pusher->started) + 1};
	if (options->consistency == TIL_PS_SYNC) {
		own = til_min(own, pushes_in(pusher->steps));
		return (struct ps_range){own, own + 1};
	}
	if (pusher == lane)
		least = own;
	else if (options->consistency == TIL_PS_STALE && pusher->process->state == SIM_RUNNING)
		least = til_max(least, own - til_min(own, options->staleness));
	return (struct ps_range){least, pushes_in(pusher->started) + 1};
}

void check_count(struct flight *flight)
{
	const struct lane *lane = flight->lane;
	const int64_t *result = flight->result;

	for (uint32_t rank = 0; result && rank <= MOST_WORKERS; rank++) {
		struct ps_range counts = possible_counts(flight, rank);

		for (size_t at = 0; at < element_count(lane); at++) {
			uint64_t field = (uint64_t)result[at] >> FIELD_BITS * rank & ((1 << FIELD_BITS) - 1);
			uint64_t count = field / (uint64_t)weight(flight, at);

			lane_assert(flight,
			            !(field % (uint64_t)weight(flight, at)) && count >= counts.begin &&
			                    count < counts.end,
			            "element %zu has %g pushes of worker %u, not %lu to %lu", at,
			            (double)field / (double)weight(flight, at), rank, (unsigned long)counts.begin,
			            (unsigned long)counts.end - 1);
			/* A worker gets one round, and a reader whatever is there. */
			if (lane->spec.options.consistency == TIL_PS_SYNC && !lane->is_reader)
				counts = (struct ps_range){count, count + 1};
		}
	}
}

/* With no push under way the bounds meet, but for a worker that has died in one. */
void verify_count(struct lane *lane)
{
	struct flight *flight = lane->flights;

	flight->step = lane->steps;
	for (uint32_t rank = 0; rank <= MOST_WORKERS; rank++)
		flight->finished_before[rank] = lane->workers[rank].finished;
	start_count(flight);
	lane_assert(flight, !sim_job_wait(lane->trial->job, flight->request, TIME_LIMIT), "%s", til_last_error());
	check_count(flight);
}

void expect_checkpoint_of_whole_rounds(struct trial *trial)
{
	struct lane *lane = trial->lanes[__builtin_ctz(exercises_named("counts, dense, sync"))];
	struct sim_job *job = sim_job_create(
	        &(struct sim_job_options){worker_count(lane), 1, .settings = trial->options.job.settings});
	struct til_ps_table_options options = lane->spec.options;
	struct til_ps_table *tables[MOST_WORKERS];
	int64_t *values = lane->flights->room, round = 0;

	options.name = lane->spec.name;
	sim_job_open_table(job, &options, tables);
	expect_success(job, start_dense(tables[0], TIL_PS_PULL, NULL, values, NULL));
	for (uint32_t rank = 0; rank < worker_count(lane); rank++)
		round += (values[0] & ((1 << FIELD_BITS) - 1)) << FIELD_BITS * rank;
	trial_assert(trial, job->workers[0]->ps->info->restored_number, "there is no checkpoint");
	for (size_t at = 0; at < element_count(lane); at++)
		trial_assert(trial, values[at] == round * weight(lane->flights, at),
		             "the checkpoint mixes rounds at element %zu", at);
	sim_job_destroy(job);
}

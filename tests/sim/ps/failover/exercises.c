/* What the workers of a trial do, and what each answer must be. */
#include "trial.h"

#include "store/reduce.h"
#include <stdlib.h>

#define lane_assert(flight, holds, format, ...)                                                                        \
	trial_assert((flight)->lane->trial, holds, "%s, process %u, step %u: " format, (flight)->lane->exercise->name, \
	             (flight)->lane->rank, (flight)->step, ##__VA_ARGS__)

static uint32_t worker_count(const struct lane *lane)
{
	return lane->trial->options.job.workers;
}

static size_t element_count(const struct lane *lane)
{
	return lane->items * lane->spec.options.row_length;
}

/* It depends on nothing that a fault could change. */
static uint64_t draw(const struct flight *flight, uint64_t index)
{
	uint64_t exercise = (uint64_t)(flight->lane->exercise - exercises);

	return ps_hash_id(ps_hash_id(exercise << 40 | (uint64_t)flight->lane->rank << 32 | flight->step) + index) >> 8;
}

static struct til_ps_request *create_request(struct flight *flight)
{
	return flight->request = ps_request_create(flight->lane->process->worker);
}

static void submit(const struct flight *flight, int prepared)
{
	sim_job_submit(flight->request, prepared, NULL);
}

/* Every other push-pull is in place. */
static void start_operation(struct flight *flight, enum til_ps_operation operation, int priority)
{
	const struct lane *lane = flight->lane;
	const void *values = operation & (TIL_PS_PUSH | TIL_PS_SET) ? flight->values : NULL;
	struct til_ps_how how = {.priority = priority};

	flight->result = !(operation & TIL_PS_PULL) ? NULL : flight->step % 2 ? flight->room : flight->values;
	flight->result_bytes = flight->result ? element_count(lane) * ps_type_size(lane->spec.options.type) : 0;
	flight->request =
	        ps_spec_is_sparse(&lane->spec)
	                ? start_rows(lane->table, operation, flight->ids, lane->items, values, flight->result, &how)
	                : start_dense(lane->table, operation, values, flight->result, &how);
}

/* Counts. Each worker adds to a field of its own in every element, so an element tells how many of its pushes it has.
 */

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

static void start_count(struct flight *flight)
{
	const struct lane *lane = flight->lane;
	bool is_sparse = ps_spec_is_sparse(&lane->spec),
	     only_reads = lane->rank == MOST_WORKERS || flight->step >= lane->steps;

	for (size_t i = 0; i < lane->items; i++)
		flight->ids[i] = is_sparse ? (i + 5 * lane->rank + 3 * flight->step) % lane->items : i;
	for (size_t at = 0; at < element_count(lane); at++)
		((int64_t *)flight->values)[at] = weight(flight, at) << FIELD_BITS * lane->rank;
	start_operation(flight,
	                !only_reads ? count_cycle[flight->step % 4]
	                : is_sparse ? TIL_PS_READ
	                            : TIL_PS_PULL,
	                lane->rank == 1 && lane->spec.options.consistency == TIL_PS_ASYNC);
}

/* How many pushes of worker @rank the answer may hold. */
static struct ps_range possible_counts(const struct flight *flight, uint32_t rank)
{
	const struct lane *lane = flight->lane, *pusher = &lane->workers[rank];
	const struct til_ps_table_options *options = &lane->spec.options;
	uint64_t least = pushes_in(flight->finished_before[rank]), own = pushes_in(flight->step + 1);

	if (lane->rank == MOST_WORKERS || flight->step >= lane->steps)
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

static void check_count(struct flight *flight)
{
	const struct lane *lane = flight->lane;
	const int64_t *result = flight->result;

	for (uint32_t rank = 0; result && rank < MOST_WORKERS; rank++) {
		struct ps_range counts =
		        rank < worker_count(lane) ? possible_counts(flight, rank) : (struct ps_range){0, 1};

		for (size_t at = 0; at < element_count(lane); at++) {
			uint64_t field = (uint64_t)result[at] >> FIELD_BITS * rank & ((1 << FIELD_BITS) - 1);
			uint64_t count = field / (uint64_t)weight(flight, at);

			lane_assert(flight,
			            !(field % (uint64_t)weight(flight, at)) && count >= counts.begin &&
			                    count < counts.end,
			            "element %zu has %g pushes of worker %u, not %lu to %lu", at,
			            (double)field / (double)weight(flight, at), rank, (unsigned long)counts.begin,
			            (unsigned long)counts.end - 1);
			/* An observer gets one round, and a reader whatever is there. */
			if (lane->spec.options.consistency == TIL_PS_SYNC && !lane->process->ps->info->is_reader)
				counts = (struct ps_range){count, count + 1};
		}
	}
}

/* With no push under way the bounds meet, but for a worker that has died in one. */
static void verify_count(struct lane *lane)
{
	struct flight *flight = lane->flights;

	flight->step = lane->steps;
	for (uint32_t rank = 0; rank < MOST_WORKERS; rank++)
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

/* Training, which is compared with an undisturbed job's. The ids drift, so rows are made, revisited and left. */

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

static void start_round(struct flight *flight)
{
	draw_gradients(flight);
	start_operation(flight, TIL_PS_PUSH_PULL, 0);
}

/*
 * A pull could see the changes that follow it, so there is none where several requests are in flight. Rows are only
 * read, since one that a pull has just made, and that holds only its initial values, may be gone after a failover.
 */
static void start_mixed(struct flight *flight)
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

static void verify_refusals(struct lane *lane)
{
	cr_assert_gt(lane->refusals, 0, "%s was never full", lane->exercise->name);
}

/* Eviction. After a failover other rows may go, but a row holds all pushes since it was made, each once. */

enum {
	IDS_PER_PUSH = 6 /* The table sees this many times as many ids as one push names. */
};

static void start_evicting(struct flight *flight)
{
	const struct lane *lane = flight->lane;

	for (size_t i = 0; i < lane->items; i++)
		flight->ids[i] = i * IDS_PER_PUSH + draw(flight, i) % IDS_PER_PUSH;
	for (size_t at = 0; at < element_count(lane); at++)
		((int64_t *)flight->values)[at] = 1000 + flight->step;
	start_operation(flight, flight->step % 4 == 2 ? TIL_PS_PULL : TIL_PS_PUSH_PULL, 0);
}

static void check_evicting(struct flight *flight)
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

static void verify_evictions(struct lane *lane)
{
	await_backups(lane->trial);
	cr_assert_gt(ps_store_usage(primary_store(lane->trial->job, 0, ps_table_id(lane->table))).evictions, 0);
}

/* Collectives and named tensors */

static void start_next_collective(struct flight *flight)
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
static void start_tensor(struct flight *flight)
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

static void check_tensor(struct flight *flight)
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

static void verify_no_tensor_is_left(struct lane *first)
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

static void start_barrier(struct flight *flight)
{
	ps_member_begin_barrier(flight->lane->process->ps->member, &flight->control, TIL_PS_WORKER, 0, 0);
}

static void check_barrier(struct flight *flight)
{
	for (uint32_t rank = 0; rank < worker_count(flight->lane); rank++)
		lane_assert(flight, flight->lane->workers[rank].started > flight->step, "worker %u has not come", rank);
}

/* Open a table, push-pull once, and drop it. */
static void start_brief_table(struct flight *flight)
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

static void check_brief_table(struct flight *flight)
{
	struct lane *lane = flight->lane;

	if (flight->step % 3 == 0)
		cr_assert_eq(ps_worker_table(lane->process->worker, (uint32_t)flight->control.number, &lane->spec,
		                             false, &lane->table),
		             0);
	for (size_t at = 0; flight->step % 3 == 1 && at < lane->items; at++)
		lane_assert(flight, ((int64_t *)flight->result)[at] == flight->step, "element %zu is wrong", at);
}

static void start_checkpoint(struct flight *flight)
{
	ps_member_begin_checkpoint(flight->lane->process->ps->member, &flight->control);
	ps_worker_pause(flight->lane->process->worker);
}

#define COUNTS start_count, check_count, verify_count
#define ROUNDS start_round, NULL, NULL, REPEATABLE
#define MIXED start_mixed, NULL, NULL, REPEATABLE | ONE_WORKER
#define ELASTIC (READERS_TOO | OUTLIVES_LEAVER | OUTLIVES_DEATH)
#define DENSE .length = 1, .row_length = 1
#define SUMS(mode) .type = TIL_PS_INT64, .consistency = (mode)
#define TRAINED(rule) .initializer = TIL_PS_NORMAL, .initial_scale = 0.1, .optimizer = {(rule), .learning_rate = 0.01}
#define IN_ROUNDS(rule) TRAINED(rule), .flags = TIL_PS_DETERMINISTIC
#define ON_ARRIVAL(rule) TRAINED(rule), .consistency = TIL_PS_ASYNC
#define ADMITTED .admit_after = 2, .admit_memory = 1 << 20

/*
 * With 4 credits a round's chunk is 8 KiB, so the dense ones have several on each shard. An async push-pull is answered
 * in chunks of 64 KiB, and "large" has three. Rows straddle packets, and 300 of them make two batches.
 */
const struct exercise exercises[] = {
        {"counts, dense, async", COUNTS, ELASTIC, 2100, .table = {DENSE, SUMS(TIL_PS_ASYNC)}},
        {"counts, dense, stale", COUNTS, ELASTIC, 600, .table = {DENSE, SUMS(TIL_PS_STALE), .staleness = 1}},
        {"counts, dense, sync", COUNTS, READERS_TOO | OUTLIVES_LEAVER, 2100,
         .table = {DENSE, SUMS(TIL_PS_SYNC), .flags = TIL_PS_CONTINUE_WITHOUT_LEAVERS}},
        {"counts, sparse, async", COUNTS, ELASTIC, 300, .table = {.row_length = 3, SUMS(TIL_PS_ASYNC)}},
        {"counts, sparse, stale", COUNTS, ELASTIC, 100, .table = {.row_length = 5, SUMS(TIL_PS_STALE)}},
        {"counts, sparse, sync", COUNTS, READERS_TOO | OUTLIVES_LEAVER, 300,
         .table = {.row_length = 3, SUMS(TIL_PS_SYNC), .flags = TIL_PS_CONTINUE_WITHOUT_LEAVERS}},
        {"large", COUNTS, ELASTIC, 17000, .table = {DENSE, SUMS(TIL_PS_ASYNC)}},
        {"small, dense", COUNTS, ELASTIC, 1, MOST_DEPTH, .table = {DENSE, SUMS(TIL_PS_ASYNC)}},
        {"small, sparse", COUNTS, ELASTIC, 1, MOST_DEPTH,
         .table = {.row_length = 1, SUMS(TIL_PS_STALE), .staleness = 3}},
        {"rounds, dense", ROUNDS, 4200, .table = {DENSE, IN_ROUNDS(TIL_PS_ADAM)}},
        {"rounds, dense, 16-bit", ROUNDS, 4200, .table = {DENSE, IN_ROUNDS(TIL_PS_ADAMW), .type = TIL_PS_BFLOAT16}},
        {"rounds, dense, row-wise", ROUNDS, 40,
         .table = {.length = 1, .row_length = 70, IN_ROUNDS(TIL_PS_ROWWISE_ADAGRAD)}},
        {"rounds, sparse", ROUNDS, 300, .table = {.row_length = 6, IN_ROUNDS(TIL_PS_ADAM)}},
        {"rounds, sparse, admitted", ROUNDS, 100,
         .table = {.row_length = 3,
                   IN_ROUNDS(TIL_PS_ADAGRAD),
                   ADMITTED,
                   .expire_after = 2,
                   .storage = TIL_PS_STORE_BFLOAT16}},
        {"mixed, dense", MIXED, 2500, .table = {DENSE, ON_ARRIVAL(TIL_PS_ADAM)}},
        {"mixed, dense, pipelined", MIXED, 1500, 4, .table = {DENSE, ON_ARRIVAL(TIL_PS_ADAM), .type = TIL_PS_FLOAT16}},
        {"mixed, dense, row-wise", MIXED, 40,
         .table = {.length = 1, .row_length = 70, ON_ARRIVAL(TIL_PS_ROWWISE_ADAGRAD)}},
        {"mixed, sparse", MIXED, 300, .table = {.row_length = 6, ON_ARRIVAL(TIL_PS_ADAM)}},
        {"mixed, sparse, pipelined", MIXED, 150, 6, .table = {.row_length = 7, ON_ARRIVAL(TIL_PS_ROWWISE_ADAGRAD)}},
        {"mixed, sparse, expiring", MIXED, 200, .table = {.row_length = 5, ON_ARRIVAL(TIL_PS_SGD), .expire_after = 2}},
        {"mixed, sparse, admitted", MIXED, 200,
         .table = {.row_length = 5, ON_ARRIVAL(TIL_PS_ADAGRAD), ADMITTED, .storage = TIL_PS_STORE_FLOAT16}},
        {"mixed, sparse, full", start_mixed, NULL, verify_refusals, REPEATABLE | ONE_WORKER, 300, .refusal = -ENOSPC,
         .table = {.row_length = 8, ON_ARRIVAL(TIL_PS_ADAM), .memory_limit = 45000}},
        {"eviction", start_evicting, check_evicting, verify_evictions, ONE_WORKER, 120,
         .table = {.row_length = 8, SUMS(TIL_PS_ASYNC), .flags = TIL_PS_EVICT, .memory_limit = 36000}},
        {"collectives", start_next_collective, NULL, NULL, REPEATABLE, 1100, 2},
        {"tensors", start_tensor, check_tensor, verify_no_tensor_is_left, 0, 400, 4},
        {"barriers", start_barrier, check_barrier},
        {"tables", start_brief_table, check_brief_table, NULL, ONE_WORKER, 2},
        {"checkpoints", start_checkpoint, NULL, NULL, ONE_WORKER | NEEDS_DISK},
};
const uint32_t exercise_count = COUNT_OF(exercises);

uint32_t exercises_named(const char *prefix)
{
	uint32_t set = 0;

	for (uint32_t index = 0; index < exercise_count; index++)
		set |= (uint32_t)!strncmp(exercises[index].name, prefix, strlen(prefix)) << index;
	cr_assert(set, "no exercise is named \"%s\"", prefix);
	return set;
}

uint32_t exercises_with(unsigned flags)
{
	uint32_t set = 0;

	for (uint32_t index = 0; index < exercise_count; index++)
		set |= (uint32_t)((exercises[index].flags & flags) != 0) << index;
	return set;
}

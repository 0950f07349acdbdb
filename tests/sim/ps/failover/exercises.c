/* The list of what the workers of a trial can do. */
#include "exercises.h"

/* It depends on nothing that a fault could change. */
uint64_t draw(const struct flight *flight, uint64_t index)
{
	uint64_t exercise = (uint64_t)(flight->lane->exercise - exercises);

	return ps_hash_id(ps_hash_id(exercise << 40 | (uint64_t)flight->lane->rank << 32 | flight->step) + index) >> 8;
}

struct til_ps_request *create_request(struct flight *flight)
{
	return flight->request = ps_request_create(flight->lane->process->worker);
}

void submit(const struct flight *flight, int prepared)
{
	sim_job_submit(flight->request, prepared, NULL);
}

/* Every other push-pull is in place. */
void start_operation(struct flight *flight, enum til_ps_operation operation, int priority)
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

#define COUNTS start_count, check_count, verify_count
#define ROUNDS start_round, NULL, NULL, REPEATABLE
#define MIXED start_mixed, NULL, NULL, REPEATABLE | ONE_WORKER
#define ELASTIC (GUESTS_TOO | OUTLIVES_LEAVER | OUTLIVES_DEATH)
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
        {"counts, dense, sync", COUNTS, GUESTS_TOO | OUTLIVES_LEAVER, 2100,
         .table = {DENSE, SUMS(TIL_PS_SYNC), .flags = TIL_PS_CONTINUE_WITHOUT_LEAVERS}},
        {"counts, sparse, async", COUNTS, ELASTIC, 300, .table = {.row_length = 3, SUMS(TIL_PS_ASYNC)}},
        {"counts, sparse, stale", COUNTS, ELASTIC, 100, .table = {.row_length = 5, SUMS(TIL_PS_STALE)}},
        {"counts, sparse, sync", COUNTS, GUESTS_TOO | OUTLIVES_LEAVER, 300,
         .table = {.row_length = 3, SUMS(TIL_PS_SYNC), .flags = TIL_PS_CONTINUE_WITHOUT_LEAVERS}},
        {"large", COUNTS, ELASTIC, 17000, .table = {DENSE, SUMS(TIL_PS_ASYNC)}},
        {"small, dense", COUNTS, ELASTIC, 1, MOST_DEPTH, .table = {DENSE, SUMS(TIL_PS_ASYNC)}},
        {"small, sparse", COUNTS, ELASTIC, 1, MOST_DEPTH,
         .table = {.row_length = 1, SUMS(TIL_PS_STALE), .staleness = 3}},
        {"rounds, dense", ROUNDS, 4200, .table = {DENSE, IN_ROUNDS(TIL_PS_ADAM)}},
        {"rounds, dense, 16-bit", ROUNDS, 4200, .table = {DENSE, IN_ROUNDS(TIL_PS_ADAMW), .type = TIL_PS_BFLOAT16}},
        {"rounds, dense, row-wise", ROUNDS, 240,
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

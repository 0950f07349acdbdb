/* Every collective, in random groups on random hosts, against a model. Buffers have exact sizes, for the sanitizer. */
#include "requests.h"

#include "protocol/collective.h"
#include "store/reduce.h"
#include <stdlib.h>

enum {
	MOST_WORKERS = 6,
	AT_ONCE = 5
};

struct world {
	struct sim_job *job;
	uint32_t hosts[MOST_WORKERS];
	int size;
	int ranks[MOST_WORKERS];
	struct til_ps_group *groups[MOST_WORKERS];
};

struct member {
	char *values;
	char *result;
	char *owned[2];
	size_t result_count;
	struct til_ps_request *request;
};

struct trial {
	struct ps_collective_arguments call;
	size_t count; /* Of a block, in elements of the type. */
	size_t parts[MOST_WORKERS][MOST_WORKERS];
	bool is_in_place;
	struct member members[MOST_WORKERS];
};

static uint32_t draw(const struct world *world, size_t bound)
{
	return (uint32_t)(sim_random(world->job->sim) % bound);
}

/* Small, so that every sum and product is exact in every type. */
static int value_of(int member, size_t i)
{
	return (int)((i * 7 + i / 251 + (size_t)member * 13) % 3) + (member == 0);
}

static void store(char *array, size_t i, enum til_ps_type type, double value)
{
	float single = (float)value;
	int64_t integer = (int64_t)value;
	char *to = array + i * ps_type_size(type);

	if (type == TIL_PS_FLOAT64)
		memcpy(to, &value, sizeof(value));
	else if (type <= TIL_PS_BFLOAT16)
		ps_narrow(to, &single, 1, type);
	else if (type == TIL_PS_BOOL)
		*to = value != 0;
	else
		memcpy(to, &integer, ps_type_size(type));
}

static double reduced(const struct world *world, const struct trial *trial, size_t i)
{
	int result = 0;

	for (int member = 0; member < world->size; member++) {
		int value = trial->call.type == TIL_PS_BOOL ? !!value_of(member, i) : value_of(member, i);
		const int outcomes[] = {result + value,
		                        result + value,
		                        value < result ? value : result,
		                        value > result ? value : result,
		                        result * value,
		                        result & value,
		                        result | value,
		                        result ^ value};

		result = member ? outcomes[trial->call.reduction] : value;
	}
	return trial->call.reduction == TIL_PS_REDUCE_MEAN ? (double)result / world->size : result;
}

static double from_alltoall(const struct trial *trial, int member, size_t i)
{
	int from = 0;

	for (; i >= trial->parts[from][member]; from++)
		i -= trial->parts[from][member];
	for (int to = 0; to < member; to++)
		i += trial->parts[from][to];
	return value_of(from, i);
}

static double expected(const struct world *world, const struct trial *trial, int member, size_t i)
{
	switch (trial->call.kind) {
	case PS_REDUCE_SCATTER:
		return reduced(world, trial, member * trial->count + i);
	case PS_BROADCAST:
		return value_of(trial->call.root, i);
	case PS_ALLGATHER:
	case PS_GATHER:
		return value_of((int)(i / trial->count), i % trial->count);
	case PS_SCATTER:
		return value_of(trial->call.root, member * trial->count + i);
	case PS_ALLTOALL:
		return from_alltoall(trial, member, i);
	default:
		return reduced(world, trial, i);
	}
}

static bool reduces(const struct trial *trial)
{
	return ps_call_reduces(&(struct ps_collective_call){.kind = (uint8_t)trial->call.kind});
}

static enum til_ps_type type_of(const struct trial *trial)
{
	if (!reduces(trial))
		return TIL_PS_UINT8;
	return trial->call.type == TIL_PS_FLOAT32_AS_BFLOAT16 ? TIL_PS_FLOAT32 : trial->call.type;
}

static void choose(const struct world *world, struct trial *trial)
{
	static const size_t counts[] = {0, 1, 3, 1001, 2041, 4097, 16385, 70001};
	struct ps_collective_arguments *call = &trial->call;
	bool is_power_of_two = !(world->size & (world->size - 1));

	*trial = (struct trial){.call.kind = draw(world, PS_PAIR), .count = counts[draw(world, COUNT_OF(counts))]};
	trial->is_in_place = draw(world, 2) && call->kind != PS_ALLTOALL;
	if (call->kind == PS_BROADCAST || call->kind == PS_REDUCE || call->kind == PS_GATHER ||
	    call->kind == PS_SCATTER)
		call->root = (int)draw(world, (size_t)world->size);
	/* Some means are rounded more than once, which is exact only for a power of two. */
	while (reduces(trial)) {
		call->type = draw(world, TIL_PS_FLOAT32_AS_BFLOAT16 + 1);
		call->reduction = draw(world, 2) ? draw(world, 2) : draw(world, TIL_PS_REDUCE_BXOR + 1);
		if (!ps_check_reduction(call->type, call->reduction) &&
		    (is_power_of_two || call->reduction != TIL_PS_REDUCE_MEAN ||
		     (call->type != TIL_PS_FLOAT16 && call->type != TIL_PS_FLOAT32_AS_BFLOAT16)))
			break;
	}
	if (!reduces(trial) && trial->count == 70001)
		trial->count = 600001;
	for (int from = 0; from < world->size; from++)
		for (int to = 0; to < world->size; to++)
			trial->parts[from][to] = draw(world, 3) ? draw(world, trial->count / 2 + 1) : 0;
	call->count = call->kind == PS_GROUP_BARRIER ? 0 : trial->count;
}

static void start(struct world *world, struct trial *trial, int rank)
{
	struct ps_collective_arguments call = trial->call;
	size_t size = ps_type_size(type_of(trial)), all = trial->count * (size_t)world->size, received[MOST_WORKERS];
	size_t pushed = call.kind == PS_REDUCE_SCATTER || call.kind == PS_SCATTER ? all : call.count;
	size_t pulled = call.kind == PS_ALLGATHER || call.kind == PS_GATHER ? all : call.count;
	struct member *member = &trial->members[rank];

	for (int other = 0; call.kind == PS_ALLTOALL && other < world->size; other++) {
		received[other] = trial->parts[other][rank];
		pushed = (other ? pushed : 0) + trial->parts[rank][other];
		pulled = (other ? pulled : 0) + received[other];
	}
	if (trial->is_in_place || call.kind == PS_BROADCAST) {
		char *larger = member->owned[0] = calloc(til_max(til_max(pushed, pulled), 1), size);

		member->values = larger + (pushed < pulled ? rank * pushed * size : 0);
		member->result = larger + (pulled < pushed ? rank * pulled * size : 0);
	} else {
		member->values = member->owned[0] = calloc(til_max(pushed, 1), size);
		member->result = member->owned[1] = calloc(til_max(pulled, 1), size);
	}
	for (size_t i = 0; i < pushed; i++)
		store(member->values, i, type_of(trial), value_of(rank, i));
	member->result_count = (call.kind == PS_REDUCE || call.kind == PS_GATHER) && rank != call.root ? 0 : pulled;
	call.values = member->values;
	call.result = member->result;
	call.send_bytes = trial->parts[rank];
	call.receive_bytes = received;
	member->request = start_collective(world->job, (uint32_t)world->ranks[rank], world->groups[rank], call,
	                                   &(struct til_ps_how){.priority = !draw(world, 4)});
}

static void finish(struct world *world, struct trial *trial, int rank)
{
	struct member *member = &trial->members[rank];
	size_t size = ps_type_size(type_of(trial));
	char wanted[8];

	expect_success(world->job, member->request);
	for (size_t i = 0; i < member->result_count; i++) {
		store(wanted, 0, type_of(trial), expected(world, trial, rank, i));
		if (memcmp(wanted, member->result + i * size, size) != 0)
			cr_assert_fail("kind %d, type %d, reduction %d, count %zu: member %d of %d is wrong at %zu",
			               trial->call.kind, trial->call.type, trial->call.reduction, trial->count, rank,
			               world->size, i);
	}
	free(member->owned[0]);
	free(member->owned[1]);
}

static void create_world(struct world *world, uint64_t seed)
{
	uint32_t workers = 1 + (uint32_t)(seed % MOST_WORKERS);
	uint64_t bits = ps_hash_id(seed + 1);
	bool has_servers = bits >> 60 & 1;

	*world = (struct world){.size = (int)workers};
	for (uint32_t rank = 0; rank < workers; rank++) {
		const uint32_t placements[] = {0, 1, 1 + rank / 2, 1 + rank % 2, (uint32_t)(bits >> 4 * rank) % 3};

		world->hosts[rank] = placements[seed / MOST_WORKERS % COUNT_OF(placements)];
		world->ranks[rank] = (int)rank;
	}
	world->job = sim_job_create(&(struct sim_job_options){
	        .workers = workers,
	        .servers = has_servers ? 1 + (uint32_t)(bits >> 40) % 3 : 0,
	        .hosted = bits >> 61 & 1,
	        .hosts = world->hosts,
	        .cannot_open = bits >> 50 & 7 ? 0 : 2,
	        .sim = {.seed = seed, .faults = ROUGH_NETWORK},
	});
}

static void choose_subgroup(struct world *world)
{
	for (int i = 1; i < world->size; i++) {
		int other = (int)draw(world, (size_t)i + 1), rank = world->ranks[i];

		world->ranks[i] = world->ranks[other];
		world->ranks[other] = rank;
	}
	world->size -= world->size > 2;
	for (int rank = 0; rank < world->size; rank++)
		cr_assert_eq(ps_group_open(world->job->workers[world->ranks[rank]]->worker, world->ranks, world->size,
		                           NULL, &world->groups[rank]),
		             0, "%s", til_last_error());
}

/* One member after the other starts all of them, so the first runs far ahead. */
static void run_several_at_once(struct world *world)
{
	struct trial trials[AT_ONCE];
	int first = (int)draw(world, (size_t)world->size);

	for (int n = 0; n < AT_ONCE; n++)
		choose(world, &trials[n]);
	for (int i = 0; i < world->size * AT_ONCE; i++) {
		start(world, &trials[i % AT_ONCE], (first + i / AT_ONCE) % world->size);
		sim_run_for(world->job->sim, draw(world, 20) * SIM_US);
	}
	for (int rank = 0; rank < world->size; rank++)
		if (world->groups[rank])
			ps_group_close(world->groups[rank]);
	for (int i = 0; i < world->size * AT_ONCE; i++)
		finish(world, &trials[i / world->size], i % world->size);
}

Test(collectives, every_kind_type_and_placement_is_exact_on_a_rough_network)
{
	SIM_FOR_EACH_SEED(seed, 60)
	{
		struct world world;

		create_world(&world, seed);
		run_several_at_once(&world);
		choose_subgroup(&world);
		run_several_at_once(&world);
		sim_job_destroy(world.job);
	}
}

Test(collectives, a_float16_mean_does_not_overflow_on_a_host)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){4, 1, .hosts = (uint32_t[]){1, 1, 1, 0}});
	struct til_ps_request *requests[4];
	char values[4][2], large[2];

	store(large, 0, TIL_PS_FLOAT16, 49152);
	for (uint32_t rank = 0; rank < 4; rank++)
		requests[rank] = start_collective(job, rank, NULL,
		                                  (struct ps_collective_arguments){PS_ALLREDUCE, large, values[rank], 1,
		                                                                   TIL_PS_FLOAT16, TIL_PS_REDUCE_MEAN},
		                                  NULL);
	for (uint32_t rank = 0; rank < 4; rank++) {
		expect_success(job, requests[rank]);
		cr_expect_arr_eq(values[rank], large, 2);
	}
	sim_job_destroy(job);
}

Test(collectives, compressed_values_are_summed_in_float32)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){5, 1});
	/* In bfloat16, 256 + 1 is 256. And 256.5 is sent as 256. */
	float values[5] = {256.5f, 1, 1, 1, 1};
	struct til_ps_request *requests[5];

	for (uint32_t rank = 0; rank < 5; rank++)
		requests[rank] =
		        start_collective(job, rank, NULL,
		                         (struct ps_collective_arguments){PS_ALLREDUCE, &values[rank], &values[rank], 1,
		                                                          TIL_PS_FLOAT32_AS_BFLOAT16},
		                         NULL);
	for (uint32_t rank = 0; rank < 5; rank++) {
		expect_success(job, requests[rank]);
		cr_expect_eq(values[rank], 260);
	}
	sim_job_destroy(job);
}

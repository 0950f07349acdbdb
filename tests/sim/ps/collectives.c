#include "requests.h"

#include <stdlib.h>

enum {
	MOST_WORKERS = 5
};

static struct til_ps_request *start(struct sim_job *job, uint32_t rank, struct ps_collective_extension shape,
                                    const void *values, void *result)
{
	struct til_ps_request *request = new_request(job, rank);

	return sim_job_submit(request, ps_prepare_collective(request, &shape, values, result), NULL);
}

static float value_of(uint32_t rank, size_t i)
{
	return (float)((i * 7 + (size_t)rank * 13) % 31) * 60;
}

static float reduced(enum til_ps_reduction reduction, uint32_t workers, size_t i)
{
	float result = value_of(0, i);

	for (uint32_t rank = 1; rank < workers; rank++) {
		float value = value_of(rank, i);

		if (reduction == TIL_PS_REDUCE_MIN || reduction == TIL_PS_REDUCE_MAX)
			result = (value < result) == (reduction == TIL_PS_REDUCE_MIN) ? value : result;
		else
			result += value;
	}
	return reduction == TIL_PS_REDUCE_MEAN ? result / (float)workers : result;
}

static struct sim_job *rough_job(uint64_t seed)
{
	return sim_job_create(&(struct sim_job_options){
	        .workers = 1 + (uint32_t)(seed % MOST_WORKERS),
	        .shards = 1 + (uint32_t)(seed % 3),
	        .sim = {.seed = seed, .faults = ROUGH_NETWORK},
	});
}

static size_t some_length(struct sim_job *job)
{
	static const size_t lengths[] = {1, 3, 1001, 2041, 16384, 16385, 70001};

	return lengths[sim_random(job->sim) % COUNT_OF(lengths)];
}

Test(collectives, four_allreduces_in_place_and_at_once_are_exact_on_a_rough_network)
{
	SIM_FOR_EACH_SEED(seed, 30)
	{
		struct sim_job *job = rough_job(seed);
		uint32_t workers = job->options.workers;
		struct til_ps_request *requests[4 * MOST_WORKERS];
		size_t length = some_length(job), wrong = 0;
		float *values = calloc((size_t)4 * workers * length, sizeof(float));

		for (uint32_t n = 0; n < 4 * workers; n++) {
			struct ps_collective_extension shape = {length, PS_ALLREDUCE, TIL_PS_FLOAT32, (uint8_t)(n % 4)};

			for (size_t i = 0; i < length; i++)
				values[n * length + i] = value_of(n / 4, i);
			requests[n] = start(job, n / 4, shape, values + n * length, values + n * length);
			sim_run_for(job->sim, sim_random(job->sim) % 20 * SIM_US);
		}
		for (uint32_t n = 0; n < 4 * workers; n++) {
			expect_success(job, requests[n]);
			for (size_t i = 0; i < length; i++)
				wrong += values[n * length + i] != reduced(n % 4, workers, i);
		}
		cr_assert_eq(wrong, 0);
		sim_job_destroy(job);
		free(values);
	}
}

Test(collectives, broadcast_and_allgather_deliver_every_byte_on_a_rough_network)
{
	SIM_FOR_EACH_SEED(seed, 30)
	{
		struct sim_job *job = rough_job(seed);
		uint32_t workers = job->options.workers, root = (uint32_t)(sim_random(job->sim) % workers);
		size_t each = some_length(job), whole = each * workers;
		struct ps_collective_extension broadcast = {whole, PS_BROADCAST, .root = root};
		uint8_t *truth = malloc(whole), *copies = calloc((size_t)2 * workers, whole);
		struct til_ps_request *requests[MOST_WORKERS][2];

		for (size_t i = 0; i < whole; i++)
			truth[i] = (uint8_t)sim_random(job->sim);
		memcpy(copies + (size_t)2 * root * whole, truth, whole);
		for (uint32_t rank = 0; rank < workers; rank++) {
			uint8_t *own = copies + (size_t)2 * rank * whole;

			requests[rank][0] =
			        start(job, rank, broadcast, rank == root ? own : NULL, rank == root ? NULL : own);
			requests[rank][1] = start(job, rank, (struct ps_collective_extension){whole, PS_ALLGATHER},
			                          truth + rank * each, own + whole);
			sim_run_for(job->sim, sim_random(job->sim) % 50 * SIM_US);
		}
		for (uint32_t n = 0; n < 2 * workers; n++) {
			expect_success(job, requests[n / 2][n % 2]);
			cr_assert_arr_eq(copies + n * whole, truth, whole, "worker %u, collective %u", n / 2, n % 2);
		}
		sim_job_destroy(job);
		free(truth);
		free(copies);
	}
}

Test(collectives, workers_that_disagree_get_an_error_that_names_both)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 2, .shards = 2});
	float first[4] = {0}, second[5] = {0};

	expect_running(job, start(job, 0, (struct ps_collective_extension){4}, first, first));
	expect_failure(job, start(job, 1, (struct ps_collective_extension){5}, second, second), -ECONNABORTED,
	               "of 4 float32 on worker 0 but an allreduce (sum) of 5 float32 on worker 1");
	sim_job_destroy(job);
}

Test(collectives, one_that_a_leaver_never_joined_fails_naming_it)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 2, .shards = 1});
	float value = 0;
	struct til_ps_request *request = start(job, 0, (struct ps_collective_extension){1}, &value, &value);

	expect_running(job, request);
	sim_job_remove_worker(job, 1, false);
	expect_failure(job, request, -EPIPE, "worker 1 has left");
	sim_job_destroy(job);
}

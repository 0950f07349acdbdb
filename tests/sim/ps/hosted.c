/* A shard that sums in the memory of the worker beside it. Buffers are freed as soon as their request ends. */
#include "requests.h"

#include <stdlib.h>

enum {
	MOST_WORKERS = 4,
	LENGTH = 150001
};

struct sum {
	struct sim_job *job;
	float *values[MOST_WORKERS];
	struct til_ps_request *requests[MOST_WORKERS];
};

static struct sum begin(uint64_t seed, uint32_t workers, uint32_t shards)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){workers, shards, .credits = seed % 2 ? 8 : 0,
	                                                               .hosted = true, .elastic = true,
	                                                               .sim = {.seed = seed, .faults = ROUGH_NETWORK}});
	struct sum sum = {job};

	/* A group's first collective waits for every member before any values move. */
	for (uint32_t rank = 0; rank < workers; rank++)
		sum.requests[rank] =
		        start_collective(job, rank, NULL, (struct ps_collective_arguments){PS_GROUP_BARRIER}, NULL);
	for (uint32_t rank = 0; rank < workers; rank++)
		expect_success(job, sum.requests[rank]);
	return sum;
}

static void start(struct sum *sum, uint32_t rank)
{
	float *values = sum->values[rank] = malloc(LENGTH * sizeof(float));

	for (uint32_t i = 0; i < LENGTH; i++)
		values[i] = (float)(sum->job->options.workers * (i % 1009) << rank);
	sum->requests[rank] = start_collective(sum->job, rank, NULL,
	                                       (struct ps_collective_arguments){PS_ALLREDUCE, values, values, LENGTH,
	                                                                        TIL_PS_FLOAT32, TIL_PS_REDUCE_MEAN},
	                                       NULL);
}

static void pause_a_little(const struct sum *sum)
{
	sim_run_for(sum->job->sim, sim_random(sum->job->sim) % (100 * SIM_US));
}

/* Returns the request's status, having checked a result. */
static int finish(struct sum *sum, uint32_t rank)
{
	int status = sim_job_wait(sum->job, sum->requests[rank], TIME_LIMIT);
	uint32_t weights = (1u << sum->job->options.workers) - 1;

	for (uint32_t i = 0; !status && i < LENGTH; i++)
		if (sum->values[rank][i] != (float)(i % 1009 * weights))
			cr_assert_fail("worker %u has %g at %u", rank, sum->values[rank][i], i);
	explicit_bzero(sum->values[rank], LENGTH * sizeof(float));
	free(sum->values[rank]);
	return status;
}

Test(hosted, a_mean_is_exact_whenever_the_lender_joins)
{
	SIM_FOR_EACH_SEED(seed, 36)
	{
		uint32_t workers = 2 + (uint32_t)(seed % 3);
		struct sum sum = begin(seed, workers, 1 + (uint32_t)(seed / 3 % 2));

		for (uint32_t round = 0; round < workers; round++) {
			for (uint32_t i = 0; i < workers; i++) {
				start(&sum, (round + i) % workers);
				pause_a_little(&sum);
			}
			for (uint32_t rank = 0; rank < workers; rank++)
				cr_assert_eq(finish(&sum, rank), 0, "%s", til_last_error());
		}
		sim_job_destroy(sum.job);
	}
}

Test(hosted, others_are_summed_into_the_lenders_own_memory)
{
	struct sum sum = begin(1, 3, 1);

	start(&sum, 0);
	start(&sum, 1);
	expect_running(sum.job, sum.requests[0]);
	cr_expect_eq(sum.values[0][1], 3 + 6, "it holds the sum so far");
	start(&sum, 2);
	for (uint32_t rank = 0; rank < 3; rank++)
		cr_expect_eq(finish(&sum, rank), 0, "%s", til_last_error());
	sim_job_destroy(sum.job);
}

Test(hosted, nothing_touches_the_memory_of_a_lender_that_has_failed)
{
	SIM_FOR_EACH_SEED(seed, 40)
	{
		struct sum sum = begin(seed, 3, 1);
		bool last_is_late = seed % 4 < 2;

		for (uint32_t rank = 0; rank < 3u - last_is_late; rank++)
			start(&sum, rank);
		pause_a_little(&sum);
		pause_a_little(&sum);
		ps_worker_fail(sum.job->workers[0]->worker, "the job has failed");
		cr_assert_neq(finish(&sum, 0), -EAGAIN);
		if (last_is_late)
			start(&sum, 2);
		sim_run_for(sum.job->sim, 10 * SIM_MS);
		for (uint32_t rank = 1; rank < 3; rank++) {
			ps_worker_fail(sum.job->workers[rank]->worker, "the job has failed");
			cr_assert_neq(finish(&sum, rank), -EAGAIN);
		}
		sim_job_destroy(sum.job);
	}
}

Test(hosted, a_lender_hears_of_a_dead_worker_once_its_memory_is_free)
{
	unsigned failures = 0, runs = 0;

	SIM_FOR_EACH_SEED(seed, 40)
	{
		struct sum sum = begin(seed, 3, 1);

		for (uint32_t rank = 0; rank < 3; rank++)
			start(&sum, rank);
		pause_a_little(&sum);
		sim_job_remove_worker(sum.job, 2, true);
		free(sum.values[2]);

		int status = finish(&sum, 0);

		cr_assert(!status || (status == -EPIPE && strstr(til_last_error(), "worker 2 has died")), "%s",
		          til_last_error());
		cr_assert_eq(finish(&sum, 1), status, "%s", til_last_error());
		failures += status != 0;
		runs++;
		sim_job_destroy(sum.job);
	}
	cr_expect(failures || runs == 1, "no worker died in time");
}

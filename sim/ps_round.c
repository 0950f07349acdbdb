#include "ps_round.h"

#include "protocol/layout.h"
#include "ps_job.h"
#include "transport/outbox.h"
#include <stdlib.h>

enum {
	LINK_GBIT = 100,
	RING_DEPTH = 1024,
	PATH_MTU = 4096,
	PORT_BUFFER_BYTES = 4 << 20,
	DISTINCT_VALUES = 251,
	MOST_RESULTS = 64
};

struct tally {
	uint32_t running;
	uint64_t failed;
};

static void on_done(void *context, int status)
{
	struct tally *tally = context;

	tally->running--;
	tally->failed += status != 0;
}

static bool all_done(void *context)
{
	return !((struct tally *)context)->running;
}

static bool is_exact(const float *result, const float *values, uint64_t length, uint32_t workers)
{
	uint64_t wrong = 0;

	for (uint64_t i = 0; i < length; i++)
		wrong += result[i] != values[i] * (float)workers;
	return !wrong;
}

struct sim_round_result sim_ps_round(uint32_t workers, uint32_t shards)
{
	struct sim_job_options options = {
	        .workers = workers,
	        .servers = shards,
	        .credits = ps_ring_credits(RING_DEPTH, workers, PATH_MTU, false),
	        .sim = {.seed = 1,
	                .port = {.bits_per_second = LINK_GBIT * SIM_GBIT, .buffer_bytes = PORT_BUFFER_BYTES}},
	};
	uint64_t length = (uint64_t)shards * PS_CHUNK_BYTES / sizeof(float);
	struct sim_round_result outcome = {
	        .bound_ns = (uint64_t)(workers > shards ? workers : shards) * PS_CHUNK_BYTES * 8 / LINK_GBIT,
	};
	struct tally tally = {.running = workers};
	struct til_ps_how how = {.done = on_done, .context = &tally};
	struct til_ps_table **tables = calloc(workers, sizeof(struct til_ps_table *));
	uint32_t buffers = workers < MOST_RESULTS ? workers : MOST_RESULTS;
	float *values = calloc((buffers + UINT64_C(1)) * length, sizeof(float)), *results;
	struct sim_job *job;

	if (!tables || !values) {
		free(tables);
		free(values);
		return (struct sim_round_result){.bound_ns = outcome.bound_ns, .wrong = workers};
	}
	results = values + length;
	job = sim_job_create(&options);
	sim_job_open_table(job, &(struct til_ps_table_options){.length = length}, tables);
	for (uint64_t i = 0; i < length; i++)
		values[i] = (float)(1 + i % DISTINCT_VALUES);
	for (uint32_t rank = 0; rank < workers; rank++) {
		struct til_ps_request *request = ps_request_create(job->workers[rank]->worker);
		float *result = results + til_min(rank, buffers - 1) * length;

		sim_job_submit(request, ps_prepare_dense(request, tables[rank], TIL_PS_PUSH_PULL, values, result),
		               &how);
	}
	outcome.round_ns = sim_now(job->sim);
	sim_run_until(job->sim, all_done, &tally, 10 * SIM_S);
	outcome.round_ns = sim_now(job->sim) - outcome.round_ns;
	for (uint32_t buffer = 0; buffer < buffers; buffer++)
		outcome.wrong += !is_exact(results + buffer * length, values, length, workers);
	outcome.wrong += tally.running + tally.failed;
	sim_job_destroy(job);
	free(tables);
	free(values);
	return outcome;
}

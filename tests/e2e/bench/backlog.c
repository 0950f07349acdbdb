/* backlog KIND COUNT: a simulated job in which COUNT things of that kind pile up. It checks their results. */
#include "ps_job.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct sim_job *job;
static struct til_ps_request **requests;
static int64_t *results;
static const int64_t one = 1;

static void require(bool holds, const char *what)
{
	if (holds)
		return;
	fprintf(stderr, "%s; the last error: %s\n", what, til_last_error());
	exit(1);
}

static struct til_ps_request *new_request(uint32_t rank)
{
	return ps_request_create(job->workers[rank]->worker);
}

static void expect(struct til_ps_request *request, int status)
{
	require(sim_job_wait(job, request, 100 * SIM_S) == status, "a request ended with another status");
}

static void open_tables(int count)
{
	struct til_ps_table *tables[3];

	for (int i = 0; i < count; i++)
		sim_job_open_table(job, &(struct til_ps_table_options){.length = 1}, tables);
}

/* Workers 0 and 1 run far ahead of worker 2. */
static void stale_pulls(int count)
{
	struct til_ps_table_options options = {.length = 1, .type = TIL_PS_INT64, .consistency = TIL_PS_STALE};
	struct til_ps_table *tables[3];

	sim_job_open_table(job, &options, tables);
	for (int i = 0; i < 3 * count; i++) {
		struct til_ps_request *request = requests[i] = new_request(i / count);

		sim_job_submit(request,
		               ps_prepare_dense(request, tables[i / count], TIL_PS_PUSH_PULL, &one, &results[i]), NULL);
		if (i % count == count - 1)
			sim_run_for(job->sim, 10 * SIM_MS);
	}
	for (int i = 0; i < 3 * count; i++) {
		expect(requests[i], 0);
		require(results[i] >= 3 * (i % count + 1), "a pull was answered too early");
	}
}

static void start_receives(int count, bool times_out)
{
	static void *data;
	static size_t bytes;

	for (int i = 0; i < count; i++) {
		struct til_ps_how how = {.timeout_ns = times_out ? (count + i) * SIM_MS : 0};
		char name[16];

		snprintf(name, sizeof(name), "%d", i);
		requests[i] = new_request(0);
		sim_job_submit(requests[i],
		               ps_prepare_take(requests[i], 1, name, times_out ? &data : (void **)&results[i], &bytes),
		               &how);
		sim_run_for(job->sim, SIM_MS);
	}
}

static void receives(int count)
{
	start_receives(count, false);
	for (int i = count; i--;) {
		struct til_ps_request *send = new_request(1);
		int *received;
		char name[16];

		snprintf(name, sizeof(name), "%d", i);
		expect(sim_job_submit(send, ps_prepare_put(send, 0, name, &i, sizeof(i)), NULL), 0);
		expect(requests[i], 0);
		memcpy((void *)&received, &results[i], sizeof(received));
		require(*received == i, "a receive got another's tensor");
		free(received);
	}
}

static void expiring_receives(int count)
{
	start_receives(count, true);
	for (int i = 0; i < count; i++)
		expect(requests[i], -ETIMEDOUT);
}

static void expiring_pulls(int count)
{
	struct til_ps_table *tables[3];
	struct til_ps_request *push = new_request(0);

	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1, .type = TIL_PS_INT64}, tables);
	sim_job_submit(push, ps_prepare_dense(push, tables[0], TIL_PS_PUSH, &one, NULL), NULL);
	for (int i = 0; i < count; i++) {
		requests[i] = new_request(0);
		sim_job_submit(requests[i], ps_prepare_dense(requests[i], tables[0], TIL_PS_PULL, NULL, results),
		               &(struct til_ps_how){.timeout_ns = (i + 1) * SIM_MS});
	}
	for (int i = 0; i < count; i++)
		expect(requests[i], -ETIMEDOUT);
}

static void collectives(int count)
{
	struct ps_collective_arguments sum = {PS_ALLREDUCE, &one, .count = 1, .type = TIL_PS_INT64};
	struct ps_collective_arguments barrier = {PS_GROUP_BARRIER};

	/* The first one sets the group up, and until then none reaches a shard. */
	for (int i = 0; i < 3; i++) {
		requests[i] = new_request(i);
		sim_job_submit(requests[i], ps_prepare_collective(requests[i], NULL, &barrier), NULL);
	}
	for (int i = 0; i < 3; i++)
		expect(requests[i], 0);
	for (int i = 0; i < 3 * count; i++) {
		requests[i] = new_request(i / count);
		sum.result = &results[i];
		sim_job_submit(requests[i], ps_prepare_collective(requests[i], NULL, &sum), NULL);
		if (i % count == count - 1)
			sim_run_for(job->sim, 10 * SIM_MS);
	}
	for (int i = 0; i < 3 * count; i++) {
		expect(requests[i], 0);
		require(results[i] == 3, "a sum is wrong");
	}
}

static void device_buffers(int count)
{
	struct til_ps_table_options options = {.length = 1, .type = TIL_PS_INT64, .consistency = TIL_PS_ASYNC};
	struct til_ps_table *tables[3];

	sim_job_open_table(job, &options, tables);
	for (int i = 1; i <= count; i++) {
		struct til_ps_request *request = new_request(0);

		require(!ps_worker_add_device_memory(job->workers[0]->worker, &results[i], sizeof(*results)),
		        "no room");
		expect(sim_job_submit(request, ps_prepare_dense(request, tables[0], TIL_PS_PUSH_PULL, &one, results),
		                      NULL),
		       0);
	}
	require(results[0] == count, "a sum is wrong");
}

int main(int argc, char **argv)
{
	static const struct kind {
		const char *name;
		void (*run)(int count);
	} kinds[] = {
	        {"tables", open_tables},
	        {"stale-pulls", stale_pulls},
	        {"receives", receives},
	        {"expiring-receives", expiring_receives},
	        {"expiring-pulls", expiring_pulls},
	        {"collectives", collectives},
	        {"device-buffers", device_buffers},
	};
	int count = argc == 3 ? (int)strtol(argv[2], NULL, 10) : 0;

	for (const struct kind *kind = kinds; count > 0 && kind < kinds + sizeof(kinds) / sizeof(*kinds); kind++) {
		if (strcmp(kind->name, argv[1]) != 0)
			continue;
		requests = calloc(3 * (size_t)count, sizeof(struct til_ps_request *));
		results = calloc(3 * (size_t)count, sizeof(*results));
		require(requests && results, "out of memory");
		job = sim_job_create(&(struct sim_job_options){.workers = 3, .servers = 1});
		kind->run(count);
		return 0;
	}
	fprintf(stderr, "usage: backlog KIND COUNT\n");
	return 2;
}

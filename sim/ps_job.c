#include "ps_job.h"

#include <stdio.h>
#include <stdlib.h>

#define START_LIMIT_NS (100 * SIM_S)

void sim_require(bool holds)
{
	if (holds)
		return;
	fprintf(stderr, "simulated job: %s\n", til_last_error());
	abort();
}

uint64_t sim_job_jitter(struct sim_job *job)
{
	return job->options.jitter_ns ? sim_random(job->sim) % job->options.jitter_ns : 0;
}

static bool has_started(void *process)
{
	return ((struct sim_process *)process)->state >= SIM_RUNNING;
}

bool sim_job_await_start(struct sim_process *process)
{
	if (!has_started(process))
		sim_run_until(process->job->sim, has_started, process, START_LIMIT_NS);
	return process->state == SIM_RUNNING && !*process->failure;
}

bool sim_job_start_worker(struct sim_job *job, uint32_t rank)
{
	return sim_job_await_start(job->workers[rank] = sim_process_start(job, TIL_PS_WORKER, rank));
}

static void await_all(struct sim_job *job)
{
	struct sim_process *process;

	SLIST_FOREACH (process, &job->processes, link)
		if (!sim_job_await_start(process))
			sim_require(!til_fail(-1, "a process did not start: %s", process->failure));
}

static void start_processes(struct sim_job *job)
{
	const struct sim_job_options *options = &job->options;

	sim_process_start(job, TIL_PS_SCHEDULER, PS_ANY_RANK);
	for (uint32_t rank = 0; rank < options->servers; rank++)
		job->servers[rank] =
		        sim_process_start(job, TIL_PS_SERVER | (options->hosted && !rank ? TIL_PS_WORKER : 0), rank);
	for (uint32_t rank = 0; rank < options->workers; rank++)
		job->workers[rank] = options->hosted && options->servers && !rank
		                             ? job->servers[0]
		                             : sim_process_start(job, TIL_PS_WORKER, rank);
	await_all(job);
	for (uint32_t rank = 0; rank < options->readers; rank++) {
		job->readers[rank] = sim_process_start(job, TIL_PS_READER, PS_ANY_RANK);
		await_all(job);
	}
}

struct sim_job *sim_job_create(const struct sim_job_options *options)
{
	struct sim_job *job = calloc(1, sizeof(*job));
	struct sim_options calm = options->sim;

	sim_require(job);
	job->options = *options;
	job->options.lcores = options->lcores ? options->lcores : 1;
	job->options.replicas = options->replicas ? options->replicas : 1;
	job->options.elastic |= options->spare_ranks > 0;
	job->options.timeout_ns = options->timeout_ns ? options->timeout_ns : 60 * SIM_S;
	calm.faults = (struct sim_faults){0};
	job->sim = sim_create(&calm);
	job->servers = calloc(options->servers + SIM_SPARE_SERVERS, sizeof(struct sim_process *));
	job->workers = calloc(options->workers + options->spare_ranks, sizeof(struct sim_process *));
	job->readers = calloc(options->readers + 1, sizeof(struct sim_process *));
	sim_require(job->servers && job->workers && job->readers);
	start_processes(job);
	sim_set_faults(job->sim, &options->sim.faults);
	return job;
}

void sim_job_destroy(struct sim_job *job)
{
	struct sim_process *process;

	job->tap = NULL;
	SLIST_FOREACH (process, &job->processes, link)
		sim_process_dismantle(process);
	while ((process = SLIST_FIRST(&job->processes))) {
		SLIST_REMOVE_HEAD(&job->processes, link);
		sim_control_free(process);
		free(process);
	}
	sim_destroy(job->sim);
	free(job->servers);
	free(job->workers);
	free(job->readers);
	free(job);
}

static bool has_left(void *process)
{
	return ((struct sim_process *)process)->state > SIM_LEAVING;
}

void sim_job_remove_worker(struct sim_job *job, uint32_t rank, bool died)
{
	struct sim_process *process = job->workers[rank];

	if (died) {
		sim_process_dismantle(process);
	} else {
		sim_process_leave(process);
		sim_require(sim_run_until(job->sim, has_left, process, START_LIMIT_NS));
	}
	sim_run_for(job->sim, 2 * (SIM_CONTROL_NS + job->options.jitter_ns));
}

struct ps_shard *sim_job_shard(const struct sim_job *job, uint32_t rank)
{
	return ps_loop_shard(job->servers[rank]->ps->loops);
}

struct reply {
	struct ps_member *member;
	struct ps_control_request *request;
	int status;
};

static bool has_reply(void *context)
{
	struct reply *reply = context;

	return (reply->status = ps_member_poll(reply->member, reply->request)) != -EINPROGRESS;
}

int sim_job_await_reply(struct sim_process *process, struct ps_control_request *request)
{
	struct reply reply = {process->ps->member, request};

	sim_require(sim_run_until(process->job->sim, has_reply, &reply, 10 * process->job->options.timeout_ns));
	return reply.status;
}

uint32_t sim_job_add_table(struct sim_job *job, const struct til_ps_table_options *options, struct ps_table_spec *spec)
{
	struct til_ps_table_options named = *options;
	struct ps_control_request request = {0};
	struct sim_process **opener = job->workers;
	char name[32] = "table";

	while ((*opener)->state != SIM_RUNNING)
		opener++;
	if (job->table_count++)
		snprintf(name, sizeof(name), "table %u", job->table_count);
	named.size = sizeof(named);
	named.name = options->name ? options->name : name;
	sim_require(!ps_spec_from_options(&named, spec));
	ps_member_begin_open_table((*opener)->ps->member, &request, spec);
	sim_require(sim_job_await_reply(*opener, &request) >= 0);
	ps_bytes_free(&request.body);
	return (uint32_t)request.number;
}

void sim_job_open_table(struct sim_job *job, const struct til_ps_table_options *options, struct til_ps_table **tables)
{
	struct ps_table_spec spec;
	uint32_t id = sim_job_add_table(job, options, &spec);

	for (uint32_t rank = 0; rank < job->options.workers; rank++)
		sim_require(!job->workers[rank]->worker ||
		            !ps_worker_table(job->workers[rank]->worker, id, &spec, false, &tables[rank]));
}

struct til_ps_request *sim_job_submit(struct til_ps_request *request, int status, const struct til_ps_how *how)
{
	static const struct til_ps_how plain;

	sim_require(!status && !ps_request_submit(request, how ? how : &plain, !how || !how->done));
	return request;
}

static bool has_ended(void *request)
{
	return ps_request_has_ended(request);
}

int sim_job_wait(struct sim_job *job, struct til_ps_request *request, uint64_t limit_ns)
{
	if (!ps_request_has_ended(request) && !sim_run_until(job->sim, has_ended, request, limit_ns))
		return -EAGAIN;
	return ps_request_collect(request);
}

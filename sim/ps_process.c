/** @file A simulated process's life. It stands in for ps/node/engine.c and for the threads, and for nothing else. */
#include "ps_job.h"

#include "transport/outbox.h"
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define JOIN_AGAIN_NS (10 * SIM_MS)
/* For how long the port of a process that exits still sends its disconnect messages. */
#define LINGER_NS (10 * SIM_US)

static struct sim_process *process_of(struct til_ps *ps)
{
	return ps->endpoint.owner;
}

static struct til_stack *stack_of(struct til_ps *ps, uint32_t lcore)
{
	return sim_lcore(process_of(ps)->node, lcore);
}

static int reach(struct til_ps *ps, const char *card, uint64_t timeout_ns, struct til_address *address)
{
	(void)timeout_ns;
	(void)ps;
	return til_address_parse(card, address);
}

static int register_memory(struct til_ps *ps, const void *address, size_t bytes)
{
	sim_register_memory(process_of(ps)->node, address, bytes);
	return 0;
}

static void deregister_memory(struct til_ps *ps, const void *address)
{
	sim_deregister_memory(process_of(ps)->node, address);
}

static void wake(struct til_ps *ps)
{
	sim_wake(process_of(ps)->node);
}

static struct ps_endpoint make_endpoint(struct sim_process *process)
{
	const struct sim_job_options *options = &process->job->options;
	const struct ps_membership *info = process->ps->info;
	bool has_ring = info->lcores && options->server_node.port.ring_delay_ns;

	til_address_format(sim_address(process->node), process->card);
	return (struct ps_endpoint){
	        .owner = process,
	        .card = process->card,
	        .ring_depth = options->ring_depth,
	        .receive_bytes = (uint64_t)options->credits * PS_CREDIT_BYTES *
	                         (info->worker_count - ps_node_has_worker(process->ps)),
	        .send_depth = options->credits ? options->credits : PS_MAX_CREDITS,
	        .segments = process->host ? &sim_segment_ops : NULL,
	        .stack = stack_of,
	        .reach = reach,
	        .register_memory = has_ring ? register_memory : NULL,
	        .deregister_memory = has_ring ? deregister_memory : NULL,
	        .wake = wake,
	};
}

static int join(struct sim_process *process, uint64_t now_ns)
{
	struct til_ps *ps = process->ps;
	struct ps_member_events events;
	int status = ps_member_poll_join(ps->member);

	if (status && !process->scheduler && now_ns >= process->join_deadline_ns)
		return til_fail(-ETIMEDOUT, "could not join the scheduler within `join-timeout`");
	if (status && !process->scheduler)
		sim_wake_by(process->node, process->join_deadline_ns);
	if (status == -EAGAIN) {
		sim_control_close_all(process);
		ps_member_join_again(ps->member);
		process->dial_ns = now_ns + JOIN_AGAIN_NS;
		sim_wake_by(process->node, process->dial_ns);
		return -EINPROGRESS;
	}
	if (status)
		return status;
	ps->info = ps_member_info(ps->member);
	if (process->forge)
		process->forge((struct ps_membership *)ps->info);
	ps->endpoint = make_endpoint(process);
	sim_require(!ps_node_assemble(ps, &events));
	process->worker = ps->loops ? ps->loops->worker : NULL;
	ps_member_begin_start(ps->member, ps->info->lcores ? process->card : "", &events);
	return 0;
}

/** @return 0 if the process has finished what it does in its state, -EINPROGRESS if not yet, or its failure. */
static int finish_state(struct sim_process *process, uint64_t now_ns)
{
	struct ps_member *member = process->ps->member;
	int status;

	switch (process->state) {
	case SIM_JOINING:
		return join(process, now_ns);
	case SIM_STARTING:
		status = ps_member_poll_start(member);
		return status || !process->worker ? status : ps_node_connect(process->ps);
	case SIM_CONNECTING:
		if (process->ps->failed)
			return ps_member_status(member);
		return !process->worker || ps_worker_is_connected(process->worker) ? 0 : -EINPROGRESS;
	case SIM_RUNNING:
		return process->worker ? -EINPROGRESS : ps_member_poll_end(member);
	case SIM_LEAVING:
		return process->leave.is_listed ? ps_member_poll(member, &process->leave) : 0;
	default:
		return process->ps->info->lcores ? ps_member_poll_end(member) : 0;
	}
}

static void note_failure(struct sim_process *process)
{
	if (!*process->failure)
		snprintf(process->failure, sizeof(process->failure), "%s", til_last_error());
}

static void advance_state(struct sim_process *process, uint64_t now_ns)
{
	int status = finish_state(process, now_ns);

	if (status == -EINPROGRESS) {
		if (ps_member_status(process->ps->member))
			note_failure(process);
		return;
	}
	if (status)
		note_failure(process);
	if (status || process->state == SIM_SERVING)
		sim_process_exit(process);
	else
		process->state++;
	sim_wake(process->node);
}

static uint64_t step_tasks(struct sim_process *process, uint64_t now_ns)
{
	if (now_ns < process->task_ns)
		return process->task_ns;

	enum ps_task_result result = ps_member_run_task(process->ps->member);

	if (result == PS_NO_TASK)
		return TIL_NEVER;
	process->task_ns = now_ns + sim_job_jitter(process->job) + (result == PS_TASK_DONE ? 0 : PS_TASK_AGAIN_NS);
	return now_ns;
}

static uint64_t step_loops(struct til_ps *ps, uint64_t now_ns)
{
	uint64_t next_ns = TIL_NEVER;

	for (uint32_t index = 0; index < ps->loop_count; index++)
		next_ns = til_min(next_ns, ps_loop_step(&ps->loops[index], now_ns));
	return next_ns;
}

static uint64_t step(void *context, uint64_t now_ns)
{
	struct sim_process *process = context;
	uint64_t next_ns = TIL_NEVER;

	if (process->state == SIM_EXITED) {
		if (now_ns >= process->exit_ns + LINGER_NS)
			sim_stop(process->node);
		return process->exit_ns + LINGER_NS;
	}
	if (process->scheduler)
		next_ns = sim_control_step_scheduler(process, now_ns);
	if (sim_process_has_ended(process))
		return TIL_NEVER;
	next_ns = til_min(next_ns, step_loops(process->ps, now_ns));
	if (process->program && process->state == SIM_RUNNING)
		next_ns = til_min(next_ns, process->program(process->program_context, now_ns));
	if (sim_process_has_ended(process))
		return now_ns;
	next_ns = til_min(next_ns, step_tasks(process, now_ns));
	next_ns = til_min(next_ns, sim_control_step_member(process, now_ns));
	advance_state(process, now_ns);
	sim_control_flush(process);
	return next_ns;
}

static void set_number(struct til_settings *settings, const char *name, uint64_t number, const char *unit)
{
	char text[32];

	snprintf(text, sizeof(text), "%" PRIu64 "%s", number, unit);
	sim_require(!til_settings_set(settings, name, text));
}

static struct til_settings *make_settings(const struct sim_job_options *options, unsigned roles, uint32_t rank)
{
	struct til_settings *settings;

	sim_require(!til_settings_load(NULL, NULL, &settings));
	set_number(settings, "scheduler-process", 1, "");
	set_number(settings, "workers", options->workers, "");
	set_number(settings, "servers", options->servers, "");
	set_number(settings, "replicas", options->replicas, "");
	set_number(settings, "lcores", roles & TIL_PS_SERVER ? options->lcores : 1, "");
	set_number(settings, "elastic", options->elastic, "");
	set_number(settings, "max-workers", options->workers + options->spare_ranks, "");
	set_number(settings, "max-readers", options->readers, "");
	set_number(settings, "timeout", options->timeout_ns / SIM_US, "us");
	set_number(settings, "slow-warning", options->timeout_ns / 4 / SIM_US, "us");
	if (rank != PS_ANY_RANK)
		set_number(settings, "rank", rank, "");
	for (const char *const *pair = options->settings; pair && *pair; pair += 2)
		sim_require(!til_settings_set(settings, pair[0], pair[1]));
	return settings;
}

static void make_member(struct sim_process *process, unsigned roles, uint32_t rank)
{
	struct sim_job *job = process->job;
	struct til_ps *ps = process->ps;
	struct ps_plan plan;

	ps->settings = make_settings(&job->options, roles, rank);
	ps->options = (struct til_ps_options){sizeof(ps->options), ps->settings, roles};
	sim_require(!ps_plan_make(ps->settings, roles, &plan));
	process->join_deadline_ns = sim_now(job->sim) + plan.hello.join_timeout_ns;
	plan.hello.pid = ++job->process_count;
	snprintf(plan.hello.hostname, sizeof(plan.hello.hostname), process->host ? "shared%u" : "host%u",
	         process->host ? process->host : plan.hello.pid);
	snprintf(plan.hello.machine, sizeof(plan.hello.machine), "%s", plan.hello.hostname);
	ps->member = ps_member_new(&plan, &ps->options);
	sim_require(ps->member);
	if (roles != TIL_PS_SCHEDULER)
		return;
	process->scheduler = ps_scheduler_new(&plan.config, sim_now(job->sim));
	sim_require(process->scheduler);
	job->scheduler = process;
	/* Its own member must be the first to connect. */
	sim_control_step_member(process, sim_now(job->sim));
}

struct sim_process *sim_process_start(struct sim_job *job, unsigned roles, uint32_t rank)
{
	const struct sim_job_options *options = &job->options;
	struct sim_node_options node = roles & TIL_PS_SERVER ? options->server_node : (struct sim_node_options){0};
	struct sim_process *process = calloc(1, sizeof(*process));

	sim_require(process && (process->ps = ps_node_new()));
	process->job = job;
	process->disk_lock = -1;
	TAILQ_INIT(&process->accepted);
	if (roles & TIL_PS_WORKER && options->hosts) {
		process->host = options->hosts[rank];
		process->cannot_open = options->cannot_open >> rank & 1;
	}
	node.stack.lcore_count = roles & TIL_PS_SERVER ? options->lcores : 1;
	process->node = sim_add_node(job->sim, &node);
	SLIST_INSERT_HEAD(&job->processes, process, link);
	make_member(process, roles, rank);
	sim_set_app(process->node, step, process);
	return process;
}

void sim_process_leave(struct sim_process *process)
{
	process->state = SIM_LEAVING;
	sim_wake(process->node);
	if (process->ps->info->is_reader)
		return;
	ps_node_reached_step(process->ps, ps_worker_steps(process->worker));
	ps_member_begin_leave(process->ps->member, &process->leave);
}

static void end(struct sim_process *process, enum sim_process_state state)
{
	process->state = state;
	process->exit_ns = sim_now(process->job->sim);
	sim_control_close_all(process);
	if (process->disk_lock >= 0)
		close(process->disk_lock);
}

void sim_process_exit(struct sim_process *process)
{
	ps_member_say_goodbye(process->ps->member);
	sim_control_flush(process);
	if (!sim_process_has_ended(process))
		end(process, SIM_EXITED);
	sim_process_dismantle(process);
	sim_wake(process->node);
}

void sim_process_kill(struct sim_process *process)
{
	if (sim_process_has_ended(process))
		return;
	end(process, SIM_KILLED);
	sim_stop(process->node);
}

void sim_process_dismantle(struct sim_process *process)
{
	sim_process_kill(process);
	if (!process->ps)
		return;
	if (process->worker) {
		ps_worker_fail(process->worker, "the process has ended");
		ps_loop_step(process->ps->loops, sim_now(process->job->sim));
	}
	ps_node_dismantle(process->ps);
	ps_node_free(process->ps);
	if (process->scheduler)
		ps_scheduler_free(process->scheduler);
	process->ps = NULL;
	process->worker = NULL;
	process->scheduler = NULL;
}

#include "faults.h"

#include "cluster/scheduler/internal.h"

struct name {
	char text[32];
};

static struct name name_of(const struct sim_process *process)
{
	struct name name = {"all"};
	unsigned roles = process && process->ps ? process->ps->options.roles : 0;

	if (roles)
		snprintf(name.text, sizeof(name.text), "%s %d",
		         roles == TIL_PS_SCHEDULER ? "scheduler"
		         : roles == TIL_PS_SERVER  ? "server"
		         : roles == TIL_PS_WORKER  ? "worker"
		                                   : "reader",
		         (int)til_settings_number(process->ps->settings, "rank"));
	return name;
}

/* Delayed actions run on a node of their own, so that no fault holds them up. */
static uint64_t run_actions(void *context, uint64_t now_ns)
{
	struct trial *trial = context;
	uint64_t next_ns = TIL_NEVER;

	for (uint32_t index = trial->action_count; index--;) {
		struct action action = trial->actions[index];

		if (action.at_ns > now_ns) {
			next_ns = til_min(next_ns, action.at_ns);
			continue;
		}
		trial->actions[index] = trial->actions[--trial->action_count];
		if (action.run)
			action.run(trial, &action);
	}
	return next_ns;
}

static void schedule(struct trial *trial, uint64_t delay_ns, struct action action)
{
	cr_assert_lt(trial->action_count, COUNT_OF(trial->actions));
	action.at_ns = sim_now(trial->job->sim) + delay_ns;
	trial->actions[trial->action_count++] = action;
	sim_set_app(trial->operator_node, run_actions, trial);
}

static bool is_calm(void *trial)
{
	return !((struct trial *)trial)->action_count;
}

void await_calm(struct trial *trial)
{
	sim_run_until(trial->job->sim, is_calm, trial, TIL_NEVER);
}

void kill_process(struct trial *trial, struct sim_process *victim, bool silently)
{
	trial_note(trial, "%s is killed%s", name_of(victim).text, silently ? " with its host" : "");
	sim_isolate(victim->node, silently);
	sim_process_kill(victim);
}

void pause_process(struct trial *trial, struct sim_process *victim, uint64_t duration_ns)
{
	trial_note(trial, "%s is paused for %g s", name_of(victim).text, ps_seconds(duration_ns));
	sim_freeze(victim->node, duration_ns);
	schedule(trial, duration_ns, (struct action){0});
}

static void set_cut(const struct trial *trial, const struct action *path, bool cut)
{
	struct sim_process *from, *to;

	SLIST_FOREACH (from, &trial->job->processes, link)
		SLIST_FOREACH (to, &trial->job->processes, link)
			if ((!path->from || path->from == from) && (!path->to || path->to == to))
				sim_cut(from->node, to->node, cut);
}

static void mend(struct trial *trial, const struct action *path)
{
	set_cut(trial, path, false);
}

void cut_path(struct trial *trial, struct sim_process *from, struct sim_process *to, uint64_t duration_ns)
{
	struct action path = {mend, from, to};

	trial_note(trial, "the path from %s to %s is cut for %g s", name_of(from).text, name_of(to).text,
	           ps_seconds(duration_ns));
	set_cut(trial, &path, true);
	schedule(trial, duration_ns, path);
}

/* A cut from or to all processes holds for a new one too. */
static struct sim_process *start_process(struct trial *trial, unsigned role, uint32_t rank)
{
	struct sim_process *process = sim_process_start(trial->job, role, rank);

	for (uint32_t index = 0; index < trial->action_count; index++)
		if (trial->actions[index].run == mend)
			set_cut(trial, &trial->actions[index], true);
	return process;
}

static void start_scheduler_now(struct trial *trial, const struct action *action)
{
	(void)action;
	trial_note(trial, "the scheduler starts again");
	start_process(trial, TIL_PS_SCHEDULER, PS_ANY_RANK);
}

void restart_scheduler(struct trial *trial, uint64_t delay_ns)
{
	schedule(trial, delay_ns, (struct action){start_scheduler_now});
}

static void start_server_now(struct trial *trial, const struct action *action)
{
	struct sim_process **server = &trial->job->servers[action->rank];

	if (*server && !sim_process_has_ended(*server))
		return;
	trial_note(trial, "server %u starts", action->rank);
	*server = start_process(trial, TIL_PS_SERVER, action->rank);
}

void start_server(struct trial *trial, uint32_t rank, uint64_t delay_ns)
{
	schedule(trial, delay_ns, (struct action){start_server_now, .rank = rank});
}

static void start_newcomer_now(struct trial *trial, const struct action *action)
{
	trial_note(trial, "worker %u starts", action->rank);
	trial->job->workers[action->rank] = start_process(trial, TIL_PS_WORKER, action->rank);
	trial_add_guest(trial, trial->job->workers[action->rank]);
}

void start_newcomer(struct trial *trial, uint32_t rank, uint64_t delay_ns)
{
	schedule(trial, delay_ns, (struct action){start_newcomer_now, .rank = rank});
}

int drain_server(struct trial *trial, uint32_t rank)
{
	struct sim_process *scheduler = trial->job->scheduler;
	int status = ps_draining_ask(scheduler->scheduler, rank, &(uint32_t){0});

	trial_note(trial, "a drain of server %u: %s", rank, til_last_error());
	sim_wake(scheduler->node);
	return status;
}

/* When a checkpoint is taken: on request, on the timer, before a stop by SIGTERM, and at the job's end. */
#include "cluster/scheduler/internal.h"

#include <errno.h>

void ps_checkpointer_ask(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t request)
{
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;
	struct ps_waiters *waiters =
	        ps_checkpointer_is_before_cut(checkpointer) ? &checkpointer->waiters : &checkpointer->next_waiters;

	if (!*scheduler->config.checkpoints.dir)
		ps_control_peer_reply(peer, request, -EINVAL, 0,
		                      "the job has no place for checkpoints; set `checkpoint-dir`");
	else if (scheduler->phase != PS_JOB_RUNNING)
		ps_control_peer_reply(peer, request, -EPIPE, 0, "the job has ended; ask for a checkpoint before that");
	else if (ps_waiters_add(scheduler, waiters, peer, request, TIL_NEVER) &&
	         checkpointer->phase == PS_CHECKPOINT_IDLE)
		ps_checkpointer_begin(scheduler);
}

bool ps_checkpointer_request(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                             const struct ps_message *message)
{
	ps_checkpointer_ask(scheduler, peer, message->id);
	return true;
}

static void stop_job(struct ps_scheduler *scheduler)
{
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;

	checkpointer->stopped_well = !checkpointer->last_attempt || !checkpointer->given_up;
	if (checkpointer->stopped_well)
		ps_scheduler_fail(scheduler, -ECONNABORTED, "the job was stopped by SIGTERM");
	else
		ps_scheduler_fail(scheduler, -ECONNABORTED,
		                  "the job was stopped by SIGTERM, and its checkpoint failed: %s", checkpointer->cause);
}

void ps_scheduler_save_and_stop(struct ps_scheduler *scheduler)
{
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;

	scheduler->has_deferred_stop = scheduler->phase == PS_JOB_RECOVERING;
	if (scheduler->has_deferred_stop)
		return;
	if (scheduler->phase == PS_JOB_RUNNING && *scheduler->config.checkpoints.dir)
		checkpointer->last_attempt = checkpointer->attempt + !ps_checkpointer_is_before_cut(checkpointer);
	else if (scheduler->phase < PS_JOB_ENDED)
		stop_job(scheduler);
}

bool ps_scheduler_is_over(const struct ps_scheduler *scheduler)
{
	return scheduler->phase >= PS_JOB_ENDED && !scheduler->has_resigned;
}

bool ps_scheduler_has_ended_well(const struct ps_scheduler *scheduler)
{
	return scheduler->phase == PS_JOB_ENDED || scheduler->checkpointer.stopped_well;
}

static bool has_something_to_save(const struct ps_scheduler *scheduler)
{
	return scheduler->registry.count || scheduler->checkpointer.has_states;
}

uint64_t ps_checkpointer_tick(struct ps_scheduler *scheduler)
{
	const struct ps_checkpoint_policy *policy = &scheduler->config.checkpoints;
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;
	bool is_idle = checkpointer->phase == PS_CHECKPOINT_IDLE;

	__atomic_store_n(&checkpointer->stats.age_ns, scheduler->now_ns - checkpointer->saved_ns, __ATOMIC_RELAXED);
	if (checkpointer->last_attempt &&
	    (is_idle ? checkpointer->attempt >= checkpointer->last_attempt : checkpointer->stuck)) {
		stop_job(scheduler);
		return TIL_NEVER;
	}
	if (is_idle && !checkpointer->last_attempt) {
		if (!*policy->dir || !policy->every_ns || !scheduler->workers_present ||
		    !has_something_to_save(scheduler) || scheduler->registry.restoring)
			return TIL_NEVER;
		if (scheduler->now_ns < checkpointer->timer_ns)
			return checkpointer->timer_ns;
	}
	if (is_idle)
		ps_checkpointer_begin(scheduler);
	return ps_checkpointer_check_deadlines(scheduler);
}

bool ps_checkpointer_allows_end(struct ps_scheduler *scheduler)
{
	const struct ps_checkpoint_policy *policy = &scheduler->config.checkpoints;
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;
	bool has_none = !scheduler->restored.number && !checkpointer->stats.written;
	bool has_failed = checkpointer->given_up && (checkpointer->is_final || checkpointer->stuck);

	if (checkpointer->phase != PS_CHECKPOINT_IDLE && !checkpointer->stuck)
		return false;
	if (!*policy->dir || !has_something_to_save(scheduler) ||
	    !(checkpointer->unsaved || (has_none && policy->every_ns)))
		return true;
	/* -EPIPE: a worker died after a sync push. That prevents every checkpoint, but must not fail the others. */
	if (!policy->every_ns || (has_failed && checkpointer->status == -EPIPE)) {
		til_log(TIL_LOG_WARNING, "the job ends with changes that no checkpoint in %s holds%s", policy->dir,
		        policy->every_ns ? "" : "; set `checkpoint-every`, or take a checkpoint after the last step");
		return true;
	}
	if (has_failed) {
		ps_scheduler_fail(scheduler, -ECONNABORTED, "the job has finished, but its final checkpoint failed: %s",
		                  checkpointer->cause);
	} else {
		ps_checkpointer_begin(scheduler);
		checkpointer->is_final = true;
	}
	return false;
}

/*
 * Losses that a job survives: a worker of an elastic job, and a server or the scheduler of a job with replicas. Such a
 * process is started again by itself.
 */
#include "run/supervisor.h"

#include <sys/wait.h>
#include <sysexits.h>

enum {
	/* A job cannot end without its scheduler, so --restarts does not limit this. It only stops a crash loop. */
	MAX_SCHEDULER_RESTARTS = 100
};

static bool is_over(const struct supervisor *supervisor)
{
	return workspace_has_marker(supervisor->workspace, "requests-done") ||
	       workspace_has_marker(supervisor->workspace, "requests-failed");
}

bool job_can_spare(const struct supervisor *supervisor, const struct process *process)
{
	const struct job *job = supervisor->job;
	bool formed = workspace_has_marker(supervisor->workspace, "formed");

	if (process->role == TIL_PS_WORKER)
		return til_settings_number(job->settings, "elastic") && supervisor->kill_at_ns == TIL_NEVER &&
		       (formed || count_running(supervisor, TIL_PS_WORKER));
	if (!job->replicated || !formed)
		return false;
	/* The scheduler judges what a server's end means, and exits with an error if the job has failed. */
	if (process->role == TIL_PS_SERVER)
		return true;
	/* EX_TEMPFAIL comes from a scheduler that was paused or cut off, and has left the job to the next. */
	return (WIFSIGNALED(process->wait_status) || WEXITSTATUS(process->wait_status) == EX_TEMPFAIL) &&
	       supervisor->scheduler_restarts < MAX_SCHEDULER_RESTARTS &&
	       !workspace_has_marker(supervisor->workspace, "requests-failed");
}

static bool has_someone_to_join(const struct supervisor *supervisor)
{
	if (supervisor->job->replicated)
		return supervisor->kill_at_ns == TIL_NEVER && !is_over(supervisor);
	return count_running(supervisor, TIL_PS_SERVER) == supervisor->job->servers;
}

/* Counts one restart of this process, if any is left and the job can use it. */
static bool take_restart(struct supervisor *supervisor, const struct process *process)
{
	int *used = process->role == TIL_PS_WORKER   ? &supervisor->restarts
	            : process->role == TIL_PS_SERVER ? &supervisor->server_restarts
	                                             : &supervisor->scheduler_restarts;
	/* Once the workers are gone, only the scheduler has work left: to end the job. */
	bool is_wanted = process->role == TIL_PS_SCHEDULER ||
	                 (*used < supervisor->job->restarts && count_running(supervisor, TIL_PS_WORKER));

	if (!is_wanted || !has_someone_to_join(supervisor))
		return false;
	++*used;
	return true;
}

bool choose_to_replace(struct supervisor *supervisor, struct process *process)
{
	bool again = take_restart(supervisor, process);
	char text[128];

	/* Every server of a failed job exits with an error, which is no news. */
	if (process->role != TIL_PS_SERVER || WIFSIGNALED(process->wait_status) || !is_over(supervisor))
		til_log(TIL_LOG_WARNING, "%s%s", process_describe_end(process, text),
		        again ? "; starting it again" : "");
	if (again) {
		workspace_clear_marker(supervisor->workspace, process_marker(process, text));
		process->replacement = true;
	}
	return again;
}

void kill_late_replacements(struct supervisor *supervisor)
{
	char marker[32];

	if (count_running(supervisor, supervisor->job->replicated ? TIL_PS_SCHEDULER : TIL_PS_SERVER))
		return;
	for (int i = 0; i < supervisor->count; i++) {
		struct process *process = &supervisor->processes[i];

		if (process->replacement &&
		    !workspace_has_marker(supervisor->workspace, process_marker(process, marker)))
			process_signal(process, SIGKILL);
	}
}

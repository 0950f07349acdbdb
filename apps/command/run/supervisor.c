/* Watching a job: when one part fails or a signal comes, end the rest; start it again if asked to. */
#include "run/supervisor.h"

#include "commands.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#define SECOND_NS UINT64_C(1000000000)
/*
 * After a failure the other processes get this long to report it themselves, then SIGTERM, as long again, and SIGKILL.
 */
#define GRACE_NS (2 * SECOND_NS)
#define SIGTERM_TIMEOUT_NS (30 * SECOND_NS)
#define MARKER_POLL_NS (SECOND_NS / 10)

static void signal_all(struct supervisor *supervisor, int number)
{
	for (int i = 0; i < supervisor->count; i++)
		process_signal(&supervisor->processes[i], number);
}

static void end_after(struct supervisor *supervisor, uint64_t wait_ns)
{
	uint64_t at_ns = til_clock_ns() + wait_ns;

	if (at_ns + GRACE_NS >= supervisor->kill_at_ns)
		return;
	supervisor->terminate_at_ns = at_ns;
	supervisor->kill_at_ns = at_ns + GRACE_NS;
}

static void start(struct supervisor *supervisor, struct process *process)
{
	int status = process_start(supervisor->job, process);

	if (!status) {
		supervisor->running++;
		return;
	}
	til_log(TIL_LOG_ERROR, "%s", til_last_error());
	supervisor->start_error = status;
	end_after(supervisor, 0);
}

/*
 * How likely this process is to have caused the job's failure. The order of exits does not tell, but processes that
 * only heard of a failure usually exit with status 1.
 */
static int root_cause_score(const struct process *process)
{
	return WIFSIGNALED(process->wait_status) ? 2 : WEXITSTATUS(process->wait_status) != EXIT_FAILURE;
}

static void record_failure(struct supervisor *supervisor, const struct process *process)
{
	char text[128];

	if (!supervisor->root_cause || root_cause_score(process) > root_cause_score(supervisor->root_cause))
		supervisor->root_cause = process;
	else if (WIFSIGNALED(process->wait_status))
		til_log(TIL_LOG_WARNING, "also, %s", process_describe_end(process, text));
}

/* Whether the end of this process, after a signal to stop, means that no checkpoint is still to come. */
static bool ends_saving(const struct supervisor *supervisor, const struct process *process)
{
	if (supervisor->saving_server)
		return process == supervisor->saving_server;
	return !supervisor->job->replicated || process->role == TIL_PS_SCHEDULER;
}

static void on_end(struct supervisor *supervisor, struct process *process)
{
	bool by_request = WIFSIGNALED(process->wait_status) && WTERMSIG(process->wait_status) == process->last_signal;
	bool failed = process->wait_status && !by_request;

	process->running = false;
	supervisor->running--;
	if (supervisor->stop_signal) {
		if (ends_saving(supervisor, process))
			end_after(supervisor, GRACE_NS);
	} else if (failed && job_can_spare(supervisor, process)) {
		if (choose_to_replace(supervisor, process))
			start(supervisor, process);
	} else if (failed) {
		record_failure(supervisor, process);
		/* Until some worker has started to join, none has anything to report. */
		end_after(supervisor, workspace_has_marker(supervisor->workspace, "joining") ||
		                                      count_running(supervisor, TIL_PS_WORKER)
		                              ? GRACE_NS
		                              : 0);
	}
	if (!process->running && process->role == TIL_PS_WORKER && job_can_spare(supervisor, process))
		workspace_give_up_on(supervisor->workspace, process->rank);
}

static void reap(struct supervisor *supervisor)
{
	int wait_status;

	for (pid_t pid; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;) {
		for (int i = 0; i < supervisor->count; i++) {
			struct process *process = &supervisor->processes[i];

			if (process->running && process->pid == pid) {
				process->wait_status = wait_status;
				on_end(supervisor, process);
			}
		}
	}
}

/*
 * A checkpoint needs the workers alive, so only the scheduler is told: by SIGTERM if it is in server 0, and otherwise
 * through the workspace.
 */
static void on_sigterm(struct supervisor *supervisor)
{
	const struct job *job = supervisor->job;
	struct process *first = &supervisor->processes[0];
	bool may_save = !job->ps_lite && first->running && workspace_has_marker(supervisor->workspace, "formed");

	if (may_save && job->servers && !job->replicated) {
		process_signal(first, SIGTERM);
		supervisor->saving_server = first;
	} else if (may_save && (job->replicated || workspace_request_stop(supervisor->workspace))) {
		supervisor->stop_is_unsent = job->replicated;
		supervisor->asked_to_save = *til_settings_text(job->settings, "checkpoint-dir");
		end_after(supervisor, (uint64_t)til_settings_number(job->settings, "checkpoint-timeout") + GRACE_NS);
	} else {
		signal_all(supervisor, SIGTERM);
		end_after(supervisor, SIGTERM_TIMEOUT_NS);
	}
}

/* A scheduler that has not heard from the running job would stop at once, with nothing saved. */
static void send_stop_when_heard(struct supervisor *supervisor)
{
	char marker[32];

	if (supervisor->stop_is_unsent &&
	    workspace_has_marker(supervisor->workspace, process_marker(&supervisor->processes[0], marker)))
		supervisor->stop_is_unsent = !workspace_request_stop(supervisor->workspace);
}

static void on_signal(struct supervisor *supervisor, const siginfo_t *info)
{
	bool first = !supervisor->stop_signal;

	if (first)
		supervisor->stop_signal = info->si_signo;
	if (info->si_signo == SIGTERM) {
		if (first)
			on_sigterm(supervisor);
		return;
	}
	/* Pass the signal on, unless it came from the terminal, which signals the whole process group itself. */
	if (info->si_code != SI_KERNEL || info->si_signo == SIGHUP)
		signal_all(supervisor, info->si_signo);
	end_after(supervisor, first ? GRACE_NS / 2 : 0);
}

/*
 * Until the job has formed, the others wait for a process that has exited. End the job or, if it is elastic, have it
 * start without that worker. Returns when to check again.
 */
static uint64_t check_exit_before_join(struct supervisor *supervisor)
{
	const struct process *needed = NULL;

	if (supervisor->running == supervisor->count || supervisor->kill_at_ns != TIL_NEVER ||
	    workspace_has_marker(supervisor->workspace, "formed"))
		return TIL_NEVER;
	for (const struct process *process = supervisor->processes; process < supervisor->processes + supervisor->count;
	     process++) {
		if (!process->running && process->role == TIL_PS_WORKER && job_can_spare(supervisor, process))
			workspace_give_up_on(supervisor->workspace, process->rank);
		else if (!process->running && (!needed || process->wait_status))
			needed = process;
	}
	if (needed && (needed->wait_status || workspace_has_marker(supervisor->workspace, "joining"))) {
		supervisor->root_cause = needed;
		end_after(supervisor, 0);
	} else if (!supervisor->job->ps_lite && !count_running(supervisor, TIL_PS_WORKER)) {
		end_after(supervisor, 0);
	}
	return til_clock_ns() + MARKER_POLL_NS;
}

/* A server that the job has given up on may hang for ever, and so may a scheduler that came back too late. */
static void end_remains_of_replicated_job(struct supervisor *supervisor)
{
	const struct workspace *workspace = supervisor->workspace;

	if (!supervisor->job->replicated || count_running(supervisor, TIL_PS_WORKER) ||
	    (count_running(supervisor, TIL_PS_SCHEDULER) && count_running(supervisor, TIL_PS_SERVER)))
		return;
	if (!supervisor->root_cause && workspace_has_marker(workspace, "formed") &&
	    !workspace_has_marker(workspace, "requests-done"))
		supervisor->root_cause = &supervisor->processes[0];
	end_after(supervisor, GRACE_NS);
}

static void await_signal(struct supervisor *supervisor, uint64_t until_ns)
{
	uint64_t now_ns = til_clock_ns(), wait_ns = until_ns > now_ns ? until_ns - now_ns : 0;
	struct timespec timeout = {.tv_sec = (time_t)(wait_ns / SECOND_NS), .tv_nsec = (long)(wait_ns % SECOND_NS)};
	siginfo_t info;

	if (sigtimedwait(supervisor->signals, &info, until_ns == TIL_NEVER ? NULL : &timeout) > 0 &&
	    info.si_signo != SIGCHLD)
		on_signal(supervisor, &info);
}

static void signal_servers(const struct supervisor *supervisor, int number)
{
	for (int i = 0; i < supervisor->count; i++)
		if (supervisor->processes[i].running && supervisor->processes[i].role == TIL_PS_SERVER)
			kill(supervisor->processes[i].pid, number);
}

static void terminate_the_rest(struct supervisor *supervisor)
{
	/* Members of a formed job are told of its failure and should have exited, so name those that have not. */
	bool unexpected = supervisor->root_cause && !supervisor->stop_signal &&
	                  workspace_has_marker(supervisor->workspace, "formed");
	char name[64];

	for (int i = 0; unexpected && i < supervisor->count; i++)
		if (supervisor->processes[i].running)
			til_log(TIL_LOG_INFO, "%s is still running; ending it",
			        process_name(&supervisor->processes[i], name));
	/* Otherwise a server could see another leave before its own signal came, and report that as a failure. */
	signal_servers(supervisor, SIGSTOP);
	signal_all(supervisor, SIGTERM);
	signal_servers(supervisor, SIGCONT);
	supervisor->terminate_at_ns = TIL_NEVER;
}

static void watch(struct supervisor *supervisor)
{
	while (supervisor->running && til_clock_ns() < supervisor->kill_at_ns) {
		uint64_t until_ns = check_exit_before_join(supervisor);

		send_stop_when_heard(supervisor);
		if (supervisor->stop_is_unsent)
			until_ns = til_clock_ns() + MARKER_POLL_NS;
		kill_late_replacements(supervisor);
		end_remains_of_replicated_job(supervisor);
		if (til_clock_ns() >= supervisor->terminate_at_ns)
			terminate_the_rest(supervisor);
		if (supervisor->kill_at_ns < until_ns)
			until_ns = supervisor->kill_at_ns;
		await_signal(supervisor,
		             supervisor->terminate_at_ns < until_ns ? supervisor->terminate_at_ns : until_ns);
		reap(supervisor);
	}
	kill_descendants();
	await_signal(supervisor, 0);
}

static void run_attempt(struct supervisor *supervisor)
{
	const struct job *job = supervisor->job;
	struct process *process = supervisor->processes;

	if (has_scheduler_process(job))
		*process++ = (struct process){.role = TIL_PS_SCHEDULER};
	for (int rank = 0; rank < job->servers; rank++)
		*process++ = (struct process){.role = TIL_PS_SERVER, .rank = rank};
	for (int rank = 0; rank < job->workers; rank++)
		*process++ = (struct process){.role = TIL_PS_WORKER, .rank = rank};
	supervisor->running = supervisor->server_restarts = supervisor->scheduler_restarts = 0;
	supervisor->root_cause = NULL;
	supervisor->terminate_at_ns = supervisor->kill_at_ns = TIL_NEVER;
	workspace_clear(supervisor->workspace);
	for (int i = 0; i < supervisor->count && !supervisor->start_error; i++)
		start(supervisor, &supervisor->processes[i]);
	watch(supervisor);
}

static void report_root_cause(const struct supervisor *supervisor, bool again)
{
	const char *detail = supervisor->root_cause->wait_status ? "" : " without joining the job";
	char text[128];

	process_describe_end(supervisor->root_cause, text);
	if (again)
		til_log(TIL_LOG_WARNING, "%s%s; restarting the job (%d of %d)", text, detail, supervisor->restarts,
		        supervisor->job->restarts);
	else
		til_log(TIL_LOG_ERROR, "%s%s", text, detail);
}

static bool has_failed_to_save(const struct supervisor *supervisor)
{
	if (supervisor->saving_server)
		return *til_settings_text(supervisor->job->settings, "checkpoint-dir") &&
		       (supervisor->saving_server->running || supervisor->saving_server->wait_status);
	return supervisor->asked_to_save && !workspace_has_marker(supervisor->workspace, "requests-done");
}

static int run_attempts(struct supervisor *supervisor)
{
	for (;;) {
		run_attempt(supervisor);
		if (has_failed_to_save(supervisor)) {
			til_log(TIL_LOG_ERROR, "THE JOB WAS NOT SAVED: its checkpoint after SIGTERM failed, so the "
			                       "work since the last one is lost");
			return EXIT_FAILURE;
		}
		if (supervisor->stop_signal)
			return EXIT_BY_SIGNAL + supervisor->stop_signal;
		if (supervisor->start_error)
			return supervisor->start_error == -ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
		if (!supervisor->root_cause)
			return EXIT_SUCCESS;
		int status = supervisor->root_cause->wait_status;
		bool again = supervisor->restarts++ < supervisor->job->restarts;

		report_root_cause(supervisor, again);
		if (!again)
			return WIFSIGNALED(status) ? EXIT_BY_SIGNAL + WTERMSIG(status)
			       : status            ? WEXITSTATUS(status)
			                           : EXIT_FAILURE;
	}
}

int supervise(const struct job *job, const struct workspace *workspace, const sigset_t *signals)
{
	struct supervisor supervisor = {.job = job,
	                                .workspace = workspace,
	                                .signals = signals,
	                                .count = has_scheduler_process(job) + job->servers + job->workers};

	supervisor.processes = calloc((size_t)supervisor.count, sizeof(*supervisor.processes));
	if (!supervisor.processes) {
		til_log(TIL_LOG_ERROR, "out of memory");
		return EXIT_FAILURE;
	}
	int exit_status = run_attempts(&supervisor);

	free(supervisor.processes);
	return exit_status;
}

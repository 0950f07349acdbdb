/* Joining and leaving a job. */
#include "node/node.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Servers that have no scheduler look for finished workers five times a second. */
#define LEAVE_SERVERS_NS UINT64_C(5000000000)

_Thread_local struct ps_loop *ps_handling_loop;

static pthread_mutex_t nodes_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, til_ps) nodes;

static void lock_nodes(void)
{
	pthread_mutex_lock(&nodes_lock);
}

static void unlock_nodes(void)
{
	pthread_mutex_unlock(&nodes_lock);
}

/* A child that kept the scheduler's socket open would hide its parent's death. */
static void close_nodes_in_child(void)
{
	struct til_ps *ps;

	LIST_FOREACH (ps, &nodes, link) {
		ps->forked = true;
		ps_member_close_in_child(ps->member);
	}
	LIST_INIT(&nodes);
	unlock_nodes();
}

/* Lets the other nodes tell an exit from a crash. */
static void announce_exit(int status, void *unused)
{
	struct til_ps *ps;

	(void)unused;
	/* exit() may come from a signal handler, on a thread that holds the lock. */
	if (pthread_mutex_trylock(&nodes_lock))
		return;
	LIST_FOREACH (ps, &nodes, link)
		ps_member_announce_exit(ps->member, status & 0xff);
	unlock_nodes();
}

static void watch_fork_and_exit(void)
{
	pthread_atfork(lock_nodes, unlock_nodes, close_nodes_in_child);
	on_exit(announce_exit, NULL);
}

int ps_node_refuse(const struct til_ps *ps, unsigned role)
{
	if (!ps)
		return til_fail(-EINVAL, "the handle is NULL");
	if (ps->forked)
		return til_fail(-ECHILD, "this handle belongs to the process that forked this one; use it there");
	if (ps_handling_loop)
		return til_fail(-EDEADLK, "a TIL_PS_IN_LOOP handler may only answer calls; use TIL_PS_ON_THREAD");
	if (ps->options.roles == TIL_PS_READER)
		return til_fail(-EPERM, "a reader can only pull; join the job as a worker to do more");
	return til_fail(-EINVAL, "this process is not a %s",
	                role & TIL_PS_WORKER    ? "worker"
	                : role == TIL_PS_READER ? "reader"
	                                        : "server");
}

static void destroy(struct til_ps *ps)
{
	int metrics_socket = til_metrics_server_close(ps->scheduler_metrics);

	if (metrics_socket)
		close(metrics_socket);
	if (ps->member) {
		lock_nodes();
		LIST_REMOVE(ps, link);
		unlock_nodes();
		ps_node_stop(ps);
	}
	ps_node_free(ps);
}

static void name_process(const struct til_ps *ps)
{
	char name[32] = "scheduler";

	if (ps->info->is_reader)
		snprintf(name, sizeof(name), "reader %u", ps->info->reader_rank);
	else if (ps->options.roles != TIL_PS_SCHEDULER)
		snprintf(name, sizeof(name), "%s %d", ps->info->worker_rank >= 0 ? "worker" : "server",
		         til_ps_rank(ps));
	til_log_set_name(name);
}

/* Reports this thread's last error to the job as this process's failure, and keeps that error for the caller. */
static void report_failure(struct til_ps *ps, int status)
{
	char cause[TIL_ERROR_MAX];

	snprintf(cause, sizeof(cause), "%s", til_last_error());
	if (status != -ECONNABORTED)
		til_ps_fail(ps, cause);
	til_fail(status, "%s", cause);
}

static void report_waiting(void *unused, struct til_metrics *metrics)
{
	(void)unused;
	til_metrics_gauge(metrics, "ps_waiting_for_job", NULL, 1);
}

/* A server may wait long for its workers. It has no engine until it knows where they are, yet should be seen. */
static int await_job(struct til_ps *ps)
{
	struct til_metrics_server *metrics = NULL;
	char name[32] = "server";
	int status = 0;

	if (til_settings_given(ps->settings, "rank") || til_settings_number(ps->settings, "servers") <= 1)
		snprintf(name, sizeof(name), "server-%d", (int)til_settings_number(ps->settings, "rank"));
	if (ps->options.roles & TIL_PS_SERVER &&
	    (!ps->options.serves_checkpoints || til_settings_number(ps->settings, "servers") > 1))
		status = til_metrics_server_open(ps->settings, name, report_waiting, NULL, &metrics);
	if (!status)
		status = ps_member_join(ps->settings, &ps->options, &ps->member);
	ps->metrics_socket = til_metrics_server_close(metrics);
	return status;
}

static int join(struct til_ps *ps)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int status = til_settings_copy(ps->options.settings, &ps->settings);

	if (status)
		return status;
	ps->options.settings = ps->settings;
	status = await_job(ps);
	if (status)
		return status;
	ps->info = ps_member_info(ps->member);
	pthread_once(&once, watch_fork_and_exit);
	lock_nodes();
	/* A worker that opens a reader stays a worker in the log. */
	if (!ps->info->is_reader || LIST_EMPTY(&nodes))
		name_process(ps);
	LIST_INSERT_HEAD(&nodes, ps, link);
	unlock_nodes();
	status = ps_node_start(ps);
	if (!status && ps->options.roles == TIL_PS_SCHEDULER)
		status = til_metrics_server_open(ps->settings, "scheduler", ps_node_report, ps, &ps->scheduler_metrics);
	if (status)
		report_failure(ps, status);
	return status;
}

int til_ps_open(const struct til_ps_options *options, struct til_ps **opened)
{
	char cause[TIL_ERROR_MAX];
	struct til_ps *ps;
	int status;

	if (!opened)
		return til_fail(-EINVAL, "til_ps_open() needs somewhere to put the handle");
	*opened = NULL;
	til_reserve_standard_descriptors();
	ps = ps_node_new();
	if (!ps)
		return til_fail(-ENOMEM, "out of memory");
	status = til_options_copy(&ps->options, sizeof(ps->options), options, "til_ps_options");
	if (!status && ps->options.roles & ~(PS_ALL_ROLES | TIL_PS_READER))
		status = til_fail(-EINVAL, "%u is no set of enum til_ps_role", ps->options.roles);
	else if (!status && ps->options.roles > TIL_PS_READER)
		status = til_fail(-EINVAL, "a reader has no other role; open a second handle");
	ps->options.size = sizeof(ps->options);
	if (!ps->options.roles)
		ps->options.roles = TIL_PS_WORKER;
	if (!status)
		status = join(ps);
	if (ps->metrics_socket)
		close(ps->metrics_socket);
	if (!status) {
		*opened = ps;
		return 0;
	}
	snprintf(cause, sizeof(cause), "%s", til_last_error());
	destroy(ps);
	return til_fail(status, "%s", cause);
}

static bool has_no_requests(void *worker)
{
	return !ps_worker_running(worker);
}

static bool has_taken_leave(void *context)
{
	struct ps_loop *loop = context;
	bool is_done = ps_worker_take_leave(loop->worker);

	ps_loop_flush(loop);
	return is_done;
}

/* The servers then tell the next scheduler, which would otherwise take this worker for dead. */
static int leave_without_scheduler(struct til_ps *ps)
{
	struct til_wait wait = {.ready = has_taken_leave, .context = ps->loops, .timeout_ns = LEAVE_SERVERS_NS};
	char cause[TIL_ERROR_MAX];

	snprintf(cause, sizeof(cause), "%s", til_last_error());
	til_progress_lock(ps->loops->progress);
	til_progress_wait(ps->loops->progress, &wait);
	til_progress_unlock(ps->loops->progress);
	if (ps->has_attached)
		return til_fail(-ETIMEDOUT, "no checkpoint will hold this worker's last state: it %s", cause);
	til_log(TIL_LOG_WARNING, "closing with every push applied, but with no scheduler to tell: this worker %s",
	        cause);
	return 0;
}

static int leave(struct til_ps *ps)
{
	struct ps_loop *loop = ps->loops;
	int status = ps_node_await(ps, has_no_requests, loop->worker, "the last requests to end before closing");

	if (status || (status = ps_node_save_state(ps, true)))
		return status;
	til_progress_lock(loop->progress);
	ps_node_reached_step(ps, ps_worker_steps(loop->worker));
	til_progress_unlock(loop->progress);
	status = ps_member_leave(ps->member);
	if (status == -ETIMEDOUT && ps->info->replicas > 1)
		return leave_without_scheduler(ps);
	if (!status && ps->info->lcores)
		status = ps_member_await_end(ps->member, TIL_NEVER);
	return status;
}

/* Even in a failed job every request ends, and its callback runs, before the handle goes. */
static void end_requests(struct til_ps *ps)
{
	struct ps_loop *loop = ps->loops;
	struct til_wait wait = {.ready = has_no_requests, .context = loop->worker, .timeout_ns = TIL_NEVER};

	til_progress_lock(loop->progress);
	ps_worker_fail(loop->worker, "the handle is being closed");
	til_progress_wait(loop->progress, &wait);
	til_progress_unlock(loop->progress);
}

/* The job's end is no error of a reader's, and those of its requests that it ended have said so themselves. */
static int close_reader(struct til_ps *ps)
{
	ps_node_await(ps, has_no_requests, ps->loops->worker, "the last requests to end before closing");
	end_requests(ps);
	destroy(ps);
	return 0;
}

int til_ps_close(struct til_ps *ps)
{
	char cause[TIL_ERROR_MAX];
	bool is_worker;
	int status;

	if (!ps || ps->forked)
		return 0;
	status = ps_node_check(ps, 0);
	if (status)
		return status;
	if (ps_calling_back == ps->member)
		return til_fail(-EDEADLK, "a job cannot be closed from one of its own callbacks or handlers; close it "
		                          "after that has returned");
	if (ps->info->is_reader)
		return close_reader(ps);
	is_worker = ps->options.roles & TIL_PS_WORKER;
	status = is_worker ? leave(ps) : ps_member_status(ps->member);
	if (status)
		report_failure(ps, status);
	else if (is_worker)
		status = ps_worker_unreported_error(ps->loops->worker);
	snprintf(cause, sizeof(cause), "%s", til_last_error());
	if (is_worker)
		end_requests(ps);
	destroy(ps);
	return status ? til_fail(status, "%s", cause) : 0;
}

static void fail(struct til_ps *ps, const char *reason, bool aborts)
{
	if (ps && !ps->forked)
		ps_member_fail(ps->member, reason ? reason : "it gave no reason", aborts);
}

void til_ps_abort(struct til_ps *ps, const char *reason)
{
	fail(ps, reason, true);
}

void til_ps_fail(struct til_ps *ps, const char *reason)
{
	fail(ps, reason, false);
}

int til_ps_serve(struct til_ps *ps, uint64_t wait_ns)
{
	int status = ps_node_check(ps, 0);

	return status ? status : ps_member_await_end(ps->member, wait_ns);
}

int til_ps_rank(const struct til_ps *ps)
{
	if (ps->info->is_reader)
		return (int)ps->info->reader_rank;
	if (ps->info->worker_rank >= 0)
		return ps->info->worker_rank;
	return ps->info->server_rank >= 0 ? ps->info->server_rank : 0;
}

int til_ps_server_rank(const struct til_ps *ps)
{
	return ps->info->server_rank;
}

int til_ps_worker_count(const struct til_ps *ps)
{
	return (int)ps->info->worker_count;
}

int til_ps_replica_count(const struct til_ps *ps)
{
	return ps->info->replicas > 1 ? (int)ps->info->replicas : 1;
}

int til_ps_server_count(const struct til_ps *ps)
{
	return (int)ps->info->server_count;
}

#include "scenarios.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

void forked_child(void)
{
	struct til_ps *ps = join(0);
	struct til_ps_table *table = open_table(ps, "t", (struct til_ps_table_options){.length = 1});
	float value = 1;
	int status;
	pid_t child = fork();

	if (!child) {
		FAILS(til_ps_push(table, &value), -ECHILD, "forked");
		FAILS(til_ps_barrier(ps), -ECHILD, "forked");
		OK(til_ps_close(ps));
		_exit(0);
	}
	EXPECT(waitpid(child, &status, 0) == child && status == 0);
	OK(til_ps_push_pull(table, &value, &value));
	EXPECT((int)value == til_ps_worker_count(ps));
	OK(til_ps_close(ps));
}

void reopen(void)
{
	for (int job = 0; job < 3; job++) {
		struct til_ps *ps = join(0);
		float value = 1;

		OK(til_ps_push_pull(open_table(ps, "t", (struct til_ps_table_options){.length = 1}), &value, &value));
		EXPECT((int)value == til_ps_worker_count(ps));
		OK(til_ps_close(ps));
	}
}

/* Worker 1 never pushes. */
void deadline(void)
{
	struct til_ps *ps = join(0);
	struct til_ps_table *table = open_table(ps, "t", (struct til_ps_table_options){.length = 1});
	struct til_ps_how how = {.size = sizeof(how), .timeout_ns = 1500000000};
	struct til_ps_request *request;
	float value = 1;

	if (til_ps_rank(ps) == 0) {
		OK(til_ps_start(table, TIL_PS_PUSH, &value, NULL, &how, &request));
		FAILS(til_ps_wait(request), -ETIMEDOUT, "round 1 of table \"t\" waits for worker 1");
	}
	OK(til_ps_barrier(ps));
	OK(til_ps_close(ps));
}

static bool is_raised(void *flag)
{
	return *(bool *)flag;
}

/* Worker 1 never pushes, and worker 0 is interrupted in a request that still uses its buffer. */
void interruption(void)
{
	enum {
		LENGTH = 100000
	};
	bool raised = false;
	struct til_ps_options options = {
	        .size = sizeof(options), .interrupted = is_raised, .interrupted_context = &raised};
	float *values = zeros(LENGTH, sizeof(float));
	struct til_ps_table *table;
	struct til_ps *ps;

	OK(til_ps_open(&options, &ps));
	table = open_table(ps, "t", (struct til_ps_table_options){.length = LENGTH});
	OK(til_ps_barrier(ps));
	raised = til_ps_rank(ps) == 0;
	if (raised)
		FAILS(til_ps_push_pull(table, values, values), -EINTR, "interrupted");
	else
		FAILS(til_ps_barrier(ps), -ECONNABORTED, "worker 0 gave up: the wait was interrupted");
	raised = false;
	free(values);
	EXPECT(til_ps_close(ps) == -ECONNABORTED);
}

static struct til_ps *closable;
static atomic_uint refusals;

static void try_to_close(unsigned kind)
{
	FAILS(til_ps_close(closable), -EDEADLK, "one of its own callbacks");
	refusals |= 1u << kind;
	til_ps_wake(closable);
}

static void close_when_done(void *context, int status)
{
	(void)context;
	OK(status);
	try_to_close(0);
}

static void close_on_mail(void *context, const void *data, size_t bytes)
{
	(void)context, (void)data, (void)bytes;
	FAILS(til_ps_serve(closable, TIL_NEVER), -EDEADLK, "mail handler");
	try_to_close(1);
}

static void close_on_call(void *context, struct til_ps_incoming *call)
{
	(void)context;
	try_to_close(2);
	OK(til_ps_reply(call, NULL, NULL, NULL));
}

static bool close_when_asked_about_interrupts(void *context)
{
	(void)context;
	if (closable)
		try_to_close(3);
	return false;
}

static bool close_in_condition(void *context)
{
	(void)context;
	try_to_close(4);
	return refusals == 31;
}

void close_from_callbacks(void)
{
	struct til_ps_options options = {.size = sizeof(options),
	                                 .roles = TIL_PS_WORKER | TIL_PS_SERVER,
	                                 .interrupted = close_when_asked_about_interrupts};
	struct til_ps_how how = {.size = sizeof(how), .done = close_when_done};
	struct til_ps_message reply = {0};
	struct til_ps *ps;

	OK(til_ps_open(&options, &ps));
	closable = ps;
	til_ps_on_mail(ps, close_on_mail, NULL);
	OK(til_ps_mail(ps, TIL_PS_WORKER, 0, "", 0));
	OK(til_ps_handle(ps, 0, TIL_PS_ON_THREAD, close_on_call, NULL));
	OK(til_ps_call(ps, 0, 0, &(struct til_ps_message){0}, &reply, &how, NULL));
	OK(til_ps_wait_until(ps, close_in_condition, NULL, TIL_NEVER));
	OK(til_ps_close(ps));
}

/* Worker 0 goes on to wait for worker 1, which returns from here only once it gets SIGUSR1. */
static struct til_ps *join_with_one_late(struct til_ps_table **table)
{
	sigset_t signals;

	sigemptyset(&signals);
	sigaddset(&signals, SIGUSR1);
	pthread_sigmask(SIG_BLOCK, &signals, NULL);
	struct til_ps *ps = join(0);

	*table = open_table(ps, "t", (struct til_ps_table_options){.length = 1});
	OK(til_ps_barrier(ps));
	fputs("waiting\n", stderr);
	if (til_ps_rank(ps) == 1)
		OK(sigwait(&signals, &(int){0}));
	return ps;
}

void late_for_a_request(void)
{
	struct til_ps_table *table;
	struct til_ps *ps = join_with_one_late(&table);

	OK(til_ps_push(table, &(float){1}));
	OK(til_ps_close(ps));
}

void late_for_a_barrier(void)
{
	struct til_ps_table *table;
	struct til_ps *ps = join_with_one_late(&table);

	OK(til_ps_barrier(ps));
	OK(til_ps_close(ps));
}

/* Closing waits, for `timeout`, until no request is running. */
void late_for_a_condition(void)
{
	struct til_ps_how how = {.size = sizeof(how), .timeout_ns = TIL_NEVER};
	struct til_ps_table *table;
	struct til_ps *ps = join_with_one_late(&table);
	float one = 1;

	OK(til_ps_start(table, TIL_PS_PUSH, &one, NULL, &how, NULL));
	OK(til_ps_close(ps));
}

#include "scenarios.h"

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

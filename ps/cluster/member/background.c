/* A host's background thread, which runs its tasks. */
#include "cluster/member/driver.h"

#include <tillite/background.h>
#include <unistd.h>

#define FREE_AGAIN_NS (20 * PS_MILLISECOND)

static void run_task(struct ps_member *member)
{
	struct ps_message task;

	if (!ps_tasks_peek(member, &task))
		return;
	til_background_begin(task.type == PS_CUT ? "checkpoint" : "table");
	while (ps_member_run_task(member) == PS_TASK_UNFINISHED)
		usleep(PS_TASK_AGAIN_NS / 1000);
	til_background_end();
}

static bool free_old_tables(struct ps_member *member)
{
	if (!member->plan.hello.serves_checkpoints)
		return false;
	til_background_begin("table");

	bool some_remain = member->events.serving_free_old(member->events.context);

	til_background_end();
	return some_remain;
}

/* Sleeps until there is a task, or until @until_ns. Returns false once the thread is to end. */
static bool await_task(struct ps_member *member, uint64_t until_ns)
{
	struct timespec until = ps_timespec(until_ns);
	bool is_over;

	pthread_mutex_lock(&member->lock);
	while (!(is_over = member->closing || member->failure) && !ps_bytes_size(&member->tasks) &&
	       !ps_bytes_size(&member->taken_tasks) && til_clock_ns() < until_ns) {
		if (until_ns == TIL_NEVER)
			pthread_cond_wait(&member->tasks_changed, &member->lock);
		else
			pthread_cond_clockwait(&member->tasks_changed, &member->lock, CLOCK_MONOTONIC, &until);
	}
	pthread_mutex_unlock(&member->lock);
	return !is_over;
}

void *ps_background_run(void *context)
{
	struct ps_member *member = context;

	for (uint64_t until_ns = TIL_NEVER; await_task(member, until_ns);) {
		run_task(member);
		until_ns = free_old_tables(member) ? til_clock_ns() + FREE_AGAIN_NS : TIL_NEVER;
	}
	return NULL;
}

#include "helper.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <tillite/background.h>
#include <tillite/base.h>

static struct {
	atomic_bool claimed;
	atomic_bool running;
	sem_t wake;
	struct ps_helper_task *_Atomic waiting;
} helper;

static void *run_tasks(void *unused)
{
	for (;;) {
		sem_wait(&helper.wake);
		if (!helper.waiting)
			continue;
		til_background_begin("memory");
		for (struct ps_helper_task *task, *next; (task = atomic_exchange(&helper.waiting, NULL));) {
			for (; task; task = next) {
				next = task->next;
				task->run(task);
			}
		}
		til_background_end();
	}
	return unused;
}

static void forget_tasks(void)
{
	helper.waiting = NULL;
	helper.running = false;
	helper.claimed = false;
}

void ps_helper_start(void)
{
	pthread_t thread;

	if (atomic_exchange(&helper.claimed, true))
		return;
	sem_init(&helper.wake, 0, 0);
	pthread_atfork(NULL, NULL, forget_tasks);
	if (!til_thread_start(&thread, "til-memory", run_tasks, NULL)) {
		pthread_detach(thread);
		helper.running = true;
	}
}

bool ps_helper_is_running(void)
{
	return helper.running;
}

void ps_helper_post(struct ps_helper_task *task)
{
	if (!helper.running) {
		task->run(task);
		return;
	}
	task->next = helper.waiting;
	while (!atomic_compare_exchange_weak(&helper.waiting, &task->next, task))
		;
	sem_post(&helper.wake);
	til_background_expect();
}

/* The helper thread, `til-memory`: one per process, which takes page faults and unmappings off the lcores. */
#ifndef PS_HELPER_H
#define PS_HELPER_H

#include <stdbool.h>

struct ps_helper_task {
	struct ps_helper_task *next;
	void (*run)(struct ps_helper_task *task); /* Its last use of the task may be to free it. */
};

/* Off the lcore. Without the thread, whoever posts a task runs it. */
void ps_helper_start(void);
/* False in a forked child, where tasks that the parent posted never run. */
bool ps_helper_is_running(void);
/* Never blocks. */
void ps_helper_post(struct ps_helper_task *task);

#endif

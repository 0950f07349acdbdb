/* The scheduler at work: a thread that carries its bytes, and another for its disk jobs. */
#ifndef PS_SCHEDULER_THREAD_H
#define PS_SCHEDULER_THREAD_H

#include "cluster/scheduler/scheduler.h"

struct ps_scheduler_thread;

/*
 * It takes @listener, which is -1 for a job of one process. A byte in the FIFO @stop_path, if there is one, makes it
 * save and stop the job. @home gets this process's own connection.
 */
int ps_scheduler_thread_start(const struct ps_scheduler_config *config, int listener, const char *stop_path, int *local,
                              struct ps_scheduler_thread **thread);
/* Once @home is closed: send the last messages and free it. */
void ps_scheduler_thread_finish(struct ps_scheduler_thread *thread);
/* In a forked child: close the descriptors. */
void ps_scheduler_thread_close_in_child(struct ps_scheduler_thread *thread);

#endif

/* Runs the scheduler: one thread does its socket I/O, and a short-lived one does each of its disk jobs. */
#ifndef PS_SCHEDULER_THREAD_H
#define PS_SCHEDULER_THREAD_H

#include "cluster/scheduler/scheduler.h"

struct ps_scheduler_thread;

/*
 * Takes ownership of @listener, which is -1 for a job of one process. @local gets this process's own connection.
 * If the FIFO @launcher_path exists, `tillite run` writes int32_t requests to it: the rank of a worker to give up on,
 * or -1 to save and stop the job. If the job ends well, a file is made at that path with "-done" added.
 */
int ps_scheduler_thread_start(const struct ps_scheduler_config *config, int listener, const char *launcher_path,
                              int *local, struct ps_scheduler_thread **thread);
/* Call once @local is closed. It sends the last messages, ends the thread and frees it. */
void ps_scheduler_thread_finish(struct ps_scheduler_thread *thread);
const struct ps_checkpoint_stats *ps_scheduler_thread_checkpoint_stats(const struct ps_scheduler_thread *thread);
/* In a forked child: close the descriptors. */
void ps_scheduler_thread_close_in_child(struct ps_scheduler_thread *thread);

#endif

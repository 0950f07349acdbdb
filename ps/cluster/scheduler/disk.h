/* The scheduler's work on checkpoint-dir, which blocks and so runs on a thread of its own. */
#ifndef PS_SCHEDULER_DISK_H
#define PS_SCHEDULER_DISK_H

#include "cluster/scheduler/scheduler.h"
#include <stdatomic.h>

/* Do @job and fill in its outcome. The first job locks the folder, and puts the lock's descriptor in @lock. */
void ps_disk_job_run(struct ps_disk_job *job, atomic_int *lock);

#endif

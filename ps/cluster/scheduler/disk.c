#include "cluster/scheduler/disk.h"

#include <errno.h>

/* An unusable folder fails the job's start, rather than its first checkpoint hours later. */
static int open_folder(struct ps_disk_job *job, atomic_int *lock)
{
	int locked = ps_checkpoint_lock(job->policy->dir);
	bool is_read_only = (locked == -EACCES || locked == -EROFS) && !job->policy->every_ns;
	char refusal[TIL_ERROR_MAX];

	snprintf(refusal, sizeof(refusal), "%s", til_last_error());
	if (locked >= 0)
		*lock = locked;
	int found = locked >= 0 || is_read_only ? ps_checkpoint_newest(job->policy->dir, &job->summary) : 0;

	if (found < 0)
		return til_fail(found, "cannot resume: %s", til_last_error());
	if (locked < 0 && !found)
		return til_fail(locked, "cannot use `checkpoint-dir`: %s", refusal);
	if (locked < 0)
		til_log(TIL_LOG_WARNING, "%s; the job resumes from there, but can save nothing", refusal);
	return 0;
}

void ps_disk_job_run(struct ps_disk_job *job, atomic_int *lock)
{
	const char *dir = job->policy->dir;

	job->status = 0;
	if (job->task == PS_DISK_FIND_NEWEST)
		job->status = open_folder(job, lock);
	else if (job->task == PS_DISK_FOLLOW)
		job->status = ps_follower_look(job->follower, job->served_dir, &job->summary);
	else if (job->task == PS_DISK_PREPARE)
		job->status = ps_checkpoint_prepare(dir, &job->summary.number);
	else if (job->task == PS_DISK_COMMIT)
		job->status =
		        ps_checkpoint_commit(dir, &job->summary, job->receipts, job->shard_count, job->policy->keep);
	else if (job->retires_number)
		ps_checkpoint_empty(dir, job->summary.number);
	else
		ps_checkpoint_discard(dir, job->summary.number);
	snprintf(job->why, sizeof(job->why), "%s", til_last_error());
	if (job->task == PS_DISK_PREPARE)
		job->summary.parent = ps_checkpoint_choose_parent(dir, job->summary.parent);
}

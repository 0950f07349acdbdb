/* What supervisor.c and replacements.c share. */
#ifndef TILLITE_COMMAND_SUPERVISOR_H
#define TILLITE_COMMAND_SUPERVISOR_H

#include "run/run.h"

struct supervisor {
	const struct job *job;
	const struct workspace *workspace;
	const sigset_t *signals;
	struct process *processes; /* The scheduler if it has a process, then the servers, then the workers. */
	int count;
	int restarts; /* Of the job, and of an elastic job's workers. */
	int stop_signal;
	int start_error;
	/* The server that was told to checkpoint and stop. It enforces its own time-outs. */
	struct process *saving_server;
	bool asked_to_save;  /* The scheduler was asked instead. */
	bool stop_is_unsent; /* That request waits for a restarted scheduler to take over. */

	/* The rest is reset at each restart of the job. */
	int running;
	int server_restarts;
	int scheduler_restarts;
	const struct process *root_cause;
	uint64_t terminate_at_ns;
	uint64_t kill_at_ns;
};

static inline int count_running(const struct supervisor *supervisor, enum til_ps_role role)
{
	int count = 0;

	for (int i = 0; i < supervisor->count; i++)
		count += supervisor->processes[i].running && supervisor->processes[i].role == role;
	return count;
}

/* replacements.c */

/* Whether the end of this process leaves the job standing. */
bool job_can_spare(const struct supervisor *supervisor, const struct process *process);
/* Log the failure of a process that the job can spare. Returns whether to start it again. */
bool choose_to_replace(struct supervisor *supervisor, struct process *process);
/* Kill the replacements that still wait to join a job which is over. */
void kill_late_replacements(struct supervisor *supervisor);

#endif

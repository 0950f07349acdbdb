/* `tillite run`: a whole job on this machine. */
#ifndef TILLITE_COMMAND_RUN_H
#define TILLITE_COMMAND_RUN_H

#include <limits.h>
#include <signal.h>
#include <sys/types.h>
#include <tillite/ps.h>

struct job {
	struct til_settings *settings;
	char **command;
	int workers;
	int servers;
	int restarts;
	bool ps_lite;
	bool replicated;
};

static inline bool has_scheduler_process(const struct job *job)
{
	return job->ps_lite || job->replicated;
}

/* workspace.c: the folder, ports and environment that the job's processes share. */

struct workspace {
	char folder[PATH_MAX];
	int lock; /* A descriptor that holds a lock on the folder. */
	/* Sockets that are bound but never listen. They reserve the two ports, on which the job can still listen. */
	int port_holders[2];
	char scheduler_port[8];
	char torch_port[8];
};

/* Also exports, to this process's environment, the variables that all of the job's processes inherit. */
int workspace_open(struct job *job, struct workspace *workspace);
void workspace_close(struct workspace *workspace);
/*
 * The library reports its progress by creating marker files: "joining" when a process starts to join, then "formed" and
 * "ROLE-RANK" once it has joined. The scheduler creates "requests-done" when the job has ended well, or
 * "requests-failed", before it tells the nodes.
 */
bool workspace_has_marker(const struct workspace *workspace, const char *marker);
void workspace_clear_marker(const struct workspace *workspace, const char *marker);
/* Have the scheduler save a checkpoint and stop the job. False if none is listening. */
bool workspace_request_stop(const struct workspace *workspace);
/* Tell the scheduler, if it is listening, that an elastic job should start or go on without this worker. */
void workspace_give_up_on(const struct workspace *workspace, int rank);
/* Remove what an ended job has left. */
void workspace_clear(const struct workspace *workspace);
/*
 * Find the settings file of this user's running job with replicas. Returns 1, 0 if there is none, or an error if there
 * are several.
 */
int workspace_find_job_settings(const struct til_settings *settings, char path[PATH_MAX]);

/* processes.c */

struct process {
	enum til_ps_role role;
	int rank;
	pid_t pid;
	bool running;
	int last_signal; /* The last signal that the supervisor sent it, or 0. */
	bool replacement;
	int wait_status;
};

/* Start a child, which the kernel kills if this process dies. */
int process_start(const struct job *job, struct process *process);
/* Does nothing if it is not running. */
void process_signal(struct process *process, int number);
/* The marker that it creates once it has joined the job. */
const char *process_marker(const struct process *process, char text[32]);
const char *process_name(const struct process *process, char text[64]);
/* As "worker 1 (pid 4242) was killed by SIGKILL". */
const char *process_describe_end(const struct process *process, char text[128]);
/* Kill and reap every descendant, those that their parents left behind too. */
void kill_descendants(void);

/* supervisor.c: returns the exit status. */
int supervise(const struct job *job, const struct workspace *workspace, const sigset_t *signals);

#endif

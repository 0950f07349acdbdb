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
};

/* site.c: what the job's processes share. */

struct site {
	char folder[PATH_MAX];
	int lock; /* On the folder. */
	/* Bound and never listening: they keep two ports from other programs, yet the job can listen on them. */
	int port_holders[2];
	char scheduler_port[8];
	char torch_port[8];
};

/* It also puts what is common to all processes into this one's environment. */
int site_open(struct job *job, struct site *site);
void site_close(struct site *site);
/* The library leaves marks: "joining" when it starts to, then "formed" and "worker-RANK" when it has. */
bool site_has_mark(const struct site *site, const char *mark);
void site_clear_mark(const struct site *site, const char *mark);
/* Have the scheduler save a checkpoint and stop the job. False if none is listening. */
bool site_ask_to_stop(const struct site *site);
/* Remove what an ended job has left. */
void site_clear(const struct site *site);

/* processes.c */

struct process {
	enum til_ps_role role;
	int rank;
	pid_t pid;
	bool running;
	int last_signal; /* From the supervisor. */
	bool replacement;
	int wait_status;
};

/* It dies with this process. */
int process_start(const struct job *job, struct process *process);
const char *process_name(const struct process *process, char text[64]);
/* As "worker 1 (pid 4242) was killed by SIGKILL". */
const char *process_describe_end(const struct process *process, char text[128]);
/* Kill and reap every descendant, those that their parents left behind too. */
void kill_descendants(void);

/* supervisor.c: returns the exit status. */
int supervise(const struct job *job, const struct site *site, const sigset_t *signals);

#endif

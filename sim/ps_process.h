/**
 * @file One process of a simulated job: the real node, member and scheduler, driven by the simulator's clock in place
 * of their threads. Its control connection is modelled as TCP: ordered messages that wait while their path is cut.
 */
#ifndef SIM_PS_PROCESS_H
#define SIM_PS_PROCESS_H

#include "cluster/member/core.h"
#include "node/node.h"
#include "sim.h"

struct sim_job;
struct sim_control;

enum sim_process_state {
	SIM_JOINING,
	SIM_STARTING,
	SIM_CONNECTING,
	SIM_RUNNING,
	SIM_LEAVING,
	SIM_SERVING, /**< A worker that has left, and still hosts shards. */
	SIM_EXITED,
	SIM_KILLED
};

struct sim_process {
	struct sim_job *job;
	struct sim_node *node;
	struct til_ps *ps;        /**< NULL once it has exited. */
	struct ps_worker *worker; /**< NULL unless it has one. */
	enum sim_process_state state;
	char failure[TIL_ERROR_MAX]; /**< The first cause that its member gave for a failure, or empty. */
	sim_app_fn *program;         /**< Unless NULL, runs in each poll while the process is running. */
	void *program_context;
	/** Unless NULL, may change what the scheduler has told the process, before the node is built. */
	void (*forge)(struct ps_membership *membership);

	/* The rest is the simulator's. */
	SLIST_ENTRY(sim_process) link;
	uint32_t host; /**< As in sim_job_options.hosts. */
	bool cannot_open;
	char card[TIL_CARD_MAX];
	uint64_t join_deadline_ns, dial_ns, task_ns, exit_ns;
	struct ps_control_request leave;
	struct sim_control *control;
	/* Only in the scheduler's process. */
	struct ps_scheduler *scheduler;
	TAILQ_HEAD(, sim_control) accepted;
	struct ps_disk_job *disk_job;
	uint64_t disk_ns;
	atomic_int disk_lock;
};

static inline bool sim_process_has_ended(const struct sim_process *process)
{
	return process->state >= SIM_EXITED;
}

/** Start a process on a new node. It joins as the simulation runs. @p rank may be PS_ANY_RANK. */
struct sim_process *sim_process_start(struct sim_job *job, unsigned roles, uint32_t rank);
/** Begin to leave, as til_ps_close() does. A server or scheduler exits by itself when the job ends or fails. */
void sim_process_leave(struct sim_process *process);
/** End its requests, say goodbye and close its connections, now. */
void sim_process_exit(struct sim_process *process);
/**
 * SIGKILL, also from a filter, a tap or a program: it sends nothing more, and the kernel closes its control
 * connections. To lose the whole host, so that nobody is told, isolate its node first.
 */
void sim_process_kill(struct sim_process *process);
/** Release the node of a process, whatever its state. Its requests are gone, and their memory may be freed. */
void sim_process_dismantle(struct sim_process *process);

/* ps_control.c. Each step returns when it wants the next. */

/** Dial the scheduler if the member wants to, give it what has arrived, and run its timers. */
uint64_t sim_control_step_member(struct sim_process *process, uint64_t now_ns);
/** Send what the member has queued. */
void sim_control_flush(struct sim_process *process);
uint64_t sim_control_step_scheduler(struct sim_process *process, uint64_t now_ns);
/** Close all its connections, as the kernel does when a process ends. */
void sim_control_close_all(struct sim_process *process);
/** Free a scheduler's process's connections, once every process has ended. */
void sim_control_free(struct sim_process *process);

/* ps_segments.c: shared memory between simulated workers. */
extern const struct ps_segment_ops sim_segment_ops;

/* ps_job.c: abort with til_last_error() unless @p holds. */
void sim_require(bool holds);

#endif

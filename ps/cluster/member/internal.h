/* A member's state, and the functions that the files of its logic share. */
#ifndef PS_MEMBER_INTERNAL_H
#define PS_MEMBER_INTERNAL_H

#include "cluster/member/core.h"
#include "cluster/member/view.h"
#include <pthread.h>
#include <stdatomic.h>

#define PS_MILLISECOND UINT64_C(1000000)

enum ps_rejoin_phase {
	PS_IN_SESSION, /* The only one without replicas. In the others, what the member would tell the scheduler is
	                  dropped. */
	PS_REDIALING,
	PS_REJOIN_ASKED,
	PS_REJOIN_ACCEPTED
};

struct ps_rejoin {
	/* Under `lock`. Only the thread that reads the connection changes the first two. */
	enum ps_rejoin_phase phase;
	uint32_t session;           /* Counts the connections that were lost. */
	struct ps_bytes mail;       /* That waits for a scheduler. */
	struct ps_bytes next_state; /* A KEPT_STATE message, from STATE until STATE_STEP. */
	bool has_newer_state;       /* Than the view that was last sent. */

	/* That thread's alone. */
	uint64_t lost_ns;
	uint64_t needed_ns;  /* When the process was last seen to be of use. */
	uint64_t checked_ns; /* When that was last looked into. */
	uint64_t dial_ns;
	char how[160];     /* How the scheduler was lost. */
	char refusal[232]; /* What a process at its address last answered, for errors; or "". */
};

struct ps_member {
	/* Fixed before the control thread starts. */
	struct ps_plan plan;
	struct til_ps_options options;
	struct ps_control_welcome welcome;
	struct ps_partition_map *first_map;
	struct ps_view *view; /* NULL unless the member outlives its scheduler. Its contents are under `lock`. */
	bool lacks_network_port;
	/* These three are NULL for a member that is driven by hand. */
	struct ps_member_driver *driver;
	void (*flush)(struct ps_member *member); /* With `lock` held: there is new output. */
	void (*wake)(struct ps_member *member);

	/* Used only by the thread that reads the connection: the joining thread, and later the control thread. */
	struct ps_bytes in;
	uint64_t now_ns;
	uint64_t cause_deadline_ns; /* Or 0. */
	uint64_t heartbeat_ns;
	uint64_t next_heartbeat_ns;
	unsigned missed_heartbeats;
	bool accepted;
	bool welcomed;
	bool is_held;              /* For a checkpoint. */
	bool scheduler_may_return; /* The job has replicas. */
	bool scheduler_exiting;
	int scheduler_exit_status;

	pthread_mutex_t lock; /* Guards the fields from here to `mail_lock`. No event is called with it held. */
	pthread_cond_t changed;
	enum ps_connection_state connection; /* Only the thread that reads the connection changes it. */
	struct ps_bytes out;
	struct ps_member_events events;
	bool started;
	bool has_hosts;
	bool left;
	bool ended;
	bool disconnected;
	bool closing;
	atomic_int failure;    /* 0, or a negative errno. */
	bool failure_is_final; /* False while the scheduler may still name an earlier cause than this process's. */
	char why[TIL_ERROR_MAX];
	bool workers_present[PS_MAX_WORKERS];
	bool servers_present[PS_MAX_SERVERS];
	TAILQ_HEAD(, ps_control_request) requests;
	uint32_t last_request;
	struct ps_control_request checkpoint;
	atomic_bool has_sent_state;
	struct ps_rejoin rejoin;

	struct ps_bytes tasks; /* Messages that are queued for the background thread. */
	pthread_cond_t tasks_changed;
	/* These two are the background thread's alone. */
	struct ps_bytes taken_tasks;
	unsigned task_attempts;

	pthread_mutex_t mail_lock; /* Recursive; held while the handler runs. Never taken under `lock`. */
	til_ps_mail_fn *mail_handler;
	void *mail_context;
	struct ps_bytes early_mail;
};

/* core.c */
bool ps_member_is_node(const struct ps_member *member, enum til_ps_role role, int rank);
/* With `lock` held: -EINPROGRESS while there is a point in waiting for the scheduler, or else why there is none. */
int ps_member_outlook(const struct ps_member *member);
/* Makes the failure final and ends every wait. @why replaces a cause from ps_member_fail() only if @overrides. */
void ps_member_finalize_failure(struct ps_member *member, int status, const char *why, bool overrides);

/* connection.c */
void ps_control_send(struct ps_member *member, const struct ps_message *message);
void ps_control_send_locked(struct ps_member *member, const struct ps_message *message);
/* Have the driver call ps_member_tick() soon. */
void ps_control_wake(struct ps_member *member);

/* incoming.c: returns false if the message breaks the protocol. */
bool ps_member_act(struct ps_member *member, const struct ps_message *message);

/* mail.c */
void ps_mail_deliver(struct ps_member *member, const struct ps_message *message);

/* presence.c */
bool ps_presence_receive(struct ps_member *member, const struct ps_message *message);
/* On a server that has no scheduler: take the word of the workers that say that they have finished. */
void ps_presence_note_finished(struct ps_member *member);

/* rejoin.c */
/* The connection is lost, and the member is to dial again. @how follows the scheduler's name. */
void ps_rejoin_hang_up(struct ps_member *member, const char *how);
void ps_rejoin_ask(struct ps_member *member);
void ps_rejoin_send_view(struct ps_member *member);
void ps_rejoin_refused(struct ps_member *member, const struct ps_message *message);
bool ps_rejoin_finish(struct ps_member *member);
uint64_t ps_rejoin_tick(struct ps_member *member);
/* How long a process whose work is done waits for a scheduler. */
uint64_t ps_rejoin_parting_ns(const struct ps_member *member);
/* Fails with -ETIMEDOUT, and says that no scheduler has come. */
int ps_rejoin_explain(const struct ps_member *member, uint64_t waited_ns, const char *setting);

/* requests.c */
void ps_request_begin_locked(struct ps_member *member, struct ps_control_request *request, struct ps_message message);
void ps_request_end_locked(struct ps_member *member, struct ps_control_request *request);
/* Of a request that has been answered. */
int ps_request_result(const struct ps_control_request *request);
void ps_requests_answer(struct ps_member *member, const struct ps_message *reply);
bool ps_requests_number_barrier(struct ps_member *member, const struct ps_message *message);
/* These two need `lock`. The second is for while there is no scheduler, and returns when to call it again. */
void ps_requests_send_again(struct ps_member *member);
uint64_t ps_requests_time_out(struct ps_member *member);

/* tasks.c */
bool ps_tasks_add(struct ps_member *member, const struct ps_message *message);
/* The task that ps_member_run_task() would run. */
bool ps_tasks_peek(struct ps_member *member, struct ps_message *task);

#endif

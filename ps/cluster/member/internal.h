/* A member's state, and the functions that the files of this folder share. */
#ifndef PS_MEMBER_INTERNAL_H
#define PS_MEMBER_INTERNAL_H

#include "cluster/launch/plan.h"
#include "cluster/scheduler/thread.h"
#include "cluster/sockets.h"
#include <stdatomic.h>
#include <sys/queue.h>

#define PS_MILLISECOND UINT64_C(1000000)

struct ps_control_request {
	LIST_ENTRY(ps_control_request) link;
	uint32_t id;
	bool answered;
	int status;
	uint64_t number;
	char why[TIL_ERROR_MAX];
	struct ps_bytes *body; /* Where a reply that is no error puts its body; or NULL. */
};

struct ps_member {
	/* Fixed before the control thread starts. */
	struct ps_plan plan;
	struct til_ps_options options;
	struct ps_control_welcome welcome;
	struct ps_partition_map *first_map;
	struct ps_scheduler_thread *scheduler_thread; /* If the scheduler lives here. */
	int fd;
	int wake_fd;
	uint64_t heartbeat_ns;
	bool has_network_port;
	pthread_t control_thread;
	bool has_control_thread;

	/* Used only by the thread that reads the connection: the joining thread, and later the control thread. */
	struct ps_bytes in;
	uint64_t next_heartbeat_ns;
	unsigned missed_heartbeats;
	bool accepted;
	bool welcomed;
	bool scheduler_exiting;
	int scheduler_exit_status;

	pthread_mutex_t lock; /* Guards the fields from here to `mail_lock`. No event is called with it held. */
	pthread_cond_t changed;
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
	uint64_t cause_deadline_ns;
	char why[TIL_ERROR_MAX];
	struct ps_host *hosts;
	uint32_t host_count;
	bool workers_present[PS_MAX_WORKERS];
	bool servers_present[PS_MAX_SERVERS];
	LIST_HEAD(, ps_control_request) requests;
	uint32_t last_request;
	struct ps_control_request checkpoint;
	atomic_bool has_sent_state;

	struct ps_bytes tasks; /* Messages that are queued for the background thread. */
	pthread_cond_t tasks_changed;
	pthread_t background_thread;
	bool has_background_thread;

	pthread_mutex_t mail_lock; /* Recursive; held while the handler runs. Never taken under `lock`. */
	til_ps_mail_fn *mail_handler;
	void *mail_context;
	struct ps_bytes early_mail;
};

/* member.c: a member that has no connection yet. */
struct ps_member *ps_member_new(const struct til_ps_options *options);

/* connection.c */
/* Queue a message and send what the kernel takes. */
void ps_control_send(struct ps_member *member, const struct ps_message *message);
void ps_control_send_locked(struct ps_member *member, const struct ps_message *message);
/* Wait for the connection until @deadline_ns at most, and act on what has come. */
void ps_control_poll(struct ps_member *member, uint64_t deadline_ns);
void *ps_control_run(void *context);

/* join.c: connect to the scheduler, or start it here, and wait for WELCOME. */
int ps_join_scheduler(struct ps_member *member);

/* background.c */
void *ps_background_run(void *context);

/* calls.c: wait, with `lock` held, until *@done. Returns 0, the job's failure, -EINTR, or -EAGAIN at @deadline_ns. */
int ps_member_wait(struct ps_member *member, const bool *done, uint64_t deadline_ns);

#endif

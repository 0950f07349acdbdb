/* The socket, threads, clock and waits that drive a member in a real process. */
#ifndef PS_MEMBER_DRIVER_H
#define PS_MEMBER_DRIVER_H

#include "cluster/member/internal.h"
#include "cluster/scheduler/thread.h"
#include "cluster/sockets.h"

struct ps_member_driver {
	struct ps_scheduler_thread *scheduler_thread; /* If the scheduler lives here. */
	atomic_int fd; /* Or -1. It stays the same while the member's connection is open. */
	int wake_fd;
	uint64_t tick_ns; /* When the member's timers are next due. */
	pthread_t control_thread;
	bool has_control_thread;
	pthread_t background_thread;
	bool has_background_thread;
};

/* control.c */
void ps_control_attach(struct ps_member *member, struct ps_member_driver *driver);
/* The driver's `fd` has just been connected. */
void ps_control_connected(struct ps_member *member);
/* Wait for the connection until @deadline_ns at most, and act on what has come. */
void ps_control_poll(struct ps_member *member, uint64_t deadline_ns);
void *ps_control_run(void *context);
/* Once the control thread has ended: say goodbye, and close the socket. */
void ps_control_close(struct ps_member *member);

/* join.c: connect to the scheduler, or start it here, and wait for WELCOME. */
int ps_join_scheduler(struct ps_member *member);
/* Try once to connect the driver's `fd` again. */
int ps_join_redial(struct ps_member *member);

/* background.c */
void *ps_background_run(void *context);

/* calls.c: wait, with `lock` held, until *@done. Returns 0, the job's failure, -EINTR, or -EAGAIN at @deadline_ns. */
int ps_member_wait(struct ps_member *member, const bool *done, uint64_t deadline_ns);

#endif

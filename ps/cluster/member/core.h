/*
 * A member's logic. It does no I/O, reads no clock and never waits: bytes, news of the connection and the time go in;
 * bytes, events, background tasks and the next deadline come out. ps_member_join() drives it with a socket and two
 * threads, and the simulator drives it by hand. The calls of member.h that do not wait work in both cases.
 */
#ifndef PS_MEMBER_CORE_H
#define PS_MEMBER_CORE_H

#include "cluster/launch/plan.h"
#include <sys/queue.h>

/* It uses the @plan's hello, its address (in errors), and its config's timeouts. @options may be NULL. */
struct ps_member *ps_member_new(const struct ps_plan *plan, const struct til_ps_options *options);
/* For a member that ps_member_new() made, ps_member_close() does no more than this. */
void ps_member_free(struct ps_member *member);

/* The connection. One thread makes all of these calls, and the events run inside them. */

/* What the driver has to do about the connection to the scheduler. Look after each tick. */
enum ps_connection_state {
	PS_CONNECTION_WANTED,  /* Dial, and call ps_member_connected() or ps_member_lose(). A new member begins here. */
	PS_CONNECTION_OPEN,    /* Carry bytes both ways. */
	PS_CONNECTION_CLOSING, /* Close it, and call ps_member_lose(). */
	PS_CONNECTION_NONE,    /* Nothing. With replicas, a later tick may want one again. */
};

enum ps_connection_state ps_member_connection(struct ps_member *member);
void ps_member_connected(struct ps_member *member, uint64_t now_ns);
void ps_member_receive(struct ps_member *member, const void *data, size_t bytes, uint64_t now_ns);
/* The connection has ended or could not be made. @error is 0 if either end closed it, or else a negative errno. */
void ps_member_lose(struct ps_member *member, int error, uint64_t now_ns);
/* Runs the timers. Call it after any other call, and again at the time that it returns. */
uint64_t ps_member_tick(struct ps_member *member, uint64_t now_ns);
/* The bytes to send. The caller consumes what it has sent. Any call may add to them. */
struct ps_bytes *ps_member_output(struct ps_member *member);

/* Background tasks. One thread runs them, which may be another. */

#define PS_TASK_AGAIN_NS UINT64_C(1000000)

enum ps_task_result {
	PS_NO_TASK,
	PS_TASK_DONE,
	PS_TASK_UNFINISHED, /* Run it again after PS_TASK_AGAIN_NS. No later task runs meanwhile. */
};

/* Run the next task, with its events. */
enum ps_task_result ps_member_run_task(struct ps_member *member);

/* A member's life. These return 0 once it has come that far, -EINPROGRESS before, or the job's failure. */

/* ps_member_info() is valid. A first connection that fails before the scheduler has answered gives -EAGAIN. */
int ps_member_poll_join(struct ps_member *member);
/* After -EAGAIN: close the connection, and call this to try again. */
void ps_member_join_again(struct ps_member *member);
/* The two halves of ps_member_start(). */
void ps_member_begin_start(struct ps_member *member, const char *endpoint_address,
                           const struct ps_member_events *events);
int ps_member_poll_start(struct ps_member *member);
/* As ps_member_await_end(). */
int ps_member_poll_end(struct ps_member *member);
/* Queue the last message, which tells the scheduler that the connection closes on purpose. No event runs after it. */
void ps_member_say_goodbye(struct ps_member *member);

/* Requests. Each is the first half of the call of member.h that has its name. */

/* The caller's memory. It stays in place from its beginning until ps_member_poll() has given its result. */
struct ps_control_request {
	uint64_t number;      /* Of the reply: a table's id, a seed, or the rank that saved a state. */
	struct ps_bytes body; /* Of the reply, if it has one: a table's spec, or a state. The caller frees it. */

	/* The rest is the member's. */
	TAILQ_ENTRY(ps_control_request) link;
	struct ps_message message;
	struct ps_bytes question; /* With replicas: the message's body, to send it again. */
	uint64_t barrier;         /* With replicas: the barrier's number, or 0 until that is known. */
	uint64_t unsent_since_ns; /* While there is no scheduler; else 0. */
	bool is_listed;
	bool answered;
	int status;
	char why[TIL_ERROR_MAX];
};

void ps_member_begin_open_table(struct ps_member *member, struct ps_control_request *request,
                                const struct ps_table_spec *spec);
void ps_member_begin_drop_table(struct ps_member *member, struct ps_control_request *request, uint32_t id);
/* It asks once. The result is -EAGAIN while the table is being made, and -ENOENT if there is none. */
void ps_member_begin_find_table(struct ps_member *member, struct ps_control_request *request, const char *name);
/* After that request's result was 0: take the table from it, and free its body. */
int ps_member_found_table(struct ps_control_request *request, struct ps_served_table *table);
void ps_member_begin_barrier(struct ps_member *member, struct ps_control_request *request, unsigned roles,
                             unsigned calls, uint64_t timeout_ns);
/* ps_member_checkpoint_begin() and ps_member_checkpoint_wait() in one. */
void ps_member_begin_checkpoint(struct ps_member *member, struct ps_control_request *request);
void ps_member_begin_checkpoint_together(struct ps_member *member, struct ps_control_request *request);
void ps_member_begin_fetch_state(struct ps_member *member, struct ps_control_request *request);
void ps_member_begin_saved_seed(struct ps_member *member, struct ps_control_request *request, const char *table);
void ps_member_begin_leave(struct ps_member *member, struct ps_control_request *request);

/* -EINPROGRESS, or the result of the call that waits, with til_last_error(). A result ends the request. */
int ps_member_poll(struct ps_member *member, struct ps_control_request *request);
/* End a request whose result is no longer wanted. A barrier is withdrawn. */
void ps_member_cancel(struct ps_member *member, struct ps_control_request *request);

#endif

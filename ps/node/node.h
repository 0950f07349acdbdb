/* A process's place in a job: its membership, its loops, and the worker and shards on them. */
#ifndef PS_NODE_H
#define PS_NODE_H

#include "checkpoint/checkpoint.h"
#include "cluster/member/member.h"
#include "node/loop.h"
#include "server/call.h"
#include <errno.h>
#include <stdatomic.h>
#include <tillite/ps_checkpoint.h>

struct ps_service {
	til_ps_handler_fn *handler;
	void *context;
	enum til_ps_handler_kind kind;
	atomic_size_t waiting;
	struct ps_call_queue early; /* Calls that came before the handler. */
};

struct til_ps {
	/* The first has the worker, takes the calls, and its lock covers the rest of this struct. */
	struct ps_loop *loops; /* A scheduler has none. */
	uint32_t loop_count;
	bool forked;
	atomic_bool failed;
	atomic_bool closing;
	struct til_ps_options options;
	const struct ps_membership *info;
	struct til_settings *settings;
	struct ps_member *member;
	struct til_engine *engine;
	struct ps_host *hosts; /* A copy, as the worker uses their names and outlasts the member. */
	bool shows_metrics;

	struct ps_call_queue calls; /* For the handler thread. */
	pthread_t handler_thread;
	bool has_handler_thread;
	struct ps_service services[TIL_PS_MAX_SERVICES];

	pthread_mutex_t snapshots_lock;
	struct ps_snapshot **snapshots; /* By loop. */
	size_t position_bytes;
	uint8_t position[TIL_PS_POSITION_MAX];

	LIST_ENTRY(til_ps) link;
};

/* The loop whose handler this thread is running, with its lock held. */
extern _Thread_local struct ps_loop *ps_handling_loop __attribute__((tls_model("initial-exec")));

int ps_node_refuse(const struct til_ps *ps, unsigned role);

/* 0 if the handle can be used here, by a process that has @role; 0 stands for any. */
static inline int ps_node_check(const struct til_ps *ps, unsigned role)
{
	if (ps && !ps->forked && !ps_handling_loop && (ps->options.roles & role) == role)
		return 0;
	return ps_node_refuse(ps, role);
}

/* Lock the first loop and wait on it. Fails as the job does, and with -ETIMEDOUT and @what after the timeout. */
int ps_node_await(struct til_ps *ps, bool (*ready)(void *context), void *context, const char *what);

/* assemble.c */

/* Open the ports, build the loops and connect. On failure ps_node_dismantle() still applies. */
int ps_node_assemble(struct til_ps *ps);
void ps_node_dismantle(struct til_ps *ps);

/* events.c */

struct ps_member_events ps_node_events(struct til_ps *ps);

/* requests.c: a request is begun, which takes the lock; prepared; and launched with the outcome, which drops it. */

int ps_node_begin(struct til_ps *ps, struct til_ps_request **request);
int ps_node_launch(struct til_ps_request *request, int prepared, const struct til_ps_how *how,
                   struct til_ps_request **handle);

/* Launch it and wait for it. */
int ps_node_run(struct til_ps_request *request, int prepared);

/* handlers.c */

void ps_node_take_call(void *loop, struct ps_call *call);
void ps_node_stop_handlers(struct til_ps *ps);
void ps_node_drop_calls(struct til_ps *ps);

/* checkpoints.c */

void ps_node_add_checkpoint_events(struct ps_member_events *events);
void ps_node_reached_step(void *ps, uint64_t step);
void ps_node_cancel_snapshots(struct til_ps *ps);
void ps_node_free_snapshots(struct til_ps *ps);

/* metrics.c */

void ps_node_report(void *ps, struct til_metrics *metrics);

#endif

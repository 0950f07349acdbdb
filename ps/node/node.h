/* One process's part in a job: its membership, its loops, and the worker and shards that run on them. */
#ifndef PS_NODE_H
#define PS_NODE_H

#include "checkpoint/checkpoint.h"
#include "cluster/member/member.h"
#include "node/endpoint.h"
#include "node/shards.h"
#include "protocol/nanoseconds.h"
#include "server/call.h"
#include <errno.h>
#include <stdatomic.h>
#include <tillite/ps_checkpoint.h>

struct ps_service {
	til_ps_handler_fn *handler;
	void *context;
	enum til_ps_handler_kind kind;
	uint64_t waiting;           /* Calls queued for the handler thread. Any thread may read it. */
	struct ps_call_queue early; /* Calls that came before the handler. */
};

/* The roles that make requests on tables. */
#define PS_CLIENT_ROLES (TIL_PS_WORKER | TIL_PS_READER)

struct til_ps {
	/* The first loop has the worker and takes the calls. Its lock also guards the calls, services and position. */
	struct ps_loop *loops; /* NULL in a process that is only the scheduler. */
	uint32_t loop_count;
	bool forked;
	atomic_bool failed;
	atomic_bool closing;
	struct til_ps_options options;
	const struct ps_membership *info;
	uint32_t shard_count;
	struct ps_node_map map;
	struct til_settings *settings;
	struct ps_member *member;
	struct ps_endpoint endpoint;
	struct til_engine *engine; /* NULL on the verbs transport, and in the simulator. */
	bool compresses;           /* The `compress` setting. */
	bool shows_metrics;
	struct til_metrics_server *scheduler_metrics; /* In a process that is only the scheduler, and has no engine. */
	int metrics_socket;                           /* While joining: as in til_engine_options. */
	pthread_mutex_t metrics_lock; /* Keeps a table from being destroyed while its metrics are read. Taken before the
	                                 map's. */

	struct ps_call_queue calls; /* For the handler thread. */
	pthread_t handler_thread;
	bool has_handler_thread;
	struct ps_service services[TIL_PS_MAX_SERVICES];

	uint32_t checkpoint_order; /* The scheduler's latest order to hold or advance. The first loop's lock guards it.
	                            */
	size_t position_bytes;
	uint8_t position[TIL_PS_POSITION_MAX];
	pthread_t stepping_thread; /* The last to end a step or to attach. */
	bool has_attached;

	pthread_mutex_t save_lock; /* Guards @save and @save_context, and is held while @save runs. */
	til_ps_save_fn *save;
	void *save_context;

	struct ps_served *served; /* NULL unless it hosts shards of a job that serves checkpoints. */

	LIST_ENTRY(til_ps) link;
};

/* Set while this thread runs a TIL_PS_IN_LOOP handler, and so already holds that loop's lock. */
extern _Thread_local struct ps_loop *ps_handling_loop __attribute__((tls_model("initial-exec")));

/* Returns the error that explains why ps_node_check() failed. */
int ps_node_refuse(const struct til_ps *ps, unsigned role);

/* Returns 0 if this thread may use the handle, and the process has one of the roles in @role, or that is 0. */
static inline int ps_node_check(const struct til_ps *ps, unsigned role)
{
	if (ps && !ps->forked && !ps_handling_loop && (!role || ps->options.roles & role))
		return 0;
	return ps_node_refuse(ps, role);
}

/* Poll the first loop until @ready, which runs under its lock. @what names the wait in the error after `timeout`. */
int ps_node_await(struct til_ps *ps, bool (*ready)(void *context), void *context, const char *what);

/* A reader has a worker too: one without a rank among the workers, to which the shards grant only pulls. */
static inline bool ps_node_has_worker(const struct til_ps *ps)
{
	return ps->info->worker_rank >= 0 || ps->info->is_reader;
}

/*
 * assemble.c
 *
 * A node's life, in steps that never wait, so that engine.c and the simulator share them. The caller gives a new node
 * its options, settings, member and endpoint, assembles it, starts the member, and connects the worker if there is one.
 */

struct til_ps *ps_node_new(void);
/* How many lcores the endpoint must have. 0 in a process that is only the scheduler, which needs no endpoint. */
uint32_t ps_node_loops_needed(const struct til_ps *ps);
/* Build and start the loops, and give the @events for the member. Call ps_node_dismantle() even if it fails. */
int ps_node_assemble(struct til_ps *ps, struct ps_member_events *events);
/* Start the worker's connections to the shards. */
int ps_node_connect(struct til_ps *ps);
/* It also closes the member and the endpoint. */
void ps_node_dismantle(struct til_ps *ps);
void ps_node_free(struct til_ps *ps);

/* engine.c */

/* Open the ports, assemble the node and wait until it is connected. Call ps_node_stop() even if it fails. */
int ps_node_start(struct til_ps *ps);
void ps_node_stop(struct til_ps *ps);

/* events.c */

struct ps_member_events ps_node_events(struct til_ps *ps);

/*
 * requests.c
 *
 * ps_node_begin() takes the loop's lock and makes a request. The caller prepares it, and passes the status of that as
 * @prepared to ps_node_launch() or ps_node_run(). Both drop the lock, and discard the request if @prepared is an error.
 */

int ps_node_begin(struct til_ps *ps, struct til_ps_request **request);
int ps_node_launch(struct til_ps_request *request, int prepared, const struct til_ps_how *how,
                   struct til_ps_request **handle);

/* ps_node_begin() for a request on a table, which a reader may make too. */
int ps_node_begin_on(const struct til_ps_table *table, struct til_ps_request **request);

/* Unlike ps_node_launch(), this waits for the request to end. */
int ps_node_run(struct til_ps_request *request, int prepared);

/* handlers.c */

void ps_node_take_call(void *loop, struct ps_call *call);
void ps_node_stop_handlers(struct til_ps *ps);
void ps_node_drop_calls(struct til_ps *ps);

/* checkpoints.c */

void ps_node_add_checkpoint_events(struct ps_member_events *events);
/* Fails if this process hosts shards and could not write them where the scheduler looks for them. */
int ps_node_check_checkpoint_dir(const struct til_ps *ps);
void ps_node_held(void *ps, uint64_t step, const struct ps_round *rounds, size_t count);
void ps_node_reached_step(void *ps, uint64_t step);
void ps_node_cancel_snapshots(struct til_ps *ps);
void ps_node_free_snapshots(struct til_ps *ps);

/* serving.c */

int ps_node_open_serving(struct til_ps *ps, struct ps_member_events *events);
/* Call it with `metrics_lock`. */
void ps_node_report_serving(const struct til_ps *ps, struct til_metrics *metrics);
/* Once no thread or request uses the shards. */
void ps_node_close_serving(struct til_ps *ps);

/* state.c */

/* If the program has attached state, pass it to the scheduler. @is_idle says that no next step is on its way. */
int ps_node_save_state(struct til_ps *ps, bool is_idle);
int ps_node_waiting(void *ps, bool for_checkpoint);

/* metrics.c */

void ps_node_report(void *ps, struct til_metrics *metrics);

#endif

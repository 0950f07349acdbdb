/* One poll loop: the transports, worker and shards that it runs. tillite/progress.h decides which thread polls. */
#ifndef PS_LOOP_H
#define PS_LOOP_H

#include "server/shard.h"
#include "worker/worker.h"
#include <sys/queue.h>
#include <tillite/progress.h>

/* Aligned, so that the lcores of a server share no cache line. */
struct ps_loop {
	/* Its lock guards all that the loop runs, and the last three fields. */
	_Alignas(64) struct til_progress *progress;
	struct til_lcore *lcore; /* NULL on the verbs transport, and in the simulator. */
	struct til_stack *stack; /* NULL on the verbs transport. */
	struct ps_transport *network;
	struct ps_transport *direct;
	struct ps_worker *worker;
	LIST_HEAD(, ps_hosted) shards; /* Without replicas there is at most one. */
	struct til_ps *node;

	uint64_t now_ns;
	unsigned unflushed;          /* Requests posted since the last transmit. */
	const void *callback_thread; /* Identifies the one thread that is running completion callbacks, or NULL. */
};

/* Create the lock and, unless the endpoint has `wake`, the progress thread. The rest of the loop must be built. */
int ps_loop_start(struct ps_loop *loop);
/*
 * Make one pass of a loop that no thread polls. It does no I/O: the caller gives the stack its frames and the time
 * before, and takes its frames afterwards. Returns when the next pass is due if no frame comes.
 */
uint64_t ps_loop_step(struct ps_loop *loop, uint64_t now_ns);

/* The rest are called with the lock held. */

/* Send what has just been posted. The caller is about to wait. */
void ps_loop_flush(struct ps_loop *loop);
/* The same for a caller that will not wait, so that another thread must finish the work. */
void ps_loop_hand_off(struct ps_loop *loop);
/* Have some thread make a pass soon: the caller has changed the worker's state, or is going to block elsewhere. */
void ps_loop_hand_off_now(struct ps_loop *loop);

#endif

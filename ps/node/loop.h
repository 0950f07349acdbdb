/*
 * One poll loop and the threads that take turns to drive it.
 *
 * A thread that waits drives the loop itself, so the latency path has no hand-off. Further waiting threads sleep
 * until something ends. The loop's own thread stands by while the application keeps coming back, and drives whenever
 * it stays away. One lock covers the loop with its stack, worker and shard; it is dropped between passes.
 */
#ifndef PS_LOOP_H
#define PS_LOOP_H

#include "node/standby.h"
#include "server/shard.h"
#include "worker/worker.h"
#include <tillite/engine.h>

struct ps_loop {
	atomic_bool locked;
	atomic_bool driving; /* An application thread is between two passes. */
	atomic_bool standing_by;
	atomic_bool thread_driving; /* The loop's own thread is between two passes. */
	atomic_bool stopping;
	bool started;
	atomic_uint contenders;
	atomic_uint visits;   /* Passes made by application threads. */
	atomic_uint progress; /* A futex, for the followers. */
	unsigned followers;
	unsigned unflushed;       /* Requests posted since the last transmit. */
	const void *calling_back; /* The thread that runs callbacks, one at a time. */
	uint64_t now_ns;
	struct ps_standby standby;

	struct til_lcore *lcore; /* NULL on the verbs transport. */
	struct ps_transport *network;
	struct ps_transport *direct;
	struct ps_worker *worker;
	struct ps_shard *shard;
	void *host;
	pthread_t thread;
};

struct ps_wait {
	bool (*ready)(void *context);
	void *context;
	bool ready_takes_no_lock; /* It is the user's, and runs with the lock dropped. */
	uint64_t wait_ns;
	const struct til_ps_options *interruptible; /* Or NULL. */
};

void ps_loop_lock_contended(struct ps_loop *loop);

static inline void ps_loop_lock(struct ps_loop *loop)
{
	if (atomic_exchange_explicit(&loop->locked, true, memory_order_acquire))
		ps_loop_lock_contended(loop);
}

static inline void ps_loop_unlock(struct ps_loop *loop)
{
	atomic_store_explicit(&loop->locked, false, memory_order_release);
}

int ps_loop_start(struct ps_loop *loop);
/* No application thread may be in the loop. */
void ps_loop_stop(struct ps_loop *loop);

/* The rest are called with the lock held. */

/* Drive or follow until ready. Returns 0, -EAGAIN or -EINTR; only the last sets a sentence. */
int ps_loop_wait(struct ps_loop *loop, const struct ps_wait *wait);
/* Send what has just been posted. The caller is about to wait. */
void ps_loop_flush(struct ps_loop *loop);
/* The same for a caller that will not wait: another thread must see it through. */
void ps_loop_hand_off(struct ps_loop *loop);
/* Have a pass made soon, whoever makes it: the caller has changed something, or is going to block elsewhere. */
void ps_loop_leave_to_thread(struct ps_loop *loop);
/* Something has changed that a waiting thread, or the next pass, must see. */
void ps_loop_notify(struct ps_loop *loop);
/* The same from within a pass, so that only other threads' waits need to hear. */
void ps_loop_notify_waiters(struct ps_loop *loop);

#endif

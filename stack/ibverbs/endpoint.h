/* The process's one engine behind the device tillite0, and its lock. librdmacm uses it too. */
#ifndef TILLITE_IBVERBS_ENDPOINT_H
#define TILLITE_IBVERBS_ENDPOINT_H

#include <infiniband/verbs.h>
#include <tillite/host.h>
#include <tillite/progress.h>
#include <tillite/verbs.h>

/* It lasts until the process ends. A forked child gets a new one, and the inherited one moves no more frames. */
struct til_ibv_endpoint {
	struct til_engine *engine;
	struct til_lcore *lcore;
	struct til_stack *stack;
	struct til_progress *progress;
	/* Optional. Runs with the lock held as the process exits, before the last frames are sent. */
	void (*at_exit)(struct til_ibv_endpoint *endpoint);

	/* The rest is endpoint.c's own, under the lock. */
	int cancel_state;         /* Of the thread that holds the lock. */
	unsigned armed_cqs;       /* While there is one, the program may block at any moment. */
	uint64_t armed_ns;        /* When a completion queue was last armed or notified. */
	uint64_t thread_wakes_ns; /* When the progress thread's sleep ends at the latest. */
};

/* The interface whose address is the GID. Opens no engine. NULL, with errno set and the cause logged, on failure. */
const struct til_interface *til_ibv_interface(void);
/* Opens the engine at the first call. NULL, with errno set and the cause logged, on failure. */
struct til_ibv_endpoint *til_ibv_endpoint(void);

/* The stack's handlers run with this lock held, so they must not call libibverbs. A holder cannot be cancelled. */
void til_ibv_lock(struct til_ibv_endpoint *endpoint);
/* Send what the caller has queued, make sure that some thread sees to the rest, and drop the lock. */
void til_ibv_unlock(struct til_ibv_endpoint *endpoint);

#endif

/*
 * Wakes a sleeping lcore, from any thread of any process that maps its doorbell. It is a futex.
 *
 * The sleeper arms the doorbell, polls its ports once more, and then sleeps. A sender publishes its frames and then
 * rings, which makes a system call only if the lcore is asleep. To keep sending cheap there is no memory fence between
 * those two steps. The sleeper makes up for it: after arming, it waits for longer than a store can stay in the
 * sender's store buffer before its last poll. Every sleep also has a time limit.
 */
#ifndef TILLITE_PORT_DOORBELL_H
#define TILLITE_PORT_DOORBELL_H

#include "base/likely.h"

#include <stdatomic.h>
#include <tillite/base.h>

/* The name of the shared memory that holds an engine's doorbells. */
#define DOORBELLS_NAME "tillite-doorbells"

enum {
	DOORBELL_ARMED = 1,
	DOORBELL_ASLEEP = 2,
	DOORBELL_GENERATION = 4 /* The bits from here up count the rings. */
};

struct doorbell {
	_Alignas(128) _Atomic uint32_t state;
	atomic_int cpu; /* The CPU on which the lcore last waited, or -1. */
};

void doorbell_wake(struct doorbell *doorbell) __attribute__((cold));
/* Sleep until @p until_ns, unless the doorbell has rung since doorbell_arm() gave @p ticket. */
void doorbell_sleep(struct doorbell *doorbell, uint32_t ticket, uint64_t until_ns);

static inline bool doorbell_is_armed(struct doorbell *doorbell)
{
	return atomic_load_explicit(&doorbell->state, memory_order_relaxed) & DOORBELL_ARMED;
}

/* @return A ticket that stands for this moment. It is never zero. */
static inline uint32_t doorbell_arm(struct doorbell *doorbell)
{
	return (atomic_fetch_or(&doorbell->state, DOORBELL_ARMED) | DOORBELL_ARMED) & ~(uint32_t)DOORBELL_ASLEEP;
}

static inline bool doorbell_rang_since(struct doorbell *doorbell, uint32_t ticket)
{
	return (atomic_load(&doorbell->state) & ~(uint32_t)DOORBELL_ASLEEP) != ticket;
}

static inline void doorbell_ring(struct doorbell *doorbell)
{
	atomic_signal_fence(memory_order_seq_cst);
	if (til_unlikely(doorbell_is_armed(doorbell)))
		doorbell_wake(doorbell);
}

#endif

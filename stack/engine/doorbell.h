/*
 * How a sleeping lcore is woken, by any thread of any process that maps its doorbell.
 *
 * The sleeper arms the bell, polls once more and then waits on it; a sender publishes its frames and then rings.
 * Senders use no fence. The sleeper makes up for that by polling for longer after arming than a store stays buffered,
 * and no sleep is unbounded.
 */
#ifndef TILLITE_ENGINE_DOORBELL_H
#define TILLITE_ENGINE_DOORBELL_H

#include <stdatomic.h>
#include <tillite/base.h>

enum {
	DOORBELL_ARMED = 1,
	DOORBELL_ASLEEP = 2,
	DOORBELL_GENERATION = 4
};

struct doorbell {
	_Alignas(128) _Atomic uint32_t state;
	atomic_int cpu; /* Where the lcore last waited, or -1. */
};

void doorbell_wake(struct doorbell *bell) __attribute__((cold));
/* Sleep until @p until_ns, unless the bell has rung since @p ticket. */
void doorbell_sleep(struct doorbell *bell, uint32_t ticket, uint64_t until_ns);

static inline bool doorbell_is_armed(struct doorbell *bell)
{
	return atomic_load_explicit(&bell->state, memory_order_relaxed) & DOORBELL_ARMED;
}

/* @return A ticket, which is never zero. */
static inline uint32_t doorbell_arm(struct doorbell *bell)
{
	return (atomic_fetch_or(&bell->state, DOORBELL_ARMED) | DOORBELL_ARMED) & ~(uint32_t)DOORBELL_ASLEEP;
}

static inline bool doorbell_rang_since(struct doorbell *bell, uint32_t ticket)
{
	return (atomic_load(&bell->state) & ~(uint32_t)DOORBELL_ASLEEP) != ticket;
}

static inline void doorbell_ring(struct doorbell *bell)
{
	atomic_signal_fence(memory_order_seq_cst);
	if (__builtin_expect(doorbell_is_armed(bell), 0))
		doorbell_wake(bell);
}

#endif

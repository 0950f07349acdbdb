/* The monotonic clock, read at the price of the cycle counter. The two are compared every millisecond. */
#ifndef TILLITE_ENGINE_LOOP_CLOCK_H
#define TILLITE_ENGINE_LOOP_CLOCK_H

#include "base/likely.h"
#include "host/cpu.h"

#include <stdatomic.h>
#include <tillite/base.h>

/* Start it at zero. */
struct loop_clock {
	_Atomic uint64_t now; /* The latest reading. It never steps back, and any thread may load it. */
	uint64_t base_cycles; /* The two clocks at the latest comparison. */
	uint64_t base_ns;
	uint64_t trusted_cycles; /* How far past base_cycles the next comparison is due. */
	uint64_t ns_per_cycle;   /* With 32 bits of fraction. */
	uint64_t first_cycles;   /* The two clocks at the first comparison, from which the rate is measured. */
	uint64_t first_ns;
};

uint64_t loop_clock_compare(struct loop_clock *clock) __attribute__((cold));

/* The time, which may be a little before an earlier reading. */
static inline uint64_t loop_clock_read(struct loop_clock *clock)
{
	uint64_t cycles = cpu_cycles() - clock->base_cycles;

	return til_unlikely(cycles >= clock->trusted_cycles) ? loop_clock_compare(clock)
	                                                     : clock->base_ns + (cycles * clock->ns_per_cycle >> 32);
}

static inline void loop_clock_update(struct loop_clock *clock)
{
	uint64_t now = loop_clock_read(clock);

	if (til_likely(now > atomic_load_explicit(&clock->now, memory_order_relaxed)))
		atomic_store_explicit(&clock->now, now, memory_order_relaxed);
}

#endif

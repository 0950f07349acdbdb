/* The monotonic clock at the price of the cycle counter, which it is compared with every millisecond. */
#ifndef TILLITE_ENGINE_LOOP_CLOCK_H
#define TILLITE_ENGINE_LOOP_CLOCK_H

#include <rte_cycles.h>
#include <tillite/base.h>

/* Start it at zero. */
struct loop_clock {
	uint64_t base_cycles;
	uint64_t base_ns;
	uint64_t trusted_cycles;
	uint64_t ns_per_cycle; /* With 32 bits of fraction. */
	uint64_t first_cycles;
	uint64_t first_ns;
};

uint64_t loop_clock_compare(struct loop_clock *clock) __attribute__((cold));

/* It may step back by some nanoseconds at a comparison. */
static inline uint64_t loop_clock_read(struct loop_clock *clock)
{
	uint64_t cycles = rte_rdtsc() - clock->base_cycles;

	if (__builtin_expect(cycles >= clock->trusted_cycles, 0))
		return loop_clock_compare(clock);
	return clock->base_ns + (cycles * clock->ns_per_cycle >> 32);
}

#endif

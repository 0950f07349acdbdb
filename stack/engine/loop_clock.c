#include "engine/loop_clock.h"

enum {
	TRUSTED_NS = 1000000,           /* Between comparisons. Longer is cheaper, but lets the clocks drift apart. */
	SHORTEST_BASELINE_NS = 2000000, /* Over less time than this, the counter's rate cannot be measured well. */
	LONGEST_READING_NS = 2000
};

uint64_t loop_clock_compare(struct loop_clock *clock)
{
	uint64_t before = til_clock_ns();
	uint64_t cycles = cpu_cycles();
	uint64_t now = til_clock_ns();

	clock->trusted_cycles = 0;
	if (now - before > LONGEST_READING_NS)
		return now; /* Interrupted, so the two readings do not belong together. */
	if (!clock->first_ns || cycles <= clock->first_cycles) {
		clock->first_ns = now;
		clock->first_cycles = cycles;
	}
	if (now - clock->first_ns < SHORTEST_BASELINE_NS)
		return now;

	double ns_per_cycle = (double)(now - clock->first_ns) / (double)(cycles - clock->first_cycles);

	clock->base_ns = now;
	clock->base_cycles = cycles;
	clock->ns_per_cycle = (uint64_t)(ns_per_cycle * 0x1p32);
	clock->trusted_cycles = (uint64_t)(TRUSTED_NS / ns_per_cycle);
	return now;
}

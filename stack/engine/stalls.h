/* How long an lcore's passes take, and the gaps between them in which it wanted to poll and did not run. */
#ifndef TILLITE_ENGINE_STALLS_H
#define TILLITE_ENGINE_STALLS_H

#include <stdatomic.h>
#include <tillite/metrics.h>

/* The longest duration in one period of the clock, and what it was spent on. */
struct longest_stall {
	_Atomic uint64_t period;
	_Atomic uint64_t duration_ns;
	const char *_Atomic activity;
};

struct durations {
	struct longest_stall longest[2]; /* Of even and odd periods. */
	struct til_histogram histogram;
};

struct lcore_stalls {
	/* What a gap before the next pass is due to. NULL if it is no stall: the lcore slept, or its caller left. */
	const char *_Atomic gap_activity;
	uint64_t ran_until_ns;
	struct durations passes;
	struct durations gaps;
};

void stalls_report(const struct lcore_stalls *stalls, const char *lcore, struct til_metrics *metrics);

#endif

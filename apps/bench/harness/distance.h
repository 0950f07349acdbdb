/* How far apart the two cores are, judged from a cache line's round trips between them. */
#ifndef BENCH_DISTANCE_H
#define BENCH_DISTANCE_H

#include <stdbool.h>

#define DISTANCE_LONGEST_NS 2000

enum distance {
	NEAR,
	FAR,
	/* Two threads of one core, or a round during which the cores moved. */
	UNCLEAR
};

/* A histogram of the round trips seen. Zero it, then set @on_amd. */
struct round_trips {
	/* On AMD a fixed threshold is used: cores either share an L3 cache or are several times slower. */
	bool on_amd;
	unsigned counts[DISTANCE_LONGEST_NS + 1]; /* By nanoseconds. */
};

void distance_note(struct round_trips *seen, double round_trip_ns);
/* Except on AMD, a round trip is judged against those seen so far, so the answer may change later. */
enum distance distance_of_trip(const struct round_trips *seen, double round_trip_ns);

#endif

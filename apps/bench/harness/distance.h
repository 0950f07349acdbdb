/* How far apart the two cores are, judged from a cache line's round trips between them. */
#ifndef BENCH_DISTANCE_H
#define BENCH_DISTANCE_H

#include <stdbool.h>

#define DISTANCE_LONGEST_NS 2000

enum distance {
	NEAR,
	FAR,
	/* Two threads of one core, or a round during which the cores moved. */
	NEITHER
};

/* Start it at zero, but for the first member. */
struct round_trips {
	/* AMD's cores either share an L3 or pay several times as much, so even a run that is far throughout shows. */
	bool on_amd;
	unsigned counts[DISTANCE_LONGEST_NS + 1]; /* By nanoseconds. */
};

void distance_note(struct round_trips *seen, double round_trip_ns);
/* The verdict on a round trip may change as more are seen. */
enum distance distance_of_trip(const struct round_trips *seen, double round_trip_ns);

#endif

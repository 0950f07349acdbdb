/* How workers tell each other, through the scheduler, which sync rounds must end before a checkpoint is cut. */
#ifndef PS_ROUND_H
#define PS_ROUND_H

#include <stdint.h>
#include <string.h>

/* Control messages carry arrays of these as they lie in memory, which is little-endian. */
struct ps_round {
	uint64_t table;
	uint64_t number; /* Counted from 1 since the job started. */
};

/* @rounds may be unaligned. */
static inline struct ps_round ps_round_at(const void *rounds, size_t index)
{
	struct ps_round round;

	memcpy(&round, (const char *)rounds + index * sizeof(round), sizeof(round));
	return round;
}

#endif

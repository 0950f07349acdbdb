/* SplitMix64: seeded, so that a simulation repeats. It keeps keys from being reused, not from being predicted. */
#ifndef TIL_CORE_RANDOM_H
#define TIL_CORE_RANDOM_H

#include <stdint.h>

static inline uint64_t til_random(uint64_t *state)
{
	uint64_t z = *state += UINT64_C(0x9e3779b97f4a7c15);

	z = (z ^ (z >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
	z = (z ^ (z >> 27)) * UINT64_C(0x94d049bb133111eb);
	return z ^ (z >> 31);
}

#endif

/*
 * Whether a `local` link's large payloads are stored through the cache or straight to memory.
 *
 * Between cores that share a cache the first is quicker. Between those that do not, taking each line back from the
 * reader makes it several times slower. Threads and virtual cores move, so the sender times both as it goes.
 */
#ifndef TILLITE_ENGINE_CACHE_BYPASS_H
#define TILLITE_ENGINE_CACHE_BYPASS_H

#include <tillite/base.h>

enum {
	CACHE_BYPASS_TIMED_FRAMES = 8,
	CACHE_BYPASS_TIMED_BYTES = 28 << 10,
};

/* Start it at zero. */
struct cache_bypass {
	bool on; /* For the next burst. */
	uint32_t bursts;
	uint64_t claimed_at;  /* In cycles; 0 if the burst is not timed. */
	uint64_t costs[2][2]; /* Cycles per KiB of the latest two bursts, without and with it. */
};

/* A burst of at least CACHE_BYPASS_TIMED_BYTES took @p cycles to build. */
void cache_bypass_note(struct cache_bypass *bypass, uint64_t cycles, uint64_t bytes);

#endif

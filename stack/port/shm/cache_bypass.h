/*
 * Chooses whether a shared-memory link's large payloads are written with ordinary or with non-temporal stores.
 *
 * Ordinary stores are quicker when sender and receiver share a cache. When they do not, each cache line must first be
 * taken back from the receiver's cache, which is several times slower than writing straight to memory. Threads and
 * virtual CPUs move, so the sender times its bursts, and now and then tries the way that it is not using.
 */
#ifndef TILLITE_PORT_SHM_CACHE_BYPASS_H
#define TILLITE_PORT_SHM_CACHE_BYPASS_H

#include <tillite/base.h>

/* Smaller bursts are too quick to time. */
enum {
	CACHE_BYPASS_TIMED_FRAMES = 8,
	CACHE_BYPASS_TIMED_BYTES = 28 << 10,
};

/* Start it at zero. */
struct cache_bypass {
	bool on; /* The next burst uses non-temporal stores. */
	uint32_t bursts;
	uint64_t claimed_at;  /* In cycles; 0 if the burst is not timed. */
	uint64_t costs[2][2]; /* Cycles per KiB of the latest two bursts, with `on` false and true. */
};

/* A burst of at least CACHE_BYPASS_TIMED_BYTES took @p cycles to build. */
void cache_bypass_note(struct cache_bypass *bypass, uint64_t cycles, uint64_t bytes);

#endif

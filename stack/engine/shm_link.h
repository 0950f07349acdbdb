/*
 * The shared memory of a `local` link.
 *
 * Each lcore of each end has buffers that only it writes, and to each lcore of the other end a ring of descriptors
 * that name them. Frames are built and read in place. The memory holds no pointer and no lock, and every number read
 * from it is bounded before use, so an end that dies or stops at any instruction leaves the other unharmed.
 */
#ifndef TILLITE_ENGINE_SHM_LINK_H
#define TILLITE_ENGINE_SHM_LINK_H

#include "engine/cache_bypass.h"
#include "engine/doorbell.h"

#include <tillite/raw.h>

enum {
	SHM_LAYOUT_VERSION = 1,
	SHM_SLOTS = 128,
	SHM_FRAME_AT = 64 - TIL_RAW_ALIGNED_AT,
	SHM_SLOT_BYTES = 67 * 64, /* An odd number of cache lines spreads the headers over the cache's sets. */
};

_Static_assert(SHM_FRAME_AT + TIL_MAX_FRAME <= SHM_SLOT_BYTES, "a slot holds the largest frame");

struct shm_ring {
	/* From the top: the frame's position in the ring, counted from 1, in 32 bits; its slot; its length. */
	_Alignas(128) _Atomic uint64_t descriptors[SHM_SLOTS];
	_Alignas(128) _Atomic uint32_t consumed;
	atomic_bool starved; /* The sender waits for a slot, and wants its doorbell rung. */
};

/* What one lcore has to do with one lcore of the peer. */
struct shm_pair {
	struct shm_ring *in;
	uint8_t *in_slots;
	uint32_t received;
	uint32_t released;
	struct shm_ring *out;
	uint32_t sent;
	uint32_t known_consumed;
	struct doorbell *bell;
};

/* One lcore's view of a link, in private memory. */
struct shm_lane {
	uint8_t *slots;
	uint32_t head; /* Slots from tail up to head hold frames that the peer may still read. */
	uint32_t tail;
	unsigned pair_count;
	bool is_loop;
	bool was_accepted;
	struct cache_bypass bypass;
	struct {
		uint32_t position;
		uint32_t pair;
	} holders[SHM_SLOTS];
	struct shm_pair pairs[];
};

enum shm_end {
	SHM_ACCEPTOR,
	SHM_CONNECTOR,
	SHM_LOOP
};

struct shm_link {
	void *memory;
	size_t size;
	struct doorbell *peer_bells;
	unsigned lcores;
	unsigned peer_lcores;
	struct shm_lane *lanes[TIL_MAX_LCORES];
};

size_t shm_link_size(unsigned lcores, unsigned peer_lcores);
/* Map the link's memory and the peer's doorbells. The descriptors stay the caller's. */
int shm_link_open(struct shm_link *link, enum shm_end end, unsigned lcores, unsigned peer_lcores, int memory_fd,
                  int peer_bells_fd);
void shm_link_close(struct shm_link *link);

#endif

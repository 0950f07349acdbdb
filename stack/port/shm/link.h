/*
 * The shared memory of one link between two processes.
 *
 * Each lcore of each end owns SHM_SLOTS frame buffers, which only it writes. To each lcore of the other end it has a
 * ring of descriptors that name those slots. Frames are built and read in place. The memory holds no pointer and no
 * lock, and every number read from it is bounded before use, so an end that dies or stops at any instruction leaves
 * the other unharmed.
 */
#ifndef TILLITE_PORT_SHM_LINK_H
#define TILLITE_PORT_SHM_LINK_H

#include "port/port.h"
#include "port/shm/cache_bypass.h"

enum {
	SHM_LAYOUT_VERSION = 2,
	SHM_SLOTS = 128,
	SHM_SLOT_BYTES = 67 * 64, /* An odd number of cache lines spreads the headers over the cache's sets. */
};

_Static_assert(PORT_FRAME_OFFSET + TIL_MAX_FRAME <= SHM_SLOT_BYTES, "a slot holds the largest frame");

struct shm_ring {
	/* Bits 32-63: the frame's sequence number, from 1, which marks it as new. Bits 16-31: slot. 0-15: length. */
	_Alignas(128) _Atomic uint64_t descriptors[SHM_SLOTS];
	_Alignas(128) _Atomic uint32_t consumed; /* The receiver has finished with this many frames. */
	atomic_bool starved;                     /* The sender waits for a slot, and wants its doorbell rung. */
};

/* The two rings between one lcore and one lcore of the peer. */
struct shm_pair {
	struct shm_ring *in;
	uint8_t *in_slots;
	uint32_t received;
	uint32_t released;
	struct shm_ring *out;
	uint32_t sent;
	uint32_t known_consumed;
	struct doorbell *doorbell;
};

/* One lcore's view of a link, in private memory. */
struct shm_view {
	uint8_t *slots;
	uint32_t head; /* Slots from tail up to head hold frames that the peer may still read. */
	uint32_t tail;
	unsigned pair_count;
	bool is_loopback; /* The endpoint is its own peer. */
	bool was_accepted;
	struct cache_bypass bypass;
	/* For each slot in use, the ring and the sequence number that it was sent with. */
	struct {
		uint32_t position;
		uint32_t pair;
	} in_flight[SHM_SLOTS];
	struct shm_pair pairs[];
};

enum shm_end {
	SHM_ACCEPTOR,
	SHM_CONNECTOR,
	SHM_LOOPBACK
};

struct shm_link {
	void *memory;
	size_t size;
	struct doorbell *peer_doorbells;
	unsigned lcores;
	unsigned peer_lcores;
	struct shm_view *views[TIL_MAX_LCORES];
};

size_t shm_link_size(unsigned lcores, unsigned peer_lcores);
/* Map the link's memory and the peer's doorbells. The descriptors stay the caller's. */
int shm_link_open(struct shm_link *link, enum shm_end end, unsigned lcores, unsigned peer_lcores, int memory_fd,
                  int peer_doorbells_fd);
void shm_link_close(struct shm_link *link);

#endif

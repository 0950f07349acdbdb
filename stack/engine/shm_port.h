/*
 * The DPDK port behind all of an engine's `local` links: a small switch, with a queue per lcore.
 *
 * Its mbufs point into the links' shared memory and belong to the queue, not to a pool. Those of rte_eth_rx_burst()
 * are lent until the next burst. Those for rte_eth_tx_burst() point at buffers from shm_queue_claim().
 */
#ifndef TILLITE_ENGINE_SHM_PORT_H
#define TILLITE_ENGINE_SHM_PORT_H

#include "engine/shm_link.h"

#include <rte_cycles.h>
#include <rte_mbuf.h>

enum {
	SHM_BURST = TIL_RAW_BURST
};

static inline uint64_t link_bit(unsigned link)
{
	return UINT64_C(1) << link;
}

struct shm_queue {
	uint64_t attached;
	uint64_t hot;  /* Links that are polled in every burst. The others take turns. */
	uint64_t seen; /* Links that have had a frame since `hot` was last set. */
	uint64_t lent;
	unsigned bursts;
	unsigned first_hot;
	unsigned first_cold;
	atomic_int peer_cpu; /* Where the latest frame's receiver waits, or -1. */
	struct doorbell *bell;
	struct shm_lane *lanes[TIL_MAX_LINKS];
	struct rte_mbuf *tx[SHM_BURST];
	struct rte_mbuf rx_mbufs[SHM_BURST];
	struct rte_mbuf tx_mbufs[SHM_BURST];
};

struct shm_port {
	bool is_open;
	uint16_t id;
	struct rte_mempool *pool; /* For frames that must outlive their burst. */
	void *queues[TIL_MAX_LCORES];
};

/* An mbuf's link and, to send, its lcore at the peer. */
#define SHM_MBUF_LINK(mbuf) ((mbuf)->hash.fdir.hi)
#define SHM_MBUF_PEER_LCORE(mbuf) ((mbuf)->hash.fdir.lo)

void shm_queue_init(struct shm_queue *queue, struct doorbell *bell);
/* The first @p count of port->queues are set. Call both with eal_lock(). */
int shm_port_open(struct shm_port *port, unsigned count);
void shm_port_close(struct shm_port *port);

void shm_queue_attach(struct shm_queue *queue, unsigned link, struct shm_lane *lane);
void shm_queue_detach(struct shm_queue *queue, unsigned link);
/* Whether frames wait on @p link. The next burst then begins with them. */
bool shm_queue_prefer(struct shm_queue *queue, unsigned link);
void shm_lane_reclaim(struct shm_lane *lane);

static inline uint8_t *shm_frame(uint8_t *slots, uint32_t slot)
{
	return slots + (size_t)(slot % SHM_SLOTS) * SHM_SLOT_BYTES + SHM_FRAME_AT;
}

/* Point up to @p n frames at the link's next free buffers. The same ones come again until they are sent. */
static inline unsigned shm_queue_claim(struct shm_queue *queue, unsigned link, struct til_frame *frames, unsigned n)
{
	struct shm_lane *lane = queue->lanes[link];

	if (SHM_SLOTS - (lane->head - lane->tail) < n) {
		shm_lane_reclaim(lane);
		n = RTE_MIN(n, SHM_SLOTS - (lane->head - lane->tail));
	}

	uint8_t *slots = lane->slots;
	uint32_t head = lane->head;

	lane->bypass.claimed_at = n >= CACHE_BYPASS_TIMED_FRAMES ? rte_rdtsc() : 0;
	for (unsigned i = 0; i < n; i++)
		frames[i] = (struct til_frame){.data = shm_frame(slots, head + i)};
	return n;
}

#endif

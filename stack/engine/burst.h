/* One burst to or from an lcore's ports, whether for the stack or raw. */
#ifndef TILLITE_ENGINE_BURST_H
#define TILLITE_ENGINE_BURST_H

#include "core/frame.h"
#include "engine/state.h"

static inline struct til_frame frame_of(const struct rte_mbuf *mbuf)
{
	return (struct til_frame){.data = rte_pktmbuf_mtod(mbuf, uint8_t *), .length = mbuf->data_len};
}

/* Read the clock and the news. @return Whether the lcore may be used. */
static inline bool burst_begin(struct til_lcore *lcore)
{
	uint64_t now = loop_clock_read(&lcore->clock);

	if (likely(now > atomic_load_explicit(&lcore->now, memory_order_relaxed)))
		atomic_store_explicit(&lcore->now, now, memory_order_relaxed);
	return likely(!atomic_load_explicit(&lcore->attention, memory_order_relaxed)) || lcore_attend(lcore);
}

static inline unsigned burst_receive(uint16_t port, uint16_t queue, struct rte_mbuf **mbufs, struct til_frame *frames,
                                     unsigned limit, struct traffic *traffic)
{
	unsigned n = rte_eth_rx_burst(port, queue, mbufs, (uint16_t)limit);

	for (unsigned i = 0; i < n; i++) {
		frames[i] = frame_of(mbufs[i]);
		traffic->bytes += frames[i].length;
	}
	traffic->packets += n;
	return n;
}

static inline unsigned burst_claim(struct til_lcore *lcore, unsigned link, struct til_frame *frames, unsigned n)
{
	if (lcore->local.attached & link_bit(link))
		return shm_queue_claim(&lcore->local, link, frames, n);
	return link < lcore->wire_count ? wire_queue_claim(lcore->wires[link], frames, n) : 0;
}

static inline void burst_send(struct til_lcore *lcore, unsigned link, const struct til_frame *frames, unsigned n)
{
	struct traffic *traffic = &lcore->local_counters.tx;

	if (link < lcore->wire_count) {
		traffic = &lcore->wire_counters[link].tx;
		if (wire_queue_send(lcore->wires[link], frames, n))
			lcore->wires_blocked |= link_bit(link);
	} else {
		for (unsigned i = 0; i < n; i++) {
			struct rte_mbuf *mbuf = &lcore->local.tx_mbufs[i];

			mbuf->buf_addr = frames[i].data;
			mbuf->pkt_len = mbuf->data_len = frames[i].length;
			SHM_MBUF_LINK(mbuf) = link;
			SHM_MBUF_PEER_LCORE(mbuf) = frames[i].owner;
		}
		rte_eth_tx_burst(lcore->local_port, lcore->index, lcore->local.tx, (uint16_t)n);
	}
	for (unsigned i = 0; i < n; i++)
		traffic->bytes += til_frame_wire_length(&frames[i]);
	traffic->packets += n;
}

static inline void burst_flush(struct til_lcore *lcore)
{
	for (uint64_t blocked = lcore->wires_blocked; unlikely(blocked); blocked &= blocked - 1) {
		unsigned link = (unsigned)__builtin_ctzll(blocked);

		if (!wire_queue_flush(lcore->wires[link]))
			lcore->wires_blocked &= ~link_bit(link);
	}
}

#endif

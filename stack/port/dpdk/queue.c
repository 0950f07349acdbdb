/* The data path of a DPDK port. */
#include "port/dpdk/zero_copy.h"

#include <assert.h>

enum {
	FRAME_AT = RTE_PKTMBUF_HEADROOM + PORT_FRAME_OFFSET
};

unsigned dpdk_queue_receive(struct port_queue *base, struct til_frame *frames, uint8_t *links, unsigned n)
{
	struct dpdk_queue *queue = (struct dpdk_queue *)base;

	if (queue->lent)
		rte_pktmbuf_free_bulk(queue->rx, queue->lent);
	queue->lent =
	        queue->receives ? rte_eth_rx_burst(queue->port_id, (uint16_t)base->lcore, queue->rx, (uint16_t)n) : 0;
	for (unsigned i = 0; i < queue->lent; i++) {
		frames[i] = (struct til_frame){rte_pktmbuf_mtod(queue->rx[i], uint8_t *), queue->rx[i]->data_len};
		links[i] = (uint8_t)base->port->first_link;
		rte_prefetch0(frames[i].data);
	}
	return queue->lent;
}

static void forget_first(struct dpdk_queue *queue, unsigned n)
{
	queue->unsent -= n;
	queue->held -= n;
	memmove(queue->tx, queue->tx + n, queue->held * sizeof(*queue->tx));
}

bool dpdk_queue_flush(struct port_queue *base)
{
	struct dpdk_queue *queue = (struct dpdk_queue *)base;

	if (queue->tx_lock && !rte_spinlock_trylock(queue->tx_lock))
		return true;
	forget_first(queue, rte_eth_tx_burst(queue->port_id, queue->tx_index, queue->tx, (uint16_t)queue->unsent));
	if (queue->tx_lock)
		rte_spinlock_unlock(queue->tx_lock);
	return queue->unsent;
}

unsigned dpdk_queue_claim(struct port_queue *base, unsigned link, struct til_frame *frames, unsigned n)
{
	struct dpdk_queue *queue = (struct dpdk_queue *)base;

	(void)link;
	if (queue->unsent)
		return 0;
	if (queue->held < n && rte_pktmbuf_alloc_bulk(queue->pool, queue->tx + queue->held, n - queue->held) == 0)
		queue->held = n;
	n = RTE_MIN(n, queue->held);
	for (unsigned i = 0; i < n; i++)
		frames[i] = (struct til_frame){.data = (uint8_t *)queue->tx[i]->buf_addr + FRAME_AT};
	return n;
}

bool dpdk_queue_send(struct port_queue *base, unsigned link, const struct til_frame *frames, unsigned n)
{
	struct dpdk_queue *queue = (struct dpdk_queue *)base;

	(void)link;
	assert(!queue->unsent && n <= queue->held);
	for (unsigned i = 0; i < n; i++) {
		struct rte_mbuf *mbuf = queue->tx[i];

		mbuf->data_off = FRAME_AT;
		if (frames[i].external_length)
			zero_copy_chain(base, mbuf, &frames[i]);
		else
			mbuf->pkt_len = mbuf->data_len = port_pad(&frames[i]);
	}
	queue->unsent = n;
	return dpdk_queue_flush(base);
}

void dpdk_queue_detach(struct port_queue *base, unsigned link, char why[TIL_ERROR_MAX])
{
	struct dpdk_queue *queue = (struct dpdk_queue *)base;

	(void)link, (void)why;
	til_counter_add(&base->tx_dropped, queue->unsent);
	rte_pktmbuf_free_bulk(queue->tx, queue->unsent);
	forget_first(queue, queue->unsent);
}

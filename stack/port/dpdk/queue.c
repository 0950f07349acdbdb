/* The data path of a DPDK port. */
#include "port/dpdk/zero_copy.h"
#include "wire/headers.h"

#include <assert.h>
#include <poll.h>

enum {
	FRAME_AT = RTE_PKTMBUF_HEADROOM + PORT_FRAME_OFFSET,
	SMALLEST_RX_BURST = 8, /* Vector receive paths round a request down to a multiple of four or eight. */
};

/*
 * A thread that is about to sleep arms the doorbell and makes one more pass, so that pass arms the interrupt before it
 * polls. An interrupt fires once and rings the doorbell, which changes the ticket.
 */
static __rte_noinline void arm_interrupt(struct dpdk_queue *queue)
{
	if (queue->base.wake_fd < 0 || !doorbell_rang_since(queue->doorbell, queue->armed_ticket))
		return;
	queue->armed_ticket = queue->doorbell->state & ~(uint32_t)DOORBELL_ASLEEP;
	/* Disabling reads the event. With none to read it fails, and DPDK then makes a slow check for removal. */
	if (poll(&(struct pollfd){queue->base.wake_fd, POLLIN}, 1, 0) > 0)
		rte_eth_dev_rx_intr_disable(queue->port_id, (uint16_t)queue->base.lcore);
	rte_eth_dev_rx_intr_enable(queue->port_id, (uint16_t)queue->base.lcore);
}

static unsigned rx_burst(struct dpdk_queue *queue, unsigned n)
{
	if (!queue->receives)
		return 0;
	if (til_unlikely(doorbell_is_armed(queue->doorbell)))
		arm_interrupt(queue);
	return rte_eth_rx_burst(queue->port_id, (uint16_t)queue->base.lcore, queue->rx, (uint16_t)n);
}

static __rte_noinline unsigned take_from_stash(struct dpdk_queue *queue, unsigned n)
{
	memmove(queue->rx, queue->rx + queue->lent, queue->stashed * sizeof(*queue->rx));
	if (!queue->stashed && n)
		queue->stashed = rx_burst(queue, SMALLEST_RX_BURST);
	n = RTE_MIN(n, queue->stashed);
	queue->stashed -= n;
	return n;
}

unsigned dpdk_queue_receive(struct port_queue *base, struct til_frame *frames, uint8_t *links, unsigned n)
{
	struct dpdk_queue *queue = (struct dpdk_queue *)base;

	if (queue->lent)
		rte_pktmbuf_free_bulk(queue->rx, queue->lent);
	if (til_unlikely(queue->stashed || n < SMALLEST_RX_BURST))
		queue->lent = take_from_stash(queue, n);
	else
		queue->lent = rx_burst(queue, n);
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

static size_t udp_offset(const struct port *port)
{
	bool ipv4 = til_address_is_ipv4(&port->config->endpoint->address);

	return sizeof(struct til_ethernet) + (port->link_options.vlan ? sizeof(struct til_vlan) : 0) +
	       (ipv4 ? sizeof(struct til_ipv4) : sizeof(struct til_ipv6));
}

/*
 * A connection keeps to one member, and so in order. The member follows from the sum of both ends' last address bytes,
 * UDP ports and lcores. Those tend to count up, so even two connections spread, as they might not by a hash.
 */
static __rte_noinline bool flush_to_members(struct dpdk_queue *queue)
{
	struct rte_mbuf *bursts[DPDK_MAX_BOND_MEMBERS][PORT_BURST];
	uint16_t counts[DPDK_MAX_BOND_MEMBERS] = {0};
	const struct til_address *self = &queue->base.port->config->endpoint->address;
	unsigned own = self->ip[15] + self->udp_port + queue->base.lcore;
	size_t udp_at = udp_offset(queue->base.port);
	unsigned taken = queue->unsent;

	for (unsigned i = 0; i < queue->unsent; i++) {
		const struct til_udp *udp = rte_pktmbuf_mtod_offset(queue->tx[i], const struct til_udp *, udp_at);
		unsigned peer = ((const uint8_t *)udp)[-1] + be16toh(udp->destination_port) +
		                be16toh(udp->source_port) % TIL_MAX_LCORES;
		unsigned member = (own + peer) % queue->tx_count;

		bursts[member][counts[member]++] = queue->tx[i];
	}
	for (uint16_t member = 0; member < queue->tx_count; member++) {
		uint16_t sent =
		        rte_eth_tx_burst(queue->port_id, queue->tx_index + member, bursts[member], counts[member]);

		taken -= counts[member] - sent;
		memcpy(queue->tx + taken, bursts[member] + sent, (counts[member] - sent) * sizeof(*queue->tx));
	}
	forget_first(queue, taken);
	return queue->unsent;
}

bool dpdk_queue_flush(struct port_queue *base)
{
	struct dpdk_queue *queue = (struct dpdk_queue *)base;

	if (queue->tx_count > 1)
		return flush_to_members(queue);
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
	queue->receives &= !port_failure(base->port);
	til_counter_add(&base->tx_dropped, queue->unsent);
	rte_pktmbuf_free_bulk(queue->tx, queue->unsent);
	forget_first(queue, queue->unsent);
}

#include "port/dpdk/port.h"
#include "port/dpdk/zero_copy.h"

#include <errno.h>
#include <stdlib.h>

enum {
	DESCRIPTORS = 1024,
	/* A queue's pool fills both of its rings, with some over for the bursts in hand and the driver's own stock. */
	POOL_BUFFERS = 2 * DESCRIPTORS + 640,
	FRAME_OVERHEAD = RTE_ETHER_HDR_LEN + RTE_ETHER_CRC_LEN + 2 * RTE_VLAN_HLEN,
	SMALLEST_BUFFER = 68 * RTE_CACHE_LINE_MIN_SIZE, /* Holds TIL_MAX_FRAME at PORT_FRAME_OFFSET. */
};

static struct dpdk_queue *queue_of(const struct dpdk_port *port, unsigned lcore)
{
	return (struct dpdk_queue *)port->base.queues[lcore];
}

/* Each frame fits one buffer, as vector receive paths need. */
static unsigned data_room(unsigned mtu)
{
	return RTE_PKTMBUF_HEADROOM + RTE_MAX(mtu + FRAME_OVERHEAD, (unsigned)SMALLEST_BUFFER);
}

uint64_t dpdk_buffer_bytes(unsigned configured_mtu, unsigned lcores)
{
	return (uint64_t)lcores * POOL_BUFFERS * (data_room(configured_mtu) + 2 * sizeof(struct rte_mbuf));
}

static int failed(const struct dpdk_port *port, const char *step, int status)
{
	return til_fail(status, "cannot %s port %s: %s", step, port->base.name, eal_reason(status));
}

static struct rte_eth_conf choose_configuration(struct dpdk_port *port, const struct rte_eth_dev_info *info)
{
	struct rte_eth_conf configuration = {.rxmode.mtu = port->configured_mtu};
	uint64_t hashed = info->flow_type_rss_offloads & (RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP);

	port->base.can.zero_copy = port->zero_copy && info->tx_offload_capa & RTE_ETH_TX_OFFLOAD_MULTI_SEGS;
	/* Fast free needs plain mbufs of one pool, but a queue that lcores share sees several pools. */
	if (port->base.can.zero_copy)
		configuration.txmode.offloads = RTE_ETH_TX_OFFLOAD_MULTI_SEGS;
	else if (info->max_tx_queues >= port->base.config->lcores)
		configuration.txmode.offloads = info->tx_offload_capa & RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE;
	if (port->wants_rss && port->rx_queues > 1 && hashed) {
		configuration.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
		configuration.rx_adv_conf.rss_conf.rss_hf = hashed;
	}
	return configuration;
}

static int create_pools(struct dpdk_port *port, uint16_t tx_queues)
{
	for (unsigned lcore = 0; lcore < port->base.config->lcores; lcore++) {
		struct dpdk_queue *queue = queue_of(port, lcore);

		queue->port_id = port->id;
		queue->receives = lcore < port->rx_queues;
		queue->tx_index = (uint16_t)(lcore % tx_queues);
		if (tx_queues < port->base.config->lcores)
			queue->tx_lock = &queue_of(port, queue->tx_index)->own_tx_lock;
		queue->pool =
		        eal_create_pool(POOL_BUFFERS, data_room(port->configured_mtu), rte_eth_dev_socket_id(port->id));
		if (!queue->pool)
			return -ENOMEM;
	}
	return 0;
}

int dpdk_port_start(struct dpdk_port *port)
{
	unsigned lcores = port->base.config->lcores, node = (unsigned)rte_eth_dev_socket_id(port->id);
	struct rte_eth_dev_info info;
	int status = rte_eth_dev_info_get(port->id, &info);

	if (status || !info.max_rx_queues || !info.max_tx_queues)
		return failed(port, "query", status ? status : -ENODEV);
	port->rx_queues = (uint16_t)RTE_MIN(lcores, info.max_rx_queues);

	struct rte_eth_conf configuration = choose_configuration(port, &info);
	uint16_t tx_queues = (uint16_t)RTE_MIN(lcores, info.max_tx_queues);
	/* A chain is three buffers, and a full transmit ring must not rob the receive ring of the pool they share. */
	uint16_t rx_depth = DESCRIPTORS, tx_depth = DESCRIPTORS / (port->base.can.zero_copy ? 4 : 1);

	if ((status = create_pools(port, tx_queues)))
		return status;
	if ((status = rte_eth_dev_configure(port->id, port->rx_queues, tx_queues, &configuration)) ||
	    (status = rte_eth_dev_adjust_nb_rx_tx_desc(port->id, &rx_depth, &tx_depth)))
		return failed(port, "configure", status);
	port->base.can.ring_depth = rx_depth;
	for (uint16_t queue = 0; queue < port->rx_queues; queue++)
		if ((status = rte_eth_rx_queue_setup(port->id, queue, rx_depth, node, NULL,
		                                     queue_of(port, queue)->pool)))
			return failed(port, "set up a receive queue of", status);
	for (uint16_t queue = 0; queue < tx_queues; queue++)
		if ((status = rte_eth_tx_queue_setup(port->id, queue, tx_depth, node, NULL)))
			return failed(port, "set up a transmit queue of", status);
	return (status = rte_eth_dev_start(port->id)) ? failed(port, "start", status) : 0;
}

/* A driver that cannot tell is taken to have a link. */
static bool has_carrier(const struct port *base)
{
	struct rte_eth_link link;

	return rte_eth_link_get_nowait(((const struct dpdk_port *)base)->id, &link) ||
	       link.link_status == RTE_ETH_LINK_UP;
}

static struct port_drops read_drops(struct port *base)
{
	struct rte_eth_stats stats = {0};

	rte_eth_stats_get(((struct dpdk_port *)base)->id, &stats);
	return (struct port_drops){stats.imissed, stats.rx_nombuf, stats.oerrors};
}

static void close_port(struct port *base)
{
	struct dpdk_port *port = (struct dpdk_port *)base;

	eal_lock();
	/* Stopping returns the mbufs that point into registered memory, so it comes before that is unmapped. */
	if (port->has_id)
		rte_eth_dev_stop(port->id);
	for (unsigned lcore = 0; lcore < base->config->lcores; lcore++)
		rte_pktmbuf_free_bulk(queue_of(port, lcore)->tx, queue_of(port, lcore)->unsent);
	zero_copy_leave(port);
	if (port->has_id)
		eal_remove_port(port->id);
	for (unsigned lcore = 0; lcore < base->config->lcores; lcore++)
		rte_mempool_free(queue_of(port, lcore)->pool);
	eal_unlock();
	if (base->first_link == 0)
		free(port->zero_copy);
	port_free(base);
}

static const struct port_ops dpdk_ops = {
        .receive = dpdk_queue_receive,
        .claim = dpdk_queue_claim,
        .send = dpdk_queue_send,
        .flush = dpdk_queue_flush,
        .detach = dpdk_queue_detach,
        .reads_in_place = zero_copy_reads_in_place,
        .register_memory = zero_copy_register,
        .deregister_memory = zero_copy_deregister,
        .has_carrier = has_carrier,
        .read_drops = read_drops,
        .close = close_port,
};

struct dpdk_port *dpdk_port_create(const struct port_config *config, struct port_list *list)
{
	return port_create(config, list, &dpdk_ops, sizeof(struct dpdk_port), sizeof(struct dpdk_queue));
}

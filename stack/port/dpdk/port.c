#include "port/dpdk/port.h"
#include "port/dpdk/zero_copy.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

enum {
	TX_DESCRIPTORS = 1024,
	SPARE_BUFFERS = 640, /* For the bursts in hand, and the driver's own stock. */
	SERVICE_MS = 10,     /* How long strays wait for their flow rule. */
	FRAME_OVERHEAD = RTE_ETHER_HDR_LEN + RTE_ETHER_CRC_LEN + 2 * RTE_VLAN_HLEN,
	SMALLEST_BUFFER = 68 * RTE_CACHE_LINE_MIN_SIZE, /* Holds TIL_MAX_FRAME at PORT_FRAME_OFFSET. */
};

/* By port id. DPDK's interrupt thread writes here, and may do so while a port is being freed. */
static atomic_bool removed[RTE_MAX_ETHPORTS];

static struct dpdk_queue *queue_of(const struct dpdk_port *port, unsigned lcore)
{
	return (struct dpdk_queue *)port->base.queues[lcore];
}

/* Each frame fits one buffer, as vector receive paths need. */
static unsigned data_room(unsigned mtu)
{
	return RTE_PKTMBUF_HEADROOM + RTE_MAX(mtu + FRAME_OVERHEAD, (unsigned)SMALLEST_BUFFER);
}

static uint16_t rx_descriptors(const struct port_config *config)
{
	return (uint16_t)rte_align32pow2((uint32_t)til_settings_number(config->settings, "rx-ring"));
}

/* An lcore's pool fills all its rings. */
static unsigned pool_buffers(unsigned rx_depth)
{
	return rx_depth + TX_DESCRIPTORS + SPARE_BUFFERS;
}

uint64_t dpdk_buffer_bytes(const struct port_config *config, unsigned configured_mtu)
{
	uint64_t each = data_room(configured_mtu) + 2 * sizeof(struct rte_mbuf);

	/* A pool reserves whole pages for a buffer that is larger than one. */
	if (strstr(til_settings_text(config->settings, "eal-args"), "--no-huge"))
		each = RTE_ALIGN_CEIL(each, (uint64_t)getpagesize());
	return each * config->lcores * pool_buffers(rx_descriptors(config));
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
	configuration.intr_conf.rmv = !!(*info->dev_flags & RTE_ETH_DEV_INTR_RMV);
	return configuration;
}

/* The mlx5 driver gives successive transmit queues to successive members of a hardware bond. */
static uint16_t share_queues(struct dpdk_port *port, const struct rte_eth_dev_info *info)
{
	unsigned lcores = port->base.config->lcores, each = RTE_MIN(port->bond_members, DPDK_MAX_BOND_MEMBERS);

	if (!each || lcores * each > info->max_tx_queues)
		each = 1;

	uint16_t tx_queues = (uint16_t)RTE_MIN(lcores * each, info->max_tx_queues);

	for (unsigned lcore = 0; lcore < lcores; lcore++) {
		struct dpdk_queue *queue = queue_of(port, lcore);

		queue->port_id = port->id;
		queue->receives = lcore < port->rx_queues;
		queue->doorbell = &port->base.config->doorbells[lcore];
		queue->tx_index = (uint16_t)(lcore * each % tx_queues);
		queue->tx_count = (uint16_t)each;
		if (tx_queues < lcores)
			queue->tx_lock = &queue_of(port, queue->tx_index)->own_tx_lock;
	}
	return tx_queues;
}

static int configure_and_start(struct dpdk_port *port, const struct rte_eth_conf *configuration, uint16_t tx_queues)
{
	int node = rte_eth_dev_socket_id(port->id), status;
	/* A chain is three buffers and a bond up to four rings, which must not rob the receive ring of their pool. */
	uint16_t tx_depth = TX_DESCRIPTORS / (port->base.can.zero_copy || port->bond_members ? 4 : 1);
	uint16_t rx_depth = rx_descriptors(port->base.config);

	if ((status = rte_eth_dev_configure(port->id, port->rx_queues, tx_queues, configuration)) ||
	    (status = rte_eth_dev_adjust_nb_rx_tx_desc(port->id, &rx_depth, &tx_depth)))
		return failed(port, "configure", status);
	port->base.can.ring_depth = rx_depth;
	for (unsigned lcore = 0; lcore < port->base.config->lcores; lcore++) {
		struct rte_mempool **pool = &queue_of(port, lcore)->pool;

		if (!*pool && !(*pool = eal_create_pool(pool_buffers(rx_depth), data_room(port->configured_mtu), node)))
			return -ENOMEM;
	}
	for (uint16_t queue = 0; queue < port->rx_queues; queue++)
		if ((status = rte_eth_rx_queue_setup(port->id, queue, rx_depth, (unsigned)node, NULL,
		                                     queue_of(port, queue)->pool)))
			return failed(port, "set up a receive queue of", status);
	for (uint16_t queue = 0; queue < tx_queues; queue++)
		if ((status = rte_eth_tx_queue_setup(port->id, queue, tx_depth, (unsigned)node, NULL)))
			return failed(port, "set up a transmit queue of", status);
	return (status = rte_eth_dev_start(port->id)) ? failed(port, "start", status) : 0;
}

static void find_wake_fds(struct dpdk_port *port)
{
	port->base.can.wakes = true;
	for (uint16_t queue = 0; queue < port->rx_queues; queue++) {
		port->base.queues[queue]->wake_fd = rte_eth_dev_rx_intr_ctl_q_get_fd(port->id, queue);
		port->base.can.wakes &= port->base.queues[queue]->wake_fd >= 0;
	}
}

static int on_removal(uint16_t id, enum rte_eth_event_type event, void *context, void *result)
{
	(void)event, (void)context, (void)result;
	removed[id] = true;
	return 0;
}

int dpdk_port_start(struct dpdk_port *port)
{
	struct rte_eth_dev_info info;
	int status = rte_eth_dev_info_get(port->id, &info);

	if (status || !info.max_rx_queues || !info.max_tx_queues)
		return failed(port, "query", status ? status : -ENODEV);
	port->rx_queues = (uint16_t)RTE_MIN(port->base.config->lcores, info.max_rx_queues);
	removed[port->id] = false;
	if ((status = rte_eth_dev_callback_register(port->id, RTE_ETH_EVENT_INTR_RMV, on_removal, NULL)))
		return failed(port, "watch", status);

	struct rte_eth_conf configuration = choose_configuration(port, &info);
	uint16_t tx_queues = share_queues(port, &info);
	char refusal[TIL_ERROR_MAX] = "";

	/* Only starting shows whether the kernel and the firmware give receive interrupts. */
	if (port->wants_interrupts) {
		configuration.intr_conf.rxq = true;
		if (!configure_and_start(port, &configuration, tx_queues)) {
			find_wake_fds(port);
			return 0;
		}
		snprintf(refusal, sizeof(refusal), "%s", til_last_error());
		configuration.intr_conf.rxq = false;
		eal_log_forget();
	}
	if (!(status = configure_and_start(port, &configuration, tx_queues)) && *refusal)
		til_log(TIL_LOG_INFO, "idle lcores will poll, as there are no receive interrupts: %s", refusal);
	return status;
}

/* After a reload of the kernel's driver, the interface is back under its name, but this port's queues are dead. */
static const char *failure(const struct port *base)
{
	if (!removed[((const struct dpdk_port *)base)->id])
		return NULL;
	return "the device was removed or reset, or its driver reloaded; see `dmesg`, and restart this process";
}

static int service(struct port *base)
{
	struct dpdk_port *port = (struct dpdk_port *)base;

	if (base->first_link == 0)
		zero_copy_service(port);
	if (!port->strays || failure(base))
		return -1;
	strays_steer(port);
	return SERVICE_MS;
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
	return (struct port_drops){stats.imissed, stats.rx_nombuf, stats.ierrors, stats.oerrors};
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
	free(port->strays);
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
        .steer = strays_note,
        .service = service,
        .has_carrier = has_carrier,
        .failure = failure,
        .read_drops = read_drops,
        .close = close_port,
};

struct dpdk_port *dpdk_port_create(const struct port_config *config, struct port_list *list)
{
	return port_create(config, list, &dpdk_ops, sizeof(struct dpdk_port), sizeof(struct dpdk_queue));
}

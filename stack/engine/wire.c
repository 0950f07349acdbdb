#include "engine/wire.h"
#include "engine/host_interface.h"

#include <errno.h>
#include <stdlib.h>

enum {
	FRAME_OVERHEAD = RTE_ETHER_HDR_LEN + RTE_ETHER_CRC_LEN + 2 * RTE_VLAN_HLEN,
	/* Bursts in hand, and frames on their way to another lcore. */
	LOOSE_BUFFERS = 640,
};

int wire_init(struct wire *wire, const struct wire_setup *setup, const struct til_interface *interface,
              const struct til_device *device)
{
	const struct til_settings *settings = setup->settings;
	uint32_t mtu = (uint32_t)til_settings_number(settings, "mtu");

	*wire = (struct wire){
	        .interface = interface,
	        .device = device,
	        .link = {.size = sizeof(wire->link), .prefix_length = setup->site->prefix_length},
	};
	memcpy(wire->link.gateway, setup->site->gateway, sizeof(wire->link.gateway));
	if (interface) {
		if (mtu > interface->mtu)
			return til_fail(-EINVAL,
			                "MTU mismatch: %s asks for %u, but %s carries %u; lower it, or run `ip link "
			                "set %s mtu %u`",
			                til_settings_place(settings, "mtu"), mtu, interface->name, interface->mtu,
			                interface->name, mtu);
		mtu = mtu ? mtu : interface->mtu;
		snprintf(wire->name, sizeof(wire->name), "%s", device->name);
		memcpy(wire->link.mac, device->mac, sizeof(wire->link.mac));
		wire->link.vlan = interface->vlan;
	}
	wire->link.mtu = RTE_MIN(mtu, (uint32_t)FULL_LINK_MTU);
	if (til_settings_given(settings, "vlan"))
		wire->link.vlan = (uint16_t)til_settings_number(settings, "vlan");
	return 0;
}

/* Each frame fits one buffer, as vector receive paths need. */
static unsigned data_room(unsigned port_mtu)
{
	return RTE_PKTMBUF_HEADROOM + RTE_MAX(port_mtu + FRAME_OVERHEAD, (unsigned)PACKET_FRAME_BYTES);
}

static unsigned buffer_count(const struct wire_driver *driver)
{
	return LOOSE_BUFFERS + (driver->mode == EAL_VIRTUAL ? 0 : 2 * WIRE_DESCRIPTORS);
}

uint64_t wire_buffer_bytes(const struct wire *wire, const struct wire_driver *driver, unsigned lcores)
{
	unsigned port_mtu = wire ? wire->port_mtu : 0;

	return (uint64_t)lcores * buffer_count(driver) * (data_room(port_mtu) + 2 * sizeof(struct rte_mbuf));
}

static int failed(const struct wire *wire, const char *step, int status)
{
	return til_fail(status, "cannot %s port %s: %s", step, wire->name, eal_reason(status));
}

static struct rte_eth_conf choose_configuration(struct wire *wire, const struct wire_driver *driver,
                                                const struct rte_eth_dev_info *info)
{
	struct rte_eth_conf configuration = {.rxmode.mtu = wire->port_mtu};
	uint64_t hashed = info->flow_type_rss_offloads & (RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP);

	wire->gathers &= !!(info->tx_offload_capa & RTE_ETH_TX_OFFLOAD_MULTI_SEGS);
	configuration.txmode.offloads = info->tx_offload_capa & (wire->gathers ? RTE_ETH_TX_OFFLOAD_MULTI_SEGS
	                                                                       : RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE);
	if (info->max_tx_queues < wire->queue_count)
		configuration.txmode.offloads &=
		        ~RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE; /* A shared queue sees several pools. */
	if (driver->mode == EAL_CUSTOM && wire->rx_queues > 1 && hashed) {
		configuration.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
		configuration.rx_adv_conf.rss_conf.rss_hf = hashed;
	}
	return configuration;
}

static int create_queues(struct wire *wire, const struct wire_driver *driver, uint16_t tx_queues)
{
	for (unsigned lcore = 0; lcore < wire->queue_count; lcore++) {
		struct wire_queue *queue = &wire->queues[lcore];

		queue->port = wire->port;
		queue->index = (uint16_t)lcore;
		queue->receives = lcore < wire->rx_queues;
		queue->tx_index = (uint16_t)(lcore % tx_queues);
		queue->tx_lock = tx_queues < wire->queue_count ? &wire->queues[queue->tx_index].own_tx_lock : NULL;
		queue->pool = eal_create_pool(buffer_count(driver), data_room(wire->port_mtu),
		                              rte_eth_dev_socket_id(wire->port));
		if (!queue->pool)
			return -ENOMEM;
	}
	return 0;
}

static int configure(struct wire *wire, const struct wire_driver *driver)
{
	/* A chain is three buffers, and a full transmit ring must not rob the receive ring of the pool they share. */
	uint16_t rx_depth = WIRE_DESCRIPTORS, tx_depth = WIRE_DESCRIPTORS / (wire->gathers ? 4 : 1);
	unsigned node = (unsigned)rte_eth_dev_socket_id(wire->port);
	struct rte_eth_dev_info info;
	int status = rte_eth_dev_info_get(wire->port, &info);

	if (status || !info.max_rx_queues || !info.max_tx_queues)
		return failed(wire, "query", status ? status : -ENODEV);
	wire->rx_queues = (uint16_t)RTE_MIN(wire->queue_count, info.max_rx_queues);

	uint16_t tx_queues = (uint16_t)RTE_MIN(wire->queue_count, info.max_tx_queues);
	struct rte_eth_conf configuration = choose_configuration(wire, driver, &info);

	if ((status = create_queues(wire, driver, tx_queues)))
		return status;
	if ((status = rte_eth_dev_configure(wire->port, wire->rx_queues, tx_queues, &configuration)) ||
	    (status = rte_eth_dev_adjust_nb_rx_tx_desc(wire->port, &rx_depth, &tx_depth)))
		return failed(wire, "configure", status);
	for (uint16_t queue = 0; queue < wire->rx_queues; queue++)
		if ((status =
		             rte_eth_rx_queue_setup(wire->port, queue, rx_depth, node, NULL, wire->queues[queue].pool)))
			return failed(wire, "set up a receive queue of", status);
	for (uint16_t queue = 0; queue < tx_queues; queue++)
		if ((status = rte_eth_tx_queue_setup(wire->port, queue, tx_depth, node, NULL)))
			return failed(wire, "set up a transmit queue of", status);
	return 0;
}

int wire_open(struct wire *wire, const struct wire_driver *driver, const struct wire_setup *setup)
{
	int status = driver->add(wire, setup);

	if (status)
		return status;
	if (!(wire->queues = aligned_alloc(RTE_CACHE_LINE_SIZE, setup->lcores * sizeof(*wire->queues))))
		return til_fail(-ENOMEM, "out of memory for the queues of port %s", wire->name);
	memset(wire->queues, 0, setup->lcores * sizeof(*wire->queues));
	wire->queue_count = setup->lcores;
	if ((status = configure(wire, driver)))
		return status;
	if ((status = driver->start ? driver->start(wire->port) : rte_eth_dev_start(wire->port)))
		return failed(wire, "start", status);
	return driver->started(wire, setup);
}

void wire_stop(struct wire *wire)
{
	for (unsigned lcore = 0; lcore < wire->queue_count; lcore++) {
		wire_queue_discard(&wire->queues[lcore]);
		packet_socket_release(&wire->queues[lcore].socket);
	}
	if (wire->has_port)
		rte_eth_dev_stop(wire->port);
}

void wire_close(struct wire *wire)
{
	if (wire->has_port)
		eal_remove_port(wire->port);
	for (unsigned lcore = 0; lcore < wire->queue_count; lcore++)
		rte_mempool_free(wire->queues[lcore].pool);
	free(wire->queues);
	*wire = (struct wire){0};
}

bool wire_has_carrier(const struct wire *wire, const char *sysfs)
{
	struct rte_eth_link link;

	if (wire->device)
		return host_device_is_usable(sysfs, wire->name);
	return rte_eth_link_get_nowait(wire->port, &link) != 0 || link.link_status == RTE_ETH_LINK_UP;
}

/* The `custom` profile: every port that the user's EAL arguments make, with all of its traffic. */
#include "port/dpdk/port.h"

#include <errno.h>

static int describe(struct dpdk_port *port)
{
	struct port *base = &port->base;
	struct rte_eth_dev_info info;
	struct rte_ether_addr mac;
	int status = port_describe(base, NULL, NULL);

	rte_eth_dev_get_name_by_port(port->id, base->name);
	if (status || (status = rte_eth_dev_info_get(port->id, &info)) ||
	    (status = rte_eth_macaddr_get(port->id, &mac)))
		return til_fail(status, "cannot query port %s: %s", base->name, eal_reason(status));
	memcpy(base->link_options.mac, mac.addr_bytes, sizeof(base->link_options.mac));
	base->numa_node = rte_eth_dev_socket_id(port->id);
	if (base->can.mtu > info.max_mtu)
		return til_fail(-EINVAL, "MTU mismatch: port %s carries at most %u; lower the setting `mtu`",
		                base->name, info.max_mtu);
	if (!base->can.mtu)
		base->can.mtu = RTE_ETHER_MTU;
	/* Software drivers declare a standard frame as their largest, yet pass longer ones. */
	if (base->can.mtu > RTE_ETHER_MTU && info.max_rx_pktlen > RTE_ETHER_MAX_LEN)
		port->configured_mtu = (uint16_t)base->can.mtu;
	return 0;
}

static int open_port(const struct port_config *config, struct port_list *list, uint16_t id)
{
	struct dpdk_port *port = dpdk_port_create(config, list);
	struct rte_eth_link link;
	int status;

	if (!port) {
		eal_remove_port(id);
		return -ENOMEM;
	}
	port->id = id;
	port->has_id = port->wants_rss = true;
	if ((status = describe(port)) || (status = dpdk_port_start(port)))
		return status;
	if (!til_address_is_ipv4(&config->endpoint->address))
		rte_eth_allmulticast_enable(id); /* For neighbour discovery. */
	/* A software driver, whose name starts with net_, makes its speed up. */
	if (rte_eth_link_get_nowait(id, &link) == 0 && link.link_speed != RTE_ETH_SPEED_NUM_UNKNOWN &&
	    strncmp(port->base.name, "net_", 4) != 0)
		port->base.link_options.bits_per_second = (uint64_t)link.link_speed * 1000000;
	return flows_open(port, false);
}

int custom_ports_open(const struct port_config *config, struct port_list *list)
{
	/* The number of ports is not known until DPDK has started, so there is memory for two. */
	struct eal_needs needs = {EAL_CUSTOM, 2 * dpdk_buffer_bytes(config, 0), .numa_node = -1};
	uint16_t id;

	eal_lock();

	int status = eal_start(config->settings, &needs);

	while (!status && list->count < TIL_MAX_PORTS && eal_take_port(&id) == 0)
		status = open_port(config, list, id);
	eal_unlock();
	if (!status && !list->count)
		return til_fail(-ENODEV, "DPDK found no free port; name a device in `eal-args`, as \"-a 0000:3b:00.0\" "
		                         "after binding it to vfio-pci, or \"--vdev=...\"");
	return status;
}

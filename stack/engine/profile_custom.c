/* The `custom` profile: every port that the user's EAL arguments make, with all of its traffic. */
#include "engine/wire.h"

#include <errno.h>

static int add(struct wire *wire, const struct wire_setup *setup)
{
	struct rte_eth_dev_info info;
	struct rte_ether_addr mac;
	int status;

	(void)setup;
	if (eal_take_port(&wire->port))
		return til_fail(-ENOENT, "DPDK found no free port; name a device in `eal-args`, as \"-a 0000:3b:00.0\" "
		                         "after binding it to vfio-pci, or \"--vdev=...\"");
	wire->has_port = true;
	rte_eth_dev_get_name_by_port(wire->port, wire->name);
	if ((status = rte_eth_dev_info_get(wire->port, &info)) || (status = rte_eth_macaddr_get(wire->port, &mac)))
		return til_fail(status, "cannot query port %s: %s", wire->name, eal_reason(status));
	memcpy(wire->link.mac, mac.addr_bytes, sizeof(wire->link.mac));
	if (wire->link.mtu > info.max_mtu)
		return til_fail(-EINVAL, "MTU mismatch: port %s carries at most %u; lower the setting `mtu`",
		                wire->name, info.max_mtu);
	if (!wire->link.mtu)
		wire->link.mtu = RTE_ETHER_MTU;
	/* Software drivers declare a standard frame as their largest, yet pass longer ones. */
	if (wire->link.mtu > RTE_ETHER_MTU && info.max_rx_pktlen > RTE_ETHER_MAX_LEN)
		wire->port_mtu = (uint16_t)wire->link.mtu;
	return 0;
}

static int started(struct wire *wire, const struct wire_setup *setup)
{
	struct rte_eth_link link;

	if (!til_address_is_ipv4(&setup->site->address))
		rte_eth_allmulticast_enable(wire->port); /* For neighbour discovery. */
	if (rte_eth_link_get_nowait(wire->port, &link) == 0 && link.link_speed != RTE_ETH_SPEED_NUM_UNKNOWN &&
	    strncmp(wire->name, "net_", 4) != 0)
		wire->link.bits_per_second = (uint64_t)link.link_speed * 1000000;
	wire_steer_to_lcores(wire, setup);
	return 0;
}

const struct wire_driver custom_driver = {.mode = EAL_CUSTOM, .add = add, .started = started};

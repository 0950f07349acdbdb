/* Adding and removing DPDK's ports and pools while it runs. */
#include "port/dpdk/eal.h"

#include <errno.h>
#include <rte_dev.h>
#include <rte_devargs.h>
#include <rte_errno.h>
#include <rte_ethdev.h>

enum {
	DEVICE_TEXT_MAX = 512
};

enum port_use {
	PORT_UNUSED,
	PORT_ADDED,
	PORT_TAKEN
};

static enum port_use uses[RTE_MAX_ETHPORTS];
/* Devices of eal-args that an engine has closed, and that the next one probes again. */
static char closed_devices[RTE_MAX_ETHPORTS][DEVICE_TEXT_MAX];
static unsigned closed_count;
static unsigned serial;

int eal_add_port(const char *device, uint16_t *port)
{
	bool existed[RTE_MAX_ETHPORTS] = {false};
	uint16_t id;

	RTE_ETH_FOREACH_DEV (id)
		existed[id] = true;

	int status = rte_dev_probe(device);

	if (status)
		return til_fail(-ENODEV, "DPDK cannot open %s: %s", device, eal_reason(status));
	RTE_ETH_FOREACH_DEV (id) {
		if (!existed[id]) {
			uses[id] = PORT_ADDED;
			*port = id;
			return 0;
		}
	}
	return til_fail(-ENODEV, "DPDK found no port on %s; is its driver installed, and is it open already?", device);
}

int eal_take_port(uint16_t *port)
{
	uint16_t id;

	for (unsigned i = 0; i < closed_count; i++)
		rte_dev_probe(closed_devices[i]);
	closed_count = 0;
	RTE_ETH_FOREACH_DEV (id) {
		if (uses[id] == PORT_UNUSED) {
			uses[id] = PORT_TAKEN;
			*port = id;
			return 0;
		}
	}
	return -ENODEV;
}

void eal_remove_port(uint16_t port)
{
	struct rte_eth_dev_info info;

	if (rte_eth_dev_info_get(port, &info))
		return;

	const struct rte_devargs *given = rte_dev_devargs(info.device);
	bool taken = uses[port] == PORT_TAKEN;

	uses[port] = PORT_UNUSED;
	rte_eth_dev_close(port);
	if (rte_eth_find_next_of(0, info.device) < RTE_MAX_ETHPORTS)
		return; /* The device has another port. */
	if (taken && closed_count < RTE_MAX_ETHPORTS)
		snprintf(closed_devices[closed_count++], DEVICE_TEXT_MAX, "%s,%s", rte_dev_name(info.device),
		         given && given->args ? given->args : "");
	rte_dev_remove(info.device);
}

struct rte_mempool *eal_create_pool(unsigned count, unsigned data_room, int numa_node)
{
	char name[RTE_MEMPOOL_NAMESIZE];

	snprintf(name, sizeof(name), "til%u", serial++);

	/* Threads that DPDK does not know have no pool cache, so the pool itself is last-in, first-out. */
	struct rte_mempool *pool = rte_pktmbuf_pool_create_by_ops(name, count, 0, 0, data_room, numa_node, "stack");

	if (!pool && numa_node != SOCKET_ID_ANY)
		pool = rte_pktmbuf_pool_create_by_ops(name, count, 0, 0, data_room, SOCKET_ID_ANY, "stack");
	if (!pool)
		til_fail(-ENOMEM,
		         "DPDK's memory lacks %u KiB for %u more packet buffers (%s); raise the setting `memory`",
		         count * data_room >> 10, count, eal_reason(rte_errno));
	return pool;
}

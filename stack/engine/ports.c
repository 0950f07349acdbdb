/* Opening an engine's ports: the local one, and the wires of its profile. */
#include "engine/duplicate.h"
#include "engine/eal_files.h"
#include "engine/host_interface.h"
#include "engine/state.h"
#include "engine/sysfs.h"
#include "net/ip.h"

#include <errno.h>
#include <unistd.h>

enum {
	CARRIER_POLL_US = 10000,
	KERNEL_CARRIER_POLLS = 100,
	OWN_CARRIER_POLLS = 1000
};

static const struct wire_driver *const drivers[] = {
        [PROFILE_LOCAL] = NULL,
        [PROFILE_KERNEL] = &kernel_driver,
        [PROFILE_MLX5] = &mlx5_driver,
        [PROFILE_CUSTOM] = &custom_driver,
};

static int plan_wire(struct til_engine *engine, struct wire_setup *setup, const struct til_interface *interface,
                     const struct til_device *device)
{
	const struct wire_driver *driver = drivers[engine->site.profile];
	const struct til_device *joined =
	        driver == &mlx5_driver ? host_hardware_bond(sysfs_root(engine->settings), interface, device) : NULL;

	if (joined && joined != device)
		return 0;

	struct wire *wire = &engine->wires[engine->wire_count++];
	int status = wire_init(wire, setup, interface, device);

	if (status || (status = driver->check(wire, setup)))
		return status;
	/* The card fails over by itself, so the wire is the bond, whatever becomes of this member's link. */
	if (joined) {
		snprintf(wire->name, sizeof(wire->name), "%s", interface->name);
		memcpy(wire->link.mac, interface->mac, sizeof(wire->link.mac));
	}
	setup->planned_bytes += wire_buffer_bytes(wire, driver, setup->lcores);
	wire->link.kernel_answers = engine->site.kernel_has_address && interface == engine->site.interfaces;
	wire->link.driver_resolves = wire->uses_kernel_neighbours;
	if (wire->uses_kernel_neighbours)
		wire->link.prefix_length = 0; /* The stack then asks for each peer, and the kernel's routes decide. */
	return 0;
}

static int plan_wires(struct til_engine *engine, struct wire_setup *setup, struct eal_needs *needs)
{
	const struct site *site = &engine->site;
	const struct wire_driver *driver = drivers[site->profile];
	int status = 0;

	*needs = (struct eal_needs){.mode = driver ? driver->mode : EAL_VIRTUAL, .numa_node = site->numa_node};
	for (const struct til_interface *at = site->interfaces; at < site->interfaces + site->interface_count; at++)
		for (unsigned i = 0; i < at->device_count && !status; i++)
			status = plan_wire(engine, setup, at, &at->devices[i]);
	needs->buffer_bytes = setup->planned_bytes;
	if (site->profile == PROFILE_CUSTOM)
		needs->buffer_bytes = 2 * wire_buffer_bytes(NULL, driver, setup->lcores);
	return status;
}

static int open_custom_wires(struct til_engine *engine, const struct wire_setup *setup)
{
	int status = 0;

	while (!status && engine->wire_count < TIL_MAX_PORTS) {
		struct wire *wire = &engine->wires[engine->wire_count++];

		if (!(status = wire_init(wire, setup, NULL, NULL)))
			status = wire_open(wire, &custom_driver, setup);
	}
	if (status == -ENOENT)
		status = --engine->wire_count ? 0 : -ENODEV;
	if (!status)
		engine->site.numa_node = rte_eth_dev_socket_id(engine->wires[0].port);
	return status;
}

static int open_all(struct til_engine *engine, const struct wire_setup *setup, const struct eal_needs *needs)
{
	int status = eal_start(engine->settings, needs);

	for (unsigned link = 0; link < engine->wire_count && !status; link++)
		status = wire_open(&engine->wires[link], drivers[engine->site.profile], setup);
	if (!status && engine->site.profile == PROFILE_CUSTOM)
		status = open_custom_wires(engine, setup);
	for (unsigned index = 0; index < engine->lcore_count; index++)
		engine->local.queues[index] = &engine->lcores[index]->local;
	return status ? status : shm_port_open(&engine->local, engine->lcore_count);
}

/* A port that DPDK drives by itself has only just begun to negotiate its link. */
static int await_carrier(struct til_engine *engine)
{
	unsigned polls = engine->site.profile == PROFILE_CUSTOM ? OWN_CARRIER_POLLS : KERNEL_CARRIER_POLLS;
	bool any = !engine->wire_count;

	for (; polls; polls--) {
		for (struct wire *wire = engine->wires; wire < engine->wires + engine->wire_count; wire++) {
			wire->up = wire_has_carrier(wire, sysfs_root(engine->settings));
			any = any || wire->up;
		}
		if (any)
			return 0;
		usleep(CARRIER_POLL_US);
	}
	return til_fail(-ENETDOWN,
	                "link down: %s has no carrier; check the cable and the other end, and `ip link set %s up`",
	                engine->wires[0].name, engine->wires[0].name);
}

static void give_ports_to_lcores(struct til_engine *engine)
{
	engine->frames_wake = engine->site.profile == PROFILE_LOCAL || engine->site.profile == PROFILE_KERNEL;
	for (unsigned index = 0; index < engine->lcore_count; index++) {
		struct til_lcore *lcore = engine->lcores[index];

		lcore->local_port = engine->local.id;
		lcore->wire_count = engine->wire_count;
		for (unsigned link = 0; link < engine->wire_count; link++) {
			lcore->wires[link] = &engine->wires[link].queues[index];
			lcore->wires[link]->zero_copy = &engine->zero_copy;
		}
		lcore_attend(lcore);
	}
}

static void log_choice(const struct til_engine *engine)
{
	char address[TIL_ADDRESS_TEXT_MAX];

	ip_format(engine->site.address.ip, address);
	for (const struct wire *wire = engine->wires; wire < engine->wires + engine->wire_count; wire++) {
		bool below = wire->interface && strcmp(wire->interface->name, wire->name) != 0;
		char vlan[16] = "";

		if (wire->link.vlan)
			snprintf(vlan, sizeof(vlan), ", VLAN %u", wire->link.vlan);
		til_log(TIL_LOG_INFO, "%s profile on %s%s%s: address %s/%u, UDP port %u, MTU %u%s%s",
		        til_host_profile(engine->settings), wire->name, below ? " of " : "",
		        below ? wire->interface->name : "", address, engine->site.prefix_length,
		        engine->site.address.udp_port, wire->link.mtu, vlan, wire->up ? "" : ", link down");
	}
	if (!engine->wire_count)
		til_log(TIL_LOG_DEBUG, "local profile: address %s", address);
}

int ports_open(struct til_engine *engine)
{
	struct wire_setup setup = {.settings = engine->settings, .site = &engine->site, .lcores = engine->lcore_count};
	struct duplicate_probe probe = {.socket = -1};
	struct eal_needs needs;
	int status = plan_wires(engine, &setup, &needs);

	if (status)
		return status;
	/* The kernel would send the probe into another VLAN than a tag of tillite's own leads to. */
	if (engine->wire_count && engine->wires[0].link.vlan == engine->site.interfaces[0].vlan)
		duplicate_probe_send(&probe, &engine->site);
	eal_lock();
	eal_files_before();
	status = open_all(engine, &setup, &needs);
	eal_files_after();
	eal_unlock();
	if (!status)
		status = duplicate_probe_await(&probe, &engine->site);
	duplicate_probe_close(&probe);
	if (status || (status = await_carrier(engine)))
		return status;
	give_ports_to_lcores(engine);
	log_choice(engine);
	return 0;
}

void ports_close(struct til_engine *engine)
{
	eal_lock();
	eal_files_before();
	for (unsigned link = 0; link < engine->wire_count; link++)
		wire_stop(&engine->wires[link]);
	zero_copy_close(engine);
	for (unsigned link = 0; link < engine->wire_count; link++)
		wire_close(&engine->wires[link]);
	shm_port_close(&engine->local);
	eal_files_after();
	eal_unlock();
}

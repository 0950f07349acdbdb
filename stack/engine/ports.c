/* An engine's ports: the network ports of its profile, and the one for peers on this host. */
#include "engine/engine.h"
#include "host/interface.h"
#include "host/sysfs.h"
#include "net/ip.h"

#include <errno.h>
#include <unistd.h>

enum {
	CARRIER_POLL_US = 10000,
	KERNEL_CARRIER_POLLS = 100,
	OWN_CARRIER_POLLS = 1000 /* A port that the kernel does not drive has only just begun to negotiate its link. */
};

/* A device drops what exceeds its MTU without a word, and connections keep the path MTU that they agreed on. */
static void check_mtu(const struct til_engine *engine, struct port *port)
{
	long long mtu = sysfs_number(sysfs_root(engine->settings), port->can.mtu, "class/net/%s/mtu", port->name);

	if (mtu < port->can.mtu && !port->mtu_is_too_low)
		til_log(TIL_LOG_WARNING,
		        "MTU mismatch: the MTU of %s fell to %lld, so packets of up to %u bytes will be lost; "
		        "run `ip link set %s mtu %u`, or restart the job",
		        port->name, mtu, port->can.mtu, port->name, port->can.mtu);
	port->mtu_is_too_low = mtu < port->can.mtu;
}

static bool is_usable(const struct til_engine *engine, const struct port *port)
{
	if (port_failure(port))
		return false;
	return port->interface ? host_device_is_usable(sysfs_root(engine->settings), port->name)
	                       : port->ops->has_carrier(port);
}

bool ports_check_carriers(struct til_engine *engine, bool log)
{
	bool any = false;

	for (unsigned link = 0; link < engine->network_ports; link++) {
		struct port *port = engine->ports.ports[link];
		bool up = is_usable(engine, port);

		if (port_failure(port) && !port->failure_is_logged) {
			til_log(TIL_LOG_ERROR, "link %s is down: %s", port->name, port_failure(port));
			port->failure_is_logged = true;
			/* The lcores must hear of it even if the carrier went first. */
			port_set_link(port, link, false);
		}
		if (up && port->interface && !port->link_options.sockets)
			check_mtu(engine, port);
		any |= up;
		if (up == !!port->links_up)
			continue;
		port_set_link(port, link, up);
		if (log && !port_failure(port))
			til_log(up ? TIL_LOG_INFO : TIL_LOG_WARNING, "link %s is %s", port->name, up ? "up" : "down");
	}
	return any;
}

static int await_carrier(struct til_engine *engine)
{
	const struct port *first = engine->ports.ports[0];

	for (unsigned polls = first->interface ? KERNEL_CARRIER_POLLS : OWN_CARRIER_POLLS; polls; polls--) {
		if (ports_check_carriers(engine, false))
			return 0;
		usleep(CARRIER_POLL_US);
	}
	return til_fail(-ENETDOWN,
	                "link down: %s has no carrier; check the cable and the other end, and `ip link set %s up`",
	                first->name, first->name);
}

static void log_port(const struct til_engine *engine, const struct port *port)
{
	bool is_member = port->interface && strcmp(port->interface->name, port->name) != 0;
	char address[TIL_ADDRESS_TEXT_MAX], vlan[16] = "";

	if (port->link_options.vlan)
		snprintf(vlan, sizeof(vlan), ", VLAN %u", port->link_options.vlan);
	til_log(TIL_LOG_INFO, "%s profile on %s%s%s: address %s/%u, UDP port %u, MTU %u%s%s", engine->profile->name,
	        port->name, is_member ? " of " : "", is_member ? port->interface->name : "",
	        ip_format(engine->endpoint.address.ip, address), engine->endpoint.prefix_length,
	        engine->endpoint.address.udp_port, port->can.mtu, vlan, port->links_up ? "" : ", link down");
}

static int open_network_ports(struct til_engine *engine)
{
	int status = engine->profile->open(&engine->port_config, &engine->ports);

	engine->network_ports = engine->ports.count;
	if (status || (status = await_carrier(engine)))
		return status;

	const struct port *first = engine->ports.ports[0];

	engine->endpoint.numa_node = first->numa_node;
	/* With the setting `vlan`, the kernel would send the probe into another VLAN than tillite's frames go to. */
	if (first->interface && !first->link_options.sockets && first->link_options.vlan == first->interface->vlan &&
	    (status = host_check_duplicate(first->interface, engine->endpoint.address.ip)))
		return status;
	for (unsigned index = 0; index < engine->network_ports; index++)
		log_port(engine, engine->ports.ports[index]);
	return 0;
}

static void notify_lcores(void *context)
{
	struct til_engine *engine = context;

	for (unsigned index = 0; index < engine->lcore_count; index++)
		lcore_notify(engine->lcores[index]);
}

static void give_queues(const struct til_engine *engine, struct til_lcore *lcore)
{
	lcore->idle.frames_wake = true;
	lcore->idle.local_queue = engine_local_port(engine)->queues[lcore->index];
	for (unsigned index = 0; index < engine->ports.count; index++) {
		lcore->ports.queues[index] = engine->ports.ports[index]->queues[lcore->index];
		lcore->idle.frames_wake &= engine->ports.ports[index]->can.wakes;
	}
	lcore_apply_news(lcore);
}

int ports_open(struct til_engine *engine)
{
	char address[TIL_ADDRESS_TEXT_MAX];
	int status = 0;

	engine->port_config.on_link_change = notify_lcores;
	engine->port_config.context = engine;
	if (engine->profile->open)
		status = open_network_ports(engine);
	else
		til_log(TIL_LOG_DEBUG, "local profile: address %s", ip_format(engine->endpoint.address.ip, address));
	if (status || (status = shm_port_open(&engine->port_config, &engine->ports)))
		return status;
	for (unsigned index = 0; index < engine->lcore_count && !status; index++) {
		give_queues(engine, engine->lcores[index]);
		status = hand_off_open(engine->lcores[index]);
	}
	return status;
}

void ports_close(struct til_engine *engine)
{
	while (engine->ports.count) {
		struct port *port = engine->ports.ports[--engine->ports.count];

		port->ops->close(port);
	}
}

uint64_t til_engine_receive_bytes(const struct til_engine *engine)
{
	return engine->ports.ports[0]->link_options.receive_bytes;
}

uint32_t til_engine_ring_depth(const struct til_engine *engine)
{
	uint32_t depth = 0;

	for (unsigned index = 0; index < engine->network_ports && !til_engine_receive_bytes(engine); index++)
		if (!depth || engine->ports.ports[index]->can.ring_depth < depth)
			depth = engine->ports.ports[index]->can.ring_depth;
	return depth;
}

static struct port *zero_copy_port(const struct til_engine *engine)
{
	for (unsigned index = 0; index < engine->ports.count && !engine->inherited; index++)
		if (engine->ports.ports[index]->can.zero_copy)
			return engine->ports.ports[index];
	return NULL;
}

bool til_engine_has_zero_copy(const struct til_engine *engine)
{
	return zero_copy_port(engine);
}

int til_engine_register_memory(struct til_engine *engine, const void *address, size_t length)
{
	struct port *port = zero_copy_port(engine);

	return port ? port->ops->register_memory(port, address, length) : 0;
}

void til_engine_deregister_memory(struct til_engine *engine, const void *address)
{
	struct port *port = zero_copy_port(engine);

	if (port)
		port->ops->deregister_memory(port, address);
}

#include "port/port.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>

void *port_create(const struct port_config *config, struct port_list *list, const struct port_ops *ops, size_t size,
                  size_t queue_size)
{
	struct port *port = calloc(1, size);
	char *queues = aligned_alloc(_Alignof(struct port_queue), config->lcores * queue_size);

	assert(list->count <= TIL_MAX_PORTS && queue_size % _Alignof(struct port_queue) == 0);
	if (!port || !queues) {
		free(port);
		free(queues);
		til_fail(-ENOMEM, "out of memory for a port");
		return NULL;
	}
	*port = (struct port){.ops = ops, .config = config, .numa_node = -1, .first_link = list->count, .event_fd = -1};
	port->can = (struct port_capabilities){.rx_burst = PORT_BURST, .tx_burst = PORT_BURST / 2};
	port->link_options.size = sizeof(port->link_options);
	port->queues[0] = memset(queues, 0, config->lcores * queue_size);
	for (unsigned lcore = 0; lcore < config->lcores; lcore++) {
		port->queues[lcore] = (struct port_queue *)(queues + lcore * queue_size);
		*port->queues[lcore] =
		        (struct port_queue){.ops = ops, .port = port, .lcore = lcore, .wake_fd = -1, .peer_cpu = -1};
	}
	return list->ports[list->count++] = port;
}

void port_free(struct port *port)
{
	free(port->queues[0]);
	free(port);
}

int port_describe(struct port *port, const struct til_interface *interface, const struct til_device *device)
{
	const struct til_settings *settings = port->config->settings;
	const struct endpoint_config *endpoint = port->config->endpoint;
	struct til_link_options *link = &port->link_options;
	uint32_t mtu = (uint32_t)til_settings_number(settings, "mtu");

	link->prefix_length = endpoint->prefix_length;
	memcpy(link->gateway, endpoint->gateway, sizeof(link->gateway));
	if (interface) {
		if (mtu > interface->mtu)
			return til_fail(-EINVAL,
			                "MTU mismatch: %s asks for %u, but %s carries %u; lower it, or run `ip link "
			                "set %s mtu %u`",
			                til_settings_place(settings, "mtu"), mtu, interface->name, interface->mtu,
			                interface->name, mtu);
		mtu = mtu ? mtu : interface->mtu;
		port->interface = interface;
		port->numa_node = device->numa_node;
		snprintf(port->name, sizeof(port->name), "%s", device->name);
		memcpy(link->mac, device->mac, sizeof(link->mac));
		link->vlan = interface->vlan;
		link->kernel_answers = endpoint->kernel_has_address && interface == endpoint->interfaces;
	}
	port->can.mtu = (uint32_t)til_min(mtu, PORT_MAX_MTU);
	if (til_settings_given(settings, "vlan"))
		link->vlan = (uint16_t)til_settings_number(settings, "vlan");
	return 0;
}

void port_set_link(struct port *port, unsigned link, bool up)
{
	assert(link >= port->first_link && link < TIL_MAX_LINKS);
	if (up)
		port->links_up |= link_bit(link);
	else
		port->links_up &= ~link_bit(link);
	port->config->on_link_change(port->config->context);
}

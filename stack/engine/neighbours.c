#include "engine/engine.h"
#include "host/descriptors.h"
#include "host/netlink.h"
#include "net/ip.h"

#include <tillite/neighbour.h>

enum {
	LOOKUP_TIMEOUT_NS = 1000000000,
	DISCARD_PORT = 9
};

void neighbours_ask(void *context, unsigned link, const uint8_t ip[16])
{
	struct til_lcore *lcore = context;
	struct neighbours *neighbours = &lcore->engine->neighbours;
	struct neighbour_lookup *slot = NULL;

	pthread_mutex_lock(&neighbours->lock);
	for (unsigned i = 0; i < NEIGHBOUR_LOOKUPS; i++) {
		struct neighbour_lookup *lookup = &neighbours->lookups[i];

		if (lookup->state == LOOKUP_FREE) {
			slot = lookup;
		} else if (lookup->lcore == lcore->index && lookup->link == link && !memcmp(lookup->ip, ip, 16)) {
			slot = NULL;
			break;
		}
	}
	if (slot) {
		*slot = (struct neighbour_lookup){.state = LOOKUP_ASKED, .lcore = lcore->index, .link = (uint16_t)link};
		memcpy(slot->ip, ip, sizeof(slot->ip));
	}
	pthread_mutex_unlock(&neighbours->lock);
	if (slot)
		control_wake(lcore->engine);
}

/* An empty datagram makes the kernel resolve a new neighbour or confirm a stale one, and needs no privilege. */
static void prompt_kernel(const struct til_interface *interface, const uint8_t ip[16])
{
	union socket_address address;
	socklen_t length = ip_socket_address(ip, DISCARD_PORT, &address);
	int fd = fd_socket(address.any.sa_family, SOCK_DGRAM, 0);

	setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, interface->name, (socklen_t)strlen(interface->name));
	sendto(fd, "", 0, 0, &address.any, length);
	fd_close(&fd);
}

static void find_next_hop(const struct til_engine *engine, struct neighbour_lookup *lookup)
{
	const struct endpoint_config *endpoint = &engine->endpoint;
	struct til_address peer = {0};
	struct til_route route;

	memcpy(peer.ip, lookup->ip, sizeof(peer.ip));
	if (endpoint->gateway_given && !ip_in_subnet(peer.ip, endpoint->address.ip, endpoint->prefix_length))
		memcpy(route.next_hop.ip, endpoint->gateway, sizeof(endpoint->gateway));
	else
		til_host_route(&peer, engine->ports.ports[lookup->link]->interface->name, &route);
	memcpy(lookup->next_hop, route.next_hop.ip, sizeof(lookup->next_hop));
}

static void look_up(const struct til_engine *engine, struct neighbour_lookup *lookup)
{
	const struct til_interface *interface = engine->ports.ports[lookup->link]->interface;

	if (lookup->state == LOOKUP_ASKED) {
		find_next_hop(engine, lookup);
		prompt_kernel(interface, lookup->next_hop);
		lookup->give_up_ns = til_clock_ns() + LOOKUP_TIMEOUT_NS;
	}
	if (netlink_neighbour(interface->index, lookup->next_hop, lookup->mac))
		lookup->state = LOOKUP_ANSWERED;
	else
		lookup->state = til_clock_ns() < lookup->give_up_ns ? LOOKUP_PENDING : LOOKUP_FREE;
}

bool neighbours_look_up(struct til_engine *engine)
{
	struct neighbours *neighbours = &engine->neighbours;
	bool pending = false;

	pthread_mutex_lock(&neighbours->lock);
	for (unsigned i = 0; i < NEIGHBOUR_LOOKUPS; i++) {
		struct neighbour_lookup lookup = neighbours->lookups[i];

		if (lookup.state != LOOKUP_ASKED && lookup.state != LOOKUP_PENDING)
			continue;
		pthread_mutex_unlock(&neighbours->lock);
		look_up(engine, &lookup);
		pthread_mutex_lock(&neighbours->lock);
		neighbours->lookups[i] = lookup;
		pending |= lookup.state == LOOKUP_PENDING;
		if (lookup.state == LOOKUP_ANSWERED) {
			pthread_mutex_unlock(&neighbours->lock);
			lcore_notify(engine->lcores[lookup.lcore]);
			pthread_mutex_lock(&neighbours->lock);
		}
	}
	pthread_mutex_unlock(&neighbours->lock);
	return pending;
}

void neighbours_deliver(struct til_lcore *lcore)
{
	struct neighbours *neighbours = &lcore->engine->neighbours;

	pthread_mutex_lock(&neighbours->lock);
	for (unsigned i = 0; i < NEIGHBOUR_LOOKUPS; i++) {
		struct neighbour_lookup lookup = neighbours->lookups[i];

		if (lookup.state != LOOKUP_ANSWERED || lookup.lcore != lcore->index)
			continue;
		neighbours->lookups[i].state = LOOKUP_FREE;
		pthread_mutex_unlock(&neighbours->lock);
		til_stack_set_neighbour(lcore->stack, lookup.link, lookup.ip, lookup.mac);
		pthread_mutex_lock(&neighbours->lock);
	}
	pthread_mutex_unlock(&neighbours->lock);
}

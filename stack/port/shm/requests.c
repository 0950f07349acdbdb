/* Links that an lcore has asked for. The control thread makes them, and waits for no peer while it does. */
#include "host/descriptors.h"
#include "port/shm/peers.h"

#include <errno.h>

enum {
	RETRY_MS = 1
};

static uint64_t bit_of(const struct til_address *address)
{
	return UINT64_C(1) << (address->udp_port - TIL_ROCE_UDP_PORT);
}

static struct til_address first_of(const struct shm_port *port, uint64_t slots)
{
	struct til_address address = port->base.config->endpoint->address;

	address.udp_port = (uint16_t)(TIL_ROCE_UDP_PORT + __builtin_ctzll(slots));
	return address;
}

void requests_add(struct port *base, const struct til_address *peer)
{
	struct shm_port *port = (struct shm_port *)base;

	pthread_mutex_lock(&port->lock);
	port->requests.wanted |= bit_of(peer);
	port->requests.refused &= ~bit_of(peer); /* The slot may have a new process by now. */
	pthread_mutex_unlock(&port->lock);
}

bool requests_take_refusal(struct port *base, struct til_address *peer, char why[TIL_ERROR_MAX])
{
	struct shm_port *port = (struct shm_port *)base;

	pthread_mutex_lock(&port->lock);

	uint64_t refused = port->requests.refused;

	if (refused) {
		*peer = first_of(port, refused);
		snprintf(why, TIL_ERROR_MAX, "%s", port->requests.reasons[__builtin_ctzll(refused)]);
		port->requests.refused &= refused - 1;
	}
	pthread_mutex_unlock(&port->lock);
	return refused;
}

void requests_conclude(struct shm_port *port, const struct til_address *peer, int status)
{
	struct link_requests *requests = &port->requests;

	if (status == -EAGAIN)
		requests->wanted |= bit_of(peer);
	if (!status || requests->wanted & bit_of(peer))
		return;
	snprintf(requests->reasons[peer->udp_port - TIL_ROCE_UDP_PORT], sizeof(*requests->reasons), "%s",
	         til_last_error());
	requests->refused |= bit_of(peer);
	port->base.config->on_link_change(port->base.config->context);
}

int requests_start(struct shm_port *port)
{
	for (uint64_t rest = port->requests.wanted; rest; rest &= rest - 1) {
		struct til_address peer = first_of(port, rest);

		port->requests.wanted &= ~bit_of(&peer);
		requests_conclude(port, &peer, peers_begin_link(port, &peer));
	}
	return port->requests.wanted ? RETRY_MS : -1;
}

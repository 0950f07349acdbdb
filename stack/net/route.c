/* Which links reach a peer, and through whom. */
#include "net/net.h"

const uint8_t *net_next_hop(const struct til_stack *stack, const struct til_link *link, const uint8_t peer[16])
{
	bool link_local = peer[0] == 0xfe && (peer[1] & 0xc0) == 0x80;

	if (link_local || ip_in_subnet(peer, stack->options.address.ip, link->options.prefix_length))
		return peer;
	return ip_is_set(link->options.gateway) ? link->options.gateway : NULL;
}

uint64_t til_net_links_to(struct til_stack *stack, const struct til_address *peer)
{
	uint64_t shared = 0;

	if (til_address_is_ipv4(peer) != stack->ipv4)
		return 0;
	for (uint64_t rest = stack->links_up; rest; rest &= rest - 1) {
		const struct til_link *link = stack->links[__builtin_ctzll(rest)];
		const struct til_address *other_end = &link->options.peer;

		if (!link->options.point_to_point)
			shared |= net_next_hop(stack, link, peer->ip) ? rest & -rest : 0;
		else if (other_end->udp_port == peer->udp_port && memcmp(other_end->ip, peer->ip, 16) == 0)
			return rest & -rest;
	}
	return shared;
}

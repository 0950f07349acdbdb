/* Which links reach a peer, and through whom. */
#include "net/net.h"
#include "net/sharing.h"

#include <errno.h>

const uint8_t *net_next_hop(const struct til_stack *stack, const struct til_link *link, const uint8_t peer[16])
{
	bool link_local = peer[0] == 0xfe && (peer[1] & 0xc0) == 0x80;

	if (link_local || link->options.sockets ||
	    ip_in_subnet(peer, stack->options.address.ip, link->options.prefix_length))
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
	return til_shares_address(stack, peer) ? 0 : shared;
}

uint32_t til_stack_path_mtu(struct til_stack *stack, const struct til_address *peer)
{
	uint64_t mask = til_net_links_to(stack, peer);
	uint64_t mtu = mask ? TIL_MAX_PATH_MTU : 0;

	for (; mask; mask &= mask - 1)
		mtu = til_min(mtu, til_link_path_mtu(stack, stack->links[__builtin_ctzll(mask)], peer));
	return (uint32_t)mtu;
}

int til_check_path_mtu(uint32_t mtu)
{
	if (mtu && (mtu < TIL_MIN_PATH_MTU || mtu > TIL_MAX_PATH_MTU || mtu & (mtu - 1)))
		return til_fail(-EINVAL, "path MTU %u is not one of 256, 512, 1024, 2048 and 4096", mtu);
	return 0;
}

int til_stack_check_path_fits(struct til_stack *stack, const struct til_address *peer, uint32_t mtu)
{
	uint32_t carried = til_stack_path_mtu(stack, peer), needed = mtu ? mtu : TIL_MIN_PATH_MTU;
	char text[TIL_ADDRESS_TEXT_MAX];

	if (carried >= needed)
		return 0;
	return til_fail(-EMSGSIZE,
	                "path MTU %u needs a link MTU of %u, and the link to %s carries a path MTU of %u at most; "
	                "raise the link's MTU, or ask for less",
	                needed, til_ip_packet_size(stack->ipv4, needed), til_address_format(peer, text), carried);
}

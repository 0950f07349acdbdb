/* The network layer's entry points. */
#include "net/net.h"

#include <errno.h>
#include <stdlib.h>

#define SUSPECT_AGE_NS (100 * NET_MS)

int til_net_create(struct til_stack *stack, void (*on_neighbour_change)(struct til_stack *stack))
{
	stack->net = calloc(1, sizeof(*stack->net));
	if (!stack->net)
		return til_fail(-ENOMEM, "out of memory for the table of neighbours");
	stack->net->on_neighbour_change = on_neighbour_change;
	TAILQ_INIT(&stack->net->by_use);
	stack->net->echo_id = (uint16_t)til_random(&stack->random_state);
	return 0;
}

void til_net_destroy(struct til_stack *stack)
{
	if (!stack->net)
		return;
	for (unsigned link = 0; link < TIL_MAX_LINKS; link++)
		net_forget_link(stack, link);
	free(stack->net);
	stack->net = NULL;
}

void til_net_link_changed(struct til_stack *stack, unsigned link)
{
	struct til_link *changed = stack->links[link];

	net_forget_link(stack, link);
	if (changed->options.point_to_point || stack->options.lcore != 0)
		return;
	if (changed->up) {
		net_probe_own_address(stack, changed);
		return;
	}
	/* Tell the switch and the peers where the address is now. */
	for (uint64_t rest = stack->links_up & ~(UINT64_C(1) << link); rest; rest &= rest - 1) {
		struct til_link *other = stack->links[__builtin_ctzll(rest)];

		if (!other->options.point_to_point && !other->options.driver_resolves) {
			net_announce(stack, other);
			break;
		}
	}
}

int til_net_receive(struct til_stack *stack, unsigned link, const struct til_ethernet *ethernet, uint16_t ethertype,
                    const uint8_t *packet, size_t length)
{
	struct net_icmp icmp = {.link = stack->links[link], .source_mac = ethernet->source};
	int owner = TIL_CONSUMED;

	if (stack->ipv4 && ethertype == TIL_ETHERTYPE_ARP) {
		net_receive_arp(stack, icmp.link, packet, length);
		owner = TIL_OWNER_ALL;
	} else if (ethertype != (stack->ipv4 ? TIL_ETHERTYPE_IPV4 : TIL_ETHERTYPE_IPV6)) {
		til_counter_add(&icmp.link->counters.drop_other_protocol, 1);
	} else if (net_parse_icmp(stack, packet, length, &icmp)) {
		owner = net_receive_icmp(stack, &icmp);
	}
	return stack->options.lcore_count > 1 ? owner : TIL_CONSUMED;
}

void til_net_suspect(struct til_stack *stack, unsigned link, const struct til_address *peer)
{
	struct til_link *over = stack->links[link];

	if (over->up && over->options.sockets) {
		net_read_socket_errors(stack, over);
		return;
	}
	if (!over->up || over->options.point_to_point || net_is_own_ip(stack, peer->ip))
		return;

	const uint8_t *next_hop = net_next_hop(stack, over, peer->ip);
	struct net_host *host = next_hop ? net_get_host(stack, link, next_hop) : NULL;

	if (!host)
		return;
	host->is_used = true;
	net_refresh(host, SUSPECT_AGE_NS);
	net_send_echoes(stack, over, peer);
}

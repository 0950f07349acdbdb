#include "net/explain.h"

#include <stdio.h>

/* How long a conflict or an ICMP error is worth mentioning. */
#define EVIDENCE_NS (30 * NET_S)

struct net_text net_ip_text(const uint8_t ip[16])
{
	struct net_text out;

	ip_format(ip, out.text);
	return out;
}

struct net_text net_mac_text(const uint8_t mac[6])
{
	struct net_text out;

	snprintf(out.text, sizeof(out.text), "%02x:%02x:%02x:%02x:%02x:%02x", mac[0], mac[1], mac[2], mac[3], mac[4],
	         mac[5]);
	return out;
}

struct net_text net_address_text(const struct til_address *address)
{
	struct net_text out;

	til_address_format(address, out.text);
	return out;
}

struct net_path net_path_to(struct til_stack *stack, const struct til_address *peer)
{
	struct net_path path = {.stack = stack, .peer = peer};

	for (uint64_t rest = til_net_links_to(stack, peer); rest; rest &= rest - 1) {
		path.link = stack->links[__builtin_ctzll(rest)];
		if (path.link->options.point_to_point)
			break;
		if (!path.link->options.sockets)
			path.next_hop =
			        net_find_host(stack, path.link->index, net_next_hop(stack, path.link, peer->ip));
		path.far_end = net_find_host(stack, path.link->index, peer->ip);
		if (path.next_hop && !net_is_silent(path.next_hop))
			break;
	}
	return path;
}

void net_suspect_all(struct til_stack *stack, const struct til_address *peer)
{
	for (uint64_t rest = til_net_links_to(stack, peer); rest; rest &= rest - 1)
		til_net_suspect(stack, (unsigned)__builtin_ctzll(rest), peer);
}

static bool is_recent(const struct til_stack *stack, const struct net_conflict *conflict)
{
	return conflict->seen && stack->now_ns - conflict->seen_ns < EVIDENCE_NS;
}

bool net_explain_own_conflict(const struct til_stack *stack, char *text, size_t size)
{
	if (!is_recent(stack, &stack->net->conflict))
		return false;
	snprintf(text, size,
	         "duplicate address: this endpoint's %s is also used by %s; give one of the two another address",
	         net_ip_text(stack->options.address.ip).text, net_mac_text(stack->net->conflict.other_mac).text);
	return true;
}

static const struct til_link *any_shared_link(const struct til_stack *stack)
{
	const struct til_link *found = NULL;

	for (unsigned i = 0; i < TIL_MAX_LINKS; i++)
		if (stack->links[i] && !stack->links[i]->options.point_to_point && (!found || !found->up))
			found = stack->links[i];
	return found;
}

bool net_explain_route(const struct net_path *path, char *text, size_t size)
{
	if (path->link)
		return false;

	const struct til_stack *stack = path->stack;
	const struct til_link *shared = any_shared_link(stack);
	struct net_text peer = net_ip_text(path->peer->ip), own = net_ip_text(stack->options.address.ip);

	if (til_address_is_ipv4(path->peer) != stack->ipv4)
		snprintf(text, size, "no route to %s from %s: give both ends addresses of the same IP version",
		         peer.text, own.text);
	else if (!shared)
		snprintf(text, size,
		         "no route to %s: no link leads to it; it has stopped or, if it is on another machine, this "
		         "end needs a network profile and an interface (`profile`, `interface`)",
		         net_address_text(path->peer).text);
	else if (!shared->up)
		snprintf(text, size, "no route to %s: the link of %s is down; %s", peer.text, own.text,
		         *shared->why_down ? shared->why_down : "check its cable and `ip link`");
	else
		snprintf(text, size,
		         "no route to %s: it is outside this endpoint's network, %s/%u, and there is no gateway; check "
		         "that this is the right `interface`, or set `gateway`",
		         peer.text, own.text, shared->options.prefix_length);
	return true;
}

bool net_explain_neighbour(const struct net_path *path, char *text, size_t size)
{
	const struct til_stack *stack = path->stack;
	const struct net_host *hop = path->next_hop;

	if (!hop)
		return false;
	if (net_explain_own_conflict(stack, text, size))
		return true;
	if (net_is_silent(hop)) {
		snprintf(text, size,
		         "no neighbour: %s%s does not answer %s from %s; it is down, or one end is on the wrong "
		         "interface or VLAN",
		         memcmp(hop->ip, path->peer->ip, 16) == 0 ? "" : "the gateway ", net_ip_text(hop->ip).text,
		         stack->ipv4 ? "ARP" : "neighbour discovery", net_ip_text(stack->options.address.ip).text);
		return true;
	}
	if (is_recent(stack, &hop->conflict)) {
		snprintf(text, size,
		         "duplicate address: both %s and %s answer for %s; give one of them another address",
		         net_mac_text(hop->conflict.other_mac).text, net_mac_text(hop->mac).text,
		         net_ip_text(hop->ip).text);
		return true;
	}
	return false;
}

static enum net_icmp_error recent_error(const struct net_path *path)
{
	const struct net_host *host = path->far_end;

	return host && path->stack->now_ns - host->error_ns < EVIDENCE_NS ? host->error : NET_NO_ERROR;
}

bool net_explain_icmp_error(const struct net_path *path, char *text, size_t size)
{
	enum net_icmp_error error = recent_error(path);

	if (error == NET_NO_ERROR || error == NET_TOO_BIG)
		return false;

	struct net_text from = net_ip_text(path->far_end->error_from), peer = net_ip_text(path->peer->ip);
	bool is_own = net_is_own_ip(path->stack, path->far_end->error_from);

	if (error == NET_TRANSLATED)
		snprintf(text, size,
		         "address translation (NAT): %s gets this endpoint's packets with other addresses than they "
		         "were sent with; " NET_TRANSLATION_CURE,
		         peer.text);
	else if (error == NET_HOST_UNREACHABLE && is_own)
		snprintf(
		        text, size,
		        "no neighbour: %s, or the gateway to it, does not answer %s from %s; it is down, or one end is "
		        "on the wrong interface or VLAN",
		        peer.text, path->stack->ipv4 ? "ARP" : "neighbour discovery", from.text);
	else if (error == NET_FILTERED && is_own)
		snprintf(text, size,
		         "UDP port %u is blocked by this host's own firewall; let packets out to that port of %s",
		         path->peer->udp_port, peer.text);
	else if (error == NET_NO_ROUTE_BEYOND)
		snprintf(text, size, "no route to %s beyond the router %s; add one there", peer.text, from.text);
	else if (error == NET_HOST_UNREACHABLE)
		snprintf(text, size, "the router %s cannot reach %s, which seems to be down", from.text, peer.text);
	else if (error == NET_PORT_CLOSED)
		snprintf(text, size,
		         "%s reports UDP port %u closed: the peer is not running, or the port is blocked by a firewall",
		         from.text, path->peer->udp_port);
	else
		snprintf(text, size, "UDP port %u is blocked by a firewall at %s; open it in both directions",
		         path->peer->udp_port, from.text);
	return true;
}

bool net_explain_large_frames(const struct net_path *path, uint32_t path_mtu, char *text, size_t size)
{
	uint32_t needed = til_ip_packet_size(path->stack->ipv4, path_mtu);

	if (path_mtu && recent_error(path) == NET_TOO_BIG && path->far_end->error_mtu < needed) {
		snprintf(text, size,
		         "MTU mismatch: the path drops large frames, as the router %s carries %u bytes and path MTU %u "
		         "needs %u; raise the MTU there, or lower `mtu`",
		         net_ip_text(path->far_end->error_from).text, path->far_end->error_mtu, path_mtu, needed);
		return true;
	}
	if (!net_echoes_answered(path->far_end) || net_echoed_path_mtu(path->far_end) >= path_mtu)
		return false;
	snprintf(text, size,
	         "MTU mismatch: the path drops large frames, as packets of %u bytes get through and path MTU %u needs "
	         "%u; give every interface and switch on the way that MTU, or lower `mtu`",
	         til_ip_packet_size(path->stack->ipv4, net_echoed_path_mtu(path->far_end)), path_mtu, needed);
	return true;
}

void net_explain_silence(const struct net_path *path, char *text, size_t size)
{
	struct net_text peer = net_ip_text(path->peer->ip);
	bool routed = path->next_hop && memcmp(path->next_hop->ip, path->peer->ip, 16) != 0;

	if (path->link && path->link->options.sockets)
		snprintf(text, size,
		         "nothing comes from UDP port %u of %s: the port is blocked by a firewall (open it, and %u for "
		         "the answers), or the peer is down or has no route back to %s",
		         path->peer->udp_port, peer.text, path->stack->options.address.udp_port,
		         net_ip_text(path->stack->options.address.ip).text);
	else if (!path->next_hop)
		snprintf(text, size, "its process is stopped or is not polling");
	else if (routed && !net_echoes_answered(path->far_end))
		snprintf(text, size,
		         "the gateway %s answers, but %s does not: it is down, has no route back, or a firewall is in "
		         "the way",
		         net_ip_text(path->next_hop->ip).text, peer.text);
	else
		snprintf(text, size,
		         "%s is up but nothing comes from its UDP port %u: the port is blocked by a firewall (open it, "
		         "and %u for the answers), or the peer is not running",
		         peer.text, path->peer->udp_port, path->stack->options.address.udp_port);
}

bool til_net_explain(struct til_stack *stack, const struct til_address *peer, uint32_t path_mtu, char *text,
                     size_t size)
{
	struct net_path path = net_path_to(stack, peer);

	text[0] = '\0';
	return net_explain_route(&path, text, size) || net_explain_neighbour(&path, text, size) ||
	       net_explain_icmp_error(&path, text, size) || net_explain_large_frames(&path, path_mtu, text, size);
}

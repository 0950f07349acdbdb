#include "host/netlink.h"
#include "net/ip.h"

#include <errno.h>
#include <libmnl/libmnl.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <string.h>

enum {
	BUFFER_BYTES = 32768,
	USABLE_NEIGHBOUR = NUD_REACHABLE | NUD_STALE | NUD_DELAY | NUD_PROBE | NUD_PERMANENT
};

struct request {
	_Alignas(struct nlmsghdr) char bytes[256];
};

struct route {
	unsigned index;
	unsigned prefix_length;
	unsigned first_of_several; /* The first interface of a route with several next hops. */
	uint32_t metric;
	uint8_t gateway[16];
	uint8_t source[16];
};

static struct nlmsghdr *begin(struct request *request, uint16_t type, uint16_t flags)
{
	struct nlmsghdr *message = mnl_nlmsg_put_header(memset(request, 0, sizeof(*request)));

	message->nlmsg_type = type;
	message->nlmsg_flags = NLM_F_REQUEST | flags;
	return message;
}

static int ask(const struct nlmsghdr *request, mnl_cb_t take, void *context)
{
	_Alignas(struct nlmsghdr) char answer[BUFFER_BYTES];
	struct mnl_socket *socket = mnl_socket_open2(NETLINK_ROUTE, SOCK_CLOEXEC);
	ssize_t status = socket ? mnl_socket_sendto(socket, request, request->nlmsg_len) : -1;

	while (status > 0 && (status = mnl_socket_recvfrom(socket, answer, sizeof(answer))) > 0)
		status = mnl_cb_run(answer, (size_t)status, 0, 0, take, context);
	status = status < 0 ? -errno : 0;
	if (socket)
		mnl_socket_close(socket);
	return (int)status;
}

static int read_route(const struct nlmsghdr *message, void *context)
{
	const struct rtmsg *header = mnl_nlmsg_get_payload(message);
	struct route *route = context;
	const struct nlattr *attribute;

	*route = (struct route){.prefix_length = header->rtm_dst_len};
	mnl_attr_for_each(attribute, message, sizeof(*header))
	{
		if (mnl_attr_get_type(attribute) == RTA_OIF)
			route->index = mnl_attr_get_u32(attribute);
		if (mnl_attr_get_type(attribute) == RTA_MULTIPATH)
			route->first_of_several =
			        (unsigned)((const struct rtnexthop *)mnl_attr_get_payload(attribute))->rtnh_ifindex;
		if (mnl_attr_get_type(attribute) == RTA_PRIORITY)
			route->metric = mnl_attr_get_u32(attribute);
		if (mnl_attr_get_type(attribute) == RTA_GATEWAY)
			ip_set(route->gateway, header->rtm_family, mnl_attr_get_payload(attribute));
		if (mnl_attr_get_type(attribute) == RTA_PREFSRC)
			ip_set(route->source, header->rtm_family, mnl_attr_get_payload(attribute));
	}
	return MNL_CB_OK;
}

static int keep_widest(const struct nlmsghdr *message, void *context)
{
	struct route *widest = context, route;

	read_route(message, &route);
	if (route.index == widest->index && ip_is_set(route.gateway) && route.prefix_length < widest->prefix_length)
		*widest = route;
	return MNL_CB_OK;
}

void netlink_gateway(unsigned index, int family, uint8_t gateway[16])
{
	struct request request;
	struct nlmsghdr *message = begin(&request, RTM_GETROUTE, NLM_F_DUMP);
	struct rtmsg *header = mnl_nlmsg_put_extra_header(message, sizeof(*header));
	struct route widest = {.index = index, .prefix_length = ~0u};

	header->rtm_family = (unsigned char)family;
	ask(message, keep_widest, &widest);
	memcpy(gateway, widest.gateway, sizeof(widest.gateway));
}

static int keep_best_default(const struct nlmsghdr *message, void *context)
{
	const struct rtmsg *header = mnl_nlmsg_get_payload(message);
	struct route *best = context, route;

	read_route(message, &route);
	if (!route.index)
		route.index = route.first_of_several;
	if (header->rtm_table == RT_TABLE_MAIN && header->rtm_type == RTN_UNICAST && !route.prefix_length &&
	    !(header->rtm_flags & RTNH_F_LINKDOWN) && (!best->index || route.metric < best->metric))
		*best = route;
	return MNL_CB_OK;
}

unsigned netlink_default_interface(int family)
{
	struct request request;
	struct nlmsghdr *message = begin(&request, RTM_GETROUTE, NLM_F_DUMP);
	struct rtmsg *header = mnl_nlmsg_put_extra_header(message, sizeof(*header));
	struct route best = {0};

	header->rtm_family = (unsigned char)family;
	ask(message, keep_best_default, &best);
	return best.index;
}

int til_host_route(const struct til_address *peer, const char *interface, struct til_route *found)
{
	struct request request;
	struct nlmsghdr *message = begin(&request, RTM_GETROUTE, NLM_F_ACK);
	struct rtmsg *header = mnl_nlmsg_put_extra_header(message, sizeof(*header));
	char text[TIL_ADDRESS_TEXT_MAX];
	struct route route = {0};

	header->rtm_family = (unsigned char)ip_family(peer->ip);
	header->rtm_dst_len = (unsigned char)(8 * ip_size(peer->ip));
	mnl_attr_put(message, RTA_DST, ip_size(peer->ip), ip_bytes(peer->ip));
	if (interface)
		mnl_attr_put_u32(message, RTA_OIF, if_nametoindex(interface));

	int status = ask(message, read_route, &route);

	*found = (struct til_route){.next_hop = *peer};
	if (status || !if_indextoname(route.index, found->interface))
		return til_fail(-ENETUNREACH, "no route to %s: %s", ip_format(peer->ip, text),
		                strerror(status ? -status : errno));
	memcpy(found->source.ip, route.source, sizeof(route.source));
	if (ip_is_set(route.gateway))
		memcpy(found->next_hop.ip, route.gateway, sizeof(route.gateway));
	return 0;
}

struct neighbour {
	bool found;
	uint8_t *mac;
};

static int read_neighbour(const struct nlmsghdr *message, void *context)
{
	const struct ndmsg *header = mnl_nlmsg_get_payload(message);
	struct neighbour *neighbour = context;
	const struct nlattr *attribute;

	mnl_attr_for_each(attribute, message, sizeof(*header))
	{
		if (mnl_attr_get_type(attribute) == NDA_LLADDR && mnl_attr_get_payload_len(attribute) == 6 &&
		    header->ndm_state & USABLE_NEIGHBOUR) {
			memcpy(neighbour->mac, mnl_attr_get_payload(attribute), 6);
			neighbour->found = true;
		}
	}
	return MNL_CB_OK;
}

bool netlink_neighbour(unsigned index, const uint8_t ip[16], uint8_t mac[6])
{
	struct request request;
	struct nlmsghdr *message = begin(&request, RTM_GETNEIGH, NLM_F_ACK);
	struct ndmsg *header = mnl_nlmsg_put_extra_header(message, sizeof(*header));
	struct neighbour neighbour = {.mac = mac};

	header->ndm_family = (unsigned char)ip_family(ip);
	header->ndm_ifindex = (int)index;
	mnl_attr_put(message, NDA_DST, ip_size(ip), ip_bytes(ip));
	ask(message, read_neighbour, &neighbour);
	return neighbour.found;
}

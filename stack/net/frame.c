/* Building and checking the frames that are not RoCEv2. */
#include "net/net.h"

enum {
	ICMP_HEADER_SIZE = 8,
	IPV4_PLAIN_HEADER = 0x45,
	IPV4_FRAGMENT_BITS = 0x3fff,
	FIRST_DISCOVERY_TYPE = 133
};

bool net_is_own_ip(const struct til_stack *stack, const uint8_t ip[16])
{
	return memcmp(ip, stack->options.address.ip, 16) == 0;
}

bool net_is_own_mac(const struct til_stack *stack, const uint8_t mac[6])
{
	for (unsigned link = 0; link < TIL_MAX_LINKS; link++)
		if (stack->links[link] && memcmp(stack->links[link]->options.mac, mac, 6) == 0)
			return true;
	return false;
}

size_t net_ip_header_size(const struct til_stack *stack)
{
	return stack->ipv4 ? sizeof(struct til_ipv4) : sizeof(struct til_ipv6);
}

static uint32_t add_words(uint32_t sum, const void *data, size_t length)
{
	const uint8_t *bytes = data;

	for (size_t i = 0; i < length; i++)
		sum += i % 2 ? bytes[i] : (uint32_t)bytes[i] << 8;
	return sum;
}

/* The Internet checksum, which is 0 over data that holds its own. */
static uint16_t checksum(uint32_t sum, const void *data, size_t length)
{
	sum = add_words(sum, data, length);
	while (sum >> 16)
		sum = (sum & 0xffff) + (sum >> 16);
	return (uint16_t)~sum;
}

static uint32_t pseudo_header_sum(const struct til_ipv6 *ip)
{
	return add_words(add_words(be16toh(ip->payload_length) + NET_ICMPV6, ip->source, 16), ip->destination, 16);
}

uint8_t *net_begin_frame(uint8_t *frame, const struct til_link *link, const uint8_t mac[6], uint16_t ethertype)
{
	struct til_ethernet *ethernet = (struct til_ethernet *)frame;
	struct til_vlan *vlan = (struct til_vlan *)(ethernet + 1);

	memcpy(ethernet->destination, mac, 6);
	memcpy(ethernet->source, link->options.mac, 6);
	ethernet->type = htobe16(link->options.vlan ? TIL_ETHERTYPE_VLAN : ethertype);
	if (!link->options.vlan)
		return (uint8_t *)vlan;
	*vlan = (struct til_vlan){.tag = htobe16(link->options.vlan), .type = htobe16(ethertype)};
	return (uint8_t *)(vlan + 1);
}

/* write_ipv4() and write_ipv6() return the pseudo-header's share of the ICMP checksum. */
static uint32_t write_ipv4(struct til_ipv4 *ip, const uint8_t source[16], const uint8_t destination[16], size_t length)
{
	*ip = (struct til_ipv4){
	        .version_and_length = IPV4_PLAIN_HEADER,
	        .total_length = htobe16((uint16_t)(sizeof(*ip) + length)),
	        .fragment = htobe16(TIL_IPV4_DONT_FRAGMENT),
	        .hop_limit = TIL_HOP_LIMIT,
	        .protocol = NET_ICMP,
	};
	memcpy(ip->source, source + NET_IPV4_OFFSET, 4);
	memcpy(ip->destination, destination + NET_IPV4_OFFSET, 4);
	ip->checksum = htobe16(checksum(0, ip, sizeof(*ip)));
	return 0;
}

static uint32_t write_ipv6(struct til_ipv6 *ip, const uint8_t source[16], const uint8_t destination[16], size_t length,
                           uint8_t type)
{
	*ip = (struct til_ipv6){
	        .version_class_flow = htobe32(UINT32_C(6) << 28),
	        .payload_length = htobe16((uint16_t)length),
	        .protocol = NET_ICMPV6,
	        .hop_limit = type >= FIRST_DISCOVERY_TYPE ? NET_ND_HOP_LIMIT : TIL_HOP_LIMIT,
	};
	memcpy(ip->source, source, 16);
	memcpy(ip->destination, destination, 16);
	return pseudo_header_sum(ip);
}

bool net_send_icmp(struct til_stack *stack, struct til_link *link, const uint8_t mac[6], const uint8_t source[16],
                   const uint8_t destination[16], const uint8_t *message, size_t length)
{
	uint8_t frame[TIL_MAX_FRAME];
	uint8_t *ip = net_begin_frame(frame, link, mac, stack->ipv4 ? TIL_ETHERTYPE_IPV4 : TIL_ETHERTYPE_IPV6);
	uint8_t *icmp = ip + net_ip_header_size(stack);
	size_t frame_length = (size_t)(icmp - frame) + length;

	if (frame_length > sizeof(frame) || net_ip_header_size(stack) + length > link->options.mtu)
		return false;

	uint32_t sum = stack->ipv4 ? write_ipv4((struct til_ipv4 *)ip, source, destination, length)
	                           : write_ipv6((struct til_ipv6 *)ip, source, destination, length, message[0]);

	memcpy(icmp, message, length);
	icmp[2] = icmp[3] = 0;
	sum = checksum(sum, icmp, length);
	icmp[2] = (uint8_t)(sum >> 8);
	icmp[3] = (uint8_t)sum;
	til_stack_send_frame(stack, link->index, frame, frame_length);
	return true;
}

/* parse_ipv4() and parse_ipv6() return the counter of the reason to drop the packet, or NULL. */
static uint64_t *parse_ipv4(struct til_stack *stack, const struct til_ipv4 *ip, size_t length, struct net_icmp *icmp)
{
	struct til_link_counters *counters = &icmp->link->counters;

	if (ip->protocol != NET_ICMP)
		return &counters->drop_other_protocol;
	if (memcmp(ip->destination, stack->options.address.ip + NET_IPV4_OFFSET, 4) != 0)
		return &counters->drop_wrong_address;
	if (ip->version_and_length != IPV4_PLAIN_HEADER || be16toh(ip->fragment) & IPV4_FRAGMENT_BITS ||
	    checksum(0, ip, sizeof(*ip)))
		return &counters->drop_ip_header;
	if (be16toh(ip->total_length) > length || be16toh(ip->total_length) < sizeof(*ip))
		return &counters->drop_truncated;
	ip_set(icmp->source, AF_INET, ip->source);
	icmp->length = be16toh(ip->total_length) - sizeof(*ip);
	return checksum(0, icmp->message, icmp->length) ? &counters->drop_bad_icmp : NULL;
}

static uint64_t *parse_ipv6(struct til_stack *stack, const struct til_ipv6 *ip, size_t length, struct net_icmp *icmp)
{
	struct til_link_counters *counters = &icmp->link->counters;

	if (ip->protocol != NET_ICMPV6)
		return &counters->drop_other_protocol;
	icmp->length = be16toh(ip->payload_length);
	if (icmp->length > length - sizeof(*ip))
		return &counters->drop_truncated;
	if (icmp->length < ICMP_HEADER_SIZE || checksum(pseudo_header_sum(ip), icmp->message, icmp->length))
		return &counters->drop_bad_icmp;

	bool multicast_discovery = ip->destination[0] == 0xff && icmp->message[0] >= FIRST_DISCOVERY_TYPE;

	if (!multicast_discovery && !net_is_own_ip(stack, ip->destination))
		return &counters->drop_wrong_address;
	memcpy(icmp->source, ip->source, 16);
	icmp->hop_limit = ip->hop_limit;
	return NULL;
}

bool net_parse_icmp(struct til_stack *stack, const uint8_t *packet, size_t length, struct net_icmp *icmp)
{
	uint64_t *reason = &icmp->link->counters.drop_truncated;

	if (length >= net_ip_header_size(stack)) {
		icmp->message = packet + net_ip_header_size(stack);
		reason = stack->ipv4 ? parse_ipv4(stack, (const struct til_ipv4 *)packet, length, icmp)
		                     : parse_ipv6(stack, (const struct til_ipv6 *)packet, length, icmp);
	}
	if (!reason && icmp->length < ICMP_HEADER_SIZE)
		reason = &icmp->link->counters.drop_bad_icmp;
	if (reason)
		til_counter_add(reason, 1);
	return !reason;
}

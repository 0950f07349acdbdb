/* The messages that find a neighbour: ARP (RFC 826, RFC 5227) and IPv6 neighbour discovery (RFC 4861). */
#include "net/net.h"

enum {
	ARP_ETHERNET = 1,
	ARP_REQUEST = 1,
	ARP_REPLY = 2,
	SHORTEST_FRAME = 60,
	ND_SOLICITATION = 135,
	ND_ADVERTISEMENT = 136,
	ND_SOLICITED = 0x40,
	ND_OVERRIDE = 0x20,
	ND_SOURCE_MAC = 1,
	ND_TARGET_MAC = 2,
	ND_OPTION_UNIT = 8,
};

struct arp {
	uint16_t hardware;
	uint16_t protocol;
	uint8_t mac_length;
	uint8_t ip_length;
	uint16_t operation;
	uint8_t sender_mac[6];
	uint8_t sender_ip[4];
	uint8_t target_mac[6];
	uint8_t target_ip[4];
} TIL_WIRE;

struct discovery {
	uint8_t type;
	uint8_t code;
	uint16_t checksum;
	uint8_t flags;
	uint8_t reserved[3];
	uint8_t target[16];
	/* The one option that is sent. */
	uint8_t option;
	uint8_t option_units;
	uint8_t mac[6];
} TIL_WIRE;

static const uint8_t broadcast[6] = {0xff, 0xff, 0xff, 0xff, 0xff, 0xff};
static const uint8_t unspecified[16];
static const uint8_t all_nodes[16] = {0xff, 0x02, [15] = 1};
static const uint8_t all_nodes_mac[6] = {0x33, 0x33, 0, 0, 0, 1};

/* A request is broadcast; a reply goes to @asker. */
static void send_arp(struct til_stack *stack, struct til_link *link, const uint8_t *asker, const uint8_t sender[16],
                     const uint8_t target[16])
{
	uint8_t frame[SHORTEST_FRAME] = {0};
	struct arp *arp = (struct arp *)net_begin_frame(frame, link, asker ? asker : broadcast, TIL_ETHERTYPE_ARP);

	*arp = (struct arp){
	        .hardware = htobe16(ARP_ETHERNET),
	        .protocol = htobe16(TIL_ETHERTYPE_IPV4),
	        .mac_length = 6,
	        .ip_length = 4,
	        .operation = htobe16(asker ? ARP_REPLY : ARP_REQUEST),
	};
	memcpy(arp->sender_mac, link->options.mac, 6);
	memcpy(arp->sender_ip, sender + NET_IPV4_OFFSET, 4);
	if (asker)
		memcpy(arp->target_mac, asker, 6);
	memcpy(arp->target_ip, target + NET_IPV4_OFFSET, 4);
	til_stack_send_frame(stack, link->index, frame, sizeof(frame));
}

static void solicit(struct til_stack *stack, struct til_link *link, const uint8_t source[16], const uint8_t target[16])
{
	const uint8_t group[16] = {0xff, 0x02, [11] = 0x01, 0xff, target[13], target[14], target[15]};
	const uint8_t group_mac[6] = {0x33, 0x33, 0xff, target[13], target[14], target[15]};
	struct discovery message = {.type = ND_SOLICITATION, .option = ND_SOURCE_MAC, .option_units = 1};

	memcpy(message.target, target, 16);
	memcpy(message.mac, link->options.mac, 6);
	net_send_icmp(stack, link, group_mac, source, group, (const uint8_t *)&message,
	              ip_is_set(source) ? sizeof(message) : offsetof(struct discovery, option));
}

/* Send a neighbour advertisement to @asker, or to all nodes if that is NULL. */
static void advertise(struct til_stack *stack, struct til_link *link, const uint8_t *asker, const uint8_t *asker_mac)
{
	struct discovery message = {
	        .type = ND_ADVERTISEMENT,
	        .flags = ND_OVERRIDE | (asker ? ND_SOLICITED : 0),
	        .option = ND_TARGET_MAC,
	        .option_units = 1,
	};

	memcpy(message.target, stack->options.address.ip, 16);
	memcpy(message.mac, link->options.mac, 6);
	net_send_icmp(stack, link, asker ? asker_mac : all_nodes_mac, message.target, asker ? asker : all_nodes,
	              (const uint8_t *)&message, sizeof(message));
}

static void ask_as(struct til_stack *stack, struct til_link *link, const uint8_t source[16], const uint8_t target[16])
{
	til_counter_add(&link->counters.neighbour_requests, 1);
	if (stack->ipv4)
		send_arp(stack, link, NULL, source, target);
	else
		solicit(stack, link, source, target);
}

void net_ask(struct til_stack *stack, struct til_link *link, const uint8_t ip[16])
{
	ask_as(stack, link, stack->options.address.ip, ip);
}

void net_probe_own_address(struct til_stack *stack, struct til_link *link)
{
	/* A kernel that is still in duplicate address detection would take an IPv6 probe for a conflict. */
	if (!link->options.driver_resolves && (stack->ipv4 || !link->options.kernel_answers))
		ask_as(stack, link, unspecified, stack->options.address.ip);
}

void net_announce(struct til_stack *stack, struct til_link *link)
{
	if (stack->ipv4)
		send_arp(stack, link, NULL, stack->options.address.ip, stack->options.address.ip);
	else
		advertise(stack, link, NULL, NULL);
}

void net_receive_arp(struct til_stack *stack, struct til_link *link, const uint8_t *packet, size_t length)
{
	const struct arp *arp = (const struct arp *)packet;
	uint8_t sender[16], target[16];

	if (length < sizeof(*arp) || arp->hardware != htobe16(ARP_ETHERNET) ||
	    arp->protocol != htobe16(TIL_ETHERTYPE_IPV4) || arp->mac_length != 6 || arp->ip_length != 4 ||
	    arp->sender_mac[0] & 1) {
		til_counter_add(&link->counters.drop_bad_neighbour_message, 1);
		return;
	}
	ip_set(sender, AF_INET, arp->sender_ip);
	ip_set(target, AF_INET, arp->target_ip);

	bool asking_us = arp->operation == htobe16(ARP_REQUEST) && net_is_own_ip(stack, target) &&
	                 !net_is_own_mac(stack, arp->sender_mac);

	if (asking_us && net_answers_on(stack, link))
		send_arp(stack, link, arp->sender_mac, target, sender);
	net_learn(stack, link, sender, arp->sender_mac, asking_us);
}

/* The MAC address in option @wanted, else the frame's source; NULL if the options are malformed. */
static const uint8_t *claimed_mac(const struct net_icmp *icmp, uint8_t wanted)
{
	const uint8_t *mac = icmp->source_mac;

	for (size_t at = offsetof(struct discovery, option); at < icmp->length;) {
		const uint8_t *option = icmp->message + at;
		size_t size = icmp->length - at >= ND_OPTION_UNIT ? (size_t)option[1] * ND_OPTION_UNIT : 0;

		if (!size || size > icmp->length - at)
			return NULL;
		if (option[0] == wanted)
			mac = option + 2;
		at += size;
	}
	return mac[0] & 1 ? NULL : mac;
}

bool net_receive_discovery(struct til_stack *stack, const struct net_icmp *icmp)
{
	const struct discovery *message = (const struct discovery *)icmp->message;
	bool solicitation = icmp->message[0] == ND_SOLICITATION;

	if (!solicitation && icmp->message[0] != ND_ADVERTISEMENT)
		return false;

	const uint8_t *mac = claimed_mac(icmp, solicitation ? ND_SOURCE_MAC : ND_TARGET_MAC);

	/* A full hop limit shows that no router passed it on. */
	if (!mac || icmp->length < offsetof(struct discovery, option) || icmp->hop_limit != NET_ND_HOP_LIMIT ||
	    message->code) {
		til_counter_add(&icmp->link->counters.drop_bad_neighbour_message, 1);
	} else if (!solicitation) {
		net_learn(stack, icmp->link, message->target, mac, false);
	} else if (net_is_own_ip(stack, message->target) && !net_is_own_mac(stack, mac)) {
		if (net_answers_on(stack, icmp->link))
			advertise(stack, icmp->link, ip_is_set(icmp->source) ? icmp->source : NULL, mac);
		net_learn(stack, icmp->link, icmp->source, mac, true);
	}
	return true;
}

/* ICMP: answering echoes, measuring a path with them, and noting the errors that routers send. */
#include "net/net.h"

#define ROUND_INTERVAL_NS (50 * NET_MS)

enum {
	ECHO_REPLY = 0,
	UNREACHABLE = 3,
	ECHO_REQUEST = 8,
	V6_UNREACHABLE = 1,
	V6_TOO_BIG = 2,
	V6_ECHO_REQUEST = 128,
	V6_ECHO_REPLY = 129,
	/* An answer counts for this many rounds, so that random loss is not taken for a limit. */
	ROUNDS_REMEMBERED = 3,
};

struct echo {
	uint8_t type;
	uint8_t code;
	uint16_t checksum;
	uint16_t id;
	uint16_t size_index;
	uint32_t round;
} TIL_WIRE;

static uint32_t path_mtu_of(unsigned size_index)
{
	return size_index ? TIL_MIN_PATH_MTU << (size_index - 1) : 0;
}

void net_send_echoes(struct til_stack *stack, struct til_link *link, const struct til_address *peer)
{
	uint8_t mac[6];

	if (link->options.driver_resolves || !til_net_resolve(stack, link->index, peer, mac))
		return;

	struct net_host *host = net_get_host(stack, link->index, peer->ip);

	if (!host || (host->echo_round && stack->now_ns - host->echo_sent_ns < ROUND_INTERVAL_NS))
		return;
	host->echo_round++;
	host->echo_sent_ns = stack->now_ns;
	net_probe_own_address(stack, link);

	uint8_t message[TIL_MAX_FRAME] = {0};

	/* The smallest goes last, so when its reply is here, any larger one without a reply was dropped. */
	for (unsigned size_index = NET_ECHO_SIZES; size_index--;) {
		*(struct echo *)message = (struct echo){
		        .type = stack->ipv4 ? ECHO_REQUEST : V6_ECHO_REQUEST,
		        .id = stack->net->echo_id,
		        .size_index = htobe16((uint16_t)size_index),
		        .round = htobe32(host->echo_round),
		};
		net_send_icmp(stack, link, mac, stack->options.address.ip, peer->ip, message,
		              til_ip_packet_size(stack->ipv4, path_mtu_of(size_index)) - net_ip_header_size(stack));
	}
}

bool net_echoes_answered(const struct net_host *host)
{
	return host && host->answered_round[0] && host->answered_round[0] + ROUNDS_REMEMBERED > host->echo_round;
}

uint32_t net_echoed_path_mtu(const struct net_host *host)
{
	unsigned size_index = NET_ECHO_SIZES - 1;

	while (size_index && !(host->answered_round[size_index] &&
	                       host->answered_round[size_index] + ROUNDS_REMEMBERED > host->answered_round[0]))
		size_index--;
	return path_mtu_of(size_index);
}

static void note_reply(struct til_stack *stack, const struct net_icmp *icmp)
{
	const struct echo *echo = (const struct echo *)icmp->message;
	struct net_host *host = net_find_host(stack, icmp->link->index, icmp->source);

	if (!host || icmp->length < sizeof(*echo) || echo->id != stack->net->echo_id)
		return;

	uint32_t size_index = be16toh(echo->size_index), round = be32toh(echo->round);

	if (size_index >= NET_ECHO_SIZES || round > host->echo_round || round <= host->answered_round[size_index])
		return;
	host->answered_round[size_index] = round;
	if (size_index == 0 && round == host->echo_round)
		host->echo_round_trip_ns = stack->now_ns - host->echo_sent_ns;
}

static void answer(struct til_stack *stack, const struct net_icmp *icmp)
{
	uint8_t reply[TIL_MAX_FRAME];

	if (icmp->length > sizeof(reply) || icmp->source_mac[0] & 1) {
		til_counter_add(&icmp->link->counters.drop_bad_icmp, 1);
		return;
	}
	memcpy(reply, icmp->message, icmp->length);
	reply[0] = stack->ipv4 ? ECHO_REPLY : V6_ECHO_REPLY;
	if (net_send_icmp(stack, icmp->link, icmp->source_mac, stack->options.address.ip, icmp->source, reply,
	                  icmp->length))
		til_counter_add(&icmp->link->counters.echo_replies, 1);
	else
		til_counter_add(&icmp->link->counters.drop_bad_icmp, 1);
}

static enum net_icmp_error classify(const struct til_stack *stack, uint8_t type, uint8_t code)
{
	static const enum net_icmp_error ipv4_codes[] = {
	        NET_NO_ROUTE_BEYOND, NET_HOST_UNREACHABLE, [3] = NET_PORT_CLOSED, NET_TOO_BIG,
	        [9] = NET_FILTERED,  NET_FILTERED,         [13] = NET_FILTERED,
	};
	static const enum net_icmp_error ipv6_codes[] = {
	        NET_NO_ROUTE_BEYOND, NET_FILTERED, [3] = NET_HOST_UNREACHABLE,
	        NET_PORT_CLOSED,     NET_FILTERED, NET_FILTERED,
	};

	if (stack->ipv4)
		return type == UNREACHABLE && code < sizeof(ipv4_codes) / sizeof(*ipv4_codes) ? ipv4_codes[code]
		                                                                              : NET_NO_ERROR;
	if (type == V6_TOO_BIG)
		return NET_TOO_BIG;
	return type == V6_UNREACHABLE && code < sizeof(ipv6_codes) / sizeof(*ipv6_codes) ? ipv6_codes[code]
	                                                                                 : NET_NO_ERROR;
}

/* Anybody can forge an error, so it changes nothing but the words of a later diagnosis. */
static void keep_error(struct til_link *link, struct net_host *host, enum net_icmp_error error, const uint8_t from[16],
                       uint32_t mtu)
{
	til_counter_add(&link->counters.icmp_errors, 1);
	if (!host)
		return;
	host->error = error;
	host->error_ns = host->stack->now_ns;
	host->error_mtu = mtu;
	memcpy(host->error_from, from, 16);
}

static void note_error(struct til_stack *stack, const struct net_icmp *icmp, enum net_icmp_error error)
{
	const uint8_t *quoted = icmp->message + offsetof(struct echo, round);
	uint8_t peer[16];

	if (icmp->length < offsetof(struct echo, round) + net_ip_header_size(stack)) {
		til_counter_add(&icmp->link->counters.drop_bad_icmp, 1);
		return;
	}
	if (stack->ipv4)
		ip_set(peer, AF_INET, ((const struct til_ipv4 *)quoted)->destination);
	else
		memcpy(peer, ((const struct til_ipv6 *)quoted)->destination, 16);
	keep_error(icmp->link, net_find_host(stack, icmp->link->index, peer), error, icmp->source,
	           be32toh(til_load32(icmp->message + 4)) & UINT16_MAX);
}

void net_read_socket_errors(struct til_stack *stack, struct til_link *link)
{
	struct til_icmp_error error;

	while (link->options.sockets->read_error(link->options.context, &error))
		keep_error(link, net_get_host(stack, link->index, error.peer.ip),
		           error.translated ? NET_TRANSLATED : classify(stack, error.type, error.code), error.from.ip,
		           error.mtu);
}

int net_receive_icmp(struct til_stack *stack, const struct net_icmp *icmp)
{
	uint8_t type = icmp->message[0];
	enum net_icmp_error error = classify(stack, type, icmp->message[1]);

	if (type == (stack->ipv4 ? ECHO_REQUEST : V6_ECHO_REQUEST)) {
		if (!icmp->link->options.kernel_answers)
			answer(stack, icmp);
		return TIL_CONSUMED;
	}
	if (type == (stack->ipv4 ? ECHO_REPLY : V6_ECHO_REPLY)) {
		note_reply(stack, icmp);
	} else if (error) {
		note_error(stack, icmp, error);
	} else if (stack->ipv4 || !net_receive_discovery(stack, icmp)) {
		til_counter_add(&icmp->link->counters.drop_other_protocol, 1);
		return TIL_CONSUMED;
	}
	return TIL_OWNER_ALL;
}

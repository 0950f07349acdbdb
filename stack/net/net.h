/* The network layer's state, and what its parts share. Every address here is 16 bytes, as a GID. */
#ifndef TIL_NET_NET_H
#define TIL_NET_NET_H

#include "net/ip.h"
#include "net/network.h"
#include <tillite/neighbour.h>

#define NET_MS UINT64_C(1000000)
#define NET_S (1000 * NET_MS)

enum {
	NET_IPV4_OFFSET = 12, /* Of the address within its GID. */
	NET_HOST_BUCKETS = 256,
	NET_MAX_HOSTS = 8192,
	/* A path is pinged with this many sizes: a small one, then the largest packet of each path MTU. */
	NET_ECHO_SIZES = 6,
	NET_ICMP = 1,
	NET_ICMPV6 = 58,
	NET_ND_HOP_LIMIT = 255,
};

enum net_icmp_error {
	NET_NO_ERROR,
	NET_NO_ROUTE_BEYOND,
	NET_HOST_UNREACHABLE,
	NET_PORT_CLOSED,
	NET_FILTERED,
	NET_TOO_BIG,
	NET_TRANSLATED,
};

/* Two MAC addresses that claimed one IP address. */
struct net_conflict {
	bool seen;
	uint8_t other_mac[6];
	uint64_t seen_ns;
};

/* What is known of one address on one link: as a next hop, as the far end of a path, or both. */
struct net_host {
	LIST_ENTRY(net_host) in_bucket;
	TAILQ_ENTRY(net_host) by_use;
	struct til_stack *stack;
	uint8_t ip[16];
	uint8_t link;

	bool resolved;
	bool is_used; /* A connection has asked for it as a next hop, so a change of @mac must be announced. */
	bool gave_up; /* The latest series of requests had no answer. */
	uint8_t mac[6];
	uint8_t requests; /* ARP requests or solicitations sent since the last answer. */
	uint64_t confirmed_ns;
	struct til_timer retry;
	struct net_conflict conflict;

	uint32_t echo_round;
	uint32_t answered_round[NET_ECHO_SIZES];
	uint64_t echo_sent_ns;
	uint64_t echo_round_trip_ns;

	enum net_icmp_error error;
	uint8_t error_from[16];
	uint32_t error_mtu;
	uint64_t error_ns;
};

struct til_net {
	LIST_HEAD(, net_host) buckets[NET_HOST_BUCKETS];
	TAILQ_HEAD(, net_host) by_use; /* Least recently used first. */
	unsigned host_count;
	uint16_t echo_id;
	struct net_conflict conflict; /* Another host that claims this endpoint's own address. */
	void (*on_neighbour_change)(struct til_stack *stack);
	til_resolver_fn *resolver;
	void *resolver_context;
};

/* An ICMP or ICMPv6 message whose lengths and checksums are right. */
struct net_icmp {
	struct til_link *link;
	const uint8_t *source_mac;
	uint8_t source[16];
	uint8_t hop_limit;
	const uint8_t *message;
	size_t length;
};

/* frame.c */

bool net_is_own_ip(const struct til_stack *stack, const uint8_t ip[16]);
bool net_is_own_mac(const struct til_stack *stack, const uint8_t mac[6]);
size_t net_ip_header_size(const struct til_stack *stack);
/* Write the Ethernet header and the link's tag. Returns where the packet goes. */
uint8_t *net_begin_frame(uint8_t *frame, const struct til_link *link, const uint8_t mac[6], uint16_t ethertype);
/* Adds the IP header and the checksum. Returns false if it does not fit the link. */
bool net_send_icmp(struct til_stack *stack, struct til_link *link, const uint8_t mac[6], const uint8_t source[16],
                   const uint8_t destination[16], const uint8_t *message, size_t length);
/* Returns false, and counts why, unless @packet is a sound ICMP message for this endpoint. */
bool net_parse_icmp(struct til_stack *stack, const uint8_t *packet, size_t length, struct net_icmp *icmp);

/* route.c */

/* The peer itself, the gateway, or NULL if the shared @link does not reach it. */
const uint8_t *net_next_hop(const struct til_stack *stack, const struct til_link *link, const uint8_t peer[16]);

/* neighbour.c */

struct net_host *net_find_host(struct til_stack *stack, unsigned link, const uint8_t ip[16]);
/* Find or add the host. Adding may evict the least recently used. NULL without memory. */
struct net_host *net_get_host(struct til_stack *stack, unsigned link, const uint8_t ip[16]);
void net_forget_link(struct til_stack *stack, unsigned link);
/* Resolve the host's MAC address again, unless it was confirmed within @age_ns. */
void net_refresh(struct net_host *host, uint64_t age_ns);
/* @ip has claimed @mac. An unknown host is added to the table only if it is @asking_us. */
void net_learn(struct til_stack *stack, struct til_link *link, const uint8_t ip[16], const uint8_t mac[6],
               bool asking_us);
bool net_is_silent(const struct net_host *host);
/* Whether this lcore is the one to answer requests for the endpoint's address on @link. */
bool net_answers_on(const struct til_stack *stack, const struct til_link *link);

/* discovery.c: ARP and its IPv6 counterpart */

void net_ask(struct til_stack *stack, struct til_link *link, const uint8_t ip[16]);
/* Ask whether anybody else has this endpoint's address, without claiming it. */
void net_probe_own_address(struct til_stack *stack, struct til_link *link);
void net_announce(struct til_stack *stack, struct til_link *link);
void net_receive_arp(struct til_stack *stack, struct til_link *link, const uint8_t *packet, size_t length);
/* Returns false if it is some other kind of message. */
bool net_receive_discovery(struct til_stack *stack, const struct net_icmp *icmp);

/* echo.c */

/* Returns TIL_OWNER_ALL if the other lcores need a copy of the message, or else TIL_CONSUMED. */
int net_receive_icmp(struct til_stack *stack, const struct net_icmp *icmp);
/* Keep, for diagnoses, the ICMP errors that the driver of a socket link has collected. */
void net_read_socket_errors(struct til_stack *stack, struct til_link *link);
/* Ping @peer once with each size, unless that was done a moment ago. */
void net_send_echoes(struct til_stack *stack, struct til_link *link, const struct til_address *peer);
bool net_echoes_answered(const struct net_host *host);
/* The largest path MTU whose packets came back lately, or 0. */
uint32_t net_echoed_path_mtu(const struct net_host *host);

#endif

/* Messages on what is wrong with a path. Each function returns false, and writes nothing, if it finds no fault. */
#ifndef TIL_NET_EXPLAIN_H
#define TIL_NET_EXPLAIN_H

#include "net/net.h"

#define NET_TRANSLATION_CURE "RoCEv2 cannot cross it, so route between the two, or give containers the host's network"

/* Text returned by value, so that it can be formatted inside the arguments of printf(). */
struct net_text {
	char text[TIL_ADDRESS_TEXT_MAX];
};

struct net_text net_ip_text(const uint8_t ip[16]);
struct net_text net_mac_text(const uint8_t mac[6]);
struct net_text net_address_text(const struct til_address *address);

/* What is known of the way to a peer, over the most promising of the links that reach it. */
struct net_path {
	struct til_stack *stack;
	const struct til_address *peer;
	struct til_link *link;     /* NULL without a route. */
	struct net_host *next_hop; /* These two are NULL until used, and valid until the table next grows. */
	struct net_host *far_end;
};

struct net_path net_path_to(struct til_stack *stack, const struct til_address *peer);
/* Check the next hop and send echoes on every link that reaches the peer. */
void net_suspect_all(struct til_stack *stack, const struct til_address *peer);

bool net_explain_own_conflict(const struct til_stack *stack, char *text, size_t size);
bool net_explain_route(const struct net_path *path, char *text, size_t size);
bool net_explain_neighbour(const struct net_path *path, char *text, size_t size);
bool net_explain_icmp_error(const struct net_path *path, char *text, size_t size);
bool net_explain_large_frames(const struct net_path *path, uint32_t path_mtu, char *text, size_t size);
/* Why small RoCEv2 packets may get no answer when none of the above is the cause. Always writes. */
void net_explain_silence(const struct net_path *path, char *text, size_t size);

#endif

/* What the network layer offers to the layers above it: routes, next hops, path MTUs and diagnoses. */
#ifndef TIL_NET_NETWORK_H
#define TIL_NET_NETWORK_H

#include "core/core.h"

/* From a receive hook: the frame is dealt with. Any other value is the frame's til_frame.owner. */
#define TIL_CONSUMED (-1)

/* Set stack->net. @on_neighbour_change runs when a next hop's MAC is learnt or changes. Returns 0 or -ENOMEM. */
int til_net_create(struct til_stack *stack, void (*on_neighbour_change)(struct til_stack *stack));
/* Does nothing if stack->net is NULL. */
void til_net_destroy(struct til_stack *stack);
/* Call after stack->links[link] went up or down, and before connections move to or from it. */
void til_net_link_changed(struct til_stack *stack, unsigned link);
/* A frame on the link's VLAN that is not UDP to this endpoint's port. @packet follows the Ethernet header and tag. */
int til_net_receive(struct til_stack *stack, unsigned link, const struct til_ethernet *ethernet, uint16_t ethertype,
                    const uint8_t *packet, size_t length);
/* A mask of the links that are up and reach @peer: its point-to-point link alone, if it has one. */
uint64_t til_net_links_to(struct til_stack *stack, const struct til_address *peer);
/* The next hop's MAC on @link. If it is unknown, ask for it (not too often) and return false. */
bool til_net_resolve(struct til_stack *stack, unsigned link, const struct til_address *peer, uint8_t mac[6]);
/* A connection over @link gets no replies: resolve its next hop again and ping the peer. It is rate-limited. */
void til_net_suspect(struct til_stack *stack, unsigned link, const struct til_address *peer);
/*
 * After calls to til_net_suspect(), say in a clause what is wrong with the path of a connection with @path_mtu (0 for
 * small packets only): no route, no neighbour, an address in use twice, an ICMP error, or large frames dropped.
 * Returns false, with an empty text, if nothing is known to be.
 */
bool til_net_explain(struct til_stack *stack, const struct til_address *peer, uint32_t path_mtu, char *text,
                     size_t size);

/* The largest path MTU that every link to @peer carries; 0 if none reaches it or carries even the smallest. */
uint32_t til_stack_path_mtu(struct til_stack *stack, const struct til_address *peer);

/* Returns 0 if @mtu is a path MTU or 0, or else til_fail(-EINVAL). */
int til_check_path_mtu(uint32_t mtu);
/* Returns 0 if every link to @peer carries path MTU @mtu, or for 0 the smallest, or else til_fail(-EMSGSIZE). */
int til_stack_check_path_fits(struct til_stack *stack, const struct til_address *peer, uint32_t mtu);

#endif

/* What the stack needs from the network layer (stack/net) and the connection manager (stack/cm). */
#ifndef TIL_CORE_HOOKS_H
#define TIL_CORE_HOOKS_H

#include "core/core.h"

/* From a receive hook: the frame is dealt with. Any other value is the frame's til_frame.owner. */
#define TIL_CONSUMED (-1)

/* Set stack->net. Returns 0 or a til_fail() code. */
int til_net_create(struct til_stack *stack);
/* Also when stack->net is NULL. */
void til_net_destroy(struct til_stack *stack);
/* After stack->links[link] went up or down, and before the connections move. */
void til_net_link_changed(struct til_stack *stack, unsigned link);
/* A frame on the link's VLAN that is not UDP to this endpoint's port. @packet follows the Ethernet header and tag. */
int til_net_receive(struct til_stack *stack, unsigned link, const struct til_ethernet *ethernet, uint16_t ethertype,
                    const uint8_t *packet, size_t length);
/* A mask of the links that are up and reach @peer: its point-to-point link alone, if it has one. */
uint64_t til_net_links_to(struct til_stack *stack, const struct til_address *peer);
/* The next hop's MAC on @link. If it is unknown, ask for it (not too often) and return false. */
bool til_net_resolve(struct til_stack *stack, unsigned link, const struct til_address *peer, uint8_t mac[6]);
/* A connection over @link hears nothing: check that the next hop is still where it was (not too often). */
void til_net_suspect(struct til_stack *stack, unsigned link, const struct til_address *peer);
/*
 * After calls to til_net_suspect(), say in a clause what is wrong with the path of a connection with @path_mtu (0 for
 * small packets only): no route, no neighbour, an address in use twice, an ICMP error, or large frames dropped.
 * Returns false, with an empty text, if nothing is known to be.
 */
bool til_net_explain(struct til_stack *stack, const struct til_address *peer, uint32_t path_mtu, char *text,
                     size_t size);

/* Set stack->cm. Returns 0 or a til_fail() code. */
int til_cm_create(struct til_stack *stack);
/* Free every id, with no event. It runs before the queue pairs go, and also when stack->cm is NULL. */
void til_cm_free(struct til_stack *stack);
/*
 * A datagram to QP1 that passed the ICRC, Q_Key and length checks. A frame does not carry its sender's own UDP port,
 * so that of @source is a point-to-point link's peer's, or else 4791.
 */
int til_cm_receive(struct til_stack *stack, const struct til_address *source, const uint8_t mad[TIL_MAD_SIZE]);

#endif

/**
 * @file Next hops for a link whose driver finds them, as from the kernel's tables, in place of ARP.
 *
 * This applies to links with til_link_options.driver_resolves. Threading is as in verbs.h.
 */
#ifndef TILLITE_NEIGHBOUR_H
#define TILLITE_NEIGHBOUR_H

#include <tillite/stack.h>

TIL_BEGIN_DECLS

/**
 * Asks for the MAC address behind @p ip: the link's gateway, or a peer within its prefix. With a prefix length of 0
 * that is always the peer itself, so the driver may do the routing too.
 *
 * It must neither block nor call the stack. It is repeated, ever more slowly, until til_stack_set_neighbour()
 * answers, and comes again when the answer has aged or a connection hears nothing.
 */
typedef void til_resolver_fn(void *context, unsigned link, const uint8_t ip[16]);

TIL_API void til_stack_set_resolver(struct til_stack *stack, til_resolver_fn *resolver, void *context);
/** Answer the resolver, or report a change. Addresses that the stack never asked about are ignored. */
TIL_API void til_stack_set_neighbour(struct til_stack *stack, unsigned link, const uint8_t ip[16],
                                     const uint8_t mac[6]);

TIL_END_DECLS

#endif

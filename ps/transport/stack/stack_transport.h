/* Channels on tillite's own stack. Its sinks and connection events run within til_stack_receive(), not poll. */
#ifndef PS_STACK_TRANSPORT_H
#define PS_STACK_TRANSPORT_H

#include "transport/acceptor.h"

/* The queues are sized for @channels channels, of at most @credits credits each. */
int ps_stack_transport_create(struct til_stack *stack, uint32_t channels, uint32_t credits,
                              struct ps_transport **transport);
int ps_stack_transport_listen(struct ps_transport *transport, uint16_t service, const struct ps_acceptor *acceptor);

#endif

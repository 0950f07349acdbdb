/* Channels to a shard on the same loop: the same messages, handed over in memory with no frames and no ICRC. */
#ifndef PS_DIRECT_TRANSPORT_H
#define PS_DIRECT_TRANSPORT_H

#include "transport/acceptor.h"

/* Every connection goes to @acceptor, whatever peer it names. It registers no memory. */
int ps_direct_transport_create(const struct ps_acceptor *acceptor, struct ps_transport **transport);

#endif

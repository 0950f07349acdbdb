/* The worker's channels on a real RDMA NIC, through libibverbs and librdmacm. It needs no engine. */
#ifndef PS_VERBS_TRANSPORT_H
#define PS_VERBS_TRANSPORT_H

#include "transport/channel.h"
#include <tillite/settings.h>

int ps_verbs_transport_create(const struct til_settings *settings, struct ps_transport **transport);
/* Sleep until poll may have an event, a wake or @timeout_ns. Safe while another thread uses the transport. */
void ps_verbs_transport_sleep(struct ps_transport *transport, uint64_t timeout_ns);
/* End the current or next sleep. Any thread. */
void ps_verbs_transport_wake(struct ps_transport *transport);

#endif

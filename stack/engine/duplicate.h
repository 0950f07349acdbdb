/* Whether another host has the endpoint's IPv4 address, by ARP probes (RFC 5227) that fly while DPDK starts. */
#ifndef TILLITE_ENGINE_DUPLICATE_H
#define TILLITE_ENGINE_DUPLICATE_H

#include "engine/site.h"

struct duplicate_probe {
	int socket;
	uint64_t sent_ns;
};

void duplicate_probe_send(struct duplicate_probe *probe, const struct site *site);
/* @retval -EADDRINUSE Someone answered. */
int duplicate_probe_await(const struct duplicate_probe *probe, const struct site *site);
void duplicate_probe_close(struct duplicate_probe *probe);

#endif

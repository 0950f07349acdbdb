/* The kernel's routes and neighbours. til_host_route() is here too. */
#ifndef TILLITE_ENGINE_NETLINK_H
#define TILLITE_ENGINE_NETLINK_H

#include <tillite/host.h>

/* The gateway of the widest route that leaves by interface @p index, if there is one. */
void netlink_gateway(unsigned index, int family, uint8_t gateway[16]);
/* Whether the kernel knows the MAC address of @p ip on interface @p index. */
bool netlink_neighbour(unsigned index, const uint8_t ip[16], uint8_t mac[6]);

#endif

/* The kernel's routing and neighbour tables, read over netlink. */
#ifndef TILLITE_HOST_NETLINK_H
#define TILLITE_HOST_NETLINK_H

#include <tillite/host.h>

/* The gateway of the route with the shortest prefix that leaves by interface @p index; all zeros for none. */
void netlink_gateway(unsigned index, int family, uint8_t gateway[16]);
/* The interface of the main table's best default route, or 0. */
unsigned netlink_default_interface(int family);
/* Whether the kernel knows the MAC address of @p ip on interface @p index. */
bool netlink_neighbour(unsigned index, const uint8_t ip[16], uint8_t mac[6]);

#endif

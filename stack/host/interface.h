/* What Linux says about network interfaces, beyond the public calls of tillite/host.h. */
#ifndef TILLITE_HOST_INTERFACE_H
#define TILLITE_HOST_INTERFACE_H

#include <tillite/host.h>

/* Whether device @p name can send now: it has a carrier, and is not the standby member of a bond. */
bool host_device_is_usable(const char *sysfs, const char *name);

/* Fill in the address, prefix length and gateway of @p interface, if it has an address. IPv4 is preferred. */
void host_read_address(struct til_interface *interface);
/* @return The prefix length of @p ip on the interface that has it, or -1 if none does. */
int host_prefix_of(const uint8_t ip[16]);
/* List the interfaces for an error message, as "eth0 (192.0.2.1/24), eth1". */
void host_list_interfaces(char *text, size_t size);

/*
 * Ask the network of @p interface whether another host has @p ip, by an ARP probe (RFC 5227). It takes 30 ms, and is
 * skipped for IPv6 and without CAP_NET_RAW. @retval -EADDRINUSE Another host answered.
 */
int host_check_duplicate(const struct til_interface *interface, const uint8_t ip[16]);

#endif

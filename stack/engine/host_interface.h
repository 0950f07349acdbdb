/* What the engine asks about interfaces beyond tillite/host.h. */
#ifndef TILLITE_ENGINE_HOST_INTERFACE_H
#define TILLITE_ENGINE_HOST_INTERFACE_H

#include <tillite/host.h>

/* Whether frames can leave by device @p name now: it has a carrier, and is not the standby of a bond. */
bool host_device_is_usable(const char *sysfs, const char *name);
/* Where the card has joined @p member and its other ports in hardware, the member that stands for all; else NULL. */
const struct til_device *host_hardware_bond(const char *sysfs, const struct til_interface *bond,
                                            const struct til_device *member);

/* host_addresses.c */

/* Fill in the address, prefix length and gateway of @p interface, if it has an address. IPv4 comes first. */
void host_read_address(struct til_interface *interface);
/* The prefix length with which some interface has @p ip. @return -1 if none has it. */
int host_prefix_of(const uint8_t ip[16]);
/* Write "eth0 (192.0.2.1/24), eth1". */
void host_list_interfaces(char *text, size_t size);

#endif

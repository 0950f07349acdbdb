/* The BPF filter that keeps the rest of an interface's traffic out of a packet socket. */
#ifndef TILLITE_PORT_PACKET_FILTER_H
#define TILLITE_PORT_PACKET_FILTER_H

#include "port/endpoint_config.h"

/* Pass only the RoCEv2, ARP, neighbour discovery and ICMP frames that are for @p endpoint. */
int packet_filter_attach(int fd, const struct endpoint_config *endpoint, const uint8_t own_mac[6]);

#endif

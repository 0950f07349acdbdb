/* Tillite's 16-byte addresses, and how they turn into the kernel's and into text. */
#ifndef TIL_NET_IP_H
#define TIL_NET_IP_H

#include <netinet/in.h>
#include <tillite/address.h>

union socket_address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

int ip_family(const uint8_t ip[16]);
/* The address as the kernel takes it, and its length: 4 bytes for IPv4, 16 for IPv6. */
const uint8_t *ip_bytes(const uint8_t ip[16]);
size_t ip_size(const uint8_t ip[16]);
void ip_set(uint8_t ip[16], int family, const void *bytes);
/* Neither :: nor 0.0.0.0. */
bool ip_is_set(const uint8_t ip[16]);
bool ip_in_subnet(const uint8_t ip[16], const uint8_t member[16], unsigned prefix_length);
/* Read an address that the settings have checked; "" gives 0.0.0.0. @return Its prefix length, or -1 if it has none. */
int ip_parse(const char *cidr, uint8_t ip[16]);
const char *ip_format(const uint8_t ip[16], char text[TIL_ADDRESS_TEXT_MAX]);
socklen_t ip_socket_address(const uint8_t ip[16], uint16_t port, union socket_address *address);
void ip_from_socket_address(const union socket_address *address, struct til_address *result);

#endif

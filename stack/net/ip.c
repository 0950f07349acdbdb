#include "net/ip.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const uint8_t ipv4_prefix[12] = {[10] = 0xff, [11] = 0xff};

int ip_family(const uint8_t ip[16])
{
	return memcmp(ip, ipv4_prefix, sizeof(ipv4_prefix)) ? AF_INET6 : AF_INET;
}

size_t ip_size(const uint8_t ip[16])
{
	return ip_family(ip) == AF_INET ? 4 : 16;
}

const uint8_t *ip_bytes(const uint8_t ip[16])
{
	return ip + 16 - ip_size(ip);
}

void ip_set(uint8_t ip[16], int family, const void *bytes)
{
	size_t size = family == AF_INET ? 4 : 16;

	memcpy(ip, ipv4_prefix, sizeof(ipv4_prefix));
	memcpy(ip + 16 - size, bytes, size);
}

bool ip_is_set(const uint8_t ip[16])
{
	return memcmp(ip_bytes(ip), &in6addr_any, ip_size(ip)) != 0;
}

bool ip_in_subnet(const uint8_t ip[16], const uint8_t member[16], unsigned prefix_length)
{
	unsigned bits = 128 - 8 * (unsigned)ip_size(member) + prefix_length;

	if (bits >= 128)
		return !memcmp(ip, member, 16);
	return !memcmp(ip, member, bits / 8) && !((ip[bits / 8] ^ member[bits / 8]) >> (8 - bits % 8));
}

const char *ip_format(const uint8_t ip[16], char text[TIL_ADDRESS_TEXT_MAX])
{
	return inet_ntop(ip_family(ip), ip_bytes(ip), text, TIL_ADDRESS_TEXT_MAX);
}

socklen_t ip_socket_address(const uint8_t ip[16], uint16_t port, union socket_address *address)
{
	if (ip_family(ip) == AF_INET) {
		address->v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
		memcpy(&address->v4.sin_addr, ip_bytes(ip), 4);
		return sizeof(address->v4);
	}
	address->v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(port)};
	memcpy(&address->v6.sin6_addr, ip, 16);
	return sizeof(address->v6);
}

void ip_from_socket_address(const union socket_address *address, struct til_address *result)
{
	bool ipv4 = address->any.sa_family == AF_INET;

	ip_set(result->ip, address->any.sa_family, ipv4 ? (const void *)&address->v4.sin_addr : &address->v6.sin6_addr);
	result->udp_port = ntohs(ipv4 ? address->v4.sin_port : address->v6.sin6_port);
}

int ip_parse(const char *cidr, uint8_t ip[16])
{
	const char *slash = strchr(cidr, '/');
	int family = strchr(cidr, ':') ? AF_INET6 : AF_INET;
	char text[TIL_ADDRESS_TEXT_MAX];
	uint8_t bytes[16] = {0};

	snprintf(text, sizeof(text), "%.*s", (int)strcspn(cidr, "/"), cidr);
	inet_pton(family, text, bytes);
	ip_set(ip, family, bytes);
	return slash ? (int)strtol(slash + 1, NULL, 10) : -1;
}

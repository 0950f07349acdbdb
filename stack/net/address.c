#include "net/ip.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

bool til_address_is_ipv4(const struct til_address *address)
{
	return ip_family(address->ip) == AF_INET;
}

static bool parse_ip(const char *text, size_t length, uint8_t ip[16])
{
	char copy[INET6_ADDRSTRLEN];
	struct in_addr ipv4;

	if (length >= sizeof(copy))
		return false;
	memcpy(copy, text, length);
	copy[length] = '\0';
	if (inet_pton(AF_INET, copy, &ipv4) != 1)
		return inet_pton(AF_INET6, copy, ip) == 1;
	ip_set(ip, AF_INET, &ipv4);
	return true;
}

static bool parse_port(const char *text, uint16_t *port)
{
	unsigned value = 0;

	for (; *text >= '0' && *text <= '9' && value <= UINT16_MAX; text++)
		value = value * 10 + (unsigned)(*text - '0');
	*port = (uint16_t)value;
	return *text == '\0' && value >= 1 && value <= UINT16_MAX;
}

int til_address_parse(const char *text, struct til_address *address)
{
	struct til_address parsed = {.udp_port = TIL_ROCE_UDP_PORT};
	const char *ip = text, *ip_end = text + strlen(text), *rest = ip_end;
	const char *colon = strchr(text, ':'), *bracket = strchr(text, ']');

	if (text[0] == '[' && bracket) {
		ip = text + 1;
		ip_end = bracket;
		rest = bracket + 1;
	} else if (colon && colon == strrchr(text, ':')) {
		ip_end = rest = colon;
	}
	if (!parse_ip(ip, (size_t)(ip_end - ip), parsed.ip) || (*rest && *rest != ':'))
		return til_fail(-EINVAL,
		                "'%.80s' is not an IP address; write it as 192.0.2.1, 192.0.2.1:4792, 2001:db8::1 or "
		                "[2001:db8::1]:4792",
		                text);
	if (*rest && !parse_port(rest + 1, &parsed.udp_port))
		return til_fail(-EINVAL, "the UDP port in '%.80s' is not a number from 1 to 65535", text);
	*address = parsed;
	return 0;
}

const char *til_address_format(const struct til_address *address, char text[TIL_ADDRESS_TEXT_MAX])
{
	char ip[TIL_ADDRESS_TEXT_MAX];

	snprintf(text, TIL_ADDRESS_TEXT_MAX, til_address_is_ipv4(address) ? "%s:%u" : "[%s]:%u",
	         ip_format(address->ip, ip), address->udp_port);
	return text;
}

/** @file Endpoints: an IP address and a UDP port. */
#ifndef TILLITE_ADDRESS_H
#define TILLITE_ADDRESS_H

#include <tillite/base.h>

#define TIL_ROCE_UDP_PORT 4791
#define TIL_ADDRESS_TEXT_MAX 56

TIL_BEGIN_DECLS

struct til_address {
	uint8_t ip[16];    /**< As a GID: IPv6, or ::ffff:a.b.c.d. */
	uint16_t udp_port; /**< Host order. */
};

/**
 * Read "192.0.2.1", "192.0.2.1:4792", "2001:db8::1" or "[2001:db8::1]:4792". The port defaults to 4791.
 * @retval -EINVAL @p text is none of these.
 */
TIL_API int til_address_parse(const char *text, struct til_address *address);
/** Write the form that til_address_parse() reads, with the port, and return @p text. */
TIL_API const char *til_address_format(const struct til_address *address, char text[TIL_ADDRESS_TEXT_MAX]);
TIL_API bool til_address_is_ipv4(const struct til_address *address);

TIL_END_DECLS

#endif

/* Where an endpoint stands: its profile, its interfaces, and its address, which no other endpoint then gets. */
#ifndef TILLITE_ENGINE_SITE_H
#define TILLITE_ENGINE_SITE_H

#include <string.h>
#include <tillite/host.h>

enum profile {
	PROFILE_LOCAL,
	PROFILE_KERNEL,
	PROFILE_MLX5,
	PROFILE_CUSTOM
};

struct site {
	enum profile profile;
	struct til_address address;
	uint8_t prefix_length;
	uint8_t gateway[16];
	bool gateway_given; /* The settings name a router, which overrides the kernel's routes. */
	bool kernel_has_address;
	int port_socket; /* Keeps the UDP port from the kernel and from other endpoints. */
	int listener;    /* For local peers. */
	uint64_t host;   /* The same for all who can share a local link. */
	int numa_node;
	unsigned interface_count;
	struct til_interface interfaces[TIL_MAX_PORTS];
};

/* Close it whatever the result. */
int site_open(struct site *site, const struct til_settings *settings);
void site_close(struct site *site);

static inline int address_compare(const struct til_address *a, const struct til_address *b)
{
	int order = memcmp(a->ip, b->ip, sizeof(a->ip));

	return order ? order : a->udp_port - b->udp_port;
}

#endif

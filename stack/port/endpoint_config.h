/* The interfaces and the address that an endpoint has bound. engine/endpoint.c chooses them, and ports use them. */
#ifndef TILLITE_PORT_ENDPOINT_CONFIG_H
#define TILLITE_PORT_ENDPOINT_CONFIG_H

#include <string.h>
#include <sys/types.h>
#include <tillite/host.h>

enum {
	ENDPOINT_NAME_MAX = 48,
	LINK_KEY_SIZE = 33
};

struct endpoint_config {
	char name[ENDPOINT_NAME_MAX]; /* For messages, as "worker-3". */
	struct til_address address;
	uint8_t prefix_length;
	uint8_t gateway[16];
	bool gateway_given; /* The settings name a router, which overrides the kernel's routes. */
	bool kernel_has_address;
	bool shares_address; /* See til_engine_options. */
	int port_socket;     /* Reserves the UDP port against the kernel and other endpoints. */
	int listener;        /* Where processes on this host ask for a shared-memory link. */
	uint64_t host_id;    /* Equal for processes that can share such a link: same boot and network namespace. */
	int numa_node;       /* The NIC's, or -1. */
	unsigned interface_count;
	struct til_interface interfaces[TIL_MAX_PORTS];
	/* A secret in the locator, which gets another user's process a link. "" admits only this user. */
	char link_key[LINK_KEY_SIZE];
};

/* What an endpoint on this host says of itself in its locator. */
struct local_peer {
	struct til_address address;
	uid_t user;
	char link_key[LINK_KEY_SIZE];
};

static inline int address_compare(const struct til_address *a, const struct til_address *b)
{
	int order = memcmp(a->ip, b->ip, sizeof(a->ip));

	return order ? order : a->udp_port - b->udp_port;
}

#endif

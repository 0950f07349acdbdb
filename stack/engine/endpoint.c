/* Chooses an endpoint's interfaces and address, and reserves the address so that no other endpoint gets it. */
#include "engine/engine.h"
#include "host/descriptors.h"
#include "host/interface.h"
#include "host/netlink.h"
#include "host/sysfs.h"
#include "net/ip.h"
#include "net/sharing.h"
#include "port/shm/handshake.h"

#include <errno.h>
#include <inttypes.h>
#include <linux/filter.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
	ADDRESS_TRIES = 1024,
	DEFAULT_IPV4_PREFIX = 24,
	DEFAULT_IPV6_PREFIX = 64
};

static uint64_t identify_host(void)
{
	char boot[SYSFS_TEXT_MAX], text[SYSFS_TEXT_MAX + 64];
	struct stat network = {0};
	uint64_t hash = 0xcbf29ce484222325;

	sysfs_text("/proc", boot, "sys/kernel/random/boot_id");
	stat("/proc/thread-self/ns/net", &network);
	snprintf(text, sizeof(text), "%s %lu", boot, (unsigned long)network.st_ino);
	for (const char *at = text; *at; at++)
		hash = (hash ^ (uint8_t)*at) * 0x100000001b3;
	return hash;
}

/* Without a token anyone may join the job and read its locators, so a key would keep nobody out. */
static int make_link_key(struct endpoint_config *endpoint, const struct til_settings *settings)
{
	uint64_t secret[2];

	if (!*til_settings_text(settings, "token"))
		return 0;
	if (getrandom(secret, sizeof(secret), 0) != sizeof(secret))
		return til_fail(-errno, "cannot get random numbers: %s", strerror(errno));
	snprintf(endpoint->link_key, sizeof(endpoint->link_key), "%016" PRIx64 "%016" PRIx64, secret[0], secret[1]);
	return 0;
}

static int find_interfaces(struct endpoint_config *endpoint, const struct til_settings *settings)
{
	char names[TIL_ERROR_MAX], *rest;
	unsigned devices = 0;

	snprintf(names, sizeof(names), "%s", til_settings_text(settings, "interface"));
	for (char *name = strtok_r(names, ",", &rest); name || !devices; name = strtok_r(NULL, ",", &rest)) {
		struct til_interface interface = {.size = sizeof(interface)};
		int status = til_host_interface(settings, name, &interface);

		if (status)
			return status;
		devices += interface.device_count;
		if (devices > TIL_MAX_PORTS)
			return til_fail(-E2BIG, "the setting `interface` comes to more than %d ports", TIL_MAX_PORTS);
		endpoint->interfaces[endpoint->interface_count++] = interface;
	}
	return 0;
}

/* @return false if @p cidr is empty, 0.0.0.0 or ::, none of which names an address. */
static bool take_given_address(struct endpoint_config *endpoint, const char *cidr)
{
	const struct til_interface *first = &endpoint->interfaces[0];
	uint8_t *ip = endpoint->address.ip;
	int prefix = *cidr ? ip_parse(cidr, ip) : -1;

	if (!ip_is_set(ip))
		return false;
	if (prefix < 0)
		prefix = host_prefix_of(ip);
	if (prefix < 0 && first->has_address && ip_in_subnet(ip, first->address.ip, first->prefix_length))
		prefix = first->prefix_length;
	if (prefix < 0)
		prefix = ip_family(ip) == AF_INET ? DEFAULT_IPV4_PREFIX : DEFAULT_IPV6_PREFIX;
	endpoint->prefix_length = (uint8_t)prefix;
	return true;
}

static int choose_address(struct endpoint_config *endpoint, const struct profile *profile,
                          const struct til_settings *settings)
{
	const struct til_interface *first = &endpoint->interfaces[0];
	char others[256];

	if (endpoint->shares_address && !endpoint->interface_count)
		return 0;
	if (take_given_address(endpoint, til_settings_text(settings, "address")))
		return 0;
	if (first->has_address) {
		endpoint->address = first->address;
		endpoint->prefix_length = first->prefix_length;
	} else if (endpoint->interface_count) {
		host_list_interfaces(others, sizeof(others));
		return til_fail(
		        -EADDRNOTAVAIL,
		        "interface %s has no address; set `address`, as 192.0.2.2/24, or if it is the wrong interface, "
		        "set `interface` to another of %s",
		        first->name, others);
	} else if (profile->open) {
		return til_fail(-EADDRNOTAVAIL, "the %s profile needs the setting `address`, as 192.0.2.2/24",
		                profile->name);
	}
	return 0;
}

static void choose_gateway(struct endpoint_config *endpoint, const char *given)
{
	if (*given)
		ip_parse(given, endpoint->gateway);
	else if (endpoint->interfaces[0].index)
		netlink_gateway(endpoint->interfaces[0].index, ip_family(endpoint->address.ip), endpoint->gateway);
	endpoint->gateway_given = *given && ip_is_set(endpoint->gateway);
}

/* The kernel sees the endpoint's packets too, and would answer them with ICMP errors if the port had no socket. */
static int hold_port(struct endpoint_config *endpoint)
{
	struct sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
	struct sock_fprog drop_all = {1, &drop};
	union socket_address address;
	socklen_t length = ip_socket_address(endpoint->address.ip, endpoint->address.udp_port, &address);

	if ((endpoint->port_socket = fd_socket(address.any.sa_family, SOCK_DGRAM, 0)) < 0)
		return -errno;
	setsockopt(endpoint->port_socket, IPPROTO_IP, IP_FREEBIND, &(int){1}, sizeof(int));
	setsockopt(endpoint->port_socket, SOL_SOCKET, SO_ATTACH_FILTER, &drop_all, sizeof(drop_all));
	return bind(endpoint->port_socket, &address.any, length) ? -errno : 0;
}

static int try_address(struct endpoint_config *endpoint)
{
	int status = endpoint->interface_count ? hold_port(endpoint) : 0;

	if (!status && (endpoint->listener = handshake_listen(&endpoint->address)) >= 0)
		return 0;
	fd_close(&endpoint->port_socket);
	return status ? status : endpoint->listener;
}

/* From 198.18.0.0/15, which is set aside for benchmarks and routed nowhere. */
static void make_up_address(struct endpoint_config *endpoint)
{
	uint32_t random = (uint32_t)til_clock_ns();

	if (getrandom(&random, sizeof(random), GRND_NONBLOCK) < 0)
		random *= 0x9e3779b1;
	ip_set(endpoint->address.ip, AF_INET,
	       (uint8_t[]){198, 18 + (random >> 31), (uint8_t)(random >> 16), 1 + random % 254});
}

static bool has_roce_engine(const struct endpoint_config *endpoint)
{
	for (unsigned index = 0; index < endpoint->interface_count; index++)
		for (unsigned i = 0; i < endpoint->interfaces[index].device_count; i++)
			if (endpoint->interfaces[index].devices[i].roce_enabled)
				return true;
	return false;
}

static int reserve_address(struct endpoint_config *endpoint, const struct til_settings *settings)
{
	/* A NIC's own RoCE engine takes the standard port's packets before any socket or flow rule can. */
	unsigned first_port = TIL_ROCE_UDP_PORT + has_roce_engine(endpoint);
	uint16_t given_port = (uint16_t)til_settings_number(settings, "udp-port");
	bool made_up = !ip_is_set(endpoint->address.ip);
	char text[TIL_ADDRESS_TEXT_MAX];
	unsigned tries = ADDRESS_TRIES;
	int status = -EADDRINUSE;

	if (endpoint->shares_address)
		tries = TIL_ROCE_UDP_PORT + TIL_MAX_SLOTS - first_port;
	for (unsigned try = 0; try < (given_port && !made_up ? 1 : tries) && status == -EADDRINUSE; try++) {
		endpoint->address.udp_port = given_port ? given_port : (uint16_t)(first_port + (made_up ? 0 : try));
		if (made_up)
			make_up_address(endpoint);
		status = try_address(endpoint);
	}
	til_address_format(&endpoint->address, text);
	if (status == -EADDRINUSE && endpoint->shares_address && !given_port)
		return til_fail(status,
		                "at most %d processes can share the address %s, and UDP ports %u to %u are all taken; "
		                "end some, or give this one another `address`",
		                TIL_MAX_SLOTS, ip_format(endpoint->address.ip, text), first_port,
		                endpoint->address.udp_port);
	if (status == -EADDRINUSE)
		return til_fail(status,
		                "UDP port %s is taken, by another endpoint or by Soft-RoCE; "
		                "leave `udp-port` unset to get a free one",
		                text);
	return status ? til_fail(status, "cannot reserve %s: %s", text, strerror(-status)) : 0;
}

int endpoint_share_address(struct endpoint_config *endpoint, struct til_settings *settings)
{
	struct til_interface interface = {.size = sizeof(interface)};
	unsigned port = (unsigned)til_settings_number(settings, "udp-port");
	int status = til_host_shared_interface(settings, &interface);

	if (status)
		return status;
	if (port && !til_is_slot_port(port))
		return til_fail(-EINVAL,
		                "%s is %u, but processes that share an address use UDP ports %d to %d; unset it",
		                til_settings_place(settings, "udp-port"), port, TIL_ROCE_UDP_PORT,
		                TIL_ROCE_UDP_PORT + TIL_MAX_SLOTS - 1);
	endpoint->shares_address = true;
	endpoint->address = interface.address;
	return *til_settings_text(settings, "interface") ? 0 : til_settings_set(settings, "interface", interface.name);
}

int endpoint_open(struct endpoint_config *endpoint, const struct profile *profile, const struct til_settings *settings)
{
	int status = profile->uses_interfaces ? find_interfaces(endpoint, settings) : 0;

	endpoint->host_id = identify_host();
	endpoint->numa_node = -1;
	if (status || (status = make_link_key(endpoint, settings)) ||
	    (status = choose_address(endpoint, profile, settings)))
		return status;
	choose_gateway(endpoint, til_settings_text(settings, "gateway"));
	endpoint->kernel_has_address = endpoint->interface_count && host_prefix_of(endpoint->address.ip) >= 0;
	return reserve_address(endpoint, settings);
}

void endpoint_close(struct endpoint_config *endpoint)
{
	fd_close(&endpoint->port_socket);
	fd_close(&endpoint->listener);
}

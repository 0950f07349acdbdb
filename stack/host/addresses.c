/* The addresses that the kernel has on its interfaces. */
#include "host/interface.h"
#include "host/netlink.h"
#include "net/ip.h"

#include <ifaddrs.h>
#include <stdio.h>
#include <string.h>

/* @return The prefix length, or -1 if the entry is no address that another host could use. */
static int read_ip(const struct ifaddrs *entry, uint8_t ip[16])
{
	const union socket_address *address = (void *)entry->ifa_addr, *mask = (void *)entry->ifa_netmask;
	int bits = 0;

	if (address && mask && address->any.sa_family == AF_INET) {
		ip_set(ip, AF_INET, &address->v4.sin_addr);
		return __builtin_popcount(mask->v4.sin_addr.s_addr);
	}
	if (!address || !mask || address->any.sa_family != AF_INET6 || IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr))
		return -1;
	ip_set(ip, AF_INET6, &address->v6.sin6_addr);
	for (int i = 0; i < 16; i++)
		bits += __builtin_popcount(mask->v6.sin6_addr.s6_addr[i]);
	return bits;
}

static struct ifaddrs *all_addresses(void)
{
	struct ifaddrs *all;

	return getifaddrs(&all) ? NULL : all;
}

/* The first address of interface @p name, preferring IPv4. @return Its prefix length, or -1 if there is none. */
static int first_address(const struct ifaddrs *all, const char *name, uint8_t first[16])
{
	int found = -1, prefix;
	uint8_t ip[16];

	for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
		if (strcmp(entry->ifa_name, name) || (prefix = read_ip(entry, ip)) < 0)
			continue;
		if (found < 0 || (ip_family(ip) == AF_INET && ip_family(first) != AF_INET)) {
			memcpy(first, ip, sizeof(ip));
			found = prefix;
		}
	}
	return found;
}

int host_prefix_of(const uint8_t wanted[16])
{
	struct ifaddrs *all = all_addresses();
	int found = -1, prefix;
	uint8_t ip[16];

	for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
		if ((prefix = read_ip(entry, ip)) >= 0 && !memcmp(ip, wanted, 16))
			found = prefix;
	freeifaddrs(all);
	return found;
}

void host_list_interfaces(char *text, size_t size)
{
	struct ifaddrs *all = all_addresses();
	char ip_text[TIL_ADDRESS_TEXT_MAX];
	size_t used = 0;
	uint8_t ip[16];

	*text = '\0';
	for (const struct ifaddrs *entry = all; entry && used < size; entry = entry->ifa_next) {
		if (!entry->ifa_addr || entry->ifa_addr->sa_family != AF_PACKET)
			continue;

		int prefix = first_address(all, entry->ifa_name, ip);

		used += (size_t)snprintf(text + used, size - used, "%s%s", used ? ", " : "", entry->ifa_name);
		if (prefix >= 0 && used < size)
			used += (size_t)snprintf(text + used, size - used, " (%s/%d)", ip_format(ip, ip_text), prefix);
	}
	freeifaddrs(all);
}

void host_read_address(struct til_interface *interface)
{
	struct ifaddrs *all = all_addresses();
	int prefix = first_address(all, interface->name, interface->address.ip);

	freeifaddrs(all);
	if (prefix < 0)
		return;
	interface->has_address = true;
	interface->prefix_length = (uint8_t)prefix;
	interface->address.udp_port = TIL_ROCE_UDP_PORT;
	netlink_gateway(interface->index, ip_family(interface->address.ip), interface->gateway);
}

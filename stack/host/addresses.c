/* The addresses that the kernel has on its interfaces. */
#include "host/interface.h"
#include "host/netlink.h"
#include "net/ip.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>

/* For IFF_LOWER_UP. It must follow <net/if.h>, whose definitions it then leaves out. */
#include <linux/if.h>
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

/* Set @p name to the interface that has @p wanted or, if that is unset, to one that is up. @return How many fit. */
static unsigned find_interfaces(const uint8_t wanted[16], char name[TIL_INTERFACE_NAME_MAX])
{
	struct ifaddrs *all = all_addresses();
	unsigned count = 0;
	uint8_t ip[16];

	for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
		bool is_up = (entry->ifa_flags & (IFF_LOWER_UP | IFF_LOOPBACK)) == IFF_LOWER_UP;
		int length = (int)strcspn(entry->ifa_name, ":"); /* An address may have a label, as eth0:1. */
		char device[TIL_INTERFACE_NAME_MAX];

		if (read_ip(entry, ip) < 0 || (ip_is_set(wanted) ? memcmp(ip, wanted, sizeof(ip)) != 0 : !is_up))
			continue;
		snprintf(device, sizeof(device), "%.*s", length, entry->ifa_name);
		count += !count || strcmp(device, name) != 0;
		memcpy(name, device, sizeof(device));
	}
	freeifaddrs(all);
	return count;
}

static int choose_interface(const uint8_t given_address[16], char name[TIL_INTERFACE_NAME_MAX])
{
	char others[256];

	if (ip_is_set(given_address) && find_interfaces(given_address, name))
		return 0;
	if (if_indextoname(netlink_default_interface(AF_INET), name) ||
	    if_indextoname(netlink_default_interface(AF_INET6), name))
		return 0;
	snprintf(name, TIL_INTERFACE_NAME_MAX, "lo");
	if (find_interfaces((uint8_t[16]){0}, name) <= 1)
		return 0;
	host_list_interfaces(others, sizeof(others));
	return til_fail(-ENODEV,
	                "several interfaces are up, and there is no default route; set `interface` to one of %s",
	                others);
}

int til_host_shared_interface(const struct til_settings *settings, struct til_interface *out)
{
	struct til_interface interface = {.size = sizeof(interface)};
	bool is_named = settings && *til_settings_text(settings, "interface");
	char name[TIL_INTERFACE_NAME_MAX] = "";
	uint8_t given[16];
	int status;

	ip_parse(settings ? til_settings_text(settings, "address") : "", given);
	if (out->size < sizeof(out->size))
		return til_fail(-EINVAL, "struct til_interface has size %zu; set it to sizeof(struct til_interface)",
		                out->size);
	if ((!is_named && (status = choose_interface(given, name))) ||
	    (status = til_host_interface(settings, is_named ? NULL : name, &interface)))
		return status;
	if (ip_is_set(given))
		memcpy(interface.address.ip, given, sizeof(given));
	else if (!interface.has_address && interface.is_loopback) /* It is down, as in a new network namespace. */
		ip_parse("127.0.0.1", interface.address.ip);
	else if (!interface.has_address)
		return til_fail(-EADDRNOTAVAIL, "interface %s has no address; set `interface` to another, or `address`",
		                interface.name);
	interface.has_address = true;
	interface.address.udp_port = TIL_ROCE_UDP_PORT;
	interface.size = out->size;
	memcpy(out, &interface, til_min(out->size, sizeof(interface)));
	return 0;
}

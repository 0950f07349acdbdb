#include "engine/duplicate.h"
#include "engine/guest.h"
#include "net/ip.h"

#include <errno.h>
#include <ifaddrs.h>
#include <netinet/if_ether.h>
#include <netpacket/packet.h>
#include <poll.h>

enum {
	PATIENCE_NS = 30000000
};

void duplicate_probe_send(struct duplicate_probe *probe, const struct site *site)
{
	const struct til_interface *interface = &site->interfaces[0];
	struct sockaddr_ll everyone = {
	        .sll_family = AF_PACKET,
	        .sll_protocol = htons(ETH_P_ARP),
	        .sll_ifindex = (int)interface->index,
	        .sll_halen = ETH_ALEN,
	        .sll_addr = {0xff, 0xff, 0xff, 0xff, 0xff, 0xff},
	};
	struct ether_arp request = {
	        .ea_hdr = {htons(ARPHRD_ETHER), htons(ETH_P_IP), ETH_ALEN, 4, htons(ARPOP_REQUEST)}};

	*probe = (struct duplicate_probe){.socket = -1, .sent_ns = til_clock_ns()};
	if (!interface->index || interface->is_loopback || !til_address_is_ipv4(&site->address))
		return;
	memcpy(request.arp_sha, interface->mac, ETH_ALEN);
	memcpy(request.arp_tpa, ip_bytes(site->address.ip), 4);
	probe->socket = guest_socket(AF_PACKET, SOCK_DGRAM, 0);
	if (probe->socket >= 0 &&
	    (bind(probe->socket, (struct sockaddr *)&everyone, sizeof(everyone)) ||
	     sendto(probe->socket, &request, sizeof(request), 0, (struct sockaddr *)&everyone, sizeof(everyone)) < 0))
		guest_close(&probe->socket);
}

/* The kernel and this host's other endpoints may share the address, and answer by any interface. */
static bool is_of_this_host(const uint8_t mac[ETH_ALEN])
{
	struct ifaddrs *all;
	bool found = false;

	if (getifaddrs(&all))
		return true;
	for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
		if (entry->ifa_addr && entry->ifa_addr->sa_family == AF_PACKET)
			found |= !memcmp(((struct sockaddr_ll *)entry->ifa_addr)->sll_addr, mac, ETH_ALEN);
	freeifaddrs(all);
	return found;
}

int duplicate_probe_await(const struct duplicate_probe *probe, const struct site *site)
{
	struct pollfd readable = {.fd = probe->socket, .events = POLLIN};
	uint64_t deadline = probe->sent_ns + PATIENCE_NS;
	char text[TIL_ADDRESS_TEXT_MAX];
	struct ether_arp answer;
	const uint8_t *mac = answer.arp_sha;

	for (unsigned left = 4096; probe->socket >= 0 && left; left--) {
		uint64_t now = til_clock_ns();

		if (poll(&readable, 1, now < deadline ? (int)((deadline - now) / 1000000) : 0) == 0)
			break;
		if (recv(probe->socket, &answer, sizeof(answer), 0) == sizeof(answer) &&
		    !memcmp(answer.arp_spa, ip_bytes(site->address.ip), 4) && !is_of_this_host(mac))
			return til_fail(
			        -EADDRINUSE,
			        "duplicate address: %02x:%02x:%02x:%02x:%02x:%02x on the network of %s also has %s; "
			        "give one of the two another `address`",
			        mac[0], mac[1], mac[2], mac[3], mac[4], mac[5], site->interfaces[0].name,
			        ip_format(site->address.ip, text));
	}
	return 0;
}

void duplicate_probe_close(struct duplicate_probe *probe)
{
	guest_close(&probe->socket);
}

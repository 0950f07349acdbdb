#include "host/descriptors.h"
#include "host/interface.h"
#include "net/ip.h"

#include <errno.h>
#include <ifaddrs.h>
#include <netinet/if_ether.h>
#include <netpacket/packet.h>
#include <poll.h>
#include <string.h>

enum {
	REPLY_WAIT_NS = 30000000,
	MAX_REPLIES = 4096, /* Other hosts' ARP traffic must not keep the wait going. */
};

static bool send_probe(int fd, const struct til_interface *interface, const uint8_t ip[16])
{
	struct sockaddr_ll broadcast = {
	        .sll_family = AF_PACKET,
	        .sll_protocol = htons(ETH_P_ARP),
	        .sll_ifindex = (int)interface->index,
	        .sll_halen = ETH_ALEN,
	        .sll_addr = {0xff, 0xff, 0xff, 0xff, 0xff, 0xff},
	};
	struct ether_arp request = {
	        .ea_hdr = {htons(ARPHRD_ETHER), htons(ETH_P_IP), ETH_ALEN, 4, htons(ARPOP_REQUEST)}};

	memcpy(request.arp_sha, interface->mac, ETH_ALEN);
	memcpy(request.arp_tpa, ip_bytes(ip), 4);
	return bind(fd, (struct sockaddr *)&broadcast, sizeof(broadcast)) == 0 &&
	       sendto(fd, &request, sizeof(request), 0, (struct sockaddr *)&broadcast, sizeof(broadcast)) > 0;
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

static int await_reply(int fd, const struct til_interface *interface, const uint8_t ip[16])
{
	struct pollfd readable = {.fd = fd, .events = POLLIN};
	uint64_t deadline = til_clock_ns() + REPLY_WAIT_NS;
	char text[TIL_ADDRESS_TEXT_MAX];
	struct ether_arp answer;
	const uint8_t *mac = answer.arp_sha;

	for (unsigned left = MAX_REPLIES; left; left--) {
		uint64_t now = til_clock_ns();

		if (poll(&readable, 1, now < deadline ? (int)((deadline - now) / 1000000) : 0) == 0)
			break;
		if (recv(fd, &answer, sizeof(answer), 0) == sizeof(answer) &&
		    !memcmp(answer.arp_spa, ip_bytes(ip), 4) && !is_of_this_host(mac))
			return til_fail(
			        -EADDRINUSE,
			        "duplicate address: %02x:%02x:%02x:%02x:%02x:%02x on the network of %s also has %s; "
			        "give one of the two another `address`",
			        mac[0], mac[1], mac[2], mac[3], mac[4], mac[5], interface->name, ip_format(ip, text));
	}
	return 0;
}

int host_check_duplicate(const struct til_interface *interface, const uint8_t ip[16])
{
	if (!interface->index || interface->is_loopback || ip_family(ip) != AF_INET)
		return 0;

	int fd = fd_socket(AF_PACKET, SOCK_DGRAM, 0);
	int status = fd >= 0 && send_probe(fd, interface, ip) ? await_reply(fd, interface, ip) : 0;

	fd_close(&fd);
	return status;
}

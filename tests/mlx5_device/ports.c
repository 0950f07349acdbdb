/* The wire. Frames arrive in a mapped ring, because only real root may enlarge a socket's buffer. */
#include "device.h"

#include <linux/ethtool.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/sockios.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
	/* More than a receive ring holds, so that an overrun happens there, where it is counted. */
	SLOTS = 4096,
	SLOTS_PER_BLOCK = 16,
	SLOT_OVERHEAD = 128,
	/* A block of slots must be whole pages. */
	SLOT_ALIGNMENT = 4096 / SLOTS_PER_BLOCK
};

static int ask_kernel(const struct port *port, unsigned long request, struct ifreq *answer)
{
	snprintf(answer->ifr_name, sizeof(answer->ifr_name), "%s", port->name);
	return ioctl(port->fd, request, answer);
}

int port_open(struct port *port, const char *name)
{
	struct ifreq answer = {0};
	int version = TPACKET_V2, yes = 1;

	snprintf(port->name, sizeof(port->name), "%s", name);
	port->fd = socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0);
	if (port->fd < 0 || ask_kernel(port, SIOCGIFMTU, &answer))
		return -1;
	port->mtu = (unsigned)answer.ifr_mtu;
	port->slot_size = (port->mtu + SLOT_OVERHEAD + SLOT_ALIGNMENT - 1) / SLOT_ALIGNMENT * SLOT_ALIGNMENT;

	struct tpacket_req ring = {port->slot_size * SLOTS_PER_BLOCK, SLOTS / SLOTS_PER_BLOCK, port->slot_size, SLOTS};
	struct sockaddr_ll address = {
	        .sll_family = AF_PACKET, .sll_protocol = htobe16(ETH_P_ALL), .sll_ifindex = (int)if_nametoindex(name)};

	if (setsockopt(port->fd, SOL_PACKET, PACKET_VERSION, &version, sizeof(version)) ||
	    setsockopt(port->fd, SOL_PACKET, PACKET_IGNORE_OUTGOING, &yes, sizeof(yes)) ||
	    setsockopt(port->fd, SOL_PACKET, PACKET_RX_RING, &ring, sizeof(ring)))
		return -1;

	void *slots = mmap(NULL, (size_t)SLOTS * port->slot_size, PROT_READ | PROT_WRITE, MAP_SHARED, port->fd, 0);

	if (slots == MAP_FAILED)
		return -1;
	port->slots = slots;
	port_check_carrier(port);
	return bind(port->fd, (struct sockaddr *)&address, sizeof(address));
}

void port_close(struct port *port)
{
	if (port->slots)
		munmap(port->slots, (size_t)SLOTS * port->slot_size);
	if (port->fd >= 0)
		close(port->fd);
}

void port_check_carrier(struct port *port)
{
	struct ethtool_value link = {.cmd = ETHTOOL_GLINK};
	int error;

	port->has_carrier = ask_kernel(port, SIOCETHTOOL, &(struct ifreq){.ifr_data = (char *)&link}) == 0 && link.data;
	/* An interface that goes down leaves an error on the socket, which would end every wait until it is read. */
	getsockopt(port->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof(error)});
}

bool port_send(struct port *port, struct iovec *parts, unsigned count)
{
	return port->has_carrier && sendmsg(port->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = count}, 0) > 0;
}

static struct tpacket2_hdr *next_slot(const struct port *port)
{
	return (struct tpacket2_hdr *)(port->slots + (size_t)port->next_slot * port->slot_size);
}

bool port_peek(struct port *port, struct frame *frame)
{
	struct tpacket2_hdr *slot = next_slot(port);
	uint32_t status = __atomic_load_n(&slot->tp_status, __ATOMIC_ACQUIRE);

	if (!(status & TP_STATUS_USER))
		return false;
	*frame = (struct frame){
	        .data = slot->tp_len <= port->mtu + ETH_HLEN ? (uint8_t *)slot + slot->tp_mac : NULL,
	        .length = slot->tp_len,
	        .is_tagged = status & TP_STATUS_VLAN_VALID,
	        .tag = slot->tp_vlan_tci,
	};
	return true;
}

void port_release(struct port *port)
{
	__atomic_store_n(&next_slot(port)->tp_status, TP_STATUS_KERNEL, __ATOMIC_RELEASE);
	port->next_slot = (port->next_slot + 1) % SLOTS;
}

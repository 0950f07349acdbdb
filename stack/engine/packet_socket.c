#include "engine/packet_socket.h"
#include "engine/guest.h"
#include "net/ip.h"

#include <dirent.h>
#include <errno.h>
#include <linux/if_packet.h>
#include <pcap/pcap.h>
#include <stdlib.h>
#include <sys/mman.h>

static size_t rings_size(unsigned frames)
{
	return 2 * (size_t)frames * PACKET_FRAME_BYTES;
}

static bool is_packet_socket_on(int fd, unsigned index)
{
	struct sockaddr_ll address = {0};
	socklen_t size = sizeof(address);

	return getsockname(fd, (struct sockaddr *)&address, &size) == 0 && address.sll_family == AF_PACKET &&
	       address.sll_ifindex == (int)index;
}

/* The driver opens its queues in order, so their descriptors rise. Only a socket with such rings can be mapped. */
unsigned packet_socket_find(unsigned index, unsigned frames, struct packet_socket *sockets, unsigned limit)
{
	DIR *descriptors = opendir("/proc/self/fd");
	unsigned count = 0;

	for (struct dirent *entry; descriptors && count < limit && (entry = readdir(descriptors));) {
		int fd = (int)strtol(entry->d_name, NULL, 10);

		if (entry->d_name[0] == '.' || !is_packet_socket_on(fd, index))
			continue;

		void *rings = mmap(NULL, rings_size(frames), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

		if (rings != MAP_FAILED)
			sockets[count++] =
			        (struct packet_socket){.fd = guest_adopt(fd), .rings = rings, .frames = frames};
	}
	if (descriptors)
		closedir(descriptors);
	return count;
}

/* The kernel has taken any VLAN tag off before the filter runs. Where it has the address, it answers echoes. */
static void describe_traffic(char *text, size_t size, const struct site *site, const uint8_t own[6])
{
	char ip[TIL_ADDRESS_TEXT_MAX];
	bool v4 = til_address_is_ipv4(&site->address);
	const char *echo = v4 ? " and icmp[0] != 8" : " and ip6[40] != 128";

	ip_format(site->address.ip, ip);
	snprintf(text, size,
	         "not ether src %02x:%02x:%02x:%02x:%02x:%02x and "
	         "((%s) or (%s dst host %s and (udp dst port %u or (%s%s))))",
	         own[0], own[1], own[2], own[3], own[4], own[5],
	         v4 ? "arp" : "icmp6 and (ip6[40] = 135 or ip6[40] = 136)", v4 ? "ip" : "ip6", ip,
	         site->address.udp_port, v4 ? "icmp" : "icmp6", site->kernel_has_address ? echo : "");
}

static int attach_filter(int fd, const char *expression)
{
	pcap_t *compiler = pcap_open_dead(DLT_EN10MB, PACKET_FRAME_BYTES);
	struct bpf_program program;
	int status;

	if (!compiler)
		return til_fail(-ENOMEM, "out of memory for a packet filter");
	if (pcap_compile(compiler, &program, expression, 1, PCAP_NETMASK_UNKNOWN)) {
		status = til_fail(-EINVAL, "cannot compile the packet filter \"%s\": %s", expression,
		                  pcap_geterr(compiler));
	} else {
		/* struct sock_fprog, whose header clashes with libpcap's. */
		struct {
			unsigned short length;
			struct bpf_insn *instructions;
		} filter = {(unsigned short)program.bf_len, program.bf_insns};

		status = setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter));
		if (status)
			status = til_fail(-errno, "cannot attach a packet filter: %s", strerror(errno));
		pcap_freecode(&program);
	}
	pcap_close(compiler);
	return status;
}

int packet_socket_filter(const struct packet_socket *socket, const struct site *site, const struct til_device *device)
{
	struct packet_mreq multicast = {.mr_ifindex = (int)device->index, .mr_type = PACKET_MR_ALLMULTI};
	int buffer = (int)rings_size(socket->frames);
	char expression[384];

	/* Neighbour solicitations for an address that the kernel lacks go to a group that it has not joined. */
	if (!til_address_is_ipv4(&site->address) && !site->kernel_has_address)
		setsockopt(socket->fd, SOL_PACKET, PACKET_ADD_MEMBERSHIP, &multicast, sizeof(multicast));
	if (setsockopt(socket->fd, SOL_SOCKET, SO_SNDBUFFORCE, &buffer, sizeof(buffer)))
		setsockopt(socket->fd, SOL_SOCKET, SO_SNDBUF, &buffer, sizeof(buffer));
	describe_traffic(expression, sizeof(expression), site, device->mac);
	return attach_filter(socket->fd, expression);
}

int packet_socket_share(const struct packet_socket *sockets, unsigned count)
{
	int group = (PACKET_FANOUT_HASH | PACKET_FANOUT_FLAG_UNIQUEID) << 16;

	for (unsigned i = 0; count > 1 && i < count; i++) {
		/* Without seccomp, the driver has made a group already. */
		if (setsockopt(sockets[i].fd, SOL_PACKET, PACKET_FANOUT, &group, sizeof(group)) && errno != EALREADY)
			return til_fail(-errno,
			                "cannot share an interface's frames among lcores: %s; set `lcores` to 1",
			                strerror(errno));
		getsockopt(sockets[i].fd, SOL_PACKET, PACKET_FANOUT, &group, &(socklen_t){sizeof(group)});
		group = PACKET_FANOUT_HASH << 16 | (group & 0xffff);
	}
	return 0;
}

void packet_socket_release(struct packet_socket *socket)
{
	if (!socket->rings)
		return;
	guest_disown(socket->fd);
	munmap(socket->rings, rings_size(socket->frames));
	socket->rings = NULL;
}

static struct tpacket2_hdr *outgoing(const struct packet_socket *socket, unsigned position)
{
	return (void *)(socket->rings + (size_t)(socket->frames + position % socket->frames) * PACKET_FRAME_BYTES);
}

static uint32_t status_at(const struct packet_socket *socket, unsigned position)
{
	return __atomic_load_n(&outgoing(socket, position)->tp_status, __ATOMIC_ACQUIRE);
}

unsigned packet_socket_room(const struct packet_socket *socket, unsigned n)
{
	unsigned room = 0;

	while (room < n && !(status_at(socket, socket->head + room) & (TP_STATUS_SEND_REQUEST | TP_STATUS_SENDING)))
		room++;
	return room;
}

static int kick(const struct packet_socket *socket)
{
	return send(socket->fd, NULL, 0, MSG_DONTWAIT) < 0 ? errno : 0;
}

unsigned packet_socket_sent(struct packet_socket *socket, unsigned n, int error)
{
	unsigned refused = 0;

	for (socket->head += n; socket->tail != socket->head; socket->tail++) {
		if (!(status_at(socket, socket->tail) & TP_STATUS_SEND_REQUEST))
			continue;
		if (!error || error == EAGAIN)
			break;
		/* The kernel skips a frame that is too long. */
		outgoing(socket, socket->tail)->tp_len = PACKET_FRAME_BYTES + 1;
		refused++;
		error = kick(socket);
	}
	return refused;
}

unsigned packet_socket_flush(struct packet_socket *socket)
{
	return socket->tail == socket->head ? 0 : packet_socket_sent(socket, 0, kick(socket));
}

unsigned packet_socket_missed(const struct packet_socket *socket)
{
	struct tpacket_stats statistics = {0};
	socklen_t size = sizeof(statistics);

	getsockopt(socket->fd, SOL_PACKET, PACKET_STATISTICS, &statistics, &size);
	return statistics.tp_drops;
}

/*
 * The `kernel` profile's back end: an AF_PACKET socket for each lcore, on any Ethernet device.
 * Frames are read in place in the socket's memory-mapped ring, and a burst is sent with one system call.
 */
#include "host/descriptors.h"
#include "port/backends.h"
#include "port/packet/filter.h"

#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <sys/mman.h>

enum {
	SLOT_BYTES = 68 * 64, /* The kernel's header and the largest frame. */
	RING_SLOTS = 1024,
	RING_BYTES = RING_SLOTS * SLOT_BYTES,
	BLOCK_BYTES = 16 * SLOT_BYTES, /* Whole slots and whole 4 KiB pages. */
	/* The kernel puts a frame 66 bytes into its slot, plus this many. */
	RESERVED_BYTES = 64 + PORT_FRAME_OFFSET - 66,
	VLAN_TAG_BYTES = 4,
};

struct packet_queue {
	struct port_queue base; /* Its wake_fd is the socket. */
	uint8_t *ring;
	unsigned released; /* Slots from `released` up to `received` are lent to the engine. */
	unsigned received;
	unsigned sent; /* Messages from `sent` up to `queued` wait for room in the socket. */
	unsigned queued;
	struct mmsghdr messages[PORT_BURST];
	struct iovec vectors[PORT_BURST];
	_Alignas(64) uint8_t buffers[PORT_BURST][SLOT_BYTES];
};

struct packet_port {
	struct port base;
	_Atomic uint64_t missed; /* The kernel resets its own count each time that it is read. */
};

static struct tpacket2_hdr *slot_at(const struct packet_queue *queue, unsigned position)
{
	return (struct tpacket2_hdr *)(queue->ring + (size_t)(position % RING_SLOTS) * SLOT_BYTES);
}

/* The kernel moves a VLAN tag into the slot's header, but the stack and captures expect the frame as it was sent. */
static void restore_vlan_tag(struct til_frame *frame, const struct tpacket2_hdr *slot)
{
	uint16_t tag[] = {htons(ETH_P_8021Q), htons(slot->tp_vlan_tci)};

	frame->data = memmove(frame->data - VLAN_TAG_BYTES, frame->data, 2 * ETH_ALEN);
	frame->length += VLAN_TAG_BYTES;
	memcpy(frame->data + 2 * ETH_ALEN, tag, sizeof(tag));
}

static unsigned receive(struct port_queue *base, struct til_frame *frames, uint8_t *links, unsigned n)
{
	struct packet_queue *queue = (struct packet_queue *)base;
	unsigned count = 0;

	while (queue->released != queue->received)
		__atomic_store_n(&slot_at(queue, queue->released++)->tp_status, TP_STATUS_KERNEL, __ATOMIC_RELEASE);
	for (; count < n; count++, queue->received++) {
		struct tpacket2_hdr *slot = slot_at(queue, queue->received);
		uint32_t status = __atomic_load_n(&slot->tp_status, __ATOMIC_ACQUIRE);

		if (!(status & TP_STATUS_USER))
			break;
		frames[count] = (struct til_frame){(uint8_t *)slot + slot->tp_mac, (uint16_t)slot->tp_snaplen};
		links[count] = (uint8_t)base->port->first_link;
		if (status & TP_STATUS_VLAN_VALID)
			restore_vlan_tag(&frames[count], slot);
		__builtin_prefetch(frames[count].data);
	}
	return count;
}

static unsigned claim(struct port_queue *base, unsigned link, struct til_frame *frames, unsigned n)
{
	struct packet_queue *queue = (struct packet_queue *)base;

	(void)link;
	if (queue->sent != queue->queued)
		return 0;
	for (unsigned i = 0; i < n; i++)
		frames[i] = (struct til_frame){.data = queue->buffers[i] + PORT_FRAME_OFFSET};
	return n;
}

static bool flush(struct port_queue *base)
{
	struct packet_queue *queue = (struct packet_queue *)base;

	while (queue->sent != queue->queued) {
		int sent = sendmmsg(base->wake_fd, queue->messages + queue->sent, queue->queued - queue->sent, 0);

		if (sent < 0 && errno == EAGAIN)
			return true;
		/* A frame that the device or its queueing discipline refuses is lost, as it could be on the wire. */
		if (sent < 0)
			til_counter_add(&base->tx_dropped, 1);
		queue->sent += sent < 0 ? 1 : (unsigned)sent;
	}
	return false;
}

static bool send_burst(struct port_queue *base, unsigned link, const struct til_frame *frames, unsigned n)
{
	struct packet_queue *queue = (struct packet_queue *)base;

	(void)link;
	assert(queue->sent == queue->queued && n <= PORT_BURST);
	for (unsigned i = 0; i < n; i++) {
		queue->vectors[i] = (struct iovec){frames[i].data, port_pad(&frames[i])};
		queue->messages[i].msg_hdr = (struct msghdr){.msg_iov = &queue->vectors[i], .msg_iovlen = 1};
	}
	queue->sent = 0;
	queue->queued = n;
	return flush(base);
}

static void detach(struct port_queue *base, unsigned link, char why[TIL_ERROR_MAX])
{
	struct packet_queue *queue = (struct packet_queue *)base;

	(void)link, (void)why;
	til_counter_add(&base->tx_dropped, queue->queued - queue->sent);
	queue->sent = queue->queued;
}

static struct port_drops read_drops(struct port *base)
{
	struct packet_port *port = (struct packet_port *)base;

	for (unsigned lcore = 0; lcore < base->config->lcores; lcore++) {
		struct tpacket_stats statistics = {0};

		getsockopt(base->queues[lcore]->wake_fd, SOL_PACKET, PACKET_STATISTICS, &statistics,
		           &(socklen_t){sizeof(statistics)});
		port->missed += statistics.tp_drops;
	}
	return (struct port_drops){.rx_missed = port->missed};
}

static void close_port(struct port *port)
{
	for (unsigned lcore = 0; lcore < port->config->lcores; lcore++) {
		struct packet_queue *queue = (struct packet_queue *)port->queues[lcore];

		if (queue->ring)
			munmap(queue->ring, RING_BYTES);
		fd_close(&queue->base.wake_fd);
	}
	port_free(port);
}

static const struct port_ops packet_ops = {
        .receive = receive,
        .claim = claim,
        .send = send_burst,
        .flush = flush,
        .detach = detach,
        .read_drops = read_drops,
        .close = close_port,
};

static int set_option(int fd, int level, int name, int value)
{
	return setsockopt(fd, level, name, &value, sizeof(value));
}

static int map_ring(struct packet_queue *queue)
{
	struct tpacket_req ring = {BLOCK_BYTES, RING_BYTES / BLOCK_BYTES, SLOT_BYTES, RING_SLOTS};
	int fd = queue->base.wake_fd;
	void *memory;

	if (set_option(fd, SOL_PACKET, PACKET_VERSION, TPACKET_V2) ||
	    set_option(fd, SOL_PACKET, PACKET_RESERVE, RESERVED_BYTES) ||
	    setsockopt(fd, SOL_PACKET, PACKET_RX_RING, &ring, sizeof(ring)) ||
	    (memory = mmap(NULL, RING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED)
		return til_blame_address_space(til_fail(-ENOMEM, "cannot make a receive ring of %d KiB for %s: %s",
		                                        RING_BYTES >> 10, queue->base.port->name, strerror(errno)),
		                               RING_BYTES);
	queue->ring = memory;
	/* A forked child's mapping would keep the socket open. */
	madvise(memory, RING_BYTES, MADV_DONTFORK);
	return 0;
}

static int open_socket(struct packet_queue *queue, const struct til_device *device)
{
	const struct endpoint_config *endpoint = queue->base.port->config->endpoint;
	struct sockaddr_ll address = {AF_PACKET, htons(ETH_P_ALL), (int)device->index};
	struct packet_mreq multicast = {.mr_ifindex = (int)device->index, .mr_type = PACKET_MR_ALLMULTI};
	int status, fd = queue->base.wake_fd = fd_socket(AF_PACKET, SOCK_RAW, 0);

	if (fd < 0 && errno == EPERM)
		return til_fail(
		        -EPERM,
		        "missing capability: the kernel profile needs CAP_NET_RAW to use %s; run as root, grant it "
		        "(AmbientCapabilities=, --cap-add NET_RAW, setcap cap_net_raw+ep), or on one host set "
		        "`profile` to local",
		        device->name);
	if (fd < 0)
		return til_fail(-errno, "cannot open a packet socket for %s: %s", device->name, strerror(errno));
	if ((status = map_ring(queue)) || (status = packet_filter_attach(fd, endpoint, device->mac)))
		return status;
	/* Neighbour solicitations for an address that the kernel lacks go to a group that it has not joined. */
	if (!til_address_is_ipv4(&endpoint->address) && !endpoint->kernel_has_address)
		setsockopt(fd, SOL_PACKET, PACKET_ADD_MEMBERSHIP, &multicast, sizeof(multicast));
	/* Only CAP_NET_ADMIN may exceed the system's limit on buffers. */
	if (set_option(fd, SOL_SOCKET, SO_SNDBUFFORCE, 2 * RING_BYTES))
		set_option(fd, SOL_SOCKET, SO_SNDBUF, 2 * RING_BYTES);
	/* Interface 0 would mean all of them. */
	if (!device->index || bind(fd, (struct sockaddr *)&address, sizeof(address)))
		return til_fail(-ENODEV, "cannot bind a packet socket to %s; check `interface`", device->name);
	return 0;
}

/* Have the kernel spread the device's frames over the lcores' sockets, by a hash of their flow. */
static int join_fanout_group(const struct port *port)
{
	int group = (PACKET_FANOUT_HASH | PACKET_FANOUT_FLAG_UNIQUEID) << 16;

	for (unsigned lcore = 0; lcore < port->config->lcores; lcore++) {
		int fd = port->queues[lcore]->wake_fd;

		if (set_option(fd, SOL_PACKET, PACKET_FANOUT, group) ||
		    getsockopt(fd, SOL_PACKET, PACKET_FANOUT, &group, &(socklen_t){sizeof(group)}))
			return til_fail(-errno, "cannot share the frames of %s among lcores: %s; set `lcores` to 1",
			                port->name, strerror(errno));
		group = PACKET_FANOUT_HASH << 16 | (group & 0xffff); /* The others join by the id that the first got. */
	}
	return 0;
}

static int open_port(const struct port_config *config, struct port_list *list, const struct til_interface *interface,
                     const struct til_device *device)
{
	struct port *port =
	        port_create(config, list, &packet_ops, sizeof(struct packet_port), sizeof(struct packet_queue));

	if (!port)
		return -ENOMEM;

	int status = port_describe(port, interface, device);

	port->can.ring_depth = RING_SLOTS;
	port->can.wakes = true;
	/* A bond's member does not see all the ARP traffic of the bond, so the kernel finds the neighbours. */
	port->link_options.driver_resolves = interface->is_bond && config->endpoint->kernel_has_address;
	for (unsigned lcore = 0; lcore < config->lcores && !status; lcore++)
		status = open_socket((struct packet_queue *)port->queues[lcore], device);
	return status || config->lcores == 1 ? status : join_fanout_group(port);
}

int packet_ports_open(const struct port_config *config, struct port_list *list)
{
	const struct til_interface *interfaces = config->endpoint->interfaces;
	int status = 0;

	for (const struct til_interface *at = interfaces; at < interfaces + config->endpoint->interface_count; at++)
		for (unsigned i = 0; i < at->device_count && !status; i++)
			status = open_port(config, list, at, &at->devices[i]);
	return status;
}

/* Opening and closing the sockets. */
#include "host/descriptors.h"
#include "port/backends.h"
#include "port/udp/udp.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/sock_diag.h>
#include <netinet/udp.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
	/* The kernel charges a socket for whole buffers: 2304 bytes for a datagram of 1 KiB that came alone. */
	CHARGED_PER_KIB = 2304
};

struct udp_buffers {
	struct udp_sender sender;
	struct udp_receiver receiver;
};

static int set_option(int fd, int level, int name, int value)
{
	return setsockopt(fd, level, name, &value, sizeof(value));
}

socklen_t udp_socket_address(const struct port *port, const uint8_t ip[16], uint16_t udp_port,
                             union socket_address *address)
{
	socklen_t length = ip_socket_address(ip, udp_port, address);

	if (address->any.sa_family == AF_INET6)
		address->v6.sin6_scope_id = port->interface->index; /* For a link-local address. */
	return length;
}

/*
 * A socket that forbids fragments, and is not connected, numbers the IPv4 packets of each call from 0. That is how the
 * sender can know the ID that the ICRC covers.
 */
int udp_socket_open(const struct udp_queue *queue, uint16_t port, bool shares_port)
{
	union socket_address address;
	socklen_t length = udp_socket_address(queue->base.port, queue->self->ip, port, &address);
	int fd = fd_socket(address.any.sa_family, SOCK_DGRAM, 0), level = queue->ipv4 ? SOL_IP : SOL_IPV6;

	if (fd < 0 || set_option(fd, level, queue->ipv4 ? IP_MTU_DISCOVER : IPV6_MTU_DISCOVER, IP_PMTUDISC_DO) ||
	    set_option(fd, level, queue->ipv4 ? IP_TOS : IPV6_TCLASS, queue->traffic_class) ||
	    set_option(fd, level, queue->ipv4 ? IP_RECVERR : IPV6_RECVERR, port != queue->self->udp_port) ||
	    set_option(fd, SOL_SOCKET, SO_REUSEPORT, shares_port) || bind(fd, &address.any, length)) {
		int error = errno;

		fd_close(&fd);
		return -error;
	}
	return fd;
}

/*
 * The endpoint has a socket that holds the UDP port. Lcore 0's joins it and then replaces it, so that the port is never
 * free for another endpoint to take. @return The lcore's socket, or a negative errno.
 */
static int take_over_port(const struct udp_queue *queue)
{
	int holder = queue->base.port->config->endpoint->port_socket, fd;

	set_option(holder, SOL_SOCKET, SO_REUSEPORT, 1);
	fd = udp_socket_open(queue, queue->self->udp_port, true);
	if (fd >= 0 && queue->base.lcore == 0)
		dup3(fd, holder, O_CLOEXEC);
	return fd;
}

static int open_receiver(struct udp_queue *queue)
{
	struct port *port = queue->base.port;
	int size = (int)til_settings_number(port->config->settings, "socket-buffer");
	int fd = take_over_port(queue);
	char text[TIL_ADDRESS_TEXT_MAX];

	if (fd < 0)
		return til_fail(fd, "cannot open a UDP socket on %s: %s", til_address_format(queue->self, text),
		                strerror(-fd));
	queue->base.wake_fd = fd;
	set_option(fd, queue->ipv4 ? SOL_IP : SOL_IPV6, queue->ipv4 ? IP_RECVTOS : IPV6_RECVTCLASS, 1);
	queue->sender->segments = set_option(fd, SOL_UDP, UDP_SEGMENT, 0) == 0;
	set_option(fd, SOL_UDP, UDP_GRO, 1);
	/* Other RoCEv2 senders leave the UDP checksum at 0, which over IPv6 Linux would drop. */
	set_option(fd, SOL_UDP, UDP_NO_CHECK6_RX, 1);
	/* Only CAP_NET_ADMIN may exceed net.core.rmem_max. */
	if (set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, size))
		set_option(fd, SOL_SOCKET, SO_RCVBUF, size);
	getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, &(socklen_t){sizeof(size)});
	port->can.ring_depth = (unsigned)size / CHARGED_PER_KIB;
	port->link_options.receive_bytes = (uint64_t)port->can.ring_depth << 10;
	return 0;
}

static int open_queue(struct udp_queue *queue)
{
	const struct til_settings *settings = queue->base.port->config->settings;
	/* Mapped, so that the pages of the many buffers that are seldom used cost nothing. */
	struct udp_buffers *buffers =
	        mmap(NULL, sizeof(*buffers), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (buffers == MAP_FAILED)
		return til_blame_address_space(til_fail(-ENOMEM, "out of memory for a port's buffers"),
		                               sizeof(*buffers));
	queue->sender = &buffers->sender;
	queue->receiver = &buffers->receiver;
	queue->self = &queue->base.port->config->endpoint->address;
	queue->ipv4 = til_address_is_ipv4(queue->self);
	queue->traffic_class = (uint8_t)(til_settings_number(settings, "dscp") << 2 |
	                                 (til_settings_number(settings, "ecn") ? TIL_ECN_CAPABLE : 0));
	queue->sender->burst = UDP_BURST;
	queue->receiver->wanted = 1;
	for (unsigned i = 0; i < UDP_RECEIVED_MAX; i++) {
		struct udp_receiver *receiver = queue->receiver;
		struct udp_envelope *envelope = &receiver->envelopes[i];

		receiver->vectors[i] = (struct iovec){receiver->datagrams[i], sizeof(receiver->datagrams[i])};
		receiver->messages[i].msg_hdr =
		        (struct msghdr){&envelope->address, sizeof(envelope->address), &receiver->vectors[i], 1,
		                        envelope->control,  sizeof(envelope->control)};
	}
	return open_receiver(queue);
}

/*
 * The lcores' sockets share the port. The kernel picks one by the low bits of each packet's queue-pair number or, for
 * the connection manager's, which every lcore has, of its source port.
 */
static void steer_to_lcores(const struct port *port)
{
	bool ipv4 = ((const struct udp_queue *)port->queues[0])->ipv4;
	struct sock_filter rules[] = {
	        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct til_bth, qp_num)),
	        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, TIL_24_BITS),
	        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, TIL_CM_QPN, 0, 1),
	        BPF_STMT(BPF_LD | BPF_H | BPF_ABS,
	                 SKF_NET_OFF + (int)(ipv4 ? sizeof(struct til_ipv4) : sizeof(struct til_ipv6))),
	        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, TIL_MAX_LCORES - 1),
	        BPF_STMT(BPF_RET | BPF_A, 0),
	};
	struct sock_fprog program = {sizeof(rules) / sizeof(*rules), rules};

	if (setsockopt(port->queues[0]->wake_fd, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &program, sizeof(program)))
		til_log(TIL_LOG_WARNING,
		        "cannot steer frames to every lcore (%s); using software hand-off, which is slower",
		        strerror(errno));
}

static struct port_drops read_drops(struct port *port)
{
	struct port_drops drops = {0};

	for (unsigned lcore = 0; lcore < port->config->lcores; lcore++) {
		uint32_t counts[SK_MEMINFO_VARS] = {0};

		getsockopt(port->queues[lcore]->wake_fd, SOL_SOCKET, SO_MEMINFO, counts, &(socklen_t){sizeof(counts)});
		drops.rx_missed += counts[SK_MEMINFO_DROPS];
	}
	return drops;
}

static void close_port(struct port *port)
{
	for (unsigned lcore = 0; lcore < port->config->lcores; lcore++) {
		struct udp_queue *queue = (struct udp_queue *)port->queues[lcore];

		for (unsigned i = 0; queue->sender && i < TIL_MAX_LCORES; i++)
			if (queue->sender->sources[i].port)
				fd_close(&queue->sender->sources[i].fd);
		if (queue->sender)
			munmap(queue->sender, sizeof(struct udp_buffers));
		fd_close(&queue->base.wake_fd);
	}
	port_free(port);
}

/* udp_send() copies a payload at once, so any memory will do. */
static bool reads_in_place(void *queue, const void *payload, size_t length)
{
	(void)queue, (void)payload, (void)length;
	return true;
}

static const struct port_ops udp_ops = {
        .receive = udp_receive,
        .claim = udp_claim,
        .send = udp_send,
        .flush = udp_flush,
        .detach = udp_detach,
        .probe_path = udp_probe_path,
        .read_drops = read_drops,
        .close = close_port,
};

int udp_port_open(const struct port_config *config, struct port_list *list)
{
	const struct til_interface *interface = config->endpoint->interfaces;

	if (!til_host_kernel_can_route(config->settings))
		return til_fail(-EINVAL, "the udp profile leaves addresses and routes to the kernel, so it cannot use "
		                         "`vlan`, `gateway`, several interfaces, or an `address` that the kernel "
		                         "lacks; set those up in the kernel, or set `profile` to kernel");

	struct port *port = port_create(config, list, &udp_ops, sizeof(struct port), sizeof(struct udp_queue));
	int status = port ? port_describe(port, interface, interface->devices) : -ENOMEM;

	if (status)
		return status;
	/* The kernel drives any bond and adds any tag. */
	snprintf(port->name, sizeof(port->name), "%s", interface->name);
	port->link_options.vlan = 0;
	port->link_options.driver_resolves = true;
	port->link_options.sockets = &udp_socket_ops;
	port->link_options.reads_in_place = reads_in_place;
	port->can.wakes = port->can.keeps_buffers = true;
	port->can.rx_burst = port->can.tx_burst = UDP_BURST;
	for (unsigned lcore = 0; lcore < config->lcores && !status; lcore++)
		status = open_queue((struct udp_queue *)port->queues[lcore]);
	if (!status && config->lcores > 1)
		steer_to_lcores(port);
	else if (!status)
		set_option(port->queues[0]->wake_fd, SOL_SOCKET, SO_REUSEPORT, 0);
	return status;
}

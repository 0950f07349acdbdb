/* What the kernel knows of the way to a peer: a source port, the path's MTU, and the ICMP errors that came back. */
#include "host/descriptors.h"
#include "port/udp/udp.h"

#include <errno.h>
#include <linux/errqueue.h>
#include <poll.h>

enum {
	DYNAMIC_PORTS = 0xc000,
	DISCARD_PORT = 9,
	/* For a router's complaint about a probe. Longer covers more distant routers, and delays a start. */
	PROBE_WAIT_MS = 30,
	MOST_PROBES = 4,
};

/* If no port is free, frames leave from the endpoint's own, and the peer hands them to the right lcore itself. */
static uint16_t source_port(void *context, unsigned peer_lcore)
{
	struct udp_queue *queue = context;
	struct udp_source *source = &queue->sender->sources[peer_lcore];
	unsigned choices = (0x10000 - DYNAMIC_PORTS) / TIL_MAX_LCORES, first = (unsigned)til_clock_ns();
	int fd = -EADDRINUSE;

	for (unsigned i = 0; !source->port && fd == -EADDRINUSE && i < choices; i++) {
		uint16_t port = (uint16_t)(DYNAMIC_PORTS + (first + i) % choices * TIL_MAX_LCORES + peer_lcore);

		if ((fd = udp_socket_open(queue, port, false)) >= 0)
			*source = (struct udp_source){fd, port};
	}
	return source->port ? source->port : queue->self->udp_port;
}

/* Connecting a UDP socket sends nothing. It only looks up the route. @return The socket, or -1. */
static int connect_to(const struct udp_queue *queue, const struct til_address *peer)
{
	union socket_address address;
	socklen_t length = udp_socket_address(queue->base.port, peer->ip, DISCARD_PORT, &address);
	int fd = udp_socket_open(queue, 0, false);

	if (fd >= 0 && connect(fd, &address.any, length))
		fd_close(&fd);
	return fd < 0 ? -1 : fd;
}

static uint32_t read_mtu(const struct udp_queue *queue, int fd)
{
	int mtu = (int)queue->base.port->can.mtu;

	getsockopt(fd, queue->ipv4 ? SOL_IP : SOL_IPV6, queue->ipv4 ? IP_MTU : IPV6_MTU, &mtu,
	           &(socklen_t){sizeof(mtu)});
	return (uint32_t)til_min((uint32_t)mtu, queue->base.port->can.mtu);
}

static uint32_t mtu_to(void *queue, const struct til_address *peer)
{
	int fd = connect_to(queue, peer);
	uint32_t mtu = read_mtu(queue, fd);

	fd_close(&fd);
	return mtu;
}

/*
 * A connection cannot change its MTU, so the kernel must learn the path's beforehand. As tracepath does, send a full
 * packet to a closed port: either a router says that it is too large, or the peer says that it arrived.
 */
void udp_probe_path(struct port *port, const struct til_address *peer)
{
	static const uint8_t zeros[PORT_MAX_MTU];
	const struct udp_queue *queue = (const struct udp_queue *)port->queues[0];
	size_t headers = (queue->ipv4 ? sizeof(struct til_ipv4) : sizeof(struct til_ipv6)) + sizeof(struct til_udp);
	uint32_t tried = 0;

	for (unsigned probes = 0; probes < MOST_PROBES; probes++) {
		int fd = connect_to(queue, peer);
		uint32_t mtu = read_mtu(queue, fd);

		if (mtu != tried && mtu > headers && send(fd, zeros, mtu - headers, 0) >= 0)
			poll(&(struct pollfd){.fd = fd}, 1, PROBE_WAIT_MS);
		fd_close(&fd);
		if (mtu == tried)
			return;
		tried = mtu;
	}
}

static bool read_error_queue(int fd, struct til_icmp_error *error)
{
	union socket_address peer;
	_Alignas(struct cmsghdr) char buffer[CMSG_SPACE(sizeof(struct sock_extended_err) + sizeof(peer))];
	struct msghdr message = {&peer, sizeof(peer), .msg_control = buffer, .msg_controllen = sizeof(buffer)};
	const struct cmsghdr *control;

	for (; recvmsg(fd, &message, MSG_ERRQUEUE) >= 0; message.msg_controllen = sizeof(buffer)) {
		const struct sock_extended_err *report =
		        (control = CMSG_FIRSTHDR(&message)) ? (const void *)CMSG_DATA(control) : NULL;

		if (!report || (report->ee_origin != SO_EE_ORIGIN_ICMP && report->ee_origin != SO_EE_ORIGIN_ICMP6))
			continue;
		*error = (struct til_icmp_error){
		        .type = report->ee_type, .code = report->ee_code, .mtu = report->ee_info};
		ip_from_socket_address(&peer, &error->peer);
		ip_from_socket_address((const union socket_address *)SO_EE_OFFENDER(report), &error->from);
		return true;
	}
	return false;
}

/* Only one thing is ever sent to a source port: a peer's rejection of a request that came with other addresses. */
static bool read_rejection(int fd, struct til_icmp_error *error)
{
	const ssize_t expected = sizeof(struct til_bth) + sizeof(struct til_deth) + TIL_MAD_SIZE + TIL_ICRC_SIZE;
	union socket_address peer;
	ssize_t size;

	while ((size = recvfrom(fd, NULL, 0, MSG_TRUNC, &peer.any, &(socklen_t){sizeof(peer)})) >= 0) {
		if (size != expected)
			continue;
		*error = (struct til_icmp_error){.translated = true};
		ip_from_socket_address(&peer, &error->peer);
		return true;
	}
	return false;
}

static bool read_error(void *context, struct til_icmp_error *error)
{
	struct udp_queue *queue = context;
	struct udp_sender *sender = queue->sender;

	/* A refusal by this host's own firewall is reported as ICMP's "administratively prohibited". */
	if (sender->refused.udp_port) {
		*error = (struct til_icmp_error){sender->refused, *queue->self, queue->ipv4 ? 3 : 1,
		                                 queue->ipv4 ? 13 : 1};
		sender->refused.udp_port = 0;
		return true;
	}
	for (const struct udp_source *source = sender->sources; source < sender->sources + TIL_MAX_LCORES; source++)
		if (source->port && (read_error_queue(source->fd, error) || read_rejection(source->fd, error)))
			return true;
	return false;
}

const struct til_socket_ops udp_socket_ops = {source_port, mtu_to, read_error};

/*
 * The `udp` profile's back end: RoCEv2 through ordinary UDP sockets, which need no privilege.
 *
 * The stack builds and parses whole Ethernet frames, but a socket carries only what follows the UDP header. So sending
 * reads a frame's headers to address its datagram, and receiving writes headers in front of each datagram.
 */
#ifndef TILLITE_PORT_UDP_UDP_H
#define TILLITE_PORT_UDP_UDP_H

#include "net/ip.h"
#include "port/port.h"
#include "wire/build.h"
#include "wire/ip_id.h"

#include <sys/socket.h>

enum {
	UDP_BURST = PORT_MAX_BURST, /* As many segments as one datagram may have on any kernel. */
	UDP_DATAGRAM_MAX = 65507,   /* What fits an IPv4 packet. */
	UDP_RECEIVED_MAX = 16,      /* Datagrams from one system call. */
	UDP_PACKED_OFFSET = 4,      /* Puts the payloads of full WRITE packets at multiples of 32. */
	UDP_SLOT_BYTES = 67 * 64, /* Holds the largest frame. An odd number of cache lines uses all the cache's sets. */
};

/* What a message header points to, besides the data. */
struct udp_envelope {
	union socket_address address;
	_Alignas(struct cmsghdr) char control[2 * CMSG_SPACE(sizeof(int))];
};

/* A socket has one source port, whose low bits name the peer's lcore. So there is one for each such lcore. */
struct udp_source {
	int fd;
	uint16_t port; /* 0 until it is opened. */
};

struct udp_sender {
	bool segments; /* The kernel can cut one large datagram into many (UDP_SEGMENT). */
	unsigned sent; /* Messages from `sent` up to `queued` wait for room in their socket. */
	unsigned queued;
	unsigned burst;    /* How many frames of the latest size fill a datagram. */
	bool is_streaming; /* The latest burst was full, and no poll has come since. */
	struct udp_source sources[TIL_MAX_LCORES];
	struct til_address refused; /* A peer to which this host's own firewall has refused a packet, or zeros. */
	struct ip_id_cache ids;
	int fds[UDP_BURST];
	uint16_t segment_counts[UDP_BURST];
	struct mmsghdr messages[UDP_BURST];
	struct udp_envelope envelopes[UDP_BURST];
	struct iovec vectors[UDP_BURST];
	_Alignas(64) uint8_t slots[UDP_BURST][UDP_SLOT_BYTES];
	_Alignas(64) uint8_t packed[UDP_BURST * UDP_SLOT_BYTES];
};

struct udp_receiver {
	unsigned next; /* Messages from `next` up to `count` have yet to become frames. */
	unsigned count;
	unsigned wanted; /* How many messages the next system call asks for. */
	unsigned skipped_polls;
	uint32_t offset; /* How much of message `next` has become frames. */
	uint32_t segment_size;
	uint16_t expected_id;
	struct til_template headers;
	struct ip_id_cache ids;
	struct mmsghdr messages[UDP_RECEIVED_MAX];
	struct udp_envelope envelopes[UDP_RECEIVED_MAX];
	struct iovec vectors[UDP_RECEIVED_MAX];
	_Alignas(64) uint8_t slots[UDP_BURST][UDP_SLOT_BYTES];
	_Alignas(64) uint8_t datagrams[UDP_RECEIVED_MAX][1 << 16];
};

struct udp_queue {
	struct port_queue base; /* Its wake_fd is the socket that receives. */
	const struct til_address *self;
	bool ipv4;
	uint8_t traffic_class; /* The sockets' default. */
	struct udp_sender *sender;
	struct udp_receiver *receiver;
};

/* port.c */
/* Open a socket that is ready to send, and bind it to @p port. @return The socket, or a negative errno. */
int udp_socket_open(const struct udp_queue *queue, uint16_t port, bool shares_port);
socklen_t udp_socket_address(const struct port *port, const uint8_t ip[16], uint16_t udp_port,
                             union socket_address *address);

/* send.c and receive.c: these are members of struct port_ops. */
unsigned udp_claim(struct port_queue *base, unsigned link, struct til_frame *frames, unsigned n);
bool udp_send(struct port_queue *base, unsigned link, const struct til_frame *frames, unsigned n);
bool udp_flush(struct port_queue *base);
void udp_detach(struct port_queue *base, unsigned link, char why[TIL_ERROR_MAX]);
unsigned udp_receive(struct port_queue *base, struct til_frame *frames, uint8_t *links, unsigned n);

/* path.c */
extern const struct til_socket_ops udp_socket_ops;
void udp_probe_path(struct port *port, const struct til_address *peer);

#endif

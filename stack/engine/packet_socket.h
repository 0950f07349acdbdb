/*
 * The socket under a queue of DPDK's af_packet driver, which the driver hides.
 *
 * The engine needs it to sleep on, to filter, and to look after the transmit ring: the kernel stops at a frame that
 * the device refuses and offers it again for ever, and the driver blocks once the ring is full.
 */
#ifndef TILLITE_ENGINE_PACKET_SOCKET_H
#define TILLITE_ENGINE_PACKET_SOCKET_H

#include "engine/site.h"

enum {
	PACKET_FRAME_BYTES = 4352,
	PACKET_BLOCK_BYTES = 16 * PACKET_FRAME_BYTES
};

struct packet_socket {
	int fd;
	uint8_t *rings; /* Receive, then transmit. NULL for a queue of another driver. */
	unsigned frames;
	unsigned head; /* Frames from tail up to head wait for the kernel. */
	unsigned tail;
};

/* Find the process's packet sockets on interface @p index that have rings of @p frames. @return How many. */
unsigned packet_socket_find(unsigned index, unsigned frames, struct packet_socket *sockets, unsigned limit);
/* Pass only what is for @p site. */
int packet_socket_filter(const struct packet_socket *socket, const struct site *site, const struct til_device *device);
/* Have the kernel deal a port's frames out among its sockets, by flow. */
int packet_socket_share(const struct packet_socket *sockets, unsigned count);
/* The descriptor stays the driver's. */
void packet_socket_release(struct packet_socket *socket);

/* How many of @p n frames the driver can take without blocking. */
unsigned packet_socket_room(const struct packet_socket *socket, unsigned n);
/* The driver has queued @p n frames, and its system call ended with @p error. @return How many were refused. */
unsigned packet_socket_sent(struct packet_socket *socket, unsigned n, int error);
/* Offer the kernel the frames that wait. Returns as packet_socket_sent() does. */
unsigned packet_socket_flush(struct packet_socket *socket);
/* Frames lost to a full receive ring since the last call. */
unsigned packet_socket_missed(const struct packet_socket *socket);

#endif

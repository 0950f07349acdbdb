/* Non-blocking TCP sockets for the control plane, and the interfaces that they use. */
#ifndef PS_SOCKETS_H
#define PS_SOCKETS_H

#include "cluster/message.h"
#include <net/if.h>
#include <netdb.h>
#include <sys/eventfd.h>

#define PS_READ_BYTES (1 << 16)

/* @host "" is every address. Free the result with freeaddrinfo(). -EAGAIN if the name is not known, or not yet. */
int ps_resolve(const char *host, const char *port, struct addrinfo **addresses);

/* These return a descriptor or a negative errno, and do not set til_last_error(). */
int ps_socket_listen(const struct addrinfo *address);
int ps_socket_accept(int listener);
int ps_socket_begin_connect(const struct addrinfo *address);
/* Call once @fd is writable. Returns 0, or a negative errno if it did not connect. */
int ps_socket_finish_connect(int fd);
/* The local IP address of @fd as text, or "" on loopback. */
void ps_socket_address(int fd, char text[PS_ADDRESS_SIZE]);
void ps_socket_peer_address(int fd, char text[PS_ADDRESS_SIZE]);
/*
 * Send as much as the kernel takes. If the connection is broken the output is dropped: the next recv() reports the
 * error, after whatever the peer last sent.
 */
void ps_socket_flush(int fd, struct ps_bytes *out);
/* Close after draining the input. Unread input would cause a TCP reset, which could destroy the last output. */
void ps_socket_close(int fd);

/* Find the local interface that has an IP address of @host, and which address that is. */
bool ps_interface_with(const char *host, char name[IF_NAMESIZE], char ip[PS_ADDRESS_SIZE]);

/* For poll(): rounded up, so that it never wakes early. */
int ps_milliseconds_until(uint64_t deadline_ns);

#endif

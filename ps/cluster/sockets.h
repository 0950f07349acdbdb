/* What the control plane needs of the kernel: TCP sockets that never block, interfaces and quiet threads. */
#ifndef PS_SOCKETS_H
#define PS_SOCKETS_H

#include "cluster/message.h"
#include <net/if.h>
#include <netdb.h>
#include <pthread.h>

/* @host "" is every address. Free the result with freeaddrinfo(). -EAGAIN if the name is not known, or not yet. */
int ps_resolve(const char *host, const char *port, struct addrinfo **addresses);
bool ps_is_loopback(const struct sockaddr *address);
/* These return a descriptor, or a negative errno with no sentence. */
int ps_socket_listen(const struct addrinfo *address);
int ps_socket_accept(int listener);
int ps_socket_begin_connect(const struct addrinfo *address);
/* Once it is writable: 0, or why it did not connect. */
int ps_socket_finish_connect(int fd);
/* Its own address as a number; "" on loopback. */
void ps_socket_address(int fd, char text[PS_ADDRESS_SIZE]);
/* Send what the kernel takes. False if the connection is broken. */
bool ps_socket_flush(int fd, struct ps_bytes *out);
/* Without the reset that unread input would cause, which could overtake the last output. */
void ps_socket_close(int fd);

/* The interface that has the address of @host. */
bool ps_interface_with(const char *host, char name[IF_NAMESIZE]);

/* For poll(): rounded up, so that it never wakes early. */
int ps_milliseconds_until(uint64_t deadline_ns);
void ps_event_signal(int fd);
void ps_event_clear(int fd);

#endif

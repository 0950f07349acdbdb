#include "cluster/sockets.h"

#include <errno.h>
#include <ifaddrs.h>
#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

int ps_resolve(const char *host, const char *port, struct addrinfo **addresses)
{
	struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV | AI_PASSIVE};
	int error = getaddrinfo(*host ? host : NULL, port, &hints, addresses);

	return error ? til_fail(-EAGAIN, "%s", gai_strerror(error)) : 0;
}

static bool is_loopback(const struct sockaddr *address)
{
	if (address->sa_family == AF_INET)
		return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
	return address->sa_family != AF_INET6 ||
	       IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
}

static void set_option(int fd, int level, int name, int value)
{
	setsockopt(fd, level, name, &value, sizeof(value));
}

static int open_socket(const struct addrinfo *address)
{
	int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return -errno;
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	/* On clients too: the kernel may give one the scheduler's port, which must not stop the scheduler binding. */
	set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	return fd;
}

static int close_with_errno(int fd)
{
	int error = errno;

	close(fd);
	return -error;
}

int ps_socket_listen(const struct addrinfo *address)
{
	int fd = open_socket(address);

	if (fd < 0)
		return fd;
	if (address->ai_family == AF_INET6)
		set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
	return bind(fd, address->ai_addr, address->ai_addrlen) || listen(fd, SOMAXCONN) ? close_with_errno(fd) : fd;
}

int ps_socket_accept(int listener)
{
	int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

	return fd < 0 ? -errno : fd;
}

int ps_socket_begin_connect(const struct addrinfo *address)
{
	int fd = open_socket(address);

	if (fd < 0)
		return fd;
	return connect(fd, address->ai_addr, address->ai_addrlen) && errno != EINPROGRESS ? close_with_errno(fd) : fd;
}

int ps_socket_finish_connect(int fd)
{
	struct sockaddr_storage own = {0}, other = {0};
	socklen_t size = sizeof(int), own_size = sizeof(own), other_size = sizeof(other);
	int error = 0;

	if (getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size) || error)
		return error ? -error : -errno;
	if (getsockname(fd, (struct sockaddr *)&own, &own_size) ||
	    getpeername(fd, (struct sockaddr *)&other, &other_size))
		return -errno;
	/* TCP can connect a socket to itself, if the kernel picks the target port as its source port. */
	return memcmp(&own, &other, sizeof(own)) ? 0 : -ECONNREFUSED;
}

static void format_address(const struct sockaddr *address, char text[PS_ADDRESS_SIZE])
{
	static const char mapped[] = "::ffff:";
	socklen_t size = address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);

	if (is_loopback(address) || getnameinfo(address, size, text, PS_ADDRESS_SIZE, NULL, 0, NI_NUMERICHOST))
		*text = '\0';
	if (!strncmp(text, mapped, strlen(mapped)) && strchr(text, '.'))
		memmove(text, text + strlen(mapped), strlen(text) - strlen(mapped) + 1);
	if (!strncmp(text, "127.", 4))
		*text = '\0';
}

void ps_socket_address(int fd, char text[PS_ADDRESS_SIZE])
{
	struct sockaddr_storage own = {0};
	socklen_t size = sizeof(own);

	getsockname(fd, (struct sockaddr *)&own, &size);
	format_address((struct sockaddr *)&own, text);
}

void ps_socket_peer_address(int fd, char text[PS_ADDRESS_SIZE])
{
	struct sockaddr_storage peer = {0};

	getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof(peer)});
	format_address((struct sockaddr *)&peer, text);
}

void ps_socket_flush(int fd, struct ps_bytes *out)
{
	while (ps_bytes_size(out) && !out->broken) {
		ssize_t sent = send(fd, out->data + out->begin, ps_bytes_size(out), MSG_NOSIGNAL | MSG_DONTWAIT);

		if (sent < 0 && (errno == EAGAIN || errno == EINTR))
			return;
		ps_bytes_consume(out, sent < 0 ? ps_bytes_size(out) : (size_t)sent);
	}
}

void ps_socket_close(int fd)
{
	char unread[4096];

	/* This also ends the connection where a forked child still holds the descriptor. */
	shutdown(fd, SHUT_WR);
	for (int reads = 0; reads < 64 && recv(fd, unread, sizeof(unread), MSG_DONTWAIT) > 0; reads++)
		continue;
	close(fd);
}

static bool find_interface(const struct ifaddrs *interfaces, const char *wanted, char name[IF_NAMESIZE])
{
	char text[PS_ADDRESS_SIZE];

	for (const struct ifaddrs *interface = interfaces; interface; interface = interface->ifa_next) {
		if (!interface->ifa_addr)
			continue;
		format_address(interface->ifa_addr, text);
		if (*text && !strcmp(text, wanted)) {
			/* Strip the label of an alias such as eth0:1. */
			snprintf(name, IF_NAMESIZE, "%.*s", (int)strcspn(interface->ifa_name, ":"),
			         interface->ifa_name);
			return true;
		}
	}
	return false;
}

bool ps_interface_with(const char *host, char name[IF_NAMESIZE], char ip[PS_ADDRESS_SIZE])
{
	struct addrinfo *addresses;
	struct ifaddrs *interfaces;
	bool found = false;

	if (!*host || ps_resolve(host, "0", &addresses))
		return false;
	if (!getifaddrs(&interfaces)) {
		for (const struct addrinfo *address = addresses; address && !found; address = address->ai_next) {
			format_address(address->ai_addr, ip);
			found = find_interface(interfaces, ip, name);
		}
		freeifaddrs(interfaces);
	}
	freeaddrinfo(addresses);
	return found;
}

int ps_milliseconds_until(uint64_t deadline_ns)
{
	uint64_t now_ns = til_clock_ns();

	if (deadline_ns <= now_ns)
		return 0;
	uint64_t milliseconds = (deadline_ns - now_ns) / 1000000 + 1;

	return milliseconds > INT_MAX ? INT_MAX : (int)milliseconds;
}

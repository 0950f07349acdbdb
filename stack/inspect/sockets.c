/* The sockets that an inspector listens on. */
#include "host/abstract_socket.h"
#include "inspect/state.h"

#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <unistd.h>

enum {
	MOST_INSTANCES = 4096,
	MOST_HTTP_PORTS = 64
};

socklen_t attach_socket_name(const struct til_process *process, struct sockaddr_un *name)
{
	return abstract_socket_name(name, "tillite-inspect/%u/%d/%u/%s", process->uid, process->pid, process->instance,
	                            process->name);
}

/* @return The socket, or a negative errno. */
static int listen_at(const struct sockaddr *address, socklen_t length)
{
	int fd = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return -errno;
	setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
	if (bind(fd, address, length) == 0 && listen(fd, MOST_CLIENTS) == 0)
		return fd;
	int error = -errno;

	close(fd);
	return error;
}

int listen_for_attach(struct til_process *self)
{
	int fd = -EADDRINUSE;

	for (unsigned instance = 0; fd == -EADDRINUSE && instance < MOST_INSTANCES; instance++) {
		struct sockaddr_un name;

		self->instance = instance;
		socklen_t length = attach_socket_name(self, &name);

		fd = listen_at((struct sockaddr *)&name, length);
	}
	return fd < 0 ? til_fail(fd, "cannot open the socket for `tillite top`: %s", strerror(-fd)) : fd;
}

/* The processes of one job share their settings, so each takes the next free port. */
static int listen_from_port(struct addrinfo *found, long first_port)
{
	/* The port lies at the same offset for both families. */
	struct sockaddr_in *address = (struct sockaddr_in *)found->ai_addr;
	int fd = -EADDRINUSE;

	for (long port = first_port; fd == -EADDRINUSE && port < first_port + MOST_HTTP_PORTS && port <= UINT16_MAX;
	     port++) {
		address->sin_port = htons((uint16_t)port);
		fd = listen_at(found->ai_addr, found->ai_addrlen);
	}
	if (fd >= 0)
		getsockname(fd, found->ai_addr, &found->ai_addrlen);
	return fd;
}

int listen_for_http(const char *host_and_port, const char *place)
{
	const char *colon = strrchr(host_and_port, ':');
	int brackets = host_and_port[0] == '[', length = (int)(colon - host_and_port);
	struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM};
	char host[NI_MAXHOST] = "127.0.0.1";

	if (length)
		snprintf(host, sizeof(host), "%.*s", length - 2 * brackets, host_and_port + brackets);
	int error = getaddrinfo(host, NULL, &hints, &found);

	if (error)
		return til_fail(-EINVAL, "%s: cannot serve metrics on %s: %s", place, host, gai_strerror(error));
	int fd = listen_from_port(found, strtol(colon + 1, NULL, 10));

	if (fd < 0)
		til_fail(fd, "%s: cannot serve metrics on %s: %s; choose another address or port", place, host_and_port,
		         strerror(-fd));
	else
		til_log(TIL_LOG_INFO, "metrics are at http://%s%s%s:%u/metrics", brackets ? "[" : "", host,
		        brackets ? "]" : "", ntohs(((struct sockaddr_in *)found->ai_addr)->sin_port));
	freeaddrinfo(found);
	return fd;
}

/* What the stack of an engine that shares its address asks of the host: local links, and the ports of services. */
#include "engine/engine.h"
#include "host/descriptors.h"
#include "net/ip.h"

#include <errno.h>
#include <sys/un.h>

static void request_link(void *context, const struct til_address *peer)
{
	struct til_engine *engine = context;

	engine_local_port(engine)->ops->request_link(engine_local_port(engine), peer);
	control_wake(engine);
}

/*
 * A bound service is two abstract sockets, which the kernel frees when their process dies. One is named after the
 * service alone, and keeps others from binding it. The other's name adds the owner's UDP port, for others to find.
 */
static socklen_t name_service(const struct til_engine *engine, uint32_t service, unsigned udp_port,
                              struct sockaddr_un *name)
{
	char ip[TIL_ADDRESS_TEXT_MAX];

	*name = (struct sockaddr_un){.sun_family = AF_UNIX};
	return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 +
	                   (size_t)snprintf(name->sun_path + 1, sizeof(name->sun_path) - 1, "tillite/service/%s/%x/%u",
	                                    ip_format(engine->endpoint.address.ip, ip), service, udp_port));
}

static void release_service(void *context, int handles[2])
{
	(void)context;
	fd_close(&handles[1]);
	fd_close(&handles[0]);
}

static int reserve_service(void *context, uint32_t service, int handles[2])
{
	const struct til_engine *engine = context;

	handles[0] = handles[1] = -1;
	for (unsigned i = 0; i < 2; i++) {
		struct sockaddr_un name;
		socklen_t length = name_service(engine, service, i ? engine->endpoint.address.udp_port : 0, &name);

		if ((handles[i] = fd_socket(AF_UNIX, SOCK_DGRAM, 0)) < 0 ||
		    bind(handles[i], (struct sockaddr *)&name, length)) {
			int error = errno;

			release_service(context, handles);
			return -error;
		}
	}
	return 0;
}

/* Connecting a datagram socket sends nothing. It only looks the name up. */
static uint16_t find_service(void *engine, uint32_t service)
{
	int fd = fd_socket(AF_UNIX, SOCK_DGRAM, 0);
	uint16_t found = 0;

	for (uint16_t port = TIL_ROCE_UDP_PORT; !found && port < TIL_ROCE_UDP_PORT + TIL_MAX_SLOTS; port++) {
		struct sockaddr_un name;
		socklen_t length = name_service(engine, service, port, &name);

		if (!connect(fd, (struct sockaddr *)&name, length))
			found = port;
	}
	fd_close(&fd);
	return found;
}

const struct til_sharing_ops engine_sharing_ops = {request_link, reserve_service, release_service, find_service};

/* What the stack of an engine that shares its address asks of the host: local links, and the ports of services. */
#include "engine/engine.h"
#include "host/abstract_socket.h"
#include "host/descriptors.h"
#include "net/ip.h"

static void request_link(void *context, const struct til_address *peer)
{
	struct til_engine *engine = context;

	engine_local_port(engine)->ops->request_link(engine_local_port(engine), peer);
	control_wake(engine);
}

/*
 * A listener has two abstract sockets, which the kernel frees when their process dies. One is named after the
 * service alone, and keeps others from binding it. The other's name adds the owner's UDP port, for others to find.
 */
static socklen_t name_service(const struct til_engine *engine, uint32_t service, unsigned udp_port,
                              struct sockaddr_un *name)
{
	char ip[TIL_ADDRESS_TEXT_MAX];

	return abstract_socket_name(name, "tillite/service/%s/%x/%u", ip_format(engine->endpoint.address.ip, ip),
	                            service, udp_port);
}

static int bind_name(const struct til_engine *engine, uint32_t service, unsigned udp_port)
{
	struct sockaddr_un name;
	socklen_t length = name_service(engine, service, udp_port, &name);

	return abstract_socket_bind(&name, length);
}

static int reserve_service(void *engine, uint32_t service)
{
	return bind_name(engine, service, 0);
}

static int announce_service(void *engine, uint32_t service)
{
	return bind_name(engine, service, til_engine_address(engine)->udp_port);
}

static void release_service(void *engine, int fd)
{
	(void)engine;
	fd_close(&fd);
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

const struct til_sharing_ops engine_sharing_ops = {request_link, reserve_service, announce_service, release_service,
                                                   find_service};

#include "host/abstract_socket.h"
#include "host/descriptors.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

socklen_t abstract_socket_name(struct sockaddr_un *name, const char *format, ...)
{
	va_list arguments;

	*name = (struct sockaddr_un){.sun_family = AF_UNIX};
	va_start(arguments, format);
	vsnprintf(name->sun_path + 1, sizeof(name->sun_path) - 1, format, arguments);
	va_end(arguments);
	return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name->sun_path + 1));
}

int abstract_socket_bind(const struct sockaddr_un *name, socklen_t length)
{
	int fd = fd_socket(AF_UNIX, SOCK_DGRAM, 0);

	if (fd >= 0 && !bind(fd, (const struct sockaddr *)name, length))
		return fd;

	int error = errno;

	fd_close(&fd);
	return -error;
}

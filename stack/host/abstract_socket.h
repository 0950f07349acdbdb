/* Unix sockets with abstract names. Only one process can bind a name, and the kernel frees it when that one ends. */
#ifndef TILLITE_HOST_ABSTRACT_SOCKET_H
#define TILLITE_HOST_ABSTRACT_SOCKET_H

#include <sys/socket.h>
#include <sys/un.h>
#include <tillite/base.h>

/* @return The length to give to bind() or connect() with @p name. */
socklen_t abstract_socket_name(struct sockaddr_un *name, const char *format, ...) TIL_PRINTF(2, 3);
/* Hold a name until fd_close(). @return A datagram socket, or a negative errno. */
int abstract_socket_bind(const struct sockaddr_un *name, socklen_t length);

#endif

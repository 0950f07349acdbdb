/*
 * Every TCP peer gets Reno, which any user may choose. Where the host's default is BBR, its pacing halves what
 * loopback carries. The peers' libraries open their own sockets, so this stands in for the C library's call.
 */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((visibility("default"))) int socket(int domain, int type, int protocol)
{
	int opened = (int)syscall(SYS_socket, domain, type, protocol);

	if (opened >= 0 && (domain == AF_INET || domain == AF_INET6) &&
	    (type & ~(SOCK_CLOEXEC | SOCK_NONBLOCK)) == SOCK_STREAM)
		setsockopt(opened, IPPROTO_TCP, TCP_CONGESTION, "reno", sizeof("reno") - 1);
	return opened;
}

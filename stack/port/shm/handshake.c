#include "port/shm/handshake.h"
#include "host/abstract_socket.h"
#include "host/descriptors.h"
#include "port/shm/link.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

union file_space {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(2 * sizeof(int))];
};

static socklen_t name_socket(const struct til_address *address, struct sockaddr_un *name)
{
	char text[TIL_ADDRESS_TEXT_MAX];

	return abstract_socket_name(name, "tillite/link/%s", til_address_format(address, text));
}

static int close_and_fail(int fd, int error)
{
	fd_close(&fd);
	return -error;
}

/* An abstract socket has no file permissions, so each end checks the other's user. */
static bool belongs_to(int fd, uid_t user)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);

	return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == user;
}

int handshake_listen(const struct til_address *address)
{
	struct sockaddr_un name;
	socklen_t length = name_socket(address, &name);
	int fd = fd_socket(AF_UNIX, SOCK_SEQPACKET, 0);

	if (fd < 0 || bind(fd, (struct sockaddr *)&name, length) || listen(fd, SOMAXCONN))
		return close_and_fail(fd, errno);
	return fd;
}

int handshake_connect(const struct til_address *address, uid_t user)
{
	struct sockaddr_un name;
	socklen_t length = name_socket(address, &name);
	int fd = fd_socket(AF_UNIX, SOCK_SEQPACKET, 0);

	if (fd < 0 || connect(fd, (struct sockaddr *)&name, length))
		return close_and_fail(fd, errno);
	return belongs_to(fd, user) ? fd : close_and_fail(fd, EACCES);
}

int handshake_accept(const struct endpoint_config *endpoint)
{
	int fd = fd_accept(endpoint->listener);

	if (fd < 0)
		return -errno;
	return *endpoint->link_key || belongs_to(fd, geteuid()) ? fd : close_and_fail(fd, EACCES);
}

bool handshake_is_entitled(const struct endpoint_config *endpoint, int socket, const struct handshake *request)
{
	unsigned difference = !*endpoint->link_key;

	/* In constant time, so that timing reveals nothing. */
	for (size_t at = 0; at < LINK_KEY_SIZE; at++)
		difference |= (unsigned char)(endpoint->link_key[at] ^ request->link_key[at]);
	return !difference || belongs_to(socket, geteuid());
}

int handshake_send(int socket, const struct handshake *handshake, struct handshake_fds files)
{
	int fds[] = {files.doorbells, files.memory};
	size_t size = ((files.doorbells >= 0) + (files.memory >= 0)) * sizeof(int);
	union file_space space = {0};
	struct iovec body = {(void *)handshake, sizeof(*handshake)};
	struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1};

	if (size) {
		message.msg_control = &space;
		message.msg_controllen = CMSG_SPACE(size);
		space.header.cmsg_len = CMSG_LEN(size);
		space.header.cmsg_level = SOL_SOCKET;
		space.header.cmsg_type = SCM_RIGHTS;
		memcpy(CMSG_DATA(&space.header), fds, size);
	}
	return sendmsg(socket, &message, MSG_NOSIGNAL) < 0 ? -errno : 0;
}

int handshake_receive(int socket, struct handshake *handshake, struct handshake_fds *files)
{
	int fds[] = {-1, -1};
	union file_space space = {0};
	struct iovec body = {handshake, sizeof(*handshake)};
	struct msghdr message = {
	        .msg_iov = &body, .msg_iovlen = 1, .msg_control = &space, .msg_controllen = sizeof(space)};
	ssize_t length = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);

	if (length >= 0 && message.msg_controllen && space.header.cmsg_type == SCM_RIGHTS)
		memcpy(fds, CMSG_DATA(&space.header), space.header.cmsg_len - CMSG_LEN(0));
	*files = (struct handshake_fds){close_on_fork(fds[0]), close_on_fork(fds[1])};
	if (length <= 0)
		return length ? -errno : -ECONNRESET;
	if (message.msg_flags & MSG_CTRUNC)
		return -EMFILE;
	if (length != sizeof(*handshake) || handshake->version != SHM_LAYOUT_VERSION || !handshake->lcores ||
	    handshake->lcores > TIL_MAX_LCORES)
		return -EPROTO;
	handshake->link_key[sizeof(handshake->link_key) - 1] = '\0';
	handshake->name[sizeof(handshake->name) - 1] = '\0';
	handshake->reason[sizeof(handshake->reason) - 1] = '\0';
	return 0;
}

void handshake_close_fds(struct handshake_fds *files)
{
	fd_close(&files->doorbells);
	fd_close(&files->memory);
}

#include "engine/greeting.h"
#include "engine/guest.h"
#include "engine/shm_link.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

union file_space {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(2 * sizeof(int))];
};

static socklen_t name_socket(const struct til_address *address, struct sockaddr_un *name)
{
	char text[TIL_ADDRESS_TEXT_MAX];

	*name = (struct sockaddr_un){.sun_family = AF_UNIX};
	return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 +
	                   (size_t)snprintf(name->sun_path + 1, sizeof(name->sun_path) - 1, "tillite/link/%u/%s",
	                                    geteuid(), til_address_format(address, text)));
}

static int give_up(int fd, int error)
{
	guest_close(&fd);
	return -error;
}

static int admit(int fd)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);

	if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) || peer.uid != geteuid())
		return give_up(fd, ECONNREFUSED);
	return fd;
}

int greeting_listen(const struct til_address *address)
{
	struct sockaddr_un name;
	socklen_t length = name_socket(address, &name);
	int fd = guest_socket(AF_UNIX, SOCK_SEQPACKET, 0);

	if (fd < 0 || bind(fd, (struct sockaddr *)&name, length) || listen(fd, SOMAXCONN))
		return give_up(fd, errno);
	return fd;
}

int greeting_connect(const struct til_address *address)
{
	struct sockaddr_un name;
	socklen_t length = name_socket(address, &name);
	int fd = guest_socket(AF_UNIX, SOCK_SEQPACKET, 0);

	if (fd < 0 || connect(fd, (struct sockaddr *)&name, length))
		return give_up(fd, errno);
	return admit(fd);
}

int greeting_accept(int listener)
{
	int fd = guest_accept(listener);

	return fd < 0 ? -errno : admit(fd);
}

int greeting_send(int socket, const struct greeting *greeting, struct greeting_files files)
{
	int fds[] = {files.bells, files.memory};
	size_t size = ((files.bells >= 0) + (files.memory >= 0)) * sizeof(int);
	union file_space space = {0};
	struct iovec body = {(void *)greeting, sizeof(*greeting)};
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

int greeting_receive(int socket, struct greeting *greeting, struct greeting_files *files)
{
	int fds[] = {-1, -1};
	union file_space space = {0};
	struct iovec body = {greeting, sizeof(*greeting)};
	struct msghdr message = {
	        .msg_iov = &body, .msg_iovlen = 1, .msg_control = &space, .msg_controllen = sizeof(space)};
	ssize_t length = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);

	if (length >= 0 && message.msg_controllen && space.header.cmsg_type == SCM_RIGHTS)
		memcpy(fds, CMSG_DATA(&space.header), space.header.cmsg_len - CMSG_LEN(0));
	*files = (struct greeting_files){guest_adopt(fds[0]), guest_adopt(fds[1])};
	if (length <= 0)
		return length ? -errno : -ECONNRESET;
	if (message.msg_flags & MSG_CTRUNC)
		return -EMFILE;
	if (length != sizeof(*greeting) || greeting->version != SHM_LAYOUT_VERSION || !greeting->lcores ||
	    greeting->lcores > TIL_MAX_LCORES)
		return -EPROTO;
	greeting->name[sizeof(greeting->name) - 1] = '\0';
	greeting->reason[sizeof(greeting->reason) - 1] = '\0';
	return 0;
}

void greeting_close_files(struct greeting_files *files)
{
	guest_close(&files->bells);
	guest_close(&files->memory);
}

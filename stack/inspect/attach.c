/* The reader's side: finding processes and asking them. */
#include "inspect/figures.h"
#include "inspect/protocol.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	REPLY_TIMEOUT_SECONDS = 3,
	LARGEST_REPLY = 1 << 30
};

/* A line of /proc/net/unix. The fourth field tells a listener from the connections that share its name. */
static bool parse_listener(char *line, struct til_process *process)
{
	static const char prefix[] = " @tillite-inspect/";
	char flags[9], *at = strstr(line, prefix);
	unsigned long numbers[3];

	if (!at || sscanf(line, "%*s %*s %*s %8s", flags) != 1 || strcmp(flags, "00010000") != 0)
		return false;
	at += strlen(prefix);
	for (int i = 0; i < 3; i++) {
		numbers[i] = strtoul(at, &at, 10);
		if (*at++ != '/')
			return false;
	}
	*process = (struct til_process){
	        .uid = (uint32_t)numbers[0], .pid = (int32_t)numbers[1], .instance = (uint32_t)numbers[2]};
	return sscanf(at, "%47[a-zA-Z0-9._-]", process->name) == 1;
}

static int by_name(const void *left, const void *right)
{
	const struct til_process *a = left, *b = right;
	int order = strverscmp(a->name, b->name);

	return order              ? order
	       : a->pid != b->pid ? (a->pid > b->pid) - (a->pid < b->pid)
	                          : (int)(a->instance - b->instance);
}

int til_process_list(struct til_process **processes)
{
	FILE *sockets = fopen("/proc/thread-self/net/unix", "re");
	char line[512], *list = NULL;
	size_t bytes = 0;

	if (!sockets)
		return til_fail(-errno, "cannot list sockets in /proc/thread-self/net/unix: %s", strerror(errno));
	FILE *found = open_memstream(&list, &bytes);

	for (struct til_process process; found && fgets(line, sizeof(line), sockets);)
		if (parse_listener(line, &process))
			fwrite(&process, sizeof(process), 1, found);
	fclose(sockets);
	if (!found || fclose(found) != 0) {
		free(list);
		return til_fail(-ENOMEM, "no memory to list processes");
	}
	*processes = (struct til_process *)list;
	qsort(list, bytes / sizeof(**processes), sizeof(**processes), by_name);
	return (int)(bytes / sizeof(**processes));
}

static int fail_about(const struct til_process *process, int error, const char *why)
{
	return til_fail(error, "cannot attach to %s (pid %d): %s", process->name, process->pid, why);
}

/* For a system call that gave @p result. */
static int fail_from_errno(const struct til_process *process, ssize_t result)
{
	if (result >= 0 || errno == ECONNREFUSED || errno == ECONNRESET || errno == EPIPE)
		return fail_about(process, -ESRCH, "it has ended");
	if (errno == EAGAIN)
		return fail_about(process, -ETIMEDOUT, "it does not answer; it may be stopped");
	return fail_about(process, -errno, strerror(errno));
}

static int receive_all(const struct til_process *process, int fd, char *to, size_t length)
{
	while (length) {
		ssize_t got = recv(fd, to, length, 0);

		if (got < 0 && errno == EINTR)
			continue;
		if (got <= 0)
			return fail_from_errno(process, got);
		to += got;
		length -= (size_t)got;
	}
	return 0;
}

static int receive_reply_head(const struct til_process *process, int fd, struct attach_reply *reply, int *passed)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
	struct msghdr message = {.msg_iov = &(struct iovec){reply, sizeof(*reply)},
	                         .msg_iovlen = 1,
	                         .msg_control = control,
	                         .msg_controllen = sizeof(control)};
	ssize_t got = TEMP_FAILURE_RETRY(recvmsg(fd, &message, MSG_CMSG_CLOEXEC));
	char error[TIL_ERROR_MAX] = "";

	if (got != sizeof(*reply))
		return fail_from_errno(process, got);
	const struct cmsghdr *rights = CMSG_FIRSTHDR(&message);

	if (rights && rights->cmsg_type == SCM_RIGHTS)
		memcpy(passed, CMSG_DATA(rights), sizeof(*passed));
	if (reply->error >= 0)
		return 0;
	receive_all(process, fd, error, reply->length < sizeof(error) ? reply->length : sizeof(error) - 1);
	return fail_about(process, reply->error, error);
}

static int connect_to(const struct til_process *process, int fd)
{
	struct timeval timeout = {.tv_sec = REPLY_TIMEOUT_SECONDS};
	struct sockaddr_un name;
	socklen_t length = attach_socket_name(process, &name);
	struct ucred peer;

	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
	setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
	if (TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&name, length)) != 0)
		return fail_from_errno(process, -1);
	length = sizeof(peer);
	if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 || peer.uid != process->uid)
		return fail_about(process, -EACCES, "its socket belongs to another user than it claims");
	return 0;
}

int attach_ask(const struct til_process *process, const struct attach_request *request, struct attach_reply *reply,
               int *passed)
{
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	*passed = -1;
	if (fd < 0)
		return fail_from_errno(process, -1);
	int error = connect_to(process, fd);

	if (!error) {
		/* If this fails, a refusal may be waiting that says why. */
		send(fd, request, sizeof(*request), MSG_NOSIGNAL);
		error = receive_reply_head(process, fd, reply, passed);
	}
	if (!error)
		return fd;
	if (*passed >= 0)
		close(*passed);
	close(fd);
	return error;
}

int til_figures_read(const struct til_process *process, struct til_figures **figures)
{
	struct attach_request request = {.version = ATTACH_VERSION, .question = ATTACH_FIGURES};
	struct attach_reply reply = {0};
	int passed, fd = attach_ask(process, &request, &reply, &passed);

	if (fd < 0)
		return fd;
	if (passed >= 0)
		close(passed);
	char *text = reply.length < LARGEST_REPLY ? malloc(reply.length + 1) : NULL;
	int error = text ? receive_all(process, fd, text, reply.length)
	                 : fail_about(process, -ENOMEM, "there is no memory for its figures");

	close(fd);
	if (!error)
		return figures_parse(text, reply.length, figures);
	free(text);
	return error;
}

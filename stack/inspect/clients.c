/* The inspector's clients: tools that attach through its Unix socket, and Prometheus. None can hold up another. */
#include "inspect/figures.h"
#include "inspect/state.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <tillite/background.h>
#include <unistd.h>

#define CLIENT_TIMEOUT_NS UINT64_C(10000000000)

/* Any host can connect to the Prometheus port, so those clients may fill only the upper slots. */
enum {
	FIRST_HTTP_CLIENT = MOST_CLIENTS / 2
};

void client_drop(struct inspector *inspector, struct client *client)
{
	int fd = client->fd;

	if (client->capture >= 0)
		live_capture_stop(inspector, client->capture);
	free(client->reply);
	*client = (struct client){.fd = -1, .capture = -1};
	close(fd);
}

static void send_reply_head(int fd, struct attach_reply reply, int passed)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
	struct msghdr message = {.msg_iov = &(struct iovec){&reply, sizeof(reply)}, .msg_iovlen = 1};

	if (passed >= 0) {
		message.msg_control = control;
		message.msg_controllen = sizeof(control);
		struct cmsghdr *rights = CMSG_FIRSTHDR(&message);

		rights->cmsg_len = CMSG_LEN(sizeof(int));
		rights->cmsg_level = SOL_SOCKET;
		rights->cmsg_type = SCM_RIGHTS;
		memcpy(CMSG_DATA(rights), &passed, sizeof(passed));
	}
	/* A new socket has room for this much, and a reader that has gone shows in poll(). */
	sendmsg(fd, &message, MSG_NOSIGNAL);
}

static void send_refusal(int fd, int error)
{
	size_t length = strlen(til_last_error());

	send_reply_head(fd, (struct attach_reply){.error = error, .length = length}, -1);
	send(fd, til_last_error(), length, MSG_NOSIGNAL);
}

/* @return Whether the connection is still needed. */
static bool answer_attach(struct inspector *inspector, struct client *client)
{
	const struct attach_request *request = &client->request.attach;
	int memory_fd = -1, result;

	if (request->version != ATTACH_VERSION)
		result = til_fail(-EPROTO, "it runs tillite %s; use that release's command", til_version());
	else if (request->question == ATTACH_CAPTURE)
		result = live_capture_start(inspector, request, &memory_fd);
	else
		result = inspector_gather(inspector, &client->reply, &client->reply_length);
	if (result < 0) {
		send_refusal(client->fd, result);
		return false;
	}
	send_reply_head(client->fd, (struct attach_reply){0, inspector->lcores, client->reply_length}, memory_fd);
	if (memory_fd >= 0) {
		close(memory_fd);
		client->capture = result;
		client->deadline_ns = TIL_NEVER;
	}
	return true;
}

static char *metrics_page(struct inspector *inspector)
{
	struct til_figures *figures;
	size_t length;
	char *text;

	if (inspector_gather(inspector, &text, &length) || figures_parse(text, length, &figures))
		return NULL;
	text = til_figures_prometheus(figures);
	til_figures_free(figures);
	return text;
}

static bool answer_http(struct inspector *inspector, struct client *client)
{
	const char *request = client->request.http;
	bool wanted = !strncmp(request, "GET /metrics ", 13) || !strncmp(request, "GET /metrics?", 13);
	char *page = wanted ? metrics_page(inspector) : strdup("Only GET /metrics is served here.\n");
	int length = -1;

	if (page)
		length = asprintf(&client->reply,
		                  "HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
		                  "Content-Length: %zu\r\nConnection: close\r\n\r\n%s",
		                  wanted ? "200 OK" : "404 Not Found", strlen(page), page);
	free(page);
	if (length < 0)
		client->reply = NULL;
	client->reply_length = (size_t)length;
	return length >= 0;
}

/* A capture's client sends nothing after its request, so any later event on its socket ends the capture. */
static bool receive_request(struct inspector *inspector, struct client *client)
{
	size_t room = sizeof(client->request) - client->received;
	ssize_t got = room ? recv(client->fd, client->request.http + client->received, room, 0) : 0;

	if (got <= 0)
		return got < 0 && errno == EAGAIN;
	client->received += (size_t)got;
	if (!client->http)
		return client->received < sizeof(client->request) || answer_attach(inspector, client);
	if (memmem(client->request.http, client->received, "\n\r\n", 3) ||
	    memmem(client->request.http, client->received, "\n\n", 2))
		return answer_http(inspector, client);
	return true;
}

static bool send_reply(struct client *client)
{
	ssize_t put = send(client->fd, client->reply + client->sent, client->reply_length - client->sent, MSG_NOSIGNAL);

	if (put < 0)
		return errno == EAGAIN;
	client->sent += (size_t)put;
	return client->sent < client->reply_length;
}

static bool is_owner(int fd)
{
	struct ucred peer;
	socklen_t length = sizeof(peer);

	return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && (peer.uid == geteuid() || peer.uid == 0);
}

/* A free slot, or else that of the oldest unfinished client, which is dropped. A running capture is never dropped. */
static struct client *make_room(struct inspector *inspector, struct client *first, struct client *end)
{
	struct client *oldest = first;

	for (struct client *client = first; client < end; client++) {
		if (client->fd < 0)
			return client;
		if (client->deadline_ns < oldest->deadline_ns)
			oldest = client;
	}
	client_drop(inspector, oldest);
	return oldest;
}

static void accept_client(struct inspector *inspector, bool http)
{
	int fd = accept4(http ? inspector->http_fd : inspector->attach_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
	struct client *first = inspector->clients + (http ? FIRST_HTTP_CLIENT : 0);

	if (fd < 0) {
		/* Out of descriptors, the listener stays readable: do not spin on it. */
		if (errno == EMFILE || errno == ENFILE)
			poll(NULL, 0, 100);
		return;
	}
	if (!http && !is_owner(fd)) {
		send_refusal(fd, til_fail(-EACCES, "it belongs to user %u, and only its owner may attach", geteuid()));
		close(fd);
		return;
	}
	struct client *client = make_room(inspector, first, first + FIRST_HTTP_CLIENT);

	client->fd = fd;
	client->http = http;
	client->deadline_ns = til_clock_ns() + CLIENT_TIMEOUT_NS;
}

void clients_serve(struct inspector *inspector)
{
	enum {
		WAKE = MOST_CLIENTS,
		ATTACH,
		HTTP,
		WATCHED
	};
	struct pollfd watched[WATCHED] = {
	        [WAKE] = {inspector->wake_fd, POLLIN},
	        [ATTACH] = {inspector->attach_fd, POLLIN},
	        [HTTP] = {inspector->http_fd, POLLIN},
	};
	int timeout_ms = -1;
	eventfd_t wakes;

	for (int i = 0; i < MOST_CLIENTS; i++) {
		const struct client *client = &inspector->clients[i];

		watched[i] = (struct pollfd){client->fd, client->reply ? POLLOUT : POLLIN};
		if (client->fd >= 0 && client->deadline_ns != TIL_NEVER)
			timeout_ms = 1000;
	}
	if (poll(watched, WATCHED, timeout_ms) < 0)
		poll(NULL, 0, 100);
	for (int i = 0; i < MOST_CLIENTS; i++) {
		struct client *client = &inspector->clients[i];
		bool needed = til_clock_ns() < client->deadline_ns;

		if (needed && watched[i].revents) {
			til_background_begin("metrics");
			needed = client->reply ? send_reply(client) : receive_request(inspector, client);
			til_background_end();
		}
		if (client->fd >= 0 && !needed)
			client_drop(inspector, client);
	}
	if (watched[WAKE].revents)
		eventfd_read(inspector->wake_fd, &wakes);
	if (watched[ATTACH].revents)
		accept_client(inspector, false);
	if (watched[HTTP].revents)
		accept_client(inspector, true);
}

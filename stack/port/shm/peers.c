#include "port/shm/peers.h"
#include "host/descriptors.h"
#include "host/shared_memory.h"

#include <assert.h>
#include <errno.h>
#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

enum {
	RETRY_US = 500,
	SWEEP_MS = 20,           /* How often to look whether the lcores have let go of a dead link. */
	OUT_OF_FILES_US = 20000, /* A connection that cannot be accepted stays readable, and must not cause a spin. */
};

/* The data of an epoll event: a link's number, or one of these. */
enum {
	EVENT_PENDING = TIL_MAX_LINKS, /* Plus an index into shm_port.pending. */
	EVENT_LISTENER = EVENT_PENDING + SHM_MAX_PENDING
};

static const struct handshake_fds no_files = {-1, -1};

static const struct endpoint_config *endpoint_of(const struct shm_port *port)
{
	return port->base.config->endpoint;
}

static int watch(struct shm_port *port, int fd, unsigned event)
{
	if (epoll_ctl(port->base.event_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.u32 = event}}))
		return til_fail(-errno, "cannot watch a socket: %s", strerror(errno));
	return 0;
}

static unsigned link_of(const struct shm_port *port, const struct peer *peer)
{
	return (unsigned)(peer - port->peers);
}

static struct peer *find(struct shm_port *port, const struct til_address *address)
{
	for (struct peer *peer = port->peers; peer < port->peers + TIL_MAX_LINKS; peer++)
		if ((peer->state == PEER_UP || peer->state == PEER_CONNECTING) &&
		    !address_compare(&peer->handshake.address, address))
			return peer;
	return NULL;
}

/* @retval -EAGAIN Every link is in use, but one will be free once the lcores have let go of it. */
static int find_free(struct shm_port *port, struct peer **found)
{
	bool freeing = false;

	for (unsigned link = port->base.first_link; link < TIL_MAX_LINKS; link++) {
		*found = &port->peers[link];
		if ((*found)->state == PEER_FREE)
			return 0;
		freeing |= (*found)->state == PEER_GONE;
	}
	if (freeing)
		return -EAGAIN;
	return til_fail(
	        -EMLINK,
	        "%s already has the most local links that an endpoint can, %u; run fewer processes on this host",
	        endpoint_of(port)->name, TIL_MAX_LINKS - port->base.first_link);
}

static struct handshake make_handshake(const struct shm_port *port, enum handshake_kind kind)
{
	struct handshake handshake = {
	        .version = SHM_LAYOUT_VERSION,
	        .kind = kind,
	        .lcores = port->base.config->lcores,
	        .pid = getpid(),
	        .address = endpoint_of(port)->address,
	};

	snprintf(handshake.name, sizeof(handshake.name), "%s", endpoint_of(port)->name);
	return handshake;
}

/* Takes over @p socket, unless it fails. */
static int bring_up(struct shm_port *port, struct peer *peer, enum shm_end end, int socket,
                    const struct handshake *handshake, struct handshake_fds files)
{
	int status = shm_link_open(&peer->link, end, port->base.config->lcores, handshake->lcores, files.memory,
	                           files.doorbells);

	if (status)
		return status;
	if (socket >= 0 && (status = watch(port, socket, link_of(port, peer)))) {
		shm_link_close(&peer->link);
		return status;
	}
	peer->socket = socket;
	peer->handshake = *handshake;
	peer->state = PEER_UP;
	port_set_link(&port->base, link_of(port, peer), true);
	til_log(TIL_LOG_DEBUG, "local link %u leads to %s (pid %d)", link_of(port, peer), handshake->name,
	        handshake->pid);
	return 0;
}

/* When both ends ask at once, the request from the lower address wins, and the other end is told to retry. */
static int choose_link(struct shm_port *port, const struct til_address *address, struct peer **peer)
{
	struct peer *known = find(port, address);

	if (known && (known->state == PEER_UP || address_compare(&endpoint_of(port)->address, address) < 0))
		return -EAGAIN;
	return find_free(port, peer);
}

static int accept_link(struct shm_port *port, int socket, const struct handshake *request, int peer_doorbells)
{
	struct peer *peer = NULL;
	int status = choose_link(port, &request->address, &peer);

	if (status)
		return status;

	int memory = shared_memory_create("tillite-link", shm_link_size(port->base.config->lcores, request->lcores));

	if (memory < 0)
		return memory;
	status = bring_up(port, peer, SHM_ACCEPTOR, socket, request, (struct handshake_fds){peer_doorbells, memory});
	if (!status) {
		struct handshake answer = make_handshake(port, HANDSHAKE_ACCEPT);

		/* If this fails the peer has gone, which the socket then reports. */
		handshake_send(socket, &answer, (struct handshake_fds){port->base.config->doorbells_fd, memory});
	}
	fd_close(&memory);
	return status;
}

/* Takes over @p socket, which is readable. Call it with the lock. */
static void answer_request(struct shm_port *port, int socket)
{
	struct handshake request = {0};
	struct handshake_fds files;
	int status = handshake_receive(socket, &request, &files);

	/* A stranger learns nothing, not even this process's name. */
	if (!handshake_is_entitled(endpoint_of(port), socket, &request)) {
		handshake_close_fds(&files);
		fd_close(&socket);
		return;
	}
	if (status)
		til_fail(status, "%s", strerror(-status));
	else
		status = accept_link(port, socket, &request, files.doorbells);
	handshake_close_fds(&files);
	if (status) {
		struct handshake answer = make_handshake(port, status == -EAGAIN ? HANDSHAKE_BUSY : HANDSHAKE_REFUSED);

		snprintf(answer.reason, sizeof(answer.reason), "%s", til_last_error());
		handshake_send(socket, &answer, no_files);
		fd_close(&socket);
	}
}

static int await_answer(int socket, uint64_t deadline_ns, struct handshake *answer, struct handshake_fds *files)
{
	struct pollfd readable = {.fd = socket, .events = POLLIN};

	for (uint64_t now = til_clock_ns(); now < deadline_ns; now = til_clock_ns())
		if (poll(&readable, 1, (int)til_min((deadline_ns - now) / 1000000 + 1, UINT64_C(1000))) > 0)
			return handshake_receive(socket, answer, files);
	return -EAGAIN;
}

static int explain(int status, const struct til_address *address)
{
	char peer[TIL_ADDRESS_TEXT_MAX];

	til_address_format(address, peer);
	if (status == -EAGAIN)
		return status;
	if (status == -ECONNREFUSED || status == -ECONNRESET || status == -EPIPE)
		return til_fail(-ECONNREFUSED, "peer down: the process that was %s on this host has exited", peer);
	if (status == -EPROTO)
		return til_fail(status, "%s runs another release of tillite than %s; use one release on a host", peer,
		                til_version());
	if (status == -EACCES)
		return til_fail(status, "another user: %s shares memory only with its own; run both as one user", peer);
	return til_fail(status, "cannot make a local link to %s: %s%s", peer, strerror(-status),
	                status == -EMFILE ? "; raise ulimit -n" : "");
}

/* Sets peer->socket, which finish_request() closes if it must. */
static int send_request(struct shm_port *port, struct peer *peer, const struct local_peer *target)
{
	struct handshake request = make_handshake(port, HANDSHAKE_REQUEST);

	memcpy(request.link_key, target->link_key, sizeof(request.link_key));
	if ((peer->socket = handshake_connect(&target->address, target->user)) < 0)
		return peer->socket;
	return handshake_send(peer->socket, &request, (struct handshake_fds){port->base.config->doorbells_fd, -1});
}

/* @p status is that of sending the request and receiving @p answer. Call it with the lock. */
static int finish_request(struct shm_port *port, struct peer *peer, int status, const struct handshake *answer,
                          struct handshake_fds files)
{
	char text[TIL_ADDRESS_TEXT_MAX];

	if (status)
		status = explain(status, &peer->handshake.address);
	else if (answer->kind == HANDSHAKE_BUSY)
		status = -EAGAIN;
	else if (answer->kind != HANDSHAKE_ACCEPT)
		status = til_fail(-EMLINK, "%s at %s refused a local link: %s", answer->name,
		                  til_address_format(&peer->handshake.address, text), answer->reason);
	if (status || (status = bring_up(port, peer, SHM_CONNECTOR, peer->socket, answer, files))) {
		fd_close(&peer->socket);
		peer->state = PEER_FREE;
	}
	handshake_close_fds(&files);
	return status;
}

static int request_link(struct shm_port *port, struct peer *peer, const struct local_peer *target, uint64_t deadline_ns)
{
	struct handshake answer;
	struct handshake_fds files = no_files;
	int status = send_request(port, peer, target);

	if (!status)
		status = await_answer(peer->socket, deadline_ns, &answer, &files);
	pthread_mutex_lock(&port->lock);
	status = finish_request(port, peer, status, &answer, files);
	pthread_mutex_unlock(&port->lock);
	return status;
}

static int make_loopback(struct shm_port *port, struct peer *peer)
{
	struct handshake self = make_handshake(port, HANDSHAKE_ACCEPT);
	int memory = shared_memory_create("tillite-link",
	                                  shm_link_size(port->base.config->lcores, port->base.config->lcores));

	if (memory < 0)
		return memory;

	int status = bring_up(port, peer, SHM_LOOPBACK, -1, &self,
	                      (struct handshake_fds){port->base.config->doorbells_fd, memory});

	fd_close(&memory);
	return status;
}

/* Until the control thread notices that a peer has exited, its link hides a new process that has the same address. */
static bool is_usable(const struct peer *peer)
{
	return peer->state == PEER_UP && poll(&(struct pollfd){.fd = peer->socket, .events = POLLIN}, 1, 0) == 0;
}

/* Sets @p to_ask if a request must be sent, and otherwise gives the outcome. Call it with the lock. */
static int prepare_link(struct shm_port *port, const struct til_address *address, struct peer **to_ask)
{
	struct peer *peer = find(port, address);
	int status;

	*to_ask = NULL;
	if (peer)
		return is_usable(peer) ? 0 : -EAGAIN;
	if ((status = find_free(port, &peer)))
		return status;
	if (!address_compare(address, &endpoint_of(port)->address))
		return make_loopback(port, peer);
	peer->handshake.address = *address;
	peer->state = PEER_CONNECTING;
	*to_ask = peer;
	return 0;
}

static int try_to_connect(struct shm_port *port, const struct local_peer *target, uint64_t deadline_ns)
{
	struct peer *peer;

	pthread_mutex_lock(&port->lock);

	int status = prepare_link(port, &target->address, &peer);

	pthread_mutex_unlock(&port->lock);
	return peer ? request_link(port, peer, target, deadline_ns) : status;
}

int peers_begin_link(struct shm_port *port, const struct til_address *address)
{
	struct peer *peer;
	int status = prepare_link(port, address, &peer);

	if (peer && ((status = send_request(port, peer, &(struct local_peer){*address, geteuid()})) ||
	             (status = watch(port, peer->socket, link_of(port, peer)))))
		return finish_request(port, peer, status, NULL, no_files);
	return status;
}

static void take_answer(struct shm_port *port, struct peer *peer, int socket)
{
	struct til_address address = peer->handshake.address;
	struct handshake answer;
	struct handshake_fds files;
	int status = handshake_receive(socket, &answer, &files);

	peer->socket = socket;
	requests_conclude(port, &address, finish_request(port, peer, status, &answer, files));
}

int peers_connect(struct port *base, const struct local_peer *target, uint64_t timeout_ns)
{
	struct shm_port *port = (struct shm_port *)base;
	uint64_t now = til_clock_ns(), deadline = timeout_ns < TIL_NEVER - now ? now + timeout_ns : TIL_NEVER;
	char text[TIL_ADDRESS_TEXT_MAX];
	int status;

	while ((status = try_to_connect(port, target, deadline)) == -EAGAIN && til_clock_ns() < deadline)
		usleep(RETRY_US);
	if (status != -EAGAIN)
		return status;
	return til_fail(-ETIMEDOUT, "%s on this host did not take a local link within %.3g s; is its process stopped?",
	                til_address_format(&target->address, text), (double)timeout_ns / 1e9);
}

/* When `pending` is full, the oldest silent socket makes way, so that silent ones cannot keep others out. */
static void accept_socket(struct shm_port *port)
{
	int fd = handshake_accept(endpoint_of(port));

	if (fd == -EMFILE || fd == -ENFILE) {
		til_log(TIL_LOG_WARNING, "cannot accept a local link: %s; raise ulimit -n", strerror(-fd));
		usleep(OUT_OF_FILES_US);
	}
	if (fd < 0)
		return;

	unsigned index = port->next_pending++ % SHM_MAX_PENDING;

	fd_close(&port->pending[index]);
	if (watch(port, fd, EVENT_PENDING + index))
		fd_close(&fd);
	port->pending[index] = fd;
}

static void handle_event(struct shm_port *port, unsigned event)
{
	if (event == EVENT_LISTENER) {
		accept_socket(port);
		return;
	}
	pthread_mutex_lock(&port->lock);

	int *watched = event < EVENT_PENDING ? &port->peers[event].socket : &port->pending[event - EVENT_PENDING];
	int fd = *watched;

	*watched = -1;
	epoll_ctl(port->base.event_fd, EPOLL_CTL_DEL, fd, NULL);
	if (event < EVENT_PENDING && port->peers[event].state == PEER_CONNECTING) {
		take_answer(port, &port->peers[event], fd);
	} else if (event < EVENT_PENDING) {
		/* Nothing is sent after the handshake, so a link's socket is readable only when it has closed. */
		assert(port->peers[event].state == PEER_UP);
		fd_close(&fd);
		port->peers[event].state = PEER_GONE;
		port_set_link(&port->base, event, false);
	} else if (fd >= 0) {
		answer_request(port, fd);
	}
	pthread_mutex_unlock(&port->lock);
}

int peers_service(struct port *base)
{
	struct shm_port *port = (struct shm_port *)base;
	struct epoll_event event;
	int due_ms = -1;

	if (epoll_wait(base->event_fd, &event, 1, 0) == 1)
		handle_event(port, event.data.u32);
	pthread_mutex_lock(&port->lock);
	for (struct peer *peer = port->peers; peer < port->peers + TIL_MAX_LINKS; peer++) {
		if (peer->state == PEER_GONE && peer->holders) {
			due_ms = SWEEP_MS;
		} else if (peer->state == PEER_GONE) {
			shm_link_close(&peer->link);
			peer->state = PEER_FREE;
		}
	}
	if (port->requests.wanted)
		due_ms = (int)til_min((unsigned)due_ms, (unsigned)requests_start(port));
	pthread_mutex_unlock(&port->lock);
	return due_ms;
}

int peers_open(struct shm_port *port)
{
	pthread_mutex_init(&port->lock, NULL);
	memset(port->pending, -1, sizeof(port->pending));
	if ((port->base.event_fd = close_on_fork(epoll_create1(EPOLL_CLOEXEC))) < 0)
		return til_fail(-errno, "cannot watch local links: %s; check ulimit -n", strerror(errno));
	return watch(port, endpoint_of(port)->listener, EVENT_LISTENER);
}

void peers_close(struct shm_port *port)
{
	for (struct peer *peer = port->peers; peer < port->peers + TIL_MAX_LINKS; peer++) {
		if (peer->state == PEER_FREE)
			continue;
		fd_close(&peer->socket);
		if (peer->state != PEER_CONNECTING)
			shm_link_close(&peer->link);
	}
	for (unsigned index = 0; index < SHM_MAX_PENDING; index++)
		fd_close(&port->pending[index]);
	fd_close(&port->base.event_fd);
}

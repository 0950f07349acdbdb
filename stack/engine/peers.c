#include "engine/guest.h"
#include "engine/state.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

enum {
	RETRY_US = 500
};

static const struct greeting_files no_files = {-1, -1};

static unsigned link_of(const struct til_engine *engine, const struct peer *peer)
{
	return (unsigned)(peer - engine->peers.by_link);
}

static struct peer *find(struct til_engine *engine, const struct til_address *address)
{
	for (struct peer *peer = engine->peers.by_link; peer < engine->peers.by_link + TIL_MAX_LINKS; peer++)
		if ((peer->state == PEER_UP || peer->state == PEER_CONNECTING) &&
		    !address_compare(&peer->greeting.address, address))
			return peer;
	return NULL;
}

/* @retval -EAGAIN A place will be free once the lcores have let go of it. */
static int find_free(struct til_engine *engine, struct peer **found)
{
	bool freeing = false;

	for (unsigned link = engine->wire_count; link < TIL_MAX_LINKS; link++) {
		*found = &engine->peers.by_link[link];
		if ((*found)->state == PEER_FREE)
			return 0;
		freeing |= (*found)->state == PEER_GONE;
	}
	if (freeing)
		return -EAGAIN;
	return til_fail(
	        -EMLINK,
	        "%s already has the most local links that an endpoint can, %u; run fewer processes on this host",
	        engine->name, TIL_MAX_LINKS - engine->wire_count);
}

static struct greeting introduce(const struct til_engine *engine, enum greeting_kind kind)
{
	struct greeting greeting = {
	        .version = SHM_LAYOUT_VERSION,
	        .kind = kind,
	        .lcores = engine->lcore_count,
	        .pid = getpid(),
	        .address = engine->site.address,
	};

	snprintf(greeting.name, sizeof(greeting.name), "%s", engine->name);
	return greeting;
}

/* Takes over @p socket, unless it fails. */
static int bring_up(struct til_engine *engine, struct peer *peer, enum shm_end end, int socket,
                    const struct greeting *greeting, struct greeting_files files)
{
	int status = shm_link_open(&peer->link, end, engine->lcore_count, greeting->lcores, files.memory, files.bells);

	if (status)
		return status;
	if (socket >= 0 && (status = control_watch(engine, socket, WATCH_PEER, link_of(engine, peer)))) {
		shm_link_close(&peer->link);
		return status;
	}
	peer->socket = socket;
	peer->greeting = *greeting;
	peer->holders = ~UINT64_C(0) >> (TIL_MAX_LCORES - engine->lcore_count);
	peer->state = PEER_UP;
	engine_announce_link(engine, link_of(engine, peer));
	til_log(TIL_LOG_DEBUG, "local link %u leads to %s (pid %d)", link_of(engine, peer), greeting->name,
	        greeting->pid);
	return 0;
}

/* When both ends ask at once, the request of the lower address stands. */
static int choose_place(struct til_engine *engine, const struct til_address *address, struct peer **place)
{
	struct peer *known = find(engine, address);

	if (known && (known->state == PEER_UP || address_compare(&engine->site.address, address) < 0))
		return -EAGAIN;
	return find_free(engine, place);
}

static int welcome(struct til_engine *engine, int socket, const struct greeting *hello, int peer_bells)
{
	struct peer *peer = NULL;
	int status = choose_place(engine, &hello->address, &peer);

	if (status)
		return status;

	int memory = guest_memory_create("tillite-link", shm_link_size(engine->lcore_count, hello->lcores));

	if (memory < 0)
		return memory;
	status = bring_up(engine, peer, SHM_ACCEPTOR, socket, hello, (struct greeting_files){peer_bells, memory});
	if (!status) {
		struct greeting answer = introduce(engine, GREETING_WELCOME);

		/* If this fails the peer has gone, which the socket then reports. */
		greeting_send(socket, &answer, (struct greeting_files){engine->bells_fd, memory});
	}
	guest_close(&memory);
	return status;
}

void peers_answer(struct til_engine *engine, int socket)
{
	struct greeting hello;
	struct greeting_files files;
	int status = greeting_receive(socket, &hello, &files);

	if (status) {
		til_fail(status, "%s", strerror(-status));
	} else {
		pthread_mutex_lock(&engine->peers.lock);
		status = welcome(engine, socket, &hello, files.bells);
		pthread_mutex_unlock(&engine->peers.lock);
	}
	greeting_close_files(&files);
	if (status) {
		struct greeting answer = introduce(engine, status == -EAGAIN ? GREETING_BUSY : GREETING_REFUSED);

		snprintf(answer.reason, sizeof(answer.reason), "%s", til_last_error());
		greeting_send(socket, &answer, no_files);
		guest_close(&socket);
	}
}

static int await_answer(int socket, uint64_t deadline_ns, struct greeting *answer, struct greeting_files *files)
{
	struct pollfd readable = {.fd = socket, .events = POLLIN};

	for (uint64_t now = til_clock_ns(); now < deadline_ns; now = til_clock_ns())
		if (poll(&readable, 1, (int)RTE_MIN((deadline_ns - now) / 1000000 + 1, UINT64_C(1000))) > 0)
			return greeting_receive(socket, answer, files);
	return -EAGAIN;
}

static int explain(int status, const char *peer)
{
	if (status == -EAGAIN)
		return status;
	if (status == -ECONNREFUSED || status == -ECONNRESET || status == -EPIPE)
		return til_fail(-ECONNREFUSED, "peer down: the process that was %s on this host has exited", peer);
	if (status == -EPROTO)
		return til_fail(status, "%s runs another release of tillite than %s; use one release on a host", peer,
		                til_version());
	return til_fail(status, "cannot make a local link to %s: %s%s", peer, strerror(-status),
	                status == -EMFILE ? "; raise ulimit -n" : "");
}

static int ask(struct til_engine *engine, struct peer *peer, const struct til_address *address, uint64_t deadline_ns)
{
	struct greeting answer, hello = introduce(engine, GREETING_HELLO);
	struct greeting_files files = no_files;
	char text[TIL_ADDRESS_TEXT_MAX];
	int socket = greeting_connect(address);
	int status = socket < 0 ? socket : greeting_send(socket, &hello, (struct greeting_files){engine->bells_fd, -1});

	til_address_format(address, text);
	if (status || (status = await_answer(socket, deadline_ns, &answer, &files)))
		status = explain(status, text);
	else if (answer.kind == GREETING_BUSY)
		status = -EAGAIN;
	else if (answer.kind != GREETING_WELCOME)
		status = til_fail(-EMLINK, "%s at %s refused a local link: %s", answer.name, text, answer.reason);

	pthread_mutex_lock(&engine->peers.lock);
	if (status || (status = bring_up(engine, peer, SHM_CONNECTOR, socket, &answer, files))) {
		peer->state = PEER_FREE;
		guest_close(&socket);
	}
	pthread_mutex_unlock(&engine->peers.lock);
	greeting_close_files(&files);
	return status;
}

static int make_loop(struct til_engine *engine, struct peer *peer)
{
	struct greeting self = introduce(engine, GREETING_WELCOME);
	int memory = guest_memory_create("tillite-link", shm_link_size(engine->lcore_count, engine->lcore_count));

	if (memory < 0)
		return memory;

	int status = bring_up(engine, peer, SHM_LOOP, -1, &self, (struct greeting_files){engine->bells_fd, memory});

	guest_close(&memory);
	return status;
}

static int try_to_connect(struct til_engine *engine, const struct til_address *address, uint64_t deadline_ns)
{
	bool must_ask = false;
	int status;

	pthread_mutex_lock(&engine->peers.lock);

	struct peer *peer = find(engine, address);

	if (peer) {
		status = peer->state == PEER_UP ? 0 : -EAGAIN;
	} else if (!(status = find_free(engine, &peer))) {
		must_ask = address_compare(address, &engine->site.address) != 0;
		if (must_ask) {
			peer->greeting.address = *address;
			peer->state = PEER_CONNECTING;
		} else {
			status = make_loop(engine, peer);
		}
	}
	pthread_mutex_unlock(&engine->peers.lock);
	return must_ask ? ask(engine, peer, address, deadline_ns) : status;
}

int peers_connect(struct til_engine *engine, const struct til_address *address, uint64_t timeout_ns)
{
	uint64_t now = til_clock_ns(), deadline = timeout_ns < TIL_NEVER - now ? now + timeout_ns : TIL_NEVER;
	char text[TIL_ADDRESS_TEXT_MAX];
	int status;

	while ((status = try_to_connect(engine, address, deadline)) == -EAGAIN && til_clock_ns() < deadline)
		usleep(RETRY_US);
	if (status != -EAGAIN)
		return status;
	return til_fail(-ETIMEDOUT, "%s on this host did not take a local link within %.3g s; is its process stopped?",
	                til_address_format(address, text), (double)timeout_ns / 1e9);
}

void peers_hang_up(struct til_engine *engine, unsigned link)
{
	struct peer *peer = &engine->peers.by_link[link];

	pthread_mutex_lock(&engine->peers.lock);
	control_unwatch(engine, peer->socket);
	guest_close(&peer->socket);
	peer->state = PEER_GONE;
	engine_announce_link(engine, link);
	pthread_mutex_unlock(&engine->peers.lock);
}

bool peers_sweep(struct til_engine *engine)
{
	bool held = false;

	pthread_mutex_lock(&engine->peers.lock);
	for (struct peer *peer = engine->peers.by_link; peer < engine->peers.by_link + TIL_MAX_LINKS; peer++) {
		if (peer->state != PEER_GONE)
			continue;
		if (peer->holders) {
			held = true;
			continue;
		}
		shm_link_close(&peer->link);
		peer->state = PEER_FREE;
	}
	pthread_mutex_unlock(&engine->peers.lock);
	return held;
}

unsigned peers_count(struct til_engine *engine)
{
	unsigned count = 0;

	for (unsigned link = 0; link < TIL_MAX_LINKS; link++)
		count += engine->peers.by_link[link].state != PEER_FREE;
	return count;
}

void peers_close(struct til_engine *engine)
{
	for (struct peer *peer = engine->peers.by_link; peer < engine->peers.by_link + TIL_MAX_LINKS; peer++) {
		if (peer->state == PEER_FREE)
			continue;
		guest_close(&peer->socket);
		shm_link_close(&peer->link);
	}
}

/*
 * ZeroMQ over TCP, ps-lite's transport, with all the help that its manual offers: no high-water mark, no copy of large
 * payloads, small requests in one frame, no routing envelope, and a socket of their own for urgent requests. A server
 * of many workers has one ROUTER socket, as ps-lite's has.
 */
#include "systems/peer.h"
#include "systems/systems.h"

#include <errno.h>
#include <malloc.h>
#include <poll.h>
#include <sched.h>
#include <string.h>
#include <zmq.h>

#define COPY_LIMIT 1024

static const size_t piece_sizes[] = {256 * KiB, 1 * MiB, 4 * MiB};
static void *sockets[MAX_WORKERS];
static struct pollfd signals[MAX_WORKERS];
static struct pipeline pipelines[MAX_WORKERS];
static unsigned pipeline_count;

/* Returns false if the call would have blocked. */
static bool check(int result)
{
	if (result < 0 && errno != EAGAIN && errno != EINTR)
		node_die("%s", zmq_strerror(errno));
	return result >= 0;
}

static bool is_router(void)
{
	return node.is_server && node_workers() > 1;
}

static void open_sockets(void)
{
	void *context = zmq_ctx_new();
	char endpoint[64];

	/* ZeroMQ allocates each message. Otherwise glibc would map and fault in every large one afresh. */
	mallopt(M_MMAP_THRESHOLD, 32 * MiB);
	mallopt(M_TRIM_THRESHOLD, 1024 * MiB);
	pipeline_count = is_router() ? 1 : peer_connection_count();
	for (unsigned i = 0; i < pipeline_count; i++) {
		sockets[i] = zmq_socket(context, is_router() ? ZMQ_ROUTER : ZMQ_DEALER);
		check(zmq_setsockopt(sockets[i], ZMQ_SNDHWM, &(int){0}, sizeof(int)));
		check(zmq_setsockopt(sockets[i], ZMQ_RCVHWM, &(int){0}, sizeof(int)));
		snprintf(endpoint, sizeof(endpoint), "tcp://%s:%u", node.host, node.ports[node_workers() > 1 ? 0 : i]);
		check(node.is_server ? zmq_bind(sockets[i], endpoint) : zmq_connect(sockets[i], endpoint));
		check(zmq_getsockopt(sockets[i], ZMQ_FD, &signals[i].fd, &(size_t){sizeof(int)}));
		signals[i].events = POLLIN;
	}
}

static void send_frame(void *socket, struct iovec data, int flags)
{
	zmq_msg_t message;

	if (data.iov_len <= COPY_LIMIT) {
		while (!check(zmq_send(socket, data.iov_base, data.iov_len, flags)))
			;
		return;
	}
	check(zmq_msg_init_data(&message, data.iov_base, data.iov_len, NULL, NULL));
	while (!check(zmq_msg_send(&message, socket, flags)))
		;
}

static bool serve_piece(void *socket, int flags)
{
	struct piece piece;
	zmq_msg_t message, sender;

	zmq_msg_init(&message);
	zmq_msg_init(&sender);
	if (is_router() && !check(zmq_msg_recv(&sender, socket, flags)))
		return false;
	if (!check(zmq_msg_recv(&message, socket, flags)))
		return false;
	memcpy(&piece, zmq_msg_data(&message), sizeof(piece));

	size_t offset = zmq_msg_more(&message) ? 0 : sizeof(piece);

	while (!offset && !check(zmq_msg_recv(&message, socket, 0)))
		;

	struct iovec reply = piece_apply(&piece, (char *)zmq_msg_data(&message) + offset);

	while (reply.iov_len && is_router() && !check(zmq_msg_send(&sender, socket, ZMQ_SNDMORE)))
		;
	if (reply.iov_len)
		send_frame(socket, reply, 0);
	zmq_msg_close(&sender);
	zmq_msg_close(&message);
	return true;
}

static void serve(void)
{
	peer_create_tables();
	open_sockets();
	while (pipeline_count == 1)
		serve_piece(sockets[0], 0);
	for (;;)
		if (!serve_piece(sockets[1], ZMQ_DONTWAIT) && !serve_piece(sockets[0], ZMQ_DONTWAIT))
			poll(signals, 2, -1);
}

static void start(struct request *request)
{
	struct pipeline *pipeline = &pipelines[peer_connection_of(request)];
	void *socket = sockets[peer_connection_of(request)];
	struct {
		struct piece piece;
		char payload[COPY_LIMIT - sizeof(struct piece)];
	} frame;
	struct iovec payload;

	pipeline_add(pipeline, request);
	while (pipeline_next_piece(pipeline, piece_sizes[node.tuning], &frame.piece, &payload)) {
		if (payload.iov_len > sizeof(frame.payload)) {
			send_frame(socket, (struct iovec){&frame, sizeof(frame.piece)}, ZMQ_SNDMORE);
			send_frame(socket, payload, 0);
		} else {
			memcpy(frame.payload, payload.iov_base, payload.iov_len);
			send_frame(socket, (struct iovec){&frame, sizeof(frame.piece) + payload.iov_len}, 0);
		}
	}
}

static bool receive(unsigned pipeline, int flags)
{
	struct iovec place = {0};

	pipeline_expected(&pipelines[pipeline], &place, 1);

	int bytes = zmq_recv(sockets[pipeline], place.iov_base, place.iov_len, flags);

	if (check(bytes))
		pipeline_received(&pipelines[pipeline], bytes);
	return bytes >= 0;
}

static void sleep_until(uint64_t until_ns, struct pollfd *watched, unsigned count)
{
	uint64_t now = til_clock_ns(), wait_ns = until_ns > now ? until_ns - now : 0;

	ppoll(watched, count, &(struct timespec){wait_ns / 1000000000, wait_ns % 1000000000}, NULL);
}

static void poll_workers(uint64_t until_ns)
{
	struct pollfd waiting[MAX_WORKERS];
	unsigned count = 0;
	bool received = false;

	for (unsigned i = 0; i < pipeline_count; i++) {
		while (!pipeline_is_idle(&pipelines[i]) && receive(i, ZMQ_DONTWAIT))
			received = true;
		if (!pipeline_is_idle(&pipelines[i]))
			waiting[count++] = signals[i];
	}
	if (!received && count)
		sleep_until(until_ns, waiting, count);
	else if (!received)
		sched_yield();
}

/*
 * Block while a reply is due, as ZeroMQ's I/O thread needs the core. Otherwise spin, so that the next request starts on
 * time.
 */
static void poll_replies(uint64_t until_ns)
{
	if (node_workers() > 1) {
		poll_workers(until_ns);
		return;
	}
	if (pipeline_is_idle(&pipelines[0]) && pipeline_is_idle(&pipelines[1])) {
		sched_yield();
		return;
	}
	if (pipeline_count == 1 && until_ns == TIL_NEVER) {
		receive(0, 0);
		return;
	}
	for (unsigned pipeline = pipeline_count; pipeline--;)
		if (receive(pipeline, ZMQ_DONTWAIT))
			return;
	sleep_until(until_ns, signals, pipeline_count);
}

const struct system zeromq_system = {
        "zeromq",       .tunings = COUNT_OF(piece_sizes),
        .serve = serve, .connect = open_sockets,
        .start = start, .poll = poll_replies,
};

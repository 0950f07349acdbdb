/*
 * ZeroMQ over TCP, ps-lite's transport, with all the help that its manual offers: no high-water mark, no copy of large
 * payloads, small requests in one frame, no routing envelope, and a socket of their own for urgent requests.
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
static void *sockets[2];
static struct pollfd signals[2];
static struct pipeline pipelines[2];
static unsigned pipeline_count;

/* Returns false if the call would have blocked. */
static bool check(int result)
{
	if (result < 0 && errno != EAGAIN && errno != EINTR)
		node_die("%s", zmq_strerror(errno));
	return result >= 0;
}

static void open_sockets(void)
{
	void *context = zmq_ctx_new();
	char endpoint[64];

	/* ZeroMQ allocates each message. Otherwise glibc would map and fault in every large one afresh. */
	mallopt(M_MMAP_THRESHOLD, 32 * MiB);
	mallopt(M_TRIM_THRESHOLD, 1024 * MiB);
	pipeline_count = node.bench_case->workload->uses_urgent ? 2 : 1;
	for (unsigned i = 0; i < pipeline_count; i++) {
		sockets[i] = zmq_socket(context, ZMQ_DEALER);
		check(zmq_setsockopt(sockets[i], ZMQ_SNDHWM, &(int){0}, sizeof(int)));
		check(zmq_setsockopt(sockets[i], ZMQ_RCVHWM, &(int){0}, sizeof(int)));
		snprintf(endpoint, sizeof(endpoint), "tcp://%s:%u", node.host, node.ports[i]);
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
	zmq_msg_t message;

	zmq_msg_init(&message);
	if (!check(zmq_msg_recv(&message, socket, flags)))
		return false;
	memcpy(&piece, zmq_msg_data(&message), sizeof(piece));

	size_t offset = zmq_msg_more(&message) ? 0 : sizeof(piece);

	while (!offset && !check(zmq_msg_recv(&message, socket, 0)))
		;

	struct iovec reply = piece_apply(&piece, (char *)zmq_msg_data(&message) + offset);

	if (reply.iov_len)
		send_frame(socket, reply, 0);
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
	struct pipeline *pipeline = &pipelines[request->urgent];
	void *socket = sockets[request->urgent];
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

/*
 * Block while a reply is due, as ZeroMQ's I/O thread needs the core. Otherwise spin, so that the next request starts on
 * time.
 */
static void poll_replies(uint64_t until_ns)
{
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

	uint64_t now = til_clock_ns(), wait_ns = until_ns > now ? until_ns - now : 0;

	ppoll(signals, pipeline_count, &(struct timespec){wait_ns / 1000000000, wait_ns % 1000000000}, NULL);
}

const struct system zeromq_system = {
        "zeromq",       .tunings = COUNT_OF(piece_sizes),
        .serve = serve, .connect = open_sockets,
        .start = start, .poll = poll_replies,
};

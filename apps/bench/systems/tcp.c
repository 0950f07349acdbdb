/*
 * The kernel at its best: both ends spin on non-blocking sockets with TCP_NODELAY, requests are gathered into few
 * system calls, and replies have no header, so that they land straight in the caller's buffers.
 */
#include "systems/peer.h"
#include "systems/systems.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

#define GATHER 128
#define CACHE_LINE_BYTES 64
#define SMALL_READ (16 * KiB)
#define INBOX_BYTES (2 * MiB)

static const size_t piece_sizes[] = {64 * KiB, 256 * KiB, 1 * MiB};

static struct connection {
	int socket;
	struct iovec outbox[GATHER];
	unsigned out_next, out_count;
	/* Used by the worker. */
	struct pipeline pipeline;
	struct {
		_Alignas(CACHE_LINE_BYTES) struct piece piece;
	} headers[GATHER / 2];
	/* Used by the server. */
	char *inbox;
	size_t filled;
} connections[MAX_WORKERS];

static unsigned connection_count;

/*
 * Pad the header of a large payload: on some CPUs the kernel copies several times slower when source and destination
 * have different offsets in a cache line.
 */
static size_t header_bytes(size_t payload_bytes)
{
	return payload_bytes > CACHE_LINE_BYTES ? CACHE_LINE_BYTES : sizeof(struct piece);
}

static size_t moved(ssize_t result)
{
	if (!result)
		_exit(!node.is_server);
	if (result < 0 && errno != EAGAIN && errno != EINTR)
		node_die("%s", strerror(errno));
	return result < 0 ? 0 : result;
}

/* Returns whether the outbox is empty. */
static bool flush(struct connection *connection)
{
	struct iovec *next = connection->outbox + connection->out_next;
	struct msghdr message = {.msg_iov = next, .msg_iovlen = connection->out_count - connection->out_next};

	if (!message.msg_iovlen)
		return true;

	size_t bytes = moved(sendmsg(connection->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL));

	for (; connection->out_next < connection->out_count && bytes >= next->iov_len; connection->out_next++)
		bytes -= next++->iov_len;
	if (connection->out_next == connection->out_count) {
		connection->out_next = connection->out_count = 0;
		return true;
	}
	*next = (struct iovec){(char *)next->iov_base + bytes, next->iov_len - bytes};
	return false;
}

static int listen_at(const struct sockaddr_in *address)
{
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
	if (bind(listener, (const struct sockaddr *)address, sizeof(*address)) || listen(listener, MAX_WORKERS))
		node_die("cannot listen: %s", strerror(errno));
	return listener;
}

static int connect_to_server(const struct sockaddr_in *address)
{
	for (;; usleep(10000)) {
		int fd = socket(AF_INET, SOCK_STREAM, 0);

		if (!connect(fd, (const struct sockaddr *)address, sizeof(*address)))
			return fd;
		if (errno != ECONNREFUSED)
			node_die("cannot connect: %s", strerror(errno));
		close(fd);
	}
}

static void open_connections(void)
{
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(node.ports[0])};

	inet_pton(AF_INET, node.host, &address.sin_addr);

	int listener = node.is_server ? listen_at(&address) : -1;

	connection_count = peer_connection_count();
	for (unsigned i = 0; i < connection_count; i++) {
		connections[i].socket = node.is_server ? accept(listener, NULL, NULL) : connect_to_server(&address);
		if (connections[i].socket < 0)
			node_die("cannot accept a worker: %s", strerror(errno));
		setsockopt(connections[i].socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
	}
}

/* The size of the piece that starts @at bytes into the inbox, or 0 if its header has yet to come. */
static size_t piece_size(const struct connection *connection, size_t at, size_t *payload_bytes)
{
	if (connection->filled - at < sizeof(struct piece))
		return 0;
	*payload_bytes = piece_payload_bytes((struct piece *)(connection->inbox + at));
	return header_bytes(*payload_bytes) + *payload_bytes;
}

static void serve_connection(struct connection *connection)
{
	/* A large piece is read up to the next header, so that it is summed from the cache and little is moved down. */
	size_t payload_bytes, first = piece_size(connection, 0, &payload_bytes), at = 0, size;
	size_t wanted = first > SMALL_READ ? first + sizeof(struct piece) - connection->filled : SMALL_READ;

	connection->filled +=
	        moved(recv(connection->socket, connection->inbox + connection->filled, wanted, MSG_DONTWAIT));
	for (; (size = piece_size(connection, at, &payload_bytes)) && size <= connection->filled - at; at += size) {
		const struct piece *piece = (struct piece *)(connection->inbox + at);
		struct iovec reply = piece_apply(piece, connection->inbox + at + header_bytes(payload_bytes));

		if (reply.iov_len)
			connection->outbox[connection->out_count++] = reply;
		while (connection->out_count == GATHER)
			flush(connection);
	}
	while (!flush(connection))
		;
	connection->filled -= at;
	if (at)
		memmove(connection->inbox, connection->inbox + at, connection->filled);
}

static void serve(void)
{
	peer_create_tables();
	open_connections();
	for (unsigned i = 0; i < connection_count; i++)
		connections[i].inbox = node_alloc(INBOX_BYTES);
	for (;;)
		for (unsigned i = 0; i < connection_count; i++)
			serve_connection(&connections[i]);
}

static void start(struct request *request)
{
	pipeline_add(&connections[peer_connection_of(request)].pipeline, request);
}

static void fill_outbox(struct connection *connection)
{
	size_t limit = piece_sizes[node.tuning], bytes = 0;

	while (connection->out_count < GATHER && bytes < limit) {
		struct piece *piece = &connection->headers[connection->out_count / 2].piece;
		struct iovec *pair = &connection->outbox[connection->out_count];

		if (!pipeline_next_piece(&connection->pipeline, limit, piece, &pair[1]))
			return;
		pair[0] = (struct iovec){piece, header_bytes(pair[1].iov_len)};
		bytes += pair[1].iov_len;
		connection->out_count += 2;
	}
}

static void poll_connections(uint64_t until_ns)
{
	(void)until_ns;
	for (unsigned i = connection_count; i--;) {
		struct connection *connection = &connections[i];
		struct iovec places[GATHER];

		if (!connection->out_count)
			fill_outbox(connection);
		flush(connection);

		struct msghdr message = {.msg_iov = places,
		                         .msg_iovlen = pipeline_expected(&connection->pipeline, places, GATHER)};

		if (message.msg_iovlen)
			pipeline_received(&connection->pipeline,
			                  moved(recvmsg(connection->socket, &message, MSG_DONTWAIT)));
	}
}

const struct system tcp_system = {
        "tcp",          .tunings = COUNT_OF(piece_sizes), .serve = serve, .connect = open_connections,
        .start = start, .poll = poll_connections,
};

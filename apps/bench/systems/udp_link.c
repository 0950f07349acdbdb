/*
 * The upper bound across a network: the udp profile's sockets with no protocol. Packets are the size of RoCEv2's, get
 * the same CRC and sum, and travel in full batches. There are no sequence numbers, timers or keys. A window keeps the
 * receiver's socket buffer from overflowing, which is the only way that a veth pair loses a packet.
 */
#include "systems/peer.h"
#include "systems/systems.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/udp.h>
#include <string.h>
#include <tillite/crc.h>
#include <unistd.h>

#define DATAGRAM_MAX 65507
#define SEGMENTS_MAX 64
#define CRC_BYTES 4
#define OVERHEAD (sizeof(struct piece) + CRC_BYTES)
#define IP_AND_UDP_BYTES 28
#define SOCKET_BUFFER (4 * MiB) /* What tillite asks for. */
/* A bit in a piece's operation. A reply's `at` is the number of pieces that the server has taken. */
#define WANTS_REPLY 0x80

static const struct tuning {
	size_t window_bytes;
	bool gathers; /* The kernel reads payloads from the tensor, rather than from a copy made with the CRC. */
} tunings[] = {{512 * KiB, false}, {512 * KiB, true}, {4 * MiB, false}, {4 * MiB, true}};

static int fd, buffer_bytes;
static struct sockaddr_in peer;
static size_t payload_max;
static struct pipeline pipeline;
static uint32_t pieces_sent, pieces_taken, asked_at;

/* The datagram being built. The padding starts the first payload on a cache line. */
static struct {
	_Alignas(64) uint8_t padding[64 - sizeof(struct piece)];
	uint8_t bytes[DATAGRAM_MAX];
	struct iovec parts[2 * SEGMENTS_MAX + 1];
	unsigned part_count, segments;
	size_t filled, segment_bytes;
} batch;

static unsigned full_batch(void)
{
	return til_min(DATAGRAM_MAX / (payload_max + OVERHEAD), SEGMENTS_MAX);
}

static void send_batch(void)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(uint16_t))] = {0};
	struct msghdr message = {&peer, sizeof(peer), batch.parts, batch.part_count, control, sizeof(control)};
	struct cmsghdr *segment = CMSG_FIRSTHDR(&message);

	if (!batch.segments)
		return;
	*segment = (struct cmsghdr){CMSG_LEN(sizeof(uint16_t)), SOL_UDP, UDP_SEGMENT};
	memcpy(CMSG_DATA(segment), &(uint16_t){batch.segment_bytes}, sizeof(uint16_t));
	while (sendmsg(fd, &message, 0) < 0)
		if (errno != EINTR)
			node_die("cannot send: %s", strerror(errno));
	batch.part_count = batch.segments = batch.filled = 0;
}

static void add_part(void *start, size_t bytes)
{
	struct iovec *next = &batch.parts[batch.part_count];

	if (batch.part_count && (char *)next[-1].iov_base + next[-1].iov_len == start)
		next[-1].iov_len += bytes;
	else
		batch.parts[batch.part_count++] = (struct iovec){start, bytes};
}

/* Claim the next @bytes of the batch's own buffer. */
static void *append(size_t bytes)
{
	uint8_t *place = batch.bytes + batch.filled;

	batch.filled += bytes;
	add_part(place, bytes);
	return place;
}

static void add_packet(const struct piece *piece, struct iovec payload)
{
	if (batch.segments == full_batch() || batch.segment_bytes != payload.iov_len + OVERHEAD)
		send_batch();
	batch.segment_bytes = payload.iov_len + OVERHEAD;
	batch.segments++;
	memcpy(append(sizeof(*piece)), piece, sizeof(*piece));

	uint32_t crc = til_crc32(~0u, piece, sizeof(*piece));

	if (tunings[node.tuning].gathers) {
		crc = til_crc32(crc, payload.iov_base, payload.iov_len);
		add_part(payload.iov_base, payload.iov_len);
	} else {
		crc = til_crc32_copy(crc, append(payload.iov_len), payload.iov_base, payload.iov_len);
	}
	memcpy(append(CRC_BYTES), &crc, CRC_BYTES);
}

/* Check each packet of the next datagram, if one has come, and pass it to @take. */
static void receive_batch(void (*take)(struct piece piece, const void *payload, size_t bytes))
{
	static _Alignas(64) uint8_t buffer[64 + DATAGRAM_MAX];
	uint8_t *datagram = buffer + 64 - sizeof(struct piece);
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
	struct iovec place = {datagram, DATAGRAM_MAX};
	struct msghdr message = {&peer, sizeof(peer), &place, 1, control, sizeof(control)};
	int length = recvmsg(fd, &message, MSG_DONTWAIT), segment_bytes = length;

	if (length < 0 && errno != EAGAIN && errno != EINTR)
		node_die("cannot receive: %s", strerror(errno));
	if (length > 0 && message.msg_controllen)
		memcpy(&segment_bytes, CMSG_DATA((struct cmsghdr *)control), sizeof(segment_bytes));
	for (int at = 0; at < length; at += segment_bytes) {
		size_t covered = til_min(segment_bytes, length - at) - CRC_BYTES;
		struct piece piece;
		uint32_t crc;

		memcpy(&piece, datagram + at, sizeof(piece));
		memcpy(&crc, datagram + at + covered, CRC_BYTES);
		if (crc != til_crc32(~0u, datagram + at, covered))
			node_die("a packet has a wrong CRC");
		take(piece, datagram + at + sizeof(piece), covered - sizeof(piece));
	}
}

static const char *ready_path(void)
{
	static char path[128];

	snprintf(path, sizeof(path), "%s/ready", node.folder);
	return path;
}

/* Like the udp profile's, the socket is not connected and forbids fragments. */
static void open_socket(void)
{
	peer = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(node.ports[0])};
	inet_pton(AF_INET, node.host, &peer.sin_addr);
	fd = socket(AF_INET, SOCK_DGRAM, 0);
	if (fd < 0 || setsockopt(fd, SOL_IP, IP_MTU_DISCOVER, &(int){IP_PMTUDISC_DO}, sizeof(int)) ||
	    setsockopt(fd, SOL_UDP, UDP_GRO, &(int){1}, sizeof(int)) ||
	    setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){SOCKET_BUFFER}, sizeof(int)) ||
	    getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &buffer_bytes, &(socklen_t){sizeof(buffer_bytes)}) ||
	    (node.is_server && bind(fd, (struct sockaddr *)&peer, sizeof(peer))))
		node_die("cannot open a UDP socket with receive offload: %s", strerror(errno));
	/* RoCE's payloads are powers of two. */
	for (payload_max = 4096; payload_max + OVERHEAD + IP_AND_UDP_BYTES > node.bench_case->veth_mtu;)
		payload_max /= 2;
}

static void take_request(struct piece piece, const void *payload, size_t bytes)
{
	bool wants_reply = piece.operation & WANTS_REPLY;

	(void)bytes;
	piece.operation &= ~WANTS_REPLY;
	pieces_taken++;

	struct iovec reply = piece_apply(&piece, payload);

	if (reply.iov_len || wants_reply)
		add_packet(&(struct piece){.at = pieces_taken}, reply);
}

static void serve(void)
{
	peer_create_tables();
	open_socket();
	if (symlink(".", ready_path()))
		node_die("cannot write %s: %s", ready_path(), strerror(errno));
	for (;;) {
		receive_batch(take_request);
		send_batch();
	}
}

static void reach_server(void)
{
	open_socket();
	while (access(ready_path(), F_OK))
		usleep(1000);
}

static void start(struct request *request)
{
	pipeline_add(&pipeline, request);
}

static void take_reply(struct piece piece, const void *payload, size_t bytes)
{
	struct iovec place;

	pieces_taken = piece.at;
	if (bytes && pipeline_expected(&pipeline, &place, 1)) {
		memcpy(place.iov_base, payload, bytes);
		pipeline_received(&pipeline, bytes);
	}
}

/* The sender's core is the limit, so it looks for replies only when it cannot send. */
static void poll_link(uint64_t until_ns)
{
	/* Half of the socket buffer is left for the kernel's own accounting. */
	unsigned window = til_min(tunings[node.tuning].window_bytes, (size_t)buffer_bytes / 2) / payload_max;
	struct iovec payload;
	struct piece piece;

	(void)until_ns;
	if (pipeline.sent == pipeline.started || pieces_sent - pieces_taken + full_batch() > window) {
		receive_batch(take_reply);
		return;
	}
	for (unsigned left = full_batch(); left-- && pipeline_next_piece(&pipeline, payload_max, &piece, &payload);) {
		if (++pieces_sent - asked_at >= window / 4 && !left) {
			piece.operation |= WANTS_REPLY;
			asked_at = pieces_sent;
		}
		add_packet(&piece, payload);
	}
	send_batch();
}

const struct system udp_link_system = {
        "link",         .tunings = COUNT_OF(tunings),
        .serve = serve, .connect = reach_server,
        .start = start, .poll = poll_link,
};

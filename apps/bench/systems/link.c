/*
 * The upper bound: tillite's own port with no protocol. Frames are the size of RoCEv2's and get the same copy, ICRC and
 * sum, but there are no sequence numbers, acknowledgements, timers, keys or credits.
 */
#include "systems/peer.h"
#include "systems/systems.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/crc.h>
#include <tillite/raw.h>
#include <unistd.h>

#define IP_AT 14
#define PAYLOAD_AT TIL_RAW_ALIGNED_AT
#define PIECE_AT (PAYLOAD_AT - sizeof(struct piece))
#define TUNING_AT 0
#define PAYLOAD_MAX 4096
#define ICRC_BYTES 4
#define SMALL_FRAME_BYTES 192

static const struct tuning {
	unsigned burst;
	bool prefetch;
} tunings[] = {{4, false}, {4, true}, {16, false}, {16, true}, {TIL_RAW_BURST, false}, {TIL_RAW_BURST, true}};

static struct til_lcore *lcore;
static unsigned link_number;
static struct pipeline pipeline;

static struct til_engine *open_engine(void)
{
	struct til_engine *engine;

	setenv("TILLITE_PROFILE", "local", 1);
	setenv("TILLITE_IDLE", "spin", 1);
	setenv("TILLITE_RUNTIME_DIR", node.folder, 1);
	setenv("TILLITE_LOG_LEVEL", "error", 0);
	node_check(til_engine_open(&(struct til_engine_options){sizeof(struct til_engine_options), .name = "link"},
	                           &engine));
	lcore = til_engine_lcore(engine, 0);
	return engine;
}

static const char *address_path(void)
{
	static char path[128];

	snprintf(path, sizeof(path), "%s/address", node.folder);
	return path;
}

static void await_link(void)
{
	int found;

	while ((found = til_raw_link(lcore, NULL)) == -ENOTCONN)
		usleep(1000);
	link_number = node_check(found);
}

/* Claim transmit buffers and prefetch them for writing, as their cache lines were last read by the peer's core. */
static unsigned claim(struct til_frame *frames, unsigned n)
{
	unsigned claimed = til_raw_claim(lcore, link_number, frames, n);

	for (unsigned i = 0; tunings[node.tuning].prefetch && i < claimed; i++)
		til_prefetch_for_writing(frames[i].data, SMALL_FRAME_BYTES);
	return claimed;
}

static void build(struct til_frame *frame, const struct piece *piece, struct iovec payload)
{
	uint8_t header[PAYLOAD_AT] = {[TUNING_AT] = node.tuning, [IP_AT] = 0x45};
	uint8_t *ip = frame->data + IP_AT;

	memcpy(header + PIECE_AT, piece, sizeof(*piece));
	memcpy(frame->data, header, sizeof(header));
	if (payload.iov_len == PAYLOAD_MAX)
		frame->length = IP_AT + til_icrc_seal_stream(ip, PAYLOAD_AT - IP_AT, payload.iov_base, PAYLOAD_MAX,
		                                             til_raw_bypasses_cache(lcore, link_number));
	else
		frame->length = IP_AT + til_icrc_seal(ip, PAYLOAD_AT - IP_AT, payload.iov_base, payload.iov_len);
	frame->owner = 0;
}

/* Check frame @i of @n, and fetch the one after it meanwhile. */
static void verify(const struct til_frame *frames, unsigned i, unsigned n)
{
	const struct til_frame *frame = &frames[i];
	const uint8_t *next = i + 1 < n && frame[1].length >= TIL_LARGE_FRAME ? frame[1].data + 64 : frame->data;
	uint32_t stored;

	for (unsigned at = 0; i + 1 < n && at < (tunings[node.tuning].prefetch ? frame[1].length : 128); at += 64)
		__builtin_prefetch(frame[1].data + at);
	memcpy(&stored, frame->data + frame->length - ICRC_BYTES, ICRC_BYTES);
	if (stored != til_icrc_fetching(frame->data + IP_AT, frame->length - IP_AT - ICRC_BYTES, next))
		node_die("a frame has a wrong ICRC");
}

static void serve_burst(void)
{
	struct til_frame frames[TIL_RAW_BURST], replies[TIL_RAW_BURST];
	unsigned n = til_raw_receive(lcore, frames, tunings[node.tuning].burst), claimed = 0, built = 0;

	for (unsigned i = 0; i < n; i++) {
		struct piece piece;

		verify(frames, i, n);
		node.tuning = frames[i].data[TUNING_AT];
		memcpy(&piece, frames[i].data + PIECE_AT, sizeof(piece));

		struct iovec reply = piece_apply(&piece, frames[i].data + PAYLOAD_AT);

		if (!reply.iov_len)
			continue;
		while (built == claimed) {
			if (built)
				til_raw_send(lcore, link_number, replies, built);
			built = 0;
			claimed = claim(replies, n - i);
		}
		build(&replies[built++], &piece, reply);
	}
	if (built)
		til_raw_send(lcore, link_number, replies, built);
}

static void await_worker(void)
{
	peer_create_tables();
	if (symlink(til_engine_card(open_engine()), address_path()))
		node_die("cannot write %s: %s", address_path(), strerror(errno));
	await_link();
}

static void serve(void)
{
	for (await_worker();;)
		serve_burst();
}

static void reach_server(void)
{
	struct til_engine *engine = open_engine();
	char address[TIL_CARD_MAX] = "";
	struct til_address server;

	while (readlink(address_path(), address, sizeof(address) - 1) < 0)
		usleep(1000);
	node_check(til_engine_reach(engine, address, 60000 * MILLISECOND, &server));
	await_link();
}

static void start(struct request *request)
{
	pipeline_add(&pipeline, request);
}

static void send_burst(void)
{
	struct til_frame frames[TIL_RAW_BURST];
	const struct request *next = pipeline.requests[pipeline.sent % PIPELINE_DEPTH];
	unsigned most = tunings[node.tuning].burst, waiting = pipeline.started - pipeline.sent, built = 0;
	struct iovec payload;
	struct piece piece;

	if (node.tables[next->table].length * sizeof(float) <= PAYLOAD_MAX && waiting < most)
		most = waiting;

	unsigned claimed = claim(frames, most);

	while (built < claimed && pipeline_next_piece(&pipeline, PAYLOAD_MAX, &piece, &payload))
		build(&frames[built++], &piece, payload);
	if (built)
		til_raw_send(lcore, link_number, frames, built);
}

static void poll_link(uint64_t until_ns)
{
	struct til_frame frames[TIL_RAW_BURST];
	struct iovec place;

	(void)until_ns;
	if (pipeline.sent != pipeline.started)
		send_burst();

	unsigned n = til_raw_receive(lcore, frames, tunings[node.tuning].burst);

	for (unsigned i = 0; i < n && pipeline_expected(&pipeline, &place, 1); i++) {
		size_t bytes = frames[i].length - PAYLOAD_AT - ICRC_BYTES;

		verify(frames, i, n);
		if (bytes == PAYLOAD_MAX)
			til_copy_stream(place.iov_base, frames[i].data + PAYLOAD_AT, bytes);
		else
			memcpy(place.iov_base, frames[i].data + PAYLOAD_AT, bytes);
		pipeline_received(&pipeline, bytes);
	}
}

/* The link-packed system: small requests share a frame, up to the tuning's burst, and so do their replies. */

static void send_packed(const uint8_t *payload, const uint8_t *end)
{
	struct til_frame frame;

	while (!claim(&frame, 1))
		;
	build(&frame, &(struct piece){0}, (struct iovec){(void *)payload, end - payload});
	til_raw_send(lcore, link_number, &frame, 1);
}

static void serve_packed(void)
{
	_Alignas(64) uint8_t replies[PAYLOAD_MAX];
	struct til_frame frame;

	for (await_worker();;) {
		if (!til_raw_receive(lcore, &frame, 1))
			continue;
		verify(&frame, 0, 1);

		uint8_t *end = replies;

		for (const uint8_t *at = frame.data + PAYLOAD_AT; at < frame.data + frame.length - ICRC_BYTES;) {
			const struct piece *piece = (const struct piece *)at;
			struct iovec reply = piece_apply(piece, piece + 1);

			end = mempcpy(end, reply.iov_base, reply.iov_len);
			at += sizeof(*piece) + piece_payload_bytes(piece);
		}
		send_packed(replies, end);
	}
}

static void poll_packed(uint64_t until_ns)
{
	_Alignas(64) uint8_t requests[PAYLOAD_MAX];
	struct til_frame frame;
	struct iovec place;
	struct piece piece;

	(void)until_ns;
	while (pipeline.sent != pipeline.started) {
		uint8_t *end = requests;

		for (unsigned n = tunings[node.tuning].burst;
		     n && pipeline_next_piece(&pipeline, PAYLOAD_MAX, &piece, &place); n--)
			end = mempcpy(mempcpy(end, &piece, sizeof(piece)), place.iov_base, place.iov_len);
		send_packed(requests, end);
	}
	if (!til_raw_receive(lcore, &frame, 1))
		return;
	verify(&frame, 0, 1);
	for (size_t at = PAYLOAD_AT; at + ICRC_BYTES < frame.length && pipeline_expected(&pipeline, &place, 1);
	     at += place.iov_len) {
		memcpy(place.iov_base, frame.data + at, place.iov_len);
		pipeline_received(&pipeline, place.iov_len);
	}
}

const struct system packed_link_system = {
        "link-packed",  .tunings = COUNT_OF(tunings), .serve = serve_packed, .connect = reach_server,
        .start = start, .poll = poll_packed,
};

const struct system link_system = {
        "link",         .tunings = COUNT_OF(tunings),
        .serve = serve, .connect = reach_server,
        .start = start, .poll = poll_link,
};

/* Queue pairs on a socket link. The test is the link's driver, and moves whole windows in rounds. */
#include "pair.h"
#include "rc/qp.h"
#include <stdlib.h>

enum {
	BURST = 61
};

struct path {
	struct pair *pair;
	uint64_t now_ns;
	uint64_t rtt_ns;
	unsigned loss_percent;
	unsigned opcodes[256]; /* How many frames had each. */
	unsigned asked;        /* How many asked for an ACK. */
};

static uint16_t source_port(void *context, unsigned peer_lcore)
{
	(void)context;
	return (uint16_t)(49152 + peer_lcore);
}

static uint32_t mtu_to(void *context, const struct til_address *peer)
{
	(void)context, (void)peer;
	return 1500;
}

static bool read_error(void *context, struct til_icmp_error *error)
{
	(void)context, (void)error;
	return false;
}

static bool anywhere(void *context, const void *payload, size_t length)
{
	(void)context, (void)payload, (void)length;
	return true;
}

static struct path open_path_with(uint64_t seed, bool splits, uint64_t buffer_bytes)
{
	static const struct til_socket_ops sockets = {source_port, mtu_to, read_error};
	struct til_link_options link = {sizeof(link),
	                                .mtu = 1500,
	                                .reads_in_place = anywhere,
	                                .driver_resolves = true,
	                                .sockets = &sockets,
	                                .receive_bytes = buffer_bytes};
	struct pair *pair = pair_create(&(struct pair_options){
	        .sim = {.seed = seed, .ipv6 = seed % 3 == 0},
	        .qp = {.send_depth = 128, .may_split_writes = splits},
	        .selective = true,
	        .unconnected = true,
	        .first_psn = TIL_24_BITS - 100,
	});

	for (struct end *end = &pair->a; end <= &pair->b; end++) {
		til_stack_link_down(sim_stack(end->node), 0, "the test has another");
		require_success(til_stack_link_up(sim_stack(end->node), 1, &link));
	}
	pair_connect(pair);
	return (struct path){pair, sim_now(pair->sim), 50 * SIM_US};
}

static struct path open_path(uint64_t seed, bool splits)
{
	return open_path_with(seed, splits, 3 << 20);
}

/* Carry all that @from will send now. @return How many frames that was. */
static unsigned carry(struct path *path, const struct end *from, const struct end *to)
{
	static uint8_t buffers[BURST][TIL_MAX_FRAME];
	size_t ip_at = sizeof(struct til_ethernet), bth_at = from->qp->headers.bth_at;
	struct til_frame frames[BURST];
	unsigned total = 0, n;

	til_stack_advance(sim_stack(from->node), path->now_ns);
	do {
		for (unsigned i = 0; i < BURST; i++)
			frames[i] = (struct til_frame){.data = buffers[i]};
		total += n = til_stack_transmit(sim_stack(from->node), 1, frames, BURST, path->now_ns);
		for (struct til_frame *frame = frames; frame < frames + n; frame++) {
			const struct til_bth *bth = (const void *)(frame->data + bth_at);

			if (frame->external_length)
				frame->length =
				        (uint16_t)(ip_at + til_icrc_seal(frame->data + ip_at, frame->length - ip_at,
				                                         frame->external, frame->external_length));
			path->opcodes[bth->opcode]++;
			path->asked += !!(be32toh(bth->psn) & TIL_BTH_ACK_REQUEST);
			if (sim_random(from->sim) % 100 >= path->loss_percent)
				til_stack_receive(sim_stack(to->node), 1, frame, 1, path->now_ns + path->rtt_ns / 2);
		}
	} while (n);
	path->now_ns += path->rtt_ns / 2;
	return total;
}

static unsigned round_trip(struct path *path)
{
	unsigned sent = carry(path, &path->pair->a, &path->pair->b);

	carry(path, &path->pair->b, &path->pair->a);
	return sent;
}

static void await_sends(struct path *path, unsigned count)
{
	struct til_wc wc;

	for (unsigned rounds = 0; count; rounds++) {
		require(rounds < 100000, "the transfer hangs");
		round_trip(path);
		for (; til_cq_poll(path->pair->a.send_cq, &wc, 1) == 1; count--)
			require(wc.status == TIL_WC_SUCCESS, "%s", til_qp_diagnosis(path->pair->a.qp));
	}
}

Test(sockets, long_writes_and_sends_arrive_whole_with_and_without_loss)
{
	SIM_FOR_EACH_SEED(seed, 60)
	{
		struct path path = open_path(seed, seed % 2);
		struct pair *pair = path.pair;
		size_t offset = 0;

		path.loss_percent = seed % 4 < 2 ? 0 : 3;
		for (unsigned i = 0; i < 8; i++) {
			uint32_t length = (uint32_t)(sim_random(pair->sim) % 100000) & (i % 2 ? ~0u : ~1023u);
			bool sends = sim_random(pair->sim) % 3 == 0;

			if (sends)
				post_receive(&pair->b, offset, length);
			post(&pair->a, &pair->b, sends ? TIL_WR_SEND : TIL_WR_RDMA_WRITE, offset, length);
			offset += length;
		}
		await_sends(&path, 8);
		require(!memcmp(pair->a.memory, pair->b.memory, offset), "the target differs from the source");
		require(path.loss_percent || counter(&pair->a, "tx_bytes") == offset, "bytes are miscounted");
		pair_destroy(pair);
	}
}

Test(sockets, a_write_is_split_into_packets_of_one_size_only_if_the_queue_pair_allows_it)
{
	for (int splits = 0; splits < 2; splits++) {
		struct path path = open_path(1, splits);

		post(&path.pair->a, &path.pair->b, TIL_WR_RDMA_WRITE, 0, 40 << 10);
		await_sends(&path, 1);
		cr_expect_eq(path.opcodes[TIL_OP_WRITE_ONLY], splits ? 40 : 0);
		cr_expect_eq(path.opcodes[TIL_OP_WRITE_MIDDLE], splits ? 0 : 38);
		pair_destroy(path.pair);
	}
}

/* Keep the send queue full of signalled requests of 64 KiB. @return How many packets the last round sent. */
static unsigned stream_of(struct path *path, enum til_wr_opcode opcode, unsigned rounds)
{
	struct til_sge sge;
	struct til_send_wr wr = request_for(&path->pair->a, &path->pair->b, opcode, 0, 64 << 10, &sge);
	unsigned sent = 0;

	while (rounds--) {
		while (til_cq_poll(path->pair->a.send_cq, &(struct til_wc){0}, 1) == 1)
			continue;
		while (til_qp_post_send(path->pair->a.qp, &wr, 1) == 1)
			continue;
		sent = round_trip(path);
	}
	return sent;
}

static unsigned stream(struct path *path, unsigned rounds)
{
	return stream_of(path, TIL_WR_RDMA_WRITE, rounds);
}

Test(sockets, writes_and_read_responses_keep_within_the_buffer_that_they_land_in)
{
	struct path path = open_path_with(1, true, 160 << 10);

	cr_expect_eq(stream(&path, 10), 160);
	pair_destroy(path.pair);

	path = open_path_with(1, true, 160 << 10);
	stream_of(&path, TIL_WR_RDMA_READ, 10);
	path.pair->b.qp->counters.tx_packets = 0;
	stream_of(&path, TIL_WR_RDMA_READ, 1);
	cr_expect(counter(&path.pair->b, "tx_packets") > 100 && counter(&path.pair->b, "tx_packets") <= 160);
	pair_destroy(path.pair);
}

Test(sockets, the_end_of_the_queue_asks_for_the_ack_that_earlier_requests_left_to_it)
{
	struct path path = open_path(1, true);
	struct pair *pair = path.pair;
	struct til_sge sge;
	struct til_send_wr unsignalled = request_for(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 1024, &sge);
	struct til_wc wc;

	unsignalled.flags = 0;
	for (int i = 0; i < 12; i++) {
		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 512 << 10);
		await_sends(&path, 1);
	}
	path.asked = 0;
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 64 << 10);
	post_request(&pair->a, &unsignalled);
	round_trip(&path);
	cr_expect_eq(path.asked, 1);
	cr_expect_eq(til_cq_poll(pair->a.send_cq, &wc, 1), 1);
	pair_destroy(pair);
}

Test(sockets, a_fast_stream_asks_for_one_ack_in_several_datagrams)
{
	struct path path = open_path(1, true);

	stream(&path, 10);
	path.asked = 0;
	cr_expect_eq(stream(&path, 1), TIL_SPAN);
	cr_expect_eq(path.asked, TIL_SPAN / 256);
	pair_destroy(path.pair);
}

Test(sockets, losses_in_one_window_cut_it_once_and_it_then_grows_by_a_packet_a_round)
{
	struct path path = open_path(1, true);
	unsigned cut;

	stream(&path, 10);
	path.loss_percent = 2;
	stream(&path, 1);
	path.loss_percent = 0;
	cut = stream(&path, 4);
	cr_expect(cut >= 0.7 * TIL_SPAN && cut < 0.71 * TIL_SPAN, "%u packets", cut);
	cr_expect_eq(stream(&path, 10), cut + 10);
	pair_destroy(path.pair);
}

Test(sockets, a_queue_ends_slow_start_and_keeps_the_window_from_resting_at_its_limit)
{
	struct path path = open_path(1, true);

	cr_expect_eq(stream(&path, 2), 128);
	path.rtt_ns = 5 * SIM_MS;
	cr_expect_lt(stream(&path, 12), 300, "it would have doubled to its limit");
	pair_destroy(path.pair);

	path = open_path(1, true);
	cr_expect_eq(stream(&path, 10), TIL_SPAN);
	path.rtt_ns = 2 * SIM_MS;
	cr_expect_lt(stream(&path, 12), 0.9 * TIL_SPAN);
	pair_destroy(path.pair);
}

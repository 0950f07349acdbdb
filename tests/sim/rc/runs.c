/* The middle packets of a WRITE that arrive in one burst are parsed once, and each is still checked. */
#include "pair.h"

#include "wire/packet.h"
#include <limits.h>

enum {
	MTU = 1024,
	PACKETS = 12,
	LAST_WANTED = 5
};

Test(runs, a_rough_network_spoils_no_byte_whatever_the_headers)
{
	SIM_FOR_EACH_SEED(seed, 16)
	{
		struct pair *pair = pair_create(&(struct pair_options){
		        .sim = {seed,
		                seed & 1,
		                {.loss = 0.02, .duplication = 0.02, .reordering = 0.02, .corruption = 0.05}},
		        .node = {.vlan = seed & 2 ? 7 : 0, .poll_ns = 5 * SIM_US},
		        .selective = seed & 4,
		        .path_mtu = MTU,
		        .memory_size = 256 << 10});

		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 256 << 10);
		await_send(&pair->a, TIL_WC_SUCCESS);
		cr_expect_arr_eq(pair->b.memory, pair->a.memory, 256 << 10);
		cr_expect_gt(counter(&pair->b, "rx_icrc_encapsulated"), 0);
		pair_destroy(pair);
	}
}

struct taker {
	struct til_mr *mr;
	bool aborts;
	unsigned packets;
};

static void take_a_few(void *context, const struct til_payload *payload)
{
	struct taker *taker = context;

	require(payload->address == (uint64_t)taker->packets * MTU, "packet %u is out of place", taker->packets);
	if (++taker->packets != LAST_WANTED)
		return;
	if (taker->aborts)
		til_qp_abort(payload->qp, "the sink has had enough");
	else
		til_mr_deregister(taker->mr);
}

Test(runs, end_at_once_when_the_sink_stops_its_queue_pair_or_its_region)
{
	for (int aborts = 0; aborts < 2; aborts++) {
		struct pair *pair = pair_create(&(struct pair_options){.path_mtu = MTU});
		struct taker taker = {.aborts = aborts};
		struct til_sge sge;
		struct til_send_wr wr = request_for(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, PACKETS * MTU, &sge);

		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 1);
		await_send(&pair->a, TIL_WC_SUCCESS);
		require_success(til_mr_register_sink(pair->b.pd, sge.length, take_a_few, &taker, &taker.mr));
		wr.rkey = taker.mr->rkey;
		wr.remote_address = 0;
		sim_freeze(pair->b.node, 50 * SIM_US);
		post_request(&pair->a, &wr);
		sim_run_for(pair->sim, 100 * SIM_US);
		cr_expect_eq(taker.packets, LAST_WANTED);
		cr_expect_eq(til_qp_state(pair->b.qp), TIL_QP_ERROR);
		pair_destroy(pair);
	}
}

/* The linker sends the stack's calls of its fast path through here. */
void __real_til_responder_receive_middle(void *qp, void *link, const void *packet);
void __wrap_til_responder_receive_middle(void *qp, void *link, const void *packet);
static unsigned predicted;

void __wrap_til_responder_receive_middle(void *qp, void *link, const void *packet)
{
	predicted++;
	__real_til_responder_receive_middle(qp, link, packet);
}

struct numbering {
	uint16_t next_id;
	int flipped_at; /* In the sixth packet, from the IP header on; or INT_MAX for nowhere. */
};

/* As Soft-RoCE does. A flipped byte gets a right ICRC, and a right checksum unless it is part of that. */
static bool number_packets(void *context, struct sim_frame *frame)
{
	struct numbering *numbering = context;
	struct til_ipv4 *ip = (void *)frame->ip;

	if (!frame->bth || frame->opcode != TIL_OP_WRITE_MIDDLE)
		return true;

	bool flips = ++numbering->next_id == 5 && numbering->flipped_at != INT_MAX;

	if (flips)
		frame->ip[numbering->flipped_at] ^= 1;
	ip->id = htobe16(numbering->next_id * 257);
	ip->checksum = 0;
	ip->checksum = (uint16_t)~til_ipv4_sum(frame->ip);
	if (flips && numbering->flipped_at / 2 == offsetof(struct til_ipv4, checksum) / 2)
		frame->ip[numbering->flipped_at] ^= 1;
	reseal(frame);
	return true;
}

/* @return How many packets of one numbered WRITE, which arrives in one burst, took the fast path. */
static unsigned count_predicted(uint16_t vlan, int flipped_at, uint64_t *bad_headers)
{
	struct pair *pair = pair_create(&(struct pair_options){.node.vlan = vlan, .path_mtu = MTU});
	struct numbering numbering = {0, flipped_at};

	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 1);
	await_send(&pair->a, TIL_WC_SUCCESS);
	sim_set_filter(pair->sim, number_packets, &numbering);
	sim_freeze(pair->b.node, 50 * SIM_US);
	predicted = 0;
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, PACKETS * MTU);
	sim_run_for(pair->sim, 51 * SIM_US);
	if (flipped_at == INT_MAX)
		cr_expect_arr_eq(pair->b.memory, pair->a.memory, PACKETS * MTU);
	*bad_headers = counter(&pair->b, "drop_ip_header");
	pair_destroy(pair);
	return predicted;
}

Test(runs, go_on_when_only_the_ipv4_id_and_its_checksum_change)
{
	enum {
		REPEATS = PACKETS - 3, /* All but the first, the last, and the first of the middle ones. */
		PSN_AT = sizeof(struct til_ipv4) + sizeof(struct til_udp) + offsetof(struct til_bth, psn)
	};
	uint64_t bad_headers;

	for (uint16_t vlan = 0; vlan < 2; vlan++) {
		cr_expect_eq(count_predicted(vlan, INT_MAX, &bad_headers), REPEATS);
		/* From the source MAC address on: the switch would send another destination elsewhere. */
		for (int at = vlan ? -12 : -8; at < PSN_AT; at++)
			if (at / 2 != offsetof(struct til_ipv4, id) / 2)
				cr_expect_leq(count_predicted(vlan, at, &bad_headers), REPEATS - 2, "byte %d", at);
		count_predicted(vlan, offsetof(struct til_ipv4, checksum), &bad_headers);
		cr_expect_eq(bad_headers, 1, "a wrong checksum is still dropped");
	}
}

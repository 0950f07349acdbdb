/* The middle packets of a WRITE that arrive in one burst are parsed once, and each is still checked. */
#include "pair.h"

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

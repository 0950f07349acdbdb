/* How quickly and cheaply loss is repaired, and what is said when it cannot be. */
#include "pair.h"
#include <stdlib.h>

static uint64_t time_to_complete(struct pair *pair, enum til_wc_status status)
{
	uint64_t start_ns = sim_now(pair->sim);

	await_send(&pair->a, status);
	return sim_now(pair->sim) - start_ns;
}

Test(recovery, one_lost_packet_is_repaired_by_a_nak_before_any_timeout)
{
	FOR_EACH_MODE(selective)
	{
		struct pair *pair = pair_create(&(struct pair_options){.selective = selective});

		sim_drop(pair->a.node, 1u << 2);
		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8 * 1024);
		await_send(&pair->a, TIL_WC_SUCCESS);
		cr_expect_arr_eq(pair->b.memory, pair->a.memory, (size_t)8 * 1024);
		cr_expect_eq(counter(&pair->a, "local_ack_timeout_err"), 0);
		cr_expect_eq(counter(&pair->a, "roce_adp_retrans"), selective ? 1 : 6);
		if (!selective)
			cr_expect_eq(counter(&pair->a, "packet_seq_err"), 1, "five packets past the gap draw one NAK");
		pair_destroy(pair);
	}
}

Test(recovery, a_lost_read_response_is_asked_for_again_from_where_it_was)
{
	FOR_EACH_MODE(selective)
	{
		struct pair *pair = pair_create(&(struct pair_options){.selective = selective});

		sim_drop(pair->b.node, 1u << 2);
		post(&pair->a, &pair->b, TIL_WR_RDMA_READ, 0, 8 * 1024);
		await_send(&pair->a, TIL_WC_SUCCESS);
		cr_expect_arr_eq(pair->b.memory, pair->a.memory, (size_t)8 * 1024);
		cr_expect_eq(counter(&pair->a, "local_ack_timeout_err"), 0);
		cr_expect_eq(counter(&pair->b, "tx_packets"), selective ? 8 + 1 : 8 + 6);
		pair_destroy(pair);
	}
}

static bool watch_acks(void *context, struct sim_frame *frame)
{
	if (frame->bth && frame->opcode == TIL_OP_ACK)
		*(uint32_t *)context = frame->psn;
	return frame->opcode != TIL_OP_READ_ONLY;
}

Test(recovery, an_ack_never_bears_the_psn_of_a_read_nor_completes_one)
{
	struct pair *pair = pair_create(&(struct pair_options){.first_psn = 100});
	uint32_t acked_psn = 0;

	sim_set_filter(pair->sim, watch_acks, &acked_psn);
	sim_drop(pair->b.node, 1);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
	post(&pair->a, &pair->b, TIL_WR_RDMA_READ, 8, 8);
	await_send(&pair->a, TIL_WC_SUCCESS);
	cr_expect_eq(acked_psn, 100);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 16, 8);
	cr_expect_eq(await_send(&pair->a, TIL_WC_RETRY_EXC_ERR).wr_id, 8);
	cr_expect_eq(acked_psn, 102);
	pair_destroy(pair);
}

Test(recovery, a_lost_last_packet_costs_a_few_round_trips_whatever_the_ack_timeout)
{
	for (uint32_t length = 8; length <= 8000; length *= 1000) {
		struct pair *pair = pair_create(&(struct pair_options){.selective = true, .unconnected = true});

		pair->a.attributes.timeout = 19;
		pair_connect(pair);
		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
		await_send(&pair->a, TIL_WC_SUCCESS);
		sim_drop(pair->a.node, 1u << length / 1024);
		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, length);
		cr_expect_lt(time_to_complete(pair, TIL_WC_SUCCESS), 100 * SIM_US);
		cr_expect_eq(counter(&pair->a, "roce_adp_retrans"), 1);
		pair_destroy(pair);
	}
}

Test(recovery, a_packet_sent_again_has_the_icrc_of_what_memory_holds_then)
{
	struct pair *pair = pair_create(&(struct pair_options){.selective = true});

	sim_drop(pair->a.node, 1);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 1024);
	sim_run_for(pair->sim, SIM_US);
	fill_randomly(pair->sim, pair->a.memory, 1024);
	await_send(&pair->a, TIL_WC_SUCCESS);
	cr_expect_arr_eq(pair->b.memory, pair->a.memory, 1024);
	cr_expect_eq(counter(&pair->b, "rx_icrc_encapsulated"), 0);
	pair_destroy(pair);
}

Test(recovery, a_slow_receiver_gets_each_message_once_and_no_storm)
{
	enum {
		MESSAGES = 200,
		SIZE = 2048
	};

	FOR_EACH_MODE(selective)
	{
		struct pair *pair = pair_create(&(struct pair_options){.selective = selective});

		for (size_t i = 0; i < MESSAGES; i++)
			post(&pair->a, &pair->b, TIL_WR_SEND, i * SIZE, SIZE);
		for (size_t i = 0; i < MESSAGES; i++) {
			sim_run_for(pair->sim, SIM_MS);
			post_receive(&pair->b, i * SIZE, SIZE);
			await_receive(&pair->b, TIL_WC_SUCCESS);
		}
		cr_expect_arr_eq(pair->b.memory, pair->a.memory, (size_t)MESSAGES * SIZE);
		cr_expect_lt(counter(&pair->a, "tx_packets"), (uint64_t)16 * MESSAGES,
		             "of 100 RNR timers for each message");
		pair_destroy(pair);
	}
}

struct rally {
	unsigned left;
};

static void hit_back(void *context, const struct til_payload *payload)
{
	struct rally *rally = context;

	if (rally->left && rally->left--)
		til_qp_post_send(payload->qp,
		                 &(struct til_send_wr){0, &(struct til_sge){(void *)payload->data, payload->length}, 1,
		                                       TIL_WR_SEND, TIL_SEND_INLINE},
		                 1);
}

static struct pair *start_rally(struct rally *rally, bool direct)
{
	struct pair *pair = pair_create(&(struct pair_options){
	        .selective = true, .direct = direct, .qp = {.recv_sink = hit_back, .context = rally}});

	hit_back(rally, &(struct til_payload){pair->a.memory, 64, .qp = pair->a.qp});
	return pair;
}

Test(delayed_acks, leave_a_ping_pong_little_more_than_one_frame_each_way)
{
	for (int direct = 0; direct < 2; direct++) {
		struct rally rally = {2000};
		struct pair *pair = start_rally(&rally, direct);

		sim_run_for(pair->sim, SIM_S);
		cr_expect_eq(rally.left, 0);
		cr_expect_leq(counter(&pair->b, "tx_acks"), direct ? 32 : 130);
		cr_expect_eq(counter(&pair->a, "local_ack_timeout_err"), 0, "the last one is acknowledged unasked");
		pair_destroy(pair);
	}
}

Test(delayed_acks, do_not_keep_a_lost_ping_waiting_long)
{
	struct rally rally = {100};
	struct pair *pair = start_rally(&rally, false);

	sim_drop(pair->a.node, UINT64_C(1) << 30);
	sim_run_for(pair->sim, 100 * 5100 + 300 * SIM_US);
	cr_expect_eq(rally.left, 0);
	cr_expect_eq(counter(&pair->a, "tail_loss_probes"), 1);
	pair_destroy(pair);
}

Test(silence, of_a_descheduled_peer_on_a_lossless_link_draws_nothing)
{
	struct pair *pair = pair_create(&(struct pair_options){.selective = true, .direct = true});

	sim_freeze(pair->b.node, 200 * SIM_MS);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 1 << 20);
	await_send(&pair->a, TIL_WC_SUCCESS);
	cr_expect_eq(counter(&pair->a, "tx_packets"), 1024);
	pair_destroy(pair);
}

Test(silence, fails_a_plain_connection_by_count_and_a_tillite_one_by_time)
{
	FOR_EACH_MODE(selective)
	{
		struct pair *pair = pair_create(
		        &(struct pair_options){.selective = selective, .node.stack.peer_timeout_ns = 2 * SIM_S});

		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
		await_send(&pair->a, TIL_WC_SUCCESS);
		sim_isolate(pair->b.node, true);
		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
		uint64_t took_ns = time_to_complete(pair, TIL_WC_RETRY_EXC_ERR);

		if (selective)
			cr_expect(took_ns >= 2 * SIM_S && took_ns <= 2300 * SIM_MS);
		else
			cr_expect_eq(counter(&pair->a, "tx_packets"), 1 + 8);
		expect_text(til_qp_diagnosis(pair->a.qp), "connection to 10.0.0.2:4791");
		expect_text(til_qp_diagnosis(pair->a.qp), "a WRITE of 8 bytes at 0x");
		expect_text(til_qp_diagnosis(pair->a.qp), "ms ago: an ACK or NAK, PSN 0");
		pair_destroy(pair);
	}
}

Test(silence, of_this_end_is_not_held_against_the_peer)
{
	struct pair *pair = pair_create(&(struct pair_options){.selective = true});

	sim_drop(pair->a.node, 1);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
	sim_run_for(pair->sim, SIM_US);
	sim_freeze(pair->a.node, 30 * SIM_S);
	await_send(&pair->a, TIL_WC_SUCCESS);
	pair_destroy(pair);
}

Test(silence, of_both_ends_is_not_held_against_the_one_that_wakes_later)
{
	struct pair *pair = pair_create(&(struct pair_options){.selective = true});

	sim_freeze(pair->b.node, 32 * SIM_S);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
	sim_run_for(pair->sim, SIM_US);
	sim_freeze(pair->a.node, 30 * SIM_S);
	await_send(&pair->a, TIL_WC_SUCCESS);
	pair_destroy(pair);
}

static bool drop_udp_from(void *node, struct sim_frame *frame)
{
	return !frame->bth || frame->from != node;
}

Test(silence, in_one_direction_is_blamed_on_a_firewall_and_not_on_the_mtu)
{
	struct pair *pair = pair_create(&(struct pair_options){.selective = true});

	sim_set_filter(pair->sim, drop_udp_from, pair->a.node);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 4096);
	post(&pair->b, &pair->a, TIL_WR_RDMA_WRITE, 8192, 4096);
	await_send(&pair->a, TIL_WC_RETRY_EXC_ERR);
	expect_text(til_qp_diagnosis(pair->a.qp), "a firewall blocks one direction");
	pair_destroy(pair);
}

static bool pass_only_small_roce(void *context, struct sim_frame *frame)
{
	(void)context;
	return !frame->ip || (frame->bth && frame->length < 1000);
}

Test(silence, toward_large_frames_alone_is_reported_as_that_even_without_icmp)
{
	for (unsigned i = 0; i < 4; i++) {
		struct pair *pair = pair_create(&(struct pair_options){.selective = i & 1});

		sim_set_filter(pair->sim, pass_only_small_roce, NULL);
		post(&pair->a, &pair->b, i & 2 ? TIL_WR_RDMA_READ : TIL_WR_RDMA_WRITE, 0, 4096);
		await_send(&pair->a, TIL_WC_RETRY_EXC_ERR);
		expect_text(til_qp_diagnosis(pair->a.qp), "MTU mismatch: the path drops large frames");
		pair_destroy(pair);
	}
}

struct gate {
	bool open;
	uint32_t psn;
};

static bool hold_back_one_psn(void *context, struct sim_frame *frame)
{
	const struct gate *gate = context;

	return gate->open || frame->opcode != TIL_OP_WRITE_FIRST || frame->psn != gate->psn;
}

Test(recovery, packets_held_behind_gaps_keep_within_the_lcores_budget)
{
	enum {
		CONNECTIONS = 4,
		BUDGET = 2048
	};
	struct pair *pair = pair_create(&(struct pair_options){.selective = true, .path_mtu = 256}),
	            *pairs[CONNECTIONS];
	struct gate gate = {0};

	sim_set_filter(pair->sim, hold_back_one_psn, &gate);
	for (size_t i = 0; i < CONNECTIONS; i++) {
		pairs[i] = pair_add(pair, &(struct til_qp_options){0});
		post(&pairs[i]->a, &pairs[i]->b, TIL_WR_RDMA_WRITE, i << 18, 1 << 18);
	}
	sim_run_for(pair->sim, 20 * SIM_MS);
	cr_expect_eq(counter(&pair->b, "out_of_sequence_held"), BUDGET);
	cr_expect_gt(counter(&pair->b, "drop_hold_budget"), 0);
	gate.open = true;
	for (size_t i = 0; i < CONNECTIONS; i++) {
		await_send(&pair->a, TIL_WC_SUCCESS);
		free(pairs[i]);
	}
	cr_expect_arr_eq(pair->b.memory, pair->a.memory, 1 << 20);
	pair_destroy(pair);
}

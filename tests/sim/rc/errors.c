/* Each failure gives the status that libibverbs would, and a message that says why. */
#include "pair.h"
#include <stdio.h>
#include <stdlib.h>

static void expect_both_failed(struct pair *pair, enum til_event_type responder_event, const char *responder_says)
{
	sim_run_for(pair->sim, SIM_US);
	cr_expect_eq(til_qp_state(pair->a.qp), TIL_QP_ERROR);
	cr_expect_eq(til_qp_state(pair->b.qp), TIL_QP_ERROR);
	cr_expect_eq(pair->a.events[TIL_EVENT_QP_FATAL], 1);
	cr_expect_eq(pair->b.events[responder_event], 1);
	expect_text(til_qp_diagnosis(pair->a.qp), "10.0.0.2:4791");
	expect_text(til_qp_diagnosis(pair->b.qp), responder_says);
}

enum misuse {
	NO_SUCH_KEY,
	PAST_THE_END,
	WRAPPING_ADDRESS,
	NO_RIGHTS,
	OTHER_DOMAIN,
	MISUSES
};

static const char *misuse(struct pair *pair, enum misuse how, struct til_send_wr *wr)
{
	struct til_pd *pd = pair->b.pd;
	struct til_mr *mr;

	if (how == NO_SUCH_KEY) {
		wr->rkey ^= 0x10000;
		return "no region has that key";
	}
	if (how == PAST_THE_END || how == WRAPPING_ADDRESS) {
		wr->remote_address = how == PAST_THE_END ? wr->remote_address + pair->b.mr->length : UINT64_MAX - 7;
		return "outside the region";
	}
	if (how == OTHER_DOMAIN)
		til_pd_create(sim_stack(pair->b.node), &pd);
	til_mr_register(pd, pair->b.memory, 4096, how == NO_RIGHTS ? TIL_ACCESS_LOCAL_WRITE : ALL_ACCESS, &mr);
	wr->rkey = mr->rkey;
	return how == NO_RIGHTS ? "does not grant" : "another protection domain";
}

Test(errors, a_wrong_key_range_or_right_is_a_remote_access_error)
{
	const enum til_wr_opcode opcodes[] = {TIL_WR_RDMA_WRITE, TIL_WR_RDMA_READ, TIL_WR_ATOMIC_FETCH_AND_ADD};

	for (unsigned i = 0; i < 2 * 3 * MISUSES; i++) {
		struct pair *pair = pair_create(&(struct pair_options){.selective = i % 2});
		struct til_sge sge;
		struct til_send_wr wr = request_for(&pair->a, &pair->b, opcodes[i / 2 % 3], 0, 8, &sge);
		const char *cause = misuse(pair, i / 6, &wr);
		uint64_t before = til_load64(pair->b.memory);
		char key[32];

		wr.flags = 0;
		post_request(&pair->a, &wr);
		await_send(&pair->a, TIL_WC_REM_ACCESS_ERR);
		expect_both_failed(pair, TIL_EVENT_QP_ACCESS_ERR, cause);
		snprintf(key, sizeof(key), "key %#x", wr.rkey);
		expect_text(til_qp_diagnosis(pair->a.qp), key);
		expect_text(til_qp_diagnosis(pair->a.qp), "last heard");
		cr_expect_eq(til_load64(pair->b.memory), before);
		pair_destroy(pair);
	}
}

Test(errors, what_came_before_a_failure_completes_and_what_follows_is_flushed)
{
	struct pair *pair = pair_create(&(struct pair_options){0});

	post_receive(&pair->a, 0, 8);
	post(&pair->a, &pair->b, TIL_WR_RDMA_READ, 0, 100000);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 200000, 10);
	post_request(&pair->a, &(struct til_send_wr){0, &(struct til_sge){pair->a.memory, 1}, 1, TIL_WR_RDMA_WRITE});
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 300000, 10);
	await_send(&pair->a, TIL_WC_SUCCESS);
	await_send(&pair->a, TIL_WC_SUCCESS);
	await_send(&pair->a, TIL_WC_REM_ACCESS_ERR);
	await_send(&pair->a, TIL_WC_WR_FLUSH_ERR);
	await_receive(&pair->a, TIL_WC_WR_FLUSH_ERR);
	cr_expect_arr_neq(pair->a.memory + 300000, pair->b.memory + 300000, 10);

	post(&pair->a, &pair->b, TIL_WR_SEND, 0, 1);
	post_receive(&pair->a, 0, 8);
	await_send(&pair->a, TIL_WC_WR_FLUSH_ERR);
	await_receive(&pair->a, TIL_WC_WR_FLUSH_ERR);
	pair_destroy(pair);
}

Test(errors, a_tillite_peer_that_missed_the_nak_is_told_again)
{
	struct pair *pair = pair_create(&(struct pair_options){.selective = true});

	sim_drop(pair->b.node, 1);
	post_request(&pair->a, &(struct til_send_wr){0, &(struct til_sge){pair->a.memory, 1}, 1, TIL_WR_RDMA_WRITE});
	await_send(&pair->a, TIL_WC_REM_ACCESS_ERR);
	pair_destroy(pair);
}

Test(errors, a_send_longer_than_its_receive_is_an_invalid_request)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	uint64_t beyond = til_load64(pair->b.memory + 1500);

	post_receive(&pair->b, 0, 1500);
	post(&pair->a, &pair->b, TIL_WR_SEND, 0, 1501);
	await_receive(&pair->b, TIL_WC_LOC_LEN_ERR);
	await_send(&pair->a, TIL_WC_REM_INV_REQ_ERR);
	expect_both_failed(pair, TIL_EVENT_QP_REQ_ERR, "longer than the receive of 1500");
	cr_expect_eq(til_load64(pair->b.memory + 1500), beyond);
	pair_destroy(pair);
}

Test(errors, an_unusable_receive_is_a_remote_operation_error)
{
	struct pair *pair = pair_create(&(struct pair_options){0});

	til_qp_post_recv(pair->b.qp, &(struct til_recv_wr){0, &(struct til_sge){pair->b.memory, 8, 0xbad}, 1}, 1);
	post(&pair->a, &pair->b, TIL_WR_SEND, 0, 8);
	await_receive(&pair->b, TIL_WC_LOC_PROT_ERR);
	await_send(&pair->a, TIL_WC_REM_OP_ERR);
	expect_both_failed(pair, TIL_EVENT_QP_FATAL, "local key 0xbad");
	pair_destroy(pair);
}

Test(errors, a_misaligned_atomic_is_an_invalid_request)
{
	struct pair *pair = pair_create(&(struct pair_options){0});

	post(&pair->a, &pair->b, TIL_WR_ATOMIC_FETCH_AND_ADD, 4, 8);
	await_send(&pair->a, TIL_WC_REM_INV_REQ_ERR);
	expect_both_failed(pair, TIL_EVENT_QP_REQ_ERR, "not aligned");
	pair_destroy(pair);
}

Test(errors, an_operation_that_the_connection_forbids_is_an_invalid_request)
{
	const enum til_wr_opcode opcodes[] = {TIL_WR_RDMA_WRITE, TIL_WR_RDMA_READ, TIL_WR_ATOMIC_CMP_AND_SWP};

	for (unsigned i = 0; i < 3; i++) {
		struct pair *pair = pair_create(&(struct pair_options){.unconnected = true});

		pair->b.attributes.access ^= TIL_ACCESS_REMOTE_WRITE << i;
		pair_connect(pair);
		post(&pair->a, &pair->b, opcodes[i], 0, 8);
		await_send(&pair->a, TIL_WC_REM_INV_REQ_ERR);
		expect_both_failed(pair, TIL_EVENT_QP_REQ_ERR, "does not allow");
		pair_destroy(pair);
	}
}

Test(errors, more_reads_than_the_responder_has_resources_for_are_an_invalid_request)
{
	struct pair *pair = pair_create(&(struct pair_options){.unconnected = true});

	pair->b.attributes.max_dest_rd_atomic = 1;
	pair_connect(pair);
	post(&pair->a, &pair->b, TIL_WR_RDMA_READ, 0, 100000);
	post(&pair->a, &pair->b, TIL_WR_RDMA_READ, 0, 100000);
	await_send(&pair->a, TIL_WC_SUCCESS);
	await_send(&pair->a, TIL_WC_REM_INV_REQ_ERR);
	expect_both_failed(pair, TIL_EVENT_QP_REQ_ERR, "than the 1 agreed");
	pair_destroy(pair);
}

Test(errors, path_mtus_that_disagree_are_named)
{
	struct pair *pair = pair_create(&(struct pair_options){.unconnected = true});

	pair->b.attributes.path_mtu = 512;
	pair_connect(pair);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 2048);
	await_send(&pair->a, TIL_WC_REM_INV_REQ_ERR);
	expect_both_failed(pair, TIL_EVENT_QP_REQ_ERR, "1024 bytes, at path MTU 512");
	pair_destroy(pair);
}

static bool change_opcode(void *context, struct sim_frame *frame)
{
	const uint8_t *from_to = context;

	if (frame->bth && frame->opcode == from_to[0]) {
		frame->bth[0] = from_to[1];
		reseal(frame);
	}
	return true;
}

Test(errors, a_packet_out_of_place_or_unsupported_is_an_invalid_request)
{
	const uint8_t changes[][2] = {{TIL_OP_WRITE_MIDDLE, TIL_OP_SEND_MIDDLE},
	                              {TIL_OP_WRITE_MIDDLE, TIL_OP_WRITE_LAST},
	                              {TIL_OP_WRITE_FIRST, TIL_OP_SEND_ONLY_INVALIDATE}};
	const char *const causes[] = {"out of place", "disagrees with the length", "unsupported"};

	for (unsigned i = 0; i < 3; i++) {
		struct pair *pair = pair_create(&(struct pair_options){0});

		sim_set_filter(pair->sim, change_opcode, (void *)changes[i]);
		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 4000);
		await_send(&pair->a, TIL_WC_REM_INV_REQ_ERR);
		expect_both_failed(pair, TIL_EVENT_QP_REQ_ERR, causes[i]);
		pair_destroy(pair);
	}
}

Test(errors, a_response_of_the_wrong_kind_is_a_bad_response)
{
	struct pair *pair = pair_create(&(struct pair_options){0});

	sim_set_filter(pair->sim, change_opcode, (uint8_t[]){TIL_OP_READ_ONLY, TIL_OP_ATOMIC_ACK});
	post(&pair->a, &pair->b, TIL_WR_RDMA_READ, 0, 8);
	await_send(&pair->a, TIL_WC_BAD_RESP_ERR);
	pair_destroy(pair);
}

Test(errors, a_wrong_local_key_fails_in_its_turn_and_sends_nothing)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	struct til_sge sge;
	struct til_send_wr wr = request_for(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8, &sge);

	post_request(&pair->a, &wr);
	sge.address = pair->a.memory + pair->a.mr->length - 7;
	post_request(&pair->a, &wr);
	await_send(&pair->a, TIL_WC_SUCCESS);
	await_send(&pair->a, TIL_WC_LOC_PROT_ERR);
	expect_text(til_qp_diagnosis(pair->a.qp), "outside the region");
	cr_expect_eq(counter(&pair->a, "tx_packets"), 1);
	pair_destroy(pair);
}

Test(errors, a_region_that_goes_in_mid_message_is_touched_no_more)
{
	const enum til_wc_status statuses[] = {TIL_WC_REM_ACCESS_ERR, TIL_WC_LOC_PROT_ERR};

	for (unsigned i = 0; i < 8; i++) {
		struct pair *pair = pair_create(&(struct pair_options){.selective = i & 4});
		struct end *owner = i & 1 ? &pair->a : &pair->b;

		post(&pair->a, &pair->b, i & 2 ? TIL_WR_RDMA_READ : TIL_WR_RDMA_WRITE, 0, 1 << 20);
		sim_run_for(pair->sim, 30 * SIM_US);
		til_mr_deregister(owner->mr);
		free(owner->memory); /* Any later use is the sanitizer's to find. */
		owner->memory = NULL;
		await_send(&pair->a, statuses[i & 1]);
		pair_destroy(pair);
	}
}

Test(errors, rnr_retries_run_out_after_their_count)
{
	FOR_EACH_MODE(selective)
	{
		struct pair *pair = pair_create(&(struct pair_options){.selective = selective, .unconnected = true});

		pair->a.attributes.rnr_retry = 2;
		pair->b.attributes.min_rnr_timer = 20;
		pair_connect(pair);
		uint64_t start_ns = sim_now(pair->sim);

		post(&pair->a, &pair->b, TIL_WR_SEND, 0, 5000);
		await_send(&pair->a, TIL_WC_RNR_RETRY_EXC_ERR);
		cr_expect_eq(counter(&pair->b, "out_of_buffer"), 3);
		cr_expect_eq((sim_now(pair->sim) - start_ns) / (10240 * SIM_US), 2, "two waits of 10.24 ms");
		cr_expect_eq(til_qp_state(pair->b.qp), TIL_QP_RTS);
		expect_text(til_qp_diagnosis(pair->a.qp), "no receive posted");
		pair_destroy(pair);
	}
}

Test(errors, an_overrun_completion_queue_fails_its_queue_pair)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	struct til_cq *cq;
	struct til_wc wc;

	til_cq_create(sim_stack(pair->a.node), 1, &cq);
	struct pair *cramped =
	        pair_add_with(pair, &(struct til_qp_options){.send_cq = cq}, &(struct til_qp_options){0});

	post(&cramped->a, &cramped->b, TIL_WR_RDMA_WRITE, 0, 8);
	post(&cramped->a, &cramped->b, TIL_WR_RDMA_WRITE, 0, 8);
	sim_run_for(pair->sim, SIM_MS);
	cr_expect_eq(til_cq_poll(cq, &wc, 1), -EOVERFLOW);
	cr_expect_eq(cramped->a.events[TIL_EVENT_CQ_ERR], 1);
	free(cramped);
	pair_destroy(pair);
}

/* What programs written for libibverbs need: armed and resized queues, ordered and changed regions, changed rights. */
#include "pair.h"

static void count(void *calls)
{
	++*(unsigned *)calls;
}

static void send_with(struct pair *pair, uint32_t flags)
{
	struct til_sge sge;
	struct til_send_wr wr = request_for(&pair->a, &pair->b, TIL_WR_SEND, 0, 8, &sge);

	wr.flags |= flags;
	post_receive(&pair->b, 0, 8);
	post_request(&pair->a, &wr);
}

Test(notification, an_armed_queue_notifies_once_and_loses_no_completion)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	unsigned calls = 0;

	til_cq_arm(pair->a.send_cq, false, count, &calls);
	til_cq_arm(pair->a.send_cq, true, count, &calls);
	for (int i = 0; i < 2; i++) {
		send_with(pair, 0);
		await_send(&pair->a, TIL_WC_SUCCESS);
		cr_expect_eq(calls, 1);
	}
	pair_destroy(pair);
}

Test(notification, solicited_only_waits_for_such_a_message_even_a_held_one_or_for_an_error)
{
	struct pair *pair = pair_create(&(struct pair_options){.selective = true});
	unsigned calls = 0;

	til_cq_arm(pair->b.recv_cq, true, count, &calls);
	send_with(pair, 0);
	await_receive(&pair->b, TIL_WC_SUCCESS);
	cr_expect_eq(calls, 0);
	sim_drop(pair->a.node, 1);
	send_with(pair, 0);
	send_with(pair, TIL_SEND_SOLICITED);
	await_receive(&pair->b, TIL_WC_SUCCESS);
	await_receive(&pair->b, TIL_WC_SUCCESS);
	cr_expect(calls == 1 && counter(&pair->b, "out_of_sequence_held") == 1);

	til_cq_arm(pair->b.recv_cq, true, count, &calls);
	post_receive(&pair->b, 0, 8);
	til_qp_abort(pair->b.qp, "the test is over");
	cr_expect_eq(calls, 2);
	pair_destroy(pair);
}

Test(notification, resizing_keeps_the_completions_in_order)
{
	struct pair *pair = pair_create(&(struct pair_options){0});

	require_success(til_cq_resize(pair->a.send_cq, 3));
	for (size_t id = 0; id < 4; id++) {
		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, id, 1);
		sim_run_for(pair->sim, SIM_MS);
		if (id == 1)
			await_send(&pair->a, TIL_WC_SUCCESS);
	}
	cr_expect_eq(til_cq_resize(pair->a.send_cq, 2), -EINVAL);
	require_success(til_cq_resize(pair->a.send_cq, 4));
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 4, 1);
	sim_run_for(pair->sim, SIM_MS);
	for (size_t id = 1; id < 5; id++)
		cr_expect_eq(await_send(&pair->a, TIL_WC_SUCCESS).wr_id, id);
	pair_destroy(pair);
}

Test(regions, an_ordered_one_takes_writes_of_any_length_and_serves_as_any_other)
{
	static const uint32_t lengths[] = {1, 2, 3, 4, 7, 8, 9, 1024, 1025, 1031, 5000};
	struct pair *pair = pair_create(&(struct pair_options){.path_mtu = 1024});
	struct til_mr *mr = pair->b.mr;

	require_success(til_mr_reregister(mr, pair->b.pd, mr->address, mr->length, ALL_ACCESS | TIL_ACCESS_ORDERED));
	for (size_t i = 0; i < sizeof(lengths) / sizeof(lengths[0]); i++) {
		uint8_t before = pair->b.memory[2], after = pair->b.memory[3 + lengths[i]];

		fill_randomly(pair->sim, pair->a.memory, 8192);
		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 3, lengths[i]);
		await_send(&pair->a, TIL_WC_SUCCESS);
		cr_expect_arr_eq(pair->b.memory + 3, pair->a.memory + 3, lengths[i]);
		cr_expect(pair->b.memory[2] == before && pair->b.memory[3 + lengths[i]] == after);
		cr_expect_eq(til_qp_writes_received(pair->b.qp), i + 1);
	}
	send_with(pair, 0);
	await_receive(&pair->b, TIL_WC_SUCCESS);
	pair_destroy(pair);
}

Test(regions, registering_again_keeps_the_keys_and_changes_the_rights)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	struct til_mr *mr = pair->b.mr;
	uint32_t key = mr->rkey;

	cr_expect_eq(til_mr_reregister(mr, pair->b.pd, NULL, 1, ALL_ACCESS), -EINVAL);
	cr_expect_eq(til_mr_reregister(mr, pair->a.pd, mr->address, 8, ALL_ACCESS), -EINVAL);
	require_success(til_mr_reregister(mr, pair->b.pd, mr->address, 8, TIL_ACCESS_REMOTE_READ));
	cr_expect_eq(mr->rkey, key);
	post(&pair->a, &pair->b, TIL_WR_RDMA_READ, 0, 8);
	await_send(&pair->a, TIL_WC_SUCCESS);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
	await_send(&pair->a, TIL_WC_REM_ACCESS_ERR);
	pair_destroy(pair);
}

Test(responder, its_rights_can_change_while_it_is_connected)
{
	struct pair *pair = pair_create(&(struct pair_options){0});

	cr_expect_eq(til_qp_set_responder(pair->b.qp, 0, 32), -EINVAL);
	require_success(til_qp_set_responder(pair->b.qp, TIL_ACCESS_REMOTE_READ, 1));
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
	await_send(&pair->a, TIL_WC_REM_INV_REQ_ERR);
	pair_destroy(pair);
}

Test(responder, flushing_sends_a_delayed_ack_at_once)
{
	struct pair *pair = pair_create(&(struct pair_options){.selective = true, .direct = true});
	struct til_sge sge;
	struct til_send_wr wr = request_for(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8, &sge);
	uint32_t room = til_qp_send_room(pair->a.qp);

	wr.flags = 0;
	post_request(&pair->a, &wr);
	sim_run_for(pair->sim, 20 * SIM_US);
	cr_expect(til_qp_writes_received(pair->b.qp) == 1 && til_qp_send_room(pair->a.qp) == room - 1);
	til_stack_flush_acks(sim_stack(pair->b.node));
	sim_run_for(pair->sim, 20 * SIM_US);
	cr_expect_eq(til_qp_send_room(pair->a.qp), room);
	pair_destroy(pair);
}

/* The state machine, sinks and events. */
#include "pair.h"
#include <stdlib.h>

static bool note_msn(void *context, struct sim_frame *frame)
{
	if (frame->bth && frame->opcode == TIL_OP_ATOMIC_ACK)
		*(uint32_t *)context = be32toh(til_load32(frame->bth + sizeof(struct til_bth))) & TIL_24_BITS;
	return true;
}

Test(states, nothing_survives_a_reset_in_mid_traffic)
{
	FOR_EACH_MODE(selective)
	{
		struct pair *pair = pair_create(&(struct pair_options){.selective = selective});
		uint32_t msn = 0;
		struct til_wc wc;

		til_store64(pair->b.memory, 40);
		sim_drop(pair->a.node, 1u << 3);
		post(&pair->a, &pair->b, TIL_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 8, 100000);
		post_receive(&pair->b, 0, 8);
		sim_run_for(pair->sim, 12 * SIM_US);
		for (struct end *end = &pair->a; end <= &pair->b; end++) {
			require_success(til_qp_modify(end->qp, TIL_QP_RESET, NULL));
			require_success(til_qp_modify(end->qp, TIL_QP_INIT, NULL));
		}
		sim_run_for(pair->sim, SIM_MS);
		cr_expect_eq(til_cq_poll(pair->a.send_cq, &wc, 1), 0, "its completions went with it");

		/* The same first PSN again: the old atomic's saved result must not answer the new one. */
		pair_connect(pair);
		sim_set_filter(pair->sim, note_msn, &msn);
		sim_drop(pair->b.node, 1);
		post(&pair->a, &pair->b, TIL_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
		await_send(&pair->a, TIL_WC_SUCCESS);
		cr_expect(til_load64(pair->a.memory) == 41 && til_load64(pair->b.memory) == 42);
		cr_expect_eq(msn, 1);
		post(&pair->a, &pair->b, TIL_WR_SEND, 0, 8);
		sim_run_for(pair->sim, 20 * SIM_US);
		cr_expect_gt(counter(&pair->b, "out_of_buffer"), 0, "the old receive is gone");
		pair_destroy(pair);
	}
}

Test(states, ready_to_receive_takes_requests_and_sends_none)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	struct til_send_wr wr = {.opcode = TIL_WR_RDMA_WRITE, .flags = TIL_SEND_SIGNALED};

	cr_expect_eq(til_qp_modify(pair->b.qp, TIL_QP_RTR, &pair->b.attributes), -EINVAL);
	expect_text(til_last_error(), "from RTS to RTR");
	til_qp_modify(pair->b.qp, TIL_QP_RESET, NULL);
	til_qp_modify(pair->b.qp, TIL_QP_INIT, NULL);
	require_success(til_qp_modify(pair->b.qp, TIL_QP_RTR, &pair->b.attributes));
	cr_expect_eq(til_qp_post_send(pair->b.qp, &wr, 1), -ENOTCONN);
	post_request(&pair->a, &wr);
	await_send(&pair->a, TIL_WC_SUCCESS);
	cr_expect_eq(pair->b.events[TIL_EVENT_COMM_EST], 1);
	require_success(til_qp_modify(pair->b.qp, TIL_QP_RTS, &pair->b.attributes));
	post_request(&pair->b, &wr);
	await_send(&pair->b, TIL_WC_SUCCESS);
	pair_destroy(pair);
}

Test(states, a_path_mtu_beyond_the_link_is_refused_at_once_by_name)
{
	struct pair *pair = pair_create(&(struct pair_options){.sim.port.mtu = 1500, .unconnected = true});
	struct til_qp_attributes attributes = pair->a.attributes;

	attributes.peer = *sim_address(pair->b.node);
	attributes.dest_qp_num = 64;
	attributes.path_mtu = 4096;
	cr_expect_eq(til_qp_modify(pair->a.qp, TIL_QP_RTS, &attributes), -EMSGSIZE);
	expect_text(til_last_error(), "path MTU 4096 needs a link MTU of 4160");
	cr_expect_eq(til_qp_state(pair->a.qp), TIL_QP_INIT);
	attributes.path_mtu = 0;
	require_success(til_qp_modify(pair->a.qp, TIL_QP_RTS, &attributes));
	cr_expect_eq(til_qp_path_mtu(pair->a.qp), 1024);
	pair_destroy(pair);
}

Test(states, malformed_requests_are_refused_and_harm_nothing)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	struct til_sge sges[TIL_MAX_SGE] = {{pair->a.memory, 300}};
	const struct til_send_wr wrong[] = {
	        {0, sges, TIL_MAX_SGE, TIL_WR_SEND},
	        {0, sges, 1, TIL_WR_SEND, TIL_SEND_INLINE},
	        {0, sges, 0, TIL_WR_RDMA_READ, TIL_SEND_INLINE},
	        {0, sges, 1, TIL_WR_ATOMIC_FETCH_AND_ADD},
	        {0, sges, 1, (enum til_wr_opcode)7},
	        {0, sges, 1, TIL_WR_SEND, 1u << 7},
	};

	for (size_t i = 0; i < sizeof(wrong) / sizeof(wrong[0]); i++)
		cr_expect_eq(til_qp_post_send(pair->a.qp, &wrong[i], 1), -EINVAL, "request %zu", i);
	cr_expect_eq(til_pd_destroy(pair->a.pd), -EBUSY);
	cr_expect_eq(til_cq_destroy(pair->a.send_cq), -EBUSY);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
	await_send(&pair->a, TIL_WC_SUCCESS);
	pair_destroy(pair);
}

Test(states, a_destroyed_queue_pair_takes_only_its_own_completions_along)
{
	struct pair *pair = pair_create(&(struct pair_options){0}),
	            *other = pair_add(pair, &(struct til_qp_options){0});
	struct til_wc wcs[4];

	post(&other->a, &other->b, TIL_WR_RDMA_WRITE, 1, 8);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 2, 8);
	post(&other->a, &other->b, TIL_WR_RDMA_WRITE, 3, 1 << 19);
	sim_run_for(pair->sim, 15 * SIM_US);
	til_qp_destroy(other->a.qp);
	sim_run_for(pair->sim, SIM_MS);
	cr_expect(til_cq_poll(pair->a.send_cq, wcs, 4) == 1 && wcs[0].wr_id == 2);
	cr_expect_gt(counter(&pair->a, "tx_packets"), 3, "its counts stay in the stack's");
	free(other);
	pair_destroy(pair);
}

static void destroy_on_failure(void *context, const struct til_event *event)
{
	if (event->type != TIL_EVENT_QP_FATAL)
		return;
	til_qp_destroy(event->qp);
	*(bool *)context = strstr(event->diagnosis, "refused");
}

Test(states, an_event_handler_may_destroy_the_queue_pair)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	bool told = false;
	struct pair *doomed =
	        pair_add(pair, &(struct til_qp_options){.context = &told, .event_handler = destroy_on_failure});

	post_request(&doomed->a, &(struct til_send_wr){0, &(struct til_sge){pair->a.memory, 1}, 1, TIL_WR_RDMA_WRITE});
	sim_run_for(pair->sim, SIM_S);
	cr_expect(told);
	free(doomed);
	pair_destroy(pair);
}

struct tape {
	unsigned count;
	struct til_payload payloads[8];
	bool aborts;
};

static void record(void *context, const struct til_payload *payload)
{
	struct tape *tape = context;

	tape->payloads[tape->count++ % 8] = *payload;
	if (tape->aborts)
		til_qp_abort(payload->qp, "the sink has had enough");
}

Test(sinks, get_each_packet_with_its_place_in_the_message)
{
	struct tape tape = {0};
	struct pair *pair = pair_create(&(struct pair_options){.qp = {.recv_sink = record, .context = &tape}});
	const struct til_payload *got = tape.payloads;

	post(&pair->a, &pair->b, TIL_WR_SEND_WITH_IMM, 0, 2050);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE_WITH_IMM, 0, 10);
	sim_run_for(pair->sim, SIM_MS);
	cr_assert_eq(tape.count, 4);
	cr_expect(got[0].flags == TIL_PAYLOAD_FIRST && got[0].address == 0 && got[0].length == 1024);
	cr_expect(got[1].flags == 0 && got[1].address == 1024 && got[1].qp == pair->b.qp);
	cr_expect(got[2].flags == (TIL_PAYLOAD_LAST | TIL_PAYLOAD_WITH_IMM) && got[2].length == 2);
	cr_expect(got[3].flags & TIL_PAYLOAD_WRITTEN && !got[3].length && got[3].imm_data == 0x11223344);
	pair_destroy(pair);
}

Test(sinks, that_abort_get_nothing_more_and_what_they_took_is_acknowledged)
{
	FOR_EACH_MODE(selective)
	{
		struct tape tape = {.aborts = true};
		struct pair *pair = pair_create(
		        &(struct pair_options){.selective = selective, .qp = {.recv_sink = record, .context = &tape}});

		sim_drop(pair->a.node, 1); /* So that, with selective repeat, the others wait behind it. */
		for (int i = 0; i < 3; i++)
			post(&pair->a, &pair->b, TIL_WR_SEND, 0, 8);
		await_send(&pair->a, TIL_WC_SUCCESS);
		await_send(&pair->a, TIL_WC_RETRY_EXC_ERR);
		cr_expect_eq(tape.count, 1);
		cr_expect_str_eq(til_qp_diagnosis(pair->b.qp), "the sink has had enough");
		pair_destroy(pair);
	}
}

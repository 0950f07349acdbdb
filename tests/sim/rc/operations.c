/* What each operation does when nothing goes wrong. */
#include "pair.h"
#include <stdlib.h>
#include <sys/mman.h>

static void transfer(struct pair *pair, enum til_wr_opcode opcode, uint32_t length)
{
	bool takes_receive = opcode != TIL_WR_RDMA_WRITE && opcode != TIL_WR_RDMA_READ;
	uint8_t *landing = opcode == TIL_WR_RDMA_READ ? pair->a.memory : pair->b.memory;

	fill_randomly(pair->sim, pair->a.memory, length + 16);
	fill_randomly(pair->sim, pair->b.memory, length + 16);

	uint32_t beyond = til_load32(landing + 1 + length);

	if (takes_receive)
		post_receive(&pair->b, 1, length);
	post(&pair->a, &pair->b, opcode, 1, length);
	await_send(&pair->a, TIL_WC_SUCCESS);
	if (takes_receive)
		require(await_receive(&pair->b, TIL_WC_SUCCESS).byte_len == length, "opcode %d, %u bytes", opcode,
		        length);
	require(!memcmp(pair->a.memory + 1, pair->b.memory + 1, length), "opcode %d garbles %u bytes", opcode, length);
	require(til_load32(landing + 1 + length) == beyond, "opcode %d writes the padding of %u bytes", opcode, length);
}

Test(operations, every_padding_at_every_path_mtu_arrives_whole)
{
	for (uint32_t mtu = 256; mtu <= 4096; mtu *= 2) {
		struct pair *pair = pair_create(&(struct pair_options){.sim.ipv6 = mtu & 0x1200, .path_mtu = mtu});

		for (enum til_wr_opcode opcode = 0; opcode <= TIL_WR_RDMA_READ; opcode++) {
			for (uint32_t length = 0; length <= 8; length++)
				transfer(pair, opcode, length);
			for (uint32_t length = mtu - 3; length <= mtu + 3; length++) {
				transfer(pair, opcode, length);
				transfer(pair, opcode, length + 2 * mtu);
			}
		}
		cr_expect_eq(counter(&pair->a, "roce_adp_retrans"), 0, "no frame was refused at path MTU %u", mtu);
		pair_destroy(pair);
	}
}

static bool duplicate_all(void *context, struct sim_frame *frame)
{
	(void)context;
	frame->extra_copies = 1;
	return true;
}

Test(operations, duplicated_empty_operations_among_normal_ones_take_one_psn_each)
{
	FOR_EACH_MODE(selective)
	{
		struct pair *pair = pair_create(&(struct pair_options){.selective = selective});
		struct til_send_wr keyless[] = {{.opcode = TIL_WR_RDMA_WRITE}, {.opcode = TIL_WR_RDMA_READ}};

		sim_set_filter(pair->sim, duplicate_all, NULL);
		post_request(&pair->a, &keyless[0]);
		post_request(&pair->a, &keyless[1]);
		for (enum til_wr_opcode opcode = 0; opcode <= TIL_WR_RDMA_READ; opcode++) {
			transfer(pair, opcode, 0);
			transfer(pair, opcode, 100);
		}
		cr_expect_eq(counter(&pair->a, "tx_packets"), 12, "one packet each, and none sent again");
		cr_expect_eq(counter(&pair->b, "duplicate_request"), 12);
		pair_destroy(pair);
	}
}

Test(operations, a_write_with_immediate_takes_a_receive_and_leaves_its_buffer_alone)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	uint64_t before = til_load64(pair->b.memory + 8192);

	post_receive(&pair->b, 8192, 8);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE_WITH_IMM, 0, 3000);
	struct til_wc wc = await_receive(&pair->b, TIL_WC_SUCCESS);

	cr_expect(wc.opcode == TIL_WC_RECV_RDMA_WITH_IMM && wc.flags == TIL_WC_WITH_IMM && wc.imm_data == 0x11223344);
	cr_expect(wc.byte_len == 3000 && wc.wr_id == 8192 && wc.qp_num == til_qp_num(pair->b.qp));
	cr_expect_eq(til_load64(pair->b.memory + 8192), before);
	pair_destroy(pair);
}

Test(operations, an_inline_request_is_copied_as_it_is_posted)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	char head[] = "in", body[] = "line";
	struct til_sge sges[] = {{head, 2, 0xbad}, {body, 5, 0xbad}};

	post_receive(&pair->b, 0, 7);
	post_request(&pair->a, &(struct til_send_wr){0, sges, 2, TIL_WR_SEND, TIL_SEND_INLINE});
	head[0] = body[0] = '?';
	await_receive(&pair->b, TIL_WC_SUCCESS);
	cr_expect_str_eq((char *)pair->b.memory, "inline");
	pair_destroy(pair);
}

Test(operations, unsignalled_requests_free_their_places_and_complete_nothing)
{
	FOR_EACH_MODE(selective)
	{
		struct pair *pair = pair_create(&(struct pair_options){.selective = selective, .qp.send_depth = 4});
		struct til_send_wr wr = {.opcode = TIL_WR_RDMA_WRITE}, five[] = {wr, wr, wr, wr, wr};
		struct til_wc wc;

		cr_expect_eq(til_qp_post_send(pair->a.qp, five, 5), 4);
		cr_expect_eq(til_qp_post_send(pair->a.qp, five, 1), -EAGAIN);
		sim_run_for(pair->sim, 20 * SIM_US);
		cr_expect_eq(til_qp_post_send(pair->a.qp, five, 4), 4, "one round trip frees the queue");
		cr_expect_eq(til_cq_poll(pair->a.send_cq, &wc, 1), 0);
		pair_destroy(pair);
	}
}

Test(operations, a_fenced_send_carries_what_the_read_before_it_brought)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	struct til_sge sge;
	struct til_send_wr send = request_for(&pair->a, &pair->b, TIL_WR_SEND, 0, 5000, &sge);

	send.flags |= TIL_SEND_FENCE;
	post_receive(&pair->b, 8192, 5000);
	post(&pair->a, &pair->b, TIL_WR_RDMA_READ, 0, 5000);
	post_request(&pair->a, &send);
	await_receive(&pair->b, TIL_WC_SUCCESS);
	cr_expect_arr_eq(pair->b.memory + 8192, pair->b.memory, 5000);
	pair_destroy(pair);
}

struct read_census {
	int open, most;
};

static bool count_open_reads(void *context, struct sim_frame *frame)
{
	struct read_census *census = context;

	census->open += (frame->opcode == TIL_OP_READ_REQUEST) - (frame->opcode == TIL_OP_READ_LAST);
	if (census->open > census->most)
		census->most = census->open;
	return true;
}

Test(operations, no_more_reads_are_open_than_agreed)
{
	FOR_EACH_MODE(selective)
	{
		struct pair *pair = pair_create(&(struct pair_options){.selective = selective, .unconnected = true});
		struct read_census census = {0};

		pair->a.attributes.max_rd_atomic = pair->b.attributes.max_dest_rd_atomic = 3;
		pair_connect(pair);
		sim_set_filter(pair->sim, count_open_reads, &census);
		for (size_t i = 0; i < 20; i++)
			post(&pair->a, &pair->b, TIL_WR_RDMA_READ, i * 2048, 2048);
		for (size_t i = 0; i < 20; i++)
			await_send(&pair->a, TIL_WC_SUCCESS);
		cr_expect_eq(census.most, 3);
		pair_destroy(pair);
	}
}

static void count_in_order(void *context, const struct til_payload *payload)
{
	uint64_t *bytes = context;

	require(payload->address == *bytes, "a payload came out of order");
	*bytes += payload->length;
}

static void *map_zeros(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	cr_assert_neq(memory, MAP_FAILED);
	return memory;
}

Test(operations, a_message_may_have_2_gib_and_not_a_byte_more)
{
	struct pair *pair = pair_create(&(struct pair_options){.selective = true, .path_mtu = 4096});
	uint32_t eighth = TIL_MAX_MESSAGE / TIL_MAX_SGE;
	void *zeros = map_zeros(eighth);
	struct pair *wide = pair_add(pair, &(struct til_qp_options){.max_sge = TIL_MAX_SGE});
	struct til_sge sges[TIL_MAX_SGE];
	struct til_mr *sink;
	uint64_t bytes = 0;

	for (unsigned i = 0; i < TIL_MAX_SGE; i++)
		sges[i] = (struct til_sge){zeros, eighth, TIL_LKEY_ANY};
	require_success(til_mr_register_sink(pair->b.pd, TIL_MAX_MESSAGE, count_in_order, &bytes, &sink));
	struct til_send_wr wr = {0, sges, TIL_MAX_SGE, TIL_WR_RDMA_WRITE, TIL_SEND_SIGNALED, .rkey = sink->rkey};

	post_request(&wide->a, &wr);
	cr_expect_eq(await_send(&wide->a, TIL_WC_SUCCESS).byte_len, TIL_MAX_MESSAGE);
	cr_expect_eq(bytes, TIL_MAX_MESSAGE);
	sges[0].length++;
	cr_expect_eq(til_qp_post_send(wide->a.qp, &wr, 1), -EINVAL);
	munmap(zeros, eighth);
	free(wide);
	pair_destroy(pair);
}

static void count_limit_event(void *context, const struct til_event *event)
{
	*(unsigned *)context += event->type == TIL_EVENT_SRQ_LIMIT_REACHED;
}

Test(operations, queue_pairs_share_a_receive_queue_and_hear_when_it_runs_low)
{
	struct pair *pair = pair_create(&(struct pair_options){0}), *users[2];
	unsigned low = 0;
	struct til_srq *srq;

	require_success(til_srq_create(
	        pair->b.pd, &(struct til_srq_options){sizeof(struct til_srq_options), 4, 1, count_limit_event, &low},
	        &srq));
	for (size_t i = 0; i < 3; i++)
		til_srq_post_recv(srq, &(struct til_recv_wr){i, &(struct til_sge){pair->b.memory + 4096 * i, 4096}, 1},
		                  1);
	til_srq_arm(srq, 2);
	for (size_t i = 0; i < 2; i++) {
		users[i] = pair_add_with(pair, &(struct til_qp_options){0}, &(struct til_qp_options){.srq = srq});
		post(&users[i]->a, &users[i]->b, TIL_WR_SEND, 4096 * i, 4096);
	}
	for (size_t i = 0; i < 2; i++)
		cr_expect_eq(await_receive(&pair->b, TIL_WC_SUCCESS).qp_num, til_qp_num(users[i]->b.qp));
	cr_expect_arr_eq(pair->b.memory, pair->a.memory, 8192, "interleaved messages keep to their own receives");
	cr_expect_eq(low, 1);
	cr_expect_eq(til_srq_destroy(srq), -EBUSY);

	til_qp_abort(users[0]->b.qp, "enough");
	post(&users[1]->a, &users[1]->b, TIL_WR_SEND, 0, 1);
	cr_expect_eq(await_receive(&pair->b, TIL_WC_SUCCESS).wr_id, 2, "a failure flushes no shared receive");
	cr_expect_eq(users[0]->b.events[TIL_EVENT_QP_LAST_WQE_REACHED], 1);
	free(users[0]);
	free(users[1]);
	pair_destroy(pair);
}

static void post_datagram(struct pair *pair, uint32_t length, uint32_t qkey)
{
	struct til_sge sge;
	struct til_send_wr wr = request_for(&pair->a, &pair->b, TIL_WR_SEND_WITH_IMM, 0, length, &sge);
	struct til_address peer = *sim_address(pair->b.node);

	peer.udp_port = 0; /* Which stands for RoCE's own. */
	wr.ud.peer = &peer;
	wr.ud.qp_num = til_qp_num(pair->b.qp);
	wr.ud.qkey = qkey;
	post_request(&pair->a, &wr);
}

Test(datagrams, arrive_behind_their_ip_header)
{
	for (int ipv6 = 0; ipv6 < 2; ipv6++) {
		struct pair *pair =
		        pair_create(&(struct pair_options){.sim.ipv6 = ipv6, .qp = {.type = TIL_QP_UD, .qkey = 7}});

		post_receive(&pair->b, 0, 101);
		post_datagram(pair, 61, 7);
		await_send(&pair->a, TIL_WC_SUCCESS);
		struct til_wc wc = await_receive(&pair->b, TIL_WC_SUCCESS);

		cr_expect(wc.byte_len == 101 && wc.src_qp == til_qp_num(pair->a.qp) && wc.imm_data == 0x11223344);
		cr_expect_eq(wc.flags, TIL_WC_GRH | TIL_WC_WITH_IMM);
		cr_expect_arr_eq(pair->b.memory + (ipv6 ? 20 : 32), sim_address(pair->a.node)->ip + 12, 4);
		cr_expect_arr_eq(pair->b.memory + TIL_GRH_SIZE, pair->a.memory, 61);
		pair_destroy(pair);
	}
}

Test(datagrams, that_cannot_be_taken_are_counted_and_harm_nothing)
{
	struct pair *pair = pair_create(&(struct pair_options){.qp = {.type = TIL_QP_UD, .qkey = 7}});

	post_datagram(pair, 1, 7);
	post_datagram(pair, 1, 8);
	sim_run_for(pair->sim, SIM_MS);
	cr_expect_eq(counter(&pair->b, "out_of_buffer"), 1);
	cr_expect_eq(counter(&pair->b, "drop_bad_qkey"), 1);
	post_receive(&pair->b, 0, 50);
	post_datagram(pair, 11, 7);
	await_receive(&pair->b, TIL_WC_LOC_LEN_ERR);
	cr_expect_eq(til_qp_state(pair->b.qp), TIL_QP_RTS);

	post_datagram(pair, 4097, 7);
	for (int i = 0; i < 3; i++)
		await_send(&pair->a, TIL_WC_SUCCESS);
	await_send(&pair->a, TIL_WC_LOC_LEN_ERR);
	expect_text(til_qp_diagnosis(pair->a.qp), "longer than the path MTU");
	pair_destroy(pair);
}

Test(scale, one_lcore_holds_4096_connections_and_idle_ones_need_nothing_of_the_loop)
{
	enum {
		CONNECTIONS = 4096
	};
	struct pair *pair = pair_create(&(struct pair_options){.selective = true});
	struct pair **pairs = calloc(CONNECTIONS, sizeof(struct pair *));
	struct til_stack *stack = sim_stack(pair->a.node);

	for (size_t i = 0; i < CONNECTIONS; i++) {
		pairs[i] = pair_add(pair, &(struct til_qp_options){.send_depth = 4, .recv_depth = 1});
		post(&pairs[i]->a, &pairs[i]->b, TIL_WR_RDMA_WRITE, 256 * i, 256);
	}
	for (size_t i = 0; i < CONNECTIONS; i++)
		await_send(&pair->a, TIL_WC_SUCCESS);
	cr_expect_arr_eq(pair->a.memory, pair->b.memory, (size_t)256 * CONNECTIONS);
	sim_run_for(pair->sim, SIM_S);
	cr_expect_eq(til_stack_links_ready(stack), 0);
	cr_expect_gt(til_stack_next_deadline(stack), sim_now(pair->sim) + SIM_S, "no connection keeps a timer");
	cr_expect_eq(til_stack_report_qps(stack, NULL, 0), CONNECTIONS + 1);
	for (size_t i = 0; i < CONNECTIONS; i++)
		free(pairs[i]);
	free(pairs);
	pair_destroy(pair);
}

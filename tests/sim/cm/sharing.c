/* A peer on another host that is named by its address alone: a tillite process in any slot, or another stack. */
#include "ends.h"

enum {
	MESSAGES = 40,
	QKEY = 7
};

static void request_no_link(void *context, const struct til_address *peer)
{
	(void)context, (void)peer;
	cr_assert_fail("no peer here is on the same host");
}

static int reserve(void *context, uint32_t service)
{
	(void)context, (void)service;
	return 0;
}

static void release(void *context, int handle)
{
	(void)context, (void)handle;
}

static uint16_t find_nothing(void *context, uint32_t service)
{
	(void)context, (void)service;
	return 0;
}

static const struct til_sharing_ops alone_on_its_host = {request_no_link, reserve, reserve, release, find_nothing};

static struct sim_node_options in_slot(unsigned slot)
{
	return (struct sim_node_options){
	        .stack = {.sharing = &alone_on_its_host, .address.udp_port = (uint16_t)(TIL_ROCE_UDP_PORT + slot)}};
}

/* It listens on 4791, ignores hellos, and has queue-pair numbers whose low bits look like slot 1's. */
static const struct sim_node_options like_a_nic = {.stack = {.lcore_count = 2}};

static struct til_address gid_of(const struct end *end)
{
	struct til_address gid = *sim_address(end->node);

	gid.udp_port = 0;
	return gid;
}

static void ready(struct end *end, const struct end *peer)
{
	struct til_qp_attributes attributes = {
	        .size = sizeof(attributes),
	        .peer = gid_of(peer),
	        .dest_qp_num = til_qp_num(peer->qp),
	        .path_mtu = 1024,
	        .timeout = 14,
	        .retry_cnt = 7,
	};

	cr_assert_eq(til_qp_modify(end->qp, TIL_QP_RTS, &attributes), 0, "%s", til_last_error());
}

static bool all_arrived(void *context)
{
	(void)context;
	return client.messages == MESSAGES && server.messages == MESSAGES;
}

/* The server becomes ready @p delay_ns after the client has begun to send. */
static void send_both_ways(uint64_t delay_ns)
{
	struct til_wc wc;

	make_qp(&client);
	make_qp(&server);
	for (struct end *end = &client; end; end = end == &client ? &server : NULL) {
		ready(end, end == &client ? &server : &client);
		for (unsigned i = 0; i < MESSAGES; i++)
			post_send(end, 5000);
		sim_run_for(sim, delay_ns);
	}
	cr_assert(sim_run_until(sim, all_arrived, NULL, 60 * SIM_S), "%s %s", til_qp_diagnosis(client.qp),
	          til_qp_diagnosis(server.qp));
	for (unsigned i = 0; i < 2 * MESSAGES; i++)
		cr_assert(sim_run_until_completion(sim, i % 2 ? client.cq : server.cq, &wc, 60 * SIM_S) && !wc.status);
}

TestSuite(sharing, .fini = end_scene);

Test(sharing, two_tillite_ends_find_each_others_slots_and_turn_to_selective_repeat_whatever_is_lost)
{
	SIM_FOR_EACH_SEED(seed, 100)
	{
		struct sim_faults faults = {.loss = (double)(seed % 4) * 0.05, .reordering = 0.05, .duplication = 0.02};

		set_scene((struct scene){{.seed = seed, .faults = faults}, in_slot(seed % 3), in_slot(seed % 64)});
		send_both_ways(seed % 5 * 10 * SIM_MS);
		sim_run_for(sim, SIM_S);
		cr_assert(client.qp->selective && server.qp->selective);
	}
}

static bool drop_hellos_for_a_while(void *until_ns, struct sim_frame *frame)
{
	return !mad_in(frame) || frame->from != server.node || sim_now(sim) > *(uint64_t *)until_ns;
}

Test(sharing, ends_that_disagree_for_longer_than_the_first_hellos_last_still_finish)
{
	SIM_FOR_EACH_SEED(seed, 20)
	{
		set_scene((struct scene){{.seed = seed, .faults.loss = 0.02}, in_slot(0), in_slot(0)});

		uint64_t until_ns = sim_now(sim) + 2 * SIM_S;

		sim_set_filter(sim, drop_hellos_for_a_while, &until_ns);
		send_both_ways(0);
	}
}

Test(sharing, an_end_with_plain_rc_is_found_and_both_stay_plain)
{
	struct sim_node_options plain = in_slot(9);

	plain.stack.plain_rc = true;
	set_scene((struct scene){.client = in_slot(3), .server = plain});
	send_both_ways(0);
	cr_expect(!client.qp->selective && !server.qp->selective);
}

Test(sharing, another_stack_is_sent_to_on_the_standard_port_with_no_delay)
{
	set_scene((struct scene){.client = in_slot(0), .server = like_a_nic});

	uint64_t start_ns = sim_now(sim);

	send_both_ways(0);
	cr_assert_eq(til_qp_num(server.qp) % TIL_MAX_SLOTS, 1);
	cr_expect(!client.qp->selective);
	cr_expect_lt(sim_now(sim) - start_ns, SIM_MS);
}

static void count_datagram(void *context, const struct til_payload *payload)
{
	(void)payload;
	((struct end *)context)->messages++;
}

/* @return How many frames the last ten took. */
static uint64_t send_datagrams(void)
{
	struct til_address gid = gid_of(&server);
	uint64_t before = 0;

	for (struct end *end = &client; end; end = end == &client ? &server : NULL) {
		struct til_qp_options options = {.size = sizeof(options),
		                                 .type = TIL_QP_UD,
		                                 .send_cq = end->cq,
		                                 .recv_sink = count_datagram,
		                                 .context = end,
		                                 .qkey = QKEY};

		cr_assert_eq(til_qp_create(end->pd, &options, &end->qp), 0);
	}
	for (unsigned i = 0; i < MESSAGES; i++) {
		struct til_send_wr wr = {.opcode = TIL_WR_SEND, .ud = {&gid, til_qp_num(server.qp), QKEY}};

		before = i == MESSAGES - 10 ? sim_port_stats(client.node, 0)->tx_frames : before;
		cr_assert_eq(til_qp_post_send(client.qp, &wr, 1), 1);
		sim_run_for(sim, 100 * SIM_MS);
		cr_assert_eq(server.messages, i + 1, "each arrives once, the first too");
	}
	return sim_port_stats(client.node, 0)->tx_frames - before;
}

Test(sharing, datagrams_reach_any_slot_or_another_stack_and_soon_take_one_frame_each)
{
	const struct sim_node_options servers[] = {in_slot(0), in_slot(17), like_a_nic};

	for (size_t i = 0; i < sizeof(servers) / sizeof(*servers); i++) {
		set_scene((struct scene){.client = in_slot(5), .server = servers[i]});
		cr_expect_eq(send_datagrams(), 10);
	}
}

static void connect_by_gid(uint16_t service)
{
	struct til_address gid = gid_of(&server);

	make_qp(&client);
	cr_assert_eq(til_cm_connect(client.qp, &gid, service, NULL, record_event, &client, &client.id), 0);
}

Test(sharing, a_listener_is_found_in_every_slot_though_nobody_has_the_standard_port)
{
	for (unsigned slot = 0; slot < TIL_MAX_SLOTS; slot++) {
		set_scene((struct scene){.client = in_slot(2), .server = in_slot(slot)});
		connect_by_gid(SERVICE);
		await_event(&server, TIL_CM_ESTABLISHED);
		cr_assert_eq(server.events[TIL_CM_CONNECT_REQUEST], 1);
		cr_assert_eq(agreed(&client).peer.udp_port, TIL_ROCE_UDP_PORT + slot);
	}
}

Test(sharing, a_service_that_nobody_has_is_refused_by_any_process_or_by_another_stack)
{
	const struct sim_node_options servers[] = {in_slot(0), in_slot(50), like_a_nic};

	for (size_t i = 0; i < sizeof(servers) / sizeof(*servers); i++) {
		set_scene((struct scene){.client = in_slot(0), .server = servers[i]});
		connect_by_gid(SERVICE + 1);
		await_event(&client, TIL_CM_REJECTED);
		cr_expect_eq(client.last.reject_reason, TIL_CM_REJECT_NO_LISTENER);
	}
}

static bool remove_tag(void *context, struct sim_frame *frame)
{
	struct cm_mad *mad = mad_in(frame);

	(void)context;
	if (mad && be16toh(mad->attribute) == CM_REQ) {
		mad->req.tag_key = (struct cm_tag_key){0};
		reseal(frame);
	}
	return true;
}

Test(sharing, a_request_from_tillite_or_another_stack_waits_for_a_listener_that_is_about_to_reopen)
{
	for (int foreign = 0; foreign < 2; foreign++) {
		struct til_cm_id *listener;

		set_scene((struct scene){.client = foreign ? like_a_nic : in_slot(1), .server = in_slot(0)});
		sim_set_filter(sim, foreign ? remove_tag : NULL, NULL);
		cr_assert_eq(til_cm_listen(server.stack, SERVICE + 1, record_event, &server, &listener), 0);
		til_cm_destroy(listener);
		connect_by_gid(SERVICE + 1);
		sim_run_for(sim, 500 * SIM_MS);
		cr_assert_eq(til_cm_listen(server.stack, SERVICE + 1, record_event, &server, &listener), 0);
		await_event(&client, TIL_CM_ESTABLISHED);
	}
}

Test(sharing, a_host_without_any_process_counts_as_refusing)
{
	set_scene((struct scene){.client = in_slot(0), .server.stack.address.udp_port = 9});
	connect_by_gid(SERVICE);
	await_event(&client, TIL_CM_REJECTED);
	cr_expect_eq(client.last.reject_reason, TIL_CM_REJECT_NO_LISTENER);
	expect_to_say(client.diagnosis, "the peer is not running");
}

Test(sharing, a_request_waits_longer_for_a_service_that_it_has_just_used)
{
	struct til_cm_id *listener;

	set_scene((struct scene){.client = in_slot(1), .server = in_slot(0)});
	for (unsigned round = 0; round < 2; round++) {
		connect_by_gid(SERVICE + 1);
		sim_run_for(sim, 3 * SIM_S * round);
		cr_assert_eq(til_cm_listen(server.stack, SERVICE + 1, record_event, &server, &listener), 0);
		await_event(&client, TIL_CM_ESTABLISHED);
		til_cm_destroy(listener);
		hang_up(&client);
		hang_up(&server);
	}
}

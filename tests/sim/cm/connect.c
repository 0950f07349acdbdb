/* Making and ending connections between two tillite ends on a sound network. */
#include "ends.h"

#include <errno.h>

TestSuite(cm, .fini = end_scene);

static const uint8_t *numbered(void)
{
	static uint8_t bytes[256];

	for (size_t i = 0; i < sizeof(bytes); i++)
		bytes[i] = (uint8_t)~i;
	return bytes;
}

Test(cm, every_byte_of_private_data_is_the_programs)
{
	set_scene((struct scene){0});
	client.options.private_data = server.options.private_data = numbered();
	client.options.private_length = TIL_CM_REQUEST_DATA_MAX;
	server.options.private_length = TIL_CM_ACCEPT_DATA_MAX;
	connect_ends();
	cr_expect_arr_eq(server.private_data, numbered(), TIL_CM_REQUEST_DATA_MAX);
	cr_expect_arr_eq(client.private_data, numbered(), TIL_CM_ACCEPT_DATA_MAX);
	cr_expect_eq(counter(&client, "cm_retries") + counter(&server, "cm_retries"), 0, "nothing waits for a timer");
}

Test(cm, it_connects_over_ipv6_a_vlan_other_udp_ports_and_other_lcores)
{
	for (unsigned variant = 0; variant < 16; variant++) {
		struct scene scene = {.sim.ipv6 = variant & 1};

		scene.client.vlan = scene.server.vlan = variant & 2 ? 100 : 0;
		scene.client.stack.address.udp_port = variant & 4 ? 5001 : 0;
		scene.server.stack.address.udp_port = variant & 4 ? 5002 : 0;
		scene.client.stack.lcore_count = variant & 8 ? 3 : 0;
		scene.server.stack.lcore_count = variant & 8 ? 4 : 0;
		set_scene(scene);
		client.sends_at_once = server.sends_at_once = true;
		connect_ends();
		sim_run_for(sim, SIM_MS);
		cr_expect(client.messages == 1 && server.messages == 1, "variant %u carries no data", variant);
		cr_expect_eq(server.last.peer.udp_port, variant & 4 ? 5001 : TIL_ROCE_UDP_PORT);
		til_cm_disconnect(server.id);
		sim_run_for(sim, SIM_MS);
		cr_expect(client.events[TIL_CM_DISCONNECTED] && server.events[TIL_CM_DISCONNECTED], "variant %u",
		          variant);
	}
}

Test(cm, extensions_are_used_only_if_both_ends_offer_them)
{
	for (unsigned plain = 0; plain < 4; plain++) {
		set_scene((struct scene){.client.stack.plain_rc = plain & 1, .server.stack.plain_rc = plain & 2});
		connect_ends();
		cr_expect_eq(agreed(&client).extensions, agreed(&server).extensions);
		cr_expect_eq(agreed(&client).extensions != 0, !plain);
	}
}

Test(cm, the_path_mtu_is_the_smaller_of_the_two_links)
{
	for (int small_client = 0; small_client < 2; small_client++) {
		set_scene((struct scene){.client.port.mtu = small_client ? 1500 : 0,
		                         .server.port.mtu = small_client ? 0 : 1500});
		connect_ends();
		cr_expect(til_qp_path_mtu(client.qp) == 1024 && til_qp_path_mtu(server.qp) == 1024);
	}
}

Test(cm, path_mtu_4096_on_a_1500_byte_link_is_refused_at_once_by_name)
{
	set_scene((struct scene){.server.port.mtu = 1500});
	client.options.path_mtu = server.options.path_mtu = 4096;
	start_connecting();
	sim_run_for(sim, SIM_MS);
	cr_expect_eq(client.last.reject_reason, TIL_CM_REJECT_PATH_MTU);
	expect_to_say(client.diagnosis, "MTU mismatch");

	struct til_qp_options queues = {.size = sizeof(queues), .send_cq = server.cq, .recv_cq = server.cq};

	cr_assert_eq(til_qp_create(server.pd, &queues, &server.qp), 0);
	cr_expect_eq(til_cm_connect(server.qp, sim_address(client.node), 1, &server.options, NULL, NULL, &server.id),
	             -EMSGSIZE);
	expect_to_say(til_last_error(), "path MTU 4096 needs a link MTU of 4160");
}

static bool count_open_reads(void *context, struct sim_frame *frame)
{
	int *open_and_most = context;

	open_and_most[0] +=
	        frame->bth ? (frame->opcode == TIL_OP_READ_REQUEST) - (frame->opcode == TIL_OP_READ_ONLY) : 0;
	if (open_and_most[0] > open_and_most[1])
		open_and_most[1] = open_and_most[0];
	return true;
}

static int most_reads_open(struct end *reader, struct end *owner)
{
	static uint64_t word, copy;
	int open_and_most[2] = {0};
	struct til_mr *mr;
	struct til_wc wc;

	cr_assert_eq(til_mr_register(owner->pd, &word, sizeof(word), TIL_ACCESS_REMOTE_READ, &mr), 0);

	struct til_send_wr read = {.opcode = TIL_WR_RDMA_READ,
	                           .sges = &(struct til_sge){&copy, sizeof(copy)},
	                           .sge_count = 1,
	                           .remote_address = (uintptr_t)&word,
	                           .rkey = mr->rkey};

	sim_set_filter(sim, count_open_reads, open_and_most);
	for (int i = 0; i < 16; i++)
		cr_assert_eq(til_qp_post_send(reader->qp, &read, 1), 1);
	for (int i = 0; i < 16; i++)
		cr_assert(sim_run_until_completion(sim, reader->cq, &wc, SIM_S) && wc.status == TIL_WC_SUCCESS);
	sim_set_filter(sim, NULL, NULL);
	return open_and_most[1];
}

Test(cm, ends_with_unequal_read_depths_never_open_more_than_agreed)
{
	set_scene((struct scene){0});
	client.options.initiator_depth = 9;
	server.options.responder_resources = 2;
	server.options.initiator_depth = 12;
	client.options.responder_resources = 5;
	connect_ends();
	cr_expect_eq(most_reads_open(&client, &server), 2);
	cr_expect_eq(most_reads_open(&server, &client), 5);
}

Test(cm, a_rejection_carries_its_private_data_and_flushes_the_queue_pair)
{
	set_scene((struct scene){0});
	server.hesitates = true;
	start_connecting();
	await_event(&server, TIL_CM_CONNECT_REQUEST);
	cr_expect_eq(til_cm_reject(server.id, numbered(), TIL_CM_REJECT_DATA_MAX + 1), -EINVAL);
	sim_drop(server.node, 1);
	cr_assert_eq(til_cm_reject(server.id, numbered(), TIL_CM_REJECT_DATA_MAX), 0);
	hang_up(&server);
	await_event(&client, TIL_CM_REJECTED);
	cr_expect_eq(client.last.reject_reason, TIL_CM_REJECT_BY_PROGRAM);
	cr_expect_arr_eq(client.private_data, numbered(), TIL_CM_REJECT_DATA_MAX);
	cr_expect_eq(til_qp_state(client.qp), TIL_QP_ERROR);
	cr_expect_eq(server.events[TIL_CM_CONNECT_REQUEST], 0, "a lost rejection is repeated without asking again");
}

Test(cm, a_service_without_a_listener_is_named)
{
	set_scene((struct scene){0});
	server.node = sim_add_node(sim, NULL);
	start_connecting();
	await_event(&client, TIL_CM_REJECTED);
	expect_to_say(client.diagnosis, "service 7001 (reason 8): nothing listens");
}

Test(cm, a_slow_program_is_waited_for_beyond_the_default_limit)
{
	set_scene((struct scene){0});
	server.hesitates = true;
	start_connecting();
	sim_run_for(sim, 30 * SIM_S);
	accept_request();
	await_event(&client, TIL_CM_ESTABLISHED);
	cr_expect_eq(server.events[TIL_CM_CONNECT_REQUEST], 1, "repeated requests are one request");
}

Test(cm, a_request_that_is_withdrawn_cannot_be_accepted)
{
	set_scene((struct scene){.server.stack.lcore_count = 4});
	server.hesitates = true;
	start_connecting();
	await_event(&server, TIL_CM_CONNECT_REQUEST);
	hang_up(&client);
	await_event(&server, TIL_CM_REJECTED);
	cr_expect_eq(til_cm_reject(server.id, NULL, 0), -ENOTCONN);
}

Test(cm, both_ends_may_disconnect_at_once)
{
	set_scene((struct scene){0});
	connect_ends();
	cr_assert(til_cm_disconnect(client.id) == 0 && til_cm_disconnect(server.id) == 0);
	sim_run_for(sim, 10 * SIM_S);
	cr_expect(client.events[TIL_CM_DISCONNECTED] == 1 && server.events[TIL_CM_DISCONNECTED] == 1);
	cr_expect(client.last.orderly && server.last.orderly);
}

static uint64_t disconnect_on_message(void *context, uint64_t now_ns)
{
	(void)context;
	(void)now_ns;
	if (server.messages)
		til_cm_disconnect(server.id);
	return TIL_NEVER;
}

Test(cm, the_last_message_is_acknowledged_before_the_disconnection)
{
	struct til_wc wc;

	set_scene((struct scene){0});
	connect_ends();
	sim_set_app(server.node, disconnect_on_message, NULL);
	post_send(&client, 100);
	cr_assert(sim_run_until_completion(sim, client.cq, &wc, SIM_S));
	cr_expect_eq(wc.status, TIL_WC_SUCCESS, "%s", til_wc_status_str(wc.status));
}

Test(cm, the_reason_for_an_abort_reaches_the_peer_as_one_line)
{
	set_scene((struct scene){0});
	connect_ends();
	til_qp_abort(server.qp, "table 3\nis full");
	hang_up(&server);
	await_event(&client, TIL_CM_DISCONNECTED);
	expect_to_say(client.diagnosis, "table 3?is full");
	cr_expect_not(client.last.orderly);
}

Test(cm, a_program_that_exits_right_after_a_failure_has_told_its_peer)
{
	for (int refuses = 0; refuses < 2; refuses++) {
		struct end *leaver = refuses ? &server : &client, *stayer = refuses ? &client : &server;
		struct til_send_wr write = {
		        .opcode = TIL_WR_RDMA_WRITE, .sges = &(struct til_sge){"x", 1}, .sge_count = 1};

		set_scene((struct scene){0});
		connect_ends();
		cr_assert_eq(til_qp_post_send(client.qp, &write, 1), 1);
		await_event(leaver, TIL_CM_DISCONNECTED);
		hang_up(leaver);
		sim_run_for(sim, 50 * SIM_US);
		cr_expect_eq(stayer->id->state, CM_CLOSED, "the DREQ does not wait for a timer");
	}
}

Test(cm, a_queue_pair_that_connects_anew_ends_its_stale_connection)
{
	set_scene((struct scene){0});
	connect_ends();

	struct til_qp *stale = server.qp;

	sim_drop(client.node, 1);
	til_cm_destroy(client.id);
	cr_assert_eq(til_qp_modify(client.qp, TIL_QP_RESET, NULL), 0);
	cr_assert_eq(til_qp_modify(client.qp, TIL_QP_INIT, NULL), 0);
	server.qp = NULL;
	client.sends_at_once = true;
	start_connecting();
	sim_run_for(sim, SIM_S);
	cr_expect_eq(til_qp_state(stale), TIL_QP_ERROR);
	expect_to_say(server.diagnosis, "new connection on the same queue pair");
	cr_expect(server.messages == 1 && til_qp_state(server.qp) == TIL_QP_RTS, "the new one is unharmed");
}

Test(cm, wrong_options_are_refused_by_name)
{
	static const struct {
		struct til_cm_options options;
		const char *words;
	} cases[] = {
	        {{.private_data = "", .private_length = 57}, "private_length is 57"},
	        {{.private_length = 1}, "private_data is NULL"},
	        {{.path_mtu = 1500}, "path MTU 1500"},
	        {{.path_mtu = 1}, "path MTU 1 "},
	        {{.initiator_depth = 17}, "initiator_depth"},
	        {{.transmissions = 9}, "transmissions"},
	        {{0}, "TIL_QP_INIT"},
	};

	set_scene((struct scene){0});
	connect_ends();
	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
		struct til_cm_options options = cases[i].options;
		struct til_cm_id *id;

		options.size = sizeof(options);
		cr_expect_eq(til_cm_connect(client.qp, sim_address(server.node), 1, &options, NULL, NULL, &id),
		             -EINVAL);
		expect_to_say(til_last_error(), cases[i].words);
	}
	cr_expect_eq(til_cm_listen(server.stack, SERVICE, client.id->handler, NULL, &client.id), -EADDRINUSE);
}

Test(cm, a_ud_queue_pair_can_neither_connect_nor_accept)
{
	struct til_qp *qp;
	struct til_cm_id *id;

	set_scene((struct scene){0});
	server.hesitates = true;
	start_connecting();
	await_event(&server, TIL_CM_CONNECT_REQUEST);

	struct til_qp_options ud = {.size = sizeof(ud), .type = TIL_QP_UD, .send_cq = server.cq, .recv_cq = server.cq};

	cr_assert_eq(til_qp_create(server.pd, &ud, &qp), 0, "%s", til_last_error());
	cr_assert_eq(til_qp_modify(qp, TIL_QP_RESET, NULL), 0);
	cr_assert_eq(til_qp_modify(qp, TIL_QP_INIT, NULL), 0);
	cr_expect_eq(til_cm_connect(qp, sim_address(client.node), SERVICE, NULL, NULL, NULL, &id), -EINVAL);
	expect_to_say(til_last_error(), "not an RC one");
	cr_expect_eq(til_cm_accept(server.id, qp, NULL), -EINVAL);
	expect_to_say(til_last_error(), "not an RC one");
}

Test(cm, a_peer_without_a_udp_port_is_sought_on_the_standard_one)
{
	set_scene((struct scene){0});
	connect_ends();

	til_cm_handler_fn *handler = client.id->handler;
	struct til_address peer = *sim_address(server.node);
	struct til_qp_options rc = {.size = sizeof(rc), .type = TIL_QP_RC, .send_cq = client.cq, .recv_cq = client.cq};

	hang_up(&client);
	hang_up(&server);
	peer.udp_port = 0;
	cr_assert_eq(til_qp_create(client.pd, &rc, &client.qp), 0, "%s", til_last_error());
	cr_assert_eq(til_cm_connect(client.qp, &peer, SERVICE, NULL, handler, &client, &client.id), 0);
	await_event(&client, TIL_CM_ESTABLISHED);
	cr_expect_eq(client.last.peer.udp_port, TIL_ROCE_UDP_PORT);
}

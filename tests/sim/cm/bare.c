/* What rdma_cm needs beyond a listener and a connection: bound services, bare connections, and lookups. */
#include "ends.h"

#include <errno.h>

enum {
	CLIENT_QP = 0x1234,
	SERVER_QP = 0x5678,
};

static void begin(struct scene scene)
{
	set_scene(scene);
	server.hesitates = true;
	client.options.qp_num = CLIENT_QP;
	server.options.qp_num = SERVER_QP;
}

static void request(uint16_t service)
{
	cr_assert_eq(til_cm_request(client.stack, sim_address(server.node), service, &client.options, record_event,
	                            &client, &client.id),
	             0, "%s", til_last_error());
}

static struct til_cm_terms terms_of(const struct end *end)
{
	struct til_cm_terms terms = {.size = sizeof(terms)};

	cr_assert_eq(til_cm_terms(end->id, &terms), 0);
	return terms;
}

static void exchange_request_and_response(void)
{
	request(SERVICE);
	await_event(&server, TIL_CM_CONNECT_REQUEST);
	cr_assert_eq(til_cm_accept(server.id, NULL, &server.options), 0, "%s", til_last_error());
	await_event(&client, TIL_CM_CONNECT_RESPONSE);
}

static void establish(void)
{
	exchange_request_and_response();
	cr_assert_eq(til_cm_establish(client.id), 0);
	await_event(&server, TIL_CM_ESTABLISHED);
}

static uint16_t listen_for_lookups(void)
{
	struct til_cm_id *listener;
	uint16_t service = 0;

	cr_assert_eq(til_cm_bind(server.stack, TIL_CM_UDP, &service, &listener), 0);
	cr_assert_eq(til_cm_listen_on(listener, record_event, &server), 0);
	client.options.port_space = TIL_CM_UDP;
	return service;
}

TestSuite(bare, .fini = end_scene);

Test(bare, a_bound_service_is_taken_in_its_own_port_space_and_refuses_until_it_listens)
{
	struct til_cm_id *bound, *other;
	uint16_t service = 0, same = SERVICE;

	begin((struct scene){0});
	cr_expect_eq(til_cm_bind(server.stack, TIL_CM_TCP, &same, &other), -EADDRINUSE);
	cr_expect_eq(til_cm_bind(server.stack, TIL_CM_UDP, &same, &other), 0);
	cr_assert_eq(til_cm_bind(server.stack, TIL_CM_TCP, &service, &bound), 0);
	cr_expect_geq(service, 32768);
	request(service);
	await_event(&client, TIL_CM_REJECTED);
	cr_expect_eq(client.last.reject_reason, TIL_CM_REJECT_NO_LISTENER);
	cr_assert_eq(til_cm_listen_on(bound, record_event, &server), 0);
	request(service);
	await_event(&server, TIL_CM_CONNECT_REQUEST);
	til_cm_destroy(bound);
	cr_expect_eq(til_cm_bind(server.stack, TIL_CM_TCP, &service, &bound), 0, "destroying the id frees the service");
}

Test(bare, each_end_learns_the_terms_with_large_depths_lowered_and_zero_kept)
{
	begin((struct scene){0});
	client.options.literal_depths = server.options.literal_depths = client.options.has_srq = true;
	client.options.initiator_depth = server.options.responder_resources = 255;
	client.options.source_port = 50000;
	client.options.traffic_class = 0x68;
	client.options.transmissions = 4;
	establish();

	struct til_cm_terms active = terms_of(&client), passive = terms_of(&server);

	cr_expect(active.peer_qp_num == SERVER_QP && passive.peer_qp_num == CLIENT_QP);
	cr_expect(active.rq_psn == passive.sq_psn && active.sq_psn == passive.rq_psn);
	cr_expect(active.peer_service == SERVICE && passive.peer_service == 50000);
	cr_expect(active.max_rd_atomic == TIL_MAX_RD_ATOMIC && passive.max_dest_rd_atomic == TIL_MAX_RD_ATOMIC);
	cr_expect(active.max_dest_rd_atomic == 0 && passive.max_rd_atomic == 0);
	cr_expect(passive.peer_has_srq && !active.peer_has_srq);
	cr_expect(passive.traffic_class == 0x68 && passive.retry_cnt == 3 && passive.path_mtu == 4096);
	cr_expect_eq(client.events[TIL_CM_ESTABLISHED], 0, "the end that confirms gets no event for it");
}

Test(bare, the_listener_waits_for_a_slow_confirmation_and_hears_a_refusal)
{
	begin((struct scene){0});
	exchange_request_and_response();
	sim_run_for(sim, 30 * SIM_S);
	cr_expect(!server.events[TIL_CM_ESTABLISHED] && !server.events[TIL_CM_UNREACHABLE]);
	cr_expect_eq(client.events[TIL_CM_CONNECT_RESPONSE], 1);
	cr_assert_eq(til_cm_reject(client.id, "no", 3), 0);
	await_event(&server, TIL_CM_REJECTED);
	cr_expect_str_eq((char *)server.private_data, "no");
}

Test(bare, an_end_with_a_queue_pair_is_offered_no_extension)
{
	set_scene((struct scene){0});
	client.options.qp_num = CLIENT_QP;
	request(SERVICE);
	await_event(&client, TIL_CM_CONNECT_RESPONSE);
	cr_expect_eq(agreed(&server).extensions, 0);
}

Test(bare, a_connection_lasts_through_loss_and_ends_in_order)
{
	SIM_FOR_EACH_SEED(seed, 20)
	{
		begin((struct scene){.sim = {.seed = seed, .faults = {.loss = 0.1, .duplication = 0.1}}});
		establish();
		sim_run_for(sim, 60 * SIM_S);
		cr_assert(!client.events[TIL_CM_DISCONNECTED] && !server.events[TIL_CM_DISCONNECTED]);
		cr_assert_eq(til_cm_disconnect(server.id), 0);
		await_event(&client, TIL_CM_DISCONNECTED);
		await_event(&server, TIL_CM_DISCONNECTED);
		cr_assert(client.last.orderly);
	}
}

Test(bare, a_silent_peer_is_disconnected_but_an_end_that_was_itself_stopped_blames_nobody)
{
	begin((struct scene){0});
	establish();
	sim_freeze(client.node, 60 * SIM_S);
	sim_freeze(server.node, 60 * SIM_S);
	sim_run_for(sim, 70 * SIM_S);
	cr_assert(!client.events[TIL_CM_DISCONNECTED] && !server.events[TIL_CM_DISCONNECTED]);
	sim_isolate(server.node, true);
	await_event(&client, TIL_CM_DISCONNECTED);
	expect_to_say(client.diagnosis, "peer down");
}

Test(bare, a_local_peers_death_disconnects_at_once)
{
	begin((struct scene){0});

	unsigned link = sim_add_direct_link(client.node, server.node);

	establish();
	sim_set_link(client.node, link, false);
	cr_expect(client.events[TIL_CM_DISCONNECTED] && !client.last.orderly);
}

Test(bare, a_lookup_gives_the_queue_pair_and_private_data_once_through_loss)
{
	static const char question[TIL_CM_LOOKUP_DATA_MAX] = {[TIL_CM_LOOKUP_DATA_MAX - 1] = '?'};

	SIM_FOR_EACH_SEED(seed, 20)
	{
		begin((struct scene){.sim = {.seed = seed, .faults = {.loss = 0.3, .duplication = 0.3}}});
		client.options.private_data = question;
		client.options.private_length = sizeof(question);
		server.options.private_data = "here";
		server.options.private_length = 5;
		server.options.qkey = 0x01234567;
		request(listen_for_lookups());
		await_event(&server, TIL_CM_CONNECT_REQUEST);
		cr_assert_arr_eq(server.private_data, question, sizeof(question));
		cr_assert_eq(til_cm_accept(server.id, NULL, &server.options), 0);
		await_event(&client, TIL_CM_ESTABLISHED);
		sim_run_for(sim, SIM_S);
		cr_assert(server.events[TIL_CM_CONNECT_REQUEST] == 1 && client.events[TIL_CM_ESTABLISHED] == 1);
		cr_assert(terms_of(&client).peer_qp_num == SERVER_QP && terms_of(&client).qkey == 0x01234567);
		cr_assert_str_eq((char *)client.private_data, "here");
	}
}

Test(bare, a_lookup_that_is_refused_says_why)
{
	begin((struct scene){0});
	request(listen_for_lookups());
	await_event(&server, TIL_CM_CONNECT_REQUEST);
	cr_assert_eq(til_cm_reject(server.id, NULL, 0), 0);
	await_event(&client, TIL_CM_UNREACHABLE);
	cr_expect_eq(client.last.reject_reason, TIL_CM_LOOKUP_REJECTED);
	hang_up(&client);
	request(SERVICE);
	await_event(&client, TIL_CM_UNREACHABLE);
	cr_expect_eq(client.last.reject_reason, TIL_CM_LOOKUP_NO_LISTENER, "SERVICE is in the other port space");
}

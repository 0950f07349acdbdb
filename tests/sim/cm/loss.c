/* The connection manager on a network that loses, repeats and reorders. */
#include "ends.h"

TestSuite(cm_loss, .fini = end_scene);

static void expect_one_completion(struct end *end)
{
	struct til_wc wc;

	cr_assert(sim_run_until_completion(sim, end->cq, &wc, 10 * SIM_S), "the SEND hangs");
	cr_assert_eq(wc.status, TIL_WC_SUCCESS, "%s", til_qp_diagnosis(end->qp));
}

Test(cm_loss, a_request_sent_the_moment_a_connection_is_up_completes_once_whichever_early_packets_are_lost)
{
	for (unsigned pattern = 0; pattern < 2 << 10; pattern++) {
		set_scene((struct scene){.client.stack.plain_rc = pattern >> 10});
		client.sends_at_once = server.sends_at_once = true;
		sim_drop(client.node, pattern & 31);
		sim_drop(server.node, pattern >> 5 & 31);
		connect_ends();
		expect_one_completion(&client);
		expect_one_completion(&server);
		sim_run_for(sim, SIM_S);
		cr_assert(client.messages == 1 && server.messages == 1 && server.events[TIL_CM_CONNECT_REQUEST] == 1 &&
		                  server.events[TIL_CM_ESTABLISHED] == 1 && client.events[TIL_CM_ESTABLISHED] == 1,
		          "pattern %#x", pattern);
	}
}

Test(cm_loss, one_lost_request_costs_a_few_milliseconds)
{
	set_scene((struct scene){0});

	uint64_t start_ns = sim_now(sim);

	sim_drop(client.node, 1);
	connect_ends();
	cr_expect_lt(sim_now(sim) - start_ns, 6 * SIM_MS);
}

static void expect_back_to_the_start(const struct end *end, unsigned ids)
{
	cr_expect_eq(end->stack->cm->id_count, ids);
	cr_expect_eq(end->stack->cm->established_count, 0);
	cr_expect_eq(end->stack->qps.count, 0);
	cr_expect_eq(til_stack_links_ready(end->stack), 0, "no frame is left waiting");
	cr_expect_eq(til_stack_next_deadline(end->stack), TIL_NEVER, "no timer is left");
}

Test(cm_loss, five_thousand_cycles_leave_nothing_behind)
{
	set_scene((struct scene){
	        .sim.faults = {.loss = 0.1, .duplication = 0.1, .reordering = 0.1, .reorder_ns = 20 * SIM_MS}});

	unsigned client_ids = client.stack->cm->id_count, server_ids = server.stack->cm->id_count;

	for (unsigned cycle = 0; cycle < 5000; cycle++) {
		struct end *first = cycle % 2 ? &client : &server, *second = cycle % 2 ? &server : &client;

		connect_ends();
		if (cycle % 3) {
			til_cm_disconnect(first->id);
			await_event(first, TIL_CM_DISCONNECTED);
		}
		hang_up(first);
		await_event(second, TIL_CM_DISCONNECTED);
		hang_up(second);
	}
	sim_run_for(sim, 10 * SIM_S);
	cr_expect_eq(counter(&server, "cm_established"), 5000);
	cr_expect_gt(counter(&server, "cm_duplicates"), 100, "the faults did happen");
	expect_back_to_the_start(&client, client_ids);
	expect_back_to_the_start(&server, server_ids);
}

Test(cm_loss, a_client_that_leaves_at_any_moment_leaves_no_connection_open)
{
	SIM_FOR_EACH_SEED(seed, 500)
	{
		set_scene((struct scene){
		        .sim = {.seed = seed, .faults = {.loss = 0.2, .duplication = 0.2, .reordering = 0.3}}});

		unsigned client_ids = client.stack->cm->id_count, server_ids = server.stack->cm->id_count;

		start_connecting();
		sim_run_for(sim, sim_random(sim) % (seed % 2 ? 40 * SIM_US : 20 * SIM_MS));
		hang_up(&client);
		sim_run_for(sim, 20 * SIM_S);
		cr_assert(!server.qp || til_qp_state(server.qp) == TIL_QP_ERROR);
		cr_assert_eq(server.events[TIL_CM_REJECTED] + server.events[TIL_CM_UNREACHABLE] +
		                     server.events[TIL_CM_DISCONNECTED],
		             server.events[TIL_CM_CONNECT_REQUEST], "each request ends with one event");
		hang_up(&server);
		sim_run_for(sim, 10 * SIM_S);
		expect_back_to_the_start(&client, client_ids);
		expect_back_to_the_start(&server, server_ids);
	}
}

static void accept_all(void *context, const struct til_cm_event *event)
{
	struct til_qp_options queues = {
	        .size = sizeof(queues), .send_cq = server.cq, .recv_cq = server.cq, .send_depth = 1, .recv_depth = 1};
	struct til_qp *qp;

	*(unsigned *)context += event->type == TIL_CM_ESTABLISHED;
	if (event->type == TIL_CM_CONNECT_REQUEST &&
	    (til_qp_create(server.pd, &queues, &qp) || til_cm_accept(event->id, qp, NULL)))
		cr_assert_fail("%s", til_last_error());
}

Test(cm_loss, four_thousand_requests_at_once_all_get_through)
{
	unsigned established = 0;
	struct til_cm_id *id;

	set_scene((struct scene){.sim.faults.loss = 0.02});
	cr_assert_eq(til_cm_listen(server.stack, 1, accept_all, &established, &id), 0);
	for (unsigned i = 0; i < 4096; i++) {
		struct til_qp_options queues = {.size = sizeof(queues),
		                                .send_cq = client.cq,
		                                .recv_cq = client.cq,
		                                .send_depth = 1,
		                                .recv_depth = 1};
		struct til_qp *qp;

		if (til_qp_create(client.pd, &queues, &qp) ||
		    til_cm_connect(qp, sim_address(server.node), 1, NULL, accept_all, &established, &id))
			cr_assert_fail("%s", til_last_error());
	}
	sim_run_for(sim, SIM_S);
	cr_expect_eq(established, 2 * 4096);
}

Test(cm_loss, a_client_that_was_not_polled_for_a_minute_does_not_give_up_for_that)
{
	set_scene((struct scene){0});
	sim_drop(client.node, 1);
	start_connecting();
	sim_run_for(sim, SIM_MS);
	sim_freeze(client.node, 59 * SIM_S);
	await_event(&client, TIL_CM_ESTABLISHED);
}

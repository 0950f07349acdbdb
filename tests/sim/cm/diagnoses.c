/* Each fault of a path is named by a connection's own error, and by the step of a path check. */
#include "ends.h"

#include <tillite/path.h>

TestSuite(diagnoses, .fini = end_scene);

static bool is_over(void *check)
{
	return til_path_check_result(check, TIL_PATH_LINK) != NULL;
}

/* With TIL_PATH_STEPS, expect no failure and @words from the transfer. */
static void expect_first_failure(enum til_path_step expected, const char *words)
{
	struct til_path_check *check;
	enum til_path_step step = 0;

	cr_assert_eq(til_path_check_start(client.stack, sim_address(server.node), 0, &check), 0);
	cr_assert(sim_run_until(sim, is_over, check, 10 * SIM_S));
	while (step < TIL_PATH_STEPS && til_path_check_result(check, step)->verdict != TIL_PATH_FAILED)
		step++;

	const char *text = til_path_check_result(check, step < TIL_PATH_STEPS ? step : TIL_PATH_TRANSFER)->text;

	cr_expect_eq(step, expected, "step %d failed first: %s", step, text);
	expect_to_say(text, words);
	til_path_check_destroy(check);
}

static void expect_unreachable(const char *words)
{
	start_connecting();
	await_event(&client, TIL_CM_UNREACHABLE);
	expect_to_say(client.diagnosis, words);
}

static bool block_udp(void *context, struct sim_frame *frame)
{
	(void)context;
	return !frame->bth;
}

static bool block_icmp(void *context, struct sim_frame *frame)
{
	(void)context;
	return frame->bth || !frame->ip;
}

Test(diagnoses, a_sound_path_passes_again_and_again_and_leaves_nothing_behind)
{
	for (int ipv6 = 0; ipv6 < 2; ipv6++) {
		set_scene((struct scene){.sim.ipv6 = ipv6, .client.stack.lcore_count = 2});
		for (int i = 0; i < 20; i++)
			expect_first_failure(TIL_PATH_STEPS, "64 KiB each way");
		sim_run_for(sim, 5 * SIM_S);
		cr_expect_eq(server.stack->qps.count, 0);
	}
}

Test(diagnoses, filtered_echoes_and_a_direct_link_are_no_faults)
{
	set_scene((struct scene){0});
	sim_set_filter(sim, block_icmp, NULL);
	expect_first_failure(TIL_PATH_STEPS, "64 KiB each way");
	sim_add_direct_link(client.node, server.node);
	expect_first_failure(TIL_PATH_STEPS, "64 KiB each way");
}

Test(diagnoses, a_link_that_is_down)
{
	set_scene((struct scene){0});
	sim_set_link(client.node, 0, false);
	expect_unreachable("the link of 10.0.0.1 is down");
	expect_first_failure(TIL_PATH_LINK, "is down");
}

Test(diagnoses, no_route)
{
	struct scene scene = {0};

	til_address_parse("192.0.2.7", &scene.server.stack.address);
	set_scene(scene);
	expect_unreachable("no route to 192.0.2.7");
	cr_expect_lt(sim_now(sim), 2 * SIM_S, "it does not wait out the limit");
	expect_first_failure(TIL_PATH_ROUTE, "10.0.0.1/8, and there is no gateway");
}

Test(diagnoses, a_peer_that_is_down_or_on_another_vlan)
{
	for (int variant = 0; variant < 4; variant++) {
		set_scene((struct scene){.sim.ipv6 = variant & 1, .server.vlan = variant & 2});
		sim_isolate(server.node, !(variant & 2));
		expect_unreachable(variant & 1 ? "fd00::2 does not answer neighbour discovery"
		                               : "10.0.0.2 does not answer ARP");
		expect_first_failure(TIL_PATH_NEIGHBOUR, "no neighbour");
		sim_run_for(sim, 10 * SIM_S);
		cr_expect_gt(counter(&client, "drop_no_neighbour"), 0);
		cr_expect_eq(counter(&server, "drop_wrong_vlan") > 0, variant >= 2);
	}
}

Test(diagnoses, a_peer_that_went_down_after_it_had_answered)
{
	set_scene((struct scene){0});
	connect_ends();
	sim_isolate(server.node, true);
	post_send(&client, 1);
	await_event(&client, TIL_CM_DISCONNECTED);
	expect_to_say(client.diagnosis, "does not answer ARP");
	hang_up(&client);
	expect_unreachable("does not answer ARP");
}

Test(diagnoses, a_blocked_udp_port)
{
	set_scene((struct scene){0});
	sim_set_filter(sim, block_udp, NULL);
	expect_unreachable("UDP port 4791: the port is blocked");
	expect_first_failure(TIL_PATH_CONNECTION, "the port is blocked");
}

Test(diagnoses, a_duplicate_of_either_address)
{
	for (int variant = 0; variant < 4; variant++) {
		struct sim_node_options rival = {0};

		set_scene((struct scene){.sim.ipv6 = variant & 1});
		rival.stack.address = *sim_address(variant & 2 ? client.node : server.node);
		sim_add_node(sim, &rival);
		sim_set_filter(sim, block_udp, NULL);
		expect_unreachable(variant & 2 ? "duplicate address: this endpoint's" : "duplicate address: both");
		expect_first_failure(TIL_PATH_NEIGHBOUR, "duplicate address");
	}
}

Test(diagnoses, a_path_that_drops_large_frames)
{
	for (int plain = 0; plain < 2; plain++) {
		set_scene((struct scene){.client.stack.plain_rc = plain, .server.port.black_hole_mtu = 1500});
		connect_ends();
		post_send(&client, 10000);
		await_event(&client, TIL_CM_DISCONNECTED);
		expect_to_say(client.diagnosis, "the path drops large frames, as packets of 1088 bytes get through");
		expect_first_failure(TIL_PATH_LARGEST_FRAME, "path MTU 4096 needs 4160");
		sim_set_filter(sim, block_icmp, NULL);
		expect_first_failure(TIL_PATH_TRANSFER, "the path drops large frames");
	}
}

Test(diagnoses, a_program_that_never_answers)
{
	set_scene((struct scene){0});
	server.hesitates = true;
	client.options.timeout_ns = SIM_S;
	expect_unreachable("after 1.0 s: it has the request, but its program neither accepts nor rejects");
}

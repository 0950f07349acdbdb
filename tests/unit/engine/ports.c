/* What every kind of port does alike, and what an engine does without DPDK. */
#include "engine/engine.h"
#include "support.h"

#include <unistd.h>

#define ON_LOOPBACK "profile", "kernel", "interface", "lo"

static struct til_engine *open_on_loopback(unsigned lcores)
{
	struct til_engine *engine;
	int status = try_open(lcores, SETTINGS(ON_LOOPBACK), &engine);

	if (status == -EPERM)
		cr_skip_test("packet sockets need CAP_NET_RAW");
	cr_assert_eq(status, 0, "%s", til_last_error());
	return engine;
}

Test(ports, packet_ports_share_an_interface_and_give_back_all_that_they_took)
{
	til_engine_close(open_engine(1, NULL));

	unsigned files = count_open_files();

	for (int round = 0; round < 3; round++) {
		struct til_engine *first = open_on_loopback(2), *second = open_on_loopback(1);

		til_engine_close(first);
		til_engine_close(second);
	}
	cr_expect_eq(count_open_files(), files);
}

Test(ports, a_udp_port_gives_back_all_that_it_took)
{
	til_engine_close(open_engine(1, NULL));

	unsigned files = count_open_files();
	struct til_engine *engine = open_engine(2, SETTINGS("profile", "udp", "interface", "lo"));
	const struct til_socket_ops *sockets = engine->ports.ports[0]->link_options.sockets;

	for (unsigned peer_lcore = 0; peer_lcore < TIL_MAX_LCORES; peer_lcore++) {
		uint16_t port = sockets->source_port(engine->ports.ports[0]->queues[1], peer_lcore);

		cr_expect(port >= 49152 && port % TIL_MAX_LCORES == peer_lcore, "lcore %u got %u", peer_lcore, port);
	}
	til_engine_close(engine);
	cr_expect_eq(count_open_files(), files);
}

Test(ports, raw_frames_cross_a_packet_port)
{
	struct til_engine *engine = open_on_loopback(1);

	expect_raw_frame_to_come_back(engine);
	til_engine_close(engine);
}

Test(ports, raw_frames_cross_a_udp_port)
{
	struct til_engine *engine = open_engine(1, SETTINGS("profile", "udp", "interface", "lo"));

	expect_raw_frame_to_come_back(engine);
	til_engine_close(engine);
}

/* This program has no module beside it. */
Test(ports, only_what_needs_dpdk_fails_without_its_module)
{
	struct til_engine *engine;

	til_engine_close(open_engine(1, SETTINGS("eal-args", "--no-huge", "memory", "64MiB")));
	cr_expect_eq(try_open(1, SETTINGS("profile", "custom", "address", "192.0.2.2/24"), &engine), -ENOTSUP);
	EXPECT_ERROR_HAS("the custom profile needs tillite's DPDK back end");
	cr_expect_eq(try_open(1, SETTINGS("telemetry", "on"), &engine), -ENOTSUP);
	EXPECT_ERROR_HAS("the setting `telemetry` needs tillite's DPDK back end");
}

Test(ports, a_hand_off_ring_holds_as_many_frames_as_the_ports_own)
{
	struct til_engine *engine = open_on_loopback(2);
	struct til_frame frame = {(uint8_t[64]){0}, 64, .owner = 1};

	cr_assert_eq(til_engine_ring_depth(engine), 1024);
	for (int i = 0; i < 1025; i++)
		hand_off(engine->lcores[0], 0, &frame, 1);
	cr_expect_eq(engine->lcores[0]->hand_off.drops, 1);
	til_engine_close(engine);
}

Test(ports, a_full_hand_off_ring_drops_and_counts_and_then_takes_more)
{
	struct til_engine *engine = open_engine(3, NULL);
	struct til_lcore *giver = engine->lcores[0];
	struct til_frame frame = {(uint8_t[64]){0}, 64, .owner = 1};
	unsigned received = 0;

	for (int i = 0; i < 600; i++)
		hand_off(giver, 0, &frame, 1);
	for (unsigned n; (n = til_lcore_receive(engine->lcores[1]));)
		received += n;
	cr_expect_eq(received, 512);
	cr_expect_eq(giver->hand_off.drops, 600 - 512);
	frame.owner = TIL_OWNER_ALL;
	hand_off(giver, 0, &frame, 1);
	for (unsigned index = 0; index < 3; index++)
		cr_expect_eq(til_lcore_receive(engine->lcores[index]), index != 0, "every other lcore gets a copy");
	til_engine_close(engine);
}

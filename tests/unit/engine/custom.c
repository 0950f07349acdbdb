/* The custom profile. DPDK starts once in a process, and engines come and go. */
#include "engine/engine.h"
#include "support.h"

#define CUSTOM "profile", "custom", "address", "192.0.2.2/24", "eal-args", "--no-huge --no-pci --vdev=net_null0,no-rx=1"

Test(custom, a_custom_port_serves_one_engine_at_a_time_and_then_the_next)
{
	for (int round = 0; round < 3; round++) {
		struct til_engine *engine = open_engine(1, SETTINGS(CUSTOM)), *second;

		cr_expect(engine->network_ports == 1 && !strcmp(engine->ports.ports[0]->name, "net_null0"));
		cr_expect_eq(try_open(1, SETTINGS(CUSTOM), &second), -ENODEV);
		til_engine_close(engine);
	}
}

Test(custom, a_gateway_of_zeros_is_no_gateway)
{
	struct til_engine *engine = open_engine(1, SETTINGS(CUSTOM, "gateway", "0.0.0.0"));
	struct til_address address;

	cr_expect_eq(til_engine_reach(engine, "203.0.113.9:4791 host=1", PATIENCE_NS, &address), -ENETUNREACH);
	EXPECT_ERROR_HAS("there is no gateway");
	til_engine_close(engine);
}

Test(custom, a_profile_that_needs_dpdk_started_otherwise_is_refused)
{
	struct til_engine *engine = open_engine(1, SETTINGS("telemetry", "on", "eal-args", "--no-telemetry")), *second;

	cr_expect_eq(try_open(1, SETTINGS(CUSTOM), &second), -EALREADY);
	EXPECT_ERROR_HAS("DPDK starts only once");
	til_engine_close(engine);
}

Test(custom, raw_frames_cross_a_dpdk_port)
{
	struct til_engine *engine = open_engine(1, SETTINGS(CUSTOM, "eal-args", "--no-huge --no-pci --vdev=net_ring0"));

	expect_raw_frame_to_come_back(engine);
	til_engine_close(engine);
}

Test(custom, arguments_that_dpdk_refuses_are_an_error_every_time)
{
	struct til_engine *engine;

	for (int round = 0; round < 2; round++) {
		cr_expect_lt(
		        try_open(1, SETTINGS(CUSTOM, "eal-args", "--no-huge --no-pci --vdev=net_nonsense0"), &engine),
		        0);
		EXPECT_ERROR_HAS("net_nonsense0");
	}
}

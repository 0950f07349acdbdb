/* DPDK starts once in a process, and engines come and go. */
#include "engine/state.h"
#include "support.h"

#define ON_LOOPBACK "profile", "kernel", "interface", "lo"
#define CUSTOM "profile", "custom", "address", "192.0.2.2/24", "eal-args", "--no-huge --no-pci --vdev=net_null0,no-rx=1"

Test(reopen, a_custom_port_serves_one_engine_at_a_time_and_then_the_next)
{
	for (int round = 0; round < 3; round++) {
		struct til_engine *engine = open_engine(1, SETTINGS(CUSTOM)), *second;

		cr_expect(engine->wire_count == 1 && !strcmp(engine->wires[0].name, "net_null0"));
		cr_expect_eq(try_open(1, SETTINGS(CUSTOM), &second), -ENODEV);
		til_engine_close(engine);
	}
}

Test(reopen, a_gateway_of_zeros_is_no_gateway)
{
	struct til_engine *engine = open_engine(1, SETTINGS(CUSTOM, "gateway", "0.0.0.0"));
	struct til_address address;

	cr_expect_eq(til_engine_reach(engine, "203.0.113.9:4791 host=1", PATIENCE_NS, &address), -ENETUNREACH);
	EXPECT_ERROR_HAS("there is no gateway");
	til_engine_close(engine);
}

Test(reopen, a_profile_that_needs_dpdk_started_otherwise_is_refused)
{
	struct til_engine *engine = open_engine(1, NULL), *second;

	cr_expect_eq(try_open(1, SETTINGS(CUSTOM), &second), -EALREADY);
	EXPECT_ERROR_HAS("DPDK starts only once");
	til_engine_close(engine);
}

Test(reopen, a_kernel_port_gives_back_all_that_it_took)
{
	struct til_engine *engine = open_engine(1, NULL), *second;

	til_engine_close(engine);

	unsigned files = count_open_files();

	for (int round = 0; round < 3; round++) {
		int status = try_open(2, SETTINGS(ON_LOOPBACK), &engine);

		if (status == -EPERM)
			cr_skip_test("packet sockets need CAP_NET_RAW");
		cr_assert_eq(status, 0, "%s", til_last_error());
		cr_expect_eq(try_open(1, SETTINGS(ON_LOOPBACK), &second), -EALREADY);
		til_engine_close(engine);
	}
	cr_expect_eq(count_open_files(), files);
	cr_expect_eq(rte_eth_dev_count_avail(), 0);
}

Test(reopen, arguments_that_dpdk_refuses_are_an_error_every_time)
{
	struct til_engine *engine;

	for (int round = 0; round < 2; round++) {
		cr_expect_lt(try_open(1, SETTINGS("eal-args", "--vdev=net_nonsense0"), &engine), 0);
		EXPECT_ERROR_HAS("net_nonsense0");
	}
}

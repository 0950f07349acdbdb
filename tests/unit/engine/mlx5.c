#include "engine/state.h"
#include "recorder.h"
#include "support.h"

#include <criterion/redirect.h>
#include <unistd.h>

/* The address must be one that the kernel has, and every kernel has this one. */
#define ON_CX0 "interface", "cx0", "address", "127.0.0.1/8"
#define FREE_PAGES "devices/system/node/node1/hugepages/hugepages-2048kB/free_hugepages"

static struct til_engine *engine;

static void stage_host(void)
{
	stage_nic("cx0", "0000:3b:00.0", "mlx5_core", 1);
	stage_nic("cx1", "0000:3b:00.1", "mlx5_core", 1);
	stage(FREE_PAGES, "512");
}

static void clean_up(void)
{
	til_engine_close(engine);
	unstage();
}

TestSuite(mlx5, .init = stage_host, .fini = clean_up);

static void expect_call(const char *line)
{
	cr_expect(strstr(recorder.calls, line), "\"%s\" is not among:\n%s", line, recorder.calls);
}

Test(mlx5, the_port_is_isolated_first_keeps_its_mtu_and_gets_a_rule_for_each_lcore)
{
	char expected[1024];

	engine = open_engine(2, SETTINGS(ON_CX0));

	unsigned port = til_engine_address(engine)->udp_port;

	cr_expect_eq(engine->wires[0].link.mtu, 4200, "the largest RoCE packet fits, and no more is used");
	til_engine_close(engine);
	engine = NULL;
	snprintf(expected, sizeof(expected),
	         "probe 0000:3b:00.0,txqs_min_inline=0,sq_db_nc=0,rxq_cqe_comp_en=0\n"
	         "isolate 1\nconfigure 2+2 queues\nrx queue 0\nrx queue 1\ntx queue 0\ntx queue 1\nstart\n"
	         "flow at priority 1: eth / ipv4 to 127.0.0.1/32 / udp from 0/0 to %u/0xffff -> queue 0\n"
	         "flow at priority 0: eth / ipv4 to 127.0.0.1/32 / udp from 0/0x3f to %u/0xffff -> queue 0\n"
	         "flow at priority 0: eth / ipv4 to 127.0.0.1/32 / udp from 1/0x3f to %u/0xffff -> queue 1\n"
	         "stop\nclose\n",
	         port, port, port);
	cr_expect_str_eq(recorder.calls, expected, "the calls were:\n%s", recorder.calls);
	cr_expect_eq(recorder.kernel_mtu, RECORDER_KERNEL_MTU);
	cr_expect(strstr(recorder.eal_arguments, "--in-memory") && strstr(recorder.eal_arguments, "--socket-mem=0,") &&
	                  !strstr(recorder.eal_arguments, "--no-huge"),
	          "hugepages are reserved on the NIC's node: %s", recorder.eal_arguments);
}

Test(mlx5, endpoints_that_share_the_port_each_take_only_their_own_udp_port)
{
	char rule[64];

	engine = open_engine(1, SETTINGS(ON_CX0));

	struct til_engine *second = open_engine(1, SETTINGS(ON_CX0, "tune", "throughput", "vlan", "70"));

	cr_expect_neq(til_engine_address(second)->udp_port, til_engine_address(engine)->udp_port);
	snprintf(rule, sizeof(rule), "udp from 0/0 to %u/0xffff", til_engine_address(second)->udp_port);
	expect_call(rule);
	expect_call("eth / vlan 70/0xfff / ipv4");
	expect_call("probe 0000:3b:00.0,sq_db_nc=1,rxq_cqe_comp_en=1");
	til_engine_close(second);
}

Test(mlx5, an_ipv6_endpoint_gets_an_ipv6_rule)
{
	int status = try_open(1, SETTINGS("interface", "cx0", "address", "::1"), &engine);

	if (status == -EADDRNOTAVAIL || status == -EAFNOSUPPORT)
		cr_skip_test("this kernel has no IPv6 loopback");
	expect_call("eth / ipv6 to ::1 / udp");
}

Test(mlx5, each_failing_call_is_named_and_leaves_nothing_open)
{
	static const char *const failures[][2] = {
	        {"probe", "mlx5_ib"},
	        {"isolate", "cannot isolate"},

	        {"configure", "cannot configure"},
	        {"rx queue 1", "receive queue"},
	        {"tx queue 1", "transmit queue"},
	        {"start", "cannot start"},
	        {"flow", "the hardware refuses"},
	};

	til_engine_close(open_engine(2, SETTINGS(ON_CX0)));

	unsigned files = count_open_files();

	for (size_t i = 0; i < RTE_DIM(failures); i++) {
		recorder.calls[0] = '\0';
		recorder.failing = failures[i][0];
		cr_assert_lt(try_open(2, SETTINGS(ON_CX0), &engine), 0, "%s may fail unnoticed", recorder.failing);
		EXPECT_ERROR_HAS(failures[i][1]);
		EXPECT_ERROR_HAS("cx0");
		cr_expect(i >= 5 || !strstr(recorder.calls, "start"), "it went on after %s", recorder.failing);
		cr_expect_eq(rte_eth_dev_count_avail(), 0);
		cr_expect_eq(count_open_files(), files);
		cr_expect_eq(recorder.kernel_mtu, RECORDER_KERNEL_MTU);
	}
	recorder.failing = NULL;
	engine = open_engine(2, SETTINGS(ON_CX0));
}

Test(mlx5, without_steering_it_hands_frames_off_in_software_and_says_so)
{
	char said[512] = "";

	cr_redirect_stderr();
	recorder.failing = "flow at priority 0";
	engine = open_engine(2, SETTINGS(ON_CX0));
	fclose(stderr);
	cr_assert(fgets(said, sizeof(said), cr_get_redirected_stderr()));
	cr_expect(strstr(said, "software hand-off") && strstr(said, "the hardware refuses"), "it said: %s", said);
}

Test(mlx5, a_host_that_is_not_ready_is_refused_by_name_before_dpdk_starts)
{
	stage_nic("intel0", "0000:5e:00.0", "ice", 0);
	cr_expect_eq(try_open(1, SETTINGS("profile", "mlx5", "interface", "intel0", "address", "127.0.0.1"), &engine),
	             -ENODEV);
	EXPECT_ERROR_HAS("its driver is ice");
	cr_expect_eq(try_open(1, SETTINGS("interface", "cx0"), &engine), -EADDRNOTAVAIL);
	EXPECT_ERROR_HAS("cx0 has no address");
	cr_expect_eq(try_open(1, SETTINGS("interface", "cx0", "address", "192.0.2.201/24"), &engine), -EADDRNOTAVAIL);
	EXPECT_ERROR_HAS("ip address add 192.0.2.201/24 dev cx0");
	cr_expect_eq(try_open(1, SETTINGS(ON_CX0, "mtu", "9001"), &engine), -EINVAL);
	EXPECT_ERROR_HAS("MTU mismatch");

	stage(FREE_PAGES, "0");
	cr_expect_eq(try_open(1, SETTINGS(ON_CX0), &engine), -ENOMEM);
	EXPECT_ERROR_HAS("no hugepages");
	EXPECT_ERROR_HAS("NUMA node 1");
	recorder.lacks_net_raw = true;
	cr_expect_eq(try_open(1, SETTINGS(ON_CX0), &engine), -EPERM);
	EXPECT_ERROR_HAS("needs CAP_NET_RAW");
	cr_expect_str_empty(recorder.eal_arguments);
}

Test(mlx5, the_nics_own_roce_engine_is_in_the_way_of_port_4791_alone)
{
	stage("class/net/cx0/device/infiniband/mlx5_0/ports/1/gid_attrs/types/0", "IB/RoCE v1");
	cr_expect_eq(try_open(1, SETTINGS(ON_CX0), &engine), -EBUSY);
	EXPECT_ERROR_HAS("devlink dev param set pci/0000:3b:00.0 name enable_roce value false");
	engine = open_engine(1, SETTINGS(ON_CX0, "udp-port", "14791"));
}

Test(mlx5, frames_that_a_full_queue_refuses_leave_later_in_order)
{
	engine = open_engine(1, SETTINGS(ON_CX0));

	struct til_lcore *lcore = til_engine_lcore(engine, 0);

	recorder.stalled = true;
	cr_assert(send_numbered(lcore, 0, 0, 1, 42));
	cr_expect_not(send_numbered(lcore, 0, 0, 2, 4000), "no frame is built that cannot leave");
	recorder.stalled = false;
	cr_assert(send_numbered(lcore, 0, 0, 2, 4000));
	cr_assert_eq(recorder.sent_count, 2);
	cr_expect(recorder.sent[0].data[0] == 1 && recorder.sent[1].data[0] == 2);
	cr_expect(recorder.sent[0].length == 60 && recorder.sent[0].data[42] == 0,
	          "a short frame is padded with zeros");
}

Test(mlx5, a_bond_opens_every_member_and_follows_their_carriers)
{
	stage("class/net/team0/bonding/slaves", "cx0 cx1");
	stage("class/net/cx1/operstate", "down");
	engine = open_engine(1, SETTINGS("interface", "team0", "address", "127.0.0.1/8"));
	expect_call("probe 0000:3b:00.0");
	expect_call("probe 0000:3b:00.1");

	struct til_lcore *lcore = til_engine_lcore(engine, 0);

	cr_expect_eq(lcore->wires_up, 1);
	stage("class/net/cx1/operstate", "up");
	UNTIL(lcore->wires_up == 3, usleep(1000) + til_lcore_receive(lcore));
	stage("class/net/cx0/bonding_slave/state", "backup");
	UNTIL(lcore->wires_up == 2, usleep(1000) + til_lcore_receive(lcore));
}

static void send_from(const uint8_t *payload)
{
	struct til_lcore *lcore = til_engine_lcore(engine, 0);
	struct til_frame frame;

	cr_assert_eq(til_raw_claim(lcore, 0, &frame, 1), 1);
	memset(frame.data, 'h', 54);
	memcpy(frame.data + 54, "icrc", 4);
	frame.length = 54;
	frame.external = payload;
	frame.external_length = 4096;
	til_raw_send(lcore, 0, &frame, 1);

	const struct recorded_frame *sent = &recorder.sent[recorder.sent_count - 1];

	cr_expect(sent->length == 54 + 4096 + 4 && sent->data[53] == 'h' && !memcmp(sent->data + 54, payload, 4096) &&
	                  !memcmp(sent->data + 54 + 4096, "icrc", 4),
	          "the frame is headers, payload and ICRC");
}

Test(mlx5, registered_memory_is_sent_in_place_and_stays_mapped_while_a_frame_is_queued)
{
	enum {
		SIZE = 1 << 17
	};
	static _Alignas(1 << 16) uint8_t memory[SIZE];

	for (unsigned i = 0; i < SIZE; i++)
		memory[i] = (uint8_t)(i % 251);
	engine = open_engine(1, SETTINGS(ON_CX0));

	struct til_lcore *lcore = til_engine_lcore(engine, 0);

	recorder.failing = "map";
	cr_expect_eq(til_engine_register_memory(engine, memory, SIZE), -ENOMEM);
	cr_expect_not(zero_copy_reads_in_place(lcore, memory, 4096));
	recorder.failing = NULL;
	cr_assert_eq(til_engine_register_memory(engine, memory, SIZE), 0, "%s", til_last_error());
	cr_expect(zero_copy_reads_in_place(lcore, memory + 100, 4096));
	cr_expect_not(zero_copy_reads_in_place(lcore, memory + SIZE - 100, 4096));

	recorder.keeps_sent = true;
	send_from(memory + 100);
	cr_expect_eq(recorder.sent[0].segments, 3);
	til_engine_deregister_memory(engine, memory);
	cr_expect_null(strstr(recorder.calls, "unmap"), "the device may yet read it");
	cr_expect_eq(til_engine_register_memory(engine, memory, SIZE), -EBUSY);
	send_from(memory + 100);
	cr_expect_eq(recorder.sent[1].segments, 1, "from now on it is copied");

	recorder_free_sent();
	cr_expect_eq(til_engine_register_memory(engine, memory, SIZE), 0, "%s", til_last_error());
	expect_call("unmap 131072 bytes\nmap 131072 bytes");
	til_engine_close(engine);
	engine = NULL;
	expect_call("stop\nunmap 131072 bytes\nclose");
}

#include "engine/engine.h"
#include "port/dpdk/zero_copy.h"
#include "recorder.h"
#include "support.h"

#include <criterion/redirect.h>
#include <unistd.h>

/* The address must be one that the kernel has, and every kernel has this one. */
#define ON_CX0 "profile", "mlx5", "interface", "cx0", "address", "127.0.0.1/8"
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

	cr_expect_eq(engine->ports.ports[0]->can.mtu, 4200, "the largest RoCE packet fits, and no more is used");
	til_engine_close(engine);
	engine = NULL;
	expect_call("probe 0000:3b:00.0,sys_mem_en=1,txqs_min_inline=0,sq_db_nc=0,rxq_cqe_comp_en=0\n"
	            "isolate 1\nconfigure 2+2 queues\nrx queue 0\nrx queue 1\ntx queue 0\ntx queue 1\nstart\nflow");
	for (unsigned bits = 0; bits < TIL_MAX_LCORES; bits++) {
		snprintf(expected, sizeof(expected),
		         "flow at priority 1: eth / ipv4 to 127.0.0.1/32 / udp from %u/0x3f to %u/0xffff -> queue %u\n",
		         bits, port, bits % 2);
		expect_call(expected);
	}
	expect_call("stop\nclose\n");
	cr_expect_eq(recorder.kernel_mtu, RECORDER_KERNEL_MTU);
	cr_expect(strstr(recorder.eal_arguments, "--in-memory") && strstr(recorder.eal_arguments, "--socket-mem=0,") &&
	                  !strstr(recorder.eal_arguments, "--no-huge"),
	          "hugepages are reserved on the NIC's node: %s", recorder.eal_arguments);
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

Test(mlx5, a_port_without_receive_interrupts_starts_all_the_same_and_is_polled)
{
	recorder.lacks_interrupts = true;
	engine = open_engine(1, SETTINGS(ON_CX0));
	expect_call("start\nconfigure");
	cr_expect_not(engine->ports.ports[0]->can.wakes);
}

Test(mlx5, without_steering_it_hands_frames_off_in_software_and_says_so)
{
	char said[512] = "";

	cr_redirect_stderr();
	recorder.failing = "flow at priority 1: eth / ipv4 to 127.0.0.1/32 / udp from 0/0x3f";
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
	cr_expect_eq(try_open(1, SETTINGS("profile", "mlx5", "interface", "cx0"), &engine), -EADDRNOTAVAIL);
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
	cr_expect_eq(try_open(1, SETTINGS(ON_CX0, "udp-port", "4791"), &engine), -EBUSY);
	EXPECT_ERROR_HAS("turn it off with `tillite setup --apply`");
	engine = open_engine(1, SETTINGS(ON_CX0));
	cr_expect_gt(til_engine_address(engine)->udp_port, TIL_ROCE_UDP_PORT);
}

Test(mlx5, auto_takes_a_ready_card_and_otherwise_uses_udp_and_says_why)
{
	char said[1024] = "";

	engine = open_engine(1, SETTINGS(ON_CX0, "profile", "auto"));
	cr_expect_str_eq(engine->profile->name, "mlx5");
	til_engine_close(engine);

	cr_redirect_stderr();
	recorder.lacks_net_raw = true;
	engine = open_engine(1, SETTINGS(ON_CX0, "profile", "auto"));
	fclose(stderr);
	cr_expect_str_eq(engine->profile->name, "udp");
	cr_assert(fgets(said, sizeof(said), cr_get_redirected_stderr()));
	cr_expect(strstr(said, "using the udp profile") && strstr(said, "needs CAP_NET_RAW"), "it said: %s", said);
}

Test(mlx5, auto_does_not_use_udp_with_settings_that_udp_cannot_honour)
{
	recorder.lacks_net_raw = true;
	cr_expect_eq(try_open(1, SETTINGS(ON_CX0, "profile", "auto", "vlan", "70"), &engine), -EPERM);
	EXPECT_ERROR_HAS("needs CAP_NET_RAW");
}

Test(mlx5, udp_leaves_port_4791_to_the_nics_own_roce_engine)
{
	stage("class/net/cx0/device/infiniband/mlx5_0/ports/1/gid_attrs/types/0", "IB/RoCE v1");
	engine = open_engine(1, SETTINGS(ON_CX0, "profile", "udp"));
	cr_expect_str_eq(engine->profile->name, "udp");
	cr_expect_gt(til_engine_address(engine)->udp_port, TIL_ROCE_UDP_PORT);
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
	engine = open_engine(1, SETTINGS(ON_CX0, "interface", "team0"));
	expect_call("probe 0000:3b:00.0");
	expect_call("probe 0000:3b:00.1");

	struct til_lcore *lcore = til_engine_lcore(engine, 0);

	cr_expect_eq(lcore->ports.links_up, 1);
	stage("class/net/cx1/operstate", "up");
	UNTIL(lcore->ports.links_up == 3, usleep(1000) + til_lcore_receive(lcore));
	stage("class/net/cx0/bonding_slave/state", "backup");
	UNTIL(lcore->ports.links_up == 2, usleep(1000) + til_lcore_receive(lcore));
}

Test(mlx5, a_bond_that_the_card_has_joined_is_one_port_with_the_bonds_carrier)
{
	stage("class/net/team0/bonding/slaves", "cx1 cx0");
	stage("class/net/team0/operstate", "up");
	stage("class/net/team0/address", "0c:42:a1:00:00:77");
	stage("class/net/cx0/device/infiniband/mlx5_bond_0/node_type", "1: CA");
	stage("class/net/cx0/operstate", "down");
	stage("class/net/cx0/bonding_slave/state", "backup");
	stage("class/net/cx0/speed", "-1");
	stage("class/net/cx1/speed", "25000");
	recorder.failing = "probe 0000:3b:00.1";
	engine = open_engine(1, SETTINGS(ON_CX0, "interface", "team0"));
	expect_call("probe 0000:3b:00.0");
	cr_expect_eq(engine->network_ports, 1);
	cr_expect_eq(engine->ports.ports[0]->link_options.bits_per_second, 25000000000, "the active member's rate");
	cr_expect_eq(engine->ports.ports[0]->link_options.mac[5], 0x77, "frames come from the bond's address");

	struct til_lcore *lcore = til_engine_lcore(engine, 0);

	cr_expect_eq(lcore->ports.links_up, 1, "the other member carries the traffic");
	stage("class/net/team0/operstate", "down");
	UNTIL(lcore->ports.links_up == 0, usleep(1000) + til_lcore_receive(lcore));
}

Test(mlx5, a_bond_that_the_card_has_joined_has_the_rate_of_all_its_members)
{
	stage("class/net/team0/bonding/slaves", "cx0 cx1");
	stage("class/net/team0/operstate", "up");
	stage("class/net/cx0/device/infiniband/mlx5_bond_0/node_type", "1: CA");
	stage("class/net/cx0/speed", "25000");
	stage("class/net/cx1/speed", "25000");
	engine = open_engine(2, SETTINGS(ON_CX0, "interface", "team0"));
	cr_expect_eq(engine->ports.ports[0]->link_options.bits_per_second, 50000000000);
	expect_call("configure 2+4 queues");
}

Test(mlx5, memory_is_checked_for_every_port_at_its_own_mtu)
{
	stage("class/net/team0/bonding/slaves", "cx0 cx1");
	recorder.lock_limit = 20 << 20; /* A queue's buffers take 12 MiB at MTU 4200, and 24 MiB at 9000. */
	cr_expect_eq(try_open(1, SETTINGS(ON_CX0), &engine), -ENOMEM);
	EXPECT_ERROR_HAS("must lock");
	recorder.lock_limit = 30 << 20;
	cr_expect_eq(try_open(1, SETTINGS(ON_CX0, "interface", "team0"), &engine), -ENOMEM);
	EXPECT_ERROR_HAS("must lock");
	stage(FREE_PAGES, "25");
	cr_expect_eq(try_open(1, SETTINGS(ON_CX0), &engine), -ENOMEM);
	EXPECT_ERROR_HAS("too few hugepages");
	stage(FREE_PAGES, "30");
	engine = open_engine(1, SETTINGS(ON_CX0));
}

#define CUSTOM "profile", "custom", "address", "192.0.2.2/24"

static void stage_pages_on_node_1_alone(const char *cpus_of_0, const char *cpus_of_1)
{
	stage("kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "512");
	stage("devices/system/node/node0/hugepages/hugepages-2048kB/free_hugepages", "0");
	stage("devices/system/node/node0/cpulist", cpus_of_0);
	stage("devices/system/node/node1/cpulist", cpus_of_1);
}

Test(mlx5, custom_devices_are_not_probed_from_a_node_without_hugepages)
{
	static const char *const choices[] = {"",        "-l 3-4",       "-l1023,3",
	                                      "-c 0x18", "--lcores=0@3", "-l 2-3 --main-lcore 3"};

	stage_pages_on_node_1_alone("0-1022", "1023");
	for (size_t i = 0; i < RTE_DIM(choices); i++) {
		cr_expect_eq(try_open(1, SETTINGS(CUSTOM, "eal-args", choices[i]), &engine), -ENOMEM, "%s", choices[i]);
		EXPECT_ERROR_HAS("no hugepages on NUMA node 0");
		EXPECT_ERROR_HAS(i ? "CPU 3 " : "CPU");
	}
	cr_expect_str_empty(recorder.eal_arguments);
}

Test(mlx5, the_custom_profile_starts_dpdk_on_a_node_that_has_hugepages)
{
	char others[16], chosen[16], option[32];
	int last = CPU_SETSIZE - 1;
	cpu_set_t allowed;

	cr_assert_eq(sched_getaffinity(0, sizeof(allowed), &allowed), 0);
	if (CPU_COUNT(&allowed) < 2)
		cr_skip_test("there is only one CPU to choose");
	while (!CPU_ISSET(last, &allowed))
		last--;
	snprintf(others, sizeof(others), "0-%d", last - 1);
	snprintf(chosen, sizeof(chosen), "%d", last);
	snprintf(option, sizeof(option), "--lcores=0@%d ", last);
	stage_pages_on_node_1_alone(others, chosen);
	cr_expect_eq(try_open(1, SETTINGS(CUSTOM), &engine), -ENODEV, "DPDK starts, and has no port");
	cr_expect(strstr(recorder.eal_arguments, option), "%s", recorder.eal_arguments);
}

Test(mlx5, eal_arguments_that_would_end_the_process_are_refused)
{
	static const char *const requests[] = {"-h", "--no-pci --help", "--log-level=help", "--log-level help"};

	for (size_t i = 0; i < RTE_DIM(requests); i++) {
		cr_expect_eq(try_open(1, SETTINGS(CUSTOM, "eal-args", requests[i]), &engine), -EINVAL, "%s",
		             requests[i]);
		EXPECT_ERROR_HAS("end the process");
	}
	cr_expect_str_empty(recorder.eal_arguments);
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
	cr_expect_not(zero_copy_reads_in_place(lcore->ports.queues[0], memory, 4096));
	recorder.failing = NULL;
	cr_assert_eq(til_engine_register_memory(engine, memory, SIZE), 0, "%s", til_last_error());
	cr_expect(zero_copy_reads_in_place(lcore->ports.queues[0], memory + 100, 4096));
	cr_expect_not(zero_copy_reads_in_place(lcore->ports.queues[0], memory + SIZE - 100, 4096));

	recorder.keeps_sent = true;
	send_from(memory + 100);
	cr_expect_eq(recorder.sent[0].segments, 3);
	cr_expect_eq(lcore->ports.queues[0]->tx.bytes, recorder.sent[0].length, "the port counts the ICRC too");
	til_engine_deregister_memory(engine, memory);
	cr_expect_null(strstr(recorder.calls, "unmap"), "the device may yet read it");
	cr_expect_eq(til_engine_register_memory(engine, memory, SIZE), 0, "%s", til_last_error());
	cr_expect_eq(til_engine_register_memory(engine, memory, SIZE), -EBUSY);
	send_from(memory + 100);
	cr_expect_eq(recorder.sent[1].segments, 1, "meanwhile it is copied");

	recorder_free_sent();
	UNTIL(zero_copy_reads_in_place(lcore->ports.queues[0], memory, 4096), usleep(1000));
	expect_call("unmap 131072 bytes\nmap 131072 bytes");
	til_engine_close(engine);
	engine = NULL;
	expect_call("stop\nunmap 131072 bytes\nclose");
}

Test(mlx5, deregistering_a_buffer_smaller_than_a_page_leaves_its_neighbour_registered)
{
	enum {
		PAGES = 1 << 16
	};
	static _Alignas(PAGES) uint8_t memory[2 * PAGES];
	const uint8_t *small = memory + PAGES - 128, *large = small + 64;

	engine = open_engine(1, SETTINGS(ON_CX0));

	struct til_lcore *lcore = til_engine_lcore(engine, 0);

	cr_assert_eq(til_engine_register_memory(engine, small, 64), 0, "%s", til_last_error());
	cr_assert_eq(til_engine_register_memory(engine, large, 64 + PAGES), 0, "%s", til_last_error());
	til_engine_deregister_memory(engine, small);
	cr_expect(zero_copy_reads_in_place(lcore->ports.queues[0], memory + PAGES, 4096));
	til_engine_deregister_memory(engine, large);
	cr_expect_not(zero_copy_reads_in_place(lcore->ports.queues[0], memory + PAGES, 4096));
}

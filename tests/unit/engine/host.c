#include "support.h"

#include <tillite/host.h>

static struct til_settings *settings;
static struct til_interface found = {.size = sizeof(found)};

static void clean_up(void)
{
	til_settings_free(settings);
	unstage();
}

TestSuite(host, .fini = clean_up);

Test(host, a_vlan_on_a_bond_leads_to_the_members_pci_functions)
{
	stage_nic("cx0", "0000:3b:00.0", "mlx5_core", 1);
	stage_nic("cx1", "0000:3b:00.1", "mlx5_core", 1);
	stage("class/net/cx1/bonding_slave/state", "backup");
	stage("class/net/cx1/device/infiniband/mlx5_1/ports/1/gid_attrs/types/0", "IB/RoCE v1");
	stage("class/net/team0/bonding/slaves", "cx0 cx1");
	stage("class/net/team0.70/mtu", "4200");
	stage_link("class/net/team0.70/lower_team0", "class/net/team0");
	settings = settings_with(SETTINGS("interface", "team0.70"));

	cr_assert_eq(til_host_interface(settings, NULL, &found), 0, "%s", til_last_error());
	cr_expect(found.is_bond && found.vlan == 70 && found.mtu == 4200 && found.device_count == 2);
	cr_expect_str_eq(found.devices[1].pci_address, "0000:3b:00.1");
	cr_expect_eq(found.devices[0].numa_node, 1);
	cr_expect_eq(found.devices[0].bits_per_second, 100000000000);
	cr_expect(found.devices[0].up && !found.devices[1].up, "a standby member carries nothing");
	cr_expect(!found.devices[0].roce_enabled && found.devices[1].roce_enabled);
	cr_expect_str_eq(til_host_profile(settings), "mlx5");
}

Test(host, a_hardware_bond_is_known_by_its_single_rdma_device_whatever_that_is_called)
{
	stage_nic("cx0", "0000:3b:00.0", "mlx5_core", 1);
	stage_nic("cx1", "0000:3b:00.1", "mlx5_core", 1);
	stage_nic("cx2", "0000:5e:00.0", "mlx5_core", 1);
	stage("class/net/cx0/device/infiniband/rocep59s0f0/ports/1/gid_attrs/types/0", "IB/RoCE v1");
	stage("class/net/cx2/device/infiniband/rocep94s0f0/node_type", "1: CA");
	stage("class/net/team0/bonding/slaves", "cx1 cx0 cx2");
	settings = settings_with(SETTINGS("interface", "team0"));

	cr_assert_eq(til_host_interface(settings, NULL, &found), 0, "%s", til_last_error());
	cr_expect_eq(til_host_bond_owner(settings, &found, &found.devices[0]), &found.devices[1]);
	cr_expect_eq(til_host_bond_owner(settings, &found, &found.devices[1]), &found.devices[1]);
	cr_expect_null(til_host_bond_owner(settings, &found, &found.devices[2]), "it is alone on its card");
	cr_expect(found.devices[0].roce_enabled && !found.devices[2].roce_enabled);

	stage("class/net/cx1/device/infiniband/rocep59s0f1/node_type", "1: CA");
	cr_expect_null(til_host_bond_owner(settings, &found, &found.devices[0]), "the kernel bonds them, not the card");
}

Test(host, the_profile_follows_from_the_interface)
{
	stage_nic("intel0", "0000:5e:00.0", "ice", 0);
	settings = settings_with(NULL);
	cr_expect_str_eq(til_host_profile(settings), "local");
	til_settings_set(settings, "interface", "lo");
	cr_expect_str_eq(til_host_profile(settings), "local");
	til_settings_set(settings, "interface", "intel0");
	cr_expect_str_eq(til_host_profile(settings), "udp");
	til_settings_set(settings, "address", "127.0.0.1");
	cr_expect_str_eq(til_host_profile(settings), "udp", "the kernel has that address");
	til_settings_set(settings, "profile", "custom");
	cr_expect_str_eq(til_host_profile(settings), "custom");
}

Test(host, what_the_kernel_cannot_route_keeps_the_kernel_profile_and_is_refused_by_udp)
{
	static const char *const cases[][2] = {{"address", "192.0.2.201/24"},
	                                       {"vlan", "70"},
	                                       {"gateway", "192.0.2.254"},
	                                       {"interface", "intel0,intel1"}};
	struct til_engine *engine;

	stage_nic("intel0", "0000:5e:00.0", "ice", 0);
	stage_nic("intel1", "0000:5e:00.1", "ice", 0);
	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
		til_settings_free(settings);
		settings = settings_with(SETTINGS("interface", "intel0", cases[i][0], cases[i][1]));
		cr_expect_str_eq(til_host_profile(settings), "kernel", "with `%s`", cases[i][0]);
		cr_expect_eq(try_open(1,
		                      SETTINGS("profile", "udp", "interface", "intel0", "address", "127.0.0.1",
		                               cases[i][0], cases[i][1]),
		                      &engine),
		             -EINVAL);
		EXPECT_ERROR_HAS("set `profile` to kernel");
	}
}

Test(host, an_unknown_interface_is_refused_with_those_that_exist)
{
	cr_expect_eq(til_host_interface(NULL, "nowhere0", &found), -ENODEV);
	EXPECT_ERROR_HAS("nowhere0");
	EXPECT_ERROR_HAS("one of lo");
}

Test(host, isolated_cores_near_the_nic_come_first_unless_cores_are_given)
{
	uint16_t cores[TIL_MAX_CPUS];

	stage("devices/system/cpu/isolated", "2-3,10,12");
	stage("devices/system/node/node0/cpulist", "0-7");
	stage("devices/system/node/node1/cpulist", "8-15");
	settings = settings_with(NULL);
	cr_assert_eq(til_host_cores(settings, 1, cores), 4);
	cr_expect_arr_eq(cores, ((uint16_t[]){10, 12, 2, 3}), 4 * sizeof(*cores));
	cr_expect(til_host_core_node(settings, 12) == 1 && til_host_core_node(settings, 16) == -1);
	til_settings_set(settings, "cores", "5-6");
	cr_assert_eq(til_host_cores(settings, 1, cores), 2);
	cr_expect_eq(cores[0], 5);
}

Test(host, free_hugepages_of_all_sizes_add_up_per_node)
{
	stage("devices/system/node/node0/hugepages/hugepages-2048kB/free_hugepages", "0");
	stage("devices/system/node/node1/hugepages/hugepages-2048kB/free_hugepages", "3");
	stage("devices/system/node/node1/hugepages/hugepages-1048576kB/free_hugepages", "1");
	stage("kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "3");
	settings = settings_with(NULL);
	cr_expect_eq(til_host_free_hugepages(settings, 0), 0);
	cr_expect_eq(til_host_free_hugepages(settings, 1), 1030u << 20);
	cr_expect_eq(til_host_free_hugepages(settings, -1), 6u << 20);
}

#include "doctor/checks.h"
#include "doctor/plan.h"

#include <glob.h>
#include <inttypes.h>
#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
	FULL_MTU = 4200,
	LEAST_HUGEPAGE_BYTES = 64 << 20
};

struct visit {
	struct machine *machine;
	struct findings *findings;
	const char *profile;
	bool mlx5;
	bool production;
	char setup[512]; /* The command that prepares this host. */
};

static void check_link(const struct visit *visit, const struct til_interface *interface)
{
	const char *name = shell_word(interface->name);

	if (interface->up)
		report(visit->findings, "interface", VERDICT_OK,
		       text_of("%s is up%s%s", name, interface->vlan ? text_of(", on VLAN %u", interface->vlan) : "",
		               interface->is_bond ? text_of(", a bond of %u", interface->device_count) : ""),
		       NULL);
	else
		report(visit->findings, "interface",
		       visit->machine->interface_count > 1 ? VERDICT_WARNING : VERDICT_FAILED,
		       text_of("%s is down or has no carrier", name),
		       text_of("sudo ip link set %s up, and check the cable", name));
	for (unsigned i = 0; interface->is_bond && i < interface->device_count; i++)
		if (!interface->devices[i].up)
			report(visit->findings, "interface", VERDICT_WARNING,
			       text_of("%s, a member of %s, is down", interface->devices[i].name, name),
			       text_of("sudo ip link set %s up, and check the cable",
			               shell_word(interface->devices[i].name)));
	if (til_settings_number(visit->machine->settings, "mtu") > interface->mtu)
		report(visit->findings, "mtu", VERDICT_FAILED,
		       text_of("%s asks for an MTU of %s, but that of %s is %u",
		               til_settings_place(visit->machine->settings, "mtu"),
		               til_settings_text(visit->machine->settings, "mtu"), name, interface->mtu),
		       text_of("sudo ip link set %s mtu %s", name, til_settings_text(visit->machine->settings, "mtu")));
	else if (interface->mtu < FULL_MTU)
		report(visit->findings, "mtu", visit->production ? VERDICT_WARNING : VERDICT_NOTE,
		       text_of("the MTU of %s is %u, too small for 4096-byte payloads", name, interface->mtu),
		       text_of("sudo ip link set %s mtu %d, on every host, once the switches allow it", name,
		               FULL_MTU));
	else
		report(visit->findings, "mtu", VERDICT_OK, text_of("%u on %s", interface->mtu, name), NULL);
}

static void check_address(const struct visit *visit)
{
	const struct til_interface *interface = &visit->machine->interfaces[0];
	const struct til_settings *settings = visit->machine->settings;

	if (til_settings_given(settings, "address"))
		report(visit->findings, "address", VERDICT_OK,
		       text_of("%s, from %s", til_settings_text(settings, "address"),
		               til_settings_place(settings, "address")),
		       NULL);
	else if (interface->has_address)
		report(visit->findings, "address", VERDICT_OK,
		       text_of("%s, from %s", ip_text(&interface->address), interface->name), NULL);
	else
		report(visit->findings, "address", VERDICT_FAILED, text_of("%s has no IP address", interface->name),
		       text_of("sudo ip address add IP/PREFIX dev %s, or set TILLITE_ADDRESS",
		               shell_word(interface->name)));
}

static bool is_capable(unsigned capability)
{
	struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct sets[2] = {0};

	return syscall(SYS_capget, &header, sets) == 0 && (sets[0].effective & 1u << capability);
}

static void check_capabilities(const struct visit *visit)
{
	bool lacks_raw = !is_capable(CAP_NET_RAW), lacks_admin = visit->mlx5 && !is_capable(CAP_NET_ADMIN);

	if (!lacks_raw && !lacks_admin) {
		report(visit->findings, "capabilities", VERDICT_OK,
		       visit->mlx5 ? "CAP_NET_RAW and CAP_NET_ADMIN" : "CAP_NET_RAW", NULL);
		return;
	}
	report(visit->findings, "capabilities", VERDICT_FAILED,
	       text_of("the %s profile needs %s%s%s, which this process lacks", visit->profile,
	               lacks_raw ? "CAP_NET_RAW" : "", lacks_raw && lacks_admin ? " and " : "",
	               lacks_admin ? "CAP_NET_ADMIN" : ""),
	       text_of("sudo setcap %s+ep PROGRAM, or start it with tillite-launch or the systemd unit",
	               visit->mlx5 ? "cap_net_raw,cap_net_admin" : "cap_net_raw"));
}

static void check_verbs_device(const struct visit *visit, const struct til_device *device)
{
	const struct machine *machine = visit->machine;
	glob_t found;

	if (glob(text_of("%s/class/net/%s/device/infiniband_verbs/uverbs*", machine->sysfs, device->name), 0, NULL,
	         &found)) {
		report(visit->findings, "driver", VERDICT_FAILED,
		       text_of("%s has no verbs device, which DPDK drives it through", device->name),
		       "sudo modprobe -a mlx5_ib ib_uverbs");
		return;
	}
	const char *node = text_of("%s/dev/infiniband/%s", machine->root, strrchr(found.gl_pathv[0], '/') + 1);

	if (access(node, R_OK | W_OK) != 0)
		report(visit->findings, "driver", VERDICT_FAILED, text_of("cannot open %s", node),
		       "sudo apt install rdma-core, whose rules make it; give a container --device /dev/infiniband");
	else
		report(visit->findings, "driver", VERDICT_OK,
		       text_of("%s is %s at %s, with %s", device->name, device->driver, device->pci_address, node),
		       NULL);
	globfree(&found);
}

static void check_slot(const struct visit *visit, const struct til_device *device)
{
	const char *folder = text_of("%s/class/net/%s/device", visit->machine->sysfs, device->name);
	long long lanes = read_number(text_of("%s/current_link_width", folder));
	long long most = read_number(text_of("%s/max_link_width", folder));

	if (lanes > 0 && lanes < most)
		report(visit->findings, "pcie", VERDICT_WARNING,
		       text_of("%s runs on %lld of its %lld lanes", device->name, lanes, most),
		       "move the card to a wider slot");
}

static void check_mlx5_device(const struct visit *visit, const struct til_device *device)
{
	int64_t port = til_settings_number(visit->machine->settings, "udp-port");

	if (!device_is_mlx5(device)) {
		report(visit->findings, "driver", VERDICT_FAILED,
		       text_of("%s is not an mlx5 card: its driver is %s", device->name,
		               device->driver[0] ? device->driver : "virtual"),
		       "name the ConnectX interface in TILLITE_INTERFACE, or set TILLITE_PROFILE=kernel");
		return;
	}
	check_verbs_device(visit, device);
	check_slot(visit, device);
	if (!device->roce_enabled)
		report(visit->findings, "roce", VERDICT_OK, text_of("the RoCE engine of %s is off", device->name),
		       NULL);
	else if (port && port != TIL_ROCE_UDP_PORT)
		report(visit->findings, "roce", VERDICT_OK,
		       text_of("the RoCE engine of %s is on, and leaves UDP port %" PRId64 " alone", device->name,
		               port),
		       NULL);
	else
		report(visit->findings, "roce", VERDICT_FAILED,
		       text_of("RoCE is left on in %s, so the NIC itself takes UDP port 4791", device->name),
		       text_of("sudo devlink dev param set pci/%s name enable_roce value false cmode driverinit && "
		               "sudo devlink dev reload pci/%s",
		               device->pci_address, device->pci_address));
}

static void check_hugepages(const struct visit *visit)
{
	const struct machine *machine = visit->machine;
	uint64_t near = til_host_free_hugepages(machine->settings, machine->nic_node);
	uint64_t anywhere = til_host_free_hugepages(machine->settings, -1);
	uint64_t asked = (uint64_t)til_settings_number(machine->settings, "memory");
	uint64_t needed = asked ? asked : LEAST_HUGEPAGE_BYTES;
	const char *where = machine->nic_node < 0 ? "" : text_of(" on NUMA node %d, the NIC's", machine->nic_node);

	if (near >= needed)
		report(visit->findings, "hugepages", VERDICT_OK, text_of("%" PRIu64 " MiB free%s", near >> 20, where),
		       NULL);
	else if (!near)
		report(visit->findings, "hugepages", anywhere >= needed ? VERDICT_WARNING : VERDICT_FAILED,
		       text_of("no hugepages are free%s", where), visit->setup);
	else
		report(visit->findings, "hugepages", anywhere >= needed ? VERDICT_WARNING : VERDICT_FAILED,
		       text_of("only %" PRIu64 " MiB of hugepages are free%s; a process needs %" PRIu64, near >> 20,
		               where, needed >> 20),
		       text_of("%s --hugepages SIZE", visit->setup));
}

static void check_memlock(const struct visit *visit)
{
	struct rlimit limit = {0};

	getrlimit(RLIMIT_MEMLOCK, &limit);
	if (limit.rlim_cur == RLIM_INFINITY || is_capable(CAP_IPC_LOCK))
		report(visit->findings, "memory lock", VERDICT_OK, "unlimited", NULL);
	else
		report(visit->findings, "memory lock",
		       limit.rlim_cur < LEAST_HUGEPAGE_BYTES ? VERDICT_FAILED : VERDICT_WARNING,
		       text_of("the limit is %llu KiB, and the NIC locks every buffer and registered tensor",
		               (unsigned long long)limit.rlim_cur >> 10),
		       text_of("%s, then log in again", visit->setup));
}

static void check_numa(const struct visit *visit, const cpu_set_t *cores)
{
	int node = visit->machine->nic_node;
	cpu_set_t near = machine_cpus(visit->machine, text_of("node/node%d/cpulist", node));
	cpu_set_t far = cpus_without(cores, &near);

	if (!CPU_COUNT(&near))
		report(visit->findings, "numa", VERDICT_SKIPPED, "the NIC belongs to no NUMA node", NULL);
	else if (!CPU_COUNT(&far))
		report(visit->findings, "numa", VERDICT_OK, text_of("the cores and the NIC are on NUMA node %d", node),
		       NULL);
	else
		report(visit->findings, "numa", VERDICT_WARNING,
		       text_of("CPUs %s are on the wrong NUMA node: the NIC is on node %d", cpu_list(&far), node),
		       til_settings_given(visit->machine->settings, "cores")
		               ? text_of("choose among CPUs %s in %s", cpu_list(&near),
		                         til_settings_place(visit->machine->settings, "cores"))
		               : text_of("%s, then reboot", visit->setup));
}

/* The cores that a server would take now, which may not be those that set-up would choose. */
static void check_cores(const struct visit *visit)
{
	const struct til_settings *settings = visit->machine->settings;
	cpu_set_t isolated = machine_cpus(visit->machine, "cpu/isolated"), cores;
	uint16_t order[TIL_MAX_CPUS];
	int count = til_host_cores(settings, visit->machine->nic_node, order);
	int lcores = (int)til_settings_number(settings, "lcores");

	CPU_ZERO(&cores);
	for (int i = 0; i < count && (i < lcores || til_settings_given(settings, "cores")); i++)
		CPU_SET(order[i], &cores);
	cpu_set_t shared = cpus_without(&cores, &isolated);

	if (count < lcores)
		report(visit->findings, "isolation", VERDICT_WARNING,
		       text_of("there are %d isolated or listed cores for %d lcores", count, lcores),
		       text_of("%s --lcores %d, then reboot", visit->setup, lcores));
	else if (CPU_COUNT(&shared))
		report(visit->findings, "isolation", VERDICT_WARNING,
		       text_of("CPUs %s are not isolated", cpu_list(&shared)),
		       text_of("%s --cores %s, then reboot", visit->setup, cpu_list(&cores)));
	else
		report(visit->findings, "isolation", VERDICT_OK,
		       text_of("lcores run on isolated CPUs %s", cpu_list(&cores)), NULL);
	if (count > 0)
		check_numa(visit, &cores);
}

/* A topic is in order when set-up would leave it alone. */
static void check_plan(const struct visit *visit, const char *check, planner_fn *planner, const char *when_well)
{
	struct plan plan = {visit->machine, &(struct wishes){0}, json_array()};

	planner(&plan);
	size_t count = json_array_size(plan.changes);

	if (count)
		report(visit->findings, check, VERDICT_WARNING,
		       text_of("still to do: %s%s",
		               json_string_value(json_object_get(json_array_get(plan.changes, 0), "why")),
		               count > 1 ? text_of(", and %zu more", count - 1) : ""),
		       visit->setup);
	else
		report(visit->findings, check, plan.note[0] ? VERDICT_SKIPPED : VERDICT_OK,
		       plan.note[0] ? plan.note : when_well, NULL);
	json_decref(plan.changes);
}

static void check_tuning(const struct visit *visit)
{
	if (machine_choose_cores(visit->machine)) {
		report(visit->findings, "cores", VERDICT_FAILED, til_last_error(), "list only CPUs that `lscpu` shows");
		return;
	}
	check_hugepages(visit);
	check_memlock(visit);
	check_cores(visit);
	check_plan(visit, "interrupts", plan_irqs, "none of the NIC's may land on the lcores' CPUs");
	check_plan(visit, "governor", plan_governor, "the lcores' CPUs do not slow down");
	if (visit->mlx5)
		check_plan(visit, "dscp and ecn", plan_priorities,
		           "data and congestion notifications have their priorities");
}

void check_host(struct machine *machine, struct findings *findings)
{
	struct visit visit = {machine, findings, til_host_profile(machine->settings)};
	const char *names = til_settings_text(machine->settings, "interface");
	bool custom = !strcmp(visit.profile, "custom");

	visit.mlx5 = !strcmp(visit.profile, "mlx5");
	visit.production =
	        visit.mlx5 || (custom && !strstr(til_settings_text(machine->settings, "eal-args"), "--no-huge"));
	snprintf(visit.setup, sizeof(visit.setup), "sudo tillite setup %s %s --apply",
	         *names ? "--interface" : "--bind", *names ? shell_word(names) : "PCI");
	report(findings, "profile", VERDICT_OK, visit.profile, NULL);
	if (!strcmp(visit.profile, "local"))
		return;
	if (machine_find_interfaces(machine)) {
		report_failure(findings, "interface", til_last_error());
		return;
	}
	for (unsigned i = 0; i < machine->interface_count; i++)
		check_link(&visit, &machine->interfaces[i]);
	if (machine->interface_count)
		check_address(&visit);
	if (!custom)
		check_capabilities(&visit);
	for (unsigned i = 0; visit.mlx5 && i < machine->device_count; i++)
		check_mlx5_device(&visit, &machine->devices[i]);
	if (visit.production)
		check_tuning(&visit);
}

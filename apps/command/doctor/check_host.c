#include "doctor/checks.h"
#include "doctor/plan.h"

#include <fnmatch.h>
#include <glob.h>
#include <inttypes.h>
#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	FULL_MTU = 4200
};

static void check_link(const struct host_check *host, const struct til_interface *interface)
{
	const char *name = shell_word(interface->name);

	if (interface->up)
		report(host->findings, "interface", VERDICT_OK,
		       text_of("%s is up%s%s", name, interface->vlan ? text_of(", on VLAN %u", interface->vlan) : "",
		               interface->is_bond ? text_of(", a bond of %u", interface->device_count) : ""),
		       NULL);
	else
		report(host->findings, "interface",
		       host->machine->interface_count > 1 ? VERDICT_WARNING : VERDICT_FAILED,
		       text_of("%s is down or has no carrier", name),
		       text_of("sudo ip link set %s up, and check the cable", name));
	for (unsigned i = 0; interface->is_bond && i < interface->device_count; i++)
		if (!interface->devices[i].up)
			report(host->findings, "interface", VERDICT_WARNING,
			       text_of("%s, a member of %s, is down", interface->devices[i].name, name),
			       text_of("sudo ip link set %s up, and check the cable",
			               shell_word(interface->devices[i].name)));
	if (til_settings_number(host->machine->settings, "mtu") > interface->mtu)
		report(host->findings, "mtu", VERDICT_FAILED,
		       text_of("%s asks for an MTU of %s, but that of %s is %u",
		               til_settings_place(host->machine->settings, "mtu"),
		               til_settings_text(host->machine->settings, "mtu"), name, interface->mtu),
		       text_of("sudo ip link set %s mtu %s", name, til_settings_text(host->machine->settings, "mtu")));
	else if (interface->mtu < FULL_MTU)
		report(host->findings, "mtu", host->production ? VERDICT_WARNING : VERDICT_NOTE,
		       text_of("the MTU of %s is %u, too small for 4096-byte payloads", name, interface->mtu),
		       text_of("sudo ip link set %s mtu %d, on every host, once the switches allow it", name,
		               FULL_MTU));
	else
		report(host->findings, "mtu", VERDICT_OK, text_of("%u on %s", interface->mtu, name), NULL);
}

static void check_address(const struct host_check *host)
{
	const struct til_interface *interface = &host->machine->interfaces[0];
	const struct til_settings *settings = host->machine->settings;

	if (til_settings_given(settings, "address"))
		report(host->findings, "address", VERDICT_OK,
		       text_of("%s, from %s", til_settings_text(settings, "address"),
		               til_settings_place(settings, "address")),
		       NULL);
	else if (interface->has_address)
		report(host->findings, "address", VERDICT_OK,
		       text_of("%s, from %s", ip_text(&interface->address), interface->name), NULL);
	else
		report(host->findings, "address", VERDICT_FAILED, text_of("%s has no IP address", interface->name),
		       text_of("sudo ip address add IP/PREFIX dev %s, or set TILLITE_ADDRESS",
		               shell_word(interface->name)));
}

static void check_capabilities(const struct host_check *host)
{
	bool lacks_raw = !is_capable(CAP_NET_RAW), lacks_admin = host->mlx5 && !is_capable(CAP_NET_ADMIN);

	if (!lacks_raw && !lacks_admin) {
		report(host->findings, "capabilities", VERDICT_OK,
		       host->mlx5 ? "CAP_NET_RAW and CAP_NET_ADMIN" : "CAP_NET_RAW", NULL);
		return;
	}
	report(host->findings, "capabilities", VERDICT_FAILED,
	       text_of("the %s profile needs %s%s%s, which this process lacks", host->profile,
	               lacks_raw ? "CAP_NET_RAW" : "", lacks_raw && lacks_admin ? " and " : "",
	               lacks_admin ? "CAP_NET_ADMIN" : ""),
	       text_of("sudo setcap %s+ep PROGRAM, or start it with tillite-launch or the systemd unit",
	               host->mlx5 ? "cap_net_raw,cap_net_admin" : "cap_net_raw"));
}

static void check_verbs_device(const struct host_check *host, const struct til_device *device)
{
	const struct machine *machine = host->machine;
	glob_t found;

	if (glob(text_of("%s/class/net/%s/device/infiniband_verbs/uverbs*", machine->sysfs, device->name), 0, NULL,
	         &found)) {
		if (machine_bond_owner(machine, device))
			report(host->findings, "driver", VERDICT_OK, text_of("%s is bonded in the card", device->name),
			       NULL);
		else
			report(host->findings, "driver", VERDICT_FAILED,
			       text_of("%s has no verbs device, which DPDK drives it through", device->name),
			       "sudo modprobe -a mlx5_ib ib_uverbs");
		return;
	}
	const char *node = text_of("%s/dev/infiniband/%s", machine->root, strrchr(found.gl_pathv[0], '/') + 1);

	if (access(node, R_OK | W_OK) != 0)
		report(host->findings, "driver", VERDICT_FAILED, text_of("cannot open %s", node),
		       "sudo apt install rdma-core, whose rules make it; give a container --device /dev/infiniband");
	else
		report(host->findings, "driver", VERDICT_OK,
		       text_of("%s is %s at %s, with %s", device->name, device->driver, device->pci_address, node),
		       NULL);
	globfree(&found);
}

static void check_slot(const struct host_check *host, const struct til_device *device)
{
	const char *folder = text_of("%s/class/net/%s/device", host->machine->sysfs, device->name);
	long long lanes = read_number(text_of("%s/current_link_width", folder));
	long long most = read_number(text_of("%s/max_link_width", folder));

	if (lanes > 0 && lanes < most)
		report(host->findings, "pcie", VERDICT_WARNING,
		       text_of("%s runs on %lld of its %lld lanes", device->name, lanes, most),
		       "move the card to a wider slot");
}

static void check_mlx5_device(const struct host_check *host, const struct til_device *device)
{
	int64_t port = til_settings_number(host->machine->settings, "udp-port");

	if (!device_is_mlx5(device)) {
		report(host->findings, "driver", VERDICT_FAILED,
		       text_of("%s is not an mlx5 card: its driver is %s", device->name,
		               device->driver[0] ? device->driver : "virtual"),
		       "name a ConnectX port or virtual function, not a macvlan or a subfunction, in "
		       "TILLITE_INTERFACE, or set TILLITE_PROFILE=udp");
		return;
	}
	check_verbs_device(host, device);
	check_slot(host, device);
	if (has_renamed_bond(host->machine, device))
		report(host->findings, "bond name", VERDICT_WARNING,
		       text_of("%s is bonded in the card, but udev has renamed its RDMA device, so DPDK before 23.11.7 "
		               "does not see the bond",
		               device->name),
		       text_of("%s, then reboot", host->setup));

	const char *cure = text_of("%s%s", host->setup, machine_bond_of(host->machine, device) ? ", then reboot" : "");

	if (!device->roce_enabled)
		report(host->findings, "roce", VERDICT_OK, text_of("the RoCE engine of %s is off", device->name), NULL);
	else if (!port)
		report(host->findings, "roce", VERDICT_NOTE,
		       text_of("the RoCE engine of %s is on, so tillite takes UDP ports from 4792, which workers on "
		               "the "
		               "verbs transport cannot reach",
		               device->name),
		       cure);
	else if (port != TIL_ROCE_UDP_PORT)
		report(host->findings, "roce", VERDICT_OK,
		       text_of("the RoCE engine of %s is on, and leaves UDP port %" PRId64 " alone", device->name,
		               port),
		       NULL);
	else
		report(host->findings, "roce", VERDICT_FAILED,
		       text_of("RoCE is left on in %s, so the NIC itself takes UDP port 4791", device->name),
		       text_of("leave udp-port unset, or %s", cure));
}

static bool has_kernel_driver(const struct machine *machine, const char *pci_address)
{
	char link[PATH_MAX] = "";

	if (readlink(text_of("%s/bus/pci/devices/%s/driver", machine->sysfs, pci_address), link, sizeof(link) - 1) < 0)
		return true;
	return !strstr(basename(link), "vfio") && !strstr(basename(link), "uio") && !strstr(basename(link), "mlx");
}

/* The custom profile's cards are the PCI addresses among its EAL arguments. */
static int find_named_devices(struct machine *machine)
{
	char arguments[CPU_LIST_MAX], *rest = NULL;
	bool allowed = false;
	int error = 0;

	snprintf(arguments, sizeof(arguments), "%s", til_settings_text(machine->settings, "eal-args"));
	for (char *word = strtok_r(arguments, " =", &rest); word && !error; word = strtok_r(NULL, " =", &rest)) {
		word[strcspn(word, ",")] = '\0';
		if (allowed && !fnmatch("*[0-9a-fA-F]:[0-9a-fA-F][0-9a-fA-F].[0-7]", word, 0))
			error = machine_add_pci_device(machine, word);
		allowed = !strcmp(word, "-a") || !strcmp(word, "--allow");
	}
	return error;
}

static void check_bindings(const struct host_check *host)
{
	for (unsigned i = 0; i < host->machine->device_count; i++) {
		const char *pci_address = host->machine->devices[i].pci_address;

		if (has_kernel_driver(host->machine, pci_address))
			report(host->findings, "driver", VERDICT_FAILED,
			       text_of("%s is not bound to a driver that lends it to DPDK", pci_address), host->setup);
		else
			report(host->findings, "driver", VERDICT_OK, text_of("DPDK can take %s", pci_address), NULL);
	}
}

/* The `tillite setup` command to suggest. It repeats the settings as flags, because sudo drops TILLITE_* variables. */
static void write_setup_command(struct host_check *host)
{
	static const char *const repeated[] = {"interface", "cores", "lcores", "udp-port", "dscp"};
	const struct machine *machine = host->machine;
	const char *command = "sudo tillite setup";

	for (unsigned i = 0; !machine->interface_count && i < machine->device_count; i++)
		command = text_of("%s%s%s", command, i ? "," : " --bind ", machine->devices[i].pci_address);
	for (size_t i = 0; i < sizeof(repeated) / sizeof(repeated[0]); i++)
		if (til_settings_given(machine->settings, repeated[i]))
			command = text_of("%s --%s %s", command, repeated[i],
			                  shell_word(til_settings_text(machine->settings, repeated[i])));
	snprintf(host->setup, sizeof(host->setup), "%s --apply", command);
}

static void check_privileged_port(const struct host_check *host)
{
	if (!strcmp(host->profile, "custom"))
		check_bindings(host);
	else
		check_capabilities(host);
	for (unsigned i = 0; host->mlx5 && i < host->machine->device_count; i++)
		check_mlx5_device(host, &host->machine->devices[i]);
	if (host->production)
		check_tuning(host);
}

/* Some of what mlx5 needs, such as DPDK itself, shows only when its port is opened. */
static void check_mlx5_or_fall_back(const struct host_check *host, struct til_settings *settings)
{
	struct findings *findings = host->findings;
	struct til_engine_options options = {.size = sizeof(options), .settings = settings, .name = "doctor"};
	struct til_engine *engine;

	findings->has_fallback = true;
	check_privileged_port(host);
	til_settings_set(settings, "profile", "mlx5");
	if (!*findings->fallback_cause && findings->worst != VERDICT_FAILED && !host->machine->root[0]) {
		if (til_engine_open(&options, &engine))
			report_failure(findings, "mlx5 port", til_last_error());
		else
			til_engine_close(engine);
	}
	findings->has_fallback = false;
	if (!*findings->fallback_cause)
		return;
	report(findings, "fallback", VERDICT_WARNING,
	       text_of("the udp profile will be used, which is slower than mlx5, because %s", findings->fallback_cause),
	       "cure the warnings above, or set TILLITE_PROFILE=udp to accept it");
	til_settings_set(settings, "profile", "udp");
	check_sockets(host);
}

void check_host(struct machine *machine, struct til_settings *settings, struct findings *findings)
{
	struct host_check host = {machine, findings, til_host_profile(machine->settings)};
	bool custom = !strcmp(host.profile, "custom");

	report(findings, "profile", VERDICT_OK, host.profile, NULL);
	if (!strcmp(host.profile, "local"))
		return;
	if (custom ? find_named_devices(machine) : machine_find_interfaces(machine)) {
		report_failure(findings, custom ? "driver" : "interface", til_last_error());
		return;
	}
	host.mlx5 = !strcmp(host.profile, "mlx5");
	host.production = machine->device_count && (custom || (host.mlx5 && device_is_mlx5(machine->devices)));
	write_setup_command(&host);
	for (unsigned i = 0; i < machine->interface_count; i++)
		check_link(&host, &machine->interfaces[i]);
	if (machine->interface_count)
		check_address(&host);
	if (!strcmp(host.profile, "udp"))
		check_sockets(&host);
	else if (host.mlx5 && !strcmp(til_settings_text(settings, "profile"), "auto") &&
	         til_host_kernel_can_route(settings))
		check_mlx5_or_fall_back(&host, settings);
	else
		check_privileged_port(&host);
}

/* The card's own RDMA device: its RoCE switch, and its name in a hardware bond. */
#include "doctor/plan.h"

#include <ctype.h>
#include <errno.h>
#include <glob.h>
#include <string.h>
#include <unistd.h>

#define ROCE_UNIT "tillite-roce.service"
#define NAMING_RULES "udev/rules.d/60-rdma-persistent-naming.rules"

/* It takes the place of rdma-core's file, since no other rule can stop that one's program from running. */
static const char naming_rules[] =
        "# Written by `tillite setup`. DPDK knows a hardware bond by the name of its RDMA device.\n"
        "ACTION==\"add\", SUBSYSTEM==\"infiniband\", KERNEL==\"mlx5_bond_*\", PROGRAM=\"rdma_rename %k NAME_KERNEL\"\n"
        "ACTION==\"add\", SUBSYSTEM==\"infiniband\", KERNEL!=\"mlx5_bond_*\", PROGRAM=\"rdma_rename %k NAME_FALLBACK\"";

static json_t *switch_roce(const char *device, const char *value)
{
	return ACTIONS(ACTION("run", "devlink", "dev", "param", "set", device, "name", "enable_roce", "value", value,
	                      "cmode", "driverinit"),
	               ACTION("run", "devlink", "dev", "reload", device));
}

/* A virtual function may not exist until the network is configured. */
static bool can_switch_at_boot(const struct machine *machine, const struct til_device *device)
{
	return device_is_mlx5(device) &&
	       access(text_of("%s/bus/pci/devices/%s/physfn", machine->sysfs, device->pci_address), F_OK) != 0;
}

static const char *device_unit(const char *interface)
{
	char escaped[4 * TIL_INTERFACE_NAME_MAX] = "";

	for (size_t used = 0; *interface; interface++)
		used += (size_t)snprintf(escaped + used, sizeof(escaped) - used,
		                         isalnum((unsigned char)*interface) || strchr(":_.", *interface) ? "%c"
		                                                                                         : "\\x%02x",
		                         (unsigned char)*interface);
	return text_of("sys-subsystem-net-devices-%s.device", escaped);
}

/*
 * The switch does not outlast a boot. It is thrown before the network is configured, as the reload makes the interface
 * anew. Every function is switched, since the card bonds them in hardware only if they agree.
 */
static int plan_roce_at_boot(struct plan *plan)
{
	const struct machine *machine = plan->machine;
	const char *devices = "", *commands = "";
	bool needed = has_unit(machine, ROCE_UNIT);

	for (const struct til_device *device = machine->devices; device < machine->devices + machine->device_count;
	     device++) {
		if (!can_switch_at_boot(machine, device))
			continue;
		needed |= device->roce_enabled;
		devices = text_of("%s%s%s", devices, *devices ? " " : "", device_unit(device->name));
		commands = text_of("%sExecStart=devlink dev param set pci/%s name enable_roce value false cmode "
		                   "driverinit\nExecStart=devlink dev reload pci/%s\n",
		                   commands, device->pci_address, device->pci_address);
	}
	if (!needed || !*devices)
		return 0;
	if (!find_tool(machine, "devlink"))
		return til_fail(-ENOEXEC, "devlink is not installed; it comes with iproute2");
	plan_unit(plan, ROCE_UNIT,
	          text_of("[Unit]\nDescription=Turn off the NIC's RoCE engine for tillite\nDefaultDependencies=no\n"
	                  "Wants=network-pre.target %s\nAfter=%s\nBefore=network-pre.target\n\n"
	                  "[Service]\nType=oneshot\nRemainAfterExit=yes\n%sExecStartPost=-udevadm settle",
	                  devices, devices, commands),
	          "turn off the RoCE engine at each boot, before the network is configured");
	return 0;
}

int plan_roce(struct plan *plan)
{
	const struct machine *machine = plan->machine;
	int64_t port = til_settings_number(machine->settings, "udp-port");
	bool has_systemd = find_tool(machine, "systemctl");

	if (plan->options->keep_roce || (port && port != TIL_ROCE_UDP_PORT)) {
		plan_unit_removal(plan, ROCE_UNIT, "leave the RoCE engine on from the next boot");
		return 0;
	}
	int error = has_systemd ? plan_roce_at_boot(plan) : 0;

	for (const struct til_device *device = machine->devices; device < machine->devices + machine->device_count;
	     device++) {
		if (!device_is_mlx5(device) || !device->roce_enabled)
			continue;
		/* Linux refuses while the card bonds in hardware, and a reload would drop any other member. */
		if (machine_bond_of(machine, device) && can_switch_at_boot(machine, device)) {
			plan_note(plan, has_systemd ? "RoCE cannot be turned off in a running bond, so reboot"
			                            : "RoCE cannot be turned off in a running bond; at each boot, run "
			                              "this command on its members before the bond is made");
			continue;
		}
		const char *name = text_of("pci/%s", device->pci_address);

		plan_change(plan, text_of("roce %s", name),
		            text_of("turn off the RoCE engine of %s, which takes UDP port 4791", device->name),
		            switch_roce(name, "false"), switch_roce(name, "true"));
		if (!plan->note[0])
			plan_note(plan, "the reload takes the interface down, and hardware RoCE (NCCL too) ends on it; "
			                "--keep-roce avoids both");
	}
	return error;
}

bool has_renamed_bond(const struct machine *machine, const struct til_device *device)
{
	const struct til_device *owner = machine_bond_owner(machine, device);
	glob_t found;

	if (!owner)
		return false;
	if (glob(text_of("%s/class/net/%s/device/infiniband/*bond*", machine->sysfs, owner->name), 0, NULL, &found))
		return true;
	globfree(&found);
	return false;
}

int plan_bond_name(struct plan *plan)
{
	const struct machine *machine = plan->machine;
	bool renamed = false;

	for (unsigned i = 0; i < machine->device_count; i++)
		renamed |= has_renamed_bond(machine, &machine->devices[i]);
	if (!renamed)
		return 0;

	const char *rules = read_text(machine_path(machine, "/etc/" NAMING_RULES));

	if (rules && strcmp(rules, naming_rules) != 0) {
		plan_note(plan, "this host has its own /etc/" NAMING_RULES "; have it leave mlx5_bond_* with "
		                "NAME_KERNEL, and reboot");
		return 0;
	}
	plan_file(plan, "/etc/" NAMING_RULES, naming_rules,
	          "keep the kernel's name for the bond's RDMA device, by which DPDK knows a bond", NULL, NULL);
	plan_note(plan, "the RDMA device gets its name at the next boot, so reboot");
	return 0;
}

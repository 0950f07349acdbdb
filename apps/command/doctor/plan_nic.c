/* The NIC: its driver, its priorities and its interrupts. */
#include "doctor/plan.h"

#include <errno.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	CNP_DSCP = 48
};

/* The kernel's interface on a PCI device, if it is enabled. */
static const char *interface_in_use(const struct machine *machine, const char *pci_address)
{
	const char *name = NULL;
	glob_t found;

	if (glob(text_of("%s/bus/pci/devices/%s/{,virtio*/}net/*", machine->sysfs, pci_address), GLOB_BRACE, NULL,
	         &found))
		return NULL;
	for (size_t i = 0; i < found.gl_pathc && !name; i++) {
		const char *flags = read_text(text_of("%s/flags", found.gl_pathv[i]));

		if (flags && strtoul(flags, NULL, 16) & 1)
			name = text_of("%s", strrchr(found.gl_pathv[i], '/') + 1);
	}
	globfree(&found);
	return name;
}

static json_t *rebind(const char *pci_address, const char *driver)
{
	const char *folder = text_of("/sys/bus/pci/devices/%s", pci_address);

	return ACTIONS(ACTION("write", text_of("%s/driver_override", folder), driver),
	               ACTION("poke", text_of("%s/driver/unbind", folder), pci_address),
	               ACTION("write", "/sys/bus/pci/drivers_probe", pci_address));
}

static int plan_one_binding(struct plan *plan, const char *pci_address)
{
	const char *wanted = plan->options->driver, *in_use = interface_in_use(plan->machine, pci_address);
	char link[PATH_MAX] = "";
	ssize_t length = readlink(text_of("%s/bus/pci/devices/%s/driver", plan->machine->sysfs, pci_address), link,
	                          sizeof(link) - 1);
	const char *driver = length > 0 ? basename(link) : "";

	if (!strcmp(driver, wanted))
		return 0;
	if (!strcmp(driver, "mlx5_core"))
		return til_fail(-EINVAL, "%s is an mlx5 card, which keeps its driver; give its --interface instead",
		                pci_address);
	if (in_use)
		return til_fail(-EBUSY, "%s is in use as %s; if it can be spared, run `ip link set %s down` first",
		                pci_address, in_use, shell_word(in_use));
	json_t *forward = rebind(pci_address, wanted);

	if (access(text_of("%s/bus/pci/drivers/%s", plan->machine->sysfs, wanted), F_OK) != 0)
		json_array_insert_new(forward, 0, ACTION("run", "modprobe", wanted));
	plan_change(plan, text_of("driver %s", pci_address), text_of("hand %s to DPDK through %s", pci_address, wanted),
	            forward, rebind(pci_address, ""));
	return 0;
}

int plan_binding(struct plan *plan)
{
	int error = 0;

	for (unsigned i = 0; !error && i < plan->machine->device_count; i++)
		if (!plan->machine->devices[i].name[0])
			error = plan_one_binding(plan, plan->machine->devices[i].pci_address);
	return error;
}

/* A DSCP that already has a priority keeps it, since an administrator chose that. */
static void plan_dscp(struct plan *plan, const char *name, const char *mapped, int dscp)
{
	const char *entry = text_of("%d:%d", dscp, dscp >> 3);

	if (!strstr(mapped, text_of(" %d:", dscp)))
		plan_change(plan, text_of("dscp %s %d", name, dscp),
		            text_of("send DSCP %d with priority %d on %s", dscp, dscp >> 3, name),
		            ACTIONS(ACTION("run", "dcb", "app", "add", "dev", name, "dscp-prio", entry)),
		            ACTIONS(ACTION("run", "dcb", "app", "del", "dev", name, "dscp-prio", entry)));
}

int plan_priorities(struct plan *plan)
{
	const struct machine *machine = plan->machine;
	int dscp = (int)til_settings_number(machine->settings, "dscp");

	for (const struct til_device *device = machine->devices; device < machine->devices + machine->device_count;
	     device++) {
		if (!device_is_mlx5(device))
			continue;
		json_t *query = ACTION("run", "dcb", "-N", "app", "show", "dev", device->name, "dscp-prio");
		const char *mapped = "";

		if (action_perform(machine, query, &mapped)) {
			plan_note(plan, text_of("DSCP priorities are left alone, as %s", til_last_error()));
		} else {
			plan_dscp(plan, device->name, mapped, dscp);
			if (dscp != CNP_DSCP)
				plan_dscp(plan, device->name, mapped, CNP_DSCP);
		}
		json_decref(query);
		/* tillite reacts to ECN itself. These switches, which the vendor's driver has, serve the verbs
		 * transport. */
		for (int side = 0; side < 2 && til_settings_number(machine->settings, "ecn"); side++)
			plan_value(plan,
			           text_of("/sys/class/net/%s/ecn/roce_%s/enable/%d", device->name, side ? "rp" : "np",
			                   dscp >> 3),
			           "1", text_of("have %s %s ECN notifications", device->name, side ? "obey" : "send"));
	}
	return 0;
}

static void plan_irq(struct plan *plan, const struct til_device *device, const char *irq, const cpu_set_t *others)
{
	const char *path = text_of("/proc/irq/%s/smp_affinity_list", irq);
	const char *now = read_text(machine_path(plan->machine, path));
	cpu_set_t allowed = parse_cpus(now);

	/* The kernel refuses to move an interrupt that it manages itself, and isolcpus covers those. */
	if (cpus_overlap(&allowed, &plan->machine->cores))
		plan_change(plan, path,
		            text_of("move interrupt %s of %s off the lcores' CPUs", irq, device->pci_address),
		            ACTIONS(ACTION("poke", path, cpu_list(others))), ACTIONS(ACTION("poke", path, now)));
}

static cpu_set_t housekeeping_cpus(const struct machine *machine, int node)
{
	cpu_set_t near = machine_cpus(machine, text_of("node/node%d/cpulist", node));
	cpu_set_t online = machine_cpus(machine, "cpu/online"), taken = machine_cpus(machine, "cpu/isolated");

	CPU_OR(&taken, &taken, &machine->cores);
	near = cpus_without(&near, &taken);
	return CPU_COUNT(&near) ? near : cpus_without(&online, &taken);
}

int plan_irqs(struct plan *plan)
{
	const struct machine *machine = plan->machine;

	for (const struct til_device *device = machine->devices; device < machine->devices + machine->device_count;
	     device++) {
		cpu_set_t others = housekeeping_cpus(machine, device->numa_node);
		glob_t found;

		if (!device->pci_address[0] || !CPU_COUNT(&others) ||
		    glob(text_of("%s/bus/pci/devices/%s/msi_irqs/*", machine->sysfs, device->pci_address), 0, NULL,
		         &found))
			continue;
		for (size_t i = 0; i < found.gl_pathc; i++)
			plan_irq(plan, device, strrchr(found.gl_pathv[i], '/') + 1, &others);
		globfree(&found);
	}
	return 0;
}

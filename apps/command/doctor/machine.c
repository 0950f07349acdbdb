#include "doctor/machine.h"

#include <errno.h>
#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

cpu_set_t machine_cpus(const struct machine *machine, const char *name)
{
	return parse_cpus(read_text(text_of("%s/devices/system/%s", machine->sysfs, name)));
}

bool device_is_mlx5(const struct til_device *device)
{
	return !strcmp(device->driver, "mlx5_core");
}

const struct til_interface *machine_bond_of(const struct machine *machine, const struct til_device *device)
{
	const struct til_interface *end = machine->interfaces + machine->interface_count;

	for (const struct til_interface *bond = machine->interfaces; bond < end; bond++)
		for (unsigned i = 0; bond->is_bond && i < bond->device_count; i++)
			if (!strcmp(bond->devices[i].name, device->name))
				return bond;
	return NULL;
}

const struct til_device *machine_bond_owner(const struct machine *machine, const struct til_device *device)
{
	const struct til_interface *bond = machine_bond_of(machine, device);

	return bond ? til_host_bond_owner(machine->settings, bond, device) : NULL;
}

void machine_init(struct machine *machine, const struct til_settings *settings)
{
	*machine = (struct machine){
	        .settings = settings, .sysfs = til_settings_text(settings, "sysfs-root"), .nic_node = -1};
	if (!realpath(machine->sysfs, machine->root))
		snprintf(machine->root, sizeof(machine->root), "%s", machine->sysfs);
	char *last = strrchr(machine->root, '/');

	if (last && !strcmp(last, "/sys"))
		*last = '\0';
}

static void add_device(struct machine *machine, const struct til_device *device)
{
	if (machine->device_count < MAX_DEVICES)
		machine->devices[machine->device_count++] = *device;
	if (machine->nic_node < 0)
		machine->nic_node = device->numa_node;
}

int machine_find_interfaces(struct machine *machine)
{
	char names[TIL_MAX_PORTS * TIL_INTERFACE_NAME_MAX + 1], *rest = NULL;

	machine->interface_count = machine->device_count = 0;
	snprintf(names, sizeof(names), "%s", til_settings_text(machine->settings, "interface"));
	for (char *name = strtok_r(names, ",", &rest); name; name = strtok_r(NULL, ",", &rest)) {
		if (machine->interface_count == TIL_MAX_PORTS)
			return til_fail(-EINVAL, "an engine takes %d interfaces at most", TIL_MAX_PORTS);
		struct til_interface *interface = &machine->interfaces[machine->interface_count];

		interface->size = sizeof(*interface);
		int error = til_host_interface(machine->settings, name, interface);

		if (error)
			return error;
		machine->interface_count++;
		for (unsigned i = 0; i < interface->device_count; i++)
			add_device(machine, &interface->devices[i]);
	}
	return 0;
}

int machine_add_pci_device(struct machine *machine, const char *pci_address)
{
	struct til_device device = {0};

	/* lspci leaves the domain out. */
	snprintf(device.pci_address, sizeof(device.pci_address), "%s%s",
	         strchr(pci_address, ':') == strrchr(pci_address, ':') ? "0000:" : "", pci_address);
	for (char *digit = device.pci_address; *digit; digit++)
		if (*digit >= 'A' && *digit <= 'F')
			*digit += 'a' - 'A';
	const char *folder = text_of("%s/bus/pci/devices/%s", machine->sysfs, device.pci_address);
	const char *class = read_text(text_of("%s/class", folder));

	if (pci_address[strspn(pci_address, "0123456789abcdefABCDEF:.")] || !class)
		return til_fail(-ENODEV, "there is no PCI device %s; `lspci -D` lists them", pci_address);
	if (strncmp(class, "0x02", 4) != 0)
		return til_fail(-ENODEV, "PCI device %s is not a network card; `lspci -D` lists them", pci_address);
	device.numa_node = (int)read_number(text_of("%s/numa_node", folder));
	add_device(machine, &device);
	return 0;
}

/* Add the CPUs' hyperthread siblings, since other work on a sibling would take half of the core. */
static cpu_set_t with_siblings(const struct machine *machine, const cpu_set_t *cpus)
{
	cpu_set_t whole = *cpus;

	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
		if (!CPU_ISSET(cpu, cpus))
			continue;
		cpu_set_t siblings = machine_cpus(machine, text_of("cpu/cpu%d/topology/thread_siblings_list", cpu));

		if (!CPU_ISSET(0, &siblings))
			CPU_OR(&whole, &whole, &siblings);
	}
	return whole;
}

static cpu_set_t default_cores(const struct machine *machine, const cpu_set_t *online)
{
	cpu_set_t near = machine_cpus(machine, text_of("node/node%d/cpulist", machine->nic_node));
	cpu_set_t chosen = machine_cpus(machine, "cpu/isolated");
	int64_t lcores = til_settings_number(machine->settings, "lcores");

	if (!CPU_COUNT(&near))
		near = *online;
	CPU_AND(&chosen, &chosen, &near);
	for (int cpu = CPU_SETSIZE - 1; cpu > 0 && CPU_COUNT(&chosen) < lcores; cpu--)
		if (CPU_ISSET(cpu, &near))
			CPU_SET(cpu, &chosen);
	return chosen;
}

int machine_choose_cores(struct machine *machine)
{
	cpu_set_t online = machine_cpus(machine, "cpu/online");
	cpu_set_t cores = parse_cpus(til_settings_text(machine->settings, "cores"));
	cpu_set_t missing = cpus_without(&cores, &online);

	if (CPU_COUNT(&online) && CPU_COUNT(&missing))
		return til_fail(-EINVAL, "%s names CPU %s, but this host has %s",
		                til_settings_place(machine->settings, "cores"), cpu_list(&missing), cpu_list(&online));
	if (!CPU_COUNT(&cores))
		cores = default_cores(machine, &online);
	machine->cores = with_siblings(machine, &cores);
	return 0;
}

bool is_capable(unsigned capability)
{
	struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct sets[2] = {0};

	return syscall(SYS_capget, &header, sets) == 0 && (sets[0].effective & 1u << capability);
}

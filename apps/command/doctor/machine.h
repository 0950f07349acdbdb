/* The host as `tillite doctor` and `tillite setup` see it: its files, CPUs and the NICs that tillite will use. */
#ifndef TILLITE_COMMAND_MACHINE_H
#define TILLITE_COMMAND_MACHINE_H

#include "doctor/cpus.h"
#include "doctor/text.h"

#include <limits.h>
#include <tillite/host.h>

enum {
	MAX_DEVICES = 2 * TIL_MAX_PORTS
};

struct machine {
	const struct til_settings *settings;
	const char *sysfs;
	/* The folder that holds sysfs, and so /proc, /etc and the tools: "" on a real host. */
	char root[PATH_MAX];
	struct til_interface interfaces[TIL_MAX_PORTS];
	unsigned interface_count;
	struct til_device devices[MAX_DEVICES]; /* Those under the interfaces, and any added by PCI address. */
	unsigned device_count;
	int nic_node;    /* -1 if unknown. */
	cpu_set_t cores; /* For lcores, with their hyperthread siblings. */
};

void machine_init(struct machine *machine, const struct til_settings *settings);
/* Find the interfaces that the settings name. */
int machine_find_interfaces(struct machine *machine);
int machine_add_pci_device(struct machine *machine, const char *pci_address);
/* Take the `cores` setting, or else isolated cores near the NIC, or else the last ones near it. */
int machine_choose_cores(struct machine *machine);
bool device_is_mlx5(const struct til_device *device);
/* The bond that @p device is a member of, or NULL. */
const struct til_interface *machine_bond_of(const struct machine *machine, const struct til_device *device);
/* The member with the RDMA device, if the card has bonded @p device in hardware; otherwise NULL. */
const struct til_device *machine_bond_owner(const struct machine *machine, const struct til_device *device);
/* Whether this process has @p capability, such as CAP_NET_RAW. */
bool is_capable(unsigned capability);
/* @p name is a list's path under devices/system, as "cpu/isolated". */
cpu_set_t machine_cpus(const struct machine *machine, const char *name);

#endif

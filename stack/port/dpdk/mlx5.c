/* The `mlx5` profile: a ConnectX port that the kernel goes on using, and from which flow rules take RoCEv2 alone. */
#include "net/ip.h"
#include "port/dpdk/zero_copy.h"

#include <errno.h>
#include <linux/capability.h>
#include <rte_flow.h>
#include <sys/resource.h>

/* The C library has it, but no header for it. */
int capget(struct __user_cap_header_struct *header, struct __user_cap_data_struct *sets);

/* The driver's own tables, 38 MiB for each device, come from the C library's heap and not from DPDK's. */
static const char common_arguments[] = "sys_mem_en=1";
/* Small frames ride in their descriptors, behind a write-combined doorbell, and completions are not batched. */
static const char latency_arguments[] = "txqs_min_inline=0,sq_db_nc=0,rxq_cqe_comp_en=0";
static const char throughput_arguments[] = "sq_db_nc=1,rxq_cqe_comp_en=1";

static bool has_capability(unsigned capability)
{
	struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};

	capget(&header, sets);
	return sets[CAP_TO_INDEX(capability)].effective & CAP_TO_MASK(capability);
}

static int check_privileges(const char *name, uint64_t pinned)
{
	struct rlimit limit;

	if (!has_capability(CAP_NET_RAW) || !has_capability(CAP_NET_ADMIN))
		return til_fail(-EPERM,
		                "missing capability: the mlx5 profile needs %s to use %s; run as root, or grant "
		                "CAP_NET_RAW and CAP_NET_ADMIN (AmbientCapabilities=, --cap-add, setcap)",
		                has_capability(CAP_NET_RAW) ? "CAP_NET_ADMIN" : "CAP_NET_RAW", name);
	if (!has_capability(CAP_IPC_LOCK) && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur < pinned)
		return til_fail(-ENOMEM,
		                "the mlx5 profile must lock %zu KiB of memory or more, but the limit is %zu KiB; "
		                "raise it with ulimit -l, LimitMEMLOCK= or `tillite setup --apply`",
		                (size_t)pinned >> 10, (size_t)limit.rlim_cur >> 10);
	return 0;
}

/* Refuse what cannot work, before DPDK starts. */
static int check_device(const struct endpoint_config *endpoint, const struct til_interface *interface,
                        const struct til_device *device)
{
	char ip[TIL_ADDRESS_TEXT_MAX];

	if (strncmp(device->driver, "mlx5", 4) || !*device->pci_address)
		return til_fail(
		        -ENODEV,
		        "wrong interface: %s is not an mlx5 PCI device (its driver is %s); name a ConnectX port in "
		        "`interface`, or set `profile` to udp",
		        device->name, *device->driver ? device->driver : "virtual");
	if (device->roce_enabled && endpoint->address.udp_port == TIL_ROCE_UDP_PORT)
		return til_fail(-EBUSY,
		                "RoCE is on in the NIC, whose own engine takes UDP port 4791 of %s; turn it off with "
		                "`tillite setup --apply`, or between tillite peers leave `udp-port` unset",
		                device->name);
	if (!endpoint->kernel_has_address)
		return til_fail(-EADDRNOTAVAIL,
		                "on the mlx5 profile the kernel answers for the address, but it lacks %s; run `ip "
		                "address add %s/%u dev %s`",
		                ip_format(endpoint->address.ip, ip), ip, endpoint->prefix_length, interface->name);
	return 0;
}

/* The port of a hardware bond sends through all the members that are on its card, at the rate of the active ones. */
static void add_bond_members(struct dpdk_port *port, const struct til_interface *bond)
{
	uint64_t rate = 0;

	for (const struct til_device *at = bond->devices; at < bond->devices + bond->device_count; at++) {
		if (til_host_bond_owner(port->base.config->settings, bond, at) != port->device)
			continue;
		port->bond_members++;
		rate += at->up ? at->bits_per_second : 0;
	}
	if (rate)
		port->base.link_options.bits_per_second = rate;
}

/* Append a port for @p device, unless a hardware bond covers it, and add its buffers to @p needs. */
static int plan_port(const struct port_config *config, struct port_list *list, const struct til_interface *interface,
                     const struct til_device *device, struct eal_needs *needs)
{
	const struct til_device *owner = til_host_bond_owner(config->settings, interface, device);

	if (owner && owner != device)
		return 0;

	struct dpdk_port *port = dpdk_port_create(config, list);
	int status;

	if (!port)
		return -ENOMEM;
	if ((status = port_describe(&port->base, interface, device)) ||
	    (status = check_device(config->endpoint, interface, device)) ||
	    (status = zero_copy_join(port, (struct dpdk_port *)list->ports[0])))
		return status;
	port->device = device;
	port->wants_interrupts = strcmp(til_settings_text(config->settings, "idle"), "spin") != 0;
	port->base.link_options.driver_resolves = true;
	port->base.link_options.bits_per_second = device->bits_per_second;
	/* Configuring writes the MTU to the kernel's interface, so it must be the one that is there. */
	port->configured_mtu = (uint16_t)device->mtu;
	/* The card fails over by itself, so the port is the bond, whatever becomes of this member's link. */
	if (owner) {
		snprintf(port->base.name, sizeof(port->base.name), "%s", interface->name);
		memcpy(port->base.link_options.mac, interface->mac, sizeof(interface->mac));
		add_bond_members(port, interface);
	}
	needs->buffer_bytes += dpdk_buffer_bytes(config, device->mtu);
	return check_privileges(device->name, needs->buffer_bytes);
}

static int start_port(struct dpdk_port *port)
{
	bool latency = !strcmp(til_settings_text(port->base.config->settings, "tune"), "latency");
	struct rte_flow_error error = {0};
	char device[128];

	snprintf(device, sizeof(device), "%s,%s,%s", port->device->pci_address, common_arguments,
	         latency ? latency_arguments : throughput_arguments);

	int status = eal_add_port(device, &port->id);

	if (status)
		return til_fail(
		        status,
		        "%s; %s needs the mlx5_ib module and access to /dev/infiniband, which `tillite doctor` checks",
		        til_last_error(), port->base.name);
	port->has_id = true;
	/* Started without isolation, the port would take all the host's traffic. */
	if ((status = rte_flow_isolate(port->id, 1, &error)))
		return til_fail(-EIO, "cannot isolate port %s from the kernel's traffic: %s; set `profile` to kernel",
		                port->base.name, error.message ? error.message : eal_reason(status));
	return (status = dpdk_port_start(port)) ? status : flows_open(port, true);
}

int mlx5_ports_open(const struct port_config *config, struct port_list *list)
{
	const struct til_interface *interfaces = config->endpoint->interfaces;
	struct eal_needs needs = {.mode = EAL_NIC, .numa_node = interfaces->devices[0].numa_node};
	int status = 0;

	for (const struct til_interface *at = interfaces; at < interfaces + config->endpoint->interface_count; at++)
		for (unsigned i = 0; i < at->device_count && !status; i++)
			status = plan_port(config, list, at, &at->devices[i], &needs);
	if (status)
		return status;
	eal_lock();
	status = eal_start(config->settings, &needs);
	for (unsigned index = 0; index < list->count && !status; index++)
		status = start_port((struct dpdk_port *)list->ports[index]);
	eal_unlock();
	return status;
}

/* The `mlx5` profile: a ConnectX port that the kernel goes on using, and from which flow rules take RoCEv2 alone. */
#include "engine/wire.h"
#include "net/ip.h"

#include <errno.h>
#include <linux/capability.h>
#include <rte_flow.h>
#include <sys/resource.h>

/* The C library has it, but no header for it. */
int capget(struct __user_cap_header_struct *header, struct __user_cap_data_struct *sets);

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

static int check_privileges(const struct wire *wire, const struct wire_setup *setup)
{
	uint64_t pinned = setup->planned_bytes + wire_buffer_bytes(wire, &mlx5_driver, setup->lcores);
	struct rlimit limit;

	if (!has_capability(CAP_NET_RAW) || !has_capability(CAP_NET_ADMIN))
		return til_fail(-EPERM,
		                "missing capability: the mlx5 profile needs %s to use %s; run as root, or grant "
		                "CAP_NET_RAW and CAP_NET_ADMIN (AmbientCapabilities=, --cap-add, setcap)",
		                has_capability(CAP_NET_RAW) ? "CAP_NET_ADMIN" : "CAP_NET_RAW", wire->name);
	if (!has_capability(CAP_IPC_LOCK) && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur < pinned)
		return til_fail(-ENOMEM,
		                "the mlx5 profile must lock %zu KiB of memory or more, but the limit is %zu KiB; "
		                "raise it with ulimit -l, LimitMEMLOCK= or `tillite setup --apply`",
		                (size_t)pinned >> 10, (size_t)limit.rlim_cur >> 10);
	return 0;
}

static int check(struct wire *wire, const struct wire_setup *setup)
{
	const struct til_device *device = wire->device;
	const struct site *site = setup->site;
	char ip[TIL_ADDRESS_TEXT_MAX];

	if (strncmp(device->driver, "mlx5", 4) || !*device->pci_address)
		return til_fail(
		        -ENODEV,
		        "wrong interface: %s is not an mlx5 PCI device (its driver is %s); name a ConnectX port in "
		        "`interface`, or set `profile` to kernel",
		        wire->name, *device->driver ? device->driver : "virtual");
	if (device->roce_enabled && site->address.udp_port == TIL_ROCE_UDP_PORT)
		return til_fail(
		        -EBUSY,
		        "RoCE is on in the NIC, whose own engine takes UDP port 4791 of %s; run `devlink dev param set "
		        "pci/%s name enable_roce value false cmode driverinit` and `devlink dev reload pci/%s`, or "
		        "between tillite peers set `udp-port` to another",
		        wire->name, device->pci_address, device->pci_address);
	if (!site->kernel_has_address)
		return til_fail(-EADDRNOTAVAIL,
		                "on the mlx5 profile the kernel answers for the address, but it lacks %s; run `ip "
		                "address add %s/%u dev %s`",
		                ip_format(site->address.ip, ip), ip, site->prefix_length, wire->interface->name);
	wire->uses_kernel_neighbours = true;
	wire->gathers = true;
	wire->link.bits_per_second = device->bits_per_second;
	/* Configuring writes the MTU to the kernel's interface, so it must be the one that is there. */
	wire->port_mtu = (uint16_t)device->mtu;
	return check_privileges(wire, setup);
}

static int add(struct wire *wire, const struct wire_setup *setup)
{
	bool latency = !strcmp(til_settings_text(setup->settings, "tune"), "latency");
	struct rte_flow_error error = {0};
	char device[128];

	snprintf(device, sizeof(device), "%s,%s", wire->device->pci_address,
	         latency ? latency_arguments : throughput_arguments);

	int status = eal_add_port(NULL, device, &wire->port);

	if (status)
		return til_fail(
		        status,
		        "%s; %s needs the mlx5_ib module and access to /dev/infiniband, which `tillite doctor` checks",
		        til_last_error(), wire->name);
	wire->has_port = true;
	/* Started without isolation, the port would take all the host's traffic. */
	if ((status = rte_flow_isolate(wire->port, 1, &error)))
		return til_fail(-EIO, "cannot isolate port %s from the kernel's traffic: %s; set `profile` to kernel",
		                wire->name, error.message ? error.message : eal_reason(status));
	return 0;
}

static int started(struct wire *wire, const struct wire_setup *setup)
{
	int status = wire_steer_to_endpoint(wire, setup);

	if (!status)
		wire_steer_to_lcores(wire, setup);
	return status;
}

const struct wire_driver mlx5_driver = {.mode = EAL_NIC, .check = check, .add = add, .started = started};

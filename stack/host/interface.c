/* Interfaces. The kernel is asked directly wherever it can be, as /sys may show another network namespace. */
#include "host/interface.h"
#include "host/descriptors.h"
#include "host/sysfs.h"
#include "net/ip.h"

#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <linux/ethtool.h>
#include <linux/if_vlan.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

struct netdev {
	unsigned index;
	uint8_t mac[6];
	uint32_t mtu;
	bool is_loopback;
	bool in_sysfs;
};

static bool ask_kernel(unsigned long request, void *argument)
{
	int fd = fd_socket(AF_INET, SOCK_DGRAM, 0);
	bool answered = ioctl(fd, request, argument) == 0;

	fd_close(&fd);
	return answered;
}

static bool ask_about(const char *name, unsigned long request, struct ifreq *answer)
{
	snprintf(answer->ifr_name, sizeof(answer->ifr_name), "%s", name);
	return ask_kernel(request, answer);
}

/* Tests and `tillite setup --root` describe a machine in a folder that stands in for /sys. */
static bool is_fake_sysfs(const char *sysfs)
{
	return strcmp(sysfs, "/sys") != 0;
}

static bool read_mac(const char *sysfs, const char *name, uint8_t mac[6])
{
	char text[SYSFS_TEXT_MAX];

	return sysfs_text(sysfs, text, "class/net/%s/address", name) &&
	       sscanf(text, "%hhx:%hhx:%hhx:%hhx:%hhx:%hhx", mac, mac + 1, mac + 2, mac + 3, mac + 4, mac + 5) == 6;
}

static bool read_netdev(const char *sysfs, const char *name, struct netdev *netdev)
{
	struct ifreq answer = {0};
	char folder[TIL_INTERFACE_NAME_MAX];
	uint8_t shown[6];

	*netdev = (struct netdev){0};
	if (!*name || strlen(name) >= TIL_INTERFACE_NAME_MAX || strchr(name, '/'))
		return false;
	if (!(netdev->index = if_nametoindex(name))) {
		sysfs_target(sysfs, folder, sizeof(folder), "class/net/%s", name);
		read_mac(sysfs, name, netdev->mac);
		netdev->mtu = (uint32_t)sysfs_number(sysfs, 1500, "class/net/%s/mtu", name);
		return netdev->in_sysfs = is_fake_sysfs(sysfs) && *folder;
	}
	if (ask_about(name, SIOCGIFHWADDR, &answer))
		memcpy(netdev->mac, answer.ifr_hwaddr.sa_data, sizeof(netdev->mac));
	if (ask_about(name, SIOCGIFMTU, &answer))
		netdev->mtu = (uint32_t)answer.ifr_mtu;
	netdev->is_loopback = ask_about(name, SIOCGIFFLAGS, &answer) && answer.ifr_flags & IFF_LOOPBACK;
	netdev->in_sysfs = is_fake_sysfs(sysfs) || (read_mac(sysfs, name, shown) && !memcmp(shown, netdev->mac, 6));
	return true;
}

static bool has_carrier(const char *sysfs, const char *name)
{
	struct ethtool_value link = {.cmd = ETHTOOL_GLINK};
	struct ifreq flags = {0}, ethtool = {.ifr_data = (char *)&link};
	char state[SYSFS_TEXT_MAX];

	if (!ask_about(name, SIOCGIFFLAGS, &flags))
		return is_fake_sysfs(sysfs) && sysfs_text(sysfs, state, "class/net/%s/operstate", name) &&
		       !strcmp(state, "up");
	/* IFF_RUNNING follows the carrier up to a second late. */
	return ask_about(name, SIOCETHTOOL, &ethtool) ? link.data : flags.ifr_flags & IFF_RUNNING;
}

bool host_device_is_usable(const char *sysfs, const char *name)
{
	char state[SYSFS_TEXT_MAX];

	sysfs_text(sysfs, state, "class/net/%s/bonding_slave/state", name);
	return strcmp(state, "backup") != 0 && has_carrier(sysfs, name);
}

/* With RoCE off, the RDMA device remains, but its table of GIDs is empty. */
static bool has_roce_engine(const char *sysfs, const char *name)
{
	long long vendor_switch = sysfs_number(sysfs, -1, "class/net/%s/device/roce_enable", name);
	char type[SYSFS_TEXT_MAX];
	bool found = false;
	glob_t gids;

	if (vendor_switch >= 0)
		return vendor_switch;
	sysfs_glob(sysfs, &gids, "class/net/%s/device/infiniband/*/ports/*/gid_attrs/types/0", name);
	for (size_t i = 0; i < gids.gl_pathc; i++)
		found |= sysfs_text(sysfs, type, "%s", gids.gl_pathv[i]);
	globfree(&gids);
	return found;
}

static void read_hardware(const char *sysfs, struct til_device *device)
{
	const char *name = device->name;
	long long megabits = sysfs_number(sysfs, 0, "class/net/%s/speed", name);
	unsigned part;

	sysfs_target(sysfs, device->driver, sizeof(device->driver), "class/net/%s/device/driver", name);
	sysfs_target(sysfs, device->pci_address, sizeof(device->pci_address), "class/net/%s/device", name);
	if (sscanf(device->pci_address, "%x:%x:%x.%x", &part, &part, &part, &part) != 4)
		device->pci_address[0] = '\0';
	device->numa_node = (int)sysfs_number(sysfs, -1, "class/net/%s/device/numa_node", name);
	device->roce_enabled = has_roce_engine(sysfs, name);
	/* The speed that a virtual device reports means nothing. */
	device->bits_per_second = megabits > 0 && *device->pci_address ? (uint64_t)megabits * 1000000 : 0;
}

static int add_device(const char *sysfs, const char *name, struct til_interface *interface)
{
	struct netdev netdev;

	if (interface->device_count == TIL_MAX_PORTS)
		return til_fail(-E2BIG, "bond %s has more than the %d members that tillite can drive", interface->name,
		                TIL_MAX_PORTS);
	if (!read_netdev(sysfs, name, &netdev))
		return til_fail(-ENODEV, "%s, which %s stands on, is not in this network namespace", name,
		                interface->name);

	struct til_device *device = &interface->devices[interface->device_count++];

	*device = (struct til_device){.numa_node = -1, .index = netdev.index, .up = host_device_is_usable(sysfs, name)};
	snprintf(device->name, sizeof(device->name), "%s", name);
	device->mtu = netdev.mtu;
	memcpy(device->mac, netdev.mac, sizeof(device->mac));
	if (netdev.in_sysfs)
		read_hardware(sysfs, device);
	return 0;
}

/* Set the interface's tag, and @p lower to the device under it. A fake sysfs has the tag only in the name. */
static void read_vlan(const char *sysfs, struct til_interface *interface, char lower[TIL_INTERFACE_NAME_MAX])
{
	struct vlan_ioctl_args tag = {.cmd = GET_VLAN_VID_CMD}, device = {.cmd = GET_VLAN_REALDEV_NAME_CMD};
	const char *dot = strrchr(interface->name, '.');
	glob_t below;

	snprintf(tag.device1, sizeof(tag.device1), "%s", interface->name);
	snprintf(device.device1, sizeof(device.device1), "%s", interface->name);
	sysfs_glob(sysfs, &below, "class/net/%s/lower_*", interface->name);
	/* The ioctl would load the VLAN module, so it is made only for an interface that has a lower device. A
	 * container cannot see that device, and then sends untagged frames through the VLAN interface itself. */
	if (below.gl_pathc == 1 && ask_kernel(SIOCGIFVLAN, &tag) && ask_kernel(SIOCGIFVLAN, &device)) {
		interface->vlan = (uint16_t)tag.u.VID;
		snprintf(lower, TIL_INTERFACE_NAME_MAX, "%s", device.u.device2);
	} else if (below.gl_pathc == 1 && is_fake_sysfs(sysfs) && dot) {
		interface->vlan = (uint16_t)strtoul(dot + 1, NULL, 10);
		snprintf(lower, TIL_INTERFACE_NAME_MAX, "%s", strrchr(below.gl_pathv[0], '/') + 1 + strlen("lower_"));
	}
	globfree(&below);
}

static int read_devices(const char *sysfs, struct til_interface *interface, bool in_sysfs)
{
	char name[TIL_INTERFACE_NAME_MAX], members[SYSFS_TEXT_MAX], *rest;
	int status = 0;

	memcpy(name, interface->name, sizeof(name));
	if (in_sysfs)
		read_vlan(sysfs, interface, name);
	interface->is_bond = in_sysfs && sysfs_text(sysfs, members, "class/net/%s/bonding/slaves", name);
	if (!interface->is_bond)
		return add_device(sysfs, name, interface);
	for (char *member = strtok_r(members, " ", &rest); member && !status; member = strtok_r(NULL, " ", &rest))
		status = add_device(sysfs, member, interface);
	if (!status && !interface->device_count)
		return til_fail(-ENODEV, "bond %s has no members", name);
	return status;
}

static bool read_rdma_name(const char *sysfs, const struct til_device *device, char name[NAME_MAX])
{
	glob_t found;

	sysfs_glob(sysfs, &found, "class/net/%s/device/infiniband/*", device->name);
	snprintf(name, NAME_MAX, "%s", found.gl_pathc ? strrchr(found.gl_pathv[0], '/') + 1 : "");
	globfree(&found);
	return *name;
}

/*
 * The kernel calls a bonded card's RDMA device mlx5_bond_N, and any other mlx5_N. Where udev has renamed it, the sign
 * is that the card's other members have none.
 */
const struct til_device *til_host_bond_owner(const struct til_settings *settings, const struct til_interface *bond,
                                             const struct til_device *member)
{
	size_t slot_length = strcspn(member->pci_address, ".");
	const struct til_device *owner = NULL;
	unsigned functions = 0, rdma_devices = 0;
	char name[NAME_MAX];

	if (!bond->is_bond || !slot_length || strncmp(member->driver, "mlx5", 4) != 0)
		return NULL;
	for (const struct til_device *at = bond->devices; at < bond->devices + bond->device_count; at++) {
		if (strncmp(at->pci_address, member->pci_address, slot_length + 1) != 0)
			continue;
		functions++;
		if (!read_rdma_name(sysfs_root(settings), at, name))
			continue;
		if (strstr(name, "bond"))
			return at;
		rdma_devices++;
		owner = fnmatch("mlx5_[0-9]*", name, 0) ? at : NULL;
	}
	return functions > 1 && rdma_devices == 1 ? owner : NULL;
}

int til_host_interface(const struct til_settings *settings, const char *name, struct til_interface *out)
{
	const char *sysfs = sysfs_root(settings), *list = settings ? til_settings_text(settings, "interface") : "";
	struct til_interface interface = {.size = out->size};
	char first[NAME_MAX], others[256];
	struct netdev netdev;

	if (out->size < sizeof(out->size))
		return til_fail(-EINVAL, "struct til_interface has size %zu; set it to sizeof(struct til_interface)",
		                out->size);
	snprintf(first, sizeof(first), "%.*s", (int)strcspn(list, ","), list);
	name = name ? name : first;
	if (!read_netdev(sysfs, name, &netdev)) {
		host_list_interfaces(others, sizeof(others));
		if (!*name)
			return til_fail(-ENODEV, "no interface is named; set `interface` to one of %s", others);
		return til_fail(-ENODEV, "wrong interface: there is no %s here; set `interface` to one of %s", name,
		                others);
	}
	snprintf(interface.name, sizeof(interface.name), "%s", name);
	memcpy(interface.mac, netdev.mac, sizeof(interface.mac));
	interface.index = netdev.index;
	interface.mtu = netdev.mtu;
	interface.is_loopback = netdev.is_loopback;
	interface.up = has_carrier(sysfs, name);
	host_read_address(&interface);

	int status = read_devices(sysfs, &interface, netdev.in_sysfs);

	for (struct til_device *at = interface.devices; at < interface.devices + interface.device_count; at++) {
		const struct til_device *owner = til_host_bond_owner(settings, &interface, at);

		at->roce_enabled |= owner && owner->roce_enabled;
	}
	memcpy(out, &interface, out->size < sizeof(interface) ? out->size : sizeof(interface));
	return status;
}

bool til_host_kernel_can_route(const struct til_settings *settings)
{
	uint8_t gateway[16], address[16];

	ip_parse(til_settings_text(settings, "gateway"), gateway);
	ip_parse(til_settings_text(settings, "address"), address);
	return !til_settings_number(settings, "vlan") && !strchr(til_settings_text(settings, "interface"), ',') &&
	       !ip_is_set(gateway) && (!ip_is_set(address) || host_prefix_of(address) >= 0);
}

const char *til_host_profile(const struct til_settings *settings)
{
	static const char *const named[] = {"local", "udp", "kernel", "mlx5", "custom"};
	struct til_interface interface = {.size = sizeof(interface)};

	for (size_t i = 0; settings && i < sizeof(named) / sizeof(*named); i++)
		if (!strcmp(til_settings_text(settings, "profile"), named[i]))
			return named[i];
	if (!settings || !*til_settings_text(settings, "interface"))
		return "local";

	bool is_known = til_host_interface(settings, NULL, &interface) == 0;

	if (is_known && interface.is_loopback)
		return "local";
	if (is_known && !strncmp(interface.devices[0].driver, "mlx5", 4) && *interface.devices[0].pci_address)
		return "mlx5";
	return til_host_kernel_can_route(settings) ? "udp" : "kernel";
}

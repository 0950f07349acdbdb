/** @file What the engine finds out about this machine before it opens a port. */
#ifndef TILLITE_HOST_H
#define TILLITE_HOST_H

#include <tillite/address.h>
#include <tillite/cpus.h>
#include <tillite/settings.h>

#define TIL_INTERFACE_NAME_MAX 16
/** The most network ports of one engine, and so the most members of a bond. */
#define TIL_MAX_PORTS 8

TIL_BEGIN_DECLS

/** A device that sends frames: a NIC's port or a virtual one, but not a VLAN or a bond on top of it. */
struct til_device {
	char name[TIL_INTERFACE_NAME_MAX];
	char driver[32];      /**< As "mlx5_core"; "" for a virtual device. */
	char pci_address[32]; /**< As "0000:3b:00.0"; "" if it has none. */
	int numa_node;        /**< -1 if unknown. */
	unsigned index;       /**< The kernel's interface index. */
	uint32_t mtu;
	uint8_t mac[6];
	bool up;
	bool roce_enabled; /**< The NIC's own RoCE engine takes UDP port 4791. */
	uint64_t bits_per_second;
};

struct til_interface {
	size_t size; /**< Set it to sizeof(struct til_interface) before the call. */
	char name[TIL_INTERFACE_NAME_MAX];
	unsigned index;
	uint8_t mac[6];
	uint16_t vlan; /**< Of a VLAN interface; otherwise 0. */
	uint32_t mtu;
	bool up; /**< Enabled, and it has a carrier. */
	bool is_loopback;
	bool is_bond;
	bool has_address;
	struct til_address address; /**< Its first IPv4 address, or else its first global IPv6 one. */
	uint8_t prefix_length;
	uint8_t gateway[16]; /**< From its route with the shortest prefix; all zeros for none. */
	unsigned device_count;
	struct til_device devices[TIL_MAX_PORTS]; /**< Itself, the device under a VLAN, or a bond's members. */
};

struct til_route {
	char interface[TIL_INTERFACE_NAME_MAX];
	struct til_address source;
	struct til_address next_hop; /**< The gateway, or the peer itself. */
};

/**
 * Describe interface @p name, or for NULL the first that the settings name. Devices are read under `sysfs-root`;
 * under any root but /sys, so is an interface that the kernel does not have.
 *
 * @retval -ENODEV There is no such interface; the error lists those that there are.
 */
TIL_API int til_host_interface(const struct til_settings *settings, const char *name, struct til_interface *interface);
/**
 * The interface, and in it the address, of an engine that shares its address (see engine.h). It is the first that the
 * settings name; or else the default route's, the only one that is up and has an address, or loopback.
 *
 * @retval -ENODEV        The interface that is named does not exist, or several are up and none has a default route.
 * @retval -EADDRNOTAVAIL It has no address.
 */
TIL_API int til_host_shared_interface(const struct til_settings *settings, struct til_interface *interface);
/**
 * A card that bonds its functions in hardware has one RDMA device for them all, through which they are driven.
 * @return The one of @p bond's devices that has it, if @p member is on such a card; otherwise NULL.
 */
TIL_API const struct til_device *til_host_bond_owner(const struct til_settings *settings,
                                                     const struct til_interface *bond, const struct til_device *member);
/**
 * The profile that the settings choose, with `auto` resolved: "local", "udp", "kernel", "mlx5" or "custom". Where
 * `auto` gives "mlx5", an engine that cannot open it uses "udp" instead, and logs why.
 */
TIL_API const char *til_host_profile(const struct til_settings *settings);
/** Whether the settings leave addresses, tags and routes to the kernel. Otherwise the udp profile cannot be used. */
TIL_API bool til_host_kernel_can_route(const struct til_settings *settings);
/**
 * The cores that pinned lcores take, in order: those of the `cores` setting, or else the isolated ones, with those on
 * @p numa_node first. @return How many were written to @p cores, or -EINVAL for a malformed list.
 */
TIL_API int til_host_cores(const struct til_settings *settings, int numa_node, uint16_t cores[TIL_MAX_CPUS]);
/** The NUMA node of @p core, or -1. */
TIL_API int til_host_core_node(const struct til_settings *settings, unsigned core);
/** Free hugepage memory in bytes, on @p numa_node or, for -1, on all. */
TIL_API uint64_t til_host_free_hugepages(const struct til_settings *settings, int numa_node);
/**
 * How the kernel would reach @p peer, by @p interface unless that is NULL.
 * @retval -ENETUNREACH It has no route.
 */
TIL_API int til_host_route(const struct til_address *peer, const char *interface, struct til_route *route);

TIL_END_DECLS

#endif

/* What the driver would learn from the kernel's mlx5 modules, answered from the folder in MLX5_DEVICE_SYSFS. */
#include "device.h"

#include <dirent.h>
#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <linux/netlink.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

const char *sysfs_root(void)
{
	const char *root = getenv("MLX5_DEVICE_SYSFS");

	return root ? root : "/nonexistent";
}

unsigned sysfs_interfaces(const char *device_name, char names[MAX_PORTS][IF_NAMESIZE])
{
	char pattern[PATH_MAX];
	unsigned count = 0;
	glob_t found = {0};

	snprintf(pattern, sizeof(pattern), "%s/class/infiniband/%s/device/net/*%s", sysfs_root(), device_name,
	         strstr(device_name, "bond") ? "/master/lower_*" : "");
	glob(pattern, 0, NULL, &found);
	for (; count < found.gl_pathc && count < MAX_PORTS; count++) {
		char path[PATH_MAX];

		snprintf(names[count], IF_NAMESIZE, "%s", realpath(found.gl_pathv[count], path) ? basename(path) : "");
	}
	globfree(&found);
	return count;
}

/*
 * The driver recognises a bond only by what RDMA netlink says, which this kernel may lack. So it gets a socket that
 * leads nowhere, and the two functions that would ask through it are replaced.
 */
EXPORTED int socket(int domain, int type, int protocol)
{
	bool is_rdma = domain == AF_NETLINK && protocol == NETLINK_RDMA;

	return (int)syscall(SYS_socket, domain, type, is_rdma ? NETLINK_USERSOCK : protocol);
}

EXPORTED unsigned mlx5_nl_portnum(int fd, const char *device_name);
EXPORTED unsigned mlx5_nl_ifindex(int fd, const char *device_name, uint32_t port);

unsigned mlx5_nl_portnum(int fd, const char *device_name)
{
	return mlx5_nl_ifindex(fd, device_name, 1) ? 1 : 0;
}

unsigned mlx5_nl_ifindex(int fd, const char *device_name, uint32_t port)
{
	char names[MAX_PORTS][IF_NAMESIZE];

	(void)fd;
	return port == 1 && sysfs_interfaces(device_name, names) ? if_nametoindex(names[0]) : 0;
}

static bool starts_with(const char *text, const char *start)
{
	return !strncmp(text, start, strlen(start));
}

/* The driver has these paths built in. The last is where it dumps a queue after an error completion. */
static const char *redirect(const char *path, char staged[PATH_MAX])
{
	if (!getenv("MLX5_DEVICE_SYSFS"))
		return path;
	if (starts_with(path, "/sys/class/net/") || starts_with(path, "/sys/bus/pci/devices/"))
		snprintf(staged, PATH_MAX, "%s%s", sysfs_root(), path + strlen("/sys"));
	else if (starts_with(path, "/var/log/dpdk_mlx5"))
		snprintf(staged, PATH_MAX, "%s/dumps/%s", sysfs_root(), basename(path));
	else
		return path;
	return staged;
}

/* With large-file support, which Meson turns on here as it does for DPDK, this defines fopen64(). */
EXPORTED FILE *fopen(const char *path, const char *mode)
{
	FILE *(*next)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen64");
	char staged[PATH_MAX];

	return next(redirect(path, staged), mode);
}

EXPORTED DIR *opendir(const char *path)
{
	DIR *(*next)(const char *) = dlsym(RTLD_NEXT, "opendir");
	char staged[PATH_MAX];

	return next(redirect(path, staged));
}

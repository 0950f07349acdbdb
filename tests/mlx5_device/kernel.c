/* Stands in for the kernel's mlx5 modules, along with the folders that tests/support/mlx5.py mounts in /sys. */
#include "device.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <limits.h>
#include <linux/netlink.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

unsigned sysfs_interfaces(const char *device_name, char names[MAX_PORTS][IF_NAMESIZE])
{
	char pattern[PATH_MAX];
	unsigned count = 0;
	glob_t found = {0};

	snprintf(pattern, sizeof(pattern), "/sys/class/infiniband/%s/device/net/*%s", device_name,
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

/* `tillite doctor` looks for the device's node, which cannot be staged without hiding the rest of /dev. */
EXPORTED int access(const char *path, int mode)
{
	return fnmatch("/dev/infiniband/uverbs*", path, 0) ? faccessat(AT_FDCWD, path, mode, 0) : 0;
}

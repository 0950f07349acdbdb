#include "harness/veth.h"

#include <errno.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <tillite/base.h>
#include <unistd.h>

#define IP(...) run((const char *[]){"ip", __VA_ARGS__, NULL})

static char names[2][48];
static unsigned made;

static bool run(const char **argv)
{
	int status;
	pid_t pid;

	return !posix_spawnp(&pid, argv[0], NULL, NULL, (char **)argv, environ) && waitpid(pid, &status, 0) == pid &&
	       !status;
}

static bool bring_up(const char *name, const char *address)
{
	return IP("-n", name, "address", "add", address, "dev", VETH_INTERFACE) &&
	       IP("-n", name, "link", "set", VETH_INTERFACE, "mtu", "4200", "up") &&
	       IP("-n", name, "link", "set", "lo", "up");
}

int veth_create(void)
{
	for (made = 0; made < 2; made++) {
		snprintf(names[made], sizeof(names[made]), "tillite-bench-%d-%u", getpid(), made);
		if (geteuid() || !IP("netns", "add", names[made])) {
			veth_destroy();
			return til_fail(-EPERM, "network namespaces need root and iproute2");
		}
	}
	if (IP("-n", names[0], "link", "add", VETH_INTERFACE, "type", "veth", "peer", "name", VETH_INTERFACE, "netns",
	       names[1]) &&
	    bring_up(veth_namespace(true), VETH_SERVER_IP "/24") &&
	    bring_up(veth_namespace(false), VETH_WORKER_IP "/24"))
		return 0;
	veth_destroy();
	return til_fail(-EIO, "cannot make a veth pair");
}

void veth_destroy(void)
{
	while (made)
		IP("netns", "delete", names[--made]);
}

const char *veth_namespace(bool of_server)
{
	return names[of_server];
}

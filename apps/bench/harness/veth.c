#include "harness/veth.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <tillite/base.h>
#include <unistd.h>

#define IP(server_end, ...) run_at(server_end, (const char *[]){"ip", __VA_ARGS__, NULL})

/* The namespaces have no names. They last as long as these descriptors, so even a killed run leaves none behind. */
static int user_namespace = -1, ends[2] = {-1, -1};

static bool write_file(const char *path, const char *text)
{
	FILE *file = fopen(path, "we");
	bool written = file && fputs(text, file) >= 0;

	return file && !fclose(file) && written;
}

static bool unshare_user(void)
{
	char users[32], groups[32];

	snprintf(users, sizeof(users), "0 %u 1", geteuid());
	snprintf(groups, sizeof(groups), "0 %u 1", getegid());
	return !unshare(CLONE_NEWUSER) && write_file("/proc/self/setgroups", "deny") &&
	       write_file("/proc/self/uid_map", users) && write_file("/proc/self/gid_map", groups);
}

static bool enter_user_namespace(void)
{
	return user_namespace < 0 || !setns(user_namespace, CLONE_NEWUSER);
}

static int open_namespace(pid_t pid, const char *kind)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/ns/%s", pid, kind);
	return open(path, O_RDONLY | O_CLOEXEC);
}

/* A child makes the namespace, since a process cannot return from a user namespace. */
static int make_end(bool server_end)
{
	bool needs_user_namespace = geteuid() && user_namespace < 0;
	pid_t pid = fork();
	int status;

	if (!pid) {
		if (!(needs_user_namespace ? unshare_user() : enter_user_namespace()) || unshare(CLONE_NEWNET))
			_exit(errno);
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		raise(SIGSTOP);
		_exit(EINTR);
	}
	if (pid < 0 || waitpid(pid, &status, WUNTRACED) < 0)
		return til_fail(-errno, "cannot start a process: %s", strerror(errno));
	if (!WIFSTOPPED(status))
		return til_fail(-EPERM, "cannot make a network namespace (%s); %s", strerror(WEXITSTATUS(status)),
		                geteuid() ? "run as root, or allow user namespaces" : "root needs CAP_SYS_ADMIN");
	if (needs_user_namespace)
		user_namespace = open_namespace(pid, "user");
	ends[server_end] = open_namespace(pid, "net");
	kill(pid, SIGKILL);
	waitpid(pid, NULL, 0);
	return 0;
}

static bool run_at(bool server_end, const char **argv)
{
	pid_t pid = fork();
	int status;

	if (!pid) {
		fcntl(ends[!server_end], F_SETFD, 0); /* So that the command can name the other end. */
		if (enter_user_namespace() && !setns(ends[server_end], CLONE_NEWNET))
			execvp(argv[0], (char **)argv);
		_exit(1);
	}
	return pid > 0 && waitpid(pid, &status, 0) == pid && !status;
}

static bool bring_up(bool server_end, const char *address, const char *mtu)
{
	return IP(server_end, "address", "add", address, "dev", VETH_INTERFACE) &&
	       IP(server_end, "link", "set", VETH_INTERFACE, "mtu", mtu, "up") &&
	       IP(server_end, "link", "set", "lo", "up");
}

static int join_ends(unsigned mtu)
{
	char server_end[32], mtu_text[16];

	snprintf(server_end, sizeof(server_end), "/proc/self/fd/%d", ends[true]);
	snprintf(mtu_text, sizeof(mtu_text), "%u", mtu);
	if (!IP(false, "link", "add", VETH_INTERFACE, "type", "veth", "peer", "name", VETH_INTERFACE, "netns",
	        server_end))
		return til_fail(-EPERM,
		                "cannot make a veth pair; it needs iproute2, the veth module and CAP_NET_ADMIN");
	if (!bring_up(true, VETH_SERVER_IP "/24", mtu_text) || !bring_up(false, VETH_WORKER_IP "/24", mtu_text))
		return til_fail(-EIO, "cannot bring the veth pair up");
	return 0;
}

int veth_create(unsigned mtu)
{
	int status = make_end(false);

	if (!status)
		status = make_end(true);
	if (!status)
		status = join_ends(mtu);
	if (status)
		veth_destroy();
	return status;
}

static void release(int *descriptor)
{
	if (*descriptor >= 0)
		close(*descriptor);
	*descriptor = -1;
}

void veth_destroy(void)
{
	release(&ends[false]);
	release(&ends[true]);
	release(&user_namespace);
}

int veth_enter(bool server_end)
{
	if (!enter_user_namespace() || setns(ends[server_end], CLONE_NEWNET) || unshare(CLONE_NEWNS) ||
	    mount("none", "/", NULL, MS_SLAVE | MS_REC, NULL))
		return til_fail(-errno, "cannot enter a namespace: %s", strerror(errno));
	/* Show this end's interfaces in /sys, as `ip netns exec` does. A container may refuse, which does no harm. */
	mount("sysfs", "/sys", "sysfs", 0, NULL);
	return 0;
}

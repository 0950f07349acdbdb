/* The `kernel` profile: DPDK's af_packet driver, on any Ethernet interface. */
#include "engine/guest.h"
#include "engine/wire.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/if_packet.h>
#include <linux/seccomp.h>
#include <linux/sockios.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>

enum {
	MOST_RING_FRAMES = 1024,
	FEWEST_RING_FRAMES = 64
};

static size_t locked_bytes(const struct wire_setup *setup, unsigned frames)
{
	size_t ports = 0;

	for (unsigned i = 0; i < setup->site->interface_count; i++)
		ports += setup->site->interfaces[i].device_count;
	return ports * setup->lcores * 2 * frames * PACKET_FRAME_BYTES;
}

static bool can_lock(size_t bytes)
{
	void *trial = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);

	return trial != MAP_FAILED && munmap(trial, bytes) == 0;
}

/* The driver locks its rings in memory, so they shrink to fit the limit. */
static int size_rings(struct wire *wire, const struct wire_setup *setup)
{
	struct rlimit limit = {0};

	for (wire->ring_frames = MOST_RING_FRAMES; wire->ring_frames >= FEWEST_RING_FRAMES; wire->ring_frames /= 2)
		if (can_lock(locked_bytes(setup, wire->ring_frames)))
			return 0;
	getrlimit(RLIMIT_MEMLOCK, &limit);
	return til_fail(-ENOMEM,
	                "the kernel profile must lock %zu KiB of memory, but the limit is %zu KiB; "
	                "raise it with ulimit -l, LimitMEMLOCK= or --ulimit memlock=",
	                locked_bytes(setup, FEWEST_RING_FRAMES) >> 10, (size_t)limit.rlim_cur >> 10);
}

static int check(struct wire *wire, const struct wire_setup *setup)
{
	int trial = guest_socket(AF_PACKET, SOCK_RAW, 0);

	if (trial < 0 && errno == EPERM)
		return til_fail(
		        -EPERM,
		        "missing capability: the kernel profile needs CAP_NET_RAW to use %s; run as root, grant it "
		        "(AmbientCapabilities=, --cap-add NET_RAW, setcap cap_net_raw+ep), or on one host set "
		        "`profile` to local",
		        wire->name);
	if (trial < 0)
		return til_fail(-errno, "cannot open a packet socket for %s: %s", wire->name, strerror(errno));
	guest_close(&trial);
	wire->uses_kernel_neighbours = wire->interface->is_bond && setup->site->kernel_has_address;
	return size_rings(wire, setup);
}

/* A port's sockets are found by their interface, so those of two ports on one could not be told apart. */
static bool is_open_already(const struct wire *wire)
{
	struct rte_eth_dev_info info;
	uint16_t port;

	RTE_ETH_FOREACH_DEV (port)
		if (rte_eth_dev_info_get(port, &info) == 0 && info.if_index == wire->device->index)
			return true;
	return false;
}

/* For the calling thread alone, make the requests that change an interface, or join a group, succeed without effect. */
static void renounce_side_effects(void)
{
	struct sock_filter rules[] = {
	        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
	        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_setsockopt, 0, 4),
	        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
	        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SOL_PACKET, 0, 7),
	        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
	        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PACKET_FANOUT, 4, 5),
	        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ioctl, 0, 4),
	        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
	        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SIOCSIFFLAGS, 1, 0),
	        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SIOCSIFHWADDR, 0, 1),
	        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO),
	        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){RTE_DIM(rules), rules}))
		til_log(TIL_LOG_WARNING,
		        "without seccomp (%s), DPDK needs CAP_NET_ADMIN and turns off the interface's promiscuous mode",
		        strerror(errno));
}

struct driver_call {
	int (*run)(const struct driver_call *call);
	const char *arguments;
	uint16_t *port;
	int status;
	char error[TIL_ERROR_MAX];
};

static void *call_on_this_thread(void *context)
{
	struct driver_call *call = context;

	renounce_side_effects();
	call->status = call->run(call);
	snprintf(call->error, sizeof(call->error), "%s", til_last_error());
	return NULL;
}

/*
 * On start DPDK writes the MAC address back to the kernel's interface and clears its promiscuous and multicast flags,
 * which would disturb the host and fail without CAP_NET_ADMIN. On probing it numbers its sockets' group by process
 * id XOR interface index, which two processes can share. So both run on a passing thread that can do neither.
 */
static int call_driver(struct driver_call call)
{
	pthread_t thread;
	int status = til_thread_start(&thread, "til-driver", call_on_this_thread, &call);

	if (status)
		return status;
	pthread_join(thread, NULL);
	return call.status ? til_fail(call.status, "%s", call.error) : 0;
}

static int probe_port(const struct driver_call *call)
{
	return eal_add_port("net_af_packet", call->arguments, call->port);
}

static int start_port(const struct driver_call *call)
{
	return rte_eth_dev_start(*call->port);
}

static int add(struct wire *wire, const struct wire_setup *setup)
{
	char arguments[160];

	if (is_open_already(wire))
		return til_fail(
		        -EALREADY,
		        "this process already uses interface %s; each endpoint on it needs a process of its own",
		        wire->name);
	snprintf(arguments, sizeof(arguments), "iface=%s,qpairs=%u,blocksz=%d,framesz=%d,framecnt=%u,qdisc_bypass=0",
	         wire->name, setup->lcores, PACKET_BLOCK_BYTES, PACKET_FRAME_BYTES, wire->ring_frames);

	int status = call_driver((struct driver_call){probe_port, arguments, &wire->port});

	wire->has_port = !status;
	return status;
}

static int start(uint16_t port)
{
	return call_driver((struct driver_call){start_port, .port = &port});
}

static int started(struct wire *wire, const struct wire_setup *setup)
{
	struct packet_socket sockets[TIL_MAX_LCORES];
	unsigned found = packet_socket_find(wire->device->index, wire->ring_frames, sockets, setup->lcores);
	int status = 0;

	for (unsigned lcore = 0; lcore < found; lcore++)
		wire->queues[lcore].socket = sockets[lcore];
	if (found < setup->lcores)
		return til_fail(-EIO, "cannot find the packet sockets of %s in /proc/self/fd; is /proc mounted?",
		                wire->name);
	for (unsigned lcore = 0; lcore < found && !status; lcore++)
		status = packet_socket_filter(&sockets[lcore], setup->site, wire->device);
	return status ? status : packet_socket_share(sockets, found);
}

const struct wire_driver kernel_driver = {
        .mode = EAL_VIRTUAL,
        .check = check,
        .add = add,
        .start = start,
        .started = started,
};

/* The transport's settings, its poll and its sleep. */
#include "transport/verbs/state.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define BURST 32
/* Checking for connection events takes a system call, so a busy loop does it only once in this many polls. */
#define POLLS_PER_CM_CHECK 4096
#define CONNECTING_SLEEP_NS 50000000
#define DEFAULT_PEER_TIMEOUT_NS 2000000000
#define ECN_CAPABLE 2

static unsigned transport_poll(struct ps_transport *base)
{
	struct verbs_transport *transport = (struct verbs_transport *)base;
	struct ibv_wc completions[BURST];
	int count = transport->has_device ? ibv_poll_cq(transport->cq, BURST, completions) : 0;
	struct verbs_channel *channel;

	for (int i = 0; i < count; i++)
		verbs_complete(transport, &completions[i]);
	if (count < 0)
		LIST_FOREACH (channel, &transport->channels, link)
			verbs_channel_close(channel, "the RDMA device's completion queue has failed");
	/* Completions come first, so that a peer's last answers are taken before its disconnection. */
	if (count > 0 ||
	    !(transport->connecting || transport->events_pending || ++transport->polls % POLLS_PER_CM_CHECK == 0))
		return count > 0 ? count : 0;
	transport->events_pending = false;
	return verbs_handle_events(transport);
}

static void await_events(struct verbs_transport *transport, bool has_device, uint64_t timeout_ns)
{
	struct pollfd watched[] = {
	        {transport->wake_fd, POLLIN},
	        {transport->cm_events->fd, POLLIN},
	        {has_device ? transport->cq_events->fd : -1, POLLIN},
	};
	struct ibv_cq *cq;
	eventfd_t wakes;
	void *unused;

	ppoll(watched, 3, &(struct timespec){timeout_ns / 1000000000, timeout_ns % 1000000000}, NULL);
	if (watched[0].revents)
		eventfd_read(transport->wake_fd, &wakes);
	if (watched[1].revents)
		transport->events_pending = true;
	if (watched[2].revents && !ibv_get_cq_event(transport->cq_events, &cq, &unused)) {
		ibv_ack_cq_events(cq, 1);
		transport->cq_is_armed = false;
		/* Another sleeper would otherwise wait on a queue that is no longer armed. */
		if (transport->sleepers > 1)
			eventfd_write(transport->wake_fd, 1);
	}
}

void ps_verbs_transport_sleep(struct ps_transport *base, uint64_t timeout_ns)
{
	struct verbs_transport *transport = (struct verbs_transport *)base;
	bool has_device = transport->has_device;

	if ((transport->connecting || !has_device) && timeout_ns > CONNECTING_SLEEP_NS)
		timeout_ns = CONNECTING_SLEEP_NS;
	transport->sleepers++;
	/* Arming announces only later completions, so the caller must poll once more before it may sleep. */
	if (has_device && !atomic_exchange(&transport->cq_is_armed, true))
		ibv_req_notify_cq(transport->cq, 0);
	else if (!atomic_exchange(&transport->woken, false) && !transport->events_pending)
		await_events(transport, has_device, timeout_ns);
	transport->sleepers--;
}

void ps_verbs_transport_wake(struct ps_transport *base)
{
	struct verbs_transport *transport = (struct verbs_transport *)base;

	transport->woken = true;
	if (transport->sleepers)
		eventfd_write(transport->wake_fd, 1);
}

static void transport_destroy(struct ps_transport *base)
{
	struct verbs_transport *transport = (struct verbs_transport *)base;

	for (struct verbs_channel *channel = LIST_FIRST(&transport->channels), *next; channel; channel = next) {
		next = LIST_NEXT(channel, link);
		verbs_channel_free(channel);
	}
	verbs_device_close(transport);
	if (transport->cm_events)
		rdma_destroy_event_channel(transport->cm_events);
	if (transport->wake_fd >= 0)
		close(transport->wake_fd);
	free(transport);
}

/* An IPv4 address if the interface has one, else a global IPv6 one. */
static int find_interface_address(const char *name, struct sockaddr_storage *source)
{
	struct ifaddrs *list;

	if (getifaddrs(&list))
		return til_fail(-errno, "cannot list the interfaces: %s", strerror(errno));
	for (const struct ifaddrs *entry = list; entry && source->ss_family != AF_INET; entry = entry->ifa_next) {
		const struct sockaddr_in6 *v6 = (const struct sockaddr_in6 *)entry->ifa_addr;

		if (!v6 || strcmp(entry->ifa_name, name))
			continue;
		if (entry->ifa_addr->sa_family == AF_INET)
			memcpy(source, entry->ifa_addr, sizeof(struct sockaddr_in));
		else if (v6->sin6_family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&v6->sin6_addr))
			memcpy(source, v6, sizeof(*v6));
	}
	freeifaddrs(list);
	if (!source->ss_family)
		return til_fail(-EADDRNOTAVAIL, "there is no interface \"%s\" with an address; `ip address` lists them",
		                name);
	return 0;
}

static int choose_source(const struct til_settings *settings, struct sockaddr_storage *source)
{
	char first[64];

	if (sscanf(til_settings_text(settings, "address"), "%63[^/]", first) == 1) {
		if (inet_pton(AF_INET, first, &((struct sockaddr_in *)source)->sin_addr) == 1)
			source->ss_family = AF_INET;
		else if (inet_pton(AF_INET6, first, &((struct sockaddr_in6 *)source)->sin6_addr) == 1)
			source->ss_family = AF_INET6;
		return 0;
	}
	if (sscanf(til_settings_text(settings, "interface"), "%63[^,]", first) == 1)
		return find_interface_address(first, source);
	return 0;
}

/* The NIC tries eight times, waiting 4.096 us times 2 to this power for each. rdma_cm's own choice is 19: 2 s. */
static uint8_t ack_timeout(const struct til_settings *settings)
{
	uint64_t timeout_ns = til_settings_given(settings, "peer-timeout")
	                              ? til_settings_number(settings, "peer-timeout")
	                              : DEFAULT_PEER_TIMEOUT_NS;
	uint8_t power = 1;

	while (power < 31 && (UINT64_C(8) * 4096 << power) < timeout_ns)
		power++;
	return power;
}

static int open_events(struct verbs_transport *transport)
{
	transport->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (transport->wake_fd < 0)
		return til_fail(-errno, "cannot make an eventfd: %s", strerror(errno));
	transport->cm_events = rdma_create_event_channel();
	if (!transport->cm_events || fcntl(transport->cm_events->fd, F_SETFL, O_NONBLOCK))
		return til_fail(-ENODEV,
		                "the verbs transport finds no RDMA device (%s). `rdma link` must list one, with "
		                "rdma_ucm loaded and /dev/infiniband open to this user; or use TILLITE_TRANSPORT=dpdk",
		                strerror(errno));
	return 0;
}

int ps_verbs_transport_create(const struct til_settings *settings, struct ps_transport **created)
{
	static const struct ps_transport_ops ops = {
	        verbs_connect,    transport_poll,    verbs_register,
	        verbs_unregister, transport_destroy, verbs_reserve_receives,
	};
	struct verbs_transport *transport = calloc(1, sizeof(*transport));
	int status;

	if (!transport)
		return til_fail(-ENOMEM, "out of memory for a transport");
	transport->base.ops = &ops;
	transport->traffic_class = (uint8_t)(til_settings_number(settings, "dscp") << 2 |
	                                     (til_settings_number(settings, "ecn") ? ECN_CAPABLE : 0));
	transport->ack_timeout = ack_timeout(settings);
	status = open_events(transport);
	if (!status)
		status = choose_source(settings, &transport->source);
	if (status)
		transport_destroy(&transport->base);
	else
		*created = &transport->base;
	return status;
}

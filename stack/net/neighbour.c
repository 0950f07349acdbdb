/*
 * The neighbour cache. Entries age only when they are used, so that an idle stack has no timer. A stale MAC address is
 * still used while it is resolved again, and is forgotten only if a whole series of requests fails.
 */
#include "net/explain.h"

#include <stdlib.h>

#define FRESH_NS (30 * NET_S)
#define FIRST_WAIT_NS (2 * NET_MS)
#define LONGEST_WAIT_NS (256 * NET_MS)
/* Two different answers this close together are two machines, not one that moved. */
#define CONFLICT_WINDOW_NS (50 * NET_MS)

enum {
	REQUESTS_IN_SERIES = 16,
	REQUESTS_TO_SEEM_SILENT = 5
};

static unsigned bucket_of(const uint8_t ip[16])
{
	return (unsigned)((be64toh(til_load64(ip + 8)) * UINT64_C(0x9e3779b97f4a7c15)) >> 32) % NET_HOST_BUCKETS;
}

struct net_host *net_find_host(struct til_stack *stack, unsigned link, const uint8_t ip[16])
{
	struct net_host *host;

	LIST_FOREACH (host, &stack->net->buckets[bucket_of(ip)], in_bucket)
		if (host->link == link && memcmp(host->ip, ip, 16) == 0)
			return host;
	return NULL;
}

static void forget(struct net_host *host)
{
	struct til_net *net = host->stack->net;

	til_timer_cancel(&host->stack->timers, &host->retry);
	LIST_REMOVE(host, in_bucket);
	TAILQ_REMOVE(&net->by_use, host, by_use);
	net->host_count--;
	free(host);
}

void net_forget_link(struct til_stack *stack, unsigned link)
{
	for (struct net_host *host = TAILQ_FIRST(&stack->net->by_use), *next; host; host = next) {
		next = TAILQ_NEXT(host, by_use);
		if (host->link == link)
			forget(host);
	}
}

static void request(struct til_timer *timer)
{
	struct net_host *host = til_container_of(timer, struct net_host, retry);
	struct til_stack *stack = host->stack;
	struct til_link *link = stack->links[host->link];
	uint64_t wait_ns = FIRST_WAIT_NS << host->requests;

	if (host->requests == REQUESTS_IN_SERIES) {
		host->requests = 0;
		host->resolved = false;
		host->gave_up = true;
		return;
	}
	host->requests++;
	til_timer_set(&stack->timers, timer, stack->now_ns + (wait_ns < LONGEST_WAIT_NS ? wait_ns : LONGEST_WAIT_NS));
	if (!link->options.driver_resolves)
		net_ask(stack, link, host->ip);
	else if (stack->net->resolver)
		stack->net->resolver(stack->net->resolver_context, host->link, host->ip);
}

struct net_host *net_get_host(struct til_stack *stack, unsigned link, const uint8_t ip[16])
{
	struct til_net *net = stack->net;
	struct net_host *host = net_find_host(stack, link, ip);

	if (host) {
		TAILQ_REMOVE(&net->by_use, host, by_use);
	} else {
		host = malloc(sizeof(*host));
		if (!host)
			return NULL;
		*host = (struct net_host){.stack = stack, .link = (uint8_t)link, .retry.fire = request};
		memcpy(host->ip, ip, 16);
		LIST_INSERT_HEAD(&net->buckets[bucket_of(ip)], host, in_bucket);
		if (++net->host_count > NET_MAX_HOSTS)
			forget(TAILQ_FIRST(&net->by_use));
	}
	TAILQ_INSERT_TAIL(&net->by_use, host, by_use);
	return host;
}

void net_refresh(struct net_host *host, uint64_t age_ns)
{
	if (!host->retry.is_set && (!host->resolved || host->stack->now_ns - host->confirmed_ns > age_ns))
		request(&host->retry);
}

bool net_is_silent(const struct net_host *host)
{
	return !host->resolved || host->gave_up || host->requests >= REQUESTS_TO_SEEM_SILENT;
}

static void confirm(struct net_host *host, const uint8_t mac[6])
{
	bool changed = !host->resolved || memcmp(host->mac, mac, 6) != 0;

	til_timer_cancel(&host->stack->timers, &host->retry);
	memcpy(host->mac, mac, 6);
	host->resolved = true;
	host->gave_up = false;
	host->requests = 0;
	host->confirmed_ns = host->stack->now_ns;
	if (changed && host->is_used)
		host->stack->net->on_neighbour_change(host->stack);
}

static void note_conflict(const struct til_stack *stack, struct net_conflict *conflict, const uint8_t other_mac[6])
{
	*conflict = (struct net_conflict){.seen = true, .seen_ns = stack->now_ns};
	memcpy(conflict->other_mac, other_mac, 6);
}

static void note_own_conflict(struct til_stack *stack, struct til_link *link, const uint8_t other_mac[6])
{
	bool first = !stack->net->conflict.seen;
	char text[TIL_ERROR_MAX];

	til_counter_add(&link->counters.address_conflicts, 1);
	note_conflict(stack, &stack->net->conflict, other_mac);
	if (first && stack->options.lcore == 0 && net_explain_own_conflict(stack, text, sizeof(text)))
		til_log(TIL_LOG_WARNING, "%s", text);
}

void net_learn(struct til_stack *stack, struct til_link *link, const uint8_t ip[16], const uint8_t mac[6],
               bool asking_us)
{
	if (!ip_is_set(ip) || net_is_own_mac(stack, mac))
		return;
	if (net_is_own_ip(stack, ip)) {
		note_own_conflict(stack, link, mac);
		return;
	}

	struct net_host *host = net_find_host(stack, link->index, ip);

	/* Hosts that only ask for our address may fill half of the cache, so they cannot evict next hops in use. */
	if (!host && asking_us && stack->net->host_count < NET_MAX_HOSTS / 2)
		host = net_get_host(stack, link->index, ip);
	if (!host)
		return;
	if (host->resolved && memcmp(host->mac, mac, 6) != 0 && stack->now_ns - host->confirmed_ns < CONFLICT_WINDOW_NS)
		note_conflict(stack, &host->conflict, host->mac);
	confirm(host, mac);
}

bool net_answers_on(const struct til_stack *stack, const struct til_link *link)
{
	return stack->options.lcore == 0 && !link->options.kernel_answers && !link->options.driver_resolves;
}

bool til_net_resolve(struct til_stack *stack, unsigned link, const struct til_address *peer, uint8_t mac[6])
{
	const struct til_link *over = stack->links[link];

	if (over->options.point_to_point || over->options.sockets || net_is_own_ip(stack, peer->ip)) {
		memcpy(mac, over->options.point_to_point ? over->options.peer_mac : over->options.mac, 6);
		return true;
	}

	const uint8_t *next_hop = over->up ? net_next_hop(stack, over, peer->ip) : NULL;
	struct net_host *host = next_hop ? net_get_host(stack, link, next_hop) : NULL;

	if (!host)
		return false;
	host->is_used = true;
	net_refresh(host, FRESH_NS);
	if (host->resolved)
		memcpy(mac, host->mac, 6);
	return host->resolved;
}

void til_stack_set_resolver(struct til_stack *stack, til_resolver_fn *resolver, void *context)
{
	stack->net->resolver = resolver;
	stack->net->resolver_context = context;
}

void til_stack_set_neighbour(struct til_stack *stack, unsigned link, const uint8_t ip[16], const uint8_t mac[6])
{
	struct net_host *host = net_find_host(stack, link, ip);

	if (host)
		confirm(host, mac);
}

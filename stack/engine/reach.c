/* Choosing the way to a peer, and saying what is wrong when there is none. */
#include "engine/engine.h"
#include "host/interface.h"
#include "net/ip.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

static bool is_own_interface(const struct endpoint_config *endpoint, const char *name)
{
	for (unsigned i = 0; i < endpoint->interface_count; i++)
		if (!strcmp(endpoint->interfaces[i].name, name))
			return true;
	return false;
}

static int check_route(const struct til_engine *engine, const struct til_address *peer)
{
	const struct endpoint_config *endpoint = &engine->endpoint;
	const char *interface = endpoint->interface_count ? endpoint->interfaces[0].name : engine->ports.ports[0]->name;
	char own[TIL_ADDRESS_TEXT_MAX], other[TIL_ADDRESS_TEXT_MAX], source[TIL_ADDRESS_TEXT_MAX];
	struct til_route route;

	ip_format(endpoint->address.ip, own);
	ip_format(peer->ip, other);
	if (ip_family(peer->ip) != ip_family(endpoint->address.ip))
		return til_fail(-ENETUNREACH,
		                "no route to %s from %s: one is IPv4 and the other IPv6; set `address` alike on both",
		                other, own);
	if (ip_in_subnet(peer->ip, endpoint->address.ip, endpoint->prefix_length))
		return 0;

	bool kernel_routes = endpoint->interface_count && til_host_route(peer, NULL, &route) == 0;
	bool elsewhere = kernel_routes && !is_own_interface(endpoint, route.interface);
	bool directly = kernel_routes && !memcmp(route.next_hop.ip, peer->ip, sizeof(peer->ip));

	if (elsewhere && !endpoint->gateway_given && (directly || !ip_is_set(endpoint->gateway)))
		return til_fail(-EXDEV,
		                "wrong interface: %s (%s/%u) has no route to %s, which the kernel reaches by %s (%s); "
		                "set `interface` to %s, unless the peer names the wrong one",
		                interface, own, endpoint->prefix_length, other, route.interface,
		                ip_format(route.source.ip, source), route.interface);
	if (ip_is_set(endpoint->gateway) || (kernel_routes && engine->ports.ports[0]->link_options.driver_resolves))
		return 0;
	return til_fail(-ENETUNREACH,
	                "no route to %s from %s (%s/%u): it is on another subnet and there is no gateway; "
	                "add a route or set `gateway`, and check `interface` at both ends",
	                other, interface, own, endpoint->prefix_length);
}

/* The kernel may send by any interface, and to this host too. */
static int reach_by_sockets(const struct til_engine *engine, const struct til_address *peer)
{
	struct port *port = engine->ports.ports[0];
	struct til_route route;
	int status = til_host_route(peer, NULL, &route);

	if (!status && memcmp(route.next_hop.ip, peer->ip, sizeof(peer->ip)) != 0)
		port->ops->probe_path(port, peer);
	return status;
}

enum whereabouts {
	PEER_UNKNOWN,
	PEER_ON_OTHER_HOST,
	PEER_OF_OTHER_USER /* On this host, and it offers this user no local link. */
};

static int reach_by_network(const struct til_engine *engine, const struct til_address *peer, enum whereabouts where)
{
	bool shares_ip = !memcmp(peer->ip, engine->endpoint.address.ip, sizeof(peer->ip));
	char text[TIL_ADDRESS_TEXT_MAX];

	til_address_format(peer, text);
	if (engine->network_ports && engine->ports.ports[0]->link_options.sockets &&
	    address_compare(peer, &engine->endpoint.address) &&
	    ip_family(peer->ip) == ip_family(engine->endpoint.address.ip))
		return reach_by_sockets(engine, peer);
	if (where == PEER_OF_OTHER_USER && (shares_ip || !engine->network_ports))
		return til_fail(-EACCES,
		                "another user: %s is on this host, and shares memory only with its own user; give the "
		                "whole job a `token`, and keep its processes in one user namespace",
		                text);
	if (!engine->network_ports)
		return til_fail(-ENETUNREACH,
		                "no route to %s: it is not a process in this network namespace, and the local profile "
		                "reaches no other; set `interface` at both ends",
		                text);
	if (where == PEER_ON_OTHER_HOST && shares_ip)
		return til_fail(-EADDRINUSE,
		                "duplicate address: %s has this endpoint's IP address, but is on another host; give "
		                "each its own `address`",
		                text);
	return check_route(engine, peer);
}

void reach_write_locator(struct til_engine *engine)
{
	const struct endpoint_config *endpoint = &engine->endpoint;
	char address[TIL_ADDRESS_TEXT_MAX];
	int used = snprintf(engine->locator, sizeof(engine->locator), "%s host=%016" PRIx64,
	                    til_address_format(&endpoint->address, address), endpoint->host_id);

	if (*endpoint->link_key)
		snprintf(engine->locator + used, sizeof(engine->locator) - (size_t)used, " user=%u key=%s", geteuid(),
		         endpoint->link_key);
}

static int connect_locally(struct til_engine *engine, const char *locator, const struct til_address *address,
                           uint64_t timeout_ns)
{
	const char *user = strstr(locator, " user="), *key = strstr(locator, " key=");
	struct local_peer peer = {*address, geteuid()};

	if (user && key) {
		peer.user = (uid_t)strtoul(user + strlen(" user="), NULL, 10);
		snprintf(peer.link_key, sizeof(peer.link_key), "%s", key + strlen(" key="));
	}
	return engine_local_port(engine)->ops->connect(engine_local_port(engine), &peer, timeout_ns);
}

int til_engine_reach(struct til_engine *engine, const char *locator, uint64_t timeout_ns, struct til_address *address)
{
	const char *host = strstr(locator, " host=");
	bool is_elsewhere = host && strtoull(host + strlen(" host="), NULL, 16) != engine->endpoint.host_id;
	char text[TIL_CARD_MAX];

	if (engine->inherited)
		return engine_refuse_inherited();
	snprintf(text, sizeof(text), "%.*s", (int)strcspn(locator, " \r\n"), locator);

	int status = til_address_parse(text, address);

	if (status)
		return status;
	if (is_elsewhere)
		return reach_by_network(engine, address, PEER_ON_OTHER_HOST);
	status = connect_locally(engine, locator, address, timeout_ns);
	if (status == -EACCES)
		return reach_by_network(engine, address, PEER_OF_OTHER_USER);
	return status == -ECONNREFUSED && !host ? reach_by_network(engine, address, PEER_UNKNOWN) : status;
}

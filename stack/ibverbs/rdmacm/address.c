/* Binding, and resolving addresses and routes. The stack finds neighbours when it sends, so nothing here waits. */
#include "rdmacm.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <tillite/host.h>
#include <unistd.h>

enum {
	HOP_LIMIT = 64,
	FIRST_DYNAMIC_PORT = 0xc000,
	EXACTLY = 2, /* A selector of a path record. */
};

/* 0 for a family that RoCE does not use. */
static socklen_t size_of(const struct sockaddr *address)
{
	if (address && address->sa_family == AF_INET)
		return sizeof(struct sockaddr_in);
	return address && address->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6) : 0;
}

/* Both families keep the port in the same place. */
static __be16 *port_in(struct sockaddr_storage *address)
{
	return &((struct sockaddr_in *)address)->sin_port;
}

static struct til_address gid_of(const struct sockaddr *address)
{
	struct til_address gid = {.ip = {[10] = 0xff, 0xff}};

	if (address->sa_family == AF_INET)
		memcpy(gid.ip + 12, &((const struct sockaddr_in *)address)->sin_addr, 4);
	else
		memcpy(gid.ip, &((const struct sockaddr_in6 *)address)->sin6_addr, 16);
	return gid;
}

static void set_address(struct sockaddr_storage *address, const struct til_address *gid, __be16 port)
{
	*address = (struct sockaddr_storage){.ss_family = til_address_is_ipv4(gid) ? AF_INET : AF_INET6};
	if (address->ss_family == AF_INET)
		memcpy(&((struct sockaddr_in *)address)->sin_addr, gid->ip + 12, 4);
	else
		memcpy(&((struct sockaddr_in6 *)address)->sin6_addr, gid->ip, 16);
	*port_in(address) = port;
}

static bool is_any(const struct sockaddr *address)
{
	struct til_address gid = gid_of(address);

	return til_address_is_ipv4(&gid) ? !memcmp(gid.ip + 12, &in6addr_any, 4) : !memcmp(gid.ip, &in6addr_any, 16);
}

bool cma_is_loopback(const struct sockaddr *address)
{
	struct til_address gid = gid_of(address);

	return til_address_is_ipv4(&gid) ? gid.ip[12] == IN_LOOPBACKNET : !memcmp(gid.ip, &in6addr_loopback, 16);
}

static bool is_own(const struct sockaddr *address)
{
	return is_any(address) || cma_is_loopback(address) || !memcmp(gid_of(address).ip, cma_device()->gid.ip, 16);
}

static int check_source(const struct sockaddr *address)
{
	char given[TIL_ADDRESS_TEXT_MAX], own[TIL_ADDRESS_TEXT_MAX];

	if (!size_of(address))
		return cma_result(address ? EAFNOSUPPORT : EINVAL);
	if (is_own(address))
		return 0;

	struct til_address gid = gid_of(address);

	til_log(TIL_LOG_INFO, "rdma_cm cannot use %s, because tillite0 is at %s; `interface` and `address` choose that",
	        til_address_format(&gid, given), til_address_format(&cma_device()->gid, own));
	return cma_result(ENODEV);
}

int rdma_bind_addr(struct rdma_cm_id *public, struct sockaddr *address)
{
	struct cma_id *id = cma_id_of(public);
	struct sockaddr_storage bound = {0};

	if (id->state != CMA_IDLE)
		return cma_result(EINVAL);
	if (check_source(address) || cma_start())
		return -1;
	memcpy(&bound, address, size_of(address));

	uint16_t service = be16toh(*port_in(&bound));
	int error = til_cm_bind(cma_lock(), (enum til_cm_port_space) public->ps, &service, &id->service);

	cma_unlock();
	if (error)
		return cma_result(error);
	*port_in(&bound) = htobe16(service);
	public->route.addr.src_storage = bound;
	id->state = CMA_BOUND;
	if (!is_any(address))
		cma_attach(id);
	return 0;
}

/* Such a port is not reserved, which would cost descriptors for each connection. It only labels the request. */
static __be16 make_up_port(void)
{
	static atomic_uint count;
	unsigned spread = (unsigned)getpid() * 0x9e3779b1u >> 16;

	return htobe16((uint16_t)(FIRST_DYNAMIC_PORT | (spread + count++)));
}

static bool is_reachable(const struct til_address *peer)
{
	const struct cma_device *device = cma_device();
	char text[TIL_ADDRESS_TEXT_MAX];
	struct til_route route;

	if (til_address_is_ipv4(peer) != til_address_is_ipv4(&device->gid))
		til_log(TIL_LOG_WARNING,
		        "no route to %s: tillite0 has an address of the other IP version; set `address`",
		        til_address_format(peer, text));
	else if (device->kernel_routes && til_host_route(peer, NULL, &route))
		til_log(TIL_LOG_WARNING, "%s", til_last_error());
	else
		return true;
	return false;
}

static int report(struct cma_id *id, enum rdma_cm_event_type type, int status)
{
	return cma_post(&(struct rdma_cm_event){.id = &id->id, .event = type, .status = status}) ? -1
	                                                                                         : cma_complete(id);
}

static int take_source(struct cma_id *id, struct sockaddr *source)
{
	if (id->state == CMA_BOUND)
		return 0;
	if (id->state != CMA_IDLE)
		return cma_result(EINVAL);
	if (!source || !source->sa_family)
		return 0;
	if (check_source(source))
		return -1;
	return ((struct sockaddr_in *)source)->sin_port ? rdma_bind_addr(&id->id, source) : 0;
}

int rdma_resolve_addr(struct rdma_cm_id *public, struct sockaddr *source, struct sockaddr *destination, int timeout_ms)
{
	struct cma_id *id = cma_id_of(public);
	struct rdma_addr *addresses = &public->route.addr;

	(void)timeout_ms;
	if (!size_of(destination))
		return cma_result(destination ? EAFNOSUPPORT : EINVAL);
	if (take_source(id, source) || cma_start())
		return -1;

	struct til_address named = gid_of(destination), own = cma_device()->gid;
	bool is_local = is_own(destination);

	if (!is_local && !is_reachable(&named))
		return report(id, RDMA_CM_EVENT_ADDR_ERROR, -ENETUNREACH);
	cma_attach(id);
	memmove(&addresses->dst_storage, destination, size_of(destination));
	set_address(&addresses->src_storage, cma_is_loopback(destination) ? &named : &own,
	            id->service ? *port_in(&addresses->src_storage) : make_up_port());
	memcpy(addresses->addr.ibaddr.dgid.raw, is_local ? own.ip : named.ip, sizeof(own.ip));
	id->state = CMA_ADDRESS_RESOLVED;
	return report(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
}

static void set_path(struct cma_id *id)
{
	struct rdma_route *route = &id->id.route;

	id->path = (struct ibv_sa_path_rec){
	        .dgid = route->addr.addr.ibaddr.dgid,
	        .sgid = route->addr.addr.ibaddr.sgid,
	        .hop_limit = HOP_LIMIT,
	        .traffic_class = id->tos,
	        .reversible = 1,
	        .numb_path = 1,
	        .pkey = CMA_PKEY,
	        .mtu_selector = EXACTLY,
	        .mtu = cma_device()->active_mtu,
	};
	route->path_rec = &id->path;
	route->num_paths = 1;
}

int rdma_resolve_route(struct rdma_cm_id *public, int timeout_ms)
{
	struct cma_id *id = cma_id_of(public);

	(void)timeout_ms;
	if (id->state != CMA_ADDRESS_RESOLVED)
		return cma_result(EINVAL);
	set_path(id);
	id->state = CMA_ROUTE_RESOLVED;
	return report(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
}

void cma_describe_request(struct cma_id *id, const struct cma_id *listener, const struct til_cm_terms *terms)
{
	struct rdma_addr *addresses = &id->id.route.addr;

	set_address(&addresses->src_storage, &cma_device()->gid, listener->id.route.addr.src_sin.sin_port);
	set_address(&addresses->dst_storage, &terms->peer, htobe16(terms->peer_service));
	memcpy(addresses->addr.ibaddr.dgid.raw, terms->peer.ip, sizeof(terms->peer.ip));
	set_path(id);
}

struct til_address cma_peer(const struct cma_id *id)
{
	struct til_address peer = {0};

	memcpy(peer.ip, id->id.route.addr.addr.ibaddr.dgid.raw, sizeof(peer.ip));
	return peer;
}

struct ibv_ah_attr cma_address_vector(const struct cma_id *id)
{
	return (struct ibv_ah_attr){
	        .grh = {.dgid = id->id.route.addr.addr.ibaddr.dgid, .hop_limit = HOP_LIMIT, .traffic_class = id->tos},
	        .is_global = 1,
	        .port_num = CMA_PORT_NUM,
	};
}

__be16 rdma_get_src_port(struct rdma_cm_id *id)
{
	return *port_in(&id->route.addr.src_storage);
}

__be16 rdma_get_dst_port(struct rdma_cm_id *id)
{
	return *port_in(&id->route.addr.dst_storage);
}

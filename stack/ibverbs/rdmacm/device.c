/* The one device that rdma_cm offers, and the way to its stack. */
#include "../endpoint.h"
#include "rdmacm.h"

#include <stdatomic.h>
#include <stdlib.h>

static pthread_mutex_t open_lock = PTHREAD_MUTEX_INITIALIZER;
static struct cma_device device;
static atomic_bool is_open;
static struct til_ibv_endpoint *_Atomic endpoint;

static void start_afresh_in_child(void)
{
	pthread_mutex_init(&open_lock, NULL);
	is_open = false;
	endpoint = NULL;
	cma_forget_ids();
}

static struct ibv_context *open_context(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = NULL;
	int error = ENODEV;

	for (struct ibv_device **at = devices; at && *at && !context; at++)
		if (!strcmp((*at)->name, "tillite0") && !(context = ibv_open_device(*at)))
			error = errno;
	if (devices)
		ibv_free_device_list(devices);
	errno = error;
	return context;
}

static bool leaves_routes_to_kernel(void)
{
	struct til_settings *settings = NULL;
	bool does = !til_settings_load(NULL, NULL, &settings) && til_host_kernel_can_route(settings);

	til_settings_free(settings);
	return does;
}

static void open_device(void)
{
	static bool watches_forks;
	struct ibv_port_attr port = {0};

	if (!(device.verbs = open_context()))
		return;
	ibv_query_port(device.verbs, CMA_PORT_NUM, &port);
	device.active_mtu = (uint8_t)port.active_mtu;
	device.gid = til_ibv_interface()->address;
	device.kernel_routes = leaves_routes_to_kernel();
	if (!watches_forks)
		pthread_atfork(NULL, NULL, start_afresh_in_child);
	is_open = watches_forks = true;
}

const struct cma_device *cma_device(void)
{
	if (is_open)
		return &device;
	pthread_mutex_lock(&open_lock);
	if (!is_open)
		open_device();
	pthread_mutex_unlock(&open_lock);
	return is_open ? &device : NULL;
}

static void at_exit(struct til_ibv_endpoint *ending)
{
	(void)ending;
	cma_disconnect_all();
}

int cma_start(void)
{
	if (endpoint)
		return 0;
	if (!cma_device())
		return -1;
	pthread_mutex_lock(&open_lock);
	if (!endpoint && (device.pd = ibv_alloc_pd(device.verbs))) {
		til_ibv_endpoint()->at_exit = at_exit;
		endpoint = til_ibv_endpoint();
	}
	pthread_mutex_unlock(&open_lock);
	return endpoint ? 0 : -1;
}

void cma_attach(struct cma_id *id)
{
	struct rdma_ib_addr *address = &id->id.route.addr.addr.ibaddr;

	id->id.verbs = device.verbs;
	id->id.port_num = CMA_PORT_NUM;
	if (!id->id.pd)
		id->id.pd = device.pd;
	memcpy(address->sgid.raw, device.gid.ip, sizeof(address->sgid.raw));
	address->pkey = CMA_PKEY;
}

struct til_stack *cma_lock(void)
{
	til_ibv_lock(endpoint);
	return endpoint->stack;
}

void cma_unlock(void)
{
	til_ibv_unlock(endpoint);
}

struct ibv_context **rdma_get_devices(int *count)
{
	struct ibv_context **list = cma_device() ? calloc(2, sizeof(struct ibv_context *)) : NULL;

	if (list)
		list[0] = device.verbs;
	if (count)
		*count = list != NULL;
	return list;
}

void rdma_free_devices(struct ibv_context **list)
{
	free(list);
}

/* Ids and their options, and the endpoints that bundle an id with its address and queue pair. */
#include "rdmacm.h"

#include <rdma/rdma_verbs.h>
#include <stdlib.h>

enum {
	LARGEST_ACK_TIMEOUT = 31,
	RESOLVE_MS = 2000
};

static LIST_HEAD(, cma_id) all_ids;

struct cma_id *cma_new_id(enum rdma_port_space port_space)
{
	struct cma_id *id = calloc(1, sizeof(*id));

	if (!id)
		return NULL;
	id->id.ps = port_space;
	id->id.qp_type = port_space == RDMA_PS_UDP ? IBV_QPT_UD : IBV_QPT_RC;
	pthread_mutex_lock(&cma_mutex);
	LIST_INSERT_HEAD(&all_ids, id, among_all);
	pthread_mutex_unlock(&cma_mutex);
	return id;
}

void cma_disconnect_all(void)
{
	struct cma_id *id;

	pthread_mutex_lock(&cma_mutex);
	LIST_FOREACH (id, &all_ids, among_all) {
		if (!id->connection)
			continue;
		/* Other threads may still use the id, but must not be woken to do so while the process exits. */
		til_cm_set_handler(id->connection, NULL, NULL);
		if (til_cm_disconnect(id->connection))
			til_cm_reject(id->connection, NULL, 0);
	}
	pthread_mutex_unlock(&cma_mutex);
}

void cma_forget_ids(void)
{
	struct cma_id *id;

	pthread_mutex_init(&cma_mutex, NULL);
	LIST_FOREACH (id, &all_ids, among_all)
		id->service = id->connection = NULL;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **created, void *context,
                   enum rdma_port_space port_space)
{
	if (port_space != RDMA_PS_TCP && port_space != RDMA_PS_UDP)
		return cma_result(EOPNOTSUPP);

	struct cma_id *id = cma_device() ? cma_new_id(port_space) : NULL;

	if (!id)
		return -1;
	id->id.context = context;
	id->id.channel = channel ? channel : rdma_create_event_channel();
	if (!id->id.channel) {
		int error = errno;

		rdma_destroy_id(&id->id);
		return cma_result(error);
	}
	id->is_synchronous = !channel;
	*created = &id->id;
	return 0;
}

int rdma_destroy_id(struct rdma_cm_id *public)
{
	struct cma_id *id = cma_id_of(public), *request;

	if (id->connection || id->service) {
		cma_lock();
		til_cm_destroy(id->connection);
		til_cm_destroy(id->service);
		id->connection = id->service = NULL;
		cma_unlock();
	}
	while ((request = cma_withdraw_events(id)))
		rdma_destroy_id(&request->id);
	cma_leave_channel(id);
	cma_await_acknowledgements(id);
	pthread_mutex_lock(&cma_mutex);
	LIST_REMOVE(id, among_all);
	pthread_mutex_unlock(&cma_mutex);
	free(id);
	return 0;
}

int rdma_set_option(struct rdma_cm_id *public, int level, int name, void *value, size_t size)
{
	struct cma_id *id = cma_id_of(public);

	if (level != RDMA_OPTION_ID)
		return cma_result(EOPNOTSUPP);
	switch (name) {
	case RDMA_OPTION_ID_TOS:
		if (size != sizeof(id->tos))
			return cma_result(EINVAL);
		id->tos = *(uint8_t *)value;
		return 0;
	case RDMA_OPTION_ID_ACK_TIMEOUT:
		if (size != sizeof(id->ack_timeout) || public->qp_type != IBV_QPT_RC)
			return cma_result(EINVAL);
		id->ack_timeout = (uint8_t)til_min(*(uint8_t *)value, LARGEST_ACK_TIMEOUT);
		return 0;
	/* A port is free again as soon as its id is gone, and the device has one address, of one family. */
	case RDMA_OPTION_ID_REUSEADDR:
	case RDMA_OPTION_ID_AFONLY:
		return cma_result(size == sizeof(int) ? 0 : EINVAL);
	default:
		return cma_result(EOPNOTSUPP);
	}
}

static int prepare_to_listen(struct cma_id *id, const struct rdma_addrinfo *address, struct ibv_pd *pd,
                             const struct ibv_qp_init_attr *queue_pair)
{
	if (rdma_bind_addr(&id->id, address->ai_src_addr))
		return -1;
	if (pd)
		id->id.pd = pd;
	id->makes_queue_pairs = queue_pair;
	if (queue_pair)
		id->queue_pair = *queue_pair;
	return 0;
}

static int prepare_to_connect(struct rdma_cm_id *id, const struct rdma_addrinfo *address, struct ibv_pd *pd,
                              struct ibv_qp_init_attr *queue_pair)
{
	if (rdma_resolve_addr(id, address->ai_src_addr, address->ai_dst_addr, RESOLVE_MS) ||
	    rdma_resolve_route(id, RESOLVE_MS))
		return -1;
	return queue_pair ? rdma_create_qp(id, pd, queue_pair) : 0;
}

int rdma_create_ep(struct rdma_cm_id **created, struct rdma_addrinfo *address, struct ibv_pd *pd,
                   struct ibv_qp_init_attr *queue_pair)
{
	struct rdma_cm_id *id;

	if (rdma_create_id(NULL, &id, NULL, address->ai_port_space))
		return -1;
	if (queue_pair)
		queue_pair->qp_type = id->qp_type;

	int failed = address->ai_qp_type && address->ai_qp_type != (int)id->qp_type ? cma_result(EOPNOTSUPP)
	             : address->ai_flags & RAI_PASSIVE ? prepare_to_listen(cma_id_of(id), address, pd, queue_pair)
	                                               : prepare_to_connect(id, address, pd, queue_pair);
	int error = errno;

	if (!failed) {
		*created = id;
		return 0;
	}
	rdma_destroy_ep(id);
	return cma_result(error);
}

void rdma_destroy_ep(struct rdma_cm_id *id)
{
	if (id->qp)
		rdma_destroy_qp(id);
	if (id->srq)
		rdma_destroy_srq(id);
	rdma_destroy_id(id);
}

int rdma_get_request(struct rdma_cm_id *public, struct rdma_cm_id **request)
{
	struct cma_id *listener = cma_id_of(public);
	struct ibv_qp_init_attr queue_pair = listener->queue_pair;

	if (!listener->is_synchronous || listener->state != CMA_LISTENING)
		return cma_result(EINVAL);
	if (cma_complete(listener))
		return -1;

	struct rdma_cm_id *id = public->event->id;

	id->event = public->event;
	public->event = NULL;
	if (listener->makes_queue_pairs && rdma_create_qp(id, public->pd, &queue_pair)) {
		int error = errno;

		rdma_destroy_id(id);
		return cma_result(error);
	}
	*request = id;
	return 0;
}

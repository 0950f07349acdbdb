/* What all channels share on the RDMA device. */
#include "transport/verbs/state.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

static int cannot(struct ibv_context *context, const char *action, int error)
{
	return til_fail(error ? -error : -EIO, "RDMA device %s cannot %s: %s%s", ibv_get_device_name(context->device),
	                action, strerror(error), error == ENOMEM ? "; raise the memory-lock limit (ulimit -l)" : "");
}

int verbs_post_receive(struct verbs_transport *transport, uint32_t number)
{
	const struct verbs_pool *pool = &transport->pools[VERBS_FOR_RECEIVES];
	struct ibv_sge sge = {(uintptr_t)pool->memory + (size_t)number * pool->size, pool->size, pool->mr->lkey};
	struct ibv_recv_wr wr = {.wr_id = VERBS_RECEIVE_TAG | number, .sg_list = &sge, .num_sge = 1}, *refused;
	int error = ibv_post_srq_recv(transport->srq, &wr, &refused);

	return error ? cannot(transport->pd->context, "post a receive", error) : 0;
}

static int open_device(struct verbs_transport *transport, struct ibv_context *context)
{
	struct ibv_srq_init_attr receives = {.attr = {.max_wr = VERBS_RECEIVES, .max_sge = 1}};
	int status;

	if (!(transport->pd = ibv_alloc_pd(context)))
		return cannot(context, "make a protection domain", errno);
	if (!(transport->cq_events = ibv_create_comp_channel(context)) ||
	    fcntl(transport->cq_events->fd, F_SETFL, O_NONBLOCK) ||
	    !(transport->cq = ibv_create_cq(context, VERBS_RECEIVES + VERBS_SEND_DEPTH, NULL, transport->cq_events, 0)))
		return cannot(context, "make a completion queue", errno);
	if (!(transport->srq = ibv_create_srq(transport->pd, &receives)))
		return cannot(context, "make a shared receive queue", errno);
	status = verbs_pools_create(transport);
	for (uint32_t number = 0; !status && number < VERBS_RECEIVES; number++)
		status = verbs_post_receive(transport, number);
	return status;
}

/* A failure flushes every work request of every channel into the queue at once. */
static int grow_completion_queue(struct verbs_transport *transport)
{
	int needed = VERBS_RECEIVES + transport->channel_count * VERBS_SEND_DEPTH;
	int error = transport->cq->cqe < needed ? ibv_resize_cq(transport->cq, needed) : 0;

	return error ? cannot(transport->pd->context, "enlarge its completion queue", error) : 0;
}

int verbs_device_use(struct verbs_transport *transport, struct ibv_context *context)
{
	if (!transport->has_device) {
		int status = open_device(transport, context);

		if (status) {
			verbs_device_close(transport);
			return status;
		}
		transport->has_device = true;
	}
	if (context != transport->pd->context)
		return til_fail(-EXDEV,
		                "it is behind RDMA device %s, but another server is behind %s, and a worker uses "
		                "one; choose it with TILLITE_INTERFACE",
		                ibv_get_device_name(context->device),
		                ibv_get_device_name(transport->pd->context->device));
	return grow_completion_queue(transport);
}

void verbs_device_close(struct verbs_transport *transport)
{
	if (transport->srq)
		ibv_destroy_srq(transport->srq);
	verbs_memory_destroy(transport);
	if (transport->cq)
		ibv_destroy_cq(transport->cq);
	if (transport->cq_events)
		ibv_destroy_comp_channel(transport->cq_events);
	if (transport->pd)
		ibv_dealloc_pd(transport->pd);
	transport->srq = NULL;
	transport->cq = NULL;
	transport->cq_events = NULL;
	transport->pd = NULL;
}

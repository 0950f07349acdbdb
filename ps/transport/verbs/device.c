/* What all channels share on the RDMA device. */
#include "transport/verbs/state.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>

/* Added receive buffers take at most this part of a memory-lock limit. Running out for an answer's buffer is fatal. */
#define MEMORY_LOCK_SHARE 8

static int cannot(struct ibv_context *context, const char *action, int error)
{
	return til_fail(error ? -error : -EIO, "RDMA device %s cannot %s: %s%s", ibv_get_device_name(context->device),
	                action, strerror(error), error == ENOMEM ? "; raise the memory-lock limit (ulimit -l)" : "");
}

int verbs_post_receive(struct verbs_transport *transport, uint32_t number)
{
	struct ibv_sge sge = {(uintptr_t)verbs_receive_buffer(transport, number), PS_SEND_MAX,
	                      verbs_receive_pool(transport, number)->mr->lkey};
	struct ibv_recv_wr wr = {.wr_id = VERBS_RECEIVE_TAG | number, .sg_list = &sge, .num_sge = 1}, *refused;
	int error = ibv_post_srq_recv(transport->srq, &wr, &refused);

	return error ? cannot(transport->pd->context, "post a receive", error) : 0;
}

/* A failure flushes every work request of every channel into the queue at once. */
static int grow_completion_queue(struct verbs_transport *transport)
{
	int needed = (int)(transport->max_receives + transport->channel_count * VERBS_SEND_DEPTH);
	int error = transport->cq->cqe < needed ? ibv_resize_cq(transport->cq, needed) : 0;

	return error ? cannot(transport->pd->context, "enlarge its completion queue", error) : 0;
}

static int add_receives(struct verbs_transport *transport)
{
	uint32_t total = transport->receives + VERBS_POOL_RECEIVES;
	int status = verbs_pool_create(transport, VERBS_FOR_RECEIVES + transport->receives / VERBS_POOL_RECEIVES);

	while (!status && transport->receives < total)
		status = verbs_post_receive(transport, transport->receives++);
	return status;
}

/* Too few receives cost only time: the NIC has the server wait and send again. */
void verbs_reserve_receives(struct ps_transport *base, uint64_t count)
{
	struct verbs_transport *transport = (struct verbs_transport *)base;

	while (transport->receives < til_min(count, (uint64_t)transport->max_receives)) {
		if (add_receives(transport)) {
			til_log(TIL_LOG_WARNING, "answers may have to wait for a receive buffer: %s", til_last_error());
			transport->max_receives = transport->receives;
		}
	}
}

static uint32_t most_receives(const struct ibv_device_attr *device)
{
	uint64_t pools = til_min((uint32_t)device->max_srq_wr / VERBS_POOL_RECEIVES, VERBS_MAX_RECEIVE_POOLS);
	struct rlimit limit;

	if (!getrlimit(RLIMIT_MEMLOCK, &limit))
		pools = til_min(pools,
		                1 + (uint64_t)limit.rlim_cur / MEMORY_LOCK_SHARE / VERBS_POOL_RECEIVES / PS_SEND_MAX);
	return (uint32_t)til_max(pools, UINT64_C(1)) * VERBS_POOL_RECEIVES;
}

static int open_device(struct verbs_transport *transport, struct ibv_context *context)
{
	struct ibv_device_attr device;
	int status = ibv_query_device(context, &device);

	if (status)
		return cannot(context, "report its limits", status);
	transport->max_receives = most_receives(&device);

	/* mlx5 cannot resize the queue later, so it has room for every pool from the start. */
	struct ibv_srq_init_attr receives = {.attr = {.max_wr = transport->max_receives, .max_sge = 1}};

	if (!(transport->pd = ibv_alloc_pd(context)))
		return cannot(context, "make a protection domain", errno);
	if (!(transport->cq_events = ibv_create_comp_channel(context)) ||
	    fcntl(transport->cq_events->fd, F_SETFL, O_NONBLOCK) ||
	    !(transport->cq = ibv_create_cq(context, (int)(transport->max_receives + VERBS_SEND_DEPTH), NULL,
	                                    transport->cq_events, 0)))
		return cannot(context, "make a completion queue", errno);
	if (!(transport->srq = ibv_create_srq(transport->pd, &receives)))
		return cannot(context, "make a shared receive queue", errno);
	for (unsigned use = 0; !status && use < VERBS_FOR_RECEIVES; use++)
		status = verbs_pool_create(transport, use);
	return status ? status : add_receives(transport);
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
	transport->receives = transport->max_receives = 0;
	transport->srq = NULL;
	transport->cq = NULL;
	transport->cq_events = NULL;
	transport->pd = NULL;
}

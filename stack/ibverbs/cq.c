/* Completion queues and their channels. */
#include "layer.h"

#include <sched.h>

enum {
	POLL_BATCH = 16,
	/* ConnectX cards give a datagram's IP version in place of its service level. UCX needs that to read the GRH. */
	SL_IPV6 = 1,
	SL_IPV4 = 2,
	/* After so many empty polls in a row, about 50 us, the peer may be waiting for this very core. */
	POLLS_BEFORE_YIELD = 1024,
	/* See await_answer(). More turns waste less time on a slow peer; a longer wait catches more answers. */
	TURNS_BEFORE_WAITING = 4,
	ANSWER_WAIT_NS = 50000,
};

struct channel {
	struct ibv_comp_channel ibv;
	struct til_ibv_events events;
};

static struct til_ibv_events *channel_events(struct ibv_comp_channel *channel)
{
	return &((struct channel *)channel)->events;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	if (is_foreign(context))
		return SYSTEM(ibv_create_comp_channel)(context);
	struct channel *channel = malloc(sizeof(*channel));
	int error = channel ? til_ibv_events_open(&channel->events) : ENOMEM;

	if (error) {
		free(channel);
		return refuse(error);
	}
	channel->ibv = (struct ibv_comp_channel){context, channel->events.fd};
	return &channel->ibv;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	if (is_foreign(channel->context))
		return SYSTEM(ibv_destroy_comp_channel)(channel);
	if (__atomic_load_n(&channel->refcnt, __ATOMIC_ACQUIRE))
		return errno = EBUSY;
	til_ibv_events_close(channel_events(channel));
	free(channel);
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	if (is_foreign(channel->context))
		return SYSTEM(ibv_get_cq_event)(channel, cq, cq_context);
	const struct til_ibv_event *event = til_ibv_events_take(channel_events(channel));

	if (!event)
		return -1;
	*cq = event->object;
	*cq_context = (*cq)->cq_context;
	return 0;
}

struct cq *create_cq(struct ibv_context *context, const struct ibv_cq_init_attr_ex *attributes)
{
	if (attributes->comp_vector >= (uint32_t)context->num_comp_vectors ||
	    (attributes->channel && is_foreign(attributes->channel->context)))
		return refuse(EINVAL);
	struct til_ibv_endpoint *endpoint = til_ibv_endpoint();
	struct cq *cq = endpoint ? malloc(sizeof(*cq)) : NULL;

	if (!cq)
		return NULL;
	*cq = (struct cq){
	        .ex = {context, attributes->channel, attributes->cq_context, .cqe = (int)attributes->cqe,
	               .mutex = PTHREAD_MUTEX_INITIALIZER, .cond = PTHREAD_COND_INITIALIZER},
	        .endpoint = endpoint,
	        .completion.object = cq,
	        .overrun = {.object = cq, .type = IBV_EVENT_CQ_ERR},
	        .polling = PTHREAD_MUTEX_INITIALIZER,
	};
	til_ibv_lock(endpoint);
	int error = to_errno(til_cq_create(endpoint->stack, attributes->cqe, &cq->til));

	endpoint_leave(endpoint);
	if (error) {
		free(cq);
		return refuse(error);
	}
	if (cq->ibv.channel)
		__atomic_add_fetch(&cq->ibv.channel->refcnt, 1, __ATOMIC_ACQ_REL);
	context_of(context)->users++;
	return cq;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *cq_context, struct ibv_comp_channel *channel,
                             int vector)
{
	if (is_foreign(context))
		return SYSTEM(ibv_create_cq)(context, depth, cq_context, channel, vector);
	return (struct ibv_cq *)create_cq(
	        context, &(struct ibv_cq_init_attr_ex){(uint32_t)depth, cq_context, channel, (uint32_t)vector});
}

int ibv_resize_cq(struct ibv_cq *ibv, int depth)
{
	if (is_foreign(ibv->context))
		return SYSTEM(ibv_resize_cq)(ibv, depth);
	struct cq *cq = (struct cq *)ibv;

	til_ibv_lock(cq->endpoint);
	int error = to_errno(til_cq_resize(cq->til, (uint32_t)depth));

	if (!error)
		ibv->cqe = depth;
	endpoint_leave(cq->endpoint);
	return error;
}

int ibv_destroy_cq(struct ibv_cq *ibv)
{
	if (is_foreign(ibv->context))
		return SYSTEM(ibv_destroy_cq)(ibv);
	struct cq *cq = (struct cq *)ibv;

	til_ibv_lock(cq->endpoint);
	int error = to_errno(til_cq_destroy(cq->til));

	if (!error && cq->armed)
		endpoint_count_armed(cq->endpoint, false);
	endpoint_leave(cq->endpoint);
	if (error)
		return error;
	await_acks(&ibv->mutex, &ibv->cond, &ibv->async_events_completed,
	           til_ibv_events_withdraw(async_events(ibv->context), &cq->overrun));
	if (ibv->channel) {
		await_acks(&ibv->mutex, &ibv->cond, &ibv->comp_events_completed,
		           til_ibv_events_withdraw(channel_events(ibv->channel), &cq->completion));
		__atomic_sub_fetch(&ibv->channel->refcnt, 1, __ATOMIC_ACQ_REL);
	}
	context_release(ibv->context);
	free(cq);
	return 0;
}

static void notify(void *context)
{
	struct cq *cq = context;

	cq->armed = false;
	endpoint_count_armed(cq->endpoint, false);
	til_ibv_events_raise(channel_events(cq->ibv.channel), &cq->completion);
}

int req_notify_cq(struct ibv_cq *ibv, int solicited_only)
{
	struct cq *cq = (struct cq *)ibv;

	if (!ibv->channel)
		return 0;
	til_ibv_lock(cq->endpoint);
	til_cq_arm(cq->til, solicited_only, notify, cq);
	if (!cq->armed)
		endpoint_count_armed(cq->endpoint, true);
	cq->armed = true;
	endpoint_leave(cq->endpoint);
	return 0;
}

void report_overrun(struct cq *cq)
{
	if (cq->overrun_reported || til_cq_poll(cq->til, NULL, 0) != -EOVERFLOW)
		return;
	cq->overrun_reported = true;
	til_ibv_events_raise(async_events(cq->ibv.context), &cq->overrun);
}

/*
 * A program that trades WRITEs with its peer spins on memory once it has this completion. The answer would then need
 * the progress thread to be woken, and to take the core from the program. It is far quicker to wait for it here.
 */
static void await_answer(struct qp *qp)
{
	struct til_ibv_endpoint *endpoint = qp->endpoint;
	uint64_t end_ns = til_lcore_now(endpoint->lcore) + ANSWER_WAIT_NS;

	while (qp->turns.count >= TURNS_BEFORE_WAITING && til_qp_writes_received(qp->til) == qp->turns.received) {
		endpoint_poll(endpoint);
		if (til_lcore_now(endpoint->lcore) > end_ns)
			qp->turns.count = 0;
	}
}

/* Hardware's completions come with no explanation, so a failure's is logged before the program can act on it. */
static void convert(const struct til_wc *from, struct ibv_wc *to)
{
	if (from->status != TIL_WC_SUCCESS)
		log_failure(from->qp_context);
	else if (from->opcode == TIL_WC_RDMA_WRITE)
		await_answer(from->qp_context);
	*to = (struct ibv_wc){
	        .wr_id = from->wr_id,
	        .status = (enum ibv_wc_status)from->status,
	        .opcode = (enum ibv_wc_opcode)from->opcode,
	        .byte_len = from->byte_len,
	        .imm_data = from->imm_data,
	        .qp_num = from->qp_num,
	        .src_qp = from->src_qp,
	        .wc_flags = from->flags,
	};
	if (from->flags & TIL_WC_GRH)
		to->sl = til_address_is_ipv4(&til_ibv_interface()->address) ? SL_IPV4 : SL_IPV6;
}

static int take(struct cq *cq, int count, struct ibv_wc *wcs)
{
	struct til_wc batch[POLL_BATCH];
	int taken = 0, n;

	do {
		n = til_cq_poll(cq->til, batch, (uint32_t)til_min((uint64_t)(count - taken), POLL_BATCH));
		for (int i = 0; i < n; i++)
			convert(&batch[i], &wcs[taken++]);
	} while (n == POLL_BATCH);
	return taken ? taken : n;
}

int poll_cq(struct ibv_cq *ibv, int count, struct ibv_wc *wcs)
{
	struct cq *cq = (struct cq *)ibv;

	if (count < 0)
		return -EINVAL;
	til_ibv_lock(cq->endpoint);
	int taken = take(cq, count, wcs);
	bool busy = taken || endpoint_poll(cq->endpoint);

	if (busy && !taken)
		taken = take(cq, count, wcs);
	cq->empty_polls = busy ? 0 : cq->empty_polls + 1;
	bool yields = !busy && cq->empty_polls % POLLS_BEFORE_YIELD == 0;

	endpoint_leave(cq->endpoint);
	if (yields)
		sched_yield();
	return taken;
}

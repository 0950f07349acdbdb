/* Shared receive queues. */
#include "layer.h"

static void on_limit(void *context, const struct til_event *event)
{
	struct srq *srq = context;

	(void)event;
	srq->attributes.srq_limit = 0;
	til_ibv_events_raise(async_events(srq->ibv.context), &srq->limit_reached);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *ibv_pd, struct ibv_srq_init_attr *init)
{
	if (is_foreign(ibv_pd->context))
		return SYSTEM(ibv_create_srq)(ibv_pd, init);
	if (!init->attr.max_wr || init->attr.max_wr > MAX_QUEUE_DEPTH)
		return refuse(EINVAL);
	struct pd *pd = (struct pd *)ibv_pd;
	struct srq *srq = malloc(sizeof(*srq));

	if (!srq)
		return NULL;
	init->attr.max_sge = (uint32_t)til_max(init->attr.max_sge, 1);
	*srq = (struct srq){
	        .ibv = {ibv_pd->context, init->srq_context, ibv_pd, .mutex = PTHREAD_MUTEX_INITIALIZER,
	                .cond = PTHREAD_COND_INITIALIZER},
	        .endpoint = pd->endpoint,
	        .attributes = {init->attr.max_wr, init->attr.max_sge},
	        .limit_reached = {.object = srq, .type = IBV_EVENT_SRQ_LIMIT_REACHED},
	};
	struct til_srq_options options = {sizeof(options), init->attr.max_wr, init->attr.max_sge, on_limit, srq};

	til_ibv_lock(pd->endpoint);
	int error = to_errno(til_srq_create(pd->til, &options, &srq->til));

	endpoint_leave(pd->endpoint);
	if (error) {
		free(srq);
		return refuse(error);
	}
	context_of(ibv_pd->context)->users++;
	return &srq->ibv;
}

struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attributes)
{
	struct ibv_srq_init_attr init = {attributes->srq_context, attributes->attr};

	if (attributes->comp_mask & IBV_SRQ_INIT_ATTR_TYPE && attributes->srq_type != IBV_SRQT_BASIC)
		return refuse(EOPNOTSUPP);
	if (!(attributes->comp_mask & IBV_SRQ_INIT_ATTR_PD) || attributes->pd->context != context)
		return refuse(EINVAL);
	struct ibv_srq *srq = ibv_create_srq(attributes->pd, &init);

	attributes->attr = init.attr;
	return srq;
}

int ibv_modify_srq(struct ibv_srq *ibv, struct ibv_srq_attr *attributes, int mask)
{
	if (is_foreign(ibv->context))
		return SYSTEM(ibv_modify_srq)(ibv, attributes, mask);
	struct srq *srq = (struct srq *)ibv;

	if (mask & ~IBV_SRQ_LIMIT)
		return errno = EOPNOTSUPP;
	if (!mask)
		return 0;
	if (attributes->srq_limit > srq->attributes.max_wr)
		return errno = EINVAL;
	til_ibv_lock(srq->endpoint);
	srq->attributes.srq_limit = attributes->srq_limit;
	til_srq_arm(srq->til, attributes->srq_limit);
	endpoint_leave(srq->endpoint);
	return 0;
}

int ibv_query_srq(struct ibv_srq *ibv, struct ibv_srq_attr *attributes)
{
	if (is_foreign(ibv->context))
		return SYSTEM(ibv_query_srq)(ibv, attributes);
	struct srq *srq = (struct srq *)ibv;

	til_ibv_lock(srq->endpoint);
	*attributes = srq->attributes;
	endpoint_leave(srq->endpoint);
	return 0;
}

int ibv_destroy_srq(struct ibv_srq *ibv)
{
	if (is_foreign(ibv->context))
		return SYSTEM(ibv_destroy_srq)(ibv);
	struct srq *srq = (struct srq *)ibv;

	til_ibv_lock(srq->endpoint);
	int error = to_errno(til_srq_destroy(srq->til));

	endpoint_leave(srq->endpoint);
	if (error)
		return error;
	await_acks(&ibv->mutex, &ibv->cond, &ibv->events_completed,
	           til_ibv_events_withdraw(async_events(ibv->context), &srq->limit_reached));
	context_release(ibv->context);
	free(srq);
	return 0;
}

/* Making and destroying queue pairs, and their events. */
#include "layer.h"

enum {
	/* What any queue pair gets, since a request of the stack has room for it anyway. */
	LEAST_INLINE = 64,
	KNOWN_INIT_MASK = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
};

static const enum ibv_event_type event_types[QP_EVENT_COUNT] = {
        [TIL_EVENT_COMM_EST] = IBV_EVENT_COMM_EST,     [TIL_EVENT_QP_FATAL] = IBV_EVENT_QP_FATAL,
        [TIL_EVENT_QP_REQ_ERR] = IBV_EVENT_QP_REQ_ERR, [TIL_EVENT_QP_ACCESS_ERR] = IBV_EVENT_QP_ACCESS_ERR,
        [TIL_EVENT_CQ_ERR] = IBV_EVENT_QP_FATAL,       [TIL_EVENT_QP_LAST_WQE_REACHED] = IBV_EVENT_QP_LAST_WQE_REACHED,
};

void log_failure(struct qp *qp)
{
	if (qp->failure_logged || til_qp_state(qp->til) != TIL_QP_ERROR)
		return;
	qp->failure_logged = true;
	til_log(TIL_LOG_WARNING, "queue pair %#x: %s", qp->ibv.qp_num, til_qp_diagnosis(qp->til));
}

/* A card reports a failed request in its completion alone, and the first packet only to a queue pair in RTR. */
static void on_event(void *context, const struct til_event *event)
{
	struct qp *qp = context;

	log_failure(qp);
	if (event->type == TIL_EVENT_CQ_ERR) {
		report_overrun((struct cq *)qp->ibv.send_cq);
		report_overrun((struct cq *)qp->ibv.recv_cq);
	}
	if (event->type == TIL_EVENT_QP_FATAL ||
	    (event->type == TIL_EVENT_COMM_EST && til_qp_state(qp->til) != TIL_QP_RTR))
		return;
	til_ibv_events_raise(async_events(qp->ibv.context), &qp->events[event->type]);
}

static int check_init(const struct ibv_context *context, const struct ibv_qp_init_attr_ex *init)
{
	const struct ibv_qp_cap *cap = &init->cap;

	if ((init->qp_type != IBV_QPT_RC && init->qp_type != IBV_QPT_UD) ||
	    init->comp_mask & ~(uint32_t)KNOWN_INIT_MASK ||
	    (init->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS &&
	     init->create_flags & ~(uint32_t)IBV_QP_CREATE_BLOCK_SELF_MCAST_LB))
		return EOPNOTSUPP;
	if (!(init->comp_mask & IBV_QP_INIT_ATTR_PD) || !init->pd || init->pd->context != context || !init->send_cq ||
	    is_foreign(init->send_cq->context) || !init->recv_cq || is_foreign(init->recv_cq->context) ||
	    (init->srq && is_foreign(init->srq->context)))
		return EINVAL;
	if (cap->max_send_wr > MAX_QUEUE_DEPTH || cap->max_send_sge > TIL_MAX_SGE ||
	    cap->max_inline_data > MAX_INLINE ||
	    (!init->srq && (cap->max_recv_wr > MAX_QUEUE_DEPTH || cap->max_recv_sge > TIL_MAX_SGE)))
		return EINVAL;
	return 0;
}

/* The stack has one limit for both kinds of list, and takes 0 for a default. */
static struct ibv_qp_cap granted_capacity(const struct ibv_qp_init_attr_ex *init)
{
	uint32_t sges = (uint32_t)til_max(til_max(init->cap.max_send_sge, init->srq ? 0 : init->cap.max_recv_sge), 1);

	return (struct ibv_qp_cap){
	        .max_send_wr = (uint32_t)til_max(init->cap.max_send_wr, 1),
	        .max_recv_wr = init->srq ? 0 : (uint32_t)til_max(init->cap.max_recv_wr, 1),
	        .max_send_sge = sges,
	        .max_recv_sge = init->srq ? 0 : sges,
	        .max_inline_data = (uint32_t)til_max(init->cap.max_inline_data, LEAST_INLINE),
	};
}

static int create_in_stack(struct qp *qp)
{
	const struct ibv_qp_cap *cap = &qp->attributes.cap;
	struct til_qp_options options = {
	        .size = sizeof(options),
	        .type = qp->ibv.qp_type == IBV_QPT_UD ? TIL_QP_UD : TIL_QP_RC,
	        .send_cq = ((struct cq *)qp->ibv.send_cq)->til,
	        .recv_cq = ((struct cq *)qp->ibv.recv_cq)->til,
	        .srq = qp->ibv.srq ? ((struct srq *)qp->ibv.srq)->til : NULL,
	        .context = qp,
	        .send_depth = cap->max_send_wr,
	        .recv_depth = cap->max_recv_wr,
	        .max_sge = cap->max_send_sge,
	        .max_inline = cap->max_inline_data,
	        .signal_all = qp->signal_all,
	        .event_handler = on_event,
	};

	til_ibv_lock(qp->endpoint);
	int error = to_errno(til_qp_create(((struct pd *)qp->ibv.pd)->til, &options, &qp->til));

	if (!error) {
		til_qp_modify(qp->til, TIL_QP_RESET, NULL);
		qp->ibv.handle = qp->ibv.qp_num = til_qp_num(qp->til);
	}
	endpoint_leave(qp->endpoint);
	return error;
}

struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *init)
{
	int error = check_init(context, init);
	struct qp *qp = error ? NULL : calloc(1, sizeof(*qp));

	if (!qp)
		return refuse(error ? error : ENOMEM);
	qp->ibv = (struct ibv_qp){context,
	                          init->qp_context,
	                          init->pd,
	                          init->send_cq,
	                          init->recv_cq,
	                          init->srq,
	                          .qp_type = init->qp_type,
	                          .mutex = PTHREAD_MUTEX_INITIALIZER,
	                          .cond = PTHREAD_COND_INITIALIZER};
	qp->endpoint = ((struct pd *)init->pd)->endpoint;
	qp->signal_all = init->sq_sig_all;
	qp->attributes.cap = granted_capacity(init);
	for (int i = 0; i < QP_EVENT_COUNT; i++)
		qp->events[i] = (struct til_ibv_event){.object = qp, .type = (int)event_types[i]};
	if (init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)
		error = batch_create(qp, init->send_ops_flags);
	if (error || (error = create_in_stack(qp))) {
		batch_destroy(qp->batch);
		free(qp);
		return refuse(error);
	}
	init->cap = qp->attributes.cap;
	context_of(context)->users++;
	return &qp->ibv;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
	if (is_foreign(pd->context))
		return SYSTEM(ibv_create_qp)(pd, init);
	struct ibv_qp_init_attr_ex extended = {init->qp_context, init->send_cq,       init->recv_cq,
	                                       init->srq,        init->cap,           init->qp_type,
	                                       init->sq_sig_all, IBV_QP_INIT_ATTR_PD, pd};
	struct ibv_qp *qp = create_qp_ex(pd->context, &extended);

	init->cap = extended.cap;
	return qp;
}

int ibv_destroy_qp(struct ibv_qp *ibv)
{
	if (is_foreign(ibv->context))
		return SYSTEM(ibv_destroy_qp)(ibv);
	struct qp *qp = (struct qp *)ibv;
	unsigned delivered = 0;

	til_ibv_lock(qp->endpoint);
	til_qp_destroy(qp->til);
	til_ibv_unlock(qp->endpoint);
	for (int i = 0; i < QP_EVENT_COUNT; i++)
		delivered += til_ibv_events_withdraw(async_events(ibv->context), &qp->events[i]);
	await_acks(&ibv->mutex, &ibv->cond, &ibv->events_completed, delivered);
	context_release(ibv->context);
	batch_destroy(qp->batch);
	free(qp);
	return 0;
}

/* Only a WRITE's last 8 bytes are ordered, and this asks about every byte. */
int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags)
{
	return is_foreign(qp->context) ? SYSTEM(ibv_query_qp_data_in_order)(qp, opcode, flags) : 0;
}

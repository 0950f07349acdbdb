/* A queue pair's attributes, which libibverbs sets a few at a time and the stack takes whole. */
#include "layer.h"

enum {
	LARGEST_RETRY_COUNT = 7,
	IN_ANY_TRANSITION = IBV_QP_STATE | IBV_QP_CUR_STATE,
	UNSUPPORTED = IBV_QP_ALT_PATH | IBV_QP_EN_SQD_ASYNC_NOTIFY | IBV_QP_CAP | IBV_QP_RATE_LIMIT,
	RC_INIT = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
	UD_INIT = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
	RC_RTR = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
	         IBV_QP_MIN_RNR_TIMER,
	RC_RTS = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
	RC_RESPONDER = IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER,
};

/* As in ibv_modify_qp(3). Any state may also go to RESET or ERR, with no attributes. */
static const struct transition {
	enum ibv_qp_state from, to;
	struct {
		int required, optional;
	} rc, ud;
} transitions[] = {
        {IBV_QPS_RESET, IBV_QPS_INIT, {RC_INIT}, {UD_INIT}},
        {IBV_QPS_INIT, IBV_QPS_INIT, {0, RC_INIT}, {0, UD_INIT}},
        {IBV_QPS_INIT,
         IBV_QPS_RTR,
         {RC_RTR, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
         {0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY}},
        {IBV_QPS_RTR, IBV_QPS_RTS, {RC_RTS, RC_RESPONDER | IBV_QP_PATH_MIG_STATE}, {IBV_QP_SQ_PSN, IBV_QP_QKEY}},
        {IBV_QPS_RTS, IBV_QPS_RTS, {0, RC_RESPONDER | IBV_QP_PATH_MIG_STATE}, {0, IBV_QP_QKEY}},
};

static enum ibv_qp_state state_of(const struct qp *qp)
{
	return til_qp_state(qp->til) == TIL_QP_ERROR ? IBV_QPS_ERR : (enum ibv_qp_state)til_qp_state(qp->til);
}

static int check_transition(const struct qp *qp, enum ibv_qp_state to, int mask)
{
	enum ibv_qp_state from = state_of(qp);
	bool is_rc = qp->ibv.qp_type == IBV_QPT_RC;

	mask &= ~IN_ANY_TRANSITION;
	if (to == IBV_QPS_SQD || mask & UNSUPPORTED)
		return til_fail(-EOPNOTSUPP, "tillite0 has no SQD state, alternate paths, resizing or rate limits");
	if ((to == IBV_QPS_RESET || to == IBV_QPS_ERR) && !mask)
		return 0;
	for (size_t i = 0; i < sizeof(transitions) / sizeof(transitions[0]); i++) {
		const struct transition *known = &transitions[i];
		int required = is_rc ? known->rc.required : known->ud.required;
		int allowed = required | (is_rc ? known->rc.optional : known->ud.optional);

		if (known->from == from && known->to == to && (mask & required) == required && !(mask & ~allowed))
			return 0;
	}
	return til_fail(-EINVAL,
	                "a queue pair cannot go from state %d to %d with the attributes %#x; see ibv_modify_qp(3)",
	                from, to, mask);
}

static void merge(struct ibv_qp_attr *into, const struct ibv_qp_attr *given, int mask)
{
#define TAKE(bit, member) into->member = mask & (bit) ? given->member : into->member
	TAKE(IBV_QP_ACCESS_FLAGS, qp_access_flags);
	TAKE(IBV_QP_PKEY_INDEX, pkey_index);
	TAKE(IBV_QP_PORT, port_num);
	TAKE(IBV_QP_QKEY, qkey);
	TAKE(IBV_QP_AV, ah_attr);
	TAKE(IBV_QP_PATH_MTU, path_mtu);
	TAKE(IBV_QP_TIMEOUT, timeout);
	TAKE(IBV_QP_RETRY_CNT, retry_cnt);
	TAKE(IBV_QP_RNR_RETRY, rnr_retry);
	TAKE(IBV_QP_RQ_PSN, rq_psn);
	TAKE(IBV_QP_SQ_PSN, sq_psn);
	TAKE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
	TAKE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
	TAKE(IBV_QP_MIN_RNR_TIMER, min_rnr_timer);
	TAKE(IBV_QP_DEST_QPN, dest_qp_num);
#undef TAKE
}

/*
 * Cards allow one READ at a time where the program asks for none, and programs rely on it. perftest asks for as many as
 * its peer can serve, which may be more than this end can issue.
 */
static int connect_rc(struct qp *qp, enum ibv_qp_state to, const struct ibv_qp_attr *wanted)
{
	struct til_qp_attributes attributes = {
	        .size = sizeof(attributes),
	        .dest_qp_num = wanted->dest_qp_num,
	        .rq_psn = wanted->rq_psn,
	        .access = wanted->qp_access_flags,
	        .max_dest_rd_atomic = (uint8_t)til_max(wanted->max_dest_rd_atomic, 1),
	        .min_rnr_timer = wanted->min_rnr_timer,
	        .max_rd_atomic = (uint8_t)til_min(til_max(wanted->max_rd_atomic, 1), TIL_MAX_RD_ATOMIC),
	        .timeout = wanted->timeout,
	        .retry_cnt = (uint8_t)til_min(wanted->retry_cnt, LARGEST_RETRY_COUNT),
	        .rnr_retry = (uint8_t)til_min(wanted->rnr_retry, LARGEST_RETRY_COUNT),
	        .sq_psn = wanted->sq_psn,
	};
	int status = 0;

	if (wanted->path_mtu < IBV_MTU_256 || wanted->path_mtu > IBV_MTU_4096 ||
	    address_of(&wanted->ah_attr, &attributes.peer))
		return til_fail(-EINVAL, "a path needs an MTU of enum ibv_mtu, port 1 and GID index 0");
	attributes.path_mtu = 128u << wanted->path_mtu;
	if (to == IBV_QPS_RTS)
		status = til_qp_set_responder(qp->til, attributes.access, attributes.min_rnr_timer);
	if (!status && to != state_of(qp))
		status = til_qp_modify(qp->til, (enum til_qp_state)to, &attributes);
	return status;
}

static int modify(struct qp *qp, const struct ibv_qp_attr *given, int mask)
{
	enum ibv_qp_state from = state_of(qp), to = mask & IBV_QP_STATE ? given->qp_state : from;
	struct ibv_qp_attr wanted = qp->attributes;
	int status = check_transition(qp, to, mask);

	if (status)
		return status;
	merge(&wanted, given, mask);
	if (wanted.pkey_index || (mask & IBV_QP_PORT && wanted.port_num != PORT))
		return til_fail(-EINVAL, "tillite0 has only port 1 and P_Key index 0");
	log_failure(qp);
	if (qp->ibv.qp_type == IBV_QPT_RC && (to == IBV_QPS_RTR || to == IBV_QPS_RTS))
		status = connect_rc(qp, to, &wanted);
	else if (to != from)
		status = til_qp_modify(qp->til, to == IBV_QPS_ERR ? TIL_QP_ERROR : (enum til_qp_state)to, NULL);
	if (status)
		return status;
	til_qp_set_qkey(qp->til, wanted.qkey);
	qp->attributes = to == IBV_QPS_RESET ? (struct ibv_qp_attr){.cap = wanted.cap} : wanted;
	qp->failure_logged = to == IBV_QPS_ERR;
	qp->ibv.state = to;
	return 0;
}

int ibv_modify_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attributes, int mask)
{
	if (is_foreign(ibv->context))
		return SYSTEM(ibv_modify_qp)(ibv, attributes, mask);
	struct qp *qp = (struct qp *)ibv;

	til_ibv_lock(qp->endpoint);
	int status = modify(qp, attributes, mask);

	/* Programs report only "failed to modify QP", and there are many ways to get it wrong. */
	if (status)
		til_log(TIL_LOG_WARNING, "ibv_modify_qp: %s", til_last_error());
	til_ibv_unlock(qp->endpoint);
	return status ? errno = status == -EMSGSIZE ? EINVAL : -status : 0;
}

int ibv_query_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attributes, int mask, struct ibv_qp_init_attr *init)
{
	if (is_foreign(ibv->context))
		return SYSTEM(ibv_query_qp)(ibv, attributes, mask, init);
	struct qp *qp = (struct qp *)ibv;

	til_ibv_lock(qp->endpoint);
	*attributes = qp->attributes;
	ibv->state = attributes->qp_state = attributes->cur_qp_state = state_of(qp);
	endpoint_leave(qp->endpoint);
	*init = (struct ibv_qp_init_attr){ibv->qp_context, ibv->send_cq, ibv->recv_cq,  ibv->srq,
	                                  attributes->cap, ibv->qp_type, qp->signal_all};
	return 0;
}

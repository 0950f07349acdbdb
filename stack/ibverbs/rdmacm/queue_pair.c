/* An id's queue pair, and the queues that are made for it when the program gives none. */
#include "rdmacm.h"

#include <rdma/rdma_verbs.h>

static int initial_attributes(const struct cma_id *id, struct ibv_qp_attr *attributes)
{
	attributes->port_num = CMA_PORT_NUM;
	attributes->qkey = RDMA_UDP_QKEY;
	attributes->qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
	return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (id->id.ps == RDMA_PS_UDP ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
}

static int connected_attributes(const struct cma_id *id, const struct til_cm_terms *terms,
                                struct ibv_qp_attr *attributes)
{
	if (attributes->qp_state == IBV_QPS_RTR) {
		attributes->ah_attr = cma_address_vector(id);
		attributes->path_mtu = (enum ibv_mtu)(IBV_MTU_256 + __builtin_ctz(terms->path_mtu / 256));
		attributes->dest_qp_num = terms->peer_qp_num;
		attributes->rq_psn = terms->rq_psn;
		/* Serving more than was agreed costs nothing, and devices round their own depth up. */
		attributes->max_dest_rd_atomic = TIL_MAX_RD_ATOMIC;
		attributes->min_rnr_timer = terms->min_rnr_timer;
		return IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
		       IBV_QP_MIN_RNR_TIMER;
	}
	attributes->sq_psn = terms->sq_psn;
	attributes->timeout = id->ack_timeout ? id->ack_timeout : terms->timeout;
	attributes->retry_cnt = terms->retry_cnt;
	attributes->rnr_retry = terms->rnr_retry;
	attributes->max_rd_atomic = terms->max_rd_atomic;
	return IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
}

int rdma_init_qp_attr(struct rdma_cm_id *public, struct ibv_qp_attr *attributes, int *mask)
{
	struct cma_id *id = cma_id_of(public);
	struct til_cm_terms terms = {.size = sizeof(terms)};
	enum ibv_qp_state state = attributes->qp_state;

	if (!public->verbs || state < IBV_QPS_INIT || state > IBV_QPS_RTS)
		return cma_result(EINVAL);
	*attributes = (struct ibv_qp_attr){.qp_state = state};
	*mask = IBV_QP_STATE;
	if (state == IBV_QPS_INIT) {
		*mask |= initial_attributes(id, attributes);
		return 0;
	}
	if (public->ps == RDMA_PS_UDP) {
		*mask |= state == IBV_QPS_RTS ? IBV_QP_SQ_PSN : 0;
		return 0;
	}
	if (id->connection) {
		cma_lock();
		til_cm_terms(id->connection, &terms);
		cma_unlock();
	}
	if (!terms.path_mtu)
		return cma_result(EINVAL);
	*mask |= connected_attributes(id, &terms, attributes);
	return 0;
}

/* Returns an errno. */
static int move_through(struct rdma_cm_id *id, struct ibv_qp *qp, enum ibv_qp_state last, uint8_t initiator_depth)
{
	int error = 0;

	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= last && !error; state++) {
		struct ibv_qp_attr attributes = {.qp_state = state};
		int mask = 0;

		if (rdma_init_qp_attr(id, &attributes, &mask))
			return errno;
		attributes.max_rd_atomic = (uint8_t)til_min(attributes.max_rd_atomic, initiator_depth);
		error = ibv_modify_qp(qp, &attributes, mask);
	}
	return error;
}

int cma_ready_queue_pair(struct cma_id *id, uint8_t initiator_depth)
{
	return id->id.qp && id->id.ps == RDMA_PS_TCP ? move_through(&id->id, id->id.qp, IBV_QPS_RTS, initiator_depth)
	                                             : 0;
}

void cma_stop_queue_pair(struct cma_id *id)
{
	if (id->id.qp)
		ibv_modify_qp(id->id.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
}

/* Keeps *@given if the program has set it. */
static int make_cq(struct rdma_cm_id *id, uint32_t depth, struct ibv_cq **given, struct ibv_cq **cq,
                   struct ibv_comp_channel **channel)
{
	if (*given)
		return 0;
	if (!(*channel = ibv_create_comp_channel(id->verbs)) ||
	    !(*cq = ibv_create_cq(id->verbs, (int)til_max(depth, 1), id, *channel, 0)))
		return errno;
	*given = *cq;
	return 0;
}

static void destroy_cq(struct ibv_cq **cq, struct ibv_comp_channel **channel)
{
	if (*cq)
		ibv_destroy_cq(*cq);
	if (*channel)
		ibv_destroy_comp_channel(*channel);
	*cq = NULL;
	*channel = NULL;
}

void rdma_destroy_qp(struct rdma_cm_id *id)
{
	if (id->qp)
		ibv_destroy_qp(id->qp);
	id->qp = NULL;
	/* A program may have put one queue or channel in both places. */
	if (id->send_cq == id->recv_cq)
		id->send_cq = NULL;
	if (id->send_cq_channel == id->recv_cq_channel)
		id->send_cq_channel = NULL;
	destroy_cq(&id->send_cq, &id->send_cq_channel);
	destroy_cq(&id->recv_cq, &id->recv_cq_channel);
}

static int make_queue_pair(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *attributes)
{
	int error;

	if (!attributes->send_cq)
		attributes->send_cq = id->send_cq;
	if (!attributes->recv_cq)
		attributes->recv_cq = id->recv_cq;
	if (!attributes->srq)
		attributes->srq = id->srq;
	if ((error = make_cq(id, attributes->cap.max_send_wr, &attributes->send_cq, &id->send_cq,
	                     &id->send_cq_channel)) ||
	    (error = make_cq(id, attributes->cap.max_recv_wr, &attributes->recv_cq, &id->recv_cq,
	                     &id->recv_cq_channel)))
		return error;
	if (!(id->qp = ibv_create_qp_ex(id->verbs, attributes)))
		return errno;
	return move_through(id, id->qp, id->ps == RDMA_PS_UDP ? IBV_QPS_RTS : IBV_QPS_INIT, 0);
}

int rdma_create_qp_ex(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *attributes)
{
	struct ibv_qp_init_attr_ex used = *attributes;

	if (!(used.comp_mask & IBV_QP_INIT_ATTR_PD) || !used.pd)
		used.pd = id->pd;
	used.comp_mask |= IBV_QP_INIT_ATTR_PD;
	if (id->qp || !used.pd || used.pd->context != id->verbs)
		return cma_result(EINVAL);

	int error = make_queue_pair(id, &used);

	if (error) {
		rdma_destroy_qp(id);
		return cma_result(error);
	}
	id->pd = used.pd;
	*attributes = used;
	return 0;
}

/* The extended attributes begin with the plain ones, here and below. */
int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *attributes)
{
	struct ibv_qp_init_attr_ex extended = {0};

	memcpy(&extended, attributes, sizeof(*attributes));
	extended.comp_mask = IBV_QP_INIT_ATTR_PD;
	extended.pd = pd;

	int result = rdma_create_qp_ex(id, &extended);

	memcpy(attributes, &extended, sizeof(*attributes));
	return result;
}

int rdma_create_srq(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_srq_init_attr *attributes)
{
	if (id->srq || (!pd && !id->pd))
		return cma_result(EINVAL);
	return (id->srq = ibv_create_srq(pd ? pd : id->pd, attributes)) ? 0 : -1;
}

int rdma_create_srq_ex(struct rdma_cm_id *id, struct ibv_srq_init_attr_ex *attributes)
{
	if (attributes->comp_mask & IBV_SRQ_INIT_ATTR_TYPE && attributes->srq_type != IBV_SRQT_BASIC)
		return cma_result(EOPNOTSUPP);
	return rdma_create_srq(id, attributes->comp_mask & IBV_SRQ_INIT_ATTR_PD ? attributes->pd : NULL,
	                       (struct ibv_srq_init_attr *)attributes);
}

void rdma_destroy_srq(struct rdma_cm_id *id)
{
	ibv_destroy_srq(id->srq);
	id->srq = NULL;
}

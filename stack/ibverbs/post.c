/* Posting work requests. */
#include "layer.h"

#include <sched.h>

enum {
	KNOWN_SEND_FLAGS = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE,
	/* How long a datagram waits for room on its link. A card would only delay it, so dropping is the last resort.
	 */
	DATAGRAM_WAIT_NS = 20000000,
};

/* The stack lets the key 0 cover all memory, where a card would refuse it. */
static bool convert_list(const struct ibv_sge *from, int count, struct til_sge to[TIL_MAX_SGE])
{
	if ((unsigned)count > TIL_MAX_SGE)
		return false;
	for (int i = 0; i < count; i++)
		to[i] = (struct til_sge){(void *)(uintptr_t)from[i].addr, from[i].length,
		                         from[i].lkey == TIL_LKEY_ANY ? UINT32_MAX : from[i].lkey};
	return true;
}

static int posting_error(int posted)
{
	if (posted > 0)
		return 0;
	return posted == -EAGAIN ? ENOMEM : to_errno(posted == -ENOTCONN ? -EINVAL : posted);
}

static int post_datagram(struct qp *qp, const struct ibv_send_wr *wr, struct til_send_wr *request)
{
	uint64_t end_ns = 0;
	int posted;

	if (!wr->wr.ud.ah || is_foreign(wr->wr.ud.ah->context))
		return EINVAL;
	request->ud.peer = &((const struct ah *)wr->wr.ud.ah)->peer;
	request->ud.qp_num = wr->wr.ud.remote_qpn;
	request->ud.qkey = wr->wr.ud.remote_qkey;
	while ((posted = til_qp_post_send(qp->til, request, 1)) == -EAGAIN) {
		if (!endpoint_poll(qp->endpoint))
			sched_yield();
		if (!end_ns)
			end_ns = til_lcore_now(qp->endpoint->lcore) + (qp->dropping ? 0 : DATAGRAM_WAIT_NS);
		if (til_lcore_now(qp->endpoint->lcore) >= end_ns)
			request->flags |= TIL_SEND_MAY_DROP;
	}
	qp->dropping = request->flags & TIL_SEND_MAY_DROP;
	return posting_error(posted);
}

static void count_turn(struct qp *qp)
{
	uint64_t received = til_qp_writes_received(qp->til);

	qp->turns = (struct turns){received, received == qp->turns.received + 1 ? qp->turns.count + 1 : 0};
}

static int post_one(struct qp *qp, const struct ibv_send_wr *wr)
{
	struct til_sge sges[TIL_MAX_SGE];
	struct til_send_wr request = {
	        wr->wr_id,      sges,         (uint32_t)wr->num_sge,   (enum til_wr_opcode)wr->opcode,
	        wr->send_flags, wr->imm_data, wr->wr.rdma.remote_addr, wr->wr.rdma.rkey};

	if ((unsigned)wr->opcode > IBV_WR_ATOMIC_FETCH_AND_ADD)
		return EOPNOTSUPP;
	if (wr->send_flags & ~(unsigned)KNOWN_SEND_FLAGS || !convert_list(wr->sg_list, wr->num_sge, sges))
		return EINVAL;
	if (qp->ibv.qp_type == IBV_QPT_UD)
		return post_datagram(qp, wr, &request);
	if (wr->opcode == IBV_WR_RDMA_WRITE) {
		count_turn(qp);
	} else if (wr->opcode >= IBV_WR_RDMA_READ) {
		request.flags &= ~(uint32_t)TIL_SEND_INLINE; /* Cards ignore it here. */
		if (wr->opcode != IBV_WR_RDMA_READ) {
			request.rkey = wr->wr.atomic.rkey;
			request.atomic.compare_add = wr->wr.atomic.compare_add;
			request.atomic.swap = wr->wr.atomic.swap;
		}
	}
	return posting_error(til_qp_post_send(qp->til, &request, 1));
}

int post_send_locked(struct qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	for (; wr; wr = wr->next) {
		int error = post_one(qp, wr);

		if (error) {
			*bad = wr;
			return error;
		}
	}
	return 0;
}

int post_send(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct qp *qp = (struct qp *)ibv;

	til_ibv_lock(qp->endpoint);
	int error = post_send_locked(qp, wr, bad);

	til_ibv_unlock(qp->endpoint);
	return error;
}

/* To @qp, or if that is NULL to @srq. */
static int post_receives(struct til_ibv_endpoint *endpoint, struct til_qp *qp, struct til_srq *srq,
                         struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct til_sge sges[TIL_MAX_SGE];
	int error = 0;

	til_ibv_lock(endpoint);
	for (; wr && !error; wr = wr->next) {
		struct til_recv_wr receive = {wr->wr_id, sges, (uint32_t)wr->num_sge};

		if (convert_list(wr->sg_list, wr->num_sge, sges))
			error = posting_error(qp ? til_qp_post_recv(qp, &receive, 1)
			                         : til_srq_post_recv(srq, &receive, 1));
		else
			error = EINVAL;
		if (error)
			*bad = wr;
	}
	endpoint_leave(endpoint);
	return error;
}

int post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct qp *qp = (struct qp *)ibv;

	return post_receives(qp->endpoint, qp->til, NULL, wr, bad);
}

int post_srq_recv(struct ibv_srq *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct srq *srq = (struct srq *)ibv;

	return post_receives(srq->endpoint, NULL, srq->til, wr, bad);
}

/* The send queue: taking work requests in, and completing them. */
#include "rc/qp.h"
#include <errno.h>

enum {
	KNOWN_FLAGS = TIL_SEND_FENCE | TIL_SEND_SIGNALED | TIL_SEND_SOLICITED | TIL_SEND_INLINE | TIL_SEND_MAY_DROP
};

TIL_COLD static int check_answered(const struct til_qp *qp, const struct til_send_wr *wr, uint64_t length)
{
	if ((unsigned)wr->opcode > TIL_WR_ATOMIC_FETCH_AND_ADD)
		return til_fail(-EINVAL, "work-request opcode %d is unknown", wr->opcode);
	if (wr->flags & TIL_SEND_INLINE)
		return til_fail(-EINVAL, "a READ or atomic cannot be inline");
	if (wr->opcode != TIL_WR_RDMA_READ && (wr->sge_count != 1 || length != sizeof(uint64_t)))
		return til_fail(-EINVAL, "an atomic needs one scatter entry of 8 bytes for its result");
	if (qp->state == TIL_QP_RTS && !qp->requester.max_rd_atomic)
		return til_fail(-EINVAL, "the connection allows no READs or atomics: its max_rd_atomic is 0");
	return 0;
}

TIL_INLINE int check_request(const struct til_qp *qp, const struct til_send_wr *wr, uint32_t *checked_length)
{
	const struct til_requester *requester = &qp->requester;
	uint64_t length = 0;

	if (til_unlikely(wr->sge_count > requester->max_sge))
		return til_fail(-EINVAL, "a request has %u gather entries, and its queue pair allows %u; raise max_sge",
		                wr->sge_count, requester->max_sge);
	if (til_unlikely(wr->flags & ~(uint32_t)KNOWN_FLAGS))
		return til_fail(-EINVAL, "send flags %#x are unknown", wr->flags);
	for (uint32_t i = 0; i < wr->sge_count; i++)
		length += wr->sges[i].length;

	uint32_t limit = wr->flags & TIL_SEND_INLINE ? requester->max_inline : TIL_MAX_MESSAGE;

	if (til_unlikely(length > limit))
		return til_fail(-EINVAL, "%s message of %llu bytes is beyond the limit of %u",
		                wr->flags & TIL_SEND_INLINE ? "an inline" : "a", (unsigned long long)length, limit);
	*checked_length = (uint32_t)length;
	return til_unlikely((unsigned)wr->opcode >= TIL_WR_RDMA_READ) ? check_answered(qp, wr, length) : 0;
}

TIL_INLINE void copy_inline(struct til_wqe *wqe, const struct til_send_wr *wr)
{
	uint8_t *at = (uint8_t *)wqe->sges;

	for (const struct til_sge *sge = wr->sges, *end = sge + wr->sge_count; sge != end; at += sge++->length)
		til_copy(at, sge->address, sge->length);
}

TIL_INLINE void copy_list(struct til_wqe *wqe, const struct til_send_wr *wr)
{
	wqe->sge_count = (uint8_t)wr->sge_count;
	for (uint32_t i = 0; i < wr->sge_count; i++) {
		wqe->sges[i] = wr->sges[i];
		if (wr->sges[i].lkey != TIL_LKEY_ANY)
			wqe->flags |= TIL_WQE_KEYED;
	}
	if (til_unlikely(til_wqe_is_atomic(wqe))) {
		struct til_atomic_operands operands = {wr->atomic.compare_add, 0};

		if (wr->opcode == TIL_WR_ATOMIC_CMP_AND_SWP)
			operands = (struct til_atomic_operands){wr->atomic.swap, wr->atomic.compare_add};
		memcpy(&wqe->sges[1], &operands, sizeof(operands));
	}
}

TIL_COLD static int post_unusual(struct til_qp *qp, const struct til_send_wr *wr, uint32_t length)
{
	if (qp->state == TIL_QP_RTS)
		return til_ud_post(qp, wr, length);
	if (qp->state != TIL_QP_ERROR)
		return til_fail(-ENOTCONN, "the queue pair is not ready to send; connect it first");
	til_send_complete(qp, wr->wr_id, wr->opcode, length, TIL_WC_WR_FLUSH_ERR);
	return 0;
}

TIL_INLINE int post_one(struct til_qp *qp, const struct til_send_wr *wr)
{
	struct til_requester *requester = &qp->requester;
	uint32_t length = 0;
	int error = check_request(qp, wr, &length);

	if (til_unlikely(error))
		return error;
	if (til_unlikely(qp->state != TIL_QP_RTS || qp->type != TIL_QP_RC))
		return post_unusual(qp, wr, length);
	if (til_unlikely(!requester->free_slots))
		return -EAGAIN;
	bool is_large = wr->flags & TIL_SEND_INLINE && sizeof(struct til_wqe) + length > TIL_SMALL_WQE_SIZE;
	struct til_wqe *wqe = til_slab_take(requester->slabs[is_large]);

	requester->free_slots--;
	wqe->is_large = is_large;
	wqe->next = NULL;
	wqe->wr_id = wr->wr_id;
	wqe->first_psn = requester->unassigned_psn;
	wqe->remote_address = wr->remote_address;
	wqe->packets = til_packets_for(qp, length);
	wqe->length = length;
	wqe->rkey = wr->rkey;
	wqe->imm_data = wr->imm_data;
	wqe->opcode = (uint8_t)wr->opcode;
	wqe->flags = (uint8_t)wr->flags | requester->forced_flags;
	requester->unassigned_psn += wqe->packets;
	if (!(wr->flags & TIL_SEND_INLINE))
		copy_list(wqe, wr);
	else if (length)
		copy_inline(wqe, wr);
	*(requester->oldest ? &requester->newest->next : &requester->oldest) = wqe;
	requester->newest = wqe;
	if (!requester->sending)
		requester->sending = wqe;
	til_qp_wake(qp);
	if (til_unlikely(!qp->timer.is_set))
		til_qp_arm_timer(qp, qp->stack->now_ns + TIL_WATCH_NS);
	return 0;
}

__attribute__((noinline)) static int post_several(struct til_qp *qp, const struct til_send_wr *wrs, uint16_t n)
{
	for (int i = 0; i < n; i++) {
		int error = post_one(qp, &wrs[i]);

		if (til_unlikely(error))
			return i ? i : error;
	}
	return n;
}

/* Most calls post one request, and are spared the loop. */
int til_qp_post_send(struct til_qp *qp, const struct til_send_wr *wrs, uint16_t n)
{
	if (n != 1)
		return post_several(qp, wrs, n);

	int error = post_one(qp, wrs);

	return error ? error : 1;
}

TIL_INLINE struct til_wc completion_of(const struct til_qp *qp, uint64_t wr_id, enum til_wr_opcode opcode,
                                       uint32_t length, enum til_wc_status status)
{
	static const uint8_t completed_as[] = {
	        [TIL_WR_RDMA_WRITE] = TIL_WC_RDMA_WRITE,
	        [TIL_WR_RDMA_WRITE_WITH_IMM] = TIL_WC_RDMA_WRITE,
	        [TIL_WR_SEND] = TIL_WC_SEND,
	        [TIL_WR_SEND_WITH_IMM] = TIL_WC_SEND,
	        [TIL_WR_RDMA_READ] = TIL_WC_RDMA_READ,
	        [TIL_WR_ATOMIC_CMP_AND_SWP] = TIL_WC_COMP_SWAP,
	        [TIL_WR_ATOMIC_FETCH_AND_ADD] = TIL_WC_FETCH_ADD,
	};

	return (struct til_wc){wr_id, qp->context, status, completed_as[opcode], length, .qp_num = qp->qp_num};
}

__attribute__((noinline)) static bool complete_slowly(struct til_qp *qp, uint64_t wr_id, enum til_wr_opcode opcode,
                                                      uint32_t length, enum til_wc_status status)
{
	struct til_wc wc = completion_of(qp, wr_id, opcode, length, status);

	til_counter_add(&qp->counters.req_cqe_error, status != TIL_WC_SUCCESS);
	til_counter_add(&qp->counters.req_cqe_flush_error, status == TIL_WC_WR_FLUSH_ERR);
	return til_cq_push_slowly(qp->send_cq, &wc, false);
}

bool til_send_complete(struct til_qp *qp, uint64_t wr_id, enum til_wr_opcode opcode, uint32_t length,
                       enum til_wc_status status)
{
	if (til_unlikely(status) || !til_cq_is_fast(qp->send_cq))
		return complete_slowly(qp, wr_id, opcode, length, status);
	*til_cq_append(qp->send_cq) = completion_of(qp, wr_id, opcode, length, TIL_WC_SUCCESS);
	return true;
}

uint32_t til_qp_send_room(const struct til_qp *qp)
{
	return qp->requester.free_slots;
}

void til_requester_discard(struct til_requester *requester)
{
	while (requester->oldest)
		til_requester_drop_oldest(requester);
	requester->sending = NULL;
}

void til_requester_flush(struct til_qp *qp, const struct til_wqe *culprit, enum til_wc_status status)
{
	struct til_requester *requester = &qp->requester;

	for (const struct til_wqe *wqe = requester->oldest; wqe; wqe = wqe->next)
		til_send_complete(qp, wqe->wr_id, wqe->opcode, wqe->length,
		                  wqe == culprit ? status : TIL_WC_WR_FLUSH_ERR);
	til_scoreboard_drop(qp);
	til_requester_discard(requester);
	requester->unacked_psn = requester->next_psn = requester->unsent_psn;
	requester->deadline_ns = requester->rnr_until_ns = 0;
	requester->probe_due = false;
}

/* The requester's handling of ACKs, NAKs and responses, which completes its work requests. */
#include "rc/qp.h"

enum {
	SYNDROME_KIND = 0xe0,
	RNR_TIMER_BITS = 0x1f
};

static bool is_right_response(const struct til_qp *qp, const struct til_wqe *wqe, const struct til_packet *packet)
{
	uint64_t offset = (qp->requester.unacked_psn - wqe->first_psn) << qp->mtu_shift;

	if (packet->opcode == TIL_OP_ATOMIC_ACK)
		return til_wqe_is_atomic(wqe) && !packet->length;
	/* First, middle or last is not checked: Linux resumes a READ with the opcodes that it had before. */
	return wqe->opcode == TIL_WR_RDMA_READ && packet->length == til_min(wqe->length - offset, qp->path_mtu);
}

/* Store the response that bears unacked_psn. False if the queue pair failed. */
static bool store_response(struct til_qp *qp, const struct til_packet *packet)
{
	struct til_requester *requester = &qp->requester;
	const struct til_wqe *wqe = requester->oldest;

	if (til_unlikely(!is_right_response(qp, wqe, packet))) {
		til_qp_fail(
		        qp, wqe, TIL_WC_BAD_RESP_ERR,
		        "drew a response that does not fit it, with opcode %#x and %u bytes (do the path MTUs agree?)",
		        packet->opcode, packet->length);
		return false;
	}
	if (wqe->flags & TIL_WQE_KEYED && !til_wqe_check_keys(qp, wqe))
		return false;
	if (packet->opcode == TIL_OP_ATOMIC_ACK)
		til_store64(wqe->sges[0].address, be64toh(til_load64(packet->extension + 4)));
	else
		til_sges_scatter(wqe->sges, (uint32_t)(requester->unacked_psn - wqe->first_psn) << qp->mtu_shift,
		                 packet->payload, packet->length);
	if (++requester->unacked_psn == requester->open_ends[requester->open_head]) {
		requester->open_head = (requester->open_head + 1) % TIL_MAX_RD_ATOMIC;
		requester->open_count--;
	}
	return true;
}

static bool store_held_response(struct til_qp *qp)
{
	struct til_requester *requester = &qp->requester;
	struct til_held *held = requester->board
	                                ? til_hold_take(qp->stack, &requester->board->responses, requester->unacked_psn)
	                                : NULL;

	if (!held)
		return false;
	bool stored = store_response(qp, &held->packet);

	til_hold_release(qp->stack, held);
	return stored;
}

TIL_INLINE bool retire_oldest(struct til_qp *qp)
{
	const struct til_wqe *wqe = qp->requester.oldest;
	bool reported = !(wqe->flags & TIL_SEND_SIGNALED) ||
	                til_send_complete(qp, wqe->wr_id, wqe->opcode, wqe->length, TIL_WC_SUCCESS);

	til_requester_drop_oldest(&qp->requester);
	if (til_unlikely(!reported))
		til_qp_fail_on_overrun(qp);
	return reported;
}

/* Complete requests in order: SENDs and WRITEs that the peer has executed, READs and atomics whose data is here. */
static void complete_requests(struct til_qp *qp)
{
	struct til_requester *requester = &qp->requester;
	const struct til_wqe *wqe;

	while ((wqe = requester->oldest)) {
		uint64_t end = til_wqe_end(wqe);

		if (til_likely(!til_wqe_needs_response(wqe)))
			requester->unacked_psn = til_min(til_max(requester->unacked_psn, requester->executed_psn), end);
		else
			while (requester->unacked_psn < end && store_held_response(qp))
				;
		if (!requester->oldest || requester->unacked_psn < end || !retire_oldest(qp))
			return;
	}
}

TIL_INLINE void note_arrival(struct til_qp *qp, uint64_t seen_psn)
{
	struct til_requester *requester = &qp->requester;

	if (requester->timing && seen_psn > requester->timed_psn) {
		requester->timing = false;
		til_congestion_on_round_trip(qp, qp->stack->now_ns - til_min(requester->timed_ns, qp->stack->now_ns));
	}
}

/* The peer has executed every packet before @psn. @response, if any, has that PSN. False if the queue pair failed. */
static bool advance(struct til_qp *qp, uint64_t psn, const struct til_packet *response)
{
	struct til_requester *requester = &qp->requester;
	uint64_t old_psn = requester->unacked_psn;

	requester->executed_psn = til_max(requester->executed_psn, psn);
	complete_requests(qp);
	if (response && requester->oldest && psn == requester->unacked_psn && store_response(qp, response))
		complete_requests(qp);
	if (til_unlikely(qp->state != TIL_QP_RTS))
		return false;
	if (requester->unacked_psn == old_psn)
		return true;
	if (til_unlikely(requester->next_psn <= requester->unacked_psn)) {
		requester->next_psn = requester->unacked_psn;
		requester->sending = requester->oldest;
	}
	assert(requester->next_psn <= requester->unsent_psn && requester->unsent_psn <= requester->unassigned_psn);
	if (til_unlikely(requester->board))
		til_scoreboard_advance(qp, old_psn);
	til_retry_on_progress(qp);
	return true;
}

/* The peer has gone past a READ or atomic whose response has not come. */
TIL_COLD static void on_missing_response(struct til_qp *qp, uint64_t psn)
{
	til_counter_add(&qp->counters.implied_nak_seq_err, 1);
	qp->requester.answered_ns = qp->stack->now_ns;
	if (qp->selective)
		til_scoreboard_detect_loss(qp, psn, (struct til_sack){0});
	else
		til_retry_go_back(qp);
}

static void on_ack(struct til_qp *qp, uint64_t psn, uint32_t aeth)
{
	if (aeth >> 24 != TIL_SYNDROME_TIMELY_ACK)
		qp->requester.timing &= qp->requester.timed_psn > psn;
	else if (qp->selective)
		til_congestion_on_incast(qp, aeth);
	note_arrival(qp, psn + 1);
	if (advance(qp, psn + 1, NULL) && til_unlikely(qp->requester.unacked_psn <= psn))
		on_missing_response(qp, psn + 1);
}

static void on_response(struct til_qp *qp, uint64_t psn, const struct til_packet *packet)
{
	note_arrival(qp, psn + 1);
	if (!advance(qp, psn, packet) || qp->requester.unacked_psn > psn)
		return;
	if (qp->selective)
		til_scoreboard_hold(qp, psn, packet);
	on_missing_response(qp, psn + 1);
}

/* A selective NAK's payload says how many PSNs from @psn on the peer has seen, and in a bitmap which it holds. */
static void on_selective_nak(struct til_qp *qp, uint64_t psn, const struct til_packet *packet)
{
	if (packet->length < 4 || psn < qp->requester.executed_psn) {
		til_counter_add(&qp->counters.drop_stale_response, 1);
		return;
	}
	uint64_t seen_psn = til_min(psn + be32toh(til_load32(packet->payload)), qp->requester.unsent_psn);

	til_congestion_on_incast(qp, be32toh(til_load32(packet->extension)) & TIL_24_BITS);
	note_arrival(qp, seen_psn);
	til_scoreboard_detect_loss(qp, seen_psn, (struct til_sack){packet->payload + 4, (packet->length - 4) * 8});
}

static void on_fatal_nak(struct til_qp *qp, uint64_t psn, uint8_t syndrome)
{
	const struct til_wqe *wqe = qp->requester.oldest;

	while (psn >= til_wqe_end(wqe))
		wqe = wqe->next;
	if (syndrome == TIL_SYNDROME_INVALID_REQUEST) {
		til_counter_add(&qp->counters.req_remote_invalid_request, 1);
		til_qp_fail(qp, wqe, TIL_WC_REM_INV_REQ_ERR,
		            "was refused as invalid (longer than the receive, misaligned, or not allowed on the "
		            "connection)");
	} else if (syndrome == TIL_SYNDROME_REMOTE_ACCESS) {
		til_counter_add(&qp->counters.req_remote_access_errors, 1);
		til_qp_fail(qp, wqe, TIL_WC_REM_ACCESS_ERR,
		            "was refused for its key, its range or the region's rights");
	} else if (syndrome == TIL_SYNDROME_REMOTE_OPERATION) {
		til_qp_fail(qp, wqe, TIL_WC_REM_OP_ERR,
		            "could not be carried out (the peer's receive may be unusable)");
	} else {
		til_qp_fail(qp, wqe, TIL_WC_BAD_RESP_ERR, "drew the unknown NAK code %#x", syndrome);
	}
}

TIL_COLD static void on_nak(struct til_qp *qp, uint64_t psn, const struct til_packet *packet)
{
	uint8_t syndrome = packet->extension[0];

	qp->requester.timing &= !qp->requester.timeouts;
	qp->requester.answered_ns = qp->stack->now_ns;
	if (!advance(qp, psn, NULL))
		return;
	if (qp->requester.unacked_psn > psn) {
		til_counter_add(&qp->counters.drop_stale_response, 1);
	} else if ((syndrome & SYNDROME_KIND) == TIL_SYNDROME_RNR) {
		til_counter_add(&qp->counters.rnr_nak_retry_err, 1);
		til_retry_after_rnr(qp, syndrome & RNR_TIMER_BITS);
	} else if (syndrome == TIL_SYNDROME_SEQUENCE) {
		til_counter_add(&qp->counters.packet_seq_err, 1);
		if (qp->selective)
			on_selective_nak(qp, psn, packet);
		else
			til_retry_go_back(qp);
	} else {
		on_fatal_nak(qp, psn, syndrome);
	}
}

void til_requester_receive(struct til_qp *qp, const struct til_packet *packet)
{
	struct til_requester *requester = &qp->requester;
	uint64_t psn = requester->unacked_psn + ((packet->psn - requester->unacked_psn) & TIL_24_BITS);

	if (til_unlikely(psn >= requester->unsent_psn)) {
		requester->answered_ns = qp->stack->now_ns;
		til_counter_add(&qp->counters.drop_stale_response, 1);
		return;
	}
	if (packet->opcode != TIL_OP_ACK)
		on_response(qp, psn, packet);
	else if (til_likely(!(packet->extension[0] & SYNDROME_KIND)))
		on_ack(qp, psn, be32toh(til_load32(packet->extension)));
	else
		on_nak(qp, psn, packet);
	if (til_qp_has_data(qp))
		til_qp_wake(qp);
}

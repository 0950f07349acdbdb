/* The responder's ACKs and NAKs. Each is built only as it is sent, so it covers all that has arrived by then. */
#include "rc/qp.h"

static uint8_t *begin_ack(struct til_qp *qp, struct til_frame *frame, uint8_t syndrome, uint64_t psn, uint32_t size)
{
	uint8_t *at = til_frame_begin(&qp->headers, frame, TIL_OP_ACK, 0, psn & TIL_24_BITS, 4 + size);

	til_store32(at, htobe32((uint32_t)syndrome << 24 | (qp->responder.msn & TIL_24_BITS)));
	til_counter_add(&qp->counters.tx_acks, 1);
	til_counter_add(&qp->counters.tx_packets, 1);
	return at + 4;
}

static void build_ack(struct til_qp *qp, struct til_frame *frame, uint8_t syndrome, uint64_t psn)
{
	til_frame_seal(&qp->headers, frame, begin_ack(qp, frame, syndrome, psn, 0));
}

/* The incast degree takes the place of the MSN, which a tillite requester does not use. */
static void build_timely_ack(struct til_qp *qp, struct til_frame *frame)
{
	uint8_t *end = begin_ack(qp, frame, TIL_SYNDROME_TIMELY_ACK, qp->responder.ackable_psn, 0);

	til_store32(end - 4, htobe32(qp->congestion.incast_to_report));
	til_frame_seal(&qp->headers, frame, end);
	qp->congestion.incast_to_report = qp->link->buffer_report;
}

TIL_COLD static void build_selective_nak(struct til_qp *qp, struct til_frame *frame)
{
	const struct til_responder *responder = &qp->responder;
	uint32_t seen = (uint32_t)(responder->seen_psn - responder->expected_psn), bitmap_size = (seen + 31) / 32 * 4;
	uint8_t *at = begin_ack(qp, frame, TIL_SYNDROME_SEQUENCE, responder->expected_psn, 4 + bitmap_size);
	uint8_t *bitmap = at + 4;

	til_store32(at - 4, htobe32((uint32_t)TIL_SYNDROME_SEQUENCE << 24 | qp->congestion.incast_to_report));
	til_store32(at, htobe32(seen));
	memset(bitmap, 0, bitmap_size);
	for (const struct til_held *held = responder->hold.first; held; held = held->next) {
		uint64_t first = held->psn - responder->expected_psn;
		uint64_t end = til_min(first + til_request_span(qp, &held->packet), seen);

		for (uint64_t bit = first; bit < end; bit++)
			bitmap[bit / 8] |= (uint8_t)(1u << bit % 8);
	}
	til_frame_seal(&qp->headers, frame, bitmap + bitmap_size);
}

unsigned til_responder_transmit_ack(struct til_qp *qp, struct til_frame *frame)
{
	struct til_responder *responder = &qp->responder;

	if (til_unlikely(!responder->ack_owed || responder->responses_waiting))
		return 0;
	if (til_unlikely(responder->nak))
		build_ack(qp, frame, responder->nak, responder->expected_psn);
	else if (til_unlikely(responder->seen_psn > responder->expected_psn))
		build_selective_nak(qp, frame);
	else if (qp->selective && !responder->repeating)
		build_timely_ack(qp, frame);
	else
		build_ack(qp, frame, TIL_SYNDROME_ACK, responder->ackable_psn);
	responder->ack_owed = responder->repeating = false;
	responder->nak = 0;
	responder->delayed_ack_ns = 0;
	responder->acked_ns = qp->stack->now_ns;
	return 1;
}

void til_responder_send_now(struct til_qp *qp, uint8_t syndrome, uint64_t psn)
{
	uint8_t bytes[TIL_MAX_FRAME];
	struct til_frame frame = {.data = bytes};

	if (!qp->routed)
		return;
	build_ack(qp, &frame, syndrome, psn);
	til_link_queue_frame(qp->stack, qp->link, &frame);
}

void til_responder_flush_ack(struct til_qp *qp)
{
	const struct til_responder *responder = &qp->responder;

	if ((responder->ack_owed || responder->delayed_ack_ns) && !responder->responses_waiting && !responder->refusal)
		til_responder_send_now(qp, TIL_SYNDROME_ACK, responder->ackable_psn);
}

void til_stack_flush_acks(struct til_stack *stack)
{
	struct til_qp *qp;

	for (size_t at = 0; (qp = til_table_next(&stack->qps, &at));)
		if (qp->responder.delayed_ack_ns)
			til_qp_owe_ack(qp);
}

void til_responder_conclude_refusal(struct til_qp *qp)
{
	uint8_t syndrome = qp->responder.refusal;
	enum til_event_type event =
	        syndrome == TIL_SYNDROME_REMOTE_ACCESS ? TIL_EVENT_QP_ACCESS_ERR : TIL_EVENT_QP_REQ_ERR;

	til_responder_send_now(qp, syndrome, qp->responder.refused_psn);
	til_qp_stop(qp, NULL, TIL_WC_WR_FLUSH_ERR);
	til_qp_raise(qp, syndrome == TIL_SYNDROME_REMOTE_OPERATION ? TIL_EVENT_QP_FATAL : event);
	til_stack_report_failure(qp->stack);
}

void til_responder_repeat_refusal(struct til_qp *qp)
{
	if (qp->selective && qp->responder.refusal)
		til_responder_send_now(qp, qp->responder.refusal, qp->responder.refused_psn);
}

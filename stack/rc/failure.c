/* How a queue pair stops, and says why. */
#include "rc/qp.h"
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

static const char *packet_name(uint8_t opcode)
{
	uint16_t traits = til_opcodes[opcode].traits;

	if (opcode == TIL_OP_ACK)
		return "an ACK or NAK";
	if (traits & TIL_IS_RESPONSE)
		return opcode == TIL_OP_ATOMIC_ACK ? "an atomic response" : "a READ response";
	if (traits & (TIL_IS_SEND | TIL_IS_WRITE))
		return traits & TIL_IS_SEND ? "a SEND" : "a WRITE";
	if (traits & (TIL_IS_READ | TIL_IS_ATOMIC))
		return traits & TIL_IS_READ ? "a READ request" : "an atomic request";
	return "an unsupported request";
}

static void set_diagnosis(struct til_qp *qp, const char *text)
{
	if (!qp->diagnosis)
		qp->diagnosis = strndup(text, TIL_ERROR_MAX - 1);
}

void til_qp_diagnose(struct til_qp *qp, const char *cause)
{
	char text[TIL_ERROR_MAX], peer[TIL_ADDRESS_TEXT_MAX], heard[96] = "nothing was ever heard from it";

	if (qp->type == TIL_QP_UD) {
		set_diagnosis(qp, cause);
		return;
	}
	if (qp->established)
		snprintf(heard, sizeof(heard), "last heard %.3f ms ago: %s, PSN %u",
		         (double)(qp->stack->now_ns - til_min(qp->heard_ns, qp->stack->now_ns)) / 1e6,
		         packet_name(qp->heard_opcode), qp->heard_psn);
	snprintf(text, sizeof(text), "connection to %s (queue pair %#x) failed: %s; %s",
	         til_address_format(&qp->peer, peer), qp->peer_qp_num, cause, heard);
	set_diagnosis(qp, text);
}

const char *til_qp_diagnosis(const struct til_qp *qp)
{
	if (qp->diagnosis)
		return qp->diagnosis;
	return qp->state == TIL_QP_ERROR ? "the queue pair failed, and there was no memory to say why" : "";
}

void til_qp_stop(struct til_qp *qp, const struct til_wqe *culprit, enum til_wc_status status)
{
	struct til_responder *responder = &qp->responder;

	til_responder_flush_ack(qp);
	til_publish(qp->state, TIL_QP_ERROR);
	qp->established = false;
	responder->responses_waiting = 0;
	responder->ack_owed = false;
	responder->delayed_ack_ns = 0;
	til_hold_clear(qp->stack, &responder->hold);
	til_requester_flush(qp, culprit, status);
	til_qp_flush_receives(qp);
	if (qp->srq)
		til_qp_raise(qp, TIL_EVENT_QP_LAST_WQE_REACHED);
}

void til_qp_abort(struct til_qp *qp, const char *reason)
{
	if (qp->state == TIL_QP_ERROR)
		return;
	set_diagnosis(qp, reason ? reason : "it was aborted");
	til_qp_stop(qp, NULL, TIL_WC_WR_FLUSH_ERR);
}

static int describe(const struct til_wqe *wqe, char *text, size_t size)
{
	static const char *const names[] = {
	        [TIL_WR_RDMA_WRITE] = "WRITE",
	        [TIL_WR_RDMA_WRITE_WITH_IMM] = "WRITE with immediate",
	        [TIL_WR_SEND] = "SEND",
	        [TIL_WR_SEND_WITH_IMM] = "SEND with immediate",
	        [TIL_WR_RDMA_READ] = "READ",
	        [TIL_WR_ATOMIC_CMP_AND_SWP] = "compare-and-swap",
	        [TIL_WR_ATOMIC_FETCH_AND_ADD] = "fetch-and-add",
	};

	if (wqe->opcode == TIL_WR_SEND || wqe->opcode == TIL_WR_SEND_WITH_IMM)
		return snprintf(text, size, "a %s of %u bytes ", names[wqe->opcode], wqe->length);
	return snprintf(text, size, "a %s of %u bytes at %#" PRIx64 " with key %#x ", names[wqe->opcode], wqe->length,
	                wqe->remote_address, wqe->rkey);
}

void til_qp_fail(struct til_qp *qp, const struct til_wqe *culprit, enum til_wc_status status, const char *format, ...)
{
	char cause[TIL_ERROR_MAX];
	size_t used = culprit ? (size_t)describe(culprit, cause, sizeof(cause)) : 0;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(cause + used, sizeof(cause) - used, format, arguments);
	va_end(arguments);
	til_qp_diagnose(qp, cause);
	til_qp_stop(qp, culprit, status);
	til_qp_raise(qp, TIL_EVENT_QP_FATAL);
	til_stack_report_failure(qp->stack);
}

void til_qp_fail_on_overrun(struct til_qp *qp)
{
	til_qp_diagnose(qp, "its completion queue overran (make it deeper, or poll it sooner)");
	til_qp_stop(qp, NULL, TIL_WC_WR_FLUSH_ERR);
	til_qp_raise(qp, TIL_EVENT_CQ_ERR);
	til_stack_report_failure(qp->stack);
}

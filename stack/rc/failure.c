/* How a queue pair stops, says why, and tells its owner; and the one timer that serves all its deadlines. */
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

static void set_diagnosis(struct til_qp *qp, const char *sentence)
{
	if (!qp->diagnosis)
		qp->diagnosis = strndup(sentence, TIL_ERROR_MAX - 1);
}

void til_qp_diagnose(struct til_qp *qp, const char *cause)
{
	char sentence[TIL_ERROR_MAX], peer[TIL_ADDRESS_TEXT_MAX], heard[96] = "nothing was ever heard from it";

	if (qp->type == TIL_QP_UD) {
		set_diagnosis(qp, cause);
		return;
	}
	if (qp->established)
		snprintf(heard, sizeof(heard), "last heard %.3f ms ago: %s, PSN %u",
		         (double)(qp->stack->now_ns - til_min(qp->heard_ns, qp->stack->now_ns)) / 1e6,
		         packet_name(qp->heard_opcode), qp->heard_psn);
	snprintf(sentence, sizeof(sentence), "connection to %s (queue pair %#x) failed: %s; %s",
	         til_address_format(&qp->peer, peer), qp->peer_qp_num, cause, heard);
	set_diagnosis(qp, sentence);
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

	til_responder_settle(qp);
	qp->state = TIL_QP_ERROR;
	qp->established = false;
	responder->answers_waiting = 0;
	responder->ack_owed = false;
	responder->lazy_ack_ns = 0;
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

void til_qp_observe(struct til_qp *qp, til_event_fn *observer, void *context)
{
	qp->observer = observer;
	qp->observer_context = context;
	qp->events_for_observer = 0;
}

void til_qp_raise(struct til_qp *qp, enum til_event_type type)
{
	if (qp->observer)
		qp->events_for_observer |= (uint8_t)(1u << type);
	if (qp->event_handler)
		qp->events_for_user |= (uint8_t)(1u << type);
	if (qp->events_for_observer | qp->events_for_user)
		til_qp_remind(qp, qp->stack->now_ns);
}

/* One event for each firing, as the last act, since the handler may destroy the queue pair. */
static void deliver_event(struct til_qp *qp)
{
	bool to_observer = qp->events_for_observer;
	uint8_t *events = to_observer ? &qp->events_for_observer : &qp->events_for_user;
	char diagnosis[TIL_ERROR_MAX];
	struct til_event event = {(enum til_event_type)__builtin_ctz(*events), qp, qp->srq, diagnosis};

	*events &= (uint8_t)(*events - 1);
	snprintf(diagnosis, sizeof(diagnosis), "%s", til_qp_diagnosis(qp));
	til_qp_remind(qp, qp->stack->now_ns);
	if (to_observer)
		qp->observer(qp->observer_context, &event);
	else
		qp->event_handler(qp->context, &event);
}

void til_qp_rest(struct til_qp *qp)
{
	if (!qp->responder.lazy_ack_ns && !qp->congestion.resume_ns && !qp->requester.rnr_until_ns &&
	    !qp->events_for_observer && !qp->events_for_user)
		til_timer_cancel(&qp->stack->timers, &qp->timer);
}

/* Whether *@deadline_ns has come, which clears it. One that is still ahead lowers *@next_ns. */
static bool has_come(uint64_t *deadline_ns, uint64_t now_ns, uint64_t *next_ns)
{
	if (*deadline_ns > now_ns)
		*next_ns = til_min(*next_ns, *deadline_ns);
	if (!*deadline_ns || *deadline_ns > now_ns)
		return false;
	*deadline_ns = 0;
	return true;
}

void til_qp_on_timer(struct til_timer *timer)
{
	struct til_qp *qp = til_container_of(timer, struct til_qp, timer);
	uint64_t now_ns = qp->stack->now_ns;

	if (qp->events_for_observer | qp->events_for_user) {
		deliver_event(qp);
		return;
	}
	if (qp->state == TIL_QP_ERROR)
		return;
	uint64_t next_ns = til_retry_on_timer(qp);

	if (has_come(&qp->responder.lazy_ack_ns, now_ns, &next_ns))
		til_qp_owe_ack(qp);
	if (has_come(&qp->congestion.resume_ns, now_ns, &next_ns))
		til_qp_wake(qp);
	if (next_ns != TIL_NEVER)
		til_qp_remind(qp, next_ns);
}

/* A queue pair's asynchronous events, and the one timer that serves all its deadlines. */
#include "rc/qp.h"
#include <stdio.h>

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
		til_qp_arm_timer(qp, qp->stack->now_ns);
}

/* Deliver one event, and rearm the timer for the rest. The handler runs last, since it may destroy the queue pair. */
static void deliver_event(struct til_qp *qp)
{
	bool to_observer = qp->events_for_observer;
	uint8_t *events = to_observer ? &qp->events_for_observer : &qp->events_for_user;
	char diagnosis[TIL_ERROR_MAX];
	struct til_event event = {(enum til_event_type)__builtin_ctz(*events), qp, qp->srq, diagnosis};

	*events &= (uint8_t)(*events - 1);
	snprintf(diagnosis, sizeof(diagnosis), "%s", til_qp_diagnosis(qp));
	til_qp_arm_timer(qp, qp->stack->now_ns);
	if (to_observer)
		qp->observer(qp->observer_context, &event);
	else
		qp->event_handler(qp->context, &event);
}

void til_qp_disarm_if_idle(struct til_qp *qp)
{
	if (!qp->responder.delayed_ack_ns && !qp->congestion.resume_ns && !qp->requester.rnr_until_ns &&
	    !qp->events_for_observer && !qp->events_for_user)
		til_timer_cancel(&qp->stack->timers, &qp->timer);
}

/* If *@deadline_ns has passed, clear it and return true. If it is still ahead, lower *@next_ns to it. */
static bool has_expired(uint64_t *deadline_ns, uint64_t now_ns, uint64_t *next_ns)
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

	if (has_expired(&qp->responder.delayed_ack_ns, now_ns, &next_ns))
		til_qp_owe_ack(qp);
	if (has_expired(&qp->congestion.resume_ns, now_ns, &next_ns))
		til_qp_wake(qp);
	if (next_ns != TIL_NEVER)
		til_qp_arm_timer(qp, next_ns);
}

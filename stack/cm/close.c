/* Every way in which a connection ends. */
#include "cm/cm.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

/* After a fatal NAK the DREQ waits this long, so that a lost NAK can be repeated: only it names the failed request. */
#define NAK_HEAD_START_NS (20 * NET_MS)
#define DISCONNECT_LIMIT_NS (2 * NET_S)
#define LINGER_NS (2 * NET_S)

static const char superseded[] = "the peer has started a new connection on the same queue pair, so it has restarted";

static void release_qp(struct til_cm_id *id, const char *why)
{
	struct til_qp *qp = id->qp;

	id->has_qp = false;
	if (!qp)
		return;
	id->qp = NULL;
	til_qp_observe(qp, NULL, NULL);
	if (til_qp_state(qp) != TIL_QP_RESET)
		til_qp_abort(qp, why);
}

void cm_linger(struct til_cm_id *id)
{
	til_timer_set(&id->stack->timers, &id->timer, id->stack->now_ns + LINGER_NS);
}

void cm_close(struct til_cm_id *id, const char *why)
{
	release_qp(id, why);
	cm_set_state(id, CM_CLOSED);
	cm_linger(id);
}

void cm_end(struct til_cm_id *id, struct til_cm_event event)
{
	cm_close(id, event.diagnosis);
	cm_notify(id, event);
}

static void send_rejection(struct til_cm_id *id, enum til_cm_reject_reason reason)
{
	/* Without the listener's id, Linux finds the request only by our GUID, in a REJ for a timeout. */
	bool unanswered = id->active && !id->remote_id;

	id->sent = cm_message(id, CM_REJ);
	cm_write_rejection(&id->sent, id->active && !unanswered ? CM_ABOUT_REP : CM_ABOUT_OTHER,
	                   unanswered ? TIL_CM_REJECT_TIMEOUT : reason, 0);
	if (be16toh(id->sent.rej.reason) == TIL_CM_REJECT_TIMEOUT) {
		id->sent.rej.information_length7 = sizeof(uint64_t) << 1;
		til_store64(id->sent.rej.information, id->stack->cm->guid);
	}
	if (id->retry.transmissions && id->port_space == TIL_CM_TCP)
		cm_send(id, &id->sent);
}

void cm_abandon(struct til_cm_id *id, enum til_cm_reject_reason reason, enum til_cm_event_type type, const char *format,
                ...)
{
	char diagnosis[TIL_ERROR_MAX];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(diagnosis, sizeof(diagnosis), format, arguments);
	va_end(arguments);
	send_rejection(id, reason);
	if (!id->released)
		til_stack_report_failure(id->stack);
	cm_end(id, (struct til_cm_event){.type = type,
	                                 .reject_reason = type == TIL_CM_REJECTED ? (uint16_t)reason : 0,
	                                 .diagnosis = diagnosis});
}

/* @failure is NULL for an orderly end. */
static void start_disconnecting(struct til_cm_id *id, const char *failure, bool after_nak)
{
	struct cm_dreq *dreq = &id->sent.dreq;

	id->transaction = til_random(&id->stack->random_state);
	id->sent = cm_message(id, CM_DREQ);
	cm_put24(dreq->remote_qp_num, id->attributes.dest_qp_num);
	cm_write_tag(id->stack, &dreq->tag_key, &dreq->tag_context, 0, 0);
	if (failure)
		snprintf(dreq->failure, sizeof(dreq->failure), "%s", failure);
	release_qp(id, "this end disconnected");
	cm_set_state(id, CM_DREQ_SENT);
	cm_start_retries(id, after_nak ? NAK_HEAD_START_NS : CM_FIRST_WAIT_NS, DISCONNECT_LIMIT_NS);
	id->dreq_held = after_nak;
	if (!after_nak)
		cm_send(id, &id->sent);
}

/* The queue pair's diagnosis if it is in error, whose event the id may not have received yet; else NULL. */
static const char *failure_of(const struct til_cm_id *id)
{
	return id->qp && til_qp_state(id->qp) == TIL_QP_ERROR ? til_qp_diagnosis(id->qp) : NULL;
}

int til_cm_disconnect(struct til_cm_id *id)
{
	if (id->state == CM_LISTENING || id->state == CM_REQ_SENT || id->state == CM_REQ_RECEIVED ||
	    id->state == CM_REP_RECEIVED)
		return til_fail(-ENOTCONN, "this id is not connected; til_cm_destroy() withdraws it");
	if (id->state == CM_REP_SENT || id->state == CM_ESTABLISHED)
		start_disconnecting(id, failure_of(id), false);
	/* Send a delayed DREQ now, since the program may be about to exit. */
	if (id->state == CM_DREQ_SENT && id->dreq_held)
		cm_send(id, &id->sent);
	id->dreq_held = false;
	return 0;
}

void cm_finish_disconnecting(struct til_cm_id *id)
{
	char diagnosis[TIL_ERROR_MAX];

	snprintf(diagnosis, sizeof(diagnosis), "this end disconnected from %s",
	         net_address_text(&id->attributes.peer).text);
	cm_end(id, (struct til_cm_event){
	                   .type = TIL_CM_DISCONNECTED, .diagnosis = diagnosis, .orderly = !id->sent.dreq.failure[0]});
}

void til_cm_destroy(struct til_cm_id *id)
{
	if (!id)
		return;
	id->handler = NULL;
	id->released = true;
	if (id->state == CM_LISTENING)
		cm_free_id(id);
	else if (id->state == CM_REQ_SENT)
		cm_abandon(id, TIL_CM_REJECT_TIMEOUT, TIL_CM_UNREACHABLE, "this end withdrew its request");
	else if (id->state == CM_REQ_RECEIVED || id->state == CM_REP_RECEIVED)
		til_cm_reject(id, NULL, 0);
	else if (id->state == CM_CLOSED && !id->timer.is_set)
		cm_linger(id);
	else
		til_cm_disconnect(id);
}

void cm_observe_qp(void *context, const struct til_event *event)
{
	struct til_cm_id *id = context;
	char diagnosis[TIL_ERROR_MAX];

	if (event->type == TIL_EVENT_COMM_EST && id->state == CM_REP_SENT)
		cm_establish(id, NULL, 0);
	if (event->type == TIL_EVENT_COMM_EST || event->type == TIL_EVENT_QP_LAST_WQE_REACHED)
		return;
	snprintf(diagnosis, sizeof(diagnosis), "%s", event->diagnosis);
	if (id->state == CM_REQ_SENT) {
		cm_abandon(id, TIL_CM_REJECT_TIMEOUT, TIL_CM_UNREACHABLE, "%s", diagnosis);
		return;
	}
	start_disconnecting(id, diagnosis,
	                    event->type == TIL_EVENT_QP_REQ_ERR || event->type == TIL_EVENT_QP_ACCESS_ERR);
	cm_notify(id, (struct til_cm_event){.type = TIL_CM_DISCONNECTED, .diagnosis = diagnosis});
}

void cm_supersede(struct til_cm_id *id)
{
	til_counter_add(&id->stack->counters.cm_stale_connections, 1);
	release_qp(id, superseded);
	cm_set_state(id, CM_SUPERSEDED);
	til_timer_set(&id->stack->timers, &id->timer, id->stack->now_ns);
}

static void on_disconnect_timer(struct til_cm_id *id)
{
	if (cm_wait_again(id) && til_net_links_to(id->stack, &id->attributes.peer))
		cm_resend(id);
	else
		cm_finish_disconnecting(id);
}

void cm_on_timer(struct til_timer *timer)
{
	struct til_cm_id *id = til_container_of(timer, struct til_cm_id, timer);

	if (id->state == CM_REQ_SENT)
		cm_on_request_timer(id);
	else if (id->state == CM_REP_SENT)
		cm_on_reply_timer(id);
	else if (id->state == CM_ESTABLISHED)
		cm_on_keepalive_timer(id);
	else if (id->state == CM_DREQ_SENT)
		on_disconnect_timer(id);
	else if (id->state == CM_SUPERSEDED)
		cm_end(id, (struct til_cm_event){.type = TIL_CM_DISCONNECTED, .diagnosis = superseded});
	else if (id->released)
		cm_free_id(id);
	else
		cm_unindex(id);
}

static const char *reason_text(unsigned reason)
{
	switch (reason) {
	case TIL_CM_REJECT_NO_RESOURCES:
		return "it is out of resources";
	case TIL_CM_REJECT_TIMEOUT:
		return "it gave up waiting";
	case TIL_CM_REJECT_UNKNOWN_ID:
		return "it has ended or forgotten the connection";
	case TIL_CM_REJECT_NO_LISTENER:
		return "nothing listens on that service; start the server first";
	case TIL_CM_REJECT_TRANSPORT:
		return "it does not offer reliable connections";
	case TIL_CM_REJECT_STALE:
		return "it has an older connection to the same queue pair";
	case TIL_CM_REJECT_ADDRESS:
		return "that address is not one of its RDMA device's";
	case TIL_CM_REJECT_PATH_MTU:
		return "MTU mismatch: its link does not carry the path MTU asked for; raise its MTU, or ask for less";
	case TIL_CM_REJECT_BY_PROGRAM:
		return "its program refused";
	default:
		return "see InfiniBand's list of rejection reasons";
	}
}

void cm_receive_rej(const struct cm_arrival *arrival, struct til_cm_id *id)
{
	const struct cm_rej *rej = &arrival->mad->rej;
	struct til_cm_event event = {
	        .type = id->state == CM_ESTABLISHED ? TIL_CM_DISCONNECTED : TIL_CM_REJECTED,
	        .private_data = rej->private_data,
	        .private_length = sizeof(rej->private_data),
	        .reject_reason = be16toh(rej->reason),
	};
	char diagnosis[TIL_ERROR_MAX];

	if (id->state == CM_DREQ_SENT)
		cm_finish_disconnecting(id);
	if (id->state >= CM_SUPERSEDED || (id->state == CM_REQ_SENT && cm_adapt_to_rejection(id, rej)))
		return;
	snprintf(diagnosis, sizeof(diagnosis), "%s rejected the connection for service %u (reason %u): %s",
	         net_address_text(&id->attributes.peer).text, id->service, event.reject_reason,
	         reason_text(event.reject_reason));
	event.diagnosis = diagnosis;
	cm_end(id, event);
}

/* Copy the peer's failure message. It goes into logs, so it is made one printable line. */
static void copy_failure(char *to, const struct cm_dreq *dreq)
{
	size_t length = cm_is_tagged(&dreq->tag_key) ? strnlen(dreq->failure, sizeof(dreq->failure) - 1) : 0;

	for (size_t i = 0; i < length; i++)
		to[i] = (char)(dreq->failure[i] >= ' ' && dreq->failure[i] <= '~' ? dreq->failure[i] : '?');
	to[length] = '\0';
}

void cm_receive_dreq(const struct cm_arrival *arrival, struct til_cm_id *id)
{
	const struct cm_dreq *dreq = &arrival->mad->dreq;
	struct cm_mad reply = cm_reply_to(arrival, CM_DREP);
	char failure[sizeof(dreq->failure)], diagnosis[TIL_ERROR_MAX];

	if (id && id->has_qp && cm_get24(dreq->remote_qp_num) != id->qp_num) {
		til_counter_add(&id->stack->counters.drop_cm_unexpected, 1);
		return;
	}
	if (!id || !id->has_qp) {
		cm_send_reply(arrival, &reply);
		if (id && id->state == CM_DREQ_SENT)
			cm_finish_disconnecting(id);
		return;
	}
	copy_failure(failure, dreq);
	snprintf(diagnosis, sizeof(diagnosis), "%s disconnected%s%s", net_address_text(&id->attributes.peer).text,
	         failure[0] ? " after a failure on its side: " : "", failure);
	/* Close before replying, so that the queue pair's last ACK is sent ahead of the DREP. */
	cm_close(id, diagnosis);
	cm_send_reply(arrival, &reply);
	cm_notify(id,
	          (struct til_cm_event){.type = TIL_CM_DISCONNECTED, .diagnosis = diagnosis, .orderly = !failure[0]});
}

/*
 * Noticing that the peer of a bare connection has died. A kernel would disconnect in its name, and a tillite process
 * leaves nobody to do that. On this host its link goes down. Elsewhere it stops answering keep-alive messages.
 */
#include "cm/cm.h"

#include <stdio.h>

enum {
	KEEPALIVES_PER_TIMEOUT = 8
};

static void lose_peer(struct til_cm_id *id, const char *why)
{
	struct til_cm_event event = {.type = TIL_CM_DISCONNECTED, .diagnosis = why};

	if (id->state != CM_ESTABLISHED) {
		event.type = TIL_CM_REJECTED;
		event.reject_reason = TIL_CM_REJECT_TIMEOUT;
	}
	cm_end(id, event);
}

void cm_keep_alive(struct til_cm_id *id)
{
	if (!id->keeps_alive || til_shares_address(id->stack, &id->attributes.peer))
		return;
	id->retry.waited_ns = 0;
	id->retry.wait_ns = id->stack->options.peer_timeout_ns / KEEPALIVES_PER_TIMEOUT + 1;
	til_timer_set(&id->stack->timers, &id->timer, id->stack->now_ns + id->retry.wait_ns);
}

void cm_on_keepalive_timer(struct til_cm_id *id)
{
	struct cm_mad keepalive = cm_message(id, CM_KEEPALIVE);
	char why[TIL_ERROR_MAX];

	if (id->retry.waited_ns < id->stack->options.peer_timeout_ns) {
		id->retry.waited_ns += id->retry.wait_ns;
		til_timer_set(&id->stack->timers, &id->timer, id->stack->now_ns + id->retry.wait_ns);
		cm_send(id, &keepalive);
		return;
	}
	snprintf(
	        why, sizeof(why),
	        "peer down: %s has not answered for %.1f s; it has died, is stopped or is cut off (see `peer-timeout`)",
	        net_address_text(&id->attributes.peer).text, (double)id->retry.waited_ns / NET_S);
	til_stack_report_failure(id->stack);
	lose_peer(id, why);
}

void cm_receive_keepalive(const struct cm_arrival *arrival, struct til_cm_id *id)
{
	struct cm_mad reply = cm_message(id, CM_KEEPALIVE_REPLY);

	if (id->state == CM_ESTABLISHED)
		id->retry.waited_ns = 0;
	if (be16toh(arrival->mad->attribute) == CM_KEEPALIVE && id->has_qp)
		cm_send(id, &reply);
}

/* With no process to ask, the request gets the answer that the host's kernel would give. */
static void give_up_search(struct til_cm_id *id, const char *why)
{
	struct til_cm_event event = {.type = TIL_CM_UNREACHABLE, .diagnosis = why};
	uint16_t owner = cm_find_owner(id->stack, cm_service_id(id));
	char absent[TIL_ERROR_MAX];

	if (owner ? owner != id->attributes.peer.udp_port : cm_search_is_young(id))
		return;
	if (!owner) {
		snprintf(absent, sizeof(absent), "nothing listens on service %u of this host; start the server first",
		         id->service);
		event.diagnosis = absent;
		event.type = id->port_space == TIL_CM_UDP ? TIL_CM_UNREACHABLE : TIL_CM_REJECTED;
		event.reject_reason = id->port_space == TIL_CM_UDP ? (uint16_t)TIL_CM_LOOKUP_NO_LISTENER
		                                                   : (uint16_t)TIL_CM_REJECT_NO_LISTENER;
	}
	cm_end(id, event);
}

void til_cm_lose_peer(struct til_stack *stack, const struct til_address *peer, const char *why, bool was_linked)
{
	struct til_cm_id *id;

	for (size_t at = 0; (id = til_table_next(&stack->cm->by_local_id, &at));) {
		if (!til_is_same_endpoint(&id->attributes.peer, peer))
			continue;
		/* A request that lost its link is repeated, since the slot may have a new process. */
		if (id->state == CM_REQ_SENT && id->is_searching && !was_linked)
			give_up_search(id, why);
		else if (id->state > CM_REQ_SENT && id->state <= CM_ESTABLISHED && !id->qp &&
		         id->port_space == TIL_CM_TCP)
			lose_peer(id, why);
	}
}

/* The side that listens: REQ in, REP or REJ out. */
#include "cm/cm.h"

#include <errno.h>
#include <stdio.h>

enum {
	ACK_DELAY_33_MS = 13
};

static uint32_t requested_mtu(const struct cm_req *req)
{
	return cm_mtu_of_code(req->mtu4_rdc1_rnr_retries3 >> 4);
}

/* Only a tillite requester understands a REP that lowers the path MTU. */
static bool mtu_is_fixed(const struct cm_req *req)
{
	return !cm_is_tagged(&req->tag_key) || req->tag_context.mtu & CM_TAG_MTU_FIXED;
}

/* The reason to refuse a request without asking the program, or 0. */
static enum til_cm_reject_reason find_fault(struct til_stack *stack, const struct cm_req *req, uint32_t own_mtu)
{
	const struct til_cm_id *listener = cm_find_listener(stack, be64toh(req->service_id));

	if (!listener || listener->port_space != TIL_CM_TCP)
		return TIL_CM_REJECT_NO_LISTENER;
	if (req->remote_timeout5_transport2_flow1 >> 1 & 3)
		return TIL_CM_REJECT_TRANSPORT;
	if (!net_is_own_ip(stack, req->remote_gid) || req->ip.version ||
	    req->ip.ip_version >> 4 != (stack->ipv4 ? 4 : 6))
		return TIL_CM_REJECT_ADDRESS;
	if (!requested_mtu(req) || !own_mtu || (requested_mtu(req) > own_mtu && mtu_is_fixed(req)))
		return TIL_CM_REJECT_PATH_MTU;
	return 0;
}

static void read_request(struct til_cm_id *id, const struct cm_arrival *arrival, uint32_t own_mtu)
{
	const struct cm_req *req = &arrival->mad->req;
	struct til_qp_attributes *attributes = &id->attributes;

	id->service = (uint16_t)be64toh(req->service_id);
	id->peer_service = be16toh(req->ip.source_port);
	id->peer_has_srq = req->cm_retries4_srq1_extended3 >> 3 & 1;
	id->traffic_class = req->traffic_class;
	id->remote_id = arrival->sender_id;
	id->remote_guid = req->guid;
	id->transaction = arrival->mad->transaction;
	id->tillite_peer = cm_is_tagged(&req->tag_key);
	id->peer_lcore = id->remote_id % TIL_MAX_LCORES;
	id->mtu_fixed = mtu_is_fixed(req);
	id->unbatched = id->tillite_peer && req->tag_key.extensions & CM_TAG_UNBATCHED;
	id->keeps_alive = id->tillite_peer && req->tag_key.extensions & CM_TAG_KEEPALIVE;
	attributes->peer = arrival->source;
	attributes->dest_qp_num = cm_get24(req->qp_num);
	attributes->sq_psn = cm_get24(req->psn);
	attributes->path_mtu = til_min(requested_mtu(req), own_mtu);
	attributes->extensions = id->tillite_peer ? til_stack_extensions(id->stack) & req->tag_key.extensions : 0;
	attributes->max_dest_rd_atomic = til_min(req->initiator_depth, TIL_MAX_RD_ATOMIC);
	attributes->max_rd_atomic = til_min(req->responder_resources, TIL_MAX_RD_ATOMIC);
	attributes->timeout = req->ack_timeout5 >> 3;
	attributes->retry_cnt = req->local_timeout5_retries3 & 7;
	attributes->rnr_retry = req->mtu4_rdc1_rnr_retries3 & 7;
	cm_init_attributes(id);
	if (!id->mtu_fixed)
		cm_note_mtus(id, own_mtu, requested_mtu(req));
}

static void answer_repeated_request(const struct cm_arrival *arrival, struct til_cm_id *id)
{
	til_counter_add(&id->stack->counters.cm_duplicates, 1);
	if (id->state == CM_REQ_RECEIVED) {
		cm_ask_to_wait(id, CM_ABOUT_REQ);
	} else if (id->state == CM_REP_SENT) {
		cm_send(id, &id->sent);
	} else if (id->state == CM_CLOSED && be16toh(id->sent.attribute) == CM_REJ) {
		cm_send(id, &id->sent);
		cm_linger(id);
	} else if (id->state == CM_CLOSED) {
		struct cm_mad rejection = cm_reply_to(arrival, CM_REJ);

		cm_write_rejection(&rejection, CM_ABOUT_REQ, TIL_CM_REJECT_UNKNOWN_ID, 0);
		cm_send_reply(arrival, &rejection);
		cm_linger(id);
	}
}

static void take_request(const struct cm_arrival *arrival)
{
	struct til_stack *stack = arrival->stack;
	const struct cm_req *req = &arrival->mad->req;
	uint32_t own_mtu = til_stack_path_mtu(stack, &arrival->source);
	enum til_cm_reject_reason reason = find_fault(stack, req, own_mtu);

	if (reason == TIL_CM_REJECT_NO_LISTENER && !cm_is_tagged(&req->tag_key) &&
	    cm_may_reopen(stack, be64toh(req->service_id)))
		return;
	if (!reason) {
		struct til_cm_id *listener = cm_find_listener(stack, be64toh(req->service_id));
		struct til_cm_id *id = cm_new_id(stack, CM_REQ_RECEIVED, listener->handler, listener->context);

		if (id) {
			read_request(id, arrival, own_mtu);
			cm_index(id);
			cm_notify(id, (struct til_cm_event){.type = TIL_CM_CONNECT_REQUEST,
			                                    .private_data = req->private_data,
			                                    .private_length = sizeof(req->private_data)});
			return;
		}
		reason = TIL_CM_REJECT_NO_RESOURCES;
	}

	struct cm_mad rejection = cm_reply_to(arrival, CM_REJ);

	cm_write_rejection(&rejection, CM_ABOUT_REQ, reason, own_mtu);
	if (reason == TIL_CM_REJECT_NO_LISTENER)
		cm_write_referral(stack, be64toh(req->service_id), cm_is_tagged(&req->tag_key),
		                  &rejection.rej.referral);
	cm_send_reply(arrival, &rejection);
}

int cm_receive_req(struct cm_arrival *arrival)
{
	struct til_stack *stack = arrival->stack;
	int owner = (uint16_t)be64toh(arrival->mad->req.service_id) % stack->options.lcore_count;

	if (owner != stack->options.lcore)
		return owner;

	struct til_cm_id *known = cm_find_remote(arrival);

	if (known)
		answer_repeated_request(arrival, known);
	else if (!til_net_links_to(stack, &arrival->source))
		til_counter_add(&stack->counters.drop_cm_no_route, 1);
	else if (cm_has_room_for_request(stack))
		take_request(arrival);
	return TIL_CONSUMED;
}

static int check_pending(const struct til_cm_id *id)
{
	if (id->state == CM_REQ_RECEIVED)
		return 0;
	return til_fail(-ENOTCONN, "this id has no request to answer: it was answered, or the peer has withdrawn it");
}

static void write_reply(struct til_cm_id *id, const struct til_cm_options *options)
{
	const struct til_qp_attributes *attributes = &id->attributes;
	struct cm_rep *rep = &id->sent.rep;

	id->sent = cm_message(id, CM_REP);
	cm_write_tag(id->stack, &rep->tag_key, &rep->tag_context, id->qp ? attributes->extensions : CM_TAG_KEEPALIVE,
	             cm_code_of_mtu(attributes->path_mtu));
	cm_put24(rep->qp_num, id->qp_num);
	cm_put24(rep->psn, attributes->rq_psn);
	rep->responder_resources = attributes->max_dest_rd_atomic;
	rep->initiator_depth = attributes->max_rd_atomic;
	rep->ack_delay5_failover2_flow1 = ACK_DELAY_33_MS << 3;
	rep->rnr_retries3_srq1 = (uint8_t)((options->rnr_transmissions - 1) << 5 |
	                                   (id->qp ? id->qp->srq != NULL : options->has_srq) << 4);
	rep->guid = id->stack->cm->guid;
	if (options->private_length)
		memcpy(rep->private_data, options->private_data, options->private_length);
}

int til_cm_accept(struct til_cm_id *id, struct til_qp *qp, const struct til_cm_options *given)
{
	struct til_qp_attributes *attributes = &id->attributes;
	struct til_cm_options options;
	bool is_lookup = id->port_space == TIL_CM_UDP;
	int error = cm_read_options(&options, given, is_lookup ? TIL_CM_LOOKUP_REPLY_DATA_MAX : TIL_CM_ACCEPT_DATA_MAX);

	if (!error)
		error = check_pending(id);
	if (!error)
		error = cm_check_qp(qp);
	if (error)
		return error;
	if (is_lookup && qp)
		return til_fail(-EINVAL, "a lookup is accepted with til_cm_options.qp_num, not with an RC queue pair");
	if (is_lookup) {
		cm_answer_lookup(id, TIL_CM_LOOKUP_FOUND, &options);
		return 0;
	}
	if (qp && qp->stack != id->stack)
		return til_fail(-EINVAL, "the queue pair belongs to another lcore than the request");
	if (options.path_mtu && options.path_mtu < attributes->path_mtu) {
		if (id->mtu_fixed)
			return til_fail(-EMSGSIZE, "MTU mismatch: %s insists on path MTU %u, and this end allows %u",
			                net_address_text(&attributes->peer).text, attributes->path_mtu,
			                options.path_mtu);
		attributes->path_mtu = options.path_mtu;
	}
	attributes->max_dest_rd_atomic = til_min(attributes->max_dest_rd_atomic, options.responder_resources);
	attributes->max_rd_atomic = til_min(attributes->max_rd_atomic, options.initiator_depth);
	cm_apply_options(id, &options);
	if (qp && (error = cm_ready_qp(id, qp)))
		return error;
	id->keeps_alive &= !qp;
	cm_take_qp(id, qp, &options);
	write_reply(id, &options);
	cm_set_state(id, CM_REP_SENT);
	cm_start_retries(id, CM_FIRST_WAIT_NS, id->retry.limit_ns);
	cm_send(id, &id->sent);
	return 0;
}

int til_cm_reject(struct til_cm_id *id, const void *private_data, uint32_t private_length)
{
	unsigned most = id->port_space == TIL_CM_UDP ? TIL_CM_LOOKUP_REPLY_DATA_MAX : TIL_CM_REJECT_DATA_MAX;
	int error = id->state == CM_REP_RECEIVED ? 0 : check_pending(id);

	if (error)
		return error;
	if (private_length > most)
		return til_fail(-EINVAL, "a rejection carries %u bytes of private data at most, not %u", most,
		                private_length);
	if (id->port_space == TIL_CM_UDP) {
		cm_answer_lookup(
		        id, TIL_CM_LOOKUP_REJECTED,
		        &(struct til_cm_options){.private_data = private_data, .private_length = private_length});
		return 0;
	}
	id->sent = cm_message(id, CM_REJ);
	cm_write_rejection(&id->sent, id->active ? CM_ABOUT_REP : CM_ABOUT_REQ, TIL_CM_REJECT_BY_PROGRAM, 0);
	if (private_length)
		memcpy(id->sent.rej.private_data, private_data, private_length);
	til_counter_add(&id->stack->counters.cm_rejects_sent, 1);
	id->handler = NULL;
	cm_send(id, &id->sent);
	cm_close(id, NULL);
	return 0;
}

void cm_on_reply_timer(struct til_cm_id *id)
{
	char cause[TIL_ERROR_MAX];

	if (cm_wait_again(id)) {
		cm_resend(id);
		return;
	}
	if (!til_net_explain(id->stack, &id->attributes.peer, 0, cause, sizeof(cause)))
		snprintf(cause, sizeof(cause),
		         "it has stopped, its UDP port is blocked by a firewall, or %s has no route back to it",
		         net_ip_text(id->stack->options.address.ip).text);
	cm_abandon(id, TIL_CM_REJECT_TIMEOUT, TIL_CM_UNREACHABLE,
	           "%s asked to connect to service %u but did not confirm within %.1f s: %s",
	           net_address_text(&id->attributes.peer).text, id->service, (double)id->retry.waited_ns / NET_S,
	           cause);
}

/* The side that listens: REQ in, REP or REJ out. */
#include "cm/cm.h"

#include <errno.h>
#include <stdio.h>

enum {
	MRA_TIMEOUT_A_MINUTE = 24,
	ACK_DELAY_33_MS = 13
};

static struct til_cm_id *find_listener(struct til_stack *stack, uint16_t service)
{
	struct til_cm_id *id;

	LIST_FOREACH (id, &stack->cm->listeners, by_remote_id)
		if (id->service == service)
			return id;
	return NULL;
}

int cm_listen(struct til_stack *stack, uint16_t service, til_cm_handler_fn *handler, void *context,
              struct til_cm_id **out)
{
	struct til_cm_id *id = cm_new_id(stack, CM_LISTENING, handler, context);

	if (!id)
		return -ENOMEM;
	id->service = service;
	LIST_INSERT_HEAD(&stack->cm->listeners, id, by_remote_id);
	*out = id;
	return 0;
}

int til_cm_listen(struct til_stack *stack, uint16_t service, til_cm_handler_fn *handler, void *context,
                  struct til_cm_id **id)
{
	unsigned owner = service % stack->options.lcore_count;

	if (service == CM_PATH_SERVICE || !handler)
		return til_fail(-EINVAL, "a listener needs a handler and a service from 1 to 65535");
	if (owner != stack->options.lcore)
		return til_fail(-EINVAL, "service %u belongs to lcore %u of %u, not to lcore %u", service, owner,
		                stack->options.lcore_count, stack->options.lcore);
	if (find_listener(stack, service))
		return til_fail(-EADDRINUSE, "service %u has a listener already", service);
	return cm_listen(stack, service, handler, context, id);
}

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
	uint64_t service = be64toh(req->service_id) - CM_TCP_PORT_SPACE;

	if (service > UINT16_MAX || !find_listener(stack, (uint16_t)service))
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
	id->remote_id = arrival->sender_id;
	id->remote_guid = req->guid;
	id->transaction = arrival->mad->transaction;
	id->tillite_peer = cm_is_tagged(&req->tag_key);
	id->peer_lcore = id->remote_id % TIL_MAX_LCORES;
	id->mtu_fixed = mtu_is_fixed(req);
	id->unbatched = id->tillite_peer && req->tag_key.extensions & CM_TAG_UNBATCHED;
	attributes->peer = arrival->source;
	attributes->dest_qp_num = cm_get24(req->qp_num);
	attributes->sq_psn = cm_get24(req->psn);
	attributes->path_mtu = til_min(requested_mtu(req), own_mtu);
	attributes->extensions = id->tillite_peer ? til_stack_extensions(id->stack) & req->tag_key.extensions : 0;
	attributes->max_dest_rd_atomic = req->initiator_depth;
	attributes->max_rd_atomic = req->responder_resources;
	attributes->timeout = req->ack_timeout5 >> 3;
	attributes->retry_cnt = req->local_timeout5_retries3 & 7;
	attributes->rnr_retry = req->mtu4_rdc1_rnr_retries3 & 7;
	if (!id->mtu_fixed)
		cm_note_mtus(id, own_mtu, requested_mtu(req));
}

static void answer_repeated_request(const struct cm_arrival *arrival, struct til_cm_id *id)
{
	til_counter_add(&id->stack->counters.cm_duplicates, 1);
	if (id->state == CM_REQ_RECEIVED) {
		struct cm_mad wait = cm_message(id, CM_MRA);

		wait.mra.service_timeout5 = MRA_TIMEOUT_A_MINUTE << 3;
		cm_send(id, &wait);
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

	if (!reason) {
		struct til_cm_id *listener = find_listener(stack, (uint16_t)be64toh(req->service_id));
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
	else if (stack->cm->id_count - stack->cm->established_count >= CM_MAX_PENDING)
		til_counter_add(&stack->counters.drop_cm_backlog, 1);
	else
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
	cm_write_tag(id->stack, &rep->tag_key, &rep->tag_context, attributes->extensions,
	             cm_code_of_mtu(attributes->path_mtu));
	cm_put24(rep->qp_num, til_qp_num(id->qp));
	cm_put24(rep->psn, attributes->rq_psn);
	rep->responder_resources = attributes->max_dest_rd_atomic;
	rep->initiator_depth = attributes->max_rd_atomic;
	rep->ack_delay5_failover2_flow1 = ACK_DELAY_33_MS << 3;
	rep->rnr_retries3_srq1 = (uint8_t)((options->rnr_transmissions - 1) << 5 | (id->qp->srq != NULL) << 4);
	rep->guid = id->stack->cm->guid;
	if (options->private_length)
		memcpy(rep->private_data, options->private_data, options->private_length);
}

int til_cm_accept(struct til_cm_id *id, struct til_qp *qp, const struct til_cm_options *given)
{
	struct til_qp_attributes *attributes = &id->attributes;
	struct til_cm_options options;
	int error = cm_read_options(&options, given, TIL_CM_ACCEPT_DATA_MAX);

	if (!error)
		error = check_pending(id);
	if (!error)
		error = cm_check_qp(qp);
	if (error)
		return error;
	if (qp->stack != id->stack)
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
	error = cm_ready_qp(id, qp);
	if (error)
		return error;
	id->qp = qp;
	til_qp_observe(qp, cm_observe_qp, id);
	write_reply(id, &options);
	cm_set_state(id, CM_REP_SENT);
	cm_start_retries(id, CM_FIRST_WAIT_NS, id->retry.limit_ns);
	cm_send(id, &id->sent);
	return 0;
}

int til_cm_reject(struct til_cm_id *id, const void *private_data, uint32_t private_length)
{
	int error = check_pending(id);

	if (error)
		return error;
	if (private_length > TIL_CM_REJECT_DATA_MAX)
		return til_fail(-EINVAL, "a rejection carries %u bytes of private data at most, not %u",
		                TIL_CM_REJECT_DATA_MAX, private_length);
	id->sent = cm_message(id, CM_REJ);
	cm_write_rejection(&id->sent, CM_ABOUT_REQ, TIL_CM_REJECT_BY_PROGRAM, 0);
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

/* The side that connects: REQ out, REP in, RTU out. */
#include "cm/cm.h"

#include <errno.h>
#include <stdio.h>

/* How long a connect waits for a route to appear, since the driver may still be bringing up the peer's link. */
#define ROUTE_GRACE_NS (250 * NET_MS)

/* Sent in the REQ. They make a Linux listener retransmit its REP and DREQ every half second, 15 times. */
enum {
	PEER_RESPONSE_TIMEOUT = 17,
	PEER_CM_RETRIES = 15
};

static void write_addresses(const struct til_cm_id *id, struct cm_req *req)
{
	const struct til_stack *stack = id->stack;

	req->local_lid = req->remote_lid = CM_PERMISSIVE_LID;
	memcpy(req->local_gid, stack->options.address.ip, 16);
	memcpy(req->remote_gid, id->attributes.peer.ip, 16);
	req->traffic_class = id->traffic_class;
	req->hop_limit = TIL_HOP_LIMIT;
	/* Linux derives its UDP source port from the label, so its frames arrive on this lcore's queue. */
	req->flow_label20_rate12 = htobe32((1u << 13 | id->local_id % (1u << 13)) << 12);
}

static void write_request(struct til_cm_id *id, const struct til_cm_options *options)
{
	const struct til_qp_attributes *attributes = &id->attributes;
	struct cm_req *req = &id->sent.req;

	id->sent = cm_message(id, CM_REQ);
	req->service_id = htobe64(cm_service_id(id));
	req->guid = id->stack->cm->guid;
	cm_write_tag(id->stack, &req->tag_key, &req->tag_context,
	             id->qp ? til_stack_extensions(id->stack) : CM_TAG_KEEPALIVE, id->mtu_fixed ? CM_TAG_MTU_FIXED : 0);
	cm_put24(req->qp_num, id->qp_num);
	cm_put24(req->psn, attributes->rq_psn);
	req->responder_resources = attributes->max_dest_rd_atomic;
	req->initiator_depth = attributes->max_rd_atomic;
	req->remote_timeout5_transport2_flow1 = PEER_RESPONSE_TIMEOUT << 3;
	req->local_timeout5_retries3 = PEER_RESPONSE_TIMEOUT << 3 | attributes->retry_cnt;
	req->pkey = htobe16(TIL_DEFAULT_PKEY);
	req->mtu4_rdc1_rnr_retries3 = options->rnr_transmissions - 1;
	req->cm_retries4_srq1_extended3 = PEER_CM_RETRIES << 4 | (id->qp ? id->qp->srq != NULL : options->has_srq) << 3;
	req->ack_timeout5 = (uint8_t)(attributes->timeout << 3);
	write_addresses(id, req);
	cm_write_ip_header(id, options->source_port, &req->ip);
	if (options->private_length)
		memcpy(req->private_data, options->private_data, options->private_length);
}

/* Choose the path MTU as soon as there is a route. It then stays, so that retransmitted requests are identical. */
static void choose_path_mtu(struct til_cm_id *id)
{
	uint8_t *field = &id->sent.req.mtu4_rdc1_rnr_retries3;

	if (id->port_space == TIL_CM_UDP)
		return;
	if (!id->attributes.path_mtu)
		id->attributes.path_mtu = til_stack_path_mtu(id->stack, &id->attributes.peer);
	if (!id->attributes.path_mtu) /* The request will wait for a local link. */
		id->attributes.path_mtu = TIL_MAX_PATH_MTU;
	*field = (uint8_t)(cm_code_of_mtu(id->attributes.path_mtu) << 4 | (*field & 0x0f));
}

static bool is_routed(const struct til_cm_id *id)
{
	return til_net_links_to(id->stack, &id->attributes.peer) || til_shares_address(id->stack, &id->attributes.peer);
}

/* A local link that is yet to come is taken to fit. The listener lowers the path MTU if it does not. */
static int check_path_fits(const struct til_cm_id *id)
{
	const struct til_address *peer = &id->attributes.peer;

	if (!til_net_links_to(id->stack, peer) || (til_shares_address(id->stack, peer) && !id->mtu_fixed))
		return 0;
	return til_stack_check_path_fits(id->stack, peer, id->attributes.path_mtu);
}

static void set_terms(struct til_cm_id *id, const struct til_cm_options *options)
{
	id->active = true;
	id->port_space = (uint16_t)options->port_space;
	id->peer_lcore = options->peer_lcore;
	id->mtu_fixed = options->path_mtu != 0;
	id->traffic_class = options->traffic_class ? options->traffic_class : til_stack_traffic_class(id->stack);
	id->transaction = til_random(&id->stack->random_state);
	id->attributes.path_mtu = options->path_mtu;
	id->attributes.max_dest_rd_atomic = options->responder_resources;
	id->attributes.max_rd_atomic = options->initiator_depth;
	id->attributes.retry_cnt = options->transmissions - 1;
	cm_init_attributes(id);
	cm_apply_options(id, options);
}

/* Frees @id if it fails. */
static int start_request(struct til_cm_id *id, struct til_qp *qp, const struct til_address *peer,
                         const struct til_cm_options *options)
{
	set_terms(id, options);
	if (til_is_named_by_gid(id->stack, peer))
		cm_search_start(id, peer);
	else
		id->attributes.peer = til_with_default_port(*peer);
	if (check_path_fits(id)) {
		cm_free_id(id);
		return -EMSGSIZE;
	}
	if (id->port_space == TIL_CM_UDP) {
		cm_write_lookup(id, options);
	} else {
		cm_take_qp(id, qp, options);
		write_request(id, options);
	}
	cm_start_retries(id, CM_FIRST_WAIT_NS, id->retry.limit_ns);
	if (is_routed(id)) {
		choose_path_mtu(id);
		cm_send(id, &id->sent);
	}
	return 0;
}

static int request(struct til_stack *stack, struct til_qp *qp, const struct til_address *peer, uint16_t service,
                   const struct til_cm_options *given, til_cm_handler_fn *handler, void *context,
                   struct til_cm_id **out)
{
	struct til_cm_options options;
	int error = cm_read_options(&options, given, TIL_CM_LOOKUP_DATA_MAX);

	if (!error && options.port_space == TIL_CM_TCP)
		error = cm_read_options(&options, given, TIL_CM_REQUEST_DATA_MAX);
	else if (!error && qp)
		error = til_fail(-EINVAL, "the UDP port space makes no connections; use til_cm_request()");
	if (error || (error = cm_check_qp(qp)))
		return error;

	struct til_cm_id *id = cm_new_id(stack, CM_REQ_SENT, handler, context);

	if (!id)
		return -ENOMEM;
	id->service = service;
	if (!(error = start_request(id, qp, peer, &options)))
		*out = id;
	return error;
}

int til_cm_connect(struct til_qp *qp, const struct til_address *peer, uint16_t service,
                   const struct til_cm_options *options, til_cm_handler_fn *handler, void *context,
                   struct til_cm_id **id)
{
	return request(qp->stack, qp, peer, service, options, handler, context, id);
}

int til_cm_request(struct til_stack *stack, const struct til_address *peer, uint16_t service,
                   const struct til_cm_options *options, til_cm_handler_fn *handler, void *context,
                   struct til_cm_id **id)
{
	return request(stack, NULL, peer, service, options, handler, context, id);
}

static void give_up(struct til_cm_id *id)
{
	struct net_path path = net_path_to(id->stack, &id->attributes.peer);
	char cause[TIL_ERROR_MAX];

	if (id->heard_mra && path.link)
		snprintf(cause, sizeof(cause), "it has the request, but its program neither accepts nor rejects it");
	else if (!til_net_explain(id->stack, path.peer, 0, cause, sizeof(cause)))
		net_explain_silence(&path, cause, sizeof(cause));
	/* A host with no tillite process is silent where a kernel would refuse. Programs retry only if refused. */
	bool is_refusal = id->is_searching && id->port_space == TIL_CM_TCP && path.link && !id->heard_mra;

	cm_abandon(id, is_refusal ? TIL_CM_REJECT_NO_LISTENER : TIL_CM_REJECT_TIMEOUT,
	           is_refusal ? TIL_CM_REJECTED : TIL_CM_UNREACHABLE,
	           "cannot connect to %s, service %u, after %.1f s: %s", net_address_text(path.peer).text, id->service,
	           (double)id->retry.waited_ns / NET_S, cause);
}

void cm_on_request_timer(struct til_cm_id *id)
{
	bool routed = is_routed(id);

	if (!cm_wait_again(id) || (!routed && id->retry.waited_ns >= ROUTE_GRACE_NS)) {
		give_up(id);
	} else if (check_path_fits(id)) {
		cm_abandon(id, TIL_CM_REJECT_PATH_MTU, TIL_CM_UNREACHABLE, "%s", til_last_error());
	} else if (routed) {
		choose_path_mtu(id);
		if (id->is_searching)
			cm_search_on(id);
		cm_resend(id);
	}
}

/* Linux keeps nothing of a request that it rejects for these reasons, so the next copy is a new request to it. */
bool cm_adapt_to_rejection(struct til_cm_id *id, const struct cm_rej *rej)
{
	uint32_t current = id->attributes.path_mtu, smaller = current / 2;
	uint32_t offered = rej->information_length7 >> 1 ? cm_mtu_of_code(rej->information[0] >> 4) : 0;

	if (be16toh(rej->reason) == TIL_CM_REJECT_NO_LISTENER)
		return cm_follow_referral(id, &rej->referral);
	if (be16toh(rej->reason) == TIL_CM_REJECT_STALE)
		return id->retry.waited_ns + id->retry.wait_ns < id->retry.limit_ns;
	if (be16toh(rej->reason) != TIL_CM_REJECT_PATH_MTU || id->mtu_fixed)
		return false;
	if (offered >= current && offered) /* This rejects an earlier request, which had a larger MTU. */
		return true;
	if (smaller < TIL_MIN_PATH_MTU)
		return false;
	id->attributes.path_mtu = offered ? offered : smaller;
	cm_note_mtus(id, current, id->attributes.path_mtu);
	choose_path_mtu(id);
	cm_send(id, &id->sent);
	return true;
}

static void read_reply(struct til_cm_id *id, const struct cm_rep *rep)
{
	struct til_qp_attributes *attributes = &id->attributes;

	attributes->dest_qp_num = cm_get24(rep->qp_num);
	attributes->sq_psn = cm_get24(rep->psn);
	attributes->max_rd_atomic = til_min(attributes->max_rd_atomic, rep->responder_resources);
	attributes->rnr_retry = rep->rnr_retries3_srq1 >> 5;
	id->peer_has_srq = rep->rnr_retries3_srq1 >> 4 & 1;
	id->tillite_peer = cm_is_tagged(&rep->tag_key);
	if (!id->tillite_peer)
		return;

	uint32_t agreed = cm_mtu_of_code(rep->tag_context.mtu);

	id->peer_lcore = id->remote_id % TIL_MAX_LCORES;
	id->unbatched = rep->tag_key.extensions & CM_TAG_UNBATCHED;
	id->keeps_alive = !id->qp && rep->tag_key.extensions & CM_TAG_KEEPALIVE;
	attributes->extensions = id->qp ? til_stack_extensions(id->stack) & rep->tag_key.extensions : 0;
	if (agreed && agreed < attributes->path_mtu)
		attributes->path_mtu = agreed;
}

static void send_ready(struct til_cm_id *id)
{
	id->sent = cm_message(id, CM_RTU);
	cm_send(id, &id->sent);
}

int til_cm_establish(struct til_cm_id *id)
{
	til_cm_handler_fn *handler = id->handler;

	if (id->state != CM_REP_RECEIVED)
		return til_fail(-ENOTCONN,
		                "this id has no response to confirm: none has come, or the peer has given up");
	send_ready(id);
	id->handler = NULL;
	cm_establish(id, NULL, 0);
	id->handler = handler;
	return 0;
}

static void take_reply(const struct cm_arrival *arrival, struct til_cm_id *id)
{
	const struct cm_rep *rep = &arrival->mad->rep;

	id->remote_id = arrival->sender_id;
	if (id->is_searching)
		cm_search_end(id, &arrival->source);
	read_reply(id, rep);
	if (!id->qp) {
		cm_index(id);
		cm_set_state(id, CM_REP_RECEIVED);
		cm_notify(id, (struct til_cm_event){.type = TIL_CM_CONNECT_RESPONSE,
		                                    .private_data = rep->private_data,
		                                    .private_length = sizeof(rep->private_data)});
		return;
	}
	if (cm_ready_qp(id, id->qp)) {
		cm_abandon(id, TIL_CM_REJECT_NO_RESOURCES, TIL_CM_UNREACHABLE, "cannot connect to %s, service %u: %s",
		           net_address_text(&id->attributes.peer).text, id->service, til_last_error());
		return;
	}
	cm_index(id);
	send_ready(id);
	cm_establish(id, rep->private_data, sizeof(rep->private_data));
}

void cm_receive_rep(const struct cm_arrival *arrival, struct til_cm_id *id)
{
	if (id && id->state == CM_REQ_SENT) {
		take_reply(arrival, id);
	} else if (!id || (id->state == CM_CLOSED && id->active)) {
		struct cm_mad rejection = cm_reply_to(arrival, CM_REJ);

		cm_write_rejection(&rejection, CM_ABOUT_REP, TIL_CM_REJECT_UNKNOWN_ID, 0);
		cm_send_reply(arrival, &rejection);
	} else if (id->state == CM_REP_RECEIVED) {
		cm_ask_to_wait(id, CM_ABOUT_REP);
	} else if (id->active) {
		struct cm_mad ready = cm_message(id, CM_RTU);

		til_counter_add(&id->stack->counters.cm_duplicates, 1);
		cm_send(id, &ready);
	} else {
		til_counter_add(&id->stack->counters.drop_cm_unexpected, 1);
	}
}

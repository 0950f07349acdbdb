/* The side that connects: REQ out, REP in, RTU out. */
#include "cm/cm.h"

#include <errno.h>
#include <stdio.h>

/* How long a connect waits for a route to appear, since the driver may still be bringing up the peer's link. */
#define ROUTE_GRACE_NS (250 * NET_MS)

/* Sent in the REQ. They make a Linux listener retransmit its REP and DREQ every half second, 15 times. */
enum {
	PEER_RESPONSE_TIMEOUT = 17,
	PEER_CM_RETRIES = 15,
	FIRST_DYNAMIC_PORT = 0xc000
};

static void write_addresses(const struct til_cm_id *id, struct cm_req *req)
{
	const struct til_stack *stack = id->stack;
	size_t skipped = stack->ipv4 ? NET_IPV4_OFFSET : 0;

	req->local_lid = req->remote_lid = CM_PERMISSIVE_LID;
	memcpy(req->local_gid, stack->options.address.ip, 16);
	memcpy(req->remote_gid, id->attributes.peer.ip, 16);
	req->traffic_class = til_stack_traffic_class(stack);
	req->hop_limit = TIL_HOP_LIMIT;
	/* Linux derives its UDP source port from the label, so its frames arrive on this lcore's queue. */
	req->flow_label20_rate12 = htobe32((1u << 13 | id->local_id % (1u << 13)) << 12);
	req->ip.ip_version = stack->ipv4 ? 4 << 4 : 6 << 4;
	req->ip.source_port = htobe16((uint16_t)(FIRST_DYNAMIC_PORT | id->local_id >> TIL_LCORE_BITS));
	memcpy(req->ip.source + skipped, req->local_gid + skipped, 16 - skipped);
	memcpy(req->ip.destination + skipped, req->remote_gid + skipped, 16 - skipped);
}

static void write_request(struct til_cm_id *id, const struct til_cm_options *options)
{
	const struct til_qp_attributes *attributes = &id->attributes;
	struct cm_req *req = &id->sent.req;

	id->sent = cm_message(id, CM_REQ);
	req->service_id = htobe64(CM_TCP_PORT_SPACE + id->service);
	req->guid = id->stack->cm->guid;
	cm_write_tag(id->stack, &req->tag_key, &req->tag_context, til_stack_extensions(id->stack),
	             id->mtu_fixed ? CM_TAG_MTU_FIXED : 0);
	cm_put24(req->qp_num, til_qp_num(id->qp));
	cm_put24(req->psn, attributes->rq_psn);
	req->responder_resources = attributes->max_dest_rd_atomic;
	req->initiator_depth = attributes->max_rd_atomic;
	req->remote_timeout5_transport2_flow1 = PEER_RESPONSE_TIMEOUT << 3;
	req->local_timeout5_retries3 = PEER_RESPONSE_TIMEOUT << 3 | attributes->retry_cnt;
	req->pkey = htobe16(TIL_DEFAULT_PKEY);
	req->mtu4_rdc1_rnr_retries3 = options->rnr_transmissions - 1;
	req->cm_retries4_srq1_extended3 = PEER_CM_RETRIES << 4 | (id->qp->srq != NULL) << 3;
	req->ack_timeout5 = (uint8_t)(attributes->timeout << 3);
	write_addresses(id, req);
	if (options->private_length)
		memcpy(req->private_data, options->private_data, options->private_length);
}

/* Choose the path MTU as soon as there is a route. It then stays, so that retransmitted requests are identical. */
static void choose_path_mtu(struct til_cm_id *id)
{
	uint8_t *field = &id->sent.req.mtu4_rdc1_rnr_retries3;

	if (!id->attributes.path_mtu)
		id->attributes.path_mtu = til_stack_path_mtu(id->stack, &id->attributes.peer);
	*field = (uint8_t)(cm_code_of_mtu(id->attributes.path_mtu) << 4 | (*field & 0x0f));
}

int til_cm_connect(struct til_qp *qp, const struct til_address *peer, uint16_t service,
                   const struct til_cm_options *given, til_cm_handler_fn *handler, void *context,
                   struct til_cm_id **out)
{
	struct til_stack *stack = qp->stack;
	struct til_address target = til_with_default_port(*peer);
	bool routed = til_net_links_to(stack, &target) != 0;
	struct til_cm_options options;
	int error = cm_read_options(&options, given, TIL_CM_REQUEST_DATA_MAX);

	if (!error)
		error = cm_check_qp(qp);
	if (!error && routed)
		error = til_stack_check_path_fits(stack, &target, options.path_mtu);
	if (error)
		return error;

	struct til_cm_id *id = cm_new_id(stack, CM_REQ_SENT, handler, context);

	if (!id)
		return -ENOMEM;
	id->active = true;
	id->qp = qp;
	id->service = service;
	id->peer_lcore = options.peer_lcore;
	id->mtu_fixed = options.path_mtu != 0;
	id->transaction = til_random(&stack->random_state);
	id->attributes.peer = target;
	id->attributes.path_mtu = options.path_mtu;
	id->attributes.max_dest_rd_atomic = options.responder_resources;
	id->attributes.max_rd_atomic = options.initiator_depth;
	id->attributes.retry_cnt = options.transmissions - 1;
	cm_apply_options(id, &options);
	write_request(id, &options);
	til_qp_observe(qp, cm_observe_qp, id);
	cm_start_retries(id, CM_FIRST_WAIT_NS, id->retry.limit_ns);
	if (routed) {
		choose_path_mtu(id);
		cm_send(id, &id->sent);
	}
	*out = id;
	return 0;
}

static void give_up(struct til_cm_id *id)
{
	struct net_path path = net_path_to(id->stack, &id->attributes.peer);
	char cause[TIL_ERROR_MAX];

	if (id->heard_mra && path.link)
		snprintf(cause, sizeof(cause), "it has the request, but its program neither accepts nor rejects it");
	else if (!til_net_explain(id->stack, path.peer, 0, cause, sizeof(cause)))
		net_explain_silence(&path, cause, sizeof(cause));
	cm_abandon(id, TIL_CM_REJECT_TIMEOUT, TIL_CM_UNREACHABLE, "cannot connect to %s, service %u, after %.1f s: %s",
	           net_address_text(path.peer).text, id->service, (double)id->retry.waited_ns / NET_S, cause);
}

void cm_on_request_timer(struct til_cm_id *id)
{
	const struct til_address *peer = &id->attributes.peer;
	bool routed = til_net_links_to(id->stack, peer) != 0;

	if (!cm_wait_again(id) || (!routed && id->retry.waited_ns >= ROUTE_GRACE_NS)) {
		give_up(id);
	} else if (routed && til_stack_check_path_fits(id->stack, peer, id->attributes.path_mtu)) {
		cm_abandon(id, TIL_CM_REJECT_PATH_MTU, TIL_CM_UNREACHABLE, "%s", til_last_error());
	} else if (routed) {
		choose_path_mtu(id);
		cm_resend(id);
	}
}

/* Linux keeps nothing of a request that it rejects for these reasons, so the next copy is a new request to it. */
bool cm_adapt_to_rejection(struct til_cm_id *id, const struct cm_rej *rej)
{
	uint32_t current = id->attributes.path_mtu, smaller = current / 2;
	uint32_t offered = rej->information_length7 >> 1 ? cm_mtu_of_code(rej->information[0] >> 4) : 0;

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
	id->tillite_peer = cm_is_tagged(&rep->tag_key);
	if (!id->tillite_peer)
		return;

	uint32_t agreed = cm_mtu_of_code(rep->tag_context.mtu);

	id->peer_lcore = id->remote_id % TIL_MAX_LCORES;
	id->unbatched = rep->tag_key.extensions & CM_TAG_UNBATCHED;
	attributes->extensions = til_stack_extensions(id->stack) & rep->tag_key.extensions;
	if (agreed && agreed < attributes->path_mtu)
		attributes->path_mtu = agreed;
}

static void take_reply(const struct cm_arrival *arrival, struct til_cm_id *id)
{
	const struct cm_rep *rep = &arrival->mad->rep;

	id->remote_id = arrival->sender_id;
	read_reply(id, rep);
	if (cm_ready_qp(id, id->qp)) {
		cm_abandon(id, TIL_CM_REJECT_NO_RESOURCES, TIL_CM_UNREACHABLE, "cannot connect to %s, service %u: %s",
		           net_address_text(&id->attributes.peer).text, id->service, til_last_error());
		return;
	}
	cm_index(id);
	id->sent = cm_message(id, CM_RTU);
	cm_send(id, &id->sent);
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
	} else if (id->active) {
		struct cm_mad ready = cm_message(id, CM_RTU);

		til_counter_add(&id->stack->counters.cm_duplicates, 1);
		cm_send(id, &ready);
	} else {
		til_counter_add(&id->stack->counters.drop_cm_unexpected, 1);
	}
}

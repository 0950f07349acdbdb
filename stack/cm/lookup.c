/* The UDP port space: a request (SIDR_REQ) for the number and Q_Key of a UD queue pair, and its reply (SIDR_REP). */
#include "cm/cm.h"

#include <stdio.h>

/* In place of the receiver's id, a request has the P_Key, and 16 reserved bits where tillite puts its UDP port. */
void cm_write_lookup(struct til_cm_id *id, const struct til_cm_options *options)
{
	struct cm_sidr_req *req = &id->sent.sidr_req;

	id->sent = cm_message(id, CM_SIDR_REQ);
	id->sent.receiver_id = htobe32((uint32_t)TIL_DEFAULT_PKEY << 16 | id->stack->options.address.udp_port);
	req->service_id = htobe64(cm_service_id(id));
	cm_write_ip_header(id, options->source_port, &req->ip);
	if (options->private_length)
		memcpy(req->private_data, options->private_data, options->private_length);
}

/* A reply starts with the requester's id, and has the status in place of the receiver's. */
static void address_reply(struct cm_mad *reply, uint32_t requester, uint64_t service_id,
                          enum til_cm_lookup_status status)
{
	reply->sender_id = htobe32(requester);
	reply->receiver_id = htobe32((uint32_t)status << 24);
	reply->sidr_rep.service_id = htobe64(service_id);
}

void cm_answer_lookup(struct til_cm_id *id, enum til_cm_lookup_status status, const struct til_cm_options *options)
{
	struct cm_sidr_rep *rep = &id->sent.sidr_rep;

	id->sent = cm_message(id, CM_SIDR_REP);
	address_reply(&id->sent, id->remote_id, cm_service_id(id), status);
	cm_put24(rep->qp_num, options->qp_num);
	rep->qkey = htobe32(options->qkey);
	if (options->private_length)
		memcpy(rep->private_data, options->private_data, options->private_length);
	id->handler = NULL;
	cm_send(id, &id->sent);
	cm_close(id, NULL);
}

static void take_lookup(const struct cm_arrival *arrival, const struct til_cm_id *listener)
{
	const struct cm_sidr_req *req = &arrival->mad->sidr_req;
	struct til_cm_id *id = cm_new_id(arrival->stack, CM_REQ_RECEIVED, listener->handler, listener->context);

	if (!id)
		return;
	id->port_space = TIL_CM_UDP;
	id->service = listener->service;
	id->peer_service = be16toh(req->ip.source_port);
	id->remote_id = arrival->sender_id;
	id->peer_lcore = id->remote_id % TIL_MAX_LCORES;
	id->transaction = arrival->mad->transaction;
	id->attributes.peer = arrival->source;
	cm_index(id);
	cm_notify(id, (struct til_cm_event){.type = TIL_CM_CONNECT_REQUEST,
	                                    .private_data = req->private_data,
	                                    .private_length = sizeof(req->private_data)});
}

int cm_receive_lookup(struct cm_arrival *arrival)
{
	struct til_stack *stack = arrival->stack;
	uint64_t service_id = be64toh(arrival->mad->sidr_req.service_id);
	uint16_t udp_port = (uint16_t)be32toh(arrival->mad->receiver_id);
	int owner = (uint16_t)service_id % stack->options.lcore_count;

	if (owner != stack->options.lcore)
		return owner;
	if (udp_port)
		arrival->source.udp_port = udp_port;

	struct til_cm_id *known = cm_find_remote(arrival), *listener = cm_find_listener(stack, service_id);

	if (known) {
		til_counter_add(&stack->counters.cm_duplicates, 1);
		if (be16toh(known->sent.attribute) == CM_SIDR_REP)
			cm_send(known, &known->sent);
	} else if (!listener || listener->port_space != TIL_CM_UDP) {
		struct cm_mad reply = cm_reply_to(arrival, CM_SIDR_REP);

		address_reply(&reply, arrival->sender_id, service_id, TIL_CM_LOOKUP_NO_LISTENER);
		cm_write_referral(stack, service_id, udp_port, &reply.sidr_rep.referral);
		cm_send_reply(arrival, &reply);
	} else if (cm_has_room_for_request(stack)) {
		take_lookup(arrival, listener);
	}
	return TIL_CONSUMED;
}

void cm_receive_lookup_reply(const struct cm_arrival *arrival, struct til_cm_id *id)
{
	const struct cm_sidr_rep *rep = &arrival->mad->sidr_rep;
	uint16_t status = (uint16_t)(be32toh(arrival->mad->receiver_id) >> 24);
	char diagnosis[TIL_ERROR_MAX];

	if (status == TIL_CM_LOOKUP_NO_LISTENER && cm_follow_referral(id, &rep->referral))
		return;
	snprintf(diagnosis, sizeof(diagnosis), "%s refused the lookup of datagram service %u (status %u): %s",
	         net_address_text(&id->attributes.peer).text, id->service, status,
	         status == TIL_CM_LOOKUP_NO_LISTENER ? "nothing listens on it" : "its program refused");
	id->attributes.dest_qp_num = cm_get24(rep->qp_num);
	id->qkey = be32toh(rep->qkey);
	cm_close(id, NULL);
	cm_notify(id, (struct til_cm_event){.type = status ? TIL_CM_UNREACHABLE : TIL_CM_ESTABLISHED,
	                                    .private_data = rep->private_data,
	                                    .private_length = sizeof(rep->private_data),
	                                    .reject_reason = status,
	                                    .diagnosis = status ? diagnosis : NULL});
}

/* From a datagram on QP1 to the id that it concerns. */
#include "cm/cm.h"

#define CM_TIME_UNIT_NS UINT64_C(4096)
#define LONGEST_MRA_NS (120 * NET_S)

/* Read the sender's UDP port from tillite's tag, in messages that may need a reply before there is an id. */
static void read_udp_port(struct cm_arrival *arrival, const struct cm_tag_key *key,
                          const struct cm_tag_context *context)
{
	if (cm_is_tagged(key) && context->udp_port)
		arrival->source.udp_port = be16toh(context->udp_port);
}

static void receive_mra(const struct cm_mra *mra, struct til_cm_id *id)
{
	uint64_t asked_ns = til_min(CM_TIME_UNIT_NS << (mra->service_timeout5 >> 3), LONGEST_MRA_NS);

	if (!id->heard_mra && !id->limit_fixed)
		id->retry.limit_ns += asked_ns;
	id->heard_mra = true;
}

/* A REJ from a requester that gave up before any reply. It names no id of ours, and so no lcore either. */
static int receive_withdrawal(const struct cm_arrival *arrival)
{
	struct til_cm_id *id = cm_find_remote(arrival);

	if (id) {
		cm_receive_rej(arrival, id);
		return TIL_CONSUMED;
	}
	if (arrival->stack->options.lcore_count > 1)
		return TIL_OWNER_ALL;
	til_counter_add(&arrival->stack->counters.drop_cm_unexpected, 1);
	return TIL_CONSUMED;
}

static void deliver(struct cm_arrival *arrival, enum cm_attribute attribute, uint32_t local_id)
{
	const struct cm_mad *mad = arrival->mad;
	struct til_cm_id *id = cm_find_local(arrival, local_id);

	if (attribute == CM_REP) {
		read_udp_port(arrival, &mad->rep.tag_key, &mad->rep.tag_context);
		cm_receive_rep(arrival, id);
	} else if (attribute == CM_DREQ) {
		read_udp_port(arrival, &mad->dreq.tag_key, &mad->dreq.tag_context);
		cm_receive_dreq(arrival, id);
	} else if (id && attribute == CM_REJ) {
		cm_receive_rej(arrival, id);
	} else if (id && attribute == CM_MRA && (id->state == CM_REQ_SENT || id->state == CM_REP_SENT)) {
		receive_mra(&mad->mra, id);
	} else if (id && attribute == CM_RTU && id->state == CM_REP_SENT) {
		cm_establish(id, NULL, 0);
	} else if (id && attribute == CM_DREP && id->state == CM_DREQ_SENT) {
		cm_finish_disconnecting(id);
	} else if (id && attribute == CM_SIDR_REP && id->state == CM_REQ_SENT) {
		cm_receive_lookup_reply(arrival, id);
	} else if (id && attribute >= CM_KEEPALIVE) {
		cm_receive_keepalive(arrival, id);
	} else if (id) {
		til_counter_add(&arrival->stack->counters.cm_duplicates, 1);
	} else {
		til_counter_add(&arrival->stack->counters.drop_cm_unexpected, 1);
	}
}

int til_cm_receive(struct til_stack *stack, const struct til_address *source, const uint8_t bytes[TIL_MAD_SIZE])
{
	/* A copy, since the peer of a local link can still write to the frame. */
	const struct cm_mad mad = *(const struct cm_mad *)bytes;
	struct cm_arrival arrival = {stack, *source, &mad, be32toh(mad.sender_id)};
	unsigned attribute = be16toh(mad.attribute);
	uint32_t local_id = be32toh(attribute == CM_SIDR_REP ? mad.sender_id : mad.receiver_id);
	unsigned owner = local_id % TIL_MAX_LCORES;
	bool is_known = (attribute >= CM_REQ && attribute <= CM_SIDR_REP) || attribute == CM_KEEPALIVE ||
	                attribute == CM_KEEPALIVE_REPLY;

	if (mad.base_version != MAD_BASE_VERSION || mad.management_class != MAD_CLASS_CM ||
	    mad.class_version != MAD_CLASS_VERSION || mad.method != MAD_METHOD_SEND || !is_known) {
		til_counter_add(&stack->counters.drop_cm_unsupported, 1);
	} else if (attribute == CM_REQ) {
		read_udp_port(&arrival, &mad.req.tag_key, &mad.req.tag_context);
		return cm_receive_req(&arrival);
	} else if (attribute == CM_SIDR_REQ) {
		return cm_receive_lookup(&arrival);
	} else if (attribute == CM_REJ && !mad.receiver_id) {
		return receive_withdrawal(&arrival);
	} else if (owner != stack->options.lcore && owner < stack->options.lcore_count) {
		return (int)owner;
	} else {
		deliver(&arrival, attribute, local_id);
	}
	return TIL_CONSUMED;
}

/* A translator lets back only what mirrors the request's addresses and ports, so this is not sent as other MADs are. */
static void reject_translated(struct til_stack *stack, const struct cm_arrival *arrival)
{
	struct cm_mad reply = cm_reply_to(arrival, CM_REJ);
	struct til_datagram datagram = {
	        .peer = arrival->source,
	        .qp_num = TIL_CM_QPN,
	        .source_qp_num = TIL_CM_QPN,
	        .qkey = TIL_CM_QKEY,
	        .length = TIL_MAD_SIZE,
	        .from_own_port = true,
	};

	cm_write_rejection(&reply, CM_ABOUT_REQ, TIL_CM_REJECT_ADDRESS, 0);
	til_datagram_send(stack, &datagram, &reply, TIL_MAX_FRAME);
}

void til_cm_check_translation(struct til_stack *stack, const struct til_packet *packet)
{
	const struct til_udp *udp = (const struct til_udp *)(packet->ip + net_ip_header_size(stack));
	struct cm_mad mad;

	memcpy(&mad, packet->payload, sizeof(mad));

	struct cm_arrival arrival = {stack, {.udp_port = be16toh(udp->source_port)}, &mad, be32toh(mad.sender_id)};
	uint8_t *source = arrival.source.ip;

	til_packet_source(packet, source);
	if (be16toh(mad.attribute) != CM_REQ ||
	    (!memcmp(mad.req.local_gid, source, 16) && net_is_own_ip(stack, mad.req.remote_gid)))
		return;
	if (cm_is_tagged(&mad.req.tag_key))
		reject_translated(stack, &arrival);
	if (stack->cm->warned_of_translation)
		return;
	stack->cm->warned_of_translation = true;
	til_log(TIL_LOG_WARNING,
	        "address translation (NAT): a request from %s to %s arrived as one from %s to "
	        "%s; " NET_TRANSLATION_CURE,
	        net_ip_text(mad.req.local_gid).text, net_ip_text(mad.req.remote_gid).text, net_ip_text(source).text,
	        net_ip_text(stack->options.address.ip).text);
}

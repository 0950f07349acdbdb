/* Executing the peer's requests, each once and in order. */
#include "rc/qp.h"
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

bool til_responder_refuse(struct til_qp *qp, uint64_t psn, enum til_syndrome syndrome, const char *format, ...)
{
	struct til_responder *responder = &qp->responder;
	char cause[TIL_ERROR_MAX];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(cause, sizeof(cause), format, arguments);
	va_end(arguments);
	til_qp_diagnose(qp, cause);
	til_counter_add(&qp->counters.resp_remote_access_errors, syndrome == TIL_SYNDROME_REMOTE_ACCESS);
	responder->refusal = (uint8_t)syndrome;
	responder->refused_psn = psn;
	responder->slow_path = true;
	if (!responder->responses_waiting)
		til_responder_conclude_refusal(qp);
	return false;
}

struct til_region *til_responder_authorize(struct til_qp *qp, const char *operation, uint32_t rkey, uint64_t address,
                                           uint64_t length, unsigned access)
{
	struct til_region *region = til_region_find(qp->stack, qp->pd, rkey, address, length, access);

	if (til_unlikely(!region))
		til_responder_refuse(qp, qp->responder.expected_psn, TIL_SYNDROME_REMOTE_ACCESS,
		                     "its %s of %" PRIu64 " bytes at %#" PRIx64 " with key %#x was refused, as %s",
		                     operation, length, address, rkey, til_region_fault(qp->pd, rkey, access));
	return region;
}

TIL_COLD static bool refuse_as_invalid(struct til_qp *qp, const struct til_packet *packet, const char *fault)
{
	return til_responder_refuse(qp, qp->responder.expected_psn, TIL_SYNDROME_INVALID_REQUEST,
	                            "its packet with opcode %#x and %u bytes, at path MTU %u, %s", packet->opcode,
	                            packet->length, qp->path_mtu, fault);
}

/* Send an RNR NAK. Later packets are dropped, as the requester will go back to this one. */
TIL_COLD static bool refuse_with_rnr(struct til_qp *qp)
{
	struct til_responder *responder = &qp->responder;

	til_counter_add(&qp->counters.out_of_buffer, 1);
	til_hold_clear(qp->stack, &responder->hold);
	responder->seen_psn = 0;
	responder->nak = TIL_SYNDROME_RNR | responder->min_rnr_timer;
	responder->nak_sent = responder->slow_path = true;
	til_qp_owe_ack(qp);
	return false;
}

/* Start the delayed ACK. If packets come too seldom for one ACK to cover several, send it now and save the timer. */
static void delay_ack(struct til_qp *qp)
{
	struct til_responder *responder = &qp->responder;
	uint64_t now_ns = qp->stack->now_ns;

	if (qp->selective && !qp->point_to_point && now_ns - responder->acked_ns > TIL_DELAYED_ACK_NS) {
		til_qp_owe_ack(qp);
		return;
	}
	responder->delayed_ack_ns = now_ns + (qp->point_to_point ? TIL_DELAYED_ACK_LOSSLESS_NS : TIL_DELAYED_ACK_NS);
	til_qp_arm_timer(qp, responder->delayed_ack_ns);
}

/* Count a SEND or WRITE packet as executed. This comes before its sink, which may stop the queue pair. */
TIL_INLINE void accept(struct til_qp *qp, const struct til_packet *packet)
{
	struct til_responder *responder = &qp->responder;

	responder->ackable_psn = responder->expected_psn++;
	if (packet->traits & TIL_IS_LAST) {
		responder->open = 0;
		responder->done = 0;
		responder->msn++;
	} else {
		responder->open = packet->traits & (TIL_IS_SEND | TIL_IS_WRITE);
		responder->done += packet->length;
	}
	if (packet->ack_requested)
		til_qp_owe_ack(qp);
	else if (til_unlikely(!responder->delayed_ack_ns && !responder->ack_owed))
		delay_ack(qp);
}

TIL_INLINE struct til_payload payload_of(struct til_qp *qp, const struct til_packet *packet, uint64_t address)
{
	_Static_assert(TIL_IS_FIRST >> 8 == TIL_PAYLOAD_FIRST && TIL_IS_LAST >> 8 == TIL_PAYLOAD_LAST &&
	                       TIL_HAS_IMM >> 8 == TIL_PAYLOAD_WITH_IMM,
	               "a packet's traits hold its payload's flags");
	uint32_t flags = (packet->traits & (TIL_IS_FIRST | TIL_IS_LAST | TIL_HAS_IMM)) >> 8;

	return (struct til_payload){packet->payload, packet->length, flags, address, til_packet_imm(packet), qp};
}

static void complete_receive(struct til_qp *qp, const struct til_packet *packet, enum til_wc_opcode opcode,
                             uint32_t length)
{
	struct til_wc wc = {
	        .opcode = opcode,
	        .byte_len = length,
	        .imm_data = til_packet_imm(packet),
	        .src_qp = qp->peer_qp_num,
	        .flags = packet->traits & TIL_HAS_IMM ? TIL_WC_WITH_IMM : 0,
	};

	if (!til_qp_complete_receive(qp, packet, wc))
		til_qp_fail_on_overrun(qp);
}

static bool receive_fits(struct til_qp *qp, uint64_t length)
{
	const struct til_receive *receive = &qp->receive;
	const struct til_pd *pd = qp->srq ? qp->srq->pd : qp->pd;
	const struct til_sge *fault =
	        til_sges_find_fault(pd, receive->sges, receive->sge_count, TIL_ACCESS_LOCAL_WRITE);
	uint64_t psn = qp->responder.expected_psn;

	if (til_likely(!fault && length <= receive->length))
		return true;
	til_qp_complete_receive(
	        qp, NULL,
	        (struct til_wc){.status = fault ? TIL_WC_LOC_PROT_ERR : TIL_WC_LOC_LEN_ERR, .opcode = TIL_WC_RECV});
	if (fault)
		return til_responder_refuse(qp, psn, TIL_SYNDROME_REMOTE_OPERATION,
		                            "the receive for its SEND names %u bytes at %p with local key %#x, but %s",
		                            fault->length, fault->address, fault->lkey,
		                            til_region_fault(pd, fault->lkey, TIL_ACCESS_LOCAL_WRITE));
	til_counter_add(&qp->counters.resp_local_length_error, 1);
	return til_responder_refuse(qp, psn, TIL_SYNDROME_INVALID_REQUEST,
	                            "its SEND of at least %" PRIu64 " bytes is longer than the receive of %u", length,
	                            receive->length);
}

static bool send_to_receive(struct til_qp *qp, const struct til_packet *packet)
{
	uint32_t offset = qp->responder.done;

	if (packet->traits & TIL_IS_FIRST && !til_qp_take_receive(qp))
		return refuse_with_rnr(qp);
	if (!receive_fits(qp, (uint64_t)offset + packet->length))
		return false;
	til_sges_scatter(qp->receive.sges, offset, packet->payload, packet->length);
	accept(qp, packet);
	if (packet->traits & TIL_IS_LAST)
		complete_receive(qp, packet, TIL_WC_RECV, offset + packet->length);
	return true;
}

TIL_INLINE bool send_to_sink(struct til_qp *qp, const struct til_packet *packet)
{
	struct til_payload payload = payload_of(qp, packet, qp->responder.done);

	if (til_unlikely(payload.address + payload.length > TIL_MAX_MESSAGE))
		return refuse_as_invalid(qp, packet, "takes a SEND beyond 2 GiB");
	accept(qp, packet);
	qp->recv_sink(qp->context, &payload);
	return true;
}

static void announce_write(struct til_qp *qp, const struct til_packet *packet, uint32_t length, bool sink_was_told)
{
	uint32_t flags = TIL_PAYLOAD_FIRST | TIL_PAYLOAD_LAST | TIL_PAYLOAD_WITH_IMM | TIL_PAYLOAD_WRITTEN;

	if (qp->state == TIL_QP_ERROR)
		return;
	if (!qp->recv_sink)
		complete_receive(qp, packet, TIL_WC_RECV_RDMA_WITH_IMM, length);
	else if (!sink_was_told)
		qp->recv_sink(qp->context,
		              &(struct til_payload){packet->payload, 0, flags, 0, til_packet_imm(packet), qp});
}

TIL_INLINE void deliver(const struct til_qp *qp, const struct til_region *region, const struct til_payload *payload)
{
	if (region->sink)
		region->sink(region->context, payload);
	else if (payload->length == qp->path_mtu)
		til_copy_stream(til_region_memory(region, payload->address), payload->data, payload->length);
	else
		memcpy(til_region_memory(region, payload->address), payload->data, payload->length);
}

/* The region is looked up for each packet, since it may be deregistered in the middle of a message. */
static bool execute_write(struct til_qp *qp, const struct til_packet *packet)
{
	struct til_responder *responder = &qp->responder;
	const struct til_region *region = NULL;

	if (packet->traits & TIL_IS_FIRST) {
		const struct til_reth *reth = (const void *)packet->extension;

		responder->address = be64toh(reth->address);
		responder->rkey = be32toh(reth->rkey);
		responder->left = be32toh(reth->length);
		if (til_unlikely(!(responder->access & TIL_ACCESS_REMOTE_WRITE)))
			return refuse_as_invalid(qp, packet, "is a WRITE, which the connection does not allow");
	}
	if (til_unlikely(responder->left > TIL_MAX_MESSAGE ||
	                 (packet->traits & TIL_IS_LAST ? responder->left != packet->length
	                                               : responder->left <= packet->length)))
		return refuse_as_invalid(qp, packet, "disagrees with the length that its WRITE announced");
	if (til_likely(responder->left)) {
		region = til_responder_authorize(qp, "WRITE", responder->rkey, responder->address, responder->left,
		                                 TIL_ACCESS_REMOTE_WRITE);
		if (til_unlikely(!region))
			return false;
	}
	if (til_unlikely(packet->traits & TIL_HAS_IMM) && !qp->recv_sink && !til_qp_take_receive(qp))
		return refuse_with_rnr(qp);

	struct til_payload payload = payload_of(qp, packet, responder->address);
	uint32_t length = responder->done + packet->length;
	bool to_sink = til_unlikely(packet->traits & TIL_HAS_IMM) && region && !til_region_has_memory(region);

	responder->address += packet->length;
	responder->left -= packet->length;
	til_counter_add(&qp->counters.rx_write_requests, !responder->left);
	accept(qp, packet);
	if (region)
		deliver(qp, region, &payload);
	if (til_unlikely(packet->traits & TIL_HAS_IMM))
		announce_write(qp, packet, length, to_sink);
	return true;
}

/* Execute the packet that has expected_psn. Returns false if it was refused. */
TIL_INLINE bool execute(struct til_qp *qp, const struct til_packet *packet)
{
	unsigned traits = packet->traits, continues = traits & TIL_IS_FIRST ? 0 : traits & TIL_IS_REQUEST;

	if (til_unlikely(continues != qp->responder.open))
		return refuse_as_invalid(qp, packet,
		                         traits & TIL_IS_UNSUPPORTED ? "asks for an unsupported operation"
		                                                     : "is out of place in its message");
	if (til_unlikely(traits & TIL_IS_LAST ? packet->length > qp->path_mtu : packet->length != qp->path_mtu))
		return refuse_as_invalid(qp, packet, "has a length that the path MTU rules out");
	if (traits & TIL_IS_SEND)
		return qp->recv_sink ? send_to_sink(qp, packet) : send_to_receive(qp, packet);
	if (til_likely(traits & TIL_IS_WRITE))
		return execute_write(qp, packet);
	if (packet->length)
		return refuse_as_invalid(qp, packet, "is a READ or atomic request with a payload");
	return traits & TIL_IS_READ ? til_respond_to_read(qp, packet) : til_respond_to_atomic(qp, packet);
}

static bool execute_slowly(struct til_qp *qp, const struct til_packet *packet)
{
	return execute(qp, packet) && qp->state != TIL_QP_ERROR;
}

/* Execute @packet, if any, and then those that were held behind it. */
static void close_gap(struct til_qp *qp, const struct til_packet *packet)
{
	struct til_responder *responder = &qp->responder;
	struct til_held *held;

	responder->nak_sent = false;
	responder->nak = 0;
	bool going = !packet || execute_slowly(qp, packet);

	while (going && (held = til_hold_take(qp->stack, &responder->hold, responder->expected_psn))) {
		going = execute_slowly(qp, &held->packet);
		til_hold_release(qp->stack, held);
	}
	responder->slow_path =
	        responder->nak_sent || responder->refusal || responder->seen_psn > responder->expected_psn;
	if (qp->selective && qp->state != TIL_QP_ERROR)
		til_qp_owe_ack(qp);
}

static void on_early(struct til_qp *qp, const struct til_packet *packet, uint64_t psn)
{
	struct til_responder *responder = &qp->responder;
	uint64_t end_psn = psn + til_request_span(qp, packet);

	til_counter_add(&qp->counters.out_of_sequence, 1);
	if (responder->nak_sent)
		return;
	if (!qp->selective) {
		responder->nak = TIL_SYNDROME_SEQUENCE;
		responder->nak_sent = true;
	} else if (end_psn - responder->expected_psn <= TIL_SPAN) {
		responder->seen_psn = til_max(responder->seen_psn, end_psn);
		til_hold_add(qp, &responder->hold, psn, packet);
	} else {
		til_counter_add(&qp->counters.drop_hold_budget, 1);
		return;
	}
	responder->slow_path = true;
	til_qp_owe_ack(qp);
}

/* A probe says how far the peer has sent. What has not arrived before it is lost, and the next NAK will say so. */
static void on_probe(struct til_qp *qp, struct til_link *link, const struct til_packet *packet)
{
	struct til_responder *responder = &qp->responder;
	const struct til_reth *reth = (const void *)packet->extension;
	uint64_t ahead = (be64toh(reth->address) - responder->expected_psn) & TIL_24_BITS;

	if (!ahead || ahead > TIL_SPAN)
		return;
	til_congestion_count_sender(qp, link, false);
	responder->seen_psn = til_max(responder->seen_psn, responder->expected_psn + ahead);
	responder->nak_sent = false;
	responder->slow_path = true;
}

static void on_duplicate(struct til_qp *qp, struct til_link *link, const struct til_packet *packet, uint64_t psn)
{
	uint64_t expected_psn = qp->responder.expected_psn;

	til_counter_add(&qp->counters.duplicate_request, 1);
	qp->responder.repeating = true;
	til_path_follow(qp, link);
	if (qp->selective && packet->opcode == TIL_OP_WRITE_ONLY && expected_psn - psn >= TIL_PROBE_DISTANCE)
		on_probe(qp, link, packet);
	if (packet->traits & (TIL_IS_READ | TIL_IS_ATOMIC))
		til_respond_again(qp, packet, psn);
	else
		til_qp_owe_ack(qp);
	if (qp->responder.expected_psn != expected_psn)
		close_gap(qp, NULL);
}

__attribute__((noinline)) static void receive_unusual(struct til_qp *qp, struct til_link *link,
                                                      const struct til_packet *packet)
{
	struct til_responder *responder = &qp->responder;
	int64_t distance = (int32_t)((packet->psn - (uint32_t)responder->expected_psn) << 8) / 256;
	uint64_t psn = responder->expected_psn + (uint64_t)distance;

	if (responder->refusal)
		til_counter_add(&link->counters.drop_qp_state, 1);
	else if (distance < 0)
		on_duplicate(qp, link, packet, psn);
	else if (distance > 0)
		on_early(qp, packet, psn);
	else
		close_gap(qp, packet);
}

void til_responder_receive(struct til_qp *qp, struct til_link *link, const struct til_packet *packet)
{
	if (til_unlikely(packet->psn != (qp->responder.expected_psn & TIL_24_BITS) || qp->responder.slow_path))
		receive_unusual(qp, link, packet);
	else
		execute(qp, packet);
}

void til_responder_receive_middle(struct til_qp *qp, struct til_link *link, const struct til_packet *packet)
{
	struct til_responder *responder = &qp->responder;
	const struct til_region *region = til_region_find(qp->stack, qp->pd, responder->rkey, responder->address,
	                                                  responder->left, TIL_ACCESS_REMOTE_WRITE);
	bool rare = packet->psn != (responder->expected_psn & TIL_24_BITS) || responder->slow_path;

	rare |= responder->open != TIL_IS_WRITE;
	rare |= packet->length != qp->path_mtu;
	rare |= responder->left <= packet->length;
	if (til_unlikely(rare || !region)) {
		til_responder_receive(qp, link, packet);
		return;
	}

	struct til_payload payload = {packet->payload, packet->length, .address = responder->address, .qp = qp};

	responder->address += packet->length;
	responder->left -= packet->length;
	accept(qp, packet);
	deliver(qp, region, &payload);
}

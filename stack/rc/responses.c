/* The responder's READs and atomics. A READ reads memory as each response is sent, also when it is repeated. */
#include "rc/qp.h"
#include <inttypes.h>

enum {
	MOST_WAITING_WITH_REPLAYS = 2 * TIL_MAX_RD_ATOMIC
};

uint32_t til_request_span(const struct til_qp *qp, const struct til_packet *packet)
{
	const struct til_reth *reth = (const void *)packet->extension;

	return packet->traits & TIL_IS_READ ? til_packets_for(qp, be32toh(reth->length)) : 1;
}

static uint64_t end_of(const struct til_qp *qp, const struct til_response *response)
{
	return response->psn + til_packets_for(qp, response->length);
}

static void enqueue(struct til_qp *qp, struct til_response response)
{
	struct til_responder *responder = &qp->responder;
	struct til_response *waiting = responder->responses->waiting;
	unsigned at = responder->responses_waiting++;

	assert(at < TIL_MAX_RESPONSES);
	for (; at && waiting[at - 1].psn > response.psn; at--)
		waiting[at] = waiting[at - 1];
	response.msn = responder->msn;
	waiting[at] = response;
	til_qp_wake(qp);
}

static void dequeue(struct til_responder *responder, unsigned at)
{
	struct til_response *waiting = responder->responses->waiting;

	memmove(&waiting[at], &waiting[at + 1], (--responder->responses_waiting - at) * sizeof(*waiting));
}

/* Whether a new READ or atomic can be taken. One that only finds the queue full is dropped, and will be resent. */
static bool has_resources(struct til_qp *qp, const char *operation, unsigned access)
{
	struct til_responder *responder = &qp->responder;
	unsigned open = 0;

	if (!(responder->access & access) || !responder->max_dest_rd_atomic)
		return til_responder_refuse(qp, responder->expected_psn, TIL_SYNDROME_INVALID_REQUEST,
		                            "it asked for a %s, which the connection does not allow", operation);
	/* A tillite peer may ask for a lost READ again in several parts. */
	for (unsigned i = 0; !qp->selective && i < responder->responses_waiting; i++)
		open += !responder->responses->waiting[i].replay;
	if (open >= responder->max_dest_rd_atomic)
		return til_responder_refuse(qp, responder->expected_psn, TIL_SYNDROME_INVALID_REQUEST,
		                            "it opened more READs and atomics than the %u agreed",
		                            responder->max_dest_rd_atomic);
	if (!responder->responses)
		responder->responses = calloc(1, sizeof(*responder->responses));
	if (responder->responses && responder->responses_waiting < TIL_MAX_RESPONSES)
		return true;
	til_counter_add(&qp->counters.drop_no_resources, 1);
	return false;
}

static struct til_response read_response(const struct til_packet *packet, uint64_t psn)
{
	const struct til_reth *reth = (const void *)packet->extension;

	return (struct til_response){psn, be64toh(reth->address), be32toh(reth->length), be32toh(reth->rkey)};
}

bool til_respond_to_read(struct til_qp *qp, const struct til_packet *packet)
{
	struct til_responder *responder = &qp->responder;
	struct til_response response = read_response(packet, responder->expected_psn);

	if (!has_resources(qp, "READ", TIL_ACCESS_REMOTE_READ))
		return false;
	if (response.length > TIL_MAX_MESSAGE)
		return til_responder_refuse(qp, response.psn, TIL_SYNDROME_INVALID_REQUEST,
		                            "its READ of %u bytes is beyond 2 GiB", response.length);
	if (response.length && !til_responder_authorize(qp, "READ", response.rkey, response.address, response.length,
	                                                TIL_ACCESS_REMOTE_READ))
		return false;
	til_counter_add(&qp->counters.rx_read_requests, 1);
	responder->expected_psn = end_of(qp, &response);
	responder->msn++;
	enqueue(qp, response);
	return true;
}

bool til_respond_to_atomic(struct til_qp *qp, const struct til_packet *packet)
{
	struct til_responder *responder = &qp->responder;
	const struct til_atomic_eth *eth = (const void *)packet->extension;
	const char *operation = packet->opcode == TIL_OP_FETCH_ADD ? "fetch-and-add" : "compare-and-swap";
	uint64_t address = be64toh(eth->address), operand = be64toh(eth->swap_or_add), result = be64toh(eth->compare);

	if (!has_resources(qp, operation, TIL_ACCESS_REMOTE_ATOMIC))
		return false;
	if (address % sizeof(uint64_t))
		return til_responder_refuse(qp, responder->expected_psn, TIL_SYNDROME_INVALID_REQUEST,
		                            "its %s at %#" PRIx64 " with key %#x is not aligned to 8 bytes", operation,
		                            address, be32toh(eth->rkey));
	const struct til_region *region = til_responder_authorize(qp, operation, be32toh(eth->rkey), address,
	                                                          sizeof(result), TIL_ACCESS_REMOTE_ATOMIC);

	if (!region)
		return false;
	uint64_t *word = (void *)til_region_memory(region, address);
	unsigned slot = responder->responses->atomic_count++ % TIL_MAX_RD_ATOMIC;

	if (packet->opcode == TIL_OP_FETCH_ADD)
		result = __atomic_fetch_add(word, operand, __ATOMIC_SEQ_CST);
	else
		__atomic_compare_exchange_n(word, &result, operand, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
	responder->responses->atomics[slot].psn = responder->expected_psn;
	responder->responses->atomics[slot].result = result;
	til_counter_add(&qp->counters.rx_atomic_requests, 1);
	responder->msn++;
	enqueue(qp, (struct til_response){responder->expected_psn++, result, .atomic = true});
	return true;
}

static bool recall_atomic(const struct til_responses *responses, uint64_t psn, struct til_response *response)
{
	for (unsigned i = 0; i < TIL_MAX_RD_ATOMIC; i++) {
		if (responses->atomics[i].psn == psn) {
			*response = (struct til_response){psn, responses->atomics[i].result, .atomic = true};
			return true;
		}
	}
	return false;
}

static bool recall_read(struct til_qp *qp, const struct til_packet *packet, uint64_t psn, struct til_response *response)
{
	struct til_responder *responder = &qp->responder;

	*response = read_response(packet, psn);
	if (!(responder->access & TIL_ACCESS_REMOTE_READ) || response->length > TIL_MAX_MESSAGE)
		return false;
	if (end_of(qp, response) <= responder->expected_psn)
		return true;
	/* A tillite peer's parts of a READ need not end where they did the first time. */
	if (!qp->selective || responder->open || responder->responses_waiting >= MOST_WAITING_WITH_REPLAYS)
		return false;
	responder->expected_psn = end_of(qp, response);
	return true;
}

void til_respond_again(struct til_qp *qp, const struct til_packet *packet, uint64_t psn)
{
	struct til_responder *responder = &qp->responder;
	struct til_response response;

	if (!responder->responses ||
	    !(packet->traits & TIL_IS_READ ? recall_read(qp, packet, psn, &response)
	                                   : recall_atomic(responder->responses, psn, &response))) {
		til_counter_add(&qp->counters.drop_old_duplicate, 1);
		return;
	}
	for (unsigned i = 0; i < responder->responses_waiting; i++) {
		const struct til_response *waiting = &responder->responses->waiting[i];

		if (waiting->psn <= psn && end_of(qp, waiting) >= end_of(qp, &response))
			return;
		if (waiting->psn > psn && end_of(qp, waiting) <= end_of(qp, &response))
			dequeue(responder, i--);
	}
	response.replay = true;
	if (responder->responses_waiting < MOST_WAITING_WITH_REPLAYS)
		enqueue(qp, response);
	else
		til_counter_add(&qp->counters.drop_no_resources, 1);
}

static uint8_t *begin_response(struct til_qp *qp, const struct til_response *response, uint8_t opcode, uint32_t size,
                               struct til_frame *frame)
{
	struct til_opcode_info info = til_opcodes[opcode];
	uint8_t *at = til_frame_begin(&qp->headers, frame, opcode, 0, response->psn & TIL_24_BITS,
	                              info.extension_size + size);

	if (info.traits & TIL_HAS_AETH)
		til_store32(at, htobe32((uint32_t)TIL_SYNDROME_ACK << 24 | (response->msn & TIL_24_BITS)));
	return at + info.extension_size;
}

/* The READ's region was deregistered. For a duplicate, which may be of a READ long complete, only a NAK is sent. */
TIL_COLD static void abandon_read(struct til_qp *qp)
{
	struct til_responder *responder = &qp->responder;
	struct til_response response = responder->responses->waiting[0];

	if (response.replay) {
		dequeue(responder, 0);
		til_responder_send_now(qp, TIL_SYNDROME_REMOTE_ACCESS, response.psn);
		return;
	}
	responder->responses_waiting = 0;
	responder->ackable_psn = response.psn - 1;
	til_responder_refuse(qp, response.psn, TIL_SYNDROME_REMOTE_ACCESS,
	                     "the region with key %#x went while its READ had %u bytes at %#" PRIx64 " to go",
	                     response.rkey, response.length, response.address);
}

static bool send_read_response(struct til_qp *qp, struct til_response *response, struct til_frame *frame)
{
	static const uint8_t opcodes[2][2] = {{TIL_OP_READ_FIRST, TIL_OP_READ_ONLY},
	                                      {TIL_OP_READ_MIDDLE, TIL_OP_READ_LAST}};
	uint32_t size = (uint32_t)til_min(response->length, qp->path_mtu);
	const struct til_region *region = til_region_find(qp->stack, qp->pd, response->rkey, response->address,
	                                                  response->length, TIL_ACCESS_REMOTE_READ);

	if (size && !region) {
		abandon_read(qp);
		return false;
	}
	uint8_t *at = begin_response(qp, response, opcodes[response->begun][size == response->length], size, frame);

	til_qp_fill(qp, frame, at, size ? til_region_memory(region, response->address) : at, size, false);
	til_counter_add(&qp->counters.tx_bytes, size);
	response->begun = true;
	response->psn++;
	response->address += size;
	response->length -= size;
	if (!response->length)
		dequeue(&qp->responder, 0);
	return true;
}

static void send_atomic_response(struct til_qp *qp, const struct til_response *response, struct til_frame *frame)
{
	uint8_t *end = begin_response(qp, response, TIL_OP_ATOMIC_ACK, 0, frame);

	til_store64(end - sizeof(uint64_t), htobe64(response->address));
	til_frame_seal(&qp->headers, frame, end);
	dequeue(&qp->responder, 0);
}

unsigned til_responder_transmit(struct til_qp *qp, struct til_frame *frames, unsigned n)
{
	struct til_responder *responder = &qp->responder;
	unsigned made = 0;

	while (made < n && responder->responses_waiting) {
		struct til_response *response = &responder->responses->waiting[0];

		if (qp->paced && !til_congestion_admit(qp, (uint32_t)til_min(response->length, qp->path_mtu), false))
			break;
		if (response->atomic)
			send_atomic_response(qp, response, &frames[made++]);
		else
			made += send_read_response(qp, response, &frames[made]);
	}
	if (responder->responses_waiting || qp->state == TIL_QP_ERROR)
		return made;
	if (responder->refusal)
		til_responder_conclude_refusal(qp);
	else if (responder->ack_owed)
		til_qp_owe_ack(qp);
	return made;
}

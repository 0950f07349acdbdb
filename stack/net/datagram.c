#include "net/datagram.h"

#include "net/network.h"
#include "net/sharing.h"
#include "wire/packet.h"
#include <errno.h>

enum {
	NEIGHBOUR_WAIT_NS = 1000000000,
	RETRY_NS = 100000000
};

static int emit(struct til_stack *stack, struct til_link *link, const uint8_t mac[6],
                const struct til_datagram *datagram, const void *payload)
{
	struct til_flow flow = til_link_flow(stack, link, mac, &datagram->peer, datagram->qp_num);
	uint8_t opcode = datagram->with_imm ? TIL_OP_UD_SEND_IMM : TIL_OP_UD_SEND;
	uint32_t extension_size = til_opcodes[opcode].extension_size;
	uint8_t bytes[TIL_MAX_FRAME];
	struct til_frame frame = {.data = bytes};
	struct til_template headers;

	flow.source_port = datagram->from_own_port ? stack->options.address.udp_port
	                                           : til_source_port(link, datagram->spread, datagram->peer_lcore);
	flow.traffic_class &= (uint8_t)~TIL_ECN_MARKED; /* No ECN: datagrams have no congestion control. */
	til_template_init(&headers, &flow);
	if (link->options.sockets && datagram->unbatched)
		headers.peer_lcore |= TIL_OWNER_UNBATCHED;

	uint8_t *at = til_frame_begin(&headers, &frame, opcode, datagram->solicited ? TIL_BTH_SOLICITED : 0,
	                              datagram->psn & TIL_24_BITS, extension_size + datagram->length);

	*(struct til_deth *)at = (struct til_deth){htobe32(datagram->qkey), htobe32(datagram->source_qp_num)};
	til_store32(at + sizeof(struct til_deth), datagram->imm_data);
	til_frame_fill(&headers, &frame, at + extension_size, payload, datagram->length);
	return til_link_queue_frame(stack, link, &frame);
}

static int park(struct til_stack *stack, const struct til_datagram *datagram, const void *payload)
{
	struct til_queued *record = til_frame_queue_push(&stack->unrouted, sizeof(*datagram) + datagram->length);

	if (!record)
		return -ENOBUFS;
	struct til_datagram *copy = (void *)record->data;

	*copy = *datagram;
	if (!copy->expiry_ns)
		copy->expiry_ns =
		        stack->now_ns +
		        (til_shares_address(stack, &copy->peer) ? stack->options.peer_timeout_ns : NEIGHBOUR_WAIT_NS);
	memcpy(copy + 1, payload, datagram->length);
	til_timer_no_later(&stack->timers, &stack->unrouted_timer, stack->now_ns + RETRY_NS);
	return 0;
}

int til_datagram_send(struct til_stack *stack, const struct til_datagram *datagram, const void *payload,
                      uint32_t backlog)
{
	struct til_link *link = til_link_pick(stack, til_net_links_to(stack, &datagram->peer), datagram->spread);
	uint8_t mac[6];

	if (!link && !til_shares_address(stack, &datagram->peer))
		return -ENETUNREACH;
	if (!link)
		til_sharing_request_link(stack, &datagram->peer);

	bool resolved = link && til_net_resolve(stack, link->index, &datagram->peer, mac);

	if (til_frame_queue_bytes(resolved ? &link->control : &stack->unrouted) > backlog)
		return -ENOBUFS;
	return resolved ? emit(stack, link, mac, datagram, payload) : park(stack, datagram, payload);
}

void til_datagrams_retry(struct til_stack *stack, const struct til_address *unreachable)
{
	struct til_frame_queue waiting = stack->unrouted;
	const struct til_queued *record;

	stack->unrouted = (struct til_frame_queue){0};
	til_timer_cancel(&stack->timers, &stack->unrouted_timer);
	while ((record = til_frame_queue_pop(&waiting))) {
		const struct til_datagram *datagram = (const void *)record->data;

		if (stack->now_ns >= datagram->expiry_ns ||
		    (unreachable && til_is_same_endpoint(unreachable, &datagram->peer)) ||
		    til_datagram_send(stack, datagram, datagram + 1, UINT32_MAX))
			til_counter_add(&stack->counters.drop_no_neighbour, 1);
	}
	til_frame_queue_free(&waiting);
}

bool til_stack_holds_datagrams(const struct til_stack *stack)
{
	return til_frame_queue_bytes(&stack->unrouted);
}

void til_datagrams_on_timer(struct til_timer *timer)
{
	til_datagrams_retry(til_container_of(timer, struct til_stack, unrouted_timer), NULL);
}

int til_stack_send_mad(struct til_stack *stack, const struct til_address *peer, unsigned peer_lcore, unsigned attempt,
                       const uint8_t mad[TIL_MAD_SIZE])
{
	struct til_datagram datagram = {
	        .peer = *peer,
	        .qp_num = TIL_CM_QPN,
	        .source_qp_num = TIL_CM_QPN,
	        .qkey = TIL_CM_QKEY,
	        .length = TIL_MAD_SIZE,
	        .peer_lcore = peer_lcore,
	        .spread = attempt,
	        .unbatched = stack->options.sharing,
	};

	return til_datagram_send(stack, &datagram, mad, UINT32_MAX);
}

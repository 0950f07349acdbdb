/* A link's transmit scheduler. It sends control frames, one data packet, ACKs, urgent queue pairs, then the rest. */
#include "core/frame.h"
#include "rc/qp.h"

/* How long bulk senders keep a small window after an urgent packet. Longer trades their throughput for its latency. */
#define URGENCY_LASTS_NS 10000000u

/* Packets that a queue pair may send before the next is served. More is cheaper for each packet, and less fair.
 * On a socket link it is a whole burst. */
enum {
	QUANTUM = 16
};

static struct til_tx_entry *pop_entry(struct til_tx_queue *queue)
{
	struct til_tx_entry *entry = queue->first;

	assert(entry->queued);
	queue->first = entry->next;
	entry->queued = false;
	return entry;
}

TIL_COLD static unsigned send_control(struct til_link *link, struct til_frame *frames, unsigned n)
{
	const struct til_queued *record;
	unsigned made = 0;

	for (; made < n && (record = til_frame_queue_pop(&link->control)); made++) {
		memcpy(frames[made].data, record->data, record->length);
		frames[made].length = (uint16_t)record->length;
		frames[made].owner = (uint16_t)record->tag;
		frames[made].external_length = 0;
	}
	return made;
}

static unsigned send_acks(struct til_link *link, struct til_frame *frames, unsigned n)
{
	unsigned made = 0;

	while (made < n && link->acks.first)
		made += til_responder_transmit_ack(til_container_of(pop_entry(&link->acks), struct til_qp, ack_entry),
		                                   &frames[made]);
	return made;
}

/* Responses and requests alternate in going first, so that neither starves however small the bursts are. */
TIL_COLD static unsigned send_both_ways(struct til_qp *qp, struct til_frame *frames, unsigned n)
{
	qp->requests_first = !qp->requests_first;
	unsigned made = qp->requests_first ? til_requester_transmit(qp, frames, n) : 0;

	made += til_responder_transmit(qp, frames + made, n - made);
	if (!qp->requests_first)
		made += til_requester_transmit(qp, frames + made, n - made);
	return made;
}

TIL_INLINE unsigned send_data(struct til_link *link, struct til_frame *frames, unsigned n, bool on_sockets)
{
	unsigned made = 0;

	while (made < n && (link->urgent.first || link->bulk.first)) {
		struct til_tx_queue *queue = link->urgent.first ? &link->urgent : &link->bulk;
		struct til_qp *qp = til_container_of(pop_entry(queue), struct til_qp, data_entry);
		unsigned share = (unsigned)til_min(n - made, on_sockets ? n : QUANTUM);
		unsigned sent;

		if (til_unlikely(qp->responder.responses_waiting))
			sent = send_both_ways(qp, frames + made, share);
		else if (on_sockets)
			sent = til_requester_transmit_runs(qp, frames + made, share);
		else
			sent = til_requester_transmit(qp, frames + made, share);
		if (queue == &link->urgent)
			link->urgent_until_ns = qp->stack->now_ns + URGENCY_LASTS_NS;
		til_counter_add(&qp->counters.tx_packets, sent);
		made += sent;
		if (sent == share && til_qp_has_data(qp))
			til_qp_wake(qp);
	}
	return made;
}

/* Fill @frames from index @made on. @return How many are then filled. */
TIL_INLINE unsigned send_packets(struct til_link *link, struct til_frame *frames, unsigned made, unsigned n,
                                 bool on_sockets)
{
	if (link->acks.first) {
		/*
		 * One data packet goes before the ACKs: it may be a reply, on which a caller's latency depends. On a
		 * socket link all do, since an ACK can end a run of frames at no cost, but splits it anywhere else.
		 */
		if (made + 1 < n)
			made += send_data(link, frames + made, on_sockets ? n - made - 1 : 1, on_sockets);
		made += send_acks(link, frames + made, n - made);
	}
	return made + send_data(link, frames + made, n - made, on_sockets);
}

/* Out of line, where it takes no registers from the other links' path. */
__attribute__((noinline)) static unsigned send_on_sockets(struct til_link *link, struct til_frame *frames,
                                                          unsigned made, unsigned n)
{
	return send_packets(link, frames, made, n, true);
}

uint64_t til_stack_links_ready(const struct til_stack *stack)
{
	return stack->links_ready;
}

unsigned til_stack_transmit(struct til_stack *stack, unsigned index, struct til_frame *frames, unsigned n,
                            uint64_t now_ns)
{
	unsigned made = 0;

	stack->now_ns = now_ns;
	if (index >= TIL_MAX_LINKS || !(stack->links_ready >> index & 1))
		return 0;
	struct til_link *link = stack->links[index];

	if (til_unlikely(til_frame_queue_bytes(&link->control)))
		made = send_control(link, frames, n);
	made = link->options.sockets ? send_on_sockets(link, frames, made, n)
	                             : send_packets(link, frames, made, n, false);
	if (!link->urgent.first && !link->bulk.first && !link->acks.first && !til_frame_queue_bytes(&link->control))
		stack->links_ready &= ~(UINT64_C(1) << index);
	til_counter_add(&link->counters.port_xmit_packets, made);
	for (unsigned i = 0; i < made; i++)
		til_counter_add(&link->counters.port_xmit_bytes, til_frame_wire_length(&frames[i]));
	return made;
}

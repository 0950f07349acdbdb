#include "rc/qp.h"

bool til_hold_add(struct til_qp *qp, struct til_hold *hold, uint64_t psn, const struct til_packet *packet)
{
	struct til_held **at = hold->first && hold->last->psn < psn ? &hold->last->next : &hold->first;

	while (*at && (*at)->psn < psn)
		at = &(*at)->next;
	if (*at && (*at)->psn == psn)
		return true;

	struct til_held *held = til_pool_get(&qp->stack->held_packets);
	size_t extension_size = (size_t)(packet->payload - packet->extension);

	if (!held) {
		til_counter_add(&qp->counters.drop_hold_budget, 1);
		return false;
	}
	memcpy(held->bytes, packet->extension - sizeof(struct til_bth),
	       sizeof(struct til_bth) + extension_size + packet->length);
	held->psn = psn;
	held->packet = *packet;
	held->packet.ip = NULL;
	held->packet.extension = held->bytes + sizeof(struct til_bth);
	held->packet.payload = held->packet.extension + extension_size;
	held->next = *at;
	*at = held;
	if (!held->next)
		hold->last = held;
	til_counter_add(&qp->counters.out_of_sequence_held, 1);
	return true;
}

struct til_held *til_hold_take(struct til_stack *stack, struct til_hold *hold, uint64_t psn)
{
	while (hold->first && hold->first->psn <= psn) {
		struct til_held *held = hold->first;

		hold->first = held->next;
		if (held->psn == psn)
			return held;
		til_hold_release(stack, held);
	}
	return NULL;
}

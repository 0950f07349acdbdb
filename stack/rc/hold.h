/* Copies of packets that arrived ahead of a gap, in PSN order. All queue pairs of a stack share one budget. */
#ifndef TIL_RC_HOLD_H
#define TIL_RC_HOLD_H

#include "core/core.h"
#include "wire/packet.h"

struct til_held {
	struct til_held *next;
	uint64_t psn;
	struct til_packet packet;
	uint8_t bytes[sizeof(struct til_bth) + TIL_MAX_EXTENSION_SIZE + TIL_MAX_PATH_MTU];
};

struct til_hold {
	struct til_held *first, *last;
};

/* Keep a copy of @packet, unless there is one. Returns false if the budget is used up. */
bool til_hold_add(struct til_qp *qp, struct til_hold *hold, uint64_t psn, const struct til_packet *packet);
/* Discard what lies before @psn, and take out the packet at it, if any. Give that to til_hold_release(). */
struct til_held *til_hold_take(struct til_stack *stack, struct til_hold *hold, uint64_t psn);

static inline void til_hold_release(struct til_stack *stack, struct til_held *held)
{
	til_pool_put(&stack->held_packets, held);
}

static inline void til_hold_clear(struct til_stack *stack, struct til_hold *hold)
{
	til_hold_take(stack, hold, UINT64_MAX);
}

#endif

/* Frames that arrive on one lcore and belong to another, because the port could not steer them. */
#include "engine/engine.h"

#include <errno.h>
#include <stdlib.h>

enum {
	FEWEST_SLOTS = 512
};

/* Any lcore adds frames, and only the owner takes them. Positions count up for ever, and wrap round. */
struct hand_off_ring {
	uint32_t size; /* A power of two. */
	_Alignas(64) _Atomic uint32_t reserved;
	_Alignas(64) _Atomic uint32_t consumed;
	struct hand_off_slot {
		_Alignas(64) _Atomic uint32_t published; /* One more than its position, once the frame is there. */
		uint16_t length;
		uint8_t link;
		_Alignas(64) uint8_t bytes[PORT_FRAME_OFFSET + TIL_MAX_FRAME];
	} slots[];
};

/* The ring is as deep as the port's own, because that is what the owner's peers are told that they may fill. */
int hand_off_open(struct til_lcore *lcore)
{
	uint32_t size = FEWEST_SLOTS;

	if (lcore->engine->lcore_count == 1)
		return 0;
	while (size < til_engine_ring_depth(lcore->engine))
		size *= 2;

	size_t bytes = sizeof(struct hand_off_ring) + size * sizeof(struct hand_off_slot);

	if (!(lcore->hand_off.ring = aligned_alloc(_Alignof(struct hand_off_ring), bytes)))
		return til_fail(-ENOMEM, "out of memory for an lcore's ring");
	memset(lcore->hand_off.ring, 0, bytes);
	lcore->hand_off.ring->size = size;
	return 0;
}

static bool enqueue(struct hand_off_ring *ring, unsigned link, const struct til_frame *frame)
{
	uint32_t position = ring->reserved;

	do {
		if ((int32_t)(position - ring->consumed) >= (int32_t)ring->size)
			return false;
	} while (!atomic_compare_exchange_weak(&ring->reserved, &position, position + 1));

	struct hand_off_slot *slot = &ring->slots[position & (ring->size - 1)];

	slot->length = (uint16_t)til_min(frame->length, TIL_MAX_FRAME);
	slot->link = (uint8_t)link;
	memcpy(slot->bytes + PORT_FRAME_OFFSET, frame->data, slot->length);
	atomic_store_explicit(&slot->published, position + 1, memory_order_release);
	return true;
}

void hand_off(struct til_lcore *lcore, unsigned link, const struct til_frame *frames, uint64_t strays)
{
	struct port_queue *queue = lcore->ports.by_link[link];

	for (; strays && lcore->hand_off.ring; strays &= strays - 1) {
		const struct til_frame *frame = &frames[__builtin_ctzll(strays)];

		if (queue && queue->ops->steer)
			queue->ops->steer(queue, frame);
		for (unsigned index = 0; index < lcore->engine->lcore_count; index++) {
			struct til_lcore *owner = lcore->engine->lcores[index];

			if (owner == lcore || (frame->owner != index && frame->owner != TIL_OWNER_ALL))
				continue;
			til_counter_add(enqueue(owner->hand_off.ring, link, frame) ? &lcore->hand_off.handed_over
			                                                           : &lcore->hand_off.drops,
			                1);
			doorbell_ring(owner->doorbell);
		}
	}
}

unsigned hand_off_receive(struct til_lcore *lcore)
{
	struct hand_off_ring *ring = lcore->hand_off.ring;
	uint32_t first = atomic_load_explicit(&ring->consumed, memory_order_relaxed);
	struct til_frame frames[PORT_BURST];
	uint8_t links[PORT_BURST];
	unsigned n = 0;

	for (; n < PORT_BURST; n++) {
		struct hand_off_slot *slot = &ring->slots[(first + n) & (ring->size - 1)];

		if (atomic_load_explicit(&slot->published, memory_order_acquire) != first + n + 1)
			break;
		frames[n] = (struct til_frame){slot->bytes + PORT_FRAME_OFFSET, slot->length};
		links[n] = slot->link;
	}
	if (n) {
		lcore_deliver(lcore, frames, links, n, false);
		atomic_store_explicit(&ring->consumed, first + n, memory_order_release);
	}
	return n;
}

#include "model.h"

enum {
	CHILDREN = 4
};

static bool precedes(struct appointment a, struct appointment b)
{
	return a.at_ns != b.at_ns ? a.at_ns < b.at_ns : a.order < b.order;
}

static void put(struct agenda *agenda, struct appointment appointment, size_t slot)
{
	agenda->heap[slot] = appointment;
	appointment.event->slot = slot;
}

/* Slots count from 1. */
static size_t parent_of(size_t slot)
{
	return (slot + CHILDREN - 2) / CHILDREN;
}

static void settle(struct agenda *agenda, struct appointment appointment, size_t slot)
{
	struct appointment *heap = agenda->heap;

	for (; slot > 1 && precedes(appointment, heap[parent_of(slot)]); slot = parent_of(slot))
		put(agenda, heap[parent_of(slot)], slot);
	for (size_t first; (first = CHILDREN * (slot - 1) + 2) <= agenda->count;) {
		size_t child = first;

		for (size_t other = first + 1; other < first + CHILDREN && other <= agenda->count; other++)
			if (precedes(heap[other], heap[child]))
				child = other;
		if (!precedes(heap[child], appointment))
			break;
		put(agenda, heap[child], slot);
		slot = child;
	}
	put(agenda, appointment, slot);
}

void agenda_schedule(struct agenda *agenda, struct event *event, uint64_t at_ns)
{
	if (agenda->count + 2 > agenda->capacity) {
		agenda->capacity = 2 * agenda->capacity + 64;
		agenda->heap = sim_reallocate(agenda->heap, agenda->capacity * sizeof(*agenda->heap));
	}
	event->at_ns = at_ns;
	/* At one instant, polls come after everything else. */
	uint64_t order = agenda->next_order++ | (uint64_t)(event->kind == EVENT_POLL) << 63;

	settle(agenda, (struct appointment){at_ns, order, event}, event->slot ? event->slot : ++agenda->count);
}

struct event *agenda_take(struct agenda *agenda, uint64_t limit_ns)
{
	if (!agenda->count || agenda->heap[1].at_ns > limit_ns)
		return NULL;

	struct event *first = agenda->heap[1].event;
	struct appointment last = agenda->heap[agenda->count--];

	if (last.event != first)
		settle(agenda, last, 1);
	first->slot = 0;
	return first;
}

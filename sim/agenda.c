#include "model.h"

static bool precedes(const struct event *a, const struct event *b)
{
	if (a->at_ns != b->at_ns)
		return a->at_ns < b->at_ns;
	if ((a->kind == EVENT_POLL) != (b->kind == EVENT_POLL))
		return b->kind == EVENT_POLL;
	return a->order < b->order;
}

static void put(struct agenda *agenda, struct event *event, size_t slot)
{
	agenda->heap[slot] = event;
	event->slot = slot;
}

static void settle(struct agenda *agenda, struct event *event, size_t slot)
{
	struct event **heap = agenda->heap;

	for (; slot > 1 && precedes(event, heap[slot / 2]); slot /= 2)
		put(agenda, heap[slot / 2], slot);
	while (2 * slot <= agenda->count) {
		size_t child = 2 * slot;

		if (child < agenda->count && precedes(heap[child + 1], heap[child]))
			child++;
		if (!precedes(heap[child], event))
			break;
		put(agenda, heap[child], slot);
		slot = child;
	}
	put(agenda, event, slot);
}

void agenda_schedule(struct agenda *agenda, struct event *event, uint64_t at_ns)
{
	if (agenda->count + 2 > agenda->capacity) {
		agenda->capacity = 2 * agenda->capacity + 64;
		agenda->heap = sim_reallocate(agenda->heap, agenda->capacity * sizeof(struct event *));
	}
	event->at_ns = at_ns;
	event->order = agenda->next_order++;
	settle(agenda, event, event->slot ? event->slot : ++agenda->count);
}

struct event *agenda_take(struct agenda *agenda, uint64_t limit_ns)
{
	if (!agenda->count || agenda->heap[1]->at_ns > limit_ns)
		return NULL;

	struct event *first = agenda->heap[1];
	struct event *last = agenda->heap[agenda->count--];

	if (last != first)
		settle(agenda, last, 1);
	first->slot = 0;
	return first;
}

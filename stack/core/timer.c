#include "core/timer.h"

#include <assert.h>

/* Make the later of two roots the first child of the earlier. */
static struct til_timer *meld(struct til_timer *a, struct til_timer *b)
{
	if (!a || !b)
		return a ? a : b;
	struct til_timer *parent = b->due_ns < a->due_ns ? b : a;
	struct til_timer *child = parent == a ? b : a;

	assert(a != b && a->is_set && b->is_set);
	child->previous = parent;
	child->next = parent->child;
	if (parent->child)
		parent->child->previous = child;
	parent->child = child;
	return parent;
}

/* Meld siblings in pairs, then the pairs from last to first, which is what keeps the heap shallow. */
static struct til_timer *meld_siblings(struct til_timer *sibling)
{
	struct til_timer *pairs = NULL, *root = NULL;

	while (sibling) {
		struct til_timer *second = sibling->next;
		struct til_timer *rest = second ? second->next : NULL;
		struct til_timer *pair = meld(sibling, second);

		pair->next = pairs;
		pairs = pair;
		sibling = rest;
	}
	while (pairs) {
		struct til_timer *rest = pairs->next;

		root = meld(root, pairs);
		pairs = rest;
	}
	return root;
}

void til_timer_cancel(struct til_timers *timers, struct til_timer *timer)
{
	if (!timer->is_set)
		return;
	struct til_timer *children = meld_siblings(timer->child);

	timer->is_set = false;
	if (timer == timers->first) {
		timers->first = children;
		return;
	}
	if (timer->previous->child == timer)
		timer->previous->child = timer->next;
	else
		timer->previous->next = timer->next;
	if (timer->next)
		timer->next->previous = timer->previous;
	timers->first = meld(timers->first, children);
}

void til_timer_set(struct til_timers *timers, struct til_timer *timer, uint64_t due_ns)
{
	til_timer_cancel(timers, timer);
	timer->due_ns = due_ns;
	timer->is_set = true;
	timer->child = NULL;
	timers->first = meld(timers->first, timer);
}

void til_timers_run(struct til_timers *timers, uint64_t now_ns)
{
	while (timers->first && timers->first->due_ns <= now_ns) {
		struct til_timer *timer = timers->first;

		til_timer_cancel(timers, timer);
		timer->fire(timer);
	}
}

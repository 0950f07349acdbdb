/* One-shot timers in an intrusive pairing heap: setting one allocates nothing and cannot fail. */
#ifndef TIL_CORE_TIMER_H
#define TIL_CORE_TIMER_H

#include <tillite/base.h>

#define til_container_of(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

struct til_timer;

/* The timer is no longer set when this runs. It may set, cancel or free any timer, its own too. */
typedef void til_timer_fn(struct til_timer *timer);

/* Embed it in its owner, zeroed but for @fire. */
struct til_timer {
	til_timer_fn *fire;
	uint64_t due_ns;
	bool is_set;
	struct til_timer *child, *next, *previous;
};

/* Zeros are an empty set. */
struct til_timers {
	struct til_timer *first;
};

/* Set @timer, or move it. A time that has passed means the next til_timers_run(). */
void til_timer_set(struct til_timers *timers, struct til_timer *timer, uint64_t due_ns);
/* Does nothing to a timer that is not set. */
void til_timer_cancel(struct til_timers *timers, struct til_timer *timer);
void til_timers_run(struct til_timers *timers, uint64_t now_ns);

static inline uint64_t til_timers_next(const struct til_timers *timers)
{
	return timers->first ? timers->first->due_ns : TIL_NEVER;
}

/* Set @timer, or move it earlier but never later. It may so fire early, and its owner must check its own deadlines. */
static inline void til_timer_no_later(struct til_timers *timers, struct til_timer *timer, uint64_t due_ns)
{
	if (!timer->is_set || due_ns < timer->due_ns)
		til_timer_set(timers, timer, due_ns);
}

#endif

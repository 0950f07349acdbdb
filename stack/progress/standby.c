#include "progress/standby.h"

/* Shorter intervals finish abandoned work sooner, and preempt the application more often. */
#define SHORTEST_INTERVAL_NS UINT64_C(100000)
/* A sleep up to this long is not worth a system call to end it. */
#define SHORT_INTERVAL_NS UINT64_C(1600000)
#define INTERVAL_GROWTH 4

void standby_request(struct standby *standby)
{
	if (atomic_load_explicit(&standby->state, memory_order_relaxed) < STANDBY_REQUESTED &&
	    atomic_exchange(&standby->state, STANDBY_REQUESTED) == STANDBY_LONG_SLEEP)
		futex_signal(&standby->wakeups, INT_MAX);
}

void standby_demand(struct standby *standby)
{
	if (atomic_exchange(&standby->state, STANDBY_URGENT) != STANDBY_URGENT)
		futex_signal(&standby->wakeups, INT_MAX);
}

void standby_begin(struct standby *standby)
{
	standby->interval_ns = til_max(standby->first_interval_ns, SHORTEST_INTERVAL_NS);
	standby->is_first_check = true;
}

bool standby_sleep(struct standby *standby, unsigned wakeups, bool briefly)
{
	enum standby_state state = standby->state;
	uint64_t sleep_ns;

	do {
		if (state == STANDBY_URGENT)
			standby->interval_ns = SHORTEST_INTERVAL_NS;
		else if (state == STANDBY_REQUESTED)
			standby->interval_ns = til_min(standby->interval_ns, SHORT_INTERVAL_NS);
		sleep_ns = briefly ? SHORTEST_INTERVAL_NS : standby->interval_ns;
	} while (!atomic_compare_exchange_weak(
	        &standby->state, &state, sleep_ns > SHORT_INTERVAL_NS ? STANDBY_LONG_SLEEP : STANDBY_SHORT_SLEEP));
	futex_wait(&standby->wakeups, wakeups, sleep_ns);
	if (wakeups == standby->wakeups)
		return true;
	standby_begin(standby);
	return false;
}

void standby_back_off(struct standby *standby, uint64_t longest_interval_ns)
{
	standby->interval_ns = til_min(standby->interval_ns * INTERVAL_GROWTH, longest_interval_ns);
	if (standby->is_first_check)
		standby->first_interval_ns = til_min(standby->interval_ns, SHORT_INTERVAL_NS);
	standby->is_first_check = false;
}

void standby_found_work(struct standby *standby)
{
	standby->found_nothing = false;
	standby->first_interval_ns = SHORTEST_INTERVAL_NS;
}

void standby_review_turn(struct standby *standby, bool had_work)
{
	uint64_t first_ns = til_max(standby->first_interval_ns, SHORTEST_INTERVAL_NS);

	standby->found_nothing = !had_work;
	if (!had_work)
		standby->first_interval_ns = til_min(first_ns * INTERVAL_GROWTH, SHORT_INTERVAL_NS);
}

bool standby_can_wait(const struct standby *standby)
{
	return standby->found_nothing && standby->interval_ns <= SHORT_INTERVAL_NS;
}

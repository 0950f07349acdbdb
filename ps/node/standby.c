#include "node/standby.h"

#define SHORTEST_NAP_NS UINT64_C(100000)
#define HURRIED_NAP_NS UINT64_C(1600000)
#define NAP_GROWTH 4

void ps_standby_press(struct ps_standby *standby)
{
	if (!atomic_exchange(&standby->pressed, true))
		ps_futex_signal(&standby->nudges);
}

void ps_standby_begin(struct ps_standby *standby)
{
	standby->nap_ns = til_max(standby->first_nap_ns, SHORTEST_NAP_NS);
	standby->is_first_nap = true;
}

bool ps_standby_nap(struct ps_standby *standby, unsigned nudges, bool briefly)
{
	uint64_t nap_ns;

	if (atomic_exchange(&standby->pressed, false))
		standby->nap_ns = SHORTEST_NAP_NS;
	/* Whoever still saw `hurried` had set `wanted` first. */
	standby->hurried = false;
	if (atomic_exchange(&standby->wanted, false))
		standby->nap_ns = til_min(standby->nap_ns, HURRIED_NAP_NS);
	nap_ns = briefly ? SHORTEST_NAP_NS : standby->nap_ns;
	if (nap_ns <= HURRIED_NAP_NS)
		standby->hurried = true;
	ps_futex_wait(&standby->nudges, nudges, nap_ns);
	if (nudges == standby->nudges)
		return true;
	ps_standby_begin(standby);
	return false;
}

void ps_standby_was_not_needed(struct ps_standby *standby, uint64_t longest_nap_ns)
{
	standby->nap_ns = til_min(standby->nap_ns * NAP_GROWTH, longest_nap_ns);
	if (standby->is_first_nap)
		standby->first_nap_ns = til_min(standby->nap_ns, HURRIED_NAP_NS);
	standby->is_first_nap = false;
}

void ps_standby_was_needed(struct ps_standby *standby)
{
	standby->first_nap_ns = SHORTEST_NAP_NS;
}

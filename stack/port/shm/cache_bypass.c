#include "port/shm/cache_bypass.h"

enum {
	FIRST_TRIAL = 4,
	BURSTS_BETWEEN_TRIALS = 128, /* Fewer would notice a move sooner, but send more bursts the slow way. */
	/* Bypassing must be this many times quicker, since it slows the receiver, which the sender cannot time. */
	GAIN_NEEDED = 2,
};

/* The cheaper of two bursts: an interrupt can make one look slow, but nothing makes one look quick. */
static uint64_t cost_of(const struct cache_bypass *bypass, bool on)
{
	return til_min(bypass->costs[on][0], bypass->costs[on][1]);
}

void cache_bypass_note(struct cache_bypass *bypass, uint64_t cycles, uint64_t bytes)
{
	uint64_t *costs = bypass->costs[bypass->on], cost = cycles * 1024 / bytes + 1;

	costs[1] = costs[0] ? costs[0] : cost;
	costs[0] = cost;

	bool pays = cost_of(bypass, true) && cost_of(bypass, false) > GAIN_NEEDED * cost_of(bypass, true);

	bypass->on = ++bypass->bursts % BURSTS_BETWEEN_TRIALS == FIRST_TRIAL ? !pays : pays;
}

#include "port/shm/cache_bypass.h"

#include <criterion/criterion.h>

enum {
	BURST_BYTES = 64 << 10,
	NEAR_CYCLES = 14000,
	FAR_CYCLES = 95000,
	BYPASSING_CYCLES = 12000,
};

/* Returns how many of the bursts went past the cache. */
static unsigned send_bursts(struct cache_bypass *bypass, unsigned count, uint64_t cached_cycles)
{
	unsigned bypassed = 0;

	while (count--) {
		bypassed += bypass->on;
		cache_bypass_note(bypass, bypass->on ? BYPASSING_CYCLES : cached_cycles, BURST_BYTES);
	}
	return bypassed;
}

Test(cache_bypass, it_follows_the_cores_as_they_move_apart_and_together)
{
	struct cache_bypass bypass = {0};

	cr_expect_eq(send_bursts(&bypass, 1280, NEAR_CYCLES), 10, "a slight gain is left, and only tried now and then");
	cr_expect_eq(send_bursts(&bypass, 1280, FAR_CYCLES), 1280 - 2 - 10, "two slow bursts turn it on");
	send_bursts(&bypass, 128, NEAR_CYCLES);
	cr_expect_eq(send_bursts(&bypass, 1280, NEAR_CYCLES), 10, "the next trial turns it off");
}

Test(cache_bypass, a_link_that_starts_far_finds_out_within_a_few_bursts)
{
	struct cache_bypass bypass = {0};

	cr_expect_eq(send_bursts(&bypass, 10, FAR_CYCLES), 6);
}

Test(cache_bypass, one_interrupted_burst_changes_nothing)
{
	struct cache_bypass bypass = {0};

	send_bursts(&bypass, 10, NEAR_CYCLES);
	send_bursts(&bypass, 1, (uint64_t)1000 * NEAR_CYCLES);
	cr_expect_eq(send_bursts(&bypass, 10, NEAR_CYCLES), 0);
}

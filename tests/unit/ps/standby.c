#include "node/standby.h"

#include <criterion/criterion.h>

#define US UINT64_C(1000)
#define LONGEST_NS (8000 * US)

static void look_in_vain(struct ps_standby *standby, int times)
{
	while (times--) {
		cr_assert(ps_standby_nap(standby, standby->nudges, false));
		ps_standby_was_not_needed(standby, LONGEST_NS);
	}
}

Test(standby, a_program_that_always_waits_at_once_is_looked_at_later_until_it_leaves_work_behind)
{
	struct ps_standby standby = {0};

	for (int request = 0; request < 3; request++) {
		ps_standby_begin(&standby);
		look_in_vain(&standby, 1);
	}
	ps_standby_begin(&standby);
	cr_expect_eq(standby.nap_ns, 1600 * US);
	ps_standby_was_needed(&standby);
	ps_standby_begin(&standby);
	cr_expect_eq(standby.nap_ns, 100 * US);
}

Test(standby, a_stream_of_large_requests_keeps_naps_short_without_a_system_call)
{
	struct ps_standby standby = {0};

	ps_standby_begin(&standby);
	look_in_vain(&standby, 1);
	for (int look = 0; look < 5; look++) {
		ps_standby_hurry(&standby);
		look_in_vain(&standby, 1);
		cr_expect(standby.hurried);
	}
	cr_expect_eq(standby.nudges, 0);
}

Test(standby, a_long_nap_is_cut_short_by_one_nudge)
{
	struct ps_standby standby = {0};

	ps_standby_begin(&standby);
	look_in_vain(&standby, 4);
	ps_standby_hurry(&standby);
	ps_standby_hurry(&standby);
	cr_expect_eq(standby.nudges, 1);
	cr_expect_not(ps_standby_nap(&standby, 0, false), "a nudge that comes before the nap ends it too");
	cr_expect_eq(standby.nap_ns, 400 * US);
}

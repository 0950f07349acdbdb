#include "progress/standby.h"

#include <criterion/criterion.h>

#define US UINT64_C(1000)
#define LONGEST_NS (8000 * US)

static void check_in_vain(struct standby *standby, int times)
{
	while (times--) {
		cr_assert(standby_sleep(standby, standby->wakeups, false));
		standby_back_off(standby, LONGEST_NS);
	}
}

Test(standby, a_program_that_always_waits_at_once_is_checked_later_until_it_leaves_work_behind)
{
	struct standby standby = {0};

	for (int request = 0; request < 3; request++) {
		standby_begin(&standby);
		check_in_vain(&standby, 1);
	}
	standby_begin(&standby);
	cr_expect_eq(standby.interval_ns, 1600 * US);
	standby_found_work(&standby);
	standby_begin(&standby);
	cr_expect_eq(standby.interval_ns, 100 * US);
}

Test(standby, a_stream_of_large_requests_keeps_sleeps_short_without_a_system_call)
{
	struct standby standby = {0};

	standby_begin(&standby);
	check_in_vain(&standby, 1);
	for (int check = 0; check < 5; check++) {
		standby_request(&standby);
		check_in_vain(&standby, 1);
		cr_expect_eq(standby.state, STANDBY_SHORT_SLEEP);
	}
	cr_expect_eq(standby.wakeups, 0);
}

Test(standby, a_long_sleep_is_ended_by_one_wakeup)
{
	struct standby standby = {0};

	standby_begin(&standby);
	check_in_vain(&standby, 4);
	standby_request(&standby);
	standby_request(&standby);
	cr_expect_eq(standby.wakeups, 1);
	cr_expect_not(standby_sleep(&standby, 0, false), "a wake-up that comes before the sleep ends it too");
	cr_expect_eq(standby.interval_ns, 400 * US);
}

Test(standby, a_demand_wakes_even_a_short_sleep_and_a_later_request_does_not_weaken_it)
{
	struct standby standby = {0};

	standby_begin(&standby);
	check_in_vain(&standby, 2);
	cr_assert_eq(standby.state, STANDBY_SHORT_SLEEP);
	standby_demand(&standby);
	standby_demand(&standby);
	standby_request(&standby);
	cr_expect_eq(standby.wakeups, 1);
	cr_expect(standby_sleep(&standby, standby.wakeups, false));
	cr_expect_eq(standby.interval_ns, 100 * US);
	cr_expect_eq(standby.state, STANDBY_SHORT_SLEEP);
}

Test(standby, a_turn_without_work_delays_the_next_until_work_is_found)
{
	struct standby standby = {0};

	standby_review_turn(&standby, false);
	standby_begin(&standby);
	cr_expect_eq(standby.interval_ns, 400 * US);
	cr_expect(standby_can_wait(&standby));
	check_in_vain(&standby, 2);
	cr_expect_not(standby_can_wait(&standby), "two long intervals would be too long");
	standby_found_work(&standby);
	standby_begin(&standby);
	cr_expect_eq(standby.interval_ns, 100 * US);
	cr_expect_not(standby_can_wait(&standby));
}

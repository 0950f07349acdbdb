/* The test's own thread plays the lcore, on one core with a background thread. */
#include "base/slices.h"

#include <criterion/criterion.h>
#include <sched.h>
#include <string.h>
#include <sys/resource.h>

static struct slices *slices;
static atomic_bool stopping;
static atomic_uint steps;
static atomic_int niceness;
static pthread_t thread;

static void *work(void *unused)
{
	til_background_begin("compaction");
	for (; !stopping; steps++)
		til_background_yield();
	niceness = getpriority(PRIO_PROCESS, 0);
	til_background_end();
	return unused;
}

static void confine_to_one_core(void)
{
	cpu_set_t one;

	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	cr_assert_eq(sched_setaffinity(0, sizeof(one), &one), 0);
	cr_assert_not_null(slices = slices_of_this_thread());
}

static void stop(void)
{
	stopping = true;
	pthread_join(thread, NULL);
	cr_expect_eq(slices->threads, 0);
}

TestSuite(slices, .init = confine_to_one_core, .timeout = 60);

Test(slices, a_thread_on_the_core_waits_for_each_slice_and_is_named)
{
	slices->polled = true;
	cr_assert_eq(til_thread_start(&thread, "worker", work, NULL), 0);
	for (unsigned named = 0; named < 20;) {
		while (!slices->waiting) {
			slices->polled = true;
			sched_yield();
		}
		const char *activity = slices_hand_out(slices, false);

		named += activity && !strcmp(activity, "compaction");
	}
	slices_leave(slices);
	stop();
	cr_expect_gt(slices->granted, 0);
	cr_expect_eq(niceness, (int)til_min(getpriority(PRIO_PROCESS, 0) + 30, 39) - 20);
}

Test(slices, a_thread_goes_on_alone_if_the_lcore_stops_polling)
{
	slices->polled = true;
	cr_assert_eq(til_thread_start(&thread, "worker", work, NULL), 0);
	while (!steps)
		sched_yield();
	cr_expect_not(slices->polled);
	stop();
}

Test(slices, a_thread_on_a_core_with_no_lcore_keeps_its_priority)
{
	cr_assert_eq(til_thread_start(&thread, "worker", work, NULL), 0);
	while (!steps)
		sched_yield();
	cr_expect_eq(slices->threads, 0);
	stop();
	cr_expect_eq(niceness, getpriority(PRIO_PROCESS, 0));
}

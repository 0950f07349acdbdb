#include "engine/engine.h"
#include "support.h"

#include <sched.h>
#include <unistd.h>

static struct til_engine *a, *b;
static struct til_lcore *waker, *sleeper;

static void connect_pair(void)
{
	a = open_engine(1, NULL);
	b = open_engine(1, NULL);
	waker = til_engine_lcore(a, 0);
	sleeper = til_engine_lcore(b, 0);
	reach(a, b);
	link_to(sleeper, a);
}

static void close_pair(void)
{
	til_engine_close(a);
	til_engine_close(b);
	unstage();
}

TestSuite(idle, .fini = close_pair);

static void *sleep_until_rung(void *unused)
{
	uint32_t ticket = doorbell_arm(sleeper->doorbell);

	doorbell_sleep(sleeper->doorbell, ticket, til_clock_ns() + 100 * PATIENCE_NS);
	return unused;
}

static pthread_t start_sleeping(void)
{
	pthread_t thread;

	pthread_create(&thread, NULL, sleep_until_rung, NULL);
	UNTIL(sleeper->doorbell->state & DOORBELL_ASLEEP, usleep(100));
	return thread;
}

Test(idle, a_frame_ends_a_sleep, .init = connect_pair, .timeout = 60)
{
	pthread_t thread = start_sleeping();

	send_numbered(waker, link_to(waker, b), 0, 1, 64);
	pthread_join(thread, NULL);
	cr_expect_not(doorbell_is_armed(sleeper->doorbell), "later frames make no system call");
}

Test(idle, room_on_a_full_link_ends_the_senders_sleep, .init = connect_pair, .timeout = 60)
{
	struct til_frame frame;

	link_to(waker, b);
	while (send_numbered(sleeper, link_to(sleeper, a), 0, 1, 64))
		continue;

	pthread_t thread = start_sleeping();

	til_raw_receive(waker, &frame, 1);
	til_raw_receive(waker, &frame, 1);
	pthread_join(thread, NULL);
	cr_expect(send_numbered(sleeper, link_to(sleeper, a), 0, 1, 64));
}

Test(idle, a_wake_or_a_frame_before_the_sleep_cancels_it, .init = connect_pair)
{
	til_lcore_sleep(sleeper, TIL_NEVER);
	til_lcore_wake(sleeper);
	til_lcore_sleep(sleeper, TIL_NEVER);
	send_numbered(waker, link_to(waker, b), 0, 1, 64);
	til_lcore_sleep(sleeper, TIL_NEVER);
	cr_expect_eq(sleeper->idle.sleeps, 0);
	til_lcore_sleep(sleeper, TIL_NEVER);
	cr_expect_eq(sleeper->idle.sleeps, 1, "with no news, it does sleep");
}

static unsigned count_passes_without_work(struct til_lcore *lcore, uint64_t duration_ns)
{
	struct til_idle idle = {0};
	unsigned passes = 0;

	for (uint64_t until = til_clock_ns() + duration_ns; til_clock_ns() < until; passes++)
		til_lcore_idle(lcore, &idle, til_lcore_receive(lcore) + til_lcore_transmit(lcore), until);
	return passes;
}

Test(idle, an_lcore_without_work_sleeps_long_and_seldom, .init = connect_pair)
{
	UNTIL(sleeper->idle.sleeps, count_passes_without_work(sleeper, SECOND_NS / 4));
	cr_expect_leq(sleeper->idle.sleeps, 5);
}

Test(idle, a_pinned_lcore_is_dedicated_and_neither_yields_nor_sleeps)
{
	char core[16];
	cpu_set_t now;
	int cpu = sched_getcpu();

	snprintf(core, sizeof(core), "%d", cpu);
	stage("devices/system/cpu/isolated", core);
	a = open_engine(2, NULL);

	struct til_lcore *first = til_engine_lcore(a, 0), *second = til_engine_lcore(a, 1);

	cr_expect_not(til_lcore_is_dedicated(first));
	cr_assert_eq(til_lcore_pin(first), 0, "%s", til_last_error());
	if (first->core.number < 0)
		cr_skip_test("another tillite process on this host holds core %d", cpu);
	sched_getaffinity(0, sizeof(now), &now);
	cr_expect(CPU_COUNT(&now) == 1 && CPU_ISSET(cpu, &now) && til_lcore_is_dedicated(first));
	count_passes_without_work(first, SECOND_NS / 100);
	cr_expect_eq(first->idle.yields + first->idle.sleeps, 0);
	cr_expect_eq(til_lcore_pin(second), 0);
	cr_expect_not(til_lcore_is_dedicated(second), "the only isolated core is taken");
}

Test(idle, the_policy_follows_the_cores_that_the_job_really_has)
{
	stage("fs/cgroup/cpu.max", "max 100000");

	struct til_settings *settings = settings_with(NULL);

	cr_expect_eq(idle_choose_policy(settings, 1), IDLE_SHARED);
	cr_expect_eq(idle_choose_policy(settings, CPU_SETSIZE + 1), IDLE_OVERSUBSCRIBED);
	stage("fs/cgroup/cpu.max", "50000 100000");
	cr_expect_eq(idle_choose_policy(settings, 1), IDLE_OVERSUBSCRIBED);
	til_settings_set(settings, "idle", "spin");
	cr_expect_eq(idle_choose_policy(settings, 1), IDLE_SPIN);
	til_settings_free(settings);
}

Test(idle, helper_threads_keep_off_the_lcores_cores)
{
	cpu_set_t callers, helpers;
	char core[16];
	int cpu = sched_getcpu();

	snprintf(core, sizeof(core), "%d", cpu);
	a = open_engine(1, SETTINGS("cores", core));
	sched_getaffinity(0, sizeof(callers), &callers);
	cr_expect(CPU_ISSET(cpu, &callers), "the caller's own affinity is restored");
	if (CPU_COUNT(&callers) < 2)
		cr_skip_test("this machine has only one core");
	pthread_getaffinity_np(a->control.thread, sizeof(helpers), &helpers);
	cr_expect_not(CPU_ISSET(cpu, &helpers));
}

Test(idle, a_core_that_does_not_exist_is_refused_by_name)
{
	a = open_engine(1, SETTINGS("cores", "1023"));
	cr_expect_eq(til_lcore_pin(til_engine_lcore(a, 0)), -EINVAL);
	EXPECT_ERROR_HAS("core 1023");
}

Test(idle, the_loops_clock_follows_the_monotonic_one, .init = connect_pair)
{
	enum {
		TOLERANCE_NS = 20000
	};
	uint64_t previous = 0;

	for (uint64_t before = til_clock_ns(), end = before + SECOND_NS / 20; before < end; before = til_clock_ns()) {
		til_lcore_receive(sleeper);

		uint64_t now = til_lcore_now(sleeper);

		if (now < previous || now + TOLERANCE_NS < before || now > til_clock_ns() + TOLERANCE_NS)
			cr_assert_fail("the loop's clock is %lld ns ahead", (long long)(now - before));
		previous = now;
	}
	cr_expect_neq(sleeper->clock.ns_per_cycle, 0, "it has come to rely on the cycle counter");
}

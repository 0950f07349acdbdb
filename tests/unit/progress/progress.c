/* The lock, the waiters and the progress thread, on a device that completes one posted request in each pass. */
#include <criterion/criterion.h>
#include <errno.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <string.h>
#include <tillite/progress.h>
#include <time.h>
#include <unistd.h>

#define MS UINT64_C(1000000)
#define THREADS 4
#define REQUESTS 2000

static struct til_progress *progress;
static sem_t doorbell;
/* Only the lock protects these. */
static unsigned posted, completed;
static pthread_t completed_by;

static unsigned poll_device(void *context, uint64_t *now_ns)
{
	(void)context;
	*now_ns = til_clock_ns();
	if (completed == posted)
		return 0;
	completed++;
	completed_by = pthread_self();
	til_progress_wake(progress, TIL_WAKE_WAITERS);
	return 1;
}

static uint64_t no_deadline(void *context)
{
	(void)context;
	return TIL_NEVER;
}

static bool has_requests(void *context)
{
	(void)context;
	return completed < posted;
}

static void sleep_on_doorbell(void *bell, uint64_t timeout_ns)
{
	struct timespec until;

	clock_gettime(CLOCK_REALTIME, &until);
	timeout_ns += (uint64_t)until.tv_nsec;
	until = (struct timespec){until.tv_sec + (time_t)(timeout_ns / (1000 * MS)), (long)(timeout_ns % (1000 * MS))};
	sem_timedwait(bell, &until);
}

static void ring_doorbell(void *bell)
{
	sem_post(bell);
}

/* It takes the lock, so it would hang if it were called with the lock held. */
static bool is_true_without_the_lock(void *context)
{
	(void)context;
	til_progress_lock(progress);
	til_progress_unlock(progress);
	return true;
}

static const struct til_progress_options options = {
        .size = sizeof(options),
        .context = &doorbell,
        .poll = poll_device,
        .next_deadline = no_deadline,
        .is_streaming = has_requests,
        .sleep = sleep_on_doorbell,
        .wake = ring_doorbell,
        .interrupted = is_true_without_the_lock,
};

static void start(void)
{
	sem_init(&doorbell, 0, 0);
	cr_assert_eq(til_progress_start(&options, &progress), 0, "%s", til_last_error());
}

static void stop(void)
{
	til_progress_stop(progress);
	til_progress_free(progress);
}

TestSuite(progress, .init = start, .fini = stop, .timeout = 60);

static bool has_completed(void *request)
{
	return completed >= *(unsigned *)request;
}

static int wait_for(unsigned request, uint64_t timeout_ns, bool interruptible)
{
	return til_progress_wait(progress, &(struct til_wait){has_completed, &request, timeout_ns, interruptible});
}

/* Let other threads have the lock until every request is complete. This thread makes no pass. */
static void stay_away_until_complete(void)
{
	while (completed < posted) {
		til_progress_unlock(progress);
		usleep(1000);
		til_progress_lock(progress);
	}
}

Test(progress, a_waiting_thread_polls_for_itself_and_puts_the_progress_thread_on_standby)
{
	til_progress_lock(progress);
	cr_expect_not(til_progress_is_unattended(progress), "the progress thread polls at first");
	cr_expect_eq(wait_for(++posted, TIL_NEVER, false), 0);
	cr_expect(pthread_equal(completed_by, pthread_self()));
	cr_expect(til_progress_is_unattended(progress));
	til_progress_unlock(progress);
}

Test(progress, the_progress_thread_finishes_what_is_handed_off_at_any_urgency)
{
	til_progress_lock(progress);
	for (enum til_handoff urgency = TIL_HANDOFF_LAZY; urgency <= TIL_HANDOFF_URGENT; urgency++) {
		for (int from_standby = 0; from_standby < 2; from_standby++) {
			if (from_standby)
				cr_expect_eq(til_progress_poll(progress), 0);
			posted += 3;
			til_progress_hand_off(progress, urgency);
			stay_away_until_complete();
			cr_expect_not(pthread_equal(completed_by, pthread_self()));
		}
	}
	til_progress_unlock(progress);
}

static atomic_bool is_asleep;

static void sleep_until_rung(void *bell, uint64_t timeout_ns)
{
	(void)timeout_ns;
	is_asleep = true;
	sem_wait(bell);
	is_asleep = false;
}

Test(progress, a_hand_off_reaches_a_progress_thread_that_was_put_on_standby_in_its_sleep)
{
	struct til_progress_options patient = options;

	patient.sleep = sleep_until_rung;
	for (enum til_handoff urgency = TIL_HANDOFF_LAZY; urgency <= TIL_HANDOFF_URGENT; urgency++) {
		stop();
		sem_init(&doorbell, 0, 0);
		cr_assert_eq(til_progress_start(&patient, &progress), 0);
		while (!is_asleep)
			usleep(1000);
		til_progress_lock(progress);
		cr_expect_eq(til_progress_poll(progress), 0);
		posted++;
		til_progress_hand_off(progress, urgency);
		stay_away_until_complete();
		til_progress_unlock(progress);
	}
}

Test(progress, a_wait_ends_at_its_timeout_and_only_an_interruptible_one_is_interrupted)
{
	uint64_t began_ns = til_clock_ns();

	til_progress_lock(progress);
	cr_expect_eq(wait_for(1, 120 * MS, false), -EAGAIN);
	cr_expect_geq(til_clock_ns() - began_ns, 120 * MS);
	cr_expect_eq(wait_for(1, TIL_NEVER, true), -EINTR);
	cr_expect_eq(wait_for(++posted, 0, false), 0, "a timeout of 0 allows one pass");
	til_progress_unlock(progress);
}

Test(progress, an_unlocked_condition_may_take_the_lock)
{
	struct til_wait wait = {is_true_without_the_lock, .timeout_ns = TIL_NEVER, .unlocked = true};

	til_progress_lock(progress);
	cr_expect_eq(til_progress_wait(progress, &wait), 0);
	til_progress_unlock(progress);
}

/* Each thread posts the request that the next one waits for, so the others lead or follow meanwhile. */
static void *take_part_in_relay(void *first)
{
	static atomic_int failures;

	til_progress_lock(progress);
	for (unsigned request = *(unsigned *)first; request < REQUESTS; request += THREADS) {
		failures += wait_for(request, TIL_NEVER, false) || posted++ != request;
		til_progress_hand_off(progress, TIL_HANDOFF_URGENT);
	}
	til_progress_unlock(progress);
	return failures ? first : NULL;
}

Test(progress, leaders_and_followers_each_return_when_their_own_condition_holds)
{
	pthread_t threads[THREADS];
	unsigned firsts[THREADS];
	void *failed;

	for (unsigned i = 0; i < THREADS; i++) {
		firsts[i] = i;
		cr_assert_eq(pthread_create(&threads[i], NULL, take_part_in_relay, &firsts[i]), 0);
	}
	for (unsigned i = 0; i < THREADS; i++) {
		pthread_join(threads[i], &failed);
		cr_expect_null(failed);
	}
	til_progress_lock(progress);
	stay_away_until_complete();
	cr_expect_eq(completed, REQUESTS);
	til_progress_unlock(progress);
}

Test(progress, a_device_with_no_way_to_sleep_is_refused)
{
	struct til_progress_options incomplete = options;
	struct til_progress *refused = progress;

	incomplete.sleep = NULL;
	cr_expect_eq(til_progress_start(&incomplete, &refused), -EINVAL);
	cr_expect_null(refused);
	cr_expect(strstr(til_last_error(), "sleep and wake"), "%s", til_last_error());
}

Test(progress, without_a_thread_the_owner_is_woken_to_make_the_pass)
{
	struct til_progress_options threadless = options;
	struct til_progress *own;
	sem_t bell;

	sem_init(&bell, 0, 0);
	threadless.context = &bell;
	threadless.has_no_thread = true;
	cr_assert_eq(til_progress_start(&threadless, &own), 0);
	til_progress_lock(own);
	til_progress_hand_off(own, TIL_HANDOFF_LAZY);
	cr_expect_eq(sem_trywait(&bell), 0);
	til_progress_wake(own, TIL_WAKE_ALL);
	cr_expect_eq(sem_trywait(&bell), 0);
	til_progress_unlock(own);
	til_progress_stop(own);
	til_progress_free(own);
}

/* The loop's lock, the leader and followers among waiting threads, and the progress thread. */
#include "base/relaxed.h"
#include "host/cpu.h"
#include "progress/standby.h"
#include <assert.h>
#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <tillite/progress.h>

#define US UINT64_C(1000)
#define MS UINT64_C(1000000)

/* The longest that abandoned work waits for the progress thread. Each check may preempt the application. */
#define LONGEST_STANDBY_NS (8 * MS)
/* The same for an application that only ever spins, and so wants a short tail latency above all. */
#define SPINNING_STANDBY_NS (64 * MS)
#define INTERRUPT_CHECK_NS (50 * MS)
/* How long the progress thread spins without work, on a core that the application may want. */
#define THREAD_SPIN_NS (20 * US)
/* How long any thread spins without work on a device that has no lcore, and so no idle policy. */
#define DEVICE_SPIN_NS (100 * US)
/* After a wait this long, a loop that serves peers probably has more to send them. */
#define LONG_WAIT_NS (30 * US)
/* The most that sending it may delay the waiter's return. */
#define LONGEST_DRAIN_NS (200 * US)

/* A thread that wants the lock spins, then yields in case the holder shares its core, then sleeps. */
#define LOCK_SPINS 200
#define LOCK_YIELDS 100
#define LOCK_SLEEP_US 50
/* How often a polling thread yields to threads that want the lock, before it competes with them. */
#define FAIRNESS_YIELDS 4

struct til_progress {
	_Alignas(64) atomic_bool locked;
	atomic_bool thread_is_idle; /* The progress thread is between two passes, and may be asleep. */
	atomic_uint contenders;     /* Threads that wait for the lock. */

	/* Written with the lock held. The progress thread reads the atomic ones without it. */
	atomic_bool has_leader; /* A waiting thread is between two passes. */
	atomic_bool on_standby;
	atomic_bool stopping;
	atomic_bool has_left_work; /* The application may have left a stream or answers unfinished. */
	bool thread_is_in_pass;
	atomic_uint application_passes;
	atomic_uint follower_wakeups; /* The futex that followers sleep on. */
	unsigned followers;
	uint64_t now_ns; /* At the latest pass. */

	struct til_progress_options options;
	struct standby standby;
	pthread_t thread;
};

static void back_off(unsigned attempt)
{
	if (attempt > LOCK_SPINS + LOCK_YIELDS)
		usleep(LOCK_SLEEP_US);
	else if (attempt > LOCK_SPINS)
		sched_yield();
	else
		cpu_relax();
}

__attribute__((noinline)) static void lock_contended(struct til_progress *progress)
{
	unsigned attempt = 0;

	progress->contenders++;
	do {
		while (PEEK(progress->locked))
			back_off(attempt++);
	} while (atomic_exchange_explicit(&progress->locked, true, memory_order_acquire));
	progress->contenders--;
}

static inline void lock(struct til_progress *progress)
{
	if (atomic_exchange_explicit(&progress->locked, true, memory_order_acquire))
		lock_contended(progress);
}

static inline void unlock(struct til_progress *progress)
{
	assert(PEEK(progress->locked));
	atomic_store_explicit(&progress->locked, false, memory_order_release);
}

/* The exported functions are not inlined in a shared library, so this file calls the two above. */
void til_progress_lock(struct til_progress *progress)
{
	lock(progress);
}

void til_progress_unlock(struct til_progress *progress)
{
	unlock(progress);
}

/* A polling thread would otherwise take the lock straight back, and starve everyone else. */
static inline void lock_after_others(struct til_progress *progress)
{
	for (unsigned attempt = 0; PEEK(progress->contenders) && attempt < LOCK_SPINS + FAIRNESS_YIELDS; attempt++)
		back_off(attempt);
	lock(progress);
}

static void wake_device(struct til_progress *progress)
{
	if (progress->options.lcore)
		til_lcore_wake(progress->options.lcore);
	else
		progress->options.wake(progress->options.context);
}

static inline void wake_followers(struct til_progress *progress)
{
	if (progress->followers)
		futex_signal(&progress->follower_wakeups, INT_MAX);
}

void til_progress_wake(struct til_progress *progress, enum til_wake whom)
{
	assert(PEEK(progress->locked));
	if (whom != TIL_WAKE_LEADER)
		wake_followers(progress);
	if (PEEK(progress->has_leader) || (whom == TIL_WAKE_ALL && progress->thread_is_idle))
		wake_device(progress);
}

bool til_progress_is_unattended(const struct til_progress *progress)
{
	return PEEK(progress->on_standby) && !PEEK(progress->has_leader);
}

/* If the progress thread was put on standby while it slept on the device, it sleeps on there until it is woken. */
static inline void bring_to_standby(struct til_progress *progress)
{
	if (PEEK(progress->thread_is_idle))
		wake_device(progress);
}

void til_progress_hand_off(struct til_progress *progress, enum til_handoff urgency)
{
	assert(PEEK(progress->locked));
	if (urgency != TIL_HANDOFF_LAZY)
		POKE(progress->has_left_work, true);
	if (!PEEK(progress->on_standby) || PEEK(progress->has_leader)) {
		/* Keep the thread on standby: more transfers often follow, and it may share the caller's core. */
		if (urgency == TIL_HANDOFF_STREAM && !progress->thread_is_in_pass)
			progress->on_standby = true;
		wake_device(progress);
		return;
	}
	bring_to_standby(progress);
	if (urgency == TIL_HANDOFF_STREAM)
		standby_request(&progress->standby);
	else if (urgency == TIL_HANDOFF_URGENT)
		standby_demand(&progress->standby);
}

/* Spin, yield or sleep after a pass. The lock is not held. */
static inline void idle_after_pass(const struct til_progress_options *options, struct til_idle *idle, unsigned work,
                                   uint64_t until_ns)
{
	if (options->lcore) {
		til_lcore_idle(options->lcore, idle, work, until_ns);
		return;
	}

	uint64_t now = til_clock_ns(), *last_work_ns = &idle->state[0];

	if (work || !*last_work_ns)
		*last_work_ns = now;
	else if (now - *last_work_ns > DEVICE_SPIN_NS && until_ns > now)
		options->sleep(options->context, til_min(until_ns - now, INTERRUPT_CHECK_NS));
}

static inline unsigned make_pass(struct til_progress *progress)
{
	unsigned work = progress->options.poll(progress->options.context, &progress->now_ns);

	if (progress->options.lcore)
		til_lcore_end_pass(progress->options.lcore, work);
	return work;
}

static inline unsigned application_pass(struct til_progress *progress)
{
	assert(PEEK(progress->locked));
	POKE(progress->on_standby, true);
	POKE(progress->application_passes, PEEK(progress->application_passes) + 1);
	return make_pass(progress);
}

unsigned til_progress_poll(struct til_progress *progress)
{
	return application_pass(progress);
}

static inline bool is_ready_locked(const struct til_wait *wait)
{
	return !wait->unlocked && wait->ready(wait->context);
}

static inline bool is_ready_unlocked(const struct til_wait *wait)
{
	return wait->unlocked && wait->ready(wait->context);
}

/* This and lead() spend the time between two passes. They return whether an unlocked condition was found true. */
static bool follow(struct til_progress *progress, const struct til_wait *wait, uint64_t timeout_ns)
{
	unsigned seen = progress->follower_wakeups;
	bool ready;

	progress->followers++;
	unlock(progress);
	ready = is_ready_unlocked(wait);
	if (!ready)
		futex_wait(&progress->follower_wakeups, seen, timeout_ns);
	lock(progress);
	progress->followers--;
	return ready;
}

static inline bool lead(struct til_progress *progress, const struct til_wait *wait, struct til_idle *idle,
                        unsigned work, uint64_t until_ns)
{
	bool ready;

	until_ns = til_min(until_ns, progress->options.next_deadline(progress->options.context));
	POKE(progress->has_leader, true);
	unlock(progress);
	ready = is_ready_unlocked(wait);
	if (!ready)
		idle_after_pass(&progress->options, idle, work, until_ns);
	lock_after_others(progress);
	POKE(progress->has_leader, false);
	return ready;
}

static bool is_interrupted(struct til_progress *progress)
{
	bool interrupted;

	/* The check may block, so a follower must be able to take over. */
	wake_followers(progress);
	unlock(progress);
	interrupted = progress->options.interrupted(progress->options.interrupted_context);
	lock(progress);
	return interrupted;
}

/* Peers wait for the rest of their answers, which are quicker sent now than left to the progress thread. */
static void drain_answers(struct til_progress *progress, uint64_t end_ns)
{
	end_ns = til_min(end_ns, progress->now_ns + LONGEST_DRAIN_NS);
	while (progress->options.is_answering(progress->options.context) && progress->now_ns < end_ns &&
	       !PEEK(progress->has_leader) && application_pass(progress))
		;
}

int til_progress_wait(struct til_progress *progress, const struct til_wait *wait)
{
	const struct til_progress_options *options = &progress->options;
	uint64_t began_ns = 0, end_ns = 0, check_ns = 0;
	struct til_idle idle = {0};
	int status = 0;

	for (bool ready = is_ready_locked(wait); !ready;) {
		unsigned work = application_pass(progress);
		uint64_t now = progress->now_ns;

		if (!began_ns) {
			began_ns = now;
			end_ns = now + til_min(wait->timeout_ns, TIL_NEVER - now);
			check_ns = now + INTERRUPT_CHECK_NS;
		}
		if (is_ready_locked(wait))
			break;
		if (now >= check_ns) {
			/* A check this late means that the process was suspended, which does not count as waiting. */
			if (now - check_ns > INTERRUPT_CHECK_NS)
				end_ns += til_min(now - check_ns, TIL_NEVER - end_ns);
			check_ns = now + INTERRUPT_CHECK_NS;
			if (wait->interruptible && options->interrupted && is_interrupted(progress)) {
				status = til_fail(-EINTR, "the wait was interrupted");
				break;
			}
			continue;
		}
		if (PEEK(progress->has_leader))
			ready = follow(progress, wait, til_min(end_ns, check_ns) - til_min(now, end_ns));
		else
			ready = lead(progress, wait, &idle, work, til_min(end_ns, check_ns));
		ready = ready || is_ready_locked(wait);
		if (!ready && now >= end_ns) {
			status = -EAGAIN;
			break;
		}
	}

	bool served_long = options->is_answering && began_ns && progress->now_ns - began_ns > LONG_WAIT_NS;

	if (served_long && !options->dedicated && !status)
		drain_answers(progress, end_ns);
	if (progress->followers && !PEEK(progress->has_leader))
		wake_followers(progress);
	if ((served_long || (began_ns && options->is_streaming(options->context))) && PEEK(progress->on_standby)) {
		POKE(progress->has_left_work, options->is_streaming(options->context) || !served_long ||
		                                      options->is_answering(options->context));
		bring_to_standby(progress);
		standby_request(&progress->standby);
	}
	return status;
}

/* Returns once the application has made no pass for a whole interval. The lock is not held. */
static void stand_by(struct til_progress *progress)
{
	const struct til_progress_options *options = &progress->options;
	/* A loop that serves peers must not keep them waiting, however its application polls. */
	bool spins = !options->is_answering && options->lcore && til_lcore_is_dedicated(options->lcore);
	struct standby *standby = &progress->standby;

	standby_begin(standby);
	for (bool recheck = false;;) {
		unsigned passes = PEEK(progress->application_passes), wakeups = standby->wakeups;

		if (progress->stopping)
			return;
		if (!standby_sleep(standby, wakeups, recheck)) {
			recheck = false;
			continue;
		}
		if (!PEEK(progress->has_leader) && passes == PEEK(progress->application_passes))
			return;
		/* The application polled during the sleep. If it is not polling now, it may just have stopped. */
		recheck = !recheck && !PEEK(progress->has_leader) && !PEEK(progress->locked) &&
		          (PEEK(progress->has_left_work) || !standby_can_wait(standby));
		if (!recheck)
			standby_back_off(standby, spins ? SPINNING_STANDBY_NS : LONGEST_STANDBY_NS);
	}
}

/*
 * Take the lock once it is the progress thread's job to poll, and return whether it was on standby until then.
 * On standby it does not ask for the lock, because by waking it may have preempted the holder.
 */
static bool lock_when_needed(struct til_progress *progress)
{
	for (bool stood_by = false;; stood_by = true) {
		bool stands_by = progress->on_standby;

		if (stands_by)
			stand_by(progress);
		lock_after_others(progress);
		if (stands_by)
			progress->on_standby = PEEK(progress->has_leader);
		if (!progress->on_standby || progress->stopping)
			return stood_by || stands_by;
		unlock(progress);
	}
}

static void *run_progress_thread(void *context)
{
	struct til_progress *progress = context;
	const struct til_progress_options *options = &progress->options;
	struct til_idle idle = {0};
	uint64_t worked_ns = 0, took_over_ns = 0;

	if (options->dedicated && options->lcore && til_lcore_pin(options->lcore))
		til_log(TIL_LOG_WARNING, "%s", til_last_error());
	for (bool took_over = lock_when_needed(progress); !progress->stopping; took_over = lock_when_needed(progress)) {
		bool was_streaming = took_over && options->is_streaming(options->context);
		unsigned work;

		progress->thread_is_in_pass = true;
		work = make_pass(progress);
		progress->thread_is_in_pass = false;
		if (took_over) {
			standby_review_turn(&progress->standby, worked_ns >= took_over_ns);
			took_over_ns = progress->now_ns;
			idle = (struct til_idle){0};
		}
		if (was_streaming || (took_over && work))
			standby_found_work(&progress->standby);
		if (work)
			worked_ns = progress->now_ns;

		uint64_t until_ns = options->next_deadline(options->context);
		/* Beside a computing application it never spins for long, whatever the idle policy. */
		bool sleeps = !options->dedicated && options->lcore && progress->now_ns - worked_ns > THREAD_SPIN_NS;

		POKE(progress->thread_is_idle, true);
		unlock(progress);
		if (sleeps)
			til_lcore_sleep(options->lcore, until_ns);
		else
			idle_after_pass(options, &idle, work, until_ns);
		POKE(progress->thread_is_idle, false);
	}
	unlock(progress);
	return NULL;
}

int til_progress_start(const struct til_progress_options *given, struct til_progress **progress)
{
	struct til_progress_options options;
	int status = til_options_copy(&options, sizeof(options), given, "til_progress_options");

	*progress = NULL;
	if (status)
		return status;
	if (!options.poll || !options.next_deadline || !options.is_streaming ||
	    (!options.lcore && (!options.sleep || !options.wake)))
		return til_fail(-EINVAL, "a progress thread needs poll, next_deadline, is_streaming, and an lcore or "
		                         "sleep and wake");
	*progress = aligned_alloc(_Alignof(struct til_progress), sizeof(**progress));
	if (!*progress)
		return til_fail(-ENOMEM, "out of memory");
	**progress = (struct til_progress){.thread_is_idle = options.has_no_thread, .options = options};
	if (options.has_no_thread)
		return 0;
	status = til_thread_start(&(*progress)->thread, "til-loop", run_progress_thread, *progress);
	if (status) {
		free(*progress);
		*progress = NULL;
	}
	return status;
}

void til_progress_stop(struct til_progress *progress)
{
	if (!progress)
		return;
	lock(progress);
	assert(!progress->stopping);
	progress->stopping = true;
	wake_device(progress);
	unlock(progress);
	futex_signal(&progress->standby.wakeups, INT_MAX);
	if (!progress->options.has_no_thread)
		pthread_join(progress->thread, NULL);
}

void til_progress_free(struct til_progress *progress)
{
	assert(!progress || progress->stopping);
	free(progress);
}

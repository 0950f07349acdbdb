/*
 * During a slice the lcore sleeps, and between slices the background thread does, so the kernel has nothing to decide.
 * A step that cannot be divided, such as a hugepage fault, outlasts its slice. The lcore's sleep then times out, and it
 * preempts the thread, whose priority is lower.
 */
#include "base/slices.h"
#include "base/futex.h"
#include "base/relaxed.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
	/* A slice lasts as long as the lcore ran before it, within these. Longer ones switch less, and delay more. */
	SHORTEST_SLICE_NS = 50000,
	LONGEST_SLICE_NS = 100000,
	URGENT_FACTOR = 3,          /* How many times longer it is for work that the lcore is about to need. */
	OVERRUN_NS = 25000,         /* How long after a slice's end the lcore takes the core back by force. */
	LONGEST_PAUSE_NS = 1000000, /* Between slices offered to threads that are blocked. */
	LONGEST_WAIT_NS = 50000000, /* For a slice. After that, the lcore is taken to have stopped polling. */
	BACKGROUND_NICE = 10,       /* Low enough to be preempted, and high enough not to starve beside other work. */
	KERNEL_SLICE_NS = 4000000,  /* From Linux 6.12, a waking thread preempts one that asked for a longer slice. */
};

static struct slices cores[CPU_SETSIZE];
_Thread_local const char *pass_activity;

static _Thread_local struct {
	const char *activity;  /* NULL outside background work. */
	struct slices *slices; /* Where it is counted in @threads, or NULL. */
	uint64_t ends_ns;
	clockid_t clock;
	bool is_demoted;
	bool is_urgent;
} self;

static struct slices *current_core(void)
{
	int cpu = sched_getcpu();

	return cpu >= 0 && cpu < CPU_SETSIZE ? &cores[cpu] : NULL;
}

struct slices *slices_of_this_thread(void)
{
	cpu_set_t allowed;

	return !sched_getaffinity(0, sizeof(allowed), &allowed) && CPU_COUNT(&allowed) == 1 ? current_core() : NULL;
}

/* The lcore's side */

/* 0 if the thread has ended. */
static uint64_t cpu_time_ns(clockid_t clock)
{
	struct timespec time = {0};

	clock_gettime(clock, &time);
	return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

const char *slices_hand_out(struct slices *slices, bool has_work)
{
	static _Thread_local bool has_exact_timers;
	uint64_t now = til_clock_ns(), ran_ns = now - til_min(now, PEEK(slices->ends_ns));
	uint64_t length_ns = til_min(til_max(ran_ns, SHORTEST_SLICE_NS), LONGEST_SLICE_NS);
	bool is_awaited = slices->waiting, is_wanted = is_awaited || PEEK(slices->expected);

	if (PEEK(slices->urgent_threads))
		length_ns =
		        til_min(til_max(URGENT_FACTOR * ran_ns, SHORTEST_SLICE_NS), URGENT_FACTOR * LONGEST_SLICE_NS);
	if ((has_work && ran_ns < SHORTEST_SLICE_NS) || (!is_wanted && ran_ns < PEEK(slices->pause_ns)))
		return NULL;
	if (slices != current_core()) {
		slices_leave(slices); /* A thread on another core is polling for now. */
		return NULL;
	}
	POKE(slices->expected, false);
	if (!has_exact_timers)
		prctl(PR_SET_TIMERSLACK, 1ul);
	has_exact_timers = true;

	clockid_t holder = PEEK(slices->holder_clock);
	uint64_t used_ns = is_awaited ? 0 : cpu_time_ns(holder);
	unsigned returned = slices->returned;

	POKE(slices->ends_ns, now + length_ns);
	if (is_awaited)
		futex_signal(&slices->granted, 1);
	if (returned == slices->returned)
		futex_wait(&slices->returned, returned, length_ns + OVERRUN_NS);

	bool is_blocked = !is_wanted && returned == slices->returned && cpu_time_ns(holder) == used_ns;

	POKE(slices->pause_ns, is_blocked ? til_min(2 * PEEK(slices->pause_ns) + length_ns, LONGEST_PAUSE_NS) : 0);
	POKE(slices->ends_ns, til_clock_ns());
	return PEEK(slices->activity);
}

void til_pass_note(const char *activity)
{
	pass_activity = activity;
}

void til_background_expect(void)
{
	struct slices *slices = current_core();

	if (slices && !self.activity && PEEK(slices->polled))
		POKE(slices->expected, true);
}

void slices_leave(struct slices *slices)
{
	slices->polled = false;
	if (slices->waiting)
		futex_signal(&slices->granted, INT_MAX);
}

/* The background thread's side */

/* Best effort. The struct is the kernel's sched_attr, which the C library may not declare. */
static void demote(void)
{
	struct {
		uint32_t size, policy;
		uint64_t flags;
		int32_t nice;
		uint32_t priority;
		uint64_t runtime_ns, deadline_ns, period_ns;
	} attributes = {sizeof(attributes), SCHED_BATCH, .runtime_ns = KERNEL_SLICE_NS};

	self.is_demoted = true;
	attributes.nice = getpriority(PRIO_PROCESS, (id_t)getpid()) + BACKGROUND_NICE;
	if (slices_of_this_thread())
		syscall(SYS_sched_setattr, 0, &attributes, 0);
}

static void leave_core(void)
{
	if (!self.slices)
		return;
	til_background_set_urgent(false);
	self.slices->threads--;
	futex_signal(&self.slices->returned, 1);
	self.slices = NULL;
}

static void await_slice(struct slices *slices)
{
	unsigned granted = slices->granted;

	slices->waiting++;
	futex_signal(&slices->returned, 1);
	if (slices->polled && granted == slices->granted)
		futex_wait(&slices->granted, granted, LONGEST_WAIT_NS);
	if (granted == slices->granted)
		slices->polled = false;
	slices->waiting--;
}

static void next_slice(void)
{
	struct slices *slices = current_core();

	if (slices != self.slices)
		leave_core();
	if (!slices || !slices->polled) {
		self.ends_ns = til_clock_ns() + SHORTEST_SLICE_NS;
		return;
	}
	if (!self.is_demoted)
		demote();
	if (!self.slices) {
		POKE(slices->activity, self.activity);
		slices->threads++;
	}
	self.slices = slices;
	await_slice(slices);
	POKE(slices->activity, self.activity);
	POKE(slices->holder_clock, self.clock);
	/* A thread that wakes late still gets something done. */
	self.ends_ns = til_max(PEEK(slices->ends_ns), til_clock_ns() + SHORTEST_SLICE_NS / 2);
}

void til_background_begin(const char *activity)
{
	self.activity = activity;
	pthread_getcpuclockid(pthread_self(), &self.clock);
	next_slice();
}

void til_background_yield(void)
{
	if (!self.activity)
		return;

	uint64_t now = til_clock_ns();

	/* After an overrun, the lcore may already have given this thread another slice. */
	if (now >= self.ends_ns && (!self.slices || now >= PEEK(self.slices->ends_ns)))
		next_slice();
}

void til_background_set_urgent(bool is_urgent)
{
	if (!self.slices || is_urgent == self.is_urgent)
		return;
	self.is_urgent = is_urgent;
	self.slices->urgent_threads += is_urgent ? 1 : -1;
}

void til_background_end(void)
{
	leave_core();
	self.activity = NULL;
}

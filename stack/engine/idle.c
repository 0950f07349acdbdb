/*
 * What a thread does when its lcore has no work: it spins, then yields, then sleeps on the doorbell.
 * Another thread may be driving the lcore meanwhile, so this touches only struct lcore_idle and the doorbell.
 */
#include "base/relaxed.h"
#include "engine/engine.h"
#include "host/sysfs.h"

#include <sched.h>
#include <unistd.h>

enum {
	/* From arming the doorbell to the last poll. Far longer than a store stays in its buffer: see doorbell.h. */
	ARMING_NS = 3000,
	/* Where no port can end a sleep, it lasts an eighth of the time idle so far: latency against CPU time. */
	SHORTEST_POLLING_SLEEP_NS = 20000,
	LONGEST_POLLING_SLEEP_NS = 1000000,
	LONGEST_SLEEP_NS = 100000000,
	/* A thread is latency-bound if, over this window, most of its work came in stretches shorter than this. */
	BRIEF_WORK_WINDOW_NS = 2000000,
	BRIEF_WORK_NS = 60000,
	/* With too few cores, a server spins for this long, because if it yields it queues behind all its clients. */
	SERVER_SPIN_NS = 10000,
	/* And a client soon sleeps, because the kernel shares a core evenly among threads that only yield. */
	CLIENT_AWAKE_NS = 15000,
	/* Two yields that each lose the core for SLOW_YIELD_NS, within the window, stop yielding for the back-off. */
	SLOW_YIELD_NS = 1500000,
	SLOW_YIELD_WINDOW_NS = 5000000,
	YIELD_BACKOFF_NS = 50000000,
};

/* The members of til_idle.state. */
enum {
	IDLE_SINCE,
	LATEST_NOW,
	TICKET,
	ON_PEERS_CPU
};

/* Longer times answer sooner, and take more CPU time from other threads. */
static const struct {
	uint64_t spin_ns;
	uint64_t awake_ns; /* Spinning and yielding together. */
	unsigned waits_before_moving;
	uint64_t between_moves_ns;
} limits[] = {
        [IDLE_SHARED] = {100000, 1000000, 8, 10000000},
        [IDLE_OVERSUBSCRIBED] = {2000, 100000, 2, 1000000},
};

/* A container may see every core of the host, yet have the time of only a few. */
static long apply_quota(const struct til_settings *settings, long cores)
{
	char text[SYSFS_TEXT_MAX];
	long quota, period;

	if (sysfs_text(sysfs_root(settings), text, "fs/cgroup/cpu.max") &&
	    sscanf(text, "%ld %ld", &quota, &period) == 2 && period > 0)
		return quota / period < cores ? quota / period : cores;
	return cores;
}

enum idle_policy idle_choose_policy(const struct til_settings *settings, unsigned busy_threads)
{
	cpu_set_t allowed;

	if (!strcmp(til_settings_text(settings, "idle"), "spin"))
		return IDLE_SPIN;

	long cores = sched_getaffinity(0, sizeof(allowed), &allowed) ? 1 : CPU_COUNT(&allowed);

	/* A process that is held to one core was placed there, and the job's others are likely elsewhere. */
	if (cores == 1)
		cores = sysconf(_SC_NPROCESSORS_ONLN);
	return busy_threads > apply_quota(settings, cores) ? IDLE_OVERSUBSCRIBED : IDLE_SHARED;
}

bool til_lcore_is_dedicated(const struct til_lcore *lcore)
{
	return lcore->idle.policy == IDLE_SPIN;
}

void til_lcore_wake(struct til_lcore *lcore)
{
	atomic_thread_fence(memory_order_seq_cst);
	doorbell_ring(lcore->doorbell);
}

static inline void blame_gap(struct til_lcore *lcore, const char *activity)
{
	POKE(lcore->stalls.gap_activity, activity);
}

/* Sleep if the doorbell has been armed, and silent, for a whole pass. Otherwise arm it, and return for that pass. */
static void sleep_or_arm(struct til_lcore *lcore, uint64_t *ticket, uint64_t until_ns, uint64_t idle_ns)
{
	if (!*ticket || doorbell_rang_since(lcore->doorbell, (uint32_t)*ticket)) {
		*ticket = doorbell_arm(lcore->doorbell);
		for (uint64_t armed = til_clock_ns(); til_clock_ns() - armed < ARMING_NS;)
			cpu_relax();
		return;
	}

	uint64_t now = til_clock_ns(), longest = LONGEST_SLEEP_NS;

	if (!lcore->idle.frames_wake)
		longest = til_min(til_max(idle_ns / 8, SHORTEST_POLLING_SLEEP_NS), LONGEST_POLLING_SLEEP_NS);
	until_ns = til_min(til_min(until_ns, now + longest), atomic_load(&lcore->idle.wake_at));
	if (until_ns <= now)
		return;
	if (!lcore->inherited)
		control_wake_on_frames(lcore);
	if (lcore->idle.slices)
		slices_leave(lcore->idle.slices);
	blame_gap(lcore, NULL);
	lcore->idle.sleeps++;
	doorbell_sleep(lcore->doorbell, (uint32_t)*ticket, until_ns);
}

void til_lcore_sleep(struct til_lcore *lcore, uint64_t until_ns)
{
	static _Thread_local const struct til_lcore *ticket_owner;
	static _Thread_local uint64_t ticket;

	if (ticket_owner != lcore)
		ticket = 0;
	ticket_owner = lcore;
	sleep_or_arm(lcore, &ticket, until_ns, LONGEST_SLEEP_NS);
}

/* The scheduler often wakes a thread on its waker's core, and never parts two threads that keep yielding. */
static void move_to_another_core(struct til_lcore *lcore, enum idle_policy policy, int cpu, uint64_t now)
{
	cpu_set_t allowed, others;

	if (now < lcore->idle.may_move_at)
		return;
	lcore->idle.may_move_at = now + limits[policy].between_moves_ns;
	if (sched_getaffinity(0, sizeof(allowed), &allowed) || CPU_COUNT(&allowed) < 2)
		return;
	others = allowed;
	CPU_CLR(cpu, &others);
	lcore->doorbell->cpu = -1;
	if (sched_setaffinity(0, sizeof(others), &others) == 0)
		sched_setaffinity(0, sizeof(allowed), &allowed);
}

/* Several peers on this host have connected to it. */
static bool is_server(const struct til_lcore *lcore)
{
	return PEEK(lcore->idle.local_queue->accepted_links) > 1;
}

/* Call it as a wait begins. @return Whether this thread has lately done little but exchange messages. */
static bool is_latency_bound(struct til_lcore *lcore, uint64_t now)
{
	uint64_t worked_ns = now - til_min(now, PEEK(lcore->idle.idled_at));
	uint64_t brief_ns = PEEK(lcore->idle.brief_work_ns);

	if (worked_ns < BRIEF_WORK_NS)
		brief_ns = til_min(brief_ns + worked_ns, BRIEF_WORK_WINDOW_NS);
	else
		brief_ns -= til_min(brief_ns, worked_ns);
	POKE(lcore->idle.brief_work_ns, brief_ns);
	return brief_ns > BRIEF_WORK_WINDOW_NS / 2;
}

/* Publish this thread's core. @return Whether the peer that it waits for needs that very core to answer. */
static bool is_on_peers_cpu(struct til_lcore *lcore, enum idle_policy policy, uint64_t now)
{
	int cpu = sched_getcpu();
	bool same_cpu = cpu >= 0 && cpu == PEEK(lcore->idle.local_queue->peer_cpu);
	unsigned waits = same_cpu ? PEEK(lcore->idle.waits_on_peers_cpu) + 1 : 0;
	/* With too few cores, only latency-bound clients move, to leave the server its core. */
	bool may_move = policy == IDLE_SHARED || (is_latency_bound(lcore, now) && !is_server(lcore));
	bool is_due = waits >= limits[policy].waits_before_moving;

	if (cpu != PEEK(lcore->doorbell->cpu))
		POKE(lcore->doorbell->cpu, cpu);
	POKE(lcore->idle.waits_on_peers_cpu, is_due ? 0 : waits);
	if (is_due && may_move)
		move_to_another_core(lcore, policy, cpu, now);
	return same_cpu;
}

/*
 * A thread that yields to a long computation waits out its time slice, while one that sleeps is let back in when it is
 * woken. So yielding stops for a while once it has been slow twice in a short time.
 */
static void yield(struct til_lcore *lcore, uint64_t now)
{
	blame_gap(lcore, "yield");
	lcore->idle.yields++;
	sched_yield();

	uint64_t after = til_clock_ns();

	if (after < now + SLOW_YIELD_NS)
		return;
	lcore->idle.may_yield_at =
	        now < lcore->idle.may_yield_at + SLOW_YIELD_WINDOW_NS ? after + YIELD_BACKOFF_NS : after;
}

static void wait_for_work(struct til_lcore *lcore, uint64_t *state, enum idle_policy policy, uint64_t until_ns)
{
	uint64_t now = lcore_now(lcore);
	bool clock_is_fresh = now != state[LATEST_NOW];

	state[LATEST_NOW] = now;
	if (!clock_is_fresh)
		now = til_clock_ns();
	if (!state[IDLE_SINCE]) {
		state[IDLE_SINCE] = now;
		state[TICKET] = 0;
		state[ON_PEERS_CPU] = is_on_peers_cpu(lcore, policy, now);
	}

	uint64_t idle_ns = now - til_min(now, state[IDLE_SINCE]);

	POKE(lcore->idle.idled_at, now);
	if (idle_ns < limits[policy].spin_ns && !state[ON_PEERS_CPU])
		return;

	uint64_t awake_ns =
	        policy == IDLE_OVERSUBSCRIBED && !is_server(lcore) ? CLIENT_AWAKE_NS : limits[policy].awake_ns;

	if (policy == IDLE_OVERSUBSCRIBED && is_server(lcore) && idle_ns < SERVER_SPIN_NS)
		return;
	if (idle_ns < awake_ns && now >= PEEK(lcore->idle.may_yield_at))
		yield(lcore, now);
	else
		sleep_or_arm(lcore, &state[TICKET], until_ns, idle_ns);
	POKE(lcore->idle.idled_at, til_clock_ns());
}

/* @return Whether a background thread has had the core. */
static inline bool share_core(struct til_lcore *lcore, unsigned work)
{
	struct slices *slices = PEEK(lcore->idle.slices);

	if (!slices)
		return false;
	if (til_unlikely(!PEEK(slices->polled)))
		slices->polled = true;
	if (til_likely(!PEEK(slices->threads) && !PEEK(slices->expected)))
		return false;

	const char *activity = slices_hand_out(slices, work);

	if (activity)
		blame_gap(lcore, activity);
	return activity;
}

void til_lcore_idle(struct til_lcore *lcore, struct til_idle *idle, unsigned work, uint64_t until_ns)
{
	enum idle_policy policy = PEEK(lcore->idle.policy);

	blame_gap(lcore, "machine");

	bool has_shared = share_core(lcore, work);

	if (work)
		idle->state[IDLE_SINCE] = 0;
	else if (policy != IDLE_SPIN && !has_shared)
		wait_for_work(lcore, idle->state, policy, until_ns);
}

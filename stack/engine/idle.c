/* What a thread does when its lcore has no work. It touches only the lcore's atomic members. */
#include "engine/state.h"
#include "engine/sysfs.h"

#include <rte_pause.h>
#include <sched.h>
#include <unistd.h>

enum {
	/* Far longer than a store stays in a sender's buffer: see doorbell.h. */
	ARMING_NS = 3000,
	SPOKE_AWAKE_NS = 15000,
	SHORTEST_NAP_NS = 20000,
	LONGEST_NAP_NS = 1000000,
	LONGEST_SLEEP_NS = 100000000,
	BRIEF_WORK_NS = 60000,
	CHATTER_MEMORY_NS = 2000000,
	HUB_SPIN_NS = 10000,
	COSTLY_YIELD_NS = 1500000,
	COSTLY_AGAIN_NS = 5000000,
	SHUNNING_YIELDS_NS = 50000000,
};

/* The members of til_idle.state. */
enum {
	IDLE_SINCE,
	LATEST_NOW,
	TICKET,
	BESIDE_PEER
};

static const struct {
	uint64_t spin_ns;
	uint64_t awake_ns;
	unsigned rounds_before_moving;
	uint64_t between_moves_ns;
} patience[] = {
        [IDLE_ROOMY] = {100000, 1000000, 8, 10000000},
        [IDLE_CROWDED] = {2000, 100000, 2, 1000000},
};

/* A container may see every core of the host, yet have the time of only a few. */
static long apply_quota(const struct til_settings *settings, long cores)
{
	char text[SYSFS_TEXT_MAX];
	long quota, period;

	if (sysfs_text(sysfs_root(settings), text, "fs/cgroup/cpu.max") &&
	    sscanf(text, "%ld %ld", &quota, &period) == 2 && period > 0)
		return RTE_MIN(cores, quota / period);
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
	return busy_threads > apply_quota(settings, cores) ? IDLE_CROWDED : IDLE_ROOMY;
}

bool til_lcore_is_dedicated(const struct til_lcore *lcore)
{
	return lcore->policy == IDLE_SPIN;
}

void til_lcore_wake(struct til_lcore *lcore)
{
	atomic_thread_fence(memory_order_seq_cst);
	doorbell_ring(lcore->bell);
}

/* Sleep if the doorbell has been armed, and silent, for a whole pass. Otherwise arm it, and return for that pass. */
static void sleep_or_arm(struct til_lcore *lcore, uint64_t *ticket, uint64_t until_ns, uint64_t idle_ns)
{
	if (!*ticket || doorbell_rang_since(lcore->bell, (uint32_t)*ticket)) {
		*ticket = doorbell_arm(lcore->bell);
		for (uint64_t armed = til_clock_ns(); til_clock_ns() - armed < ARMING_NS;)
			rte_pause();
		return;
	}

	uint64_t now = til_clock_ns(), longest = LONGEST_SLEEP_NS;

	if (!lcore->engine->frames_wake)
		longest = RTE_MIN(RTE_MAX(idle_ns / 8, (uint64_t)SHORTEST_NAP_NS), (uint64_t)LONGEST_NAP_NS);
	until_ns = RTE_MIN(RTE_MIN(until_ns, now + longest), atomic_load(&lcore->wake_at));
	if (until_ns <= now)
		return;
	if (!lcore->orphaned)
		control_wake_on_frames(lcore);
	lcore->sleeps++;
	doorbell_sleep(lcore->bell, (uint32_t)*ticket, until_ns);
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

	if (now < lcore->may_move_at)
		return;
	lcore->may_move_at = now + patience[policy].between_moves_ns;
	if (sched_getaffinity(0, sizeof(allowed), &allowed) || CPU_COUNT(&allowed) < 2)
		return;
	others = allowed;
	CPU_CLR(cpu, &others);
	lcore->bell->cpu = -1;
	if (sched_setaffinity(0, sizeof(others), &others) == 0)
		sched_setaffinity(0, sizeof(allowed), &allowed);
}

static bool is_hub(const struct til_lcore *lcore)
{
	return atomic_load_explicit(&lcore->callers, memory_order_relaxed) > 1;
}

/* Call it as a wait begins. @return Whether this thread has lately done little but exchange messages. */
static bool is_chattering(struct til_lcore *lcore, uint64_t now)
{
	uint64_t worked_ns = now - RTE_MIN(now, atomic_load_explicit(&lcore->idled_at, memory_order_relaxed));
	uint64_t chatter_ns = atomic_load_explicit(&lcore->chatter_ns, memory_order_relaxed);

	if (worked_ns < BRIEF_WORK_NS)
		chatter_ns = RTE_MIN(chatter_ns + worked_ns, (uint64_t)CHATTER_MEMORY_NS);
	else
		chatter_ns -= RTE_MIN(chatter_ns, worked_ns);
	atomic_store_explicit(&lcore->chatter_ns, chatter_ns, memory_order_relaxed);
	return chatter_ns > CHATTER_MEMORY_NS / 2;
}

/* Publish this thread's core. @return Whether the peer that it waits for needs that very core to answer. */
static bool is_beside_peer(struct til_lcore *lcore, enum idle_policy policy, uint64_t now)
{
	int cpu = sched_getcpu();
	bool beside = cpu >= 0 && cpu == atomic_load_explicit(&lcore->local.peer_cpu, memory_order_relaxed);
	unsigned rounds = beside ? atomic_load_explicit(&lcore->rounds_beside_peer, memory_order_relaxed) + 1 : 0;
	/* In a crowd, threads that compute need every core. Those that only talk gain more by leaving the hub its own.
	 */
	bool may_move = policy == IDLE_ROOMY || (is_chattering(lcore, now) && !is_hub(lcore));
	bool is_due = rounds >= patience[policy].rounds_before_moving;

	if (cpu != atomic_load_explicit(&lcore->bell->cpu, memory_order_relaxed))
		atomic_store_explicit(&lcore->bell->cpu, cpu, memory_order_relaxed);
	atomic_store_explicit(&lcore->rounds_beside_peer, is_due ? 0 : rounds, memory_order_relaxed);
	if (is_due && may_move)
		move_to_another_core(lcore, policy, cpu, now);
	return beside;
}

/*
 * A thread that yields to a long computation waits out its time slice, while one that sleeps is let back in when it is
 * woken. So yielding stops for a while once it has been costly twice in a short time.
 */
static void yield(struct til_lcore *lcore, uint64_t now)
{
	lcore->yields++;
	sched_yield();

	uint64_t after = til_clock_ns();

	if (after < now + COSTLY_YIELD_NS)
		return;
	lcore->may_yield_at = now < lcore->may_yield_at + COSTLY_AGAIN_NS ? after + SHUNNING_YIELDS_NS : after;
}

static void wait_politely(struct til_lcore *lcore, uint64_t *state, enum idle_policy policy, uint64_t until_ns)
{
	uint64_t now = atomic_load_explicit(&lcore->now, memory_order_relaxed);
	bool clock_is_fresh = now != state[LATEST_NOW];

	state[LATEST_NOW] = now;
	if (!clock_is_fresh)
		now = til_clock_ns();
	if (!state[IDLE_SINCE]) {
		state[IDLE_SINCE] = now;
		state[TICKET] = 0;
		state[BESIDE_PEER] = is_beside_peer(lcore, policy, now);
	}

	uint64_t idle_ns = now - RTE_MIN(now, state[IDLE_SINCE]);

	atomic_store_explicit(&lcore->idled_at, now, memory_order_relaxed);
	if (idle_ns < patience[policy].spin_ns && !state[BESIDE_PEER])
		return;

	/* The kernel shares a core evenly among threads that only yield, which would starve their hub. */
	uint64_t awake_ns = policy == IDLE_CROWDED && !is_hub(lcore) ? SPOKE_AWAKE_NS : patience[policy].awake_ns;

	/* Many wait for this lcore, and if it yields it queues behind them all. */
	if (policy == IDLE_CROWDED && is_hub(lcore) && idle_ns < HUB_SPIN_NS)
		return;
	if (idle_ns < awake_ns && now >= atomic_load_explicit(&lcore->may_yield_at, memory_order_relaxed))
		yield(lcore, now);
	else
		sleep_or_arm(lcore, &state[TICKET], until_ns, idle_ns);
	atomic_store_explicit(&lcore->idled_at, til_clock_ns(), memory_order_relaxed);
}

void til_lcore_idle(struct til_lcore *lcore, struct til_idle *idle, unsigned work, uint64_t until_ns)
{
	enum idle_policy policy = atomic_load_explicit(&lcore->policy, memory_order_relaxed);

	if (work)
		idle->state[IDLE_SINCE] = 0;
	else if (policy != IDLE_SPIN)
		wait_politely(lcore, idle->state, policy, until_ns);
}

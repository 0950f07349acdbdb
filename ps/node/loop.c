#include "node/loop.h"

#include "protocol/nanoseconds.h"
#include "transport/verbs/verbs_transport.h"
#include <errno.h>

#define US UINT64_C(1000)
#define MS UINT64_C(1000000)

#define LONGEST_NAP_NS (8 * MS)
#define DEDICATED_NAP_NS (64 * MS)
#define INTERRUPT_CHECK_NS (50 * MS)
#define THREAD_SPIN_NS (20 * US)
#define VERBS_SPIN_NS (100 * US)
/* After a wait this long, a hosted shard probably has more to send. */
#define LONG_WAIT_NS (30 * US)
#define LONGEST_LINGER_NS (200 * US)
#define LARGEST_BATCH 16
#define YIELDS_TO_OTHERS 4

void ps_loop_lock_contended(struct ps_loop *loop)
{
	unsigned attempt = 0;

	atomic_fetch_add(&loop->contenders, 1);
	do {
		while (atomic_load_explicit(&loop->locked, memory_order_relaxed))
			ps_back_off(attempt++);
	} while (atomic_exchange_explicit(&loop->locked, true, memory_order_acquire));
	atomic_fetch_sub(&loop->contenders, 1);
}

/* A driver would otherwise take the lock straight back, and starve everyone else. */
static inline void lock_after_others(struct ps_loop *loop)
{
	for (unsigned attempt = 0; atomic_load_explicit(&loop->contenders, memory_order_relaxed) &&
	                           attempt < PS_SPINS_BEFORE_YIELDING + YIELDS_TO_OTHERS;
	     attempt++)
		ps_back_off(attempt);
	ps_loop_lock(loop);
}

static inline bool is_driven(const struct ps_loop *loop)
{
	return atomic_load_explicit(&loop->driving, memory_order_relaxed);
}

static inline void wake_followers(struct ps_loop *loop)
{
	if (loop->followers)
		ps_futex_signal(&loop->progress);
}

static void wake_sleepers(struct ps_loop *loop)
{
	if (loop->lcore)
		til_lcore_wake(loop->lcore);
	else
		ps_verbs_transport_wake(loop->network);
}

void ps_loop_notify(struct ps_loop *loop)
{
	if (is_driven(loop) || loop->thread_driving)
		wake_sleepers(loop);
	wake_followers(loop);
}

void ps_loop_notify_waiters(struct ps_loop *loop)
{
	if (is_driven(loop))
		wake_sleepers(loop);
	wake_followers(loop);
}

static inline unsigned transmit(struct ps_loop *loop)
{
	loop->unflushed = 0;
	return loop->lcore ? til_lcore_transmit(loop->lcore) : 0;
}

/* Sending less than is received would starve the peer, and answers that fell behind would leave the cache. */
static inline unsigned transmit_in_step(struct ps_loop *loop, unsigned received)
{
	unsigned sent = 0, burst;

	do {
		burst = transmit(loop);
		sent += burst;
	} while (burst && sent < received);
	return sent;
}

static inline void flush(struct ps_loop *loop)
{
	if (loop->worker)
		ps_worker_flush(loop->worker);
	transmit(loop);
}

static inline unsigned pass(struct ps_loop *loop)
{
	unsigned received = loop->lcore ? til_lcore_receive(loop->lcore) : 0, work = received, ended = 0;

	loop->now_ns = loop->lcore ? til_lcore_now(loop->lcore) : til_clock_ns();
	work += loop->network->ops->poll(loop->network);
	/* Before the worker's turn: a shard must learn that its worker has failed while it may still use its memory. */
	if (loop->direct)
		work += loop->direct->ops->poll(loop->direct);
	if (loop->shard)
		work += ps_shard_work(loop->shard, loop->now_ns);
	if (loop->worker)
		ended = ps_worker_work(loop->worker, loop->now_ns);
	work += transmit_in_step(loop, received);
	if (ended)
		ps_loop_notify_waiters(loop);
	return work + ended;
}

/* A callback that waits runs the later ones itself. */
static inline unsigned run_callbacks(struct ps_loop *loop)
{
	static _Thread_local char this_thread __attribute__((tls_model("initial-exec")));
	const void *outer = loop->calling_back;

	if (!loop->worker || (outer && outer != &this_thread) || !ps_worker_gather_callbacks(loop->worker))
		return 0;
	for (bool more = true; more;) {
		loop->calling_back = &this_thread;
		ps_loop_unlock(loop);
		ps_worker_run_callbacks(loop->worker);
		ps_loop_lock(loop);
		loop->calling_back = outer;
		more = ps_worker_gather_callbacks(loop->worker);
		ps_loop_notify_waiters(loop);
	}
	return 1;
}

static uint64_t next_deadline(const struct ps_loop *loop)
{
	return til_min(loop->worker ? ps_worker_next_deadline(loop->worker) : TIL_NEVER,
	               loop->shard ? ps_shard_next_deadline(loop->shard) : TIL_NEVER);
}

static void idle_on_verbs(struct ps_loop *loop, struct til_idle *idle, unsigned work, uint64_t until_ns)
{
	uint64_t now = til_clock_ns(), *last_work_ns = &idle->state[0];

	if (work || !*last_work_ns)
		*last_work_ns = now;
	else if (now - *last_work_ns > VERBS_SPIN_NS && until_ns > now)
		ps_verbs_transport_sleep(loop->network, til_min(until_ns - now, INTERRUPT_CHECK_NS));
}

static inline void rest(struct ps_loop *loop, struct til_idle *idle, unsigned work, uint64_t until_ns)
{
	if (loop->lcore)
		til_lcore_idle(loop->lcore, idle, work, until_ns);
	else
		idle_on_verbs(loop, idle, work, until_ns);
}

static void hurry(struct ps_loop *loop)
{
	if (loop->standing_by)
		ps_standby_hurry(&loop->standby);
}

void ps_loop_leave_to_thread(struct ps_loop *loop)
{
	flush(loop);
	ps_loop_notify(loop);
	if (!is_driven(loop) && loop->standing_by)
		ps_standby_press(&loop->standby);
}

void ps_loop_flush(struct ps_loop *loop)
{
	flush(loop);
	if (is_driven(loop))
		wake_sleepers(loop);
}

void ps_loop_hand_off(struct ps_loop *loop)
{
	bool streaming = loop->worker && ps_worker_is_streaming(loop->worker);
	bool pipelined = loop->worker && ps_worker_running(loop->worker) >= PS_DEEP_PIPELINE;

	/* A caller with many small requests in flight is about to start more or to wait, so they leave in bursts. */
	if (!streaming && pipelined && loop->standing_by && !is_driven(loop) && ++loop->unflushed < LARGEST_BATCH)
		return;
	if (loop->shard)
		ps_shard_work(loop->shard, loop->now_ns);
	flush(loop);

	bool was_standing_by = loop->standing_by;

	/* Large requests come in runs. The loop's thread lets the caller finish one, as they may share a core. */
	if (streaming && !was_standing_by && !loop->calling_back)
		loop->standing_by = true;
	if (is_driven(loop) || !was_standing_by)
		wake_sleepers(loop);
	else if (streaming)
		hurry(loop);
}

static inline bool is_ready_locked(const struct ps_wait *wait)
{
	return !wait->ready_takes_no_lock && wait->ready(wait->context);
}

static inline bool is_ready_unlocked(const struct ps_wait *wait)
{
	return wait->ready_takes_no_lock && wait->ready(wait->context);
}

static bool follow(struct ps_loop *loop, const struct ps_wait *wait, uint64_t nap_ns)
{
	unsigned seen = loop->progress;
	bool ready;

	loop->followers++;
	ps_loop_unlock(loop);
	ready = is_ready_unlocked(wait);
	if (!ready)
		ps_futex_wait(&loop->progress, seen, nap_ns);
	ps_loop_lock(loop);
	loop->followers--;
	return ready;
}

static inline bool rest_between_passes(struct ps_loop *loop, const struct ps_wait *wait, struct til_idle *idle,
                                       unsigned work, uint64_t until_ns)
{
	bool ready;

	until_ns = til_min(until_ns, next_deadline(loop));
	atomic_store_explicit(&loop->driving, true, memory_order_relaxed);
	ps_loop_unlock(loop);
	ready = is_ready_unlocked(wait);
	if (!ready)
		rest(loop, idle, work, until_ns);
	lock_after_others(loop);
	atomic_store_explicit(&loop->driving, false, memory_order_relaxed);
	return ready;
}

static bool is_interrupted(struct ps_loop *loop, const struct til_ps_options *options)
{
	bool interrupted;

	if (!options || !options->interrupted)
		return false;
	wake_followers(loop);
	ps_loop_unlock(loop);
	interrupted = options->interrupted(options->interrupted_context);
	ps_loop_lock(loop);
	return interrupted;
}

static inline unsigned visit(struct ps_loop *loop)
{
	atomic_store_explicit(&loop->standing_by, true, memory_order_relaxed);
	atomic_store_explicit(&loop->visits, atomic_load_explicit(&loop->visits, memory_order_relaxed) + 1,
	                      memory_order_relaxed);
	return pass(loop);
}

/* Other workers wait for the rest of a hosted shard's answers, which are quicker sent than handed over. */
static void linger(struct ps_loop *loop, uint64_t end_ns)
{
	end_ns = til_min(end_ns, loop->now_ns + LONGEST_LINGER_NS);
	while (ps_shard_is_sending(loop->shard) && loop->now_ns < end_ns && !is_driven(loop) && visit(loop))
		run_callbacks(loop);
}

int ps_loop_wait(struct ps_loop *loop, const struct ps_wait *wait)
{
	uint64_t began_ns = 0, end_ns = 0, check_ns = 0;
	struct til_idle idle = {0};
	int status = 0;

	for (bool ready = is_ready_locked(wait); !ready;) {
		unsigned work = visit(loop);
		uint64_t now = loop->now_ns;

		if (!began_ns) {
			began_ns = now;
			end_ns = ps_after(now, wait->wait_ns);
			check_ns = now + INTERRUPT_CHECK_NS;
		}
		work += run_callbacks(loop);
		if (is_ready_locked(wait))
			break;
		if (now >= check_ns) {
			check_ns = now + INTERRUPT_CHECK_NS;
			if (is_interrupted(loop, wait->interruptible)) {
				status = til_fail(-EINTR, "the wait was interrupted");
				break;
			}
			continue;
		}
		if (is_driven(loop))
			ready = follow(loop, wait, til_min(end_ns, check_ns) - til_min(now, end_ns));
		else
			ready = rest_between_passes(loop, wait, &idle, work, til_min(end_ns, check_ns));
		ready = ready || is_ready_locked(wait);
		if (!ready && now >= end_ns) {
			status = -EAGAIN;
			break;
		}
	}

	bool hosted_long = began_ns && loop->shard && loop->now_ns - began_ns > LONG_WAIT_NS;

	if (hosted_long && loop->worker && !status)
		linger(loop, end_ns);
	if (!is_driven(loop))
		wake_followers(loop);
	if (hosted_long || (began_ns && loop->worker && ps_worker_is_streaming(loop->worker)))
		hurry(loop);
	return status;
}

/* Returns, with no lock held, once the application has made no pass for a whole short nap. */
static void stand_by(struct ps_loop *loop)
{
	/* Who spins for ever wants a short tail above all; but a shard must not keep other workers waiting. */
	bool dedicated = !loop->shard && loop->lcore && til_lcore_is_dedicated(loop->lcore);
	struct ps_standby *standby = &loop->standby;

	ps_standby_begin(standby);
	for (bool suspect = false;;) {
		unsigned visits = atomic_load_explicit(&loop->visits, memory_order_relaxed), nudges = standby->nudges;

		if (loop->stopping)
			return;
		if (!ps_standby_nap(standby, nudges, suspect)) {
			suspect = false;
			continue;
		}
		if (!is_driven(loop) && visits == atomic_load_explicit(&loop->visits, memory_order_relaxed))
			return;
		suspect = !suspect && !is_driven(loop) && !atomic_load_explicit(&loop->locked, memory_order_relaxed);
		if (!suspect)
			ps_standby_was_not_needed(standby, dedicated ? DEDICATED_NAP_NS : LONGEST_NAP_NS);
	}
}

/* Returns with the lock held. It does not ask for the lock meanwhile, whose holder it may have just preempted. */
static bool take_turn(struct ps_loop *loop)
{
	for (bool stood_by = false;; stood_by = true) {
		bool stands_by = loop->standing_by;

		if (stands_by)
			stand_by(loop);
		lock_after_others(loop);
		if (stands_by)
			loop->standing_by = is_driven(loop);
		if (!loop->standing_by || loop->stopping)
			return stood_by || stands_by;
		ps_loop_unlock(loop);
	}
}

static void *run_loop(void *context)
{
	struct ps_loop *loop = context;
	struct til_idle idle = {0};
	uint64_t worked_ns = 0;

	if (!loop->worker && til_lcore_pin(loop->lcore))
		til_log(TIL_LOG_WARNING, "%s", til_last_error());
	for (bool took_over = take_turn(loop); !loop->stopping; took_over = take_turn(loop)) {
		bool was_streaming = took_over && loop->worker && ps_worker_is_streaming(loop->worker);
		unsigned work = pass(loop);

		work += run_callbacks(loop);
		if (took_over)
			idle = (struct til_idle){0};
		if (was_streaming || (took_over && work))
			ps_standby_was_needed(&loop->standby);
		if (work)
			worked_ns = loop->now_ns;

		uint64_t until_ns = next_deadline(loop);
		/* Beside a computing application it never spins for long, whatever the idle policy. */
		bool sleeps = loop->worker && loop->lcore && loop->now_ns - worked_ns > THREAD_SPIN_NS;

		atomic_store_explicit(&loop->thread_driving, true, memory_order_relaxed);
		ps_loop_unlock(loop);
		if (sleeps)
			til_lcore_sleep(loop->lcore, until_ns);
		else
			rest(loop, &idle, work, until_ns);
		atomic_store_explicit(&loop->thread_driving, false, memory_order_relaxed);
	}
	ps_loop_unlock(loop);
	return NULL;
}

int ps_loop_start(struct ps_loop *loop)
{
	int status = til_thread_start(&loop->thread, "til-loop", run_loop, loop);

	loop->started = !status;
	return status;
}

void ps_loop_stop(struct ps_loop *loop)
{
	if (!loop->started)
		return;
	ps_loop_lock(loop);
	loop->stopping = true;
	wake_sleepers(loop);
	ps_loop_unlock(loop);
	ps_futex_signal(&loop->standby.nudges);
	pthread_join(loop->thread, NULL);
	loop->started = false;
}

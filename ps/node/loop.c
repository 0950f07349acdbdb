#include "node/node.h"

#include "transport/verbs/verbs_transport.h"
#include <assert.h>

/* Small requests that may be held back to leave in one burst. More would delay the first for little gain. */
#define LARGEST_BATCH 16
/* Each sends a batch of rows. More would keep a background thread waiting under a heavy load. */
#define MOST_SERVING_POLLS 16

static inline unsigned transmit(struct ps_loop *loop)
{
	loop->unflushed = 0;
	return loop->lcore ? til_lcore_transmit(loop->lcore) : 0;
}

/* Sends about as many frames as arrived. Fewer would starve the peer, and let queued answers leave the cache. */
static inline unsigned transmit_as_much_as(struct ps_loop *loop, unsigned received)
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

/* One thread at a time runs callbacks, without the lock. If a callback waits, its thread runs the later ones. */
static inline unsigned run_callbacks(struct ps_loop *loop)
{
	static _Thread_local char this_thread __attribute__((tls_model("initial-exec")));
	const void *outer = loop->callback_thread;

	if ((outer && outer != &this_thread) || !ps_worker_gather_callbacks(loop->worker))
		return 0;
	for (bool more = true; more;) {
		loop->callback_thread = &this_thread;
		til_progress_unlock(loop->progress);
		PS_CALL_BACK(loop->node->member, ps_worker_run_callbacks(loop->worker));
		til_progress_lock(loop->progress);
		loop->callback_thread = outer;
		more = ps_worker_gather_callbacks(loop->worker);
		til_progress_wake(loop->progress, TIL_WAKE_WAITERS);
	}
	return 1;
}

static inline unsigned run_shards(const struct ps_loop *loop)
{
	const struct ps_hosted *hosted;
	unsigned work = 0;

	LIST_FOREACH (hosted, &loop->shards, loop_link)
		work += ps_shard_work(hosted->shard, loop->now_ns);
	return work;
}

/* Without an lcore, the caller sets @now_ns. */
static unsigned poll_once(void *context, uint64_t *now_ns)
{
	struct ps_loop *loop = context;
	unsigned received = loop->lcore ? til_lcore_receive(loop->lcore) : 0, work = received, ended;
	uint64_t previous_ns = loop->now_ns;

	*now_ns = loop->now_ns = loop->lcore ? til_lcore_now(loop->lcore) : *now_ns;
	work += loop->network->ops->poll(loop->network);
	/* Before the worker runs: the shard must learn of a failed request before the worker gives its memory back. */
	if (loop->direct)
		work += loop->direct->ops->poll(loop->direct);
	work += run_shards(loop);
	if (!loop->worker)
		return work + transmit_as_much_as(loop, received);
	if (ps_suspended_ns(previous_ns, loop->now_ns))
		ps_worker_extend_deadlines(loop->worker, ps_suspended_ns(previous_ns, loop->now_ns));
	ended = ps_worker_work(loop->worker, loop->now_ns);
	work += ended + transmit_as_much_as(loop, received);
	if (ended)
		til_progress_wake(loop->progress, TIL_WAKE_WAITERS);
	return work + run_callbacks(loop);
}

/*
 * On a server of checkpoints. Between two passes an lcore may lend its core to the thread that loads the next one. So a
 * pass goes on until the answers that have begun are sent, and a lookup waits for one such slice and not several.
 */
static unsigned poll_until_answered(void *context, uint64_t *now_ns)
{
	const struct ps_loop *loop = context;
	unsigned work = 0, polls = 0;

	do
		work += poll_once(context, now_ns);
	while (++polls < MOST_SERVING_POLLS && ps_shard_has_answers(ps_loop_shard(loop)));
	return work;
}

static uint64_t next_deadline(void *context)
{
	const struct ps_loop *loop = context;
	const struct ps_hosted *hosted;
	uint64_t next_ns = TIL_NEVER;

	LIST_FOREACH (hosted, &loop->shards, loop_link)
		next_ns = til_min(next_ns, ps_shard_next_deadline(hosted->shard));
	if (!loop->worker)
		return next_ns;
	if (ps_worker_running(loop->worker))
		next_ns = til_min(next_ns, loop->now_ns + PS_CLOCK_CHECK_NS);
	return til_min(next_ns, ps_worker_next_deadline(loop->worker));
}

static bool is_streaming(void *context)
{
	const struct ps_loop *loop = context;

	return loop->worker && ps_worker_is_streaming(loop->worker);
}

static bool is_answering(void *context)
{
	const struct ps_loop *loop = context;
	const struct ps_hosted *hosted;

	LIST_FOREACH (hosted, &loop->shards, loop_link)
		if (ps_shard_is_sending(hosted->shard))
			return true;
	return false;
}

static unsigned poll_on_verbs(void *loop, uint64_t *now_ns)
{
	*now_ns = til_clock_ns();
	return poll_once(loop, now_ns);
}

static void sleep_on_verbs(void *loop, uint64_t timeout_ns)
{
	ps_verbs_transport_sleep(((struct ps_loop *)loop)->network, timeout_ns);
}

static void wake_on_verbs(void *loop)
{
	ps_verbs_transport_wake(((struct ps_loop *)loop)->network);
}

static void wake_owner(void *loop)
{
	struct til_ps *ps = ((struct ps_loop *)loop)->node;

	ps->endpoint.wake(ps);
}

static bool is_interrupted(void *member)
{
	return ps_member_is_interrupted(member);
}

int ps_loop_start(struct ps_loop *loop)
{
	struct til_progress_options progress = {
	        .size = sizeof(progress),
	        .lcore = loop->lcore,
	        .dedicated = !loop->worker,
	        .context = loop,
	        .poll = !loop->stack         ? poll_on_verbs
	                : loop->node->served ? poll_until_answered
	                                     : poll_once,
	        .next_deadline = next_deadline,
	        .is_streaming = is_streaming,
	        .is_answering = loop->node->info->lcores ? is_answering : NULL,
	        .sleep = sleep_on_verbs,
	        .wake = loop->stack ? wake_owner : wake_on_verbs,
	        .interrupted = loop->node->options.interrupted ? is_interrupted : NULL,
	        .interrupted_context = loop->node->member,
	        .has_no_thread = loop->node->endpoint.wake,
	};

	assert(loop->network && (loop->worker || loop->node->info->lcores));
	return til_progress_start(&progress, &loop->progress);
}

uint64_t ps_loop_step(struct ps_loop *loop, uint64_t now_ns)
{
	til_progress_lock(loop->progress);

	/* A pass that did something may have left more to do. */
	uint64_t next_ns = poll_once(loop, &now_ns) ? now_ns + 1 : next_deadline(loop);

	til_progress_unlock(loop->progress);
	return next_ns;
}

void ps_loop_flush(struct ps_loop *loop)
{
	flush(loop);
	til_progress_wake(loop->progress, TIL_WAKE_LEADER);
}

void ps_loop_hand_off(struct ps_loop *loop)
{
	bool streaming = is_streaming(loop);

	/* A caller with many small requests in flight is about to start more or to wait, so they leave in bursts. */
	if (!streaming && loop->worker && ps_worker_running(loop->worker) >= PS_DEEP_PIPELINE &&
	    til_progress_is_unattended(loop->progress) && ++loop->unflushed < LARGEST_BATCH)
		return;
	run_shards(loop);
	flush(loop);
	til_progress_hand_off(loop->progress, streaming ? TIL_HANDOFF_STREAM : TIL_HANDOFF_LAZY);
}

void ps_loop_hand_off_now(struct ps_loop *loop)
{
	flush(loop);
	til_progress_wake(loop->progress, TIL_WAKE_WAITERS);
	til_progress_hand_off(loop->progress, TIL_HANDOFF_URGENT);
}

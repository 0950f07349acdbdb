/*
 * Brings the workers to a pause at which a checkpoint can be cut. ps/worker/steps.c is the workers' side.
 *
 *   WAITING     until saved tables are loaded, or a postponed attempt is due again
 *   COLLECTING  workers that need not stop report their positions: all of an async job, and any newcomer
 *   HOLDING     each other worker names the earliest step that it can stop at, and the sync rounds that it has joined
 *   ADVANCING   all go on to the latest of those, and report their positions. One that has to go further says so,
 *               and the others are then told to follow
 *
 * Without a sync table, workers that have attached state are stopped at one step all the same, because an allreduce
 * that the job cannot see may keep their models equal. If their steps are far apart nothing does, and each then gives
 * its state at the end of its own step, in COLLECTING.
 *
 * Workers that have stopped wait only so long for the rest. Then all are released, and the attempt goes back to
 * WAITING. The limit doubles each time, so that a program whose workers end their steps far apart is still saved.
 */
#include "cluster/scheduler/internal.h"

#include <errno.h>

/* The first of those limits. Shorter disturbs training less, and takes more tries if steps are long and uneven. */
#define FIRST_PAUSE_LIMIT_NS UINT64_C(1000000000)
/* How long COLLECTING waits for a worker to end a step and give its state. Nobody is held meanwhile. */
#define COLLECT_LIMIT_NS UINT64_C(5000000000)

enum {
	/* Workers that wait for each other every few steps, as with accumulated gradients, stay this close. */
	LOCKSTEP_DISTANCE = 64,
	/* What a pause may take beyond its limit, for a worker to save and send its state: as at 100 MB/s. */
	NS_PER_STATE_BYTE = 10,
	/* After a postponement training runs for this many times the pause, unless someone awaits the checkpoint. */
	RUNS_PER_PAUSE = 4
};

static bool holds_workers(const struct ps_checkpointer *checkpointer)
{
	return checkpointer->phase == PS_CHECKPOINT_HOLDING || checkpointer->phase == PS_CHECKPOINT_ADVANCING;
}

/* Only the job's initial workers take part in sync rounds, so a newcomer is never stopped. */
static bool must_stop(const struct ps_scheduler *scheduler, const struct ps_control_peer *peer)
{
	const struct ps_pause *pause = &scheduler->checkpointer.pause;

	return (pause->has_sync || (peer->has_attached && !pause->is_free_running)) &&
	       !scheduler->workers[peer->worker_rank].incarnation;
}

static bool is_far_behind(const struct ps_pause *pause, const struct ps_control_peer *peer)
{
	return !pause->has_sync && pause->step - peer->held_step > LOCKSTEP_DISTANCE;
}

/* Enters @phase, and sends @message to the workers that the phase is for. Answers to earlier orders no longer count. */
static void order_workers(struct ps_scheduler *scheduler, enum ps_checkpoint_phase phase, struct ps_message message)
{
	struct ps_control_peer *peer;

	scheduler->checkpointer.phase = phase;
	scheduler->checkpointer.pause.end_ns = TIL_NEVER;
	message.id = ++scheduler->checkpointer.pause.order;
	PS_FOREACH_NODE (peer, scheduler) {
		if (peer->roles & TIL_PS_WORKER && peer->has_map &&
		    must_stop(scheduler, peer) == (phase != PS_CHECKPOINT_COLLECTING)) {
			struct ps_message own = message;

			if (phase == PS_CHECKPOINT_ADVANCING && is_far_behind(&scheduler->checkpointer.pause, peer))
				own.number = TIL_NEVER;
			peer->holding = true;
			ps_checkpointer_send_and_await(scheduler, peer, &own);
		}
	}
}

static void start_pause_clock(struct ps_scheduler *scheduler)
{
	struct ps_pause *pause = &scheduler->checkpointer.pause;
	uint64_t state_ns = scheduler->checkpointer.most_state_bytes * NS_PER_STATE_BYTE;

	pause->end_ns = til_min(pause->end_ns, ps_after(scheduler->now_ns, pause->limit_ns + state_ns));
}

static void hold_workers(struct ps_scheduler *scheduler)
{
	struct ps_pause *pause = &scheduler->checkpointer.pause;

	for (uint32_t id = 0; id < scheduler->registry.count; id++)
		scheduler->registry.tables[id]->round = 0;
	ps_bytes_free(&pause->new_rounds);
	pause->step = 0;
	order_workers(scheduler, PS_CHECKPOINT_HOLDING, (struct ps_message){.type = PS_HOLD});
	pause->hold_order = pause->order;
	start_pause_clock(scheduler);
}

/* If memory ran short for the rounds, workers may wait for each other until the attempt is postponed. */
static void advance_workers(struct ps_scheduler *scheduler)
{
	struct ps_pause *pause = &scheduler->checkpointer.pause;

	order_workers(scheduler, PS_CHECKPOINT_ADVANCING,
	              (struct ps_message){.type = PS_ADVANCE,
	                                  .number = pause->step,
	                                  .body = pause->new_rounds.data,
	                                  .bytes = ps_bytes_size(&pause->new_rounds)});
	ps_bytes_free(&pause->new_rounds);
}

void ps_pause_begin(struct ps_scheduler *scheduler)
{
	struct ps_pause *pause = &scheduler->checkpointer.pause;

	scheduler->checkpointer.phase = PS_CHECKPOINT_WAITING;
	pause->limit_ns = FIRST_PAUSE_LIMIT_NS;
	pause->retry_ns = 0;
	pause->is_free_running = false;
	*pause->delay = '\0';
}

static void start_again(struct ps_scheduler *scheduler)
{
	ps_pause_release(scheduler);
	scheduler->checkpointer.phase = PS_CHECKPOINT_WAITING;
}

void ps_pause_reconsider(struct ps_scheduler *scheduler, const struct ps_control_peer *peer)
{
	bool is_asking =
	        holds_workers(&scheduler->checkpointer) || scheduler->checkpointer.phase == PS_CHECKPOINT_COLLECTING;

	if (is_asking && must_stop(scheduler, peer))
		start_again(scheduler);
	/* Otherwise the attempt has been postponed, perhaps for long, and may succeed now. */
	scheduler->checkpointer.pause.retry_ns = 0;
}

/* A worker that has taken no step in this job does not count: it may only be pulling. */
static bool are_far_apart(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;

	PS_FOREACH_NODE (peer, scheduler)
		if (peer->roles & TIL_PS_WORKER && peer->holding && must_stop(scheduler, peer) &&
		    peer->held_step > scheduler->restored.step && is_far_behind(&scheduler->checkpointer.pause, peer))
			return true;
	return false;
}

/*
 * A worker that has left gave its state at its last step, which the others may be just about to end. They may also
 * have fewer steps to take, so only the first attempt waits for them to get there.
 */
static void include_departed_workers(struct ps_scheduler *scheduler)
{
	struct ps_pause *pause = &scheduler->checkpointer.pause;
	uint64_t furthest = pause->step + LOCKSTEP_DISTANCE;

	if (pause->has_sync || pause->is_free_running || pause->limit_ns > FIRST_PAUSE_LIMIT_NS)
		return;
	for (uint32_t rank = 0; rank < scheduler->worker_capacity; rank++) {
		const struct ps_worker_slot *slot = &scheduler->workers[rank];

		if (slot->state == PS_SLOT_LEFT && slot->attached && !slot->incarnation && slot->step <= furthest)
			pause->step = til_max(pause->step, slot->step);
	}
}

bool ps_pause_proceed(struct ps_scheduler *scheduler)
{
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;

	/* A host loads tables on the thread that cuts, and the workers must not be held for that long. */
	if (checkpointer->phase == PS_CHECKPOINT_WAITING && !scheduler->registry.restoring &&
	    scheduler->now_ns >= checkpointer->pause.retry_ns) {
		checkpointer->pause.has_sync = scheduler->registry.has_sync;
		checkpointer->pause.collected_ns = ps_after(scheduler->now_ns, COLLECT_LIMIT_NS);
		order_workers(scheduler, PS_CHECKPOINT_COLLECTING,
		              (struct ps_message){.type = PS_ADVANCE, .number = TIL_NEVER});
	}
	if (checkpointer->phase == PS_CHECKPOINT_COLLECTING && !checkpointer->awaited_count)
		hold_workers(scheduler);
	if (checkpointer->phase == PS_CHECKPOINT_HOLDING && !checkpointer->awaited_count) {
		uint64_t named_step = checkpointer->pause.step;

		include_departed_workers(scheduler);
		if (are_far_apart(scheduler)) {
			checkpointer->pause.is_free_running = true;
			start_again(scheduler);
		} else {
			advance_workers(scheduler);
			/* The clock starts when the first worker is there, and one that has left already is. */
			if (checkpointer->pause.step > named_step)
				start_pause_clock(scheduler);
		}
	}
	return checkpointer->phase == PS_CHECKPOINT_ADVANCING && !checkpointer->awaited_count;
}

void ps_pause_release(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;

	PS_FOREACH_NODE (peer, scheduler) {
		if (peer->holding)
			ps_message_put(&peer->out, &(struct ps_message){.type = PS_RELEASE});
		peer->holding = peer->checkpoint_awaits = false;
	}
	scheduler->checkpointer.awaited_count = 0;
}

bool ps_pause_held(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	struct ps_pause *pause = &scheduler->checkpointer.pause;
	bool goes_further = message->number > pause->step;

	if (message->bytes % sizeof(struct ps_round) || message->number == TIL_NEVER)
		return false;
	if (!holds_workers(&scheduler->checkpointer) || message->id < pause->hold_order)
		return true;
	pause->step = til_max(pause->step, message->number);
	peer->held_step = message->number;
	for (size_t i = 0; i < message->bytes / sizeof(struct ps_round); i++) {
		struct ps_round round = ps_round_at(message->body, i);

		if (round.table >= scheduler->registry.count)
			return false;
		/* Nobody owes a round of a dropped table. */
		if (scheduler->registry.tables[round.table]->withdrawn)
			continue;
		if (round.number > scheduler->registry.tables[round.table]->round) {
			scheduler->registry.tables[round.table]->round = round.number;
			ps_bytes_append(&pause->new_rounds, &round, sizeof(round));
			goes_further = true;
		}
	}
	if (scheduler->checkpointer.phase == PS_CHECKPOINT_HOLDING)
		ps_checkpointer_stop_awaiting(scheduler, peer);
	else if (goes_further)
		advance_workers(scheduler);
	return true;
}

/* A worker reports its step and data position: in answer to ADVANCE, and also just before it leaves. */
bool ps_pause_reached(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;

	if (peer->worker_rank < 0 || message->bytes > TIL_PS_POSITION_MAX)
		return false;
	struct ps_worker_slot *slot = &scheduler->workers[peer->worker_rank];

	if (slot->attached && !peer->has_attached && message->number > slot->step)
		til_log(TIL_LOG_WARNING,
		        "%s trains and has attached nothing, so checkpoints keep its rank's earlier state", peer->name);
	slot->step = message->number;
	checkpointer->unsaved |= message->status != 0;
	if (!ps_position_set(&slot->position, message->body, message->bytes)) {
		ps_scheduler_fail(scheduler, -ENOMEM, "the scheduler ran out of memory");
	} else if (message->id == checkpointer->pause.order && (checkpointer->phase == PS_CHECKPOINT_COLLECTING ||
	                                                        checkpointer->phase == PS_CHECKPOINT_ADVANCING)) {
		start_pause_clock(scheduler);
		ps_checkpointer_stop_awaiting(scheduler, peer);
	}
	return true;
}

static bool is_awaited(const struct ps_control_peer *peer, const void *unused)
{
	(void)unused;
	return peer->checkpoint_awaits;
}

const char *ps_pause_delay(struct ps_scheduler *scheduler)
{
	struct ps_pause *pause = &scheduler->checkpointer.pause;
	struct ps_rank_list awaited = ps_list_nodes(scheduler, is_awaited, NULL);

	if (scheduler->checkpointer.phase == PS_CHECKPOINT_ADVANCING && pause->step > scheduler->restored.step)
		snprintf(pause->delay, sizeof(pause->delay), "%s did not finish step %llu%s", awaited.text,
		         (unsigned long long)pause->step,
		         scheduler->checkpointer.has_states
		                 ? " (attached state is saved in job.step() or til_ps_step())"
		                 : "");
	else if (*awaited.text)
		snprintf(pause->delay, sizeof(pause->delay), "%s did not %s", awaited.text,
		         scheduler->checkpointer.phase == PS_CHECKPOINT_ADVANCING ? "stop between two sync rounds"
		                                                                  : "answer");
	return *pause->delay ? pause->delay : "the saved tables did not load";
}

/* The state that such a worker gave earlier is saved, with the position that goes with it. */
static void pass_over_idle_workers(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;
	uint32_t order = scheduler->checkpointer.pause.order;

	scheduler->checkpointer.pause.collected_ns = TIL_NEVER;
	PS_FOREACH_NODE (peer, scheduler) {
		if (order != scheduler->checkpointer.pause.order || !peer->checkpoint_awaits || !peer->has_attached)
			continue;
		til_log(TIL_LOG_WARNING,
		        "%s has ended no step for %.3g s, so the checkpoint has its state of step %llu", peer->name,
		        ps_seconds(COLLECT_LIMIT_NS), (unsigned long long)scheduler->workers[peer->worker_rank].step);
		ps_checkpointer_stop_awaiting(scheduler, peer);
	}
}

uint64_t ps_pause_tick(struct ps_scheduler *scheduler)
{
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;
	struct ps_pause *pause = &checkpointer->pause;

	if (holds_workers(checkpointer) && scheduler->now_ns >= pause->end_ns) {
		bool is_urgent = !TAILQ_EMPTY(&checkpointer->waiters) || checkpointer->last_attempt;

		til_log(TIL_LOG_DEBUG, "the checkpoint is postponed: %s", ps_pause_delay(scheduler));
		start_again(scheduler);
		pause->retry_ns = ps_after(scheduler->now_ns, pause->limit_ns * (is_urgent ? 1 : RUNS_PER_PAUSE));
		pause->limit_ns *= 2;
	}
	if (checkpointer->phase == PS_CHECKPOINT_COLLECTING && scheduler->now_ns >= pause->collected_ns)
		pass_over_idle_workers(scheduler);
	if (checkpointer->phase == PS_CHECKPOINT_COLLECTING)
		return pause->collected_ns;
	if (holds_workers(checkpointer))
		return pause->end_ns;
	return checkpointer->phase == PS_CHECKPOINT_WAITING && pause->retry_ns > scheduler->now_ns ? pause->retry_ns
	                                                                                           : TIL_NEVER;
}

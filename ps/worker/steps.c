/*
 * Counting training steps, and stopping between two of them so that a checkpoint can be taken.
 *
 * A program either marks its steps with ps_worker_step(), or never does, and then each sync round is a step. Which it
 * is becomes known at the first ps_worker_step() or at the second round on some table. A checkpoint taken before then
 * could lose the program's position, so it waits for one of the two, or for FIRST_STEP_TIMEOUT_NS without any change to
 * a table.
 *
 * A round that one worker has joined cannot end without all the others. So during a hold the workers announce their
 * rounds, table by table, and none stops while it owes a push to such a round. A worker that marks its steps stops at
 * the end of a step; one that does not stops as soon as it owes nothing.
 *
 * The state that a program has attached can be had only between two steps, on its own thread. So such a worker goes on
 * to the end of its next step, unless it has already given the state of the last one. Its rounds never count as steps.
 */
#include "worker/state.h"

#define FIRST_STEP_TIMEOUT_NS UINT64_C(2000000000)
/*
 * How long a worker that owes a round keeps its other pushes waiting, at first. Shorter frees a program sooner that
 * must make those pushes first; longer gives independent threads more time to come to rest together.
 */
#define FIRST_GRACE_NS UINT64_C(10000000)
/* Each announcement walks the tables, so the rounds of this long go out together. */
#define ANNOUNCE_INTERVAL_NS UINT64_C(1000000)

enum {
	MOST_GRACE_DOUBLINGS = 6,
	ROUNDS_PER_MESSAGE = 256,
};

static bool is_round(const struct til_ps_request *request)
{
	return request->operation & TIL_PS_PUSH && ps_is_on_sync_table(request);
}

static bool must_wait(const struct til_ps_request *request)
{
	const struct ps_steps *steps = &request->worker->steps;

	if (!request->changes_table || !steps->holding)
		return false;
	if (steps->hold_at == TIL_NEVER)
		return ps_is_on_sync_table(request);
	if (steps->mode != PS_STEPS_BY_ROUND)
		return request->step >= steps->hold_at || steps->quiesced;
	if (is_round(request) && !steps->overdue)
		return request->table->rounds >= request->table->rounds_due;
	return !steps->owed;
}

/* Count a request that goes ahead. */
static inline void let_pass(struct til_ps_request *request, bool round)
{
	struct ps_steps *steps = &request->worker->steps;
	struct til_ps_table *table = request->table;

	steps->changed |= request->changes_table;
	if (!round)
		return;
	table->rounds++;
	steps->count += steps->mode == PS_STEPS_BY_ROUND;
	if (steps->holding) {
		steps->owed -= table->rounds == table->rounds_due;
		steps->has_news |= table->rounds > table->rounds_due;
	}
}

bool ps_steps_hold(struct til_ps_request *request)
{
	struct ps_steps *steps = &request->worker->steps;
	bool round = is_round(request);

	if (request->operation & TIL_PS_PUSH) {
		if (steps->mode == PS_STEPS_UNKNOWN && round && request->table->rounds && !steps->has_state) {
			steps->mode = PS_STEPS_BY_ROUND;
			steps->count++;
		}
		steps->paused = false;
		steps->begun = true;
	}
	request->step = steps->count;
	/* A request must not overtake a held one on its table. */
	if (!steps->holding || !(request->table->held || must_wait(request))) {
		let_pass(request, round);
		return false;
	}
	request->stage = PS_WAITING_FOR_CHECKPOINT;
	request->table->held++;
	TAILQ_INSERT_TAIL(&steps->held, request, waiting_link);
	return true;
}

/* Let every held request go that need not wait any more, keeping each table's order. */
static void admit_held(struct ps_worker *worker)
{
	struct til_ps_request *request, *next;

	TAILQ_FOREACH (request, &worker->steps.held, waiting_link)
		request->table->held = 0;
	for (request = TAILQ_FIRST(&worker->steps.held); request && !worker->failed; request = next) {
		next = TAILQ_NEXT(request, waiting_link);
		if (request->table->held || must_wait(request)) {
			request->table->held++;
			continue;
		}
		TAILQ_REMOVE(&worker->steps.held, request, waiting_link);
		let_pass(request, is_round(request));
		ps_request_admit(request);
	}
}

/* Whether @time_ns has come. If not, the worker is polled again when it has. */
static bool has_come(struct ps_worker *worker, uint64_t time_ns, uint64_t now_ns)
{
	if (now_ns < time_ns)
		worker->next_deadline_ns = til_min(worker->next_deadline_ns, time_ns);
	return now_ns >= time_ns;
}

/* Tell the others the step that this worker needs, and the rounds that it has joined and they may not know of. */
static void announce(struct ps_worker *worker)
{
	struct til_ps_table **tables = worker->tables.data;
	uint64_t step = worker->steps.hold_at;
	struct ps_round rounds[ROUNDS_PER_MESSAGE];
	size_t count = 0;

	worker->steps.has_news = false;
	for (uint32_t id = 0; id < worker->table_limit; id++) {
		if (!tables[id] || tables[id]->rounds <= tables[id]->rounds_due)
			continue;
		if (count == ROUNDS_PER_MESSAGE) {
			worker->options.held(worker->options.context, step, rounds, count);
			count = 0;
		}
		tables[id]->rounds_due = tables[id]->rounds;
		rounds[count++] = (struct ps_round){id, tables[id]->rounds};
	}
	worker->options.held(worker->options.context, step, rounds, count);
}

/* The program may have to make a held push before the one that it owes, so after a grace period they are let go. */
static void catch_up_by_round(struct ps_worker *worker, uint64_t now_ns)
{
	struct ps_steps *steps = &worker->steps;

	if (!steps->owed) {
		steps->overdue = false;
		steps->grace_end_ns = 0;
		return;
	}
	if (!steps->grace_end_ns)
		steps->grace_end_ns = now_ns + (FIRST_GRACE_NS << til_min(steps->times_overdue, MOST_GRACE_DOUBLINGS));
	if (!steps->overdue && has_come(worker, steps->grace_end_ns, now_ns)) {
		steps->overdue = true;
		steps->times_overdue++;
		admit_held(worker);
	}
}

/* A worker that still owes a round at the agreed step needs one step more. */
static void catch_up_by_step(struct ps_worker *worker)
{
	struct ps_steps *steps = &worker->steps;
	uint64_t needed = steps->count + (steps->owed > 0);

	if (needed > steps->hold_at) {
		steps->hold_at = needed;
		steps->has_news = true;
		admit_held(worker);
	}
}

static bool lacks_state(const struct ps_steps *steps)
{
	return steps->has_state && (steps->state_step != steps->count || steps->begun);
}

static bool may_stop(struct ps_worker *worker, uint64_t now_ns)
{
	struct ps_steps *steps = &worker->steps;

	if (steps->owed || steps->has_news)
		return false;
	/* Pushes that have begun the next step are held, so they do not make the state old. */
	if (steps->mode == PS_STEPS_BY_ROUND || steps->count >= steps->hold_at)
		return !steps->has_state || steps->state_step == steps->count;
	if (steps->mode == PS_STEPS_EXPLICIT || lacks_state(steps))
		return false;
	/* The others have gone past their first step without this worker, so it takes no part in their training. */
	if (steps->hold_at > steps->count + 1)
		return true;
	if (steps->changes_running || !steps->first_step_deadline_ns)
		steps->first_step_deadline_ns = now_ns + FIRST_STEP_TIMEOUT_NS;
	return !steps->changes_running && (steps->paused || has_come(worker, steps->first_step_deadline_ns, now_ns));
}

void ps_steps_report(struct ps_worker *worker, uint64_t now_ns)
{
	struct ps_steps *steps = &worker->steps;

	if (worker->failed)
		return;
	if (steps->mode == PS_STEPS_BY_ROUND)
		catch_up_by_round(worker, now_ns);
	else
		catch_up_by_step(worker);
	if (steps->has_news && has_come(worker, steps->announce_ns, now_ns)) {
		steps->announce_ns = now_ns + ANNOUNCE_INTERVAL_NS;
		announce(worker);
	}
	steps->quiesced = steps->quiesced || may_stop(worker, now_ns);
	if (steps->quiesced && !steps->changes_running) {
		steps->to_report = false;
		worker->options.reached(worker->options.context, steps->count + (steps->mode == PS_STEPS_UNKNOWN &&
		                                                                 steps->begun && !steps->has_state));
	}
}

void ps_worker_use_explicit_steps(struct ps_worker *worker)
{
	if (worker->steps.mode != PS_STEPS_EXPLICIT)
		worker->steps.count = worker->options.first_step;
	worker->steps.mode = PS_STEPS_EXPLICIT;
}

void ps_worker_step(struct ps_worker *worker)
{
	ps_worker_use_explicit_steps(worker);
	worker->steps.count++;
	worker->steps.begun = false;
}

void ps_worker_pause(struct ps_worker *worker)
{
	worker->steps.paused = true;
}

bool ps_worker_may_step(const struct ps_worker *worker)
{
	const struct ps_steps *steps = &worker->steps;

	return (steps->count < steps->hold_at || steps->mode == PS_STEPS_BY_ROUND) && !steps->quiesced;
}

uint64_t ps_worker_steps(const struct ps_worker *worker)
{
	return worker->steps.count;
}

bool ps_worker_take_changed(struct ps_worker *worker)
{
	bool changed = worker->steps.changed;

	worker->steps.changed = worker->steps.changes_running;
	return changed;
}

uint64_t ps_worker_hold(struct ps_worker *worker)
{
	struct til_ps_table **tables = worker->tables.data;
	struct ps_steps *steps = &worker->steps;

	for (uint32_t id = 0; id < worker->table_limit; id++)
		if (tables[id])
			tables[id]->rounds_due = 0;
	steps->holding = true;
	/* A count of rounds need not match the others' counts, so it asks for no step. */
	steps->hold_at = steps->mode == PS_STEPS_BY_ROUND ? worker->options.first_step
	                                                  : steps->count + (steps->begun || lacks_state(steps));
	announce(worker);
	return steps->hold_at;
}

void ps_worker_expect_round(struct ps_worker *worker, struct ps_round round)
{
	struct til_ps_table **tables = worker->tables.data;
	struct til_ps_table *table = round.table < worker->table_limit ? tables[round.table] : NULL;

	if (!table || !worker->steps.holding || round.number <= table->rounds_due)
		return;
	worker->steps.owed += table->rounds >= table->rounds_due && table->rounds < round.number;
	table->rounds_due = round.number;
}

bool ps_worker_advance_to(struct ps_worker *worker, uint64_t step)
{
	struct ps_steps *steps = &worker->steps;

	steps->holding = true;
	steps->quiesced = false;
	steps->to_report = step != TIL_NEVER;
	steps->hold_at = til_max(steps->hold_at, step);
	steps->owes_state = step == TIL_NEVER && lacks_state(steps);
	admit_held(worker);
	return step == TIL_NEVER && !steps->owes_state;
}

void ps_worker_release(struct ps_worker *worker)
{
	struct ps_steps *steps = &worker->steps;

	steps->holding = steps->to_report = steps->quiesced = steps->overdue = steps->owes_state = false;
	steps->owed = steps->times_overdue = 0;
	steps->first_step_deadline_ns = steps->grace_end_ns = 0;
	steps->hold_at = TIL_NEVER;
	admit_held(worker);
}

bool ps_worker_needs_state(const struct ps_worker *worker)
{
	const struct ps_steps *steps = &worker->steps;

	return steps->has_state && (steps->owes_state || steps->count >= steps->hold_at);
}

bool ps_worker_awaits_state(const struct ps_worker *worker, bool even_mid_step)
{
	const struct ps_steps *steps = &worker->steps;
	bool is_due = steps->owes_state || (steps->hold_at != TIL_NEVER && steps->count < steps->hold_at);

	return is_due && lacks_state(steps) && (even_mid_step || !steps->begun);
}

bool ps_worker_state_saved(struct ps_worker *worker, bool is_idle)
{
	struct ps_steps *steps = &worker->steps;
	bool was_owed = steps->owes_state;

	if (steps->mode == PS_STEPS_BY_ROUND)
		ps_worker_use_explicit_steps(worker);
	steps->has_state = true;
	steps->owes_state = false;
	steps->state_step = steps->count;
	steps->begun &= !is_idle;
	return was_owed;
}

void ps_worker_state_failed(struct ps_worker *worker)
{
	struct ps_steps *steps = &worker->steps;

	if (steps->has_state && steps->count >= steps->hold_at && steps->state_step != steps->count) {
		steps->hold_at = steps->count + 1;
		steps->has_news = true;
		admit_held(worker);
	}
}

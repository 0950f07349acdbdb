/*
 * Counting training steps, and stopping between two of them so that a checkpoint can be taken.
 *
 * A program either marks its steps with ps_worker_step(), or never does, and then each sync round is a step. Which it
 * is becomes known at the first ps_worker_step() or at the second round on some table. A checkpoint taken before then
 * could lose the program's position, so it waits for one of the two, or for FIRST_STEP_TIMEOUT_NS without any change to
 * a table.
 */
#include "worker/state.h"

#define FIRST_STEP_TIMEOUT_NS UINT64_C(2000000000)

static bool changes_sync_table(const struct til_ps_request *request)
{
	return request->changes_table && request->table->spec.options.consistency == TIL_PS_SYNC;
}

static bool must_wait(const struct til_ps_request *request)
{
	const struct ps_steps *steps = &request->worker->steps;

	return request->changes_table && (request->step >= steps->hold_at || steps->quiesced ||
	                                  (steps->holds_sync && changes_sync_table(request)));
}

static void count_push(struct til_ps_request *request)
{
	struct ps_steps *steps = &request->worker->steps;
	bool is_round = changes_sync_table(request);

	if (steps->mode == PS_STEPS_UNKNOWN && is_round && request->table->had_round) {
		steps->mode = PS_STEPS_BY_ROUND;
		request->step = ++steps->count;
	}
	request->table->had_round = is_round;
	steps->paused = false;
	steps->begun = steps->mode != PS_STEPS_BY_ROUND;
	steps->count += steps->mode == PS_STEPS_BY_ROUND && is_round;
}

bool ps_steps_hold(struct til_ps_request *request)
{
	struct ps_steps *steps = &request->worker->steps;

	request->step = steps->count;
	if (request->operation & TIL_PS_PUSH)
		count_push(request);
	/* A pull behind a held push must not overtake it. */
	if (TAILQ_EMPTY(&steps->held) && !must_wait(request))
		return false;
	request->stage = PS_WAITING_FOR_CHECKPOINT;
	TAILQ_INSERT_TAIL(&steps->held, request, waiting_link);
	return true;
}

static void move_hold(struct ps_worker *worker, uint64_t step)
{
	struct til_ps_request *request;

	worker->steps.hold_at = step;
	while (!worker->failed && (request = TAILQ_FIRST(&worker->steps.held)) && !must_wait(request)) {
		TAILQ_REMOVE(&worker->steps.held, request, waiting_link);
		ps_request_admit(request);
	}
}

static bool has_stopped_in_first_step(struct ps_worker *worker, uint64_t now_ns)
{
	struct ps_steps *steps = &worker->steps;

	if (steps->mode != PS_STEPS_UNKNOWN || steps->count + steps->begun < steps->hold_at)
		return false;
	if (!steps->first_step_deadline_ns)
		steps->first_step_deadline_ns = now_ns + FIRST_STEP_TIMEOUT_NS;
	if (steps->paused || now_ns >= steps->first_step_deadline_ns)
		return true;
	worker->next_deadline_ns = til_min(worker->next_deadline_ns, steps->first_step_deadline_ns);
	return false;
}

void ps_steps_report(struct ps_worker *worker, uint64_t now_ns)
{
	struct ps_steps *steps = &worker->steps;

	if (worker->failed || steps->changes_running) {
		steps->first_step_deadline_ns = 0;
	} else if (steps->count >= steps->hold_at || has_stopped_in_first_step(worker, now_ns)) {
		steps->to_report = false;
		steps->quiesced = true;
		worker->options.reached(worker->options.context, steps->hold_at);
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
	return worker->steps.count < worker->steps.hold_at && !worker->steps.quiesced;
}

uint64_t ps_worker_steps(const struct ps_worker *worker)
{
	return worker->steps.count;
}

uint64_t ps_worker_hold(struct ps_worker *worker)
{
	worker->steps.hold_at = worker->steps.count + worker->steps.begun;
	return worker->steps.hold_at;
}

void ps_worker_advance_to(struct ps_worker *worker, uint64_t step)
{
	worker->steps.to_report = step != TIL_NEVER;
	worker->steps.holds_sync = step == TIL_NEVER;
	worker->steps.first_step_deadline_ns = 0;
	move_hold(worker, step);
}

void ps_worker_release(struct ps_worker *worker)
{
	worker->steps.to_report = worker->steps.quiesced = worker->steps.holds_sync = false;
	move_hold(worker, TIL_NEVER);
}

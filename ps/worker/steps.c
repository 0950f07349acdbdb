/* Counting steps, and coming to rest between two of them so that a checkpoint can be cut. */
#include "worker/state.h"

bool ps_steps_hold(struct til_ps_request *request)
{
	struct ps_worker *worker = request->worker;
	bool is_round = request->operation & TIL_PS_PUSH && request->table->spec.options.consistency == TIL_PS_SYNC;

	request->step = worker->steps.count;
	if (worker->steps.by_hand)
		worker->steps.begun |= request->operation & TIL_PS_PUSH;
	else
		worker->steps.count += is_round;
	/* A pull behind a held push must not overtake it. */
	if (TAILQ_EMPTY(&worker->steps.held) && !(request->changes_table && request->step >= worker->steps.hold_at))
		return false;
	request->stage = PS_HELD_FOR_STEP;
	TAILQ_INSERT_TAIL(&worker->steps.held, request, waiting_link);
	return true;
}

static void move_hold(struct ps_worker *worker, uint64_t step)
{
	struct til_ps_request *request;

	worker->steps.hold_at = step;
	while (!worker->failed && (request = TAILQ_FIRST(&worker->steps.held)) &&
	       !(request->changes_table && request->step >= step)) {
		TAILQ_REMOVE(&worker->steps.held, request, waiting_link);
		ps_request_admit(request);
	}
}

void ps_steps_report(struct ps_worker *worker)
{
	if (worker->failed || worker->steps.count < worker->steps.hold_at || worker->steps.changes_running)
		return;
	worker->steps.to_report = false;
	worker->options.reached(worker->options.context, worker->steps.hold_at);
}

void ps_worker_count_steps_by_hand(struct ps_worker *worker)
{
	if (!worker->steps.by_hand)
		worker->steps.count = worker->options.first_step;
	worker->steps.by_hand = true;
}

void ps_worker_step(struct ps_worker *worker)
{
	ps_worker_count_steps_by_hand(worker);
	worker->steps.count++;
	worker->steps.begun = false;
}

bool ps_worker_may_step(const struct ps_worker *worker)
{
	return worker->steps.count < worker->steps.hold_at;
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
	worker->steps.to_report = true;
	move_hold(worker, step);
}

void ps_worker_release(struct ps_worker *worker)
{
	worker->steps.to_report = false;
	move_hold(worker, TIL_NEVER);
}

/* Giving a request up, at its deadline or when its wait is interrupted. */
#include "worker/state.h"

#include <stdio.h>

/* Whether the leg can be forgotten, with its shard and the caller's memory none the worse. */
static bool may_be_given_up(const struct ps_leg *leg)
{
	if (!leg->tx.head_sent)
		return !leg->request->changes_table && leg->head.op != PS_OP_COLLECTIVE;
	/* The answer to a receive is the only copy of its tensor. */
	return !leg->tx.queued && !leg->tx.unacknowledged && !leg->rx.window_open && leg->head.op != PS_OP_TAKE;
}

static void give_up(struct til_ps_request *request, int error, const char *why)
{
	struct ps_leg *leg;

	if (request->status)
		return;
	ps_request_note_error(request, error, why);
	LIST_FOREACH (leg, &request->legs, sibling) {
		if (!may_be_given_up(leg)) {
			ps_worker_break(request->worker, "worker %u gave up: %s", request->worker->options.rank, why);
			return;
		}
	}
	if (ps_takes_turns(request) && request->operation & TIL_PS_PUSH)
		request->table->stuck = true;
	while ((leg = LIST_FIRST(&request->legs))) {
		LIST_REMOVE(leg, sibling);
		leg->request = NULL;
		leg->route->legs--;
		if (!leg->tx.head_sent)
			ps_leg_free(leg);
	}
	ps_request_withdraw(request);
}

void ps_request_cancel(struct til_ps_request *request, int error, const char *why)
{
	if (request->stage <= PS_ISSUED)
		give_up(request, error, why);
}

static const char *describe_wait(const struct til_ps_request *request, char text[TIL_ERROR_MAX])
{
	if (request->sentence)
		return request->sentence;
	if (request->stage == PS_HELD_FOR_STEP)
		return "it waits for a checkpoint to be cut";
	if (LIST_EMPTY(&request->legs))
		return "it waits for an earlier request on the table";
	snprintf(text, TIL_ERROR_MAX, "%s has not answered%s", LIST_FIRST(&request->legs)->route->shard->name,
	         ps_takes_turns(request) || LIST_FIRST(&request->legs)->head.op == PS_OP_COLLECTIVE
	                 ? ", or waits for other workers"
	                 : "");
	return text;
}

static void time_out(struct til_ps_request *request)
{
	char wait[TIL_ERROR_MAX], why[TIL_ERROR_MAX], table[TIL_PS_NAME_MAX + 16] = "";

	if (request->table)
		snprintf(table, sizeof(table), " on table \"%s\"", request->table->spec.name);
	snprintf(why, sizeof(why), "%s%s timed out after %g s: %s; the `timeout` setting allows more",
	         request->kind->name, table, (double)request->timeout_ns / 1e9, describe_wait(request, wait));
	/* One shard's error does not excuse another from answering in time. */
	if (request->status && !request->worker->broken)
		ps_worker_break(request->worker, "worker %u gave up: %s", request->worker->options.rank, why);
	give_up(request, -ETIMEDOUT, why);
}

void ps_watch_deadlines(struct ps_worker *worker, uint64_t now_ns)
{
	worker->next_deadline_ns = TIL_NEVER;
	for (struct til_ps_request *request = TAILQ_FIRST(&worker->running), *next; request; request = next) {
		next = TAILQ_NEXT(request, link);
		if (ps_deadline_of(request) <= now_ns)
			time_out(request);
		else
			worker->next_deadline_ns = til_min(worker->next_deadline_ns, ps_deadline_of(request));
	}
}

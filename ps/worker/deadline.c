/* Cancelling a request, at its deadline or when its wait is interrupted. */
#include "worker/state.h"

#include <stdio.h>

/* Whether the subrequest can be abandoned without leaving its shard inconsistent or the caller's memory in use. */
static bool can_cancel(const struct ps_subrequest *sub)
{
	if (!sub->tx.header_sent)
		return !sub->request->changes_table && !(sub->tx.was_sent && sub->header.op == PS_OP_TAKE);
	/* The answer to a receive is the only copy of its tensor. */
	return !sub->tx.queued && !sub->tx.unacknowledged && !sub->rx.window_open && sub->header.op != PS_OP_TAKE;
}

void ps_request_cancel(struct til_ps_request *request, int error, const char *why)
{
	struct ps_subrequest *sub;
	bool is_safe = true;

	if (request->status || request->stage > PS_ISSUED)
		return;
	ps_request_note_error(request, error, why);
	LIST_FOREACH (sub, &request->subrequests, sibling)
		is_safe &= can_cancel(sub);
	if (!is_safe || (request->group_op && !ps_collective_detach(request))) {
		ps_worker_report_fatal(request->worker, "%s gave up: %s", request->worker->name, why);
		return;
	}
	if (ps_is_on_sync_table(request) && request->operation & TIL_PS_PUSH)
		request->table->out_of_step = true;
	while ((sub = LIST_FIRST(&request->subrequests))) {
		LIST_REMOVE(sub, sibling);
		sub->request = NULL;
		sub->conn->subrequests--;
		if (!sub->tx.header_sent)
			ps_subrequest_free(sub);
	}
	ps_request_withdraw(request);
}

static const char *describe_wait(const struct til_ps_request *request, char text[TIL_ERROR_MAX])
{
	if (request->group_op && ps_collective_describe_wait(request, text))
		return text;
	if (request->error_text)
		return request->error_text;
	if (request->stage == PS_WAITING_FOR_CHECKPOINT)
		return "it waits for a checkpoint";
	if (LIST_EMPTY(&request->subrequests))
		return "it waits for an earlier request on the table";
	snprintf(text, TIL_ERROR_MAX, "%s has not answered%s", LIST_FIRST(&request->subrequests)->conn->shard->name,
	         ps_is_on_sync_table(request) || request->group_op ? ", or waits for other workers" : "");
	return text;
}

static void time_out(struct til_ps_request *request)
{
	char wait[TIL_ERROR_MAX], why[TIL_ERROR_MAX], table[TIL_PS_NAME_MAX + 16] = "";
	const char *cure = request->timeout_ns == request->worker->options.timeout_ns
	                           ? "the `timeout` setting allows more"
	                           : "give the call, or its PyTorch process group, a longer timeout";

	if (request->table)
		snprintf(table, sizeof(table), " on table \"%s\"", request->table->spec.name);
	snprintf(why, sizeof(why), "%s%s timed out after %g s: %s; %s", request->kind->name, table,
	         (double)request->timeout_ns / 1e9, describe_wait(request, wait), cure);
	/* One shard has replied with an error and another not at all. The request cannot end safely. */
	if (request->status && !request->worker->broken)
		ps_worker_report_fatal(request->worker, "%s gave up: %s", request->worker->name, why);
	ps_request_cancel(request, -ETIMEDOUT, why);
}

/* Most requests end before any deadline is checked, so they enter the heap only here. The newest are last in running.
 */
void ps_check_deadlines(struct ps_worker *worker, uint64_t now_ns)
{
	struct til_ps_request *request = TAILQ_LAST(&worker->running, ps_request_list);

	for (; request && !request->by_deadline.link; request = TAILQ_PREV(request, ps_request_list, link))
		ps_heap_insert(&worker->deadlines, &request->by_deadline, ps_deadline_of(request));
	while (worker->deadlines && worker->deadlines->key <= now_ns) {
		request = PS_OWNER_OF(worker->deadlines, struct til_ps_request, by_deadline);
		ps_heap_remove(&request->by_deadline);
		/* A suspension has moved the deadline since it became the key. */
		if (ps_deadline_of(request) > now_ns)
			ps_heap_insert(&worker->deadlines, &request->by_deadline, ps_deadline_of(request));
		else
			time_out(request);
	}

	uint64_t redial_ns = worker->redials ? ps_failover_tend(worker, now_ns) : TIL_NEVER;

	worker->next_deadline_ns = worker->deadlines ? til_min(worker->deadlines->key, redial_ns) : redial_ns;
}

void ps_worker_extend_deadlines(struct ps_worker *worker, uint64_t extra_ns)
{
	struct til_ps_request *request;

	TAILQ_FOREACH (request, &worker->running, link)
		if (request->started_ns)
			request->started_ns += extra_ns;
}

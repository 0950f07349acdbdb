/* Barriers. There is one for each set of roles, and it opens when enough calls have arrived. */
#include "cluster/scheduler/internal.h"

#include <errno.h>
#include <stdlib.h>

/* By default a barrier needs one call from each node, for each of its roles that is in the set. */
static uint32_t default_calls(const struct ps_scheduler *scheduler, unsigned roles)
{
	uint32_t calls = 0;

	if (roles & TIL_PS_WORKER)
		calls += scheduler->config.elastic ? scheduler->workers_present : scheduler->worker_count;
	if (roles & TIL_PS_SERVER)
		calls += ps_has_replicas(scheduler) ? ps_servers_count(scheduler) : scheduler->config.servers;
	if (roles & TIL_PS_SCHEDULER)
		calls += scheduler->local && scheduler->local->roles & TIL_PS_SCHEDULER;
	return calls;
}

static uint32_t needed_calls(const struct ps_scheduler *scheduler, unsigned roles)
{
	return scheduler->barriers[roles].calls ? scheduler->barriers[roles].calls : default_calls(scheduler, roles);
}

/* A lost worker's replacement has `join-timeout` to come, as the initial workers had. */
static bool is_gone_for_good(const struct ps_scheduler *scheduler, const struct ps_worker_slot *slot)
{
	if (slot->state != PS_SLOT_DIED)
		return slot->state == PS_SLOT_LEFT;
	return !slot->peer && (slot->given_up || scheduler->phase == PS_JOB_ENDED ||
	                       scheduler->now_ns - slot->changed_ns >= scheduler->config.join_timeout_ns);
}

/* ps-lite asks for a call from every initial worker. An elastic job does without those that are gone for good. */
static bool is_complete(const struct ps_scheduler *scheduler, unsigned roles)
{
	uint32_t calls = scheduler->barriers[roles].arrived, needed = needed_calls(scheduler, roles);

	if (calls < needed && scheduler->config.elastic && roles & TIL_PS_WORKER &&
	    calls >= default_calls(scheduler, roles) &&
	    needed == scheduler->config.workers + default_calls(scheduler, roles & ~TIL_PS_WORKER))
		for (uint32_t rank = 0; rank < scheduler->worker_count; rank++)
			if (is_gone_for_good(scheduler, &scheduler->workers[rank]))
				calls += til_max(scheduler->workers[rank].logical_workers, 1);
	return calls >= needed;
}

static void fail_barrier(struct ps_barrier *barrier, int status, const char *why)
{
	ps_waiters_answer_all(&barrier->waiters, status, why);
	barrier->arrived = 0;
}

/* Opens the barrier. Callers of til_ps_checkpoint() all ask for theirs here, so that they share one checkpoint. */
static void pass(struct ps_scheduler *scheduler, struct ps_barrier *barrier)
{
	struct ps_waiter *waiter;

	TAILQ_FOREACH (waiter, &barrier->waiters, link) {
		if (waiter->wants_checkpoint)
			ps_checkpointer_ask(scheduler, waiter->peer, waiter->request);
		else
			ps_control_peer_reply(waiter->peer, waiter->request, 0, 0, "");
	}
	barrier->passed++;
	barrier->arrived -= ps_waiters_drop(&barrier->waiters, NULL);
	assert(!barrier->arrived);
}

/* Whether a node that the barrier needs has left the job. If so, @why names it. */
static bool can_never_finish(const struct ps_scheduler *scheduler, unsigned roles, char why[TIL_ERROR_MAX])
{
	if (needed_calls(scheduler, roles) < default_calls(scheduler, roles))
		return false;
	if (roles & TIL_PS_WORKER && scheduler->workers_left && !scheduler->config.elastic)
		for (uint32_t rank = 0; rank < scheduler->worker_count; rank++)
			if (scheduler->workers[rank].state == PS_SLOT_LEFT)
				return snprintf(why, TIL_ERROR_MAX, "the barrier can never finish: %s has left the job",
				                scheduler->workers[rank].name);
	if (roles & TIL_PS_SERVER && scheduler->phase == PS_JOB_ENDED && !ps_has_replicas(scheduler))
		for (uint32_t rank = 0; rank < scheduler->config.servers; rank++)
			if (!scheduler->servers[rank])
				return snprintf(why, TIL_ERROR_MAX,
				                "the barrier can never finish: server %u has left the job", rank);
	return false;
}

static void review(struct ps_scheduler *scheduler, unsigned roles)
{
	struct ps_barrier *barrier = &scheduler->barriers[roles];
	char why[TIL_ERROR_MAX];

	if (!barrier->arrived)
		return;
	if (is_complete(scheduler, roles))
		pass(scheduler, barrier);
	else if (can_never_finish(scheduler, roles, why))
		fail_barrier(barrier, -EPIPE, why);
}

void ps_barriers_review(struct ps_scheduler *scheduler)
{
	for (unsigned roles = 1; roles <= PS_ALL_ROLES; roles++)
		review(scheduler, roles);
}

/* A waiting server starts no slow-barrier timer: it may enter the final barrier long before the workers finish. */
static void note_arrival(struct ps_scheduler *scheduler, unsigned roles, const struct ps_control_peer *peer)
{
	struct ps_barrier *barrier = &scheduler->barriers[roles];

	barrier->arrived++;
	barrier->deadline_ns = til_min(barrier->deadline_ns, TAILQ_LAST(&barrier->waiters, ps_waiters)->deadline_ns);
	if (barrier->warn_at_ns == TIL_NEVER && (peer->roles & TIL_PS_WORKER || !(roles & TIL_PS_WORKER)))
		barrier->warn_at_ns = ps_after(scheduler->now_ns, scheduler->config.slow_warning_ns);
}

/*
 * With replicas a call counts only if it bears the number of the barrier that is now filling. One that an earlier
 * scheduler has opened is passed at once. member/requests.c says why.
 */
static bool has_current_number(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                               const struct ps_message *call)
{
	const struct ps_barrier *barrier = &scheduler->barriers[call->role];
	uint64_t number;

	memcpy(&number, call->body, sizeof(number));
	if (number == barrier->passed + 1)
		return true;
	if (!number || number > barrier->passed_before)
		ps_message_put(&peer->out, &(struct ps_message){.type = PS_BARRIER_NUMBER,
		                                                .id = call->id,
		                                                .role = call->role,
		                                                .number = barrier->passed + 1});
	else if (call->status && number > barrier->checkpointed_before)
		ps_checkpointer_ask(scheduler, peer, call->id);
	else
		ps_control_peer_reply(peer, call->id, 0, 0, "");
	return false;
}

bool ps_barriers_enter(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	char why[TIL_ERROR_MAX];

	if (!message->role || message->role > PS_ALL_ROLES)
		return false;
	struct ps_barrier *barrier = &scheduler->barriers[message->role];

	if (!(peer->roles & message->role)) {
		ps_control_peer_reply(peer, message->id, -EINVAL, 0, "this process has none of the barrier's roles");
		return true;
	}
	if (message->bytes == sizeof(uint64_t) && !has_current_number(scheduler, peer, message))
		return true;
	if (!barrier->arrived) {
		barrier->calls = message->rank;
		barrier->warn_at_ns = TIL_NEVER;
	}
	if (needed_calls(scheduler, message->role) !=
	    (message->rank ? message->rank : default_calls(scheduler, message->role))) {
		snprintf(why, sizeof(why), "%s waits in this barrier for %u calls, and %s for another number",
		         TAILQ_FIRST(&barrier->waiters)->peer->name, needed_calls(scheduler, message->role),
		         peer->name);
		ps_control_peer_reply(peer, message->id, -EINVAL, 0, why);
	} else if (ps_waiters_add(scheduler, &barrier->waiters, peer, message->id, message->number)) {
		TAILQ_LAST(&barrier->waiters, ps_waiters)->wants_checkpoint = message->status;
		note_arrival(scheduler, message->role, peer);
		review(scheduler, message->role);
	}
	return true;
}

bool ps_barriers_withdraw(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                          const struct ps_message *message)
{
	struct ps_waiter *waiter;

	for (unsigned roles = 1; roles <= PS_ALL_ROLES; roles++) {
		struct ps_barrier *barrier = &scheduler->barriers[roles];

		TAILQ_FOREACH (waiter, &barrier->waiters, link) {
			if (waiter->peer == peer && waiter->request == message->id) {
				ps_waiters_answer(&barrier->waiters, waiter, -EINTR, 0, "interrupted");
				barrier->arrived--;
				return true;
			}
		}
	}
	return true;
}

static bool is_absent(const struct ps_control_peer *peer, const void *roles)
{
	return peer->roles & *(const unsigned *)roles && !peer->in_barrier;
}

static struct ps_rank_list list_absent(struct ps_scheduler *scheduler, unsigned roles)
{
	struct ps_barrier *barrier = &scheduler->barriers[roles];
	struct ps_waiter *waiter;
	struct ps_control_peer *peer;

	PS_FOREACH_NODE (peer, scheduler)
		peer->in_barrier = false;
	TAILQ_FOREACH (waiter, &barrier->waiters, link)
		waiter->peer->in_barrier = true;
	struct ps_rank_list list = ps_list_nodes(scheduler, is_absent, &roles);

	if (!*list.text)
		snprintf(list.text, sizeof(list.text), "%u more of its %u calls",
		         needed_calls(scheduler, roles) - barrier->arrived, needed_calls(scheduler, roles));
	return list;
}

/* Names the absent nodes in the log of the worker that has waited longest. The interval doubles each time. */
static void warn(struct ps_scheduler *scheduler, unsigned roles)
{
	struct ps_barrier *barrier = &scheduler->barriers[roles];
	struct ps_waiter *first = TAILQ_FIRST(&barrier->waiters);
	char text[TIL_ERROR_MAX];

	while (!(first->peer->roles & TIL_PS_WORKER) && TAILQ_NEXT(first, link))
		first = TAILQ_NEXT(first, link);
	uint64_t waited_ns = scheduler->now_ns - first->since_ns;

	snprintf(text, sizeof(text), "a barrier has waited %.3g s for %s", ps_seconds(waited_ns),
	         list_absent(scheduler, roles).text);
	ps_message_put_text(&first->peer->out, (struct ps_message){.type = PS_NOTICE}, text);
	barrier->warn_at_ns = ps_after(scheduler->now_ns, waited_ns + scheduler->config.slow_warning_ns);
}

/*
 * One caller's timeout fails the barrier for all, or the others would later blame that caller for being absent. An
 * elastic job can go on without that caller, so there it fails alone.
 */
static void time_out(struct ps_scheduler *scheduler, unsigned roles, struct ps_waiter *waiter)
{
	char why[TIL_ERROR_MAX];

	snprintf(why, sizeof(why), "the barrier waited %.3g s for %s; raise `timeout` if that is normal",
	         ps_seconds(waiter->deadline_ns - waiter->since_ns), list_absent(scheduler, roles).text);
	if (!ps_peer_is_expendable(scheduler, waiter->peer)) {
		fail_barrier(&scheduler->barriers[roles], -ETIMEDOUT, why);
		return;
	}
	ps_waiters_answer(&scheduler->barriers[roles].waiters, waiter, -ETIMEDOUT, 0, why);
	scheduler->barriers[roles].arrived--;
}

/* Times out the callers that are due, and finds the deadline of the next. */
static void check_deadlines(struct ps_scheduler *scheduler, unsigned roles)
{
	struct ps_barrier *barrier = &scheduler->barriers[roles];

	barrier->deadline_ns = TIL_NEVER;
	for (struct ps_waiter *waiter = TAILQ_FIRST(&barrier->waiters), *next; barrier->arrived && waiter;
	     waiter = next) {
		next = TAILQ_NEXT(waiter, link);
		if (scheduler->now_ns >= waiter->deadline_ns)
			time_out(scheduler, roles, waiter);
		else
			barrier->deadline_ns = til_min(barrier->deadline_ns, waiter->deadline_ns);
	}
}

uint64_t ps_barriers_tick(struct ps_scheduler *scheduler)
{
	uint64_t next_ns = TIL_NEVER;

	for (unsigned roles = 1; roles <= PS_ALL_ROLES; roles++) {
		struct ps_barrier *barrier = &scheduler->barriers[roles];

		/* The wait for a replacement needs no timer of its own: each heartbeat brings a tick. */
		if (barrier->arrived && is_complete(scheduler, roles))
			pass(scheduler, barrier);
		if (scheduler->now_ns >= barrier->deadline_ns)
			check_deadlines(scheduler, roles);
		if (!barrier->arrived)
			continue;
		if (scheduler->now_ns >= barrier->warn_at_ns)
			warn(scheduler, roles);
		next_ns = til_min(next_ns, til_min(barrier->deadline_ns, barrier->warn_at_ns));
	}
	return next_ns;
}

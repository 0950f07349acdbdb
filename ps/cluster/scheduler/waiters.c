/* Requests that wait for a reply, and the lists of ranks that name in an error whom they waited for. */
#include "cluster/scheduler/internal.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum {
	RUNS_NAMED = 6
};

struct ps_waiter *ps_waiters_add(struct ps_scheduler *scheduler, struct ps_waiters *waiters,
                                 struct ps_control_peer *peer, uint32_t request, uint64_t timeout_ns)
{
	struct ps_waiter *waiter = malloc(sizeof(*waiter));

	assert(peer->admitted);
	if (!waiter) {
		ps_scheduler_fail(scheduler, -ENOMEM, "the scheduler ran out of memory");
		return NULL;
	}
	*waiter = (struct ps_waiter){.peer = peer,
	                             .request = request,
	                             .since_ns = scheduler->now_ns,
	                             .deadline_ns = ps_after(scheduler->now_ns, timeout_ns)};
	TAILQ_INSERT_TAIL(waiters, waiter, link);
	return waiter;
}

void ps_waiters_answer(struct ps_waiters *waiters, struct ps_waiter *waiter, int status, uint64_t number,
                       const char *why)
{
	ps_control_peer_reply(waiter->peer, waiter->request, status, number, why);
	TAILQ_REMOVE(waiters, waiter, link);
	free(waiter);
}

void ps_waiters_answer_all(struct ps_waiters *waiters, int status, const char *why)
{
	struct ps_waiter *waiter;

	TAILQ_FOREACH (waiter, waiters, link)
		ps_control_peer_reply(waiter->peer, waiter->request, status, 0, why);
	ps_waiters_drop(waiters, NULL);
}

uint32_t ps_waiters_drop(struct ps_waiters *waiters, const struct ps_control_peer *peer)
{
	struct ps_waiter *waiter = TAILQ_FIRST(waiters);
	uint32_t dropped = 0;

	TAILQ_INIT(waiters);
	for (struct ps_waiter *next; waiter; waiter = next) {
		next = TAILQ_NEXT(waiter, link);
		if (peer && waiter->peer != peer) {
			TAILQ_INSERT_TAIL(waiters, waiter, link);
		} else {
			free(waiter);
			dropped++;
		}
	}
	return dropped;
}

void ps_waiters_drop_everywhere(struct ps_scheduler *scheduler, const struct ps_control_peer *peer)
{
	for (int roles = 0; roles <= PS_ALL_ROLES; roles++)
		scheduler->barriers[roles].arrived -= ps_waiters_drop(&scheduler->barriers[roles].waiters, peer);
	ps_waiters_drop(&scheduler->registry.waiters, peer);
	ps_waiters_drop(&scheduler->checkpointer.waiters, peer);
	ps_waiters_drop(&scheduler->checkpointer.next_waiters, peer);
}

void ps_unconfirmed_push(struct ps_scheduler *scheduler, struct ps_bytes *queue, uint32_t number)
{
	ps_bytes_append(queue, &number, sizeof(number));
	if (queue->broken)
		ps_scheduler_fail(scheduler, -ENOMEM, "the scheduler ran out of memory");
}

bool ps_unconfirmed_pop(struct ps_bytes *queue, uint32_t *number)
{
	if (!ps_bytes_size(queue))
		return false;
	memcpy(number, queue->data + queue->begin, sizeof(*number));
	ps_bytes_consume(queue, sizeof(*number));
	return true;
}

bool ps_unconfirmed_take(struct ps_bytes *queue, uint64_t number)
{
	uint32_t oldest;

	if (!ps_bytes_size(queue))
		return false;
	memcpy(&oldest, queue->data + queue->begin, sizeof(oldest));
	return oldest == number && ps_unconfirmed_pop(queue, &oldest);
}

TIL_PRINTF(2, 3) static void append(struct ps_rank_list *list, const char *format, ...)
{
	size_t used = strlen(list->text);
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(list->text + used, sizeof(list->text) - used, format, arguments);
	va_end(arguments);
}

void ps_rank_list_add(struct ps_rank_list *list, const char *role, const bool *listed, uint32_t count)
{
	uint32_t unnamed = 0, runs = 0;

	for (uint32_t rank = 0; rank < count; rank++)
		unnamed += listed[rank];
	if (!unnamed)
		return;
	append(list, "%s%s%s", *list->text ? " and " : "", role, unnamed > 1 ? "s" : "");
	for (uint32_t first = 0; first < count && runs < RUNS_NAMED; first++) {
		uint32_t last = first;

		if (!listed[first])
			continue;
		while (last + 1 < count && listed[last + 1])
			last++;
		append(list, "%s %u", runs++ ? "," : "", first);
		if (last > first)
			append(list, last > first + 1 ? "-%u" : ", %u", last);
		unnamed -= last - first + 1;
		first = last;
	}
	if (unnamed)
		append(list, " and %u more", unnamed);
}

void ps_rank_list_add_name(struct ps_rank_list *list, const char *name)
{
	size_t used = strlen(list->text);

	if (used && list->text[used - 1] == '.')
		return;
	if (used + strlen(name) + sizeof(", \"\", ...") > sizeof(list->text))
		append(list, ", ...");
	else
		append(list, "%s\"%s\"", used ? ", " : "", name);
}

struct ps_rank_list ps_list_nodes(struct ps_scheduler *scheduler,
                                  bool (*listed)(const struct ps_control_peer *peer, const void *context),
                                  const void *context)
{
	bool workers[PS_MAX_WORKERS] = {0}, servers[PS_MAX_SERVERS] = {0}, own_process = false;
	struct ps_rank_list list = {""};
	struct ps_control_peer *peer;

	PS_FOREACH_NODE (peer, scheduler) {
		if (!listed(peer, context))
			continue;
		if (peer->worker_rank >= 0)
			workers[peer->worker_rank] = true;
		else if (peer->server_rank >= 0)
			servers[peer->server_rank] = true;
		else
			own_process = true;
	}
	ps_rank_list_add(&list, "worker", workers, scheduler->worker_capacity);
	ps_rank_list_add(&list, "server", servers, PS_MAX_SERVERS);
	if (own_process)
		append(&list, "%sthe scheduler", *list.text ? " and " : "");
	return list;
}

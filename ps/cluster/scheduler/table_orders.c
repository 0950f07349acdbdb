/* Has every host make and drop the job's tables, in the same order, and answers the workers that wait for that. */
#include "cluster/scheduler/internal.h"

#include <errno.h>

void ps_registry_send_table(struct ps_control_peer *host, struct ps_registered_table *table, bool restores)
{
	struct ps_bytes body = {0};

	ps_code_spec(&(struct ps_codec){.out = &body}, &table->spec);
	ps_message_put_body(&host->out,
	                    (struct ps_message){.type = PS_MAKE_TABLE, .status = restores, .number = table->id}, &body);
}

void ps_registry_request(struct ps_scheduler *scheduler, struct ps_registered_table *table)
{
	struct ps_registry *registry = &scheduler->registry;
	struct ps_control_peer *peer;

	assert(!table->requested && registry->count < PS_MAX_TABLES);
	table->requested = true;
	table->id = registry->count++;
	registry->tables[table->id] = table;
	registry->restoring += table->restored;
	PS_FOREACH_NODE (peer, scheduler) {
		if (!ps_peer_is_host(peer))
			continue;
		ps_registry_send_table(peer, table, table->restored);
		table->hosts_to_answer++;
	}
}

/* Tells a server that joins the running job of every table. It loads none from disk: primaries fill its copies. */
void ps_registry_brief_host(struct ps_scheduler *scheduler, struct ps_control_peer *host)
{
	struct ps_registry *registry = &scheduler->registry;

	host->tables_made = registry->concluded;
	for (uint32_t id = 0; id < registry->count; id++) {
		if (registry->tables[id]->withdrawn)
			continue;
		ps_registry_send_table(host, registry->tables[id], false);
		host->old_tables_owed += id < registry->concluded;
		registry->tables[id]->hosts_to_answer += id >= registry->concluded;
	}
}

void ps_registry_reply(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t request,
                       const struct ps_registered_table *table, int status)
{
	if (!table->hosts_to_answer) {
		ps_control_peer_reply(peer, request, status, table->id, "");
		return;
	}
	struct ps_waiter *waiter =
	        ps_waiters_add(scheduler, &scheduler->registry.waiters, peer, request, scheduler->config.timeout_ns);

	if (waiter)
		waiter->table = table->id;
}

static void answer_waiters(struct ps_registry *registry, const struct ps_registered_table *table, int status,
                           const char *why)
{
	for (struct ps_waiter *waiter = TAILQ_FIRST(&registry->waiters), *next; waiter; waiter = next) {
		next = TAILQ_NEXT(waiter, link);
		if (waiter->table == table->id)
			ps_waiters_answer(&registry->waiters, waiter, status, table->id, why);
	}
}

/* A table that only some hosts have could be neither used nor saved, so they drop it. */
static void withdraw(struct ps_scheduler *scheduler, struct ps_registered_table *table)
{
	struct ps_control_peer *peer;

	ps_registry_withdraw_name(&scheduler->registry, table);
	PS_FOREACH_NODE (peer, scheduler)
		if (ps_peer_is_host(peer) && table->is_made_somewhere)
			ps_message_put(&peer->out, &(struct ps_message){.type = PS_DROP_TABLE, .number = table->id});
}

static void conclude(struct ps_scheduler *scheduler, struct ps_registered_table *table)
{
	struct ps_registry *registry = &scheduler->registry;
	const char *why = table->why ? table->why : "";

	/* Going on without a saved table would lose it at the next checkpoint. */
	if (table->refusals && table->restored) {
		ps_scheduler_fail(scheduler, -ECONNABORTED, "%s", why);
		return;
	}
	if (table->refusals)
		withdraw(scheduler, table);
	registry->concluded = table->id + 1;
	registry->restoring -= table->restored;
	answer_waiters(registry, table, table->refusals ? table->status : table->restored, why);
}

/* The job has had this table without that server, and so goes on without it. */
static void note_old_table(struct ps_scheduler *scheduler, struct ps_control_peer *host,
                           const struct ps_message *message)
{
	char cause[TIL_ERROR_MAX], how[TIL_ERROR_MAX];

	host->old_tables_owed--;
	if (message->status >= 0)
		return;
	snprintf(how, sizeof(how), "cannot make the job's tables: %.400s",
	         ps_message_text(message, cause, sizeof(cause)));
	ps_scheduler_disconnect(scheduler, host, how);
}

bool ps_registry_made(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	char cause[TIL_ERROR_MAX];

	if (peer->old_tables_owed) {
		note_old_table(scheduler, peer, message);
		return true;
	}
	if (!ps_peer_is_host(peer) || message->number != peer->tables_made ||
	    message->number >= scheduler->registry.count)
		return false;
	struct ps_registered_table *table = scheduler->registry.tables[peer->tables_made++];

	table->is_made_somewhere |= message->status >= 0;
	if (message->status < 0 && !table->refusals++) {
		table->status = message->status;
		if (asprintf(&table->why, "%s cannot %s table \"%s\": %s", peer->name,
		             table->restored ? "restore" : "make", table->spec.name,
		             ps_message_text(message, cause, sizeof(cause))) < 0)
			table->why = NULL;
	}
	if (!--table->hosts_to_answer)
		conclude(scheduler, table);
	return true;
}

/* A host drops tables and saves them in the order of these messages, so all agree on what a checkpoint holds. */
static void drop(struct ps_scheduler *scheduler, struct ps_registered_table *table)
{
	struct ps_control_peer *peer;

	ps_registry_withdraw_name(&scheduler->registry, table);
	scheduler->checkpointer.unsaved = true;
	scheduler->registry.dropping++;
	PS_FOREACH_NODE (peer, scheduler) {
		if (!ps_peer_is_host(peer))
			continue;
		ps_message_put(&peer->out,
		               &(struct ps_message){.type = PS_DROP_TABLE, .status = 1, .number = table->id});
		ps_unconfirmed_push(scheduler, &peer->unconfirmed_drops, table->id);
		table->hosts_to_answer++;
	}
}

bool ps_registry_drop(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	if (peer->worker_rank < 0 || message->number >= scheduler->registry.concluded)
		return false;
	struct ps_registered_table *table = scheduler->registry.tables[message->number];

	if (scheduler->phase != PS_JOB_RUNNING) {
		ps_control_peer_reply(peer, message->id, -EPIPE, 0, "the job has ended");
		return true;
	}
	if (!table->withdrawn)
		drop(scheduler, table);
	ps_registry_reply(scheduler, peer, message->id, table, 0);
	return true;
}

static void confirm_drop(struct ps_registry *registry, uint32_t id)
{
	if (--registry->tables[id]->hosts_to_answer)
		return;
	registry->dropping--;
	answer_waiters(registry, registry->tables[id], 0, "");
}

bool ps_registry_dropped(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	if (!ps_unconfirmed_take(&peer->unconfirmed_drops, message->number))
		return false;
	confirm_drop(&scheduler->registry, (uint32_t)message->number);
	return true;
}

void ps_registry_host_gone(struct ps_scheduler *scheduler, struct ps_control_peer *host)
{
	struct ps_registry *registry = &scheduler->registry;

	for (uint32_t id; ps_unconfirmed_pop(&host->unconfirmed_drops, &id);)
		confirm_drop(registry, id);
	for (uint32_t id = host->tables_made; id < registry->count; id++)
		if (!--registry->tables[id]->hosts_to_answer)
			conclude(scheduler, registry->tables[id]);
}

bool ps_registry_is_settled(const struct ps_registry *registry)
{
	return registry->concluded == registry->count && !registry->dropping;
}

static bool lacks_table(const struct ps_control_peer *peer, const void *id)
{
	return ps_peer_is_host(peer) && peer->tables_made <= *(const uint32_t *)id;
}

/* A host makes tables on the thread that reads and writes checkpoints, so disk work extends the timeout. */
static uint64_t deadline_of(const struct ps_scheduler *scheduler, const struct ps_waiter *waiter)
{
	return til_max(waiter->deadline_ns,
	               til_min(ps_after(scheduler->registry.disk_busy_ns, scheduler->config.timeout_ns),
	                       ps_after(waiter->since_ns, PS_DISK_TIMEOUT_NS)));
}

uint64_t ps_registry_tick(struct ps_scheduler *scheduler)
{
	struct ps_registry *registry = &scheduler->registry;
	char why[TIL_ERROR_MAX];

	if (registry->restoring || scheduler->checkpointer.writers)
		registry->disk_busy_ns = scheduler->now_ns;
	/* All wait equally long, so they are in the order of their deadlines. */
	for (struct ps_waiter *waiter = TAILQ_FIRST(&registry->waiters), *next; waiter; waiter = next) {
		next = TAILQ_NEXT(waiter, link);
		if (scheduler->now_ns < deadline_of(scheduler, waiter))
			return deadline_of(scheduler, waiter);
		bool drops = registry->tables[waiter->table]->withdrawn;
		struct ps_rank_list late = ps_list_nodes(scheduler, lacks_table, &waiter->table);

		snprintf(why, sizeof(why), "waited %.3g s for %s to %s table \"%s\"; raise `timeout` for a large one",
		         ps_seconds(scheduler->now_ns - waiter->since_ns), drops ? "the servers" : late.text,
		         drops ? "drop" : "make", registry->tables[waiter->table]->spec.name);
		ps_waiters_answer(&registry->waiters, waiter, -ETIMEDOUT, 0, why);
	}
	return TIL_NEVER;
}

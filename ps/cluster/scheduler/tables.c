/* The job's tables. Workers must agree on the definition of each name, and every host makes them in order of id. */
#include "cluster/scheduler/internal.h"

#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

/* The name is the first member of a table, so a bare name also serves as a search key. */
static int compare_names(const void *a, const void *b)
{
	return strcmp(a, b);
}

static void free_table(void *table)
{
	free(((struct ps_registered_table *)table)->why);
	free(table);
}

void ps_registry_free(struct ps_registry *registry)
{
	for (uint32_t id = 0; id < registry->count; id++)
		if (registry->tables[id]->withdrawn)
			free_table(registry->tables[id]);
	tdestroy(registry->by_name, free_table);
	free(registry->tables);
}

static struct ps_registered_table *find(const struct ps_registry *registry, const char *name)
{
	struct ps_registered_table **found = tfind(name, &registry->by_name, compare_names);

	return found ? *found : NULL;
}

int ps_registry_find(const struct ps_registry *registry, const char *name, struct ps_served_table *found)
{
	const struct ps_registered_table *table = find(registry, name);
	struct ps_rank_list others = {""};

	if (table && table->requested) {
		*found = (struct ps_served_table){table->spec, table->id};
		return table->hosts_to_answer ? til_fail(-EAGAIN, "the servers are still making table \"%s\"", name)
		                              : 0;
	}
	for (uint32_t id = 0; id < registry->count; id++)
		if (!registry->tables[id]->withdrawn)
			ps_rank_list_add_name(&others, registry->tables[id]->spec.name);
	return til_fail(-ENOENT, "the job has no table \"%s\"; its workers have opened %s", name,
	                *others.text ? others.text : "none yet");
}

int ps_registry_add(struct ps_registry *registry, const struct ps_table_spec *spec, const char *owner,
                    struct ps_registered_table **result)
{
	if (registry->names == PS_MAX_TABLES)
		return til_fail(-ENOSPC,
		                "a job makes at most %u tables, dropped ones included; put several tensors in one, or "
		                "use a table again instead of dropping it",
		                PS_MAX_TABLES);
	if (find(registry, spec->name))
		return til_fail(-EEXIST, "there are two tables named \"%s\"", spec->name);
	if (!registry->tables)
		registry->tables = malloc(PS_MAX_TABLES * sizeof(struct ps_registered_table *));
	struct ps_registered_table *table = registry->tables ? calloc(1, sizeof(*table)) : NULL;

	if (table)
		table->spec = *spec;
	if (!table || !tsearch(table, &registry->by_name, compare_names)) {
		free(table);
		til_fail(-ENOMEM, "the scheduler ran out of memory");
		return -ENOMEM;
	}
	snprintf(table->owner, sizeof(table->owner), "%s", owner);
	registry->names++;
	*result = table;
	return 0;
}

void ps_registry_withdraw_name(struct ps_registry *registry, struct ps_registered_table *table)
{
	table->withdrawn = true;
	tdelete(table, &registry->by_name, compare_names);
}

void ps_registry_send_table(struct ps_control_peer *host, struct ps_registered_table *table, bool restores)
{
	struct ps_bytes body = {0};

	ps_code_spec(&(struct ps_codec){.out = &body}, &table->spec);
	ps_message_put_body(&host->out,
	                    (struct ps_message){.type = PS_MAKE_TABLE, .status = restores, .number = table->id}, &body);
}

static void request_from_hosts(struct ps_scheduler *scheduler, struct ps_registered_table *table)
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

/* It has no shard yet, and its backups will be filled by their primaries, so it restores nothing. */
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

/* Registers the checkpoint's tables. Each is loaded when first opened, so a worker can still set its memory limit. */
void ps_registry_note_restored(struct ps_scheduler *scheduler)
{
	for (uint32_t index = 0; index < scheduler->restored.table_count; index++) {
		const struct ps_table_spec *spec = &scheduler->restored.tables[index];
		struct ps_registered_table *table = find(&scheduler->registry, spec->name);

		if (!table && ps_registry_add(&scheduler->registry, spec, "the checkpoint", &table)) {
			ps_scheduler_fail(scheduler, -ECONNABORTED, "cannot resume: %s", til_last_error());
			return;
		}
		table->restored = true;
	}
}

void ps_registry_load_unopened(struct ps_scheduler *scheduler)
{
	for (uint32_t index = 0; index < scheduler->restored.table_count; index++) {
		struct ps_registered_table *table = find(&scheduler->registry, scheduler->restored.tables[index].name);

		/* One that is not found has been dropped. */
		if (!table || table->requested)
			continue;
		table->unopened = true;
		request_from_hosts(scheduler, table);
	}
}

/* A worker opens a table that the hosts have already loaded with its saved options, which therefore must match. */
static int adopt(struct ps_registered_table *table, const struct ps_table_spec *spec, const char *owner)
{
	int status = ps_spec_compare_stored(&table->spec, table->owner, spec, owner);

	if (status)
		return status;
	status = ps_spec_compare(&table->spec, table->owner, spec, owner);
	if (status)
		return til_fail(status, "%s, or open the table before the resumed job's first checkpoint begins",
		                til_last_error());
	table->unopened = false;
	snprintf(table->owner, sizeof(table->owner), "%s", owner);
	return 0;
}

static int agree(struct ps_scheduler *scheduler, const struct ps_control_peer *peer, const struct ps_table_spec *spec,
                 struct ps_registered_table **result)
{
	struct ps_registered_table *table = *result = find(&scheduler->registry, spec->name);
	char owner[PS_NAME_SIZE];

	snprintf(owner, sizeof(owner), "%s %d", peer->worker_rank >= 0 ? "worker" : "server",
	         peer->worker_rank >= 0 ? peer->worker_rank : peer->server_rank);
	if (table && table->unopened)
		return adopt(table, spec, owner);
	if (table && table->requested)
		return ps_spec_compare(&table->spec, table->owner, spec, owner);
	int status = table ? ps_spec_compare_stored(&table->spec, table->owner, spec, owner)
	                   : ps_registry_add(&scheduler->registry, spec, owner, result);

	if (status || !*result)
		return status;
	(*result)->spec = *spec;
	memcpy((*result)->owner, owner, sizeof(owner));
	request_from_hosts(scheduler, *result);
	return 0;
}

/* Reply with @status at once, unless hosts have yet to make or drop the table. */
static void reply_after_hosts(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t request,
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

bool ps_registry_open(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	struct ps_codec codec = ps_codec_reading(message);
	struct ps_registered_table *table = NULL;
	struct ps_table_spec spec;

	if (!ps_code_spec(&codec, &spec) || ps_spec_is_counters(&spec))
		return false;
	int status = scheduler->phase == PS_JOB_RUNNING ? ps_spec_check(&spec) : til_fail(-EPIPE, "the job has ended");

	if (status || (status = agree(scheduler, peer, &spec, &table)) || !table) {
		ps_control_peer_reply(peer, message->id, status, 0, til_last_error());
		return true;
	}
	scheduler->registry.has_sync |= spec.options.consistency == TIL_PS_SYNC;
	reply_after_hosts(scheduler, peer, message->id, table, table->restored);
	return true;
}

bool ps_registry_seed(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	char name[TIL_PS_NAME_MAX + 1] = "";

	if (message->bytes > TIL_PS_NAME_MAX)
		return false;
	const struct ps_registered_table *table =
	        find(&scheduler->registry, memcpy(name, message->body, message->bytes));
	bool is_saved = table && table->restored;

	ps_control_peer_reply(peer, message->id, is_saved, is_saved ? table->spec.options.seed : 0, "");
	return true;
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
	reply_after_hosts(scheduler, peer, message->id, table, 0);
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

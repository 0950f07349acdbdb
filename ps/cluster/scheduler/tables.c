/* The job's tables. Workers must agree on the definition of each name. */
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
		ps_registry_request(scheduler, table);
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
	ps_registry_request(scheduler, *result);
	return 0;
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
	ps_registry_reply(scheduler, peer, message->id, table, table->restored);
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

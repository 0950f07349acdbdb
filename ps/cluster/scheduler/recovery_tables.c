/*
 * Rebuilds the registry of tables from what the hosts know. Each has had the same orders in the same sequence, but the
 * last ones may have reached only some. Those are sent again; a host that has carried one out merely answers.
 */
#include "cluster/scheduler/recovery.h"

#include <errno.h>

#define ANSWERED (PS_TABLE_IS_MADE | PS_TABLE_IS_REFUSED)

static uint32_t count_known(const struct ps_control_peer *host)
{
	return (uint32_t)(host->returner->tables.end / sizeof(struct ps_known_table));
}

static const struct ps_known_table *known_to(const struct ps_control_peer *host, uint32_t id)
{
	static const struct ps_known_table unknown;

	return id < count_known(host) ? (const struct ps_known_table *)(const void *)host->returner->tables.data + id
	                              : &unknown;
}

/* One that holds no shard may have just joined, and be making tables that the job has had for long. */
static bool is_established(const struct ps_scheduler *scheduler, const struct ps_control_peer *host)
{
	return ps_map_has_copy_on(scheduler->map, host->host);
}

#define FOREACH_HOST(host, scheduler)                                                                                  \
	for (uint32_t rank_ = 0; rank_ < (scheduler)->host_count; rank_++)                                             \
		if (((host) = (scheduler)->servers[rank_]))

/* Workers hold an id, and a table is dropped, only once every host has answered for it. */
static void count_tables(const struct ps_scheduler *scheduler, uint32_t *count, uint32_t *concluded)
{
	uint32_t answered_by_all = PS_MAX_TABLES, in_use = scheduler->recovery->table_limit;
	const struct ps_control_peer *host;

	*count = in_use;
	FOREACH_HOST (host, scheduler) {
		uint32_t answered = 0;

		while (known_to(host, answered)->progress & ANSWERED)
			answered++;
		if (is_established(scheduler, host))
			answered_by_all = (uint32_t)til_min(answered_by_all, answered);
		for (uint32_t id = in_use; id < count_known(host); id++)
			if (known_to(host, id)->progress & PS_TABLE_TO_DROP)
				in_use = id + 1;
		*count = (uint32_t)til_max(*count, count_known(host));
	}
	*concluded = (uint32_t)til_max(answered_by_all, in_use);
}

static int add_table(struct ps_scheduler *scheduler, uint32_t id)
{
	struct ps_registry *registry = &scheduler->registry;
	struct ps_known_table merged = {0};
	struct ps_registered_table *table;
	const struct ps_control_peer *host;

	FOREACH_HOST (host, scheduler) {
		const struct ps_known_table *known = known_to(host, id);

		if (*known->spec.name)
			merged.spec = known->spec;
		merged.restores |= known->restores;
		merged.progress |= known->progress & PS_TABLE_TO_DROP;
		if (known->progress & PS_TABLE_IS_REFUSED && !(known->progress & PS_TABLE_IS_MADE) &&
		    id < registry->concluded && is_established(scheduler, host))
			merged.progress |= PS_TABLE_IS_REFUSED;
	}
	if (merged.restores && merged.progress & PS_TABLE_IS_REFUSED)
		return til_fail(-EIO, "a server could not restore table \"%s\"", merged.spec.name);
	int status = ps_registry_add(registry, &merged.spec, "an earlier caller", &table);

	if (status)
		return status;
	table->id = registry->count++;
	table->requested = true;
	table->restored = merged.restores;
	registry->tables[id] = table;
	if (merged.progress || !*merged.spec.name)
		ps_registry_withdraw_name(registry, table);
	else if (id >= registry->concluded)
		registry->restoring += table->restored;
	return 0;
}

/* The drops go first, as their tables' memory may be needed. */
static void repeat_orders(struct ps_scheduler *scheduler, struct ps_control_peer *host)
{
	struct ps_registry *registry = &scheduler->registry;

	host->tables_made = registry->concluded;
	for (uint32_t id = 0; id < count_known(host); id++) {
		struct ps_registered_table *table = registry->tables[id];

		if (!table->withdrawn || known_to(host, id)->progress & PS_TABLE_IS_DROPPED)
			continue;
		ps_message_put(&host->out, &(struct ps_message){.type = PS_DROP_TABLE, .status = 1, .number = id});
		ps_unconfirmed_push(scheduler, &host->unconfirmed_drops, id);
		registry->dropping += !table->hosts_to_answer++;
	}
	for (uint32_t id = 0; id < registry->count; id++) {
		struct ps_registered_table *table = registry->tables[id];
		bool is_old = id < registry->concluded;

		if (table->withdrawn || (is_old && known_to(host, id)->progress & PS_TABLE_IS_MADE))
			continue;
		ps_registry_send_table(host, table, table->restored && !is_old);
		host->old_tables_owed += is_old;
		table->hosts_to_answer += !is_old;
	}
}

/* The resumed checkpoint's tables may still be opened, except those that have been dropped. */
static void keep_unopened(struct ps_scheduler *scheduler)
{
	struct ps_checkpoint_summary *restored = &scheduler->restored;
	const struct ps_registry *registry = &scheduler->registry;

	for (uint32_t id = 0; id < registry->count; id++) {
		bool is_dropped = registry->tables[id]->restored && registry->tables[id]->withdrawn;

		for (uint32_t index = 0; is_dropped && index < restored->table_count; index++) {
			if (!strcmp(restored->tables[index].name, registry->tables[id]->spec.name)) {
				restored->tables[index] = restored->tables[--restored->table_count];
				break;
			}
		}
	}
	ps_registry_note_restored(scheduler);
}

int ps_rebuild_tables(struct ps_scheduler *scheduler)
{
	struct ps_registry *registry = &scheduler->registry;
	struct ps_control_peer *host;
	uint32_t count;

	count_tables(scheduler, &count, &registry->concluded);
	for (uint32_t id = 0; id < count; id++) {
		int status = add_table(scheduler, id);

		if (status)
			return status;
	}
	registry->has_sync = scheduler->recovery->has_opened_sync;
	FOREACH_HOST (host, scheduler)
		repeat_orders(scheduler, host);
	keep_unopened(scheduler);
	return 0;
}

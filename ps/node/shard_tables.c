/* Making and dropping a table on each copy that the node hosts. Both are slow, so the background thread does them. */
#include "node/node.h"

#include "store/frozen.h"
#include <unistd.h>

/* Attempts are a millisecond apart. A reader that has stalled must not hold up the worker that drops. */
#define DROP_ATTEMPTS_FOR_READERS 1000u

/* Returns whether the checkpoint held the table. */
static int build_table(const struct ps_hosted *hosted, uint32_t id, const struct ps_table_spec *spec, bool restores,
                       struct ps_table **table)
{
	const struct til_ps *ps = hosted->loop->node;
	int status = ps_table_create(hosted->shard, id, spec, table);

	if (!status && restores)
		status = ps_checkpoint_restore(til_settings_text(ps->settings, "checkpoint-dir"),
		                               ps->info->restored_number, ps_table_store(*table));
	if (status >= 0 && ps->info->tracks_changes && ps_store_track_changes(ps_table_store(*table)))
		return -ENOMEM;
	return status;
}

/* The port registers only whole pages. A table's values start a mapping, so the rest of their last page is mapped. */
static int register_values(struct til_ps *ps, struct til_ps_part values)
{
	size_t page = (size_t)getpagesize();

	return ps->endpoint.register_memory(ps, values.data, (values.bytes + page - 1) / page * page);
}

static void serve_table(const struct ps_hosted *hosted, struct ps_table *table)
{
	struct ps_loop *loop = hosted->loop;
	struct til_ps *ps = loop->node;
	struct til_ps_part values = ps_table_zero_copy_values(table);
	bool zero_copy = values.bytes && ps->endpoint.register_memory;
	int status = zero_copy ? register_values(ps, values) : 0;

	til_progress_lock(loop->progress);
	if (zero_copy && !status)
		status = ps_table_start_zero_copy(table, loop->stack);
	if (status) {
		til_log(TIL_LOG_INFO, "the answers of table \"%s\" will be copied: %s", ps_table_name(table),
		        til_last_error());
		ps->endpoint.deregister_memory(ps, values.data);
	}
	ps_shard_add_table(hosted->shard, table);
	til_progress_unlock(loop->progress);
}

/* A backup that is made later needs it. */
static int keep_spec(struct ps_node_map *map, uint32_t id, const struct ps_table_spec *spec)
{
	if (ps_buffer_reserve(&map->specs, (id + 1) * sizeof(struct ps_table_spec *)))
		return -ENOMEM;

	struct ps_table_spec **specs = map->specs.data;

	while (map->spec_count <= id)
		specs[map->spec_count++] = NULL;
	specs[id] = malloc(sizeof(*spec));
	if (!specs[id])
		return til_fail(-ENOMEM, "out of memory for table \"%s\"", spec->name);
	*specs[id] = *spec;
	return 0;
}

static bool may_restore(struct til_ps *ps, const struct ps_hosted *hosted)
{
	pthread_mutex_lock(&ps->map.lock);

	bool may = !hosted->is_preparing && !hosted->is_stopped;

	pthread_mutex_unlock(&ps->map.lock);
	return may;
}

/* Every copy gets the table, or none does. */
int ps_node_create_table(void *context, uint32_t id, const struct ps_table_spec *spec, bool restores)
{
	struct til_ps *ps = context;
	struct ps_hosted *hosted;
	int status = 0;

	TAILQ_FOREACH (hosted, &ps->map.hosted, link)
		if (status >= 0)
			status = build_table(hosted, id, spec, restores && may_restore(ps, hosted), &hosted->new_table);
	if (status >= 0 && ps->info->replicas > 1 && keep_spec(&ps->map, id, spec))
		status = -ENOMEM;
	TAILQ_FOREACH (hosted, &ps->map.hosted, link) {
		if (status >= 0)
			serve_table(hosted, hosted->new_table);
		else if (hosted->new_table)
			ps_table_destroy(hosted->new_table);
		hosted->new_table = NULL;
	}
	return status;
}

int ps_hosted_create_tables(struct ps_hosted *hosted)
{
	const struct ps_node_map *map = &hosted->loop->node->map;
	struct ps_table_spec *const *specs = map->specs.data;
	int status = 0;

	for (uint32_t id = 0; !status && id < map->spec_count; id++) {
		struct ps_table *table = NULL;

		if (specs[id])
			status = build_table(hosted, id, specs[id], false, &table);
		if (table)
			ps_shard_add_table(hosted->shard, table);
	}
	return status;
}

/* Returns -EBUSY until the last answer from the table is acknowledged, or its worker is gone. */
static int drop_from(const struct ps_hosted *hosted, uint32_t id, unsigned attempt)
{
	struct ps_loop *loop = hosted->loop;
	struct til_ps *ps = loop->node;
	struct ps_table *table;

	til_progress_lock(loop->progress);
	ps_shard_drop_table(hosted->shard, id);
	if (attempt == DROP_ATTEMPTS_FOR_READERS)
		ps_shard_disconnect_late_readers(hosted->shard);
	if (attempt % DROP_ATTEMPTS_FOR_READERS == 0)
		ps_loop_hand_off_now(loop);

	int status = ps_shard_take_dropped(hosted->shard, &table);

	til_progress_unlock(loop->progress);
	if (status || !table)
		return status;
	if (ps_table_zero_copy_values(table).bytes && ps->endpoint.deregister_memory)
		ps->endpoint.deregister_memory(ps, ps_table_zero_copy_values(table).data);
	pthread_mutex_lock(&ps->metrics_lock);
	ps_table_destroy(table);
	pthread_mutex_unlock(&ps->metrics_lock);
	return 0;
}

/* If the job ends before the table is free, its shard destroys it with the others. */
int ps_node_drop_table(void *context, uint32_t id, unsigned attempt)
{
	struct til_ps *ps = context;
	struct ps_table_spec **specs = ps->map.specs.data;
	struct ps_hosted *hosted;
	int status = 0;

	if (id < ps->map.spec_count) {
		free(specs[id]);
		specs[id] = NULL;
	}
	TAILQ_FOREACH (hosted, &ps->map.hosted, link)
		if (drop_from(hosted, id, attempt))
			status = -EAGAIN;
	return status;
}

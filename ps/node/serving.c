/*
 * A server's part in serving checkpoints. The background thread loads new tables beside the old ones, and then swaps
 * them under each loop's lock. A request that has begun on an old table ends on it, and only then is that freed.
 */
#include "node/node.h"

#include <stdlib.h>
#include <time.h>

struct listed_table {
	TAILQ_ENTRY(listed_table) link;
	struct ps_table *table;
	uint32_t id;
};
TAILQ_HEAD(table_list, listed_table);

struct shard_tables {
	struct table_list loaded;  /* Not served yet. */
	struct table_list current; /* The shard owns these. */
	struct table_list old;     /* Served no more. */
};

struct checkpoint_facts {
	uint64_t number;
	uint64_t step;
	int64_t time;
};

/* The background thread's. It takes `metrics_lock` to change @current and @switches. */
struct ps_served {
	struct checkpoint_facts loaded;
	struct checkpoint_facts current;
	uint64_t switches;
	struct shard_tables shards[]; /* By loop. */
};

static int load_table(struct til_ps *ps, uint32_t index, const struct til_ps_saved *saved, uint32_t version,
                      const struct ps_served_table *wanted)
{
	struct listed_table *listed = calloc(1, sizeof(*listed));

	if (!listed)
		return til_fail(-ENOMEM, "out of memory for table \"%s\"", wanted->spec.name);

	int status = ps_table_create(ps_loop_shard(&ps->loops[index]), wanted->id, &wanted->spec, &listed->table);

	if (status) {
		free(listed);
		return status;
	}
	listed->id = wanted->id;
	TAILQ_INSERT_TAIL(&ps->served->shards[index].loaded, listed, link);
	ps_table_set_version(listed->table, version);
	status = ps_checkpoint_load(saved, ps_table_store(listed->table));
	if (!status)
		return til_fail(-EBADMSG, "its copy has no table \"%s\"; every server must see the same checkpoint-dir",
		                wanted->spec.name);
	return status < 0 ? status : 0;
}

static int on_load(void *context, uint64_t number, uint32_t version, const struct ps_served_table *tables,
                   uint32_t count)
{
	struct til_ps *ps = context;
	struct til_ps_saved *saved;
	int status =
	        ps_checkpoint_open(til_settings_text(ps->settings, "checkpoint-dir"), number, &ps->closing, &saved);

	if (status == -ENOENT)
		return til_fail(status, "%s; every server must see the same checkpoint-dir", til_last_error());
	if (status)
		return status;
	ps->served->loaded =
	        (struct checkpoint_facts){number, til_ps_saved_info(saved)->step, til_ps_saved_info(saved)->time};
	for (uint32_t i = 0; !status && i < count; i++)
		for (uint32_t index = 0; !status && index < ps->loop_count; index++)
			status = load_table(ps, index, saved, version, &tables[i]);
	til_ps_saved_close(saved);
	return status;
}

static void swap_tables(struct ps_loop *loop, struct shard_tables *tables)
{
	struct listed_table *listed;

	til_progress_lock(loop->progress);
	TAILQ_FOREACH (listed, &tables->current, link)
		ps_shard_withdraw_table(ps_loop_shard(loop), listed->id);
	TAILQ_FOREACH (listed, &tables->loaded, link)
		ps_shard_add_table(ps_loop_shard(loop), listed->table);
	til_progress_unlock(loop->progress);
	TAILQ_CONCAT(&tables->old, &tables->current, link);
	TAILQ_CONCAT(&tables->current, &tables->loaded, link);
}

static void on_switch(void *context, bool adopts)
{
	struct til_ps *ps = context;
	struct ps_served *served = ps->served;

	pthread_mutex_lock(&ps->metrics_lock);
	for (uint32_t index = 0; index < ps->loop_count; index++) {
		if (adopts)
			swap_tables(&ps->loops[index], &served->shards[index]);
		else
			TAILQ_CONCAT(&served->shards[index].old, &served->shards[index].loaded, link);
	}
	if (adopts) {
		served->current = served->loaded;
		served->switches++;
	}
	pthread_mutex_unlock(&ps->metrics_lock);
}

static bool is_in_use(struct ps_loop *loop, const struct ps_table *table)
{
	til_progress_lock(loop->progress);

	bool in_use = ps_shard_readers_use(ps_loop_shard(loop), table);

	til_progress_unlock(loop->progress);
	return in_use;
}

/* A reader that has stalled keeps one table until it is dropped, and holds up nothing else. */
static bool on_free_old(void *context)
{
	struct til_ps *ps = context;
	bool some_remain = false;

	for (uint32_t index = 0; index < ps->loop_count; index++) {
		struct table_list *old = &ps->served->shards[index].old;

		for (struct listed_table *listed = TAILQ_FIRST(old), *next; listed; listed = next) {
			next = TAILQ_NEXT(listed, link);
			if (is_in_use(&ps->loops[index], listed->table)) {
				some_remain = true;
				continue;
			}
			TAILQ_REMOVE(old, listed, link);
			ps_table_destroy(listed->table);
			free(listed);
		}
	}
	return some_remain;
}

int ps_node_open_serving(struct til_ps *ps, struct ps_member_events *events)
{
	ps->served = calloc(1, sizeof(*ps->served) + ps->loop_count * sizeof(*ps->served->shards));
	if (!ps->served)
		return til_fail(-ENOMEM, "out of memory");
	for (uint32_t index = 0; index < ps->loop_count; index++) {
		TAILQ_INIT(&ps->served->shards[index].loaded);
		TAILQ_INIT(&ps->served->shards[index].current);
		TAILQ_INIT(&ps->served->shards[index].old);
	}
	events->serving_load = on_load;
	events->serving_switch = on_switch;
	events->serving_free_old = on_free_old;
	return 0;
}

void ps_node_report_serving(const struct til_ps *ps, struct til_metrics *metrics)
{
	const struct checkpoint_facts *current = &ps->served->current;
	const uint64_t *skipped = ps_member_skipped_checkpoints(ps->member);

	til_metrics_gauge(metrics, "ps_served_checkpoint", NULL, (double)current->number);
	til_metrics_counter(metrics, "ps_served_checkpoints_total", NULL, ps->served->switches);
	if (skipped)
		til_metrics_counter(metrics, "ps_skipped_checkpoints_total", NULL, til_counter_read(skipped));
	if (!current->number)
		return;
	til_metrics_gauge(metrics, "ps_served_checkpoint_step", NULL, (double)current->step);
	til_metrics_gauge(metrics, "ps_served_checkpoint_age_seconds", NULL, difftime(time(NULL), current->time));
}

static void free_list(struct table_list *list, bool owns_tables)
{
	for (struct listed_table *listed = TAILQ_FIRST(list), *next; listed; listed = next) {
		next = TAILQ_NEXT(listed, link);
		if (owns_tables)
			ps_table_destroy(listed->table);
		free(listed);
	}
}

void ps_node_close_serving(struct til_ps *ps)
{
	for (uint32_t index = 0; ps->served && index < ps->loop_count; index++) {
		free_list(&ps->served->shards[index].loaded, true);
		free_list(&ps->served->shards[index].current, false);
		free_list(&ps->served->shards[index].old, true);
	}
	free(ps->served);
}

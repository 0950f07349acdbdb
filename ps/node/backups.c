/* The slow part of following the partition map, on the background thread: making new backups and destroying old copies.
 */
#include "node/node.h"

/* The result is in no list, or NULL. */
static struct ps_hosted *take_stopped(struct til_ps *ps)
{
	struct ps_hosted *hosted;

	pthread_mutex_lock(&ps->map.lock);
	TAILQ_FOREACH (hosted, &ps->map.hosted, link)
		if (hosted->is_stopped)
			break;
	if (hosted) {
		TAILQ_REMOVE(&ps->map.hosted, hosted, link);
		til_progress_lock(hosted->loop->progress);
		LIST_REMOVE(hosted, loop_link);
		til_progress_unlock(hosted->loop->progress);
	}
	pthread_mutex_unlock(&ps->map.lock);
	return hosted;
}

/* The epoch of the copy that this node has yet to make of a shard, or 0. The caller holds the map's lock. */
static uint32_t missing_epoch(const struct til_ps *ps, uint32_t index)
{
	struct ps_standby standby = ps_standby_on(&ps->map.current->shards[index], ps->info->host);

	return standby.state == PS_BACKUP_PREPARING && !ps_node_hosted(ps, index) ? standby.epoch : 0;
}

/* The map may have changed again while the tables were made. */
static bool add_if_still_wanted(struct til_ps *ps, struct ps_hosted *hosted)
{
	pthread_mutex_lock(&ps->map.lock);

	bool is_wanted = missing_epoch(ps, hosted->index) == hosted->epoch;

	if (is_wanted) {
		til_progress_lock(hosted->loop->progress);
		ps_hosted_add(hosted);
		til_progress_unlock(hosted->loop->progress);
	}
	pthread_mutex_unlock(&ps->map.lock);
	return is_wanted;
}

static void prepare_backup(struct til_ps *ps, uint32_t index, const struct ps_partition *partition)
{
	struct ps_hosted *hosted = ps_hosted_create(ps, index, partition, true);
	uint32_t epoch = ps_standby_on(partition, ps->info->host).epoch;

	if (!hosted || ps_hosted_create_tables(hosted)) {
		ps_member_report_shard(ps->member, index, epoch, PS_BACKUP_FAILED, til_last_error());
	} else if (add_if_still_wanted(ps, hosted)) {
		ps_member_report_shard(ps->member, index, epoch, PS_BACKUP_PREPARED, "");
		return;
	}
	if (hosted)
		ps_hosted_destroy(hosted);
}

int ps_node_tend_backups(void *context, unsigned attempt)
{
	struct til_ps *ps = context;

	(void)attempt;
	for (struct ps_hosted *hosted; (hosted = take_stopped(ps));)
		ps_hosted_destroy(hosted);
	for (uint32_t index = 0; index < ps->shard_count && !ps->closing; index++) {
		pthread_mutex_lock(&ps->map.lock);

		struct ps_partition partition = ps->map.current->shards[index];
		bool lacks = missing_epoch(ps, index);

		pthread_mutex_unlock(&ps->map.lock);
		if (lacks)
			prepare_backup(ps, index, &partition);
	}
	return 0;
}

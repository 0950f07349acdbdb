/*
 * Following the partition map, on the control thread: the worker's connections go where the primaries are, and each
 * hosted copy is promoted, stopped, or given a backup. None of that waits. The hosts' addresses are found afterwards,
 * and the map is then followed again.
 */
#include "node/node.h"

#include <stdio.h>

#define REACH_AGAIN_NS UINT64_C(100000000)

int ps_node_open_map(struct til_ps *ps)
{
	const struct ps_partition_map *first = ps_member_first_map(ps->member);

	ps->shard_count = first->count;
	ps->map.current = malloc(ps_map_bytes(first->count));
	ps->map.hosts = calloc(ps->info->host_capacity + 1, sizeof(*ps->map.hosts));
	if (!ps->map.current || !ps->map.hosts)
		return til_fail(-ENOMEM, "out of memory");
	memcpy(ps->map.current, first, ps_map_bytes(first->count));
	return 0;
}

void ps_node_close_map(struct til_ps *ps)
{
	for (uint32_t rank = 0; rank < ps->map.host_count; rank++)
		free(ps->map.hosts[rank].why_not);
	free(ps->map.hosts);
	free(ps->map.current);
}

/* It has no transport while the host's address is not known. */
static struct ps_shard_address address_of(const struct ps_loop *loop, struct ps_place place, uint32_t epoch)
{
	const struct til_ps *ps = loop->node;
	const struct ps_known_host *known = &ps->map.hosts[place.host];
	struct ps_shard_address address = {.lcore = place.lcore, .name = known->host.name, .epoch = epoch};

	if (place.host == ps->info->host && !place.lcore) {
		address.transport = loop->direct;
	} else if (known->is_reached) {
		address.transport = loop->network;
		address.peer = known->address;
		address.service = ps_service(place.lcore, known->host.lcores);
	}
	return address;
}

static void move_worker(struct til_ps *ps)
{
	struct ps_loop *loop = ps->loops;

	til_progress_lock(loop->progress);
	/* The lcore must take up any new link before a connection can go over it. */
	if (loop->lcore)
		til_lcore_receive(loop->lcore);
	for (uint32_t index = 0; index < ps->shard_count; index++) {
		const struct ps_partition *partition = &ps->map.current->shards[index];
		struct ps_shard_address address = address_of(loop, partition->primary, partition->primary_epoch);

		ps_worker_move_shard(loop->worker, index, &address);
	}
	ps_loop_hand_off_now(loop);
	til_progress_unlock(loop->progress);
}

static int lead(struct til_ps *ps, struct ps_hosted *hosted, const struct ps_partition *partition)
{
	struct ps_shard_address backup = {0}, successor = {0};

	if (partition->backup_state != PS_NO_BACKUP)
		backup = address_of(hosted->loop, partition->backup, partition->backup_epoch);
	if (partition->successor_state != PS_NO_BACKUP)
		successor = address_of(hosted->loop, partition->successor, partition->successor_epoch);
	/* After a handover the old primary is the backup, and current at once. */
	ps->map.failovers += hosted->is_backup && partition->backup_state != PS_BACKUP_CURRENT;
	hosted->is_backup = false;
	hosted->epoch = partition->primary_epoch;
	return ps_shard_lead(hosted->shard, partition, &backup, &successor);
}

static int update_copy(struct til_ps *ps, struct ps_hosted *hosted, const struct ps_partition *partition)
{
	struct ps_standby standby = ps_standby_on(partition, ps->info->host);
	int status = 0;

	til_progress_lock(hosted->loop->progress);
	if (ps_is_primary(partition, ps->info->host) && !hosted->is_preparing) {
		status = lead(ps, hosted, partition);
	} else if (hosted->is_backup && standby.state != PS_NO_BACKUP && hosted->epoch == standby.epoch) {
		hosted->is_preparing = standby.state == PS_BACKUP_PREPARING;
	} else if (standby.state == PS_BACKUP_CURRENT && ps_shard_is_handing_over(hosted->shard)) {
		hosted->is_backup = true;
		hosted->epoch = standby.epoch;
		ps_shard_become_backup(hosted->shard, standby.epoch);
	} else {
		hosted->is_stopped = true;
		ps_shard_stop(hosted->shard);
	}
	til_progress_wake(hosted->loop->progress, TIL_WAKE_ALL);
	til_progress_unlock(hosted->loop->progress);
	return status;
}

static void update_copies(struct til_ps *ps)
{
	bool has_slow_work = false;
	int status = 0;

	for (uint32_t index = 0; !status && index < ps->shard_count; index++) {
		const struct ps_partition *partition = &ps->map.current->shards[index];
		struct ps_hosted *hosted = ps_node_hosted(ps, index);

		if (hosted)
			status = update_copy(ps, hosted, partition);
		if (hosted && !hosted->is_stopped)
			continue;
		has_slow_work |= hosted || ps_standby_on(partition, ps->info->host).state != PS_NO_BACKUP;
		if (ps_is_primary(partition, ps->info->host))
			status = til_fail(-EIO, "it is to be the primary of shard %u, of which it has no copy", index);
	}
	if (status)
		ps_member_fail(ps->member, til_last_error(), false);
	else if (has_slow_work)
		ps_member_queue_map_work(ps->member);
}

/* The caller holds the map's lock. A job with replicas has no process that is both worker and server. */
static void follow(struct til_ps *ps)
{
	if (ps->info->lcores)
		update_copies(ps);
	else
		move_worker(ps);
}

/* A new process may have the address of the one that it replaces, and must be reached anew all the same. */
static void note_host(struct ps_known_host *known, const struct ps_host *host)
{
	if (known->host.incarnation == host->incarnation &&
	    !strcmp(known->host.endpoint_address, host->endpoint_address))
		return;
	free(known->why_not);
	*known = (struct ps_known_host){*host};
}

static void on_map(void *context, const struct ps_partition_map *map, const struct ps_host *hosts, uint32_t host_count)
{
	struct til_ps *ps = context;

	if (!ps->loops)
		return;
	pthread_mutex_lock(&ps->map.lock);
	/* The worker reads the map and the hosts when it reports an error. */
	til_progress_lock(ps->loops->progress);
	memcpy(ps->map.current, map, ps_map_bytes(map->count));
	for (uint32_t rank = 0; rank < host_count; rank++)
		note_host(&ps->map.hosts[rank], &hosts[rank]);
	til_progress_unlock(ps->loops->progress);
	ps->map.host_count = (uint32_t)til_max(ps->map.host_count, host_count);
	if (ps->info->replicas > 1) {
		follow(ps);
		ps->map.reach_ns = 0;
	}
	pthread_mutex_unlock(&ps->map.lock);
}

/* Finding addresses */

static int reach(struct til_ps *ps, uint32_t rank, uint64_t timeout_ns)
{
	struct ps_known_host *known = &ps->map.hosts[rank];
	int status = ps->endpoint.reach(ps, known->host.endpoint_address, timeout_ns, &known->address);

	known->is_reached = !status;
	return status;
}

int ps_node_find_shards(struct til_ps *ps)
{
	for (uint32_t rank = 0; rank < ps->map.host_count; rank++) {
		const struct ps_host *host = &ps->map.hosts[rank].host;
		bool is_direct = (int)rank == ps->info->host && host->lcores == 1;
		int status = is_direct ? 0 : reach(ps, rank, ps_setting_ns(ps->settings, "join-timeout"));

		if (status)
			return til_fail(status, "cannot reach %s: %s%s", host->name, ps->info->translation,
			                til_last_error());
	}
	move_worker(ps);
	return 0;
}

/* A worker reaches a backup's host before it has to, so that a failover need not wait for that. */
static bool needs_host(const struct til_ps *ps, uint32_t rank)
{
	for (uint32_t index = 0; index < ps->shard_count; index++) {
		const struct ps_partition *partition = &ps->map.current->shards[index];
		bool stands_by = ps_standby_on(partition, (int)rank).state != PS_NO_BACKUP;

		if (ps->info->lcores ? ps_is_primary(partition, ps->info->host) && stands_by
		                     : ps_is_primary(partition, (int)rank) || stands_by)
			return true;
	}
	return false;
}

static void note_why_not(struct til_ps *ps, struct ps_known_host *known, const char *why)
{
	til_progress_lock(ps->loops->progress);
	free(known->why_not);
	known->why_not = why ? strdup(why) : NULL;
	til_progress_unlock(ps->loops->progress);
}

/* Reaching a stopped host blocks. This thread also sends the heartbeats, so it returns after the first timeout. */
static uint64_t reach_hosts(void *context, uint64_t now_ns)
{
	struct til_ps *ps = context;
	struct ps_node_map *map = &ps->map;
	bool has_news = false;
	int status = 0;

	if (now_ns < map->reach_ns)
		return map->reach_ns;
	map->reach_ns = TIL_NEVER;
	for (uint32_t tried = 0; status != -ETIMEDOUT && tried < map->host_count; tried++) {
		uint32_t rank = map->next_to_reach++ % map->host_count;

		if (map->hosts[rank].is_reached || !needs_host(ps, rank))
			continue;
		status = reach(ps, rank, ps_setting_ns(ps->settings, "failover-timeout") / 4);
		has_news |= !status;
		note_why_not(ps, &map->hosts[rank], status ? til_last_error() : NULL);
		if (status)
			map->reach_ns = now_ns + REACH_AGAIN_NS;
	}
	if (has_news) {
		pthread_mutex_lock(&map->lock);
		follow(ps);
		pthread_mutex_unlock(&map->lock);
	}
	return map->reach_ns;
}

void ps_node_report_unreachable(void *context, uint32_t shard, uint32_t epoch, const char *why)
{
	struct til_ps *ps = context;
	const char *why_not = ps->map.hosts[ps->map.current->shards[shard].primary.host].why_not;
	char text[TIL_ERROR_MAX];

	snprintf(text, sizeof(text), "%s%s", ps->info->translation, why_not ? why_not : why);
	ps_member_report_shard(ps->member, shard, epoch, PS_PRIMARY_UNREACHABLE, text);
}

void ps_node_add_map_events(struct ps_member_events *events)
{
	events->map_changed = on_map;
	events->map_work = ps_node_tend_backups;
	events->tick = reach_hosts;
}

/* The loss of a server in a job with replicas: noticing its silence, and letting its backups take over. */
#include "cluster/scheduler/internal.h"

#include "protocol/placement.h"
#include <errno.h>

static void fail_for_lost_shard(struct ps_scheduler *scheduler, uint32_t shard, const char *cause)
{
	uint64_t saved = scheduler->checkpointer.saved_number;
	char outlook[96];

	if (saved)
		snprintf(outlook, sizeof(outlook), "started again, the job resumes from checkpoint %llu",
		         (unsigned long long)saved);
	else
		snprintf(outlook, sizeof(outlook), "the job has no checkpoint to resume from%s",
		         *scheduler->config.checkpoints.dir ? "" : " (see `checkpoint-dir`)");
	ps_scheduler_fail(scheduler, -ECONNABORTED,
	                  "%.330s. Shard %u had no finished backup at that time, so both its copies are gone; %s",
	                  cause, shard, outlook);
}

void ps_failover_vacate(struct ps_scheduler *scheduler, uint32_t rank, const char *cause)
{
	const struct ps_partition_map *map = scheduler->map;
	bool promoted[PS_VIRTUAL_SHARDS] = {0};
	struct ps_rank_list list = {""};

	for (uint32_t shard = 0; shard < map->count; shard++) {
		promoted[shard] = ps_is_primary(&map->shards[shard], (int)rank);
		if (promoted[shard] && map->shards[shard].backup_state != PS_BACKUP_CURRENT) {
			fail_for_lost_shard(scheduler, shard, cause);
			return;
		}
	}
	ps_map_edit(scheduler);
	for (uint32_t shard = 0; shard < map->count; shard++) {
		if (promoted[shard])
			ps_map_promote(scheduler, shard);
		else if (ps_is_backup(&map->shards[shard], (int)rank))
			ps_map_drop_backup(scheduler, shard);
		else if (ps_is_successor(&map->shards[shard], (int)rank))
			ps_moves_cancel(scheduler, shard);
	}
	ps_rank_list_add(&list, "shard", promoted, map->count);
	til_log(TIL_LOG_WARNING, "%s; %s%s%s", cause, *list.text ? "backups take over " : "the job goes on", list.text,
	        ps_servers_count(scheduler) == 1 ? ", and no shard has a backup until a server joins" : "");
}

void ps_failover_lose(struct ps_scheduler *scheduler, struct ps_control_peer *server, const char *how)
{
	char cause[TIL_ERROR_MAX];

	snprintf(cause, sizeof(cause), "%s %s", server->name, how);
	ps_failover_vacate(scheduler, (uint32_t)server->host, cause);
	if (scheduler->phase == PS_JOB_RUNNING && server->started)
		ps_servers_stop_awaiting(scheduler, server);
	else if (scheduler->phase < PS_JOB_RUNNING && !server->started)
		ps_startup_count_down(scheduler);
}

/*
 * Whether each shard of @server has another copy that can be relied on. If that one's host is silent too, the fault
 * may be the scheduler's own network, and either of them may come back.
 */
static bool can_spare(const struct ps_scheduler *scheduler, const struct ps_control_peer *server)
{
	for (uint32_t index = 0; index < scheduler->map->count; index++) {
		const struct ps_partition *shard = &scheduler->map->shards[index];

		if (ps_is_primary(shard, server->host) && (shard->backup_state != PS_BACKUP_CURRENT ||
		                                           ps_peer_is_silent(scheduler->servers[shard->backup.host])))
			return false;
		if (ps_is_backup(shard, server->host) && ps_peer_is_silent(scheduler->servers[shard->primary.host]))
			return false;
	}
	return true;
}

uint64_t ps_failover_tick(struct ps_scheduler *scheduler)
{
	uint64_t timeout_ns = scheduler->config.failover_timeout_ns;
	char how[160];

	if (scheduler->now_ns < scheduler->replication.next_probe_ns)
		return scheduler->replication.next_probe_ns;
	snprintf(how, sizeof(how), PS_LOST_SILENT, ps_seconds(timeout_ns), "failover-timeout");
	for (uint32_t rank = 0; rank < scheduler->host_count; rank++) {
		struct ps_control_peer *server = scheduler->servers[rank];

		if (!server || !server->started)
			continue;
		if (++server->missed_probes > PS_HEARTBEATS_PER_TIMEOUT && can_spare(scheduler, server))
			ps_scheduler_disconnect(scheduler, server, how);
		else if (server->missed_probes <= PS_HEARTBEATS_PER_TIMEOUT)
			ps_message_put(&server->out, &(struct ps_message){.type = PS_HEARTBEAT, .id = 1});
	}
	return scheduler->replication.next_probe_ns = scheduler->now_ns + timeout_ns / PS_HEARTBEATS_PER_TIMEOUT;
}

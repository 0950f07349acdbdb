/*
 * Keeps every shard backed up. A new backup, or a backup's successor, is PREPARING until its host has made its tables,
 * and then COPYING until the primary says that it has caught up.
 */
#include "cluster/scheduler/internal.h"

#include <errno.h>
#include <stdlib.h>

/* After a backup has failed its host is avoided for this long, and twice as long after each further failure. */
#define FIRST_BACKOFF_NS UINT64_C(1000000000)

enum {
	MOST_DOUBLINGS = 5,
	/* Evening out backs off for far longer: it is not urgent, and each try may copy a whole shard. */
	EVENING_OUT_BACKOFFS = 10,
	MOST_EVENING_OUT_DOUBLINGS = 9
};

int ps_replication_begin(struct ps_scheduler *scheduler)
{
	struct ps_replication *replication = &scheduler->replication;

	if (!ps_has_replicas(scheduler))
		return 0;
	ps_replication_free(replication);
	replication->shards = calloc(scheduler->map->count, sizeof(*replication->shards));
	replication->hosts = calloc(scheduler->host_capacity, sizeof(*replication->hosts));
	return replication->shards && replication->hosts ? 0 : til_fail(-ENOMEM, "the scheduler ran out of memory");
}

void ps_replication_free(struct ps_replication *replication)
{
	free(replication->shards);
	free(replication->hosts);
}

static struct ps_policy survey_hosts(struct ps_scheduler *scheduler)
{
	struct ps_policy_host *hosts = scheduler->replication.hosts;

	for (uint32_t rank = 0; rank < scheduler->host_count; rank++) {
		const struct ps_control_peer *server = scheduler->servers[rank];

		hosts[rank] = (struct ps_policy_host){.machine = ""};
		if (server && server->started)
			hosts[rank] = (struct ps_policy_host){
			        server->lcores, server->hello.machine, server->is_draining,
			        scheduler->now_ns < server->avoided_until_ns || ps_peer_is_silent(server)};
	}
	return (struct ps_policy){scheduler->map, hosts, scheduler->host_count};
}

static void add_backup(struct ps_scheduler *scheduler, uint32_t index, struct ps_place place)
{
	struct ps_partition *shard = &scheduler->map->shards[index];

	shard->backup = place;
	shard->backup_epoch = ps_map_edit(scheduler);
	shard->backup_state = PS_BACKUP_PREPARING;
	scheduler->replication.shards[index].is_prepared = false;
	scheduler->replication.shards[index].began_ns = scheduler->now_ns;
}

void ps_backups_avoid(struct ps_scheduler *scheduler, struct ps_control_peer *host)
{
	struct ps_replication *replication = &scheduler->replication;

	/* Several backups that fail at once have one cause. */
	if (scheduler->now_ns < host->avoided_until_ns)
		return;
	host->avoided_until_ns = scheduler->now_ns + (FIRST_BACKOFF_NS << til_min(host->backoffs, MOST_DOUBLINGS));
	replication->even_out_ns = scheduler->now_ns + (EVENING_OUT_BACKOFFS * FIRST_BACKOFF_NS
	                                                << til_min(host->backoffs, MOST_EVENING_OUT_DOUBLINGS));
	host->backoffs++;
}

void ps_backups_give_up(struct ps_scheduler *scheduler, uint32_t shard, const char *why)
{
	struct ps_control_peer *host = scheduler->servers[scheduler->map->shards[shard].backup.host];

	til_log(TIL_LOG_WARNING, "shard %u has lost its backup on %s: %s", shard, host->name, why);
	ps_map_drop_backup(scheduler, shard);
	ps_backups_avoid(scheduler, host);
}

static void note_caught_up(struct ps_scheduler *scheduler, uint32_t index)
{
	struct ps_partition *shard = &scheduler->map->shards[index];

	shard->backup_state = PS_BACKUP_CURRENT;
	ps_map_edit(scheduler);
	til_log(TIL_LOG_INFO, "shard %u on server %u has a new backup on server %u, copied in %.3g s", index,
	        shard->primary.host, shard->backup.host,
	        ps_seconds(scheduler->now_ns - scheduler->replication.shards[index].began_ns));
}

static void hear_of_backup(struct ps_scheduler *scheduler, int host, uint32_t index, enum ps_shard_report report,
                           const char *why)
{
	const struct ps_partition *shard = &scheduler->map->shards[index];
	bool is_from_primary = ps_is_primary(shard, host) && shard->backup_state >= PS_BACKUP_COPYING;

	if (report == PS_BACKUP_PREPARED && ps_is_backup(shard, host) && shard->backup_state == PS_BACKUP_PREPARING)
		scheduler->replication.shards[index].is_prepared = true;
	else if (report == PS_BACKUP_FAILED && ps_is_backup(shard, host))
		ps_backups_give_up(scheduler, index, why);
	else if (report == PS_BACKUP_CAUGHT_UP && is_from_primary && shard->backup_state == PS_BACKUP_COPYING)
		note_caught_up(scheduler, index);
	else if (report == PS_BACKUP_UNREACHABLE && is_from_primary)
		ps_unreachable_backup(scheduler, index, why);
}

static void hear_of_successor(struct ps_scheduler *scheduler, int host, uint32_t index, enum ps_shard_report report,
                              const char *why)
{
	const struct ps_partition *shard = &scheduler->map->shards[index];
	bool is_from_primary = ps_is_primary(shard, host) && shard->successor_state == PS_BACKUP_COPYING;

	if (report == PS_BACKUP_PREPARED && ps_is_successor(shard, host))
		scheduler->replication.shards[index].is_prepared = true;
	else if (report == PS_BACKUP_FAILED && ps_is_successor(shard, host))
		ps_moves_give_up(scheduler, index, why);
	else if (report == PS_BACKUP_CAUGHT_UP && is_from_primary)
		ps_moves_finish(scheduler, index);
	else if (report == PS_BACKUP_UNREACHABLE && is_from_primary)
		ps_unreachable_successor(scheduler, index, why);
}

bool ps_backups_report(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	enum ps_shard_report report = (enum ps_shard_report)message->status;
	char why[TIL_ERROR_MAX];

	if (!ps_has_replicas(scheduler) || message->rank >= scheduler->map->count ||
	    (uint32_t)report > PS_PRIMARY_HANDED_OVER || (report == PS_PRIMARY_UNREACHABLE) == ps_peer_is_host(peer))
		return false;
	const struct ps_partition *shard = &scheduler->map->shards[message->rank];

	ps_message_text(message, why, sizeof(why));
	if (scheduler->phase != PS_JOB_RUNNING)
		return true;
	if (report == PS_PRIMARY_UNREACHABLE) {
		if (message->number == shard->primary_epoch)
			ps_unreachable_primary(scheduler, peer, message->rank, why);
	} else if (report == PS_PRIMARY_HANDED_OVER) {
		if (message->number == shard->primary_epoch && ps_is_primary(shard, peer->host) &&
		    shard->is_handing_over)
			ps_moves_finish(scheduler, message->rank);
	} else if (message->number == shard->backup_epoch) {
		hear_of_backup(scheduler, peer->host, message->rank, report, why);
	} else if (message->number == shard->successor_epoch) {
		hear_of_successor(scheduler, peer->host, message->rank, report, why);
	}
	return true;
}

bool ps_backups_are_current(const struct ps_scheduler *scheduler)
{
	for (uint32_t shard = 0; shard < scheduler->map->count; shard++)
		if (scheduler->map->shards[shard].backup_state != PS_BACKUP_CURRENT)
			return false;
	return true;
}

static void add_missing_backups(struct ps_scheduler *scheduler, const struct ps_policy *policy)
{
	struct ps_place place;

	for (uint32_t shard = 0; shard < scheduler->map->count; shard++)
		if (scheduler->map->shards[shard].backup_state == PS_NO_BACKUP &&
		    ps_policy_choose_backup(policy, shard, &place))
			add_backup(scheduler, shard, place);
}

/*
 * A PREPARING backup makes a new table empty, and a COPYING one restores it as its primary does. So no table may be
 * under way, and the servers must hear of this step before the next table.
 */
static void start_copying(struct ps_scheduler *scheduler)
{
	if (!ps_registry_is_settled(&scheduler->registry) || ps_map_is_withheld(scheduler))
		return;
	for (uint32_t index = 0; index < scheduler->map->count; index++) {
		struct ps_partition *shard = &scheduler->map->shards[index];
		enum ps_backup_state *state =
		        shard->backup_state == PS_BACKUP_CURRENT ? &shard->successor_state : &shard->backup_state;

		if (*state == PS_BACKUP_PREPARING && scheduler->replication.shards[index].is_prepared) {
			*state = PS_BACKUP_COPYING;
			ps_map_edit(scheduler);
		}
	}
}

/* A back-off needs no timer of its own: each probe brings a tick. */
uint64_t ps_replication_tick(struct ps_scheduler *scheduler)
{
	uint64_t next_ns = ps_failover_tick(scheduler);

	if (scheduler->phase != PS_JOB_RUNNING)
		return next_ns;
	ps_draining_review(scheduler);

	struct ps_policy policy = survey_hosts(scheduler);

	ps_moves_review(scheduler, &policy);
	add_missing_backups(scheduler, &policy);
	start_copying(scheduler);
	ps_map_publish(scheduler);
	return next_ns;
}

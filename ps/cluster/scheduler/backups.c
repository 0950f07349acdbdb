/*
 * Keeps every shard backed up, and moves copies to servers that join and off those that are drained.
 *
 * A new backup is PREPARING until its host has made its tables, COPYING until the primary says that it has caught up,
 * and then CURRENT. A move leaves its shard with one copy, so there is one at a time, and only while all else is safe.
 */
#include "cluster/scheduler/internal.h"

#include <errno.h>
#include <stdlib.h>

/* After a backup has failed its host is avoided for this long, and twice as long after each further failure. */
#define FIRST_BACKOFF_NS UINT64_C(1000000000)

enum {
	MOST_DOUBLINGS = 5,
	/* Evening out backs off for far longer: it is not urgent, and each try puts a shard at risk. */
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

void ps_backups_give_up(struct ps_scheduler *scheduler, uint32_t shard, const char *why)
{
	struct ps_replication *replication = &scheduler->replication;
	struct ps_control_peer *host = scheduler->servers[scheduler->map->shards[shard].backup.host];

	til_log(TIL_LOG_WARNING, "shard %u has lost its backup on %s: %s", shard, host->name, why);
	ps_map_drop_backup(scheduler, shard);
	/* Several backups that fail at once have one cause. */
	if (scheduler->now_ns < host->avoided_until_ns)
		return;
	host->avoided_until_ns = scheduler->now_ns + (FIRST_BACKOFF_NS << til_min(host->backoffs, MOST_DOUBLINGS));
	replication->even_out_ns = scheduler->now_ns + (EVENING_OUT_BACKOFFS * FIRST_BACKOFF_NS
	                                                << til_min(host->backoffs, MOST_EVENING_OUT_DOUBLINGS));
	host->backoffs++;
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

bool ps_backups_report(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	char why[TIL_ERROR_MAX];

	if (!ps_has_replicas(scheduler) || message->rank >= scheduler->map->count ||
	    (uint32_t)message->status > PS_PRIMARY_UNREACHABLE ||
	    (message->status == PS_PRIMARY_UNREACHABLE) == ps_peer_is_host(peer))
		return false;
	const struct ps_partition *shard = &scheduler->map->shards[message->rank];
	bool is_from_backup = ps_is_backup(shard, peer->host) && message->number == shard->backup_epoch;
	bool is_from_primary = ps_is_primary(shard, peer->host) && shard->backup_state >= PS_BACKUP_COPYING &&
	                       message->number == shard->backup_epoch;

	ps_message_text(message, why, sizeof(why));
	if (scheduler->phase != PS_JOB_RUNNING)
		return true;
	if (message->status == PS_BACKUP_PREPARED && is_from_backup)
		scheduler->replication.shards[message->rank].is_prepared = true;
	else if (message->status == PS_BACKUP_FAILED && is_from_backup)
		ps_backups_give_up(scheduler, message->rank, why);
	else if (message->status == PS_BACKUP_CAUGHT_UP && is_from_primary && shard->backup_state == PS_BACKUP_COPYING)
		note_caught_up(scheduler, message->rank);
	else if (message->status == PS_BACKUP_UNREACHABLE && is_from_primary)
		ps_unreachable_backup(scheduler, message->rank, why);
	else if (message->status == PS_PRIMARY_UNREACHABLE && message->number == shard->primary_epoch)
		ps_unreachable_primary(scheduler, peer, message->rank, why);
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

static bool may_move(const struct ps_scheduler *scheduler)
{
	for (uint32_t rank = 0; rank < scheduler->host_count; rank++)
		if (scheduler->servers[rank] && ps_peer_is_silent(scheduler->servers[rank]))
			return false;
	return scheduler->checkpointer.phase == PS_CHECKPOINT_IDLE && scheduler->workers_present &&
	       ps_registry_is_settled(&scheduler->registry) && ps_backups_are_current(scheduler);
}

static void move_one_copy(struct ps_scheduler *scheduler, const struct ps_policy *policy)
{
	struct ps_replication *replication = &scheduler->replication;
	bool evens_out = replication->is_uneven && scheduler->now_ns >= replication->even_out_ns;
	struct ps_move move;

	if (!ps_policy_choose_move(policy, evens_out, &move)) {
		replication->is_uneven &= !evens_out;
	} else if (move.promotes) {
		ps_map_promote(scheduler, move.shard);
	} else {
		ps_map_drop_backup(scheduler, move.shard);
		add_backup(scheduler, move.shard, move.backup);
	}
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

		if (shard->backup_state == PS_BACKUP_PREPARING && scheduler->replication.shards[index].is_prepared) {
			shard->backup_state = PS_BACKUP_COPYING;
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

	if (may_move(scheduler))
		move_one_copy(scheduler, &policy);
	add_missing_backups(scheduler, &policy);
	start_copying(scheduler);
	ps_map_publish(scheduler);
	return next_ns;
}

/*
 * Decides who is at fault when data connections break while the control connections live, as when a NIC dies.
 *
 * A server that is an end of a broken log is lost if a worker cannot reach it either, or if its log with a second
 * server is broken too. A broken log alone costs that backup. A worker's or reader's report alone is its own failure.
 */
#include "cluster/scheduler/internal.h"

#include <errno.h>

/* Reports come once a second. The third is acted on: by then the other side has had its say, or the fault has passed.
 */
#define LASTING_NS UINT64_C(1500000000)
#define FRESH_NS UINT64_C(2500000000)

static bool is_fresh(const struct ps_scheduler *scheduler, const struct ps_outage *outage, uint32_t epoch)
{
	return outage->epoch && outage->epoch == epoch && scheduler->now_ns - outage->last_ns < FRESH_NS;
}

/* Counts a report, and returns whether the outage has lasted long enough to act on. */
static bool note(const struct ps_scheduler *scheduler, struct ps_outage *outage, uint32_t epoch)
{
	if (!is_fresh(scheduler, outage, epoch))
		*outage = (struct ps_outage){.epoch = epoch, .first_ns = scheduler->now_ns};
	outage->last_ns = scheduler->now_ns;
	return scheduler->now_ns - outage->first_ns >= LASTING_NS;
}

/* The broken logs that end at @host, or 0 if nothing shows that the fault is at this end. */
static uint32_t count_evidence(const struct ps_scheduler *scheduler, int host)
{
	bool is_unreachable = false, has_two_partners = false, is_backed_up = true;
	uint32_t logs = 0, partner = 0;

	for (uint32_t index = 0; index < scheduler->map->count; index++) {
		const struct ps_partition *shard = &scheduler->map->shards[index];
		const struct ps_shard_watch *watch = &scheduler->replication.shards[index];
		bool is_primary = ps_is_primary(shard, host);
		uint32_t other_end = is_primary ? shard->backup.host : shard->primary.host;

		is_unreachable |= is_primary && is_fresh(scheduler, &watch->primary_outage, shard->primary_epoch);
		is_backed_up &= !is_primary || shard->backup_state == PS_BACKUP_CURRENT;
		if ((is_primary || ps_is_backup(shard, host)) &&
		    is_fresh(scheduler, &watch->log_outage, shard->backup_epoch)) {
			has_two_partners |= logs++ && other_end != partner;
			partner = other_end;
		}
	}
	/*
	 * The fault is at this end if workers cannot reach it either, or if its logs to two servers are broken. In the
	 * second case it still serves, so it is not blamed while it has the only copy of a shard.
	 */
	return is_unreachable || (has_two_partners && is_backed_up) ? logs : 0;
}

/* Returns false if the reports point at no server. */
static bool drop_cut_off_server(struct ps_scheduler *scheduler, const char *why)
{
	struct ps_control_peer *suspect = NULL;
	char how[TIL_ERROR_MAX];
	uint32_t most = 0;

	for (uint32_t rank = 0; rank < scheduler->host_count; rank++) {
		uint32_t evidence = count_evidence(scheduler, (int)rank);

		if (evidence > most) {
			suspect = scheduler->servers[rank];
			most = evidence;
		}
	}
	if (!suspect)
		return false;
	snprintf(how, sizeof(how), "is cut off from other nodes, though the scheduler reaches it (%.200s)", why);
	ps_scheduler_disconnect(scheduler, suspect, how);
	return true;
}

/* A server that has yet to be sent the map refuses connections, and a silent one is left to the time-outs. */
static bool is_explained(const struct ps_scheduler *scheduler, struct ps_place place)
{
	return !ps_map_is_published(scheduler) || ps_peer_is_silent(scheduler->servers[place.host]);
}

void ps_unreachable_backup(struct ps_scheduler *scheduler, uint32_t index, const char *why)
{
	const struct ps_partition *shard = &scheduler->map->shards[index];

	if (!is_explained(scheduler, shard->backup) &&
	    note(scheduler, &scheduler->replication.shards[index].log_outage, shard->backup_epoch) &&
	    !drop_cut_off_server(scheduler, why))
		ps_backups_give_up(scheduler, index, why);
}

void ps_unreachable_successor(struct ps_scheduler *scheduler, uint32_t index, const char *why)
{
	const struct ps_partition *shard = &scheduler->map->shards[index];

	if (ps_map_is_published(scheduler) &&
	    note(scheduler, &scheduler->replication.shards[index].successor_outage, shard->successor_epoch))
		ps_moves_give_up(scheduler, index, why);
}

void ps_unreachable_primary(struct ps_scheduler *scheduler, struct ps_control_peer *client, uint32_t index,
                            const char *why)
{
	const struct ps_partition *shards = scheduler->map->shards;
	char how[TIL_ERROR_MAX];

	if (is_explained(scheduler, shards[index].primary) || shards[index].is_handing_over ||
	    !(client->roles & (TIL_PS_WORKER | TIL_PS_READER)))
		return;
	if (!ps_peer_is_reader(client))
		note(scheduler, &scheduler->replication.shards[index].primary_outage, shards[index].primary_epoch);
	/* One shard is followed for each client, so that brief outages of several do not add up. */
	if (client->outage_shard != index &&
	    is_fresh(scheduler, &client->outage, shards[client->outage_shard].primary_epoch))
		return;
	if (client->outage_shard != index)
		client->outage.epoch = 0;
	client->outage_shard = index;
	if (!note(scheduler, &client->outage, shards[index].primary_epoch) || drop_cut_off_server(scheduler, why))
		return;
	snprintf(how, sizeof(how), "cannot reach %s: %.380s", scheduler->servers[shards[index].primary.host]->name,
	         why);
	if (ps_peer_is_expendable(scheduler, client))
		ps_scheduler_disconnect(scheduler, client, how);
	else
		ps_scheduler_fail(scheduler, -ECONNABORTED, "%s %s", client->name, how);
}

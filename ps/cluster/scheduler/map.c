/*
 * The job's partition map: making the first, changing it, and sending it to the nodes.
 *
 * A change that drops a copy reaches the servers only after a worker has confirmed it. Otherwise a primary could go on
 * without its backup, and die with the scheduler; the next scheduler would never learn that this backup is stale.
 */
#include "cluster/scheduler/internal.h"

#include "protocol/placement.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

static struct ps_control_peer *host_at(const struct ps_scheduler *scheduler, uint32_t rank)
{
	return scheduler->config.servers ? scheduler->servers[rank] : scheduler->workers[rank].peer;
}

int ps_map_create(struct ps_scheduler *scheduler)
{
	uint32_t shards = 0;

	scheduler->host_count = scheduler->config.servers ? scheduler->config.servers : scheduler->worker_count;
	struct ps_policy policy = {NULL, calloc(scheduler->host_count, sizeof(*policy.hosts)), scheduler->host_count};

	for (uint32_t rank = 0; policy.hosts && rank < scheduler->host_count; rank++) {
		struct ps_control_peer *host = host_at(scheduler, rank);

		host->host = (int)rank;
		host->lcores = scheduler->config.servers ? host->hello.lcores : 1;
		policy.hosts[rank] = (struct ps_policy_host){host->lcores, host->hello.machine};
		shards += host->lcores * (ps_has_replicas(scheduler) ? PS_SHARDS_PER_LCORE : 1);
	}
	if (policy.hosts && shards <= PS_VIRTUAL_SHARDS && (policy.map = calloc(1, ps_map_bytes(shards)))) {
		policy.map->count = shards;
		ps_policy_place_all(&policy, scheduler->config.replicas);
	}
	free(policy.hosts);
	scheduler->map = policy.map;
	if (shards > PS_VIRTUAL_SHARDS)
		return til_fail(-EINVAL,
		                "the job would have %u shards and the limit is %u; use fewer servers or `lcores`",
		                shards, PS_VIRTUAL_SHARDS);
	return scheduler->map ? ps_replication_begin(scheduler) : til_fail(-ENOMEM, "the scheduler ran out of memory");
}

bool ps_map_has_copy_on(const struct ps_partition_map *map, int host)
{
	for (const struct ps_partition *shard = map->shards; shard < map->shards + map->count; shard++)
		if (ps_is_primary(shard, host) || ps_is_backup(shard, host) || ps_is_successor(shard, host))
			return true;
	return false;
}

uint32_t ps_map_edit(struct ps_scheduler *scheduler)
{
	return ++scheduler->map->epoch;
}

void ps_map_drop_backup(struct ps_scheduler *scheduler, uint32_t index)
{
	struct ps_partition *shard = &scheduler->map->shards[index];

	ps_moves_cancel(scheduler, index);
	*shard = (struct ps_partition){.primary = shard->primary, .primary_epoch = shard->primary_epoch};
	scheduler->replication.unconfirmed_epoch = ps_map_edit(scheduler);
}

void ps_map_promote(struct ps_scheduler *scheduler, uint32_t index)
{
	struct ps_partition *shard = &scheduler->map->shards[index];

	assert(shard->backup_state == PS_BACKUP_CURRENT);
	*shard = (struct ps_partition){.primary = shard->backup, .primary_epoch = ps_map_edit(scheduler)};
	scheduler->replication.unconfirmed_epoch = shard->primary_epoch;
	ps_checkpointer_note_promotion(scheduler);
}

bool ps_map_is_withheld(const struct ps_scheduler *scheduler)
{
	return scheduler->replication.unconfirmed_epoch && scheduler->workers_present;
}

bool ps_map_is_published(const struct ps_scheduler *scheduler)
{
	return !ps_has_replicas(scheduler) || scheduler->replication.hosts_epoch == scheduler->map->epoch;
}

void ps_map_send(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	struct ps_bytes body = {0};
	struct ps_codec codec = {.out = &body};

	for (uint32_t rank = 0; rank < scheduler->host_count; rank++) {
		const struct ps_control_peer *owner = host_at(scheduler, rank);
		struct ps_host host = {0};

		if (owner && owner->started) {
			host = (struct ps_host){.lcores = owner->lcores, .incarnation = owner->incarnation};
			memcpy(host.endpoint_address, owner->endpoint_address, sizeof(host.endpoint_address));
			memcpy(host.name, owner->name, sizeof(host.name));
		}
		ps_code_host(&codec, &host);
	}
	ps_code_map(&codec, &scheduler->map, scheduler->host_count);
	ps_message_put_body(&peer->out,
	                    (struct ps_message){.type = PS_MAP,
	                                        .id = peer->roles & TIL_PS_WORKER && ps_map_is_withheld(scheduler),
	                                        .rank = scheduler->host_count},
	                    &body);
	peer->has_map = true;
	peer->map_epoch = scheduler->map->epoch;
}

void ps_map_publish(struct ps_scheduler *scheduler)
{
	struct ps_replication *replication = &scheduler->replication;
	uint32_t epoch = scheduler->map->epoch;
	bool is_withheld = ps_map_is_withheld(scheduler);
	struct ps_control_peer *peer;

	if ((is_withheld ? replication->workers_epoch : replication->hosts_epoch) == epoch)
		return;
	TAILQ_FOREACH (peer, &scheduler->peers, link)
		if (peer->admitted && peer->has_map && peer->map_epoch != epoch &&
		    !(is_withheld && ps_peer_is_host(peer)))
			ps_map_send(scheduler, peer);
	replication->workers_epoch = epoch;
	if (!is_withheld) {
		replication->hosts_epoch = epoch;
		replication->unconfirmed_epoch = 0;
	}
}

bool ps_map_seen(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	if (peer->roles & TIL_PS_WORKER && message->number >= scheduler->replication.unconfirmed_epoch)
		scheduler->replication.unconfirmed_epoch = 0;
	return true;
}

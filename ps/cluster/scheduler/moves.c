/*
 * Planned moves, which give work to a server that has joined or take it off one that is drained. There is one at a
 * time, and the shard has two current copies throughout; partition.h says how.
 */
#include "cluster/scheduler/internal.h"

/* Workers wait during a handover, which needs only the log to empty. One that takes this long is called off. */
#define HANDOVER_LIMIT_NS UINT64_C(5000000000)

static bool is_moving(const struct ps_partition *shard)
{
	return shard->is_handing_over || shard->successor_state != PS_NO_BACKUP;
}

bool ps_moves_is_handing_over(const struct ps_scheduler *scheduler)
{
	for (uint32_t index = 0; ps_has_replicas(scheduler) && index < scheduler->map->count; index++)
		if (scheduler->map->shards[index].is_handing_over)
			return true;
	return false;
}

void ps_moves_cancel(struct ps_scheduler *scheduler, uint32_t index)
{
	struct ps_partition *shard = &scheduler->map->shards[index];

	if (!is_moving(shard))
		return;
	uint32_t epoch = ps_map_edit(scheduler);

	/* A primary that was handing over has closed its connections, and workers make new ones only for a new epoch.
	 */
	*shard = (struct ps_partition){shard->primary, shard->backup,
	                               shard->is_handing_over ? epoch : shard->primary_epoch, shard->backup_epoch,
	                               shard->backup_state};
}

void ps_moves_give_up(struct ps_scheduler *scheduler, uint32_t index, const char *why)
{
	const struct ps_partition *shard = &scheduler->map->shards[index];
	struct ps_control_peer *target =
	        scheduler->servers[shard->is_handing_over ? shard->backup.host : shard->successor.host];

	til_log(TIL_LOG_WARNING, "the %s of shard %u cannot move to %s for now: %s",
	        shard->is_handing_over ? "primary" : "backup", index, target->name, why);
	ps_moves_cancel(scheduler, index);
	ps_backups_avoid(scheduler, target);
}

void ps_moves_finish(struct ps_scheduler *scheduler, uint32_t index)
{
	struct ps_partition *shard = &scheduler->map->shards[index], old = *shard;
	uint32_t epoch = ps_map_edit(scheduler);

	if (old.is_handing_over) {
		*shard = (struct ps_partition){old.backup, old.primary, epoch, ps_map_edit(scheduler),
		                               PS_BACKUP_CURRENT};
		ps_checkpointer_note_promotion(scheduler);
	} else {
		*shard = (struct ps_partition){old.primary, old.successor, old.primary_epoch, old.successor_epoch,
		                               PS_BACKUP_CURRENT};
		scheduler->replication.unconfirmed_epoch = epoch;
	}
	til_log(TIL_LOG_INFO, "the %s of shard %u has moved from server %u to server %u, in %.3g s",
	        old.is_handing_over ? "primary" : "backup", index,
	        old.is_handing_over ? old.primary.host : old.backup.host,
	        old.is_handing_over ? old.backup.host : old.successor.host,
	        ps_seconds(scheduler->now_ns - scheduler->replication.shards[index].began_ns));
}

static bool may_move(const struct ps_scheduler *scheduler)
{
	for (uint32_t rank = 0; rank < scheduler->host_count; rank++)
		if (scheduler->servers[rank] && ps_peer_is_silent(scheduler->servers[rank]))
			return false;
	for (uint32_t index = 0; index < scheduler->map->count; index++)
		if (is_moving(&scheduler->map->shards[index]))
			return false;
	return scheduler->checkpointer.phase == PS_CHECKPOINT_IDLE && scheduler->workers_present &&
	       ps_registry_is_settled(&scheduler->registry) && ps_backups_are_current(scheduler);
}

static void begin(struct ps_scheduler *scheduler, const struct ps_move *move)
{
	struct ps_partition *shard = &scheduler->map->shards[move->shard];
	uint32_t epoch = ps_map_edit(scheduler);

	scheduler->replication.shards[move->shard].is_prepared = false;
	scheduler->replication.shards[move->shard].began_ns = scheduler->now_ns;
	shard->is_handing_over = move->hands_over;
	if (move->hands_over)
		return;
	shard->successor = move->backup;
	shard->successor_epoch = epoch;
	shard->successor_state = PS_BACKUP_PREPARING;
}

void ps_moves_review(struct ps_scheduler *scheduler, const struct ps_policy *policy)
{
	struct ps_replication *replication = &scheduler->replication;
	bool evens_out = replication->is_uneven && scheduler->now_ns >= replication->even_out_ns;
	struct ps_move move;

	for (uint32_t index = 0; index < scheduler->map->count; index++) {
		if (scheduler->map->shards[index].is_handing_over &&
		    scheduler->now_ns - replication->shards[index].began_ns >= HANDOVER_LIMIT_NS) {
			ps_moves_give_up(scheduler, index, "the handover did not end in time");
			return;
		}
	}
	if (!may_move(scheduler))
		return;
	if (ps_policy_choose_move(policy, evens_out, &move))
		begin(scheduler, &move);
	else if (evens_out)
		replication->is_uneven = false;
}

/* Makes a running job of the merged views: takes the nodes back, and goes on without those that have not come. */
#include "cluster/scheduler/recovery.h"

#include <errno.h>

#define DID_NOT_COME_BACK "did not come back to the scheduler after that was started again"

enum {
	/* The last scheduler may have given later epochs to nodes that have not come back. They are not used again. */
	EPOCH_JUMP = 1 << 16
};

static void readmit(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	const struct ps_control_hello hello = peer->hello;
	uint32_t rank = peer->returner->rank;

	if (hello.roles == TIL_PS_WORKER) {
		peer->worker_rank = (int)rank;
		scheduler->workers[rank].peer = peer;
	} else if (hello.roles == TIL_PS_SERVER) {
		peer->server_rank = peer->host = (int)rank;
		peer->lcores = hello.lcores;
		peer->incarnation = peer->returner->incarnation;
		peer->has_old_tasks = true;
		scheduler->servers[rank] = peer;
		scheduler->host_count = (uint32_t)til_max(scheduler->host_count, rank + 1);
	}
	ps_admission_record(scheduler, peer, &hello);
	peer->started = true;
	ps_message_put(&peer->out, &(struct ps_message){.type = PS_REJOINED});
}

/* The process in the job, if any, that has the rank of this returner. */
static struct ps_control_peer *find_holder(const struct ps_scheduler *scheduler, const struct ps_control_peer *peer,
                                           uint32_t *incarnation)
{
	uint32_t rank = peer->returner->rank;

	if (peer->hello.roles == TIL_PS_SERVER) {
		*incarnation = scheduler->servers[rank] ? scheduler->servers[rank]->incarnation : 0;
		return scheduler->servers[rank];
	}
	*incarnation =
	        ps_peer_is_reader(peer) ? scheduler->readers[rank].incarnation : scheduler->workers[rank].incarnation;
	return ps_peer_is_reader(peer) ? scheduler->readers[rank].peer : scheduler->workers[rank].peer;
}

/* A node that has dialled twice is on the later connection. */
static void readmit_listed(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;

	for (peer = TAILQ_LAST(&scheduler->peers, ps_peers); peer; peer = TAILQ_PREV(peer, ps_peers, link)) {
		if (!peer->returner || !peer->returner->is_done || peer->closing || !ps_views_list(scheduler, peer))
			continue;
		if (find_holder(scheduler, peer, &(uint32_t){0})) {
			ps_scheduler_disconnect(scheduler, peer, "");
			continue;
		}
		readmit(scheduler, peer);
		/* A worker that was joining gets its map once every host expects it. */
		peer->has_map = peer->returner->had_map || peer->host >= 0 || !peer->returner->incarnation;
	}
	scheduler->local->has_map = true;
}

/* What no node has kept of a worker comes from the newest checkpoint. */
static int fill_slots(struct ps_scheduler *scheduler)
{
	struct ps_checkpoint_summary *newest = &scheduler->restored;
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;

	for (uint32_t rank = 0; rank < scheduler->worker_capacity; rank++) {
		const struct ps_worker_news *news = &scheduler->recovery->news[rank];
		struct ps_worker_slot *slot = &scheduler->workers[rank];
		struct ps_state *saved = rank < newest->worker_count && newest->states ? newest->states[rank] : NULL;

		if (!news->state_age)
			ps_state_assign(&slot->attached, saved);
		if (!news->position_age && rank < newest->worker_count) {
			const struct ps_position *position = &newest->positions[rank];

			slot->step = newest->step;
			if (position->bytes > TIL_PS_POSITION_MAX ||
			    !ps_position_set(&slot->position, position->data, position->bytes))
				return til_fail(-ENOMEM, "no room for worker %u's position", rank);
		}
		if (!news->position_age && slot->state == PS_SLOT_LEFT && (saved || slot->position.bytes))
			til_log(TIL_LOG_WARNING,
			        "worker %u has left, and its last position and state were lost with the scheduler; "
			        "further checkpoints hold those of checkpoint %llu",
			        rank, (unsigned long long)newest->number);
		checkpointer->has_states |= slot->attached != NULL;
		if (slot->attached)
			checkpointer->most_state_bytes = til_max(checkpointer->most_state_bytes, slot->attached->bytes);
	}
	for (uint32_t rank = 0; newest->states && rank < newest->worker_count; rank++)
		ps_state_assign(&newest->states[rank], NULL);
	ps_state_assign(&scheduler->recovery->latest_state, NULL);
	return 0;
}

/* Nobody knows what the workers have changed since the newest checkpoint, so the next is due and is full. */
static int rebuild_checkpointer(struct ps_scheduler *scheduler)
{
	const struct ps_membership *job = &scheduler->recovery->job.membership;
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;
	struct ps_checkpoint_summary *newest = &scheduler->restored;
	int status = fill_slots(scheduler);

	checkpointer->saved_number = newest->number;
	checkpointer->saved_ns = scheduler->now_ns;
	checkpointer->timer_ns = ps_after(scheduler->now_ns, scheduler->config.checkpoints.every_ns);
	checkpointer->unsaved = true;
	checkpointer->has_restored_states = scheduler->recovery->has_restored_states;
	/* A later checkpoint was begun only when all of the resumed one's tables had been loaded. */
	if (newest->number != job->restored_number) {
		ps_checkpoint_summary_free(newest);
		*newest = (struct ps_checkpoint_summary){.number = job->restored_number, .step = job->restored_step};
	}
	return status;
}

static void rebuild_workers(struct ps_scheduler *scheduler)
{
	for (uint32_t rank = 0; rank < scheduler->worker_capacity; rank++) {
		struct ps_worker_slot *slot = &scheduler->workers[rank];
		bool is_missing = slot->state == PS_SLOT_TAKEN && !slot->peer;

		if (is_missing && !scheduler->config.elastic) {
			ps_scheduler_fail(
			        scheduler, -ECONNABORTED, "%s " DID_NOT_COME_BACK "%s", slot->name,
			        scheduler->recovery->has_run ? "" : "; the job was still starting, so start it again");
			return;
		}
		if (is_missing) {
			til_log(TIL_LOG_WARNING, "%s " DID_NOT_COME_BACK "; the job is elastic and goes on",
			        slot->name);
			slot->state = PS_SLOT_DIED;
		}
		slot->changed_ns = scheduler->now_ns;
		scheduler->workers_present += slot->state == PS_SLOT_TAKEN;
		scheduler->workers_left += slot->state == PS_SLOT_LEFT;
	}
	if (!scheduler->workers_present && !scheduler->workers_left)
		ps_scheduler_fail(scheduler, -ECONNABORTED, "the job's workers " DID_NOT_COME_BACK);
}

static bool has_every_shard(const struct ps_scheduler *scheduler)
{
	for (uint32_t index = 0; index < scheduler->map->count; index++) {
		const struct ps_partition *shard = &scheduler->map->shards[index];

		if (!scheduler->servers[shard->primary.host] &&
		    (shard->backup_state == PS_NO_BACKUP || !scheduler->servers[shard->backup.host]))
			return false;
	}
	return true;
}

/* The reports on a copy that was being made or moved may be lost, so that begins anew. */
static void rebuild_map(struct ps_scheduler *scheduler)
{
	const struct ps_host *hosts = scheduler->recovery->hosts;
	char cause[TIL_ERROR_MAX];

	scheduler->map->epoch += EPOCH_JUMP;
	scheduler->replication.unconfirmed_epoch = scheduler->map->epoch;
	for (uint32_t index = 0; index < scheduler->map->count; index++) {
		ps_moves_cancel(scheduler, index);
		if (scheduler->map->shards[index].backup_state != PS_BACKUP_CURRENT)
			ps_map_drop_backup(scheduler, index);
	}
	/* The last scheduler had ended the job, but only some servers heard that. */
	if (!scheduler->workers_present && !has_every_shard(scheduler)) {
		til_log(TIL_LOG_WARNING,
		        "every worker has left, and so have servers; the job ends with no further checkpoint");
		scheduler->phase = PS_JOB_ENDED;
		ps_scheduler_broadcast(scheduler, &(struct ps_message){.type = PS_END});
	}
	for (uint32_t rank = 0; scheduler->phase == PS_JOB_RUNNING && rank < scheduler->host_count; rank++) {
		/* A server that had joined may not have its share yet. */
		scheduler->replication.is_uneven |= hosts[rank].incarnation != 0;
		if (scheduler->servers[rank] || (!hosts[rank].lcores && !ps_map_has_copy_on(scheduler->map, (int)rank)))
			continue;
		snprintf(cause, sizeof(cause), "%s " DID_NOT_COME_BACK, hosts[rank].name);
		ps_failover_vacate(scheduler, rank, cause);
	}
}

/* Any node may have missed any of the last news, and passes over what it knows. */
static void repeat_presences(struct ps_scheduler *scheduler)
{
	for (uint32_t rank = 0; rank < scheduler->worker_capacity; rank++) {
		bool is_gone = scheduler->workers[rank].state > PS_SLOT_TAKEN;

		if (is_gone && scheduler->recovery->news[rank].position_age)
			ps_recovery_entrust(scheduler, rank);
		if (is_gone || scheduler->workers[rank].incarnation)
			ps_presence_announce(scheduler, rank);
	}
	for (uint32_t rank = 0; rank < scheduler->config.max_readers; rank++)
		if (scheduler->readers[rank].incarnation && !scheduler->readers[rank].is_awaited)
			ps_readers_announce_gone(scheduler, rank);
}

static void rebuild_barriers(struct ps_scheduler *scheduler)
{
	const struct ps_barrier_counts *counts = &scheduler->recovery->barriers;

	for (unsigned roles = 1; roles <= PS_ALL_ROLES; roles++)
		scheduler->barriers[roles].passed = scheduler->barriers[roles].passed_before = counts->passed[roles];
	scheduler->barriers[TIL_PS_WORKER].checkpointed_before = counts->checkpointed;
}

void ps_rebuild(struct ps_scheduler *scheduler)
{
	const struct ps_recovery *recovery = scheduler->recovery;
	struct ps_control_peer *peer;

	memcpy(scheduler->config.data_token, recovery->token, PS_TOKEN_BYTES);
	scheduler->config.max_readers = recovery->job.membership.reader_capacity;
	scheduler->phase = PS_JOB_RUNNING;
	readmit_listed(scheduler);
	rebuild_barriers(scheduler);
	if (rebuild_checkpointer(scheduler) || ps_replication_begin(scheduler))
		ps_scheduler_fail(scheduler, -ENOMEM, "cannot take over the running job: %s", til_last_error());
	if (scheduler->phase == PS_JOB_RUNNING)
		rebuild_workers(scheduler);
	if (scheduler->phase == PS_JOB_RUNNING)
		rebuild_map(scheduler);
	if (scheduler->phase == PS_JOB_RUNNING && ps_rebuild_tables(scheduler))
		ps_scheduler_fail(scheduler, -ECONNABORTED, "cannot take over the running job: %s", til_last_error());
	if (scheduler->phase == PS_JOB_RUNNING) {
		repeat_presences(scheduler);
		ps_servers_check_machines(scheduler);
		til_log(TIL_LOG_INFO, "has taken over the running job, with %u workers and %u servers",
		        scheduler->workers_present, ps_servers_count(scheduler));
	}
	ps_map_send(scheduler, scheduler->local);
	PS_FOREACH_RETURNER (peer, scheduler)
		ps_rebuild_admit_late(scheduler, peer);
	PS_FOREACH_NODE (peer, scheduler)
		ps_returner_free(peer);
}

/* A worker that has left the job, and still waits for the reply to its LEAVE. */
static bool take_leaver(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	if (!ps_views_list_as_left(scheduler, peer))
		return false;
	readmit(scheduler, peer);
	peer->roles = 0;
	peer->has_map = true;
	scheduler->workers_admitted--;
	return true;
}

static bool take_newcomer(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	const struct ps_worker_slot *slot = &scheduler->workers[peer->returner->rank];

	if (!scheduler->config.elastic || peer->returner->had_map || slot->state == PS_SLOT_TAKEN ||
	    peer->returner->incarnation != slot->incarnation + 1)
		return false;
	readmit(scheduler, peer);
	ps_presence_newcomer_started(scheduler, peer);
	return true;
}

/* A server that was joining when the last scheduler died. If it was sent no map, it has no shard and can just join. */
static bool take_new_server(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	if (peer->returner->had_map || !peer->returner->incarnation)
		return false;
	readmit(scheduler, peer);
	ps_servers_started(scheduler, peer);
	return true;
}

static bool take_reader(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	struct ps_reader_slot *slot = &scheduler->readers[peer->returner->rank];

	if (peer->returner->incarnation < slot->incarnation + !slot->is_awaited)
		return false;
	readmit(scheduler, peer);
	slot->incarnation = peer->returner->incarnation;
	ps_readers_assign(scheduler, peer, peer->returner->rank);
	if (peer->returner->had_map)
		ps_map_send(scheduler, peer);
	ps_readers_started(scheduler, peer);
	return true;
}

static bool take_late(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	uint32_t incarnation, capacity = peer->hello.roles == TIL_PS_SERVER   ? scheduler->host_capacity
	                                 : peer->hello.roles == TIL_PS_WORKER ? scheduler->worker_capacity
	                                 : scheduler->readers                 ? scheduler->config.max_readers
	                                                                      : 0;

	if (peer->returner->rank >= capacity)
		return false;
	struct ps_control_peer *holder = find_holder(scheduler, peer, &incarnation);

	/* This scheduler has been there all along, and has not noticed yet that the node's connection broke. */
	if (holder && incarnation == peer->returner->incarnation)
		ps_scheduler_disconnect(scheduler, holder, "lost its connection to the scheduler");
	if (holder || !scheduler->recovery || scheduler->phase == PS_JOB_FAILED)
		return false;
	if (take_leaver(scheduler, peer))
		return true;
	if (scheduler->phase != PS_JOB_RUNNING)
		return false;
	return (peer->hello.roles == TIL_PS_WORKER ? take_newcomer
	        : ps_peer_is_reader(peer)          ? take_reader
	                                           : take_new_server)(scheduler, peer);
}

void ps_rebuild_admit_late(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	const char *noun = peer->hello.roles == TIL_PS_WORKER ? "worker"
	                   : ps_peer_is_reader(peer)          ? "reader"
	                                                      : "server";

	if (take_late(scheduler, peer)) {
		ps_returner_free(peer);
	} else if (scheduler->phase == PS_JOB_ENDED && peer->hello.roles == TIL_PS_SERVER) {
		ps_message_put(&peer->out, &(struct ps_message){.type = PS_END});
		peer->closing = true;
	} else {
		ps_admission_refuse(peer,
		                    til_fail(-ECONNABORTED,
		                             "%s %u (pid %u on %s) %s while it had no connection to the scheduler",
		                             noun, peer->returner->rank, peer->hello.pid, peer->hello.hostname,
		                             scheduler->phase == PS_JOB_FAILED  ? "has lost its job, which failed"
		                             : scheduler->phase == PS_JOB_ENDED ? "has lost its job, which ended"
		                                                                : "was dropped from the job"));
	}
}

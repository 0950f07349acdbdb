/*
 * A scheduler that has been started again in a job with replicas. It has nothing on disk, and begins as any other, by
 * gathering a new job. A REJOIN shows it that there is one already. It then
 *
 *   COLLECTING  hears the nodes' views (recovery_views.c), until all whom they name are back or have had their time;
 *   PREPARING   locks and reads the checkpoint folder, and starts its own process as a node;
 *   DONE        has rebuilt its state (recovery_rebuild.c), and still takes back readers and nodes that were joining.
 *
 * member/rejoin.c is the other side.
 */
#include "cluster/scheduler/recovery.h"

#include <errno.h>
#include <stdlib.h>

/* A node that knows its scheduler to be gone finds the next within this time: one dial that hangs, and a pause. */
#define REDIAL_NS UINT64_C(2000000000)
#define READ_AGAIN_NS UINT64_C(1000000000)

/* Whom the job could do without, of the nodes that are not back. */
enum ps_attendance {
	PS_ALL_ARE_BACK,
	PS_SPARE_ARE_MISSING,
	PS_NEEDED_ARE_MISSING
};

void ps_returner_free(struct ps_control_peer *peer)
{
	if (peer->returner)
		ps_bytes_free(&peer->returner->tables);
	free(peer->returner);
	peer->returner = NULL;
}

void ps_recovery_free(struct ps_scheduler *scheduler)
{
	struct ps_recovery *recovery = scheduler->recovery;

	if (!recovery)
		return;
	ps_state_assign(&recovery->latest_state, NULL);
	free(recovery->hosts);
	free(recovery->news);
	free(recovery);
	scheduler->recovery = NULL;
}

/* The processes that were gathering come again, and are then told to wait. */
static int begin(struct ps_scheduler *scheduler, const uint8_t *token)
{
	struct ps_control_peer *peer;

	if (!(scheduler->recovery = calloc(1, sizeof(*scheduler->recovery))))
		return til_fail(-EAGAIN, "the scheduler is out of memory");
	scheduler->recovery->began_ns = scheduler->now_ns;
	memcpy(scheduler->recovery->token, token, PS_TOKEN_BYTES);
	PS_FOREACH_NODE (peer, scheduler) {
		if (peer == scheduler->local)
			continue;
		ps_presence_forget(scheduler, peer);
		ps_gathering_gone(scheduler, peer, false);
		ps_scheduler_disconnect(scheduler, peer, "");
	}
	scheduler->phase = PS_JOB_RECOVERING;
	til_log(TIL_LOG_INFO, "a job that has lost its scheduler is running; waiting for its nodes");
	return 0;
}

static int check_job(struct ps_scheduler *scheduler, const struct ps_control_peer *peer, const uint8_t *token)
{
	bool is_recovering = scheduler->phase == PS_JOB_RECOVERING;

	if (!ps_has_replicas(scheduler))
		return til_fail(-EINVAL, "it is not set up for replicas; give it the job's `replicas`");
	/* A reader may outlast its job by any time, so it is no sign of one. */
	if (scheduler->phase == PS_JOB_GATHERING)
		return ps_peer_is_reader(peer) ? til_fail(-EAGAIN, "it has no job yet") : begin(scheduler, token);
	if (!memcmp(token, is_recovering ? scheduler->recovery->token : scheduler->config.data_token, PS_TOKEN_BYTES))
		return 0;
	if (is_recovering)
		scheduler->recovery->has_rival = true;
	return til_fail(-EBUSY, "it is the scheduler of another job");
}

int ps_recovery_admit(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *rejoin)
{
	const uint8_t *token = (const uint8_t *)rejoin->body + rejoin->bytes - PS_TOKEN_BYTES;
	int status = check_job(scheduler, peer, token);

	if (status)
		return status;
	if (!(peer->returner = calloc(1, sizeof(*peer->returner))))
		return til_fail(-EAGAIN, "the scheduler is out of memory");
	peer->returner->rank = rejoin->rank;
	peer->returner->incarnation = (uint32_t)rejoin->status;
	peer->returner->is_heard = scheduler->phase == PS_JOB_RECOVERING;
	return 0;
}

int ps_recovery_turn_away(struct ps_scheduler *scheduler, const struct ps_control_hello *hello)
{
	scheduler->recovery->has_rival |= hello->roles == TIL_PS_WORKER;
	return til_fail(-EAGAIN, "the scheduler is taking over a job that has lost its own");
}

bool ps_recovery_receive(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	if (message->type == PS_HEARTBEAT) {
		ps_message_put(&peer->out, &(struct ps_message){.type = PS_HEARTBEAT});
		return true;
	}
	peer->returner->is_heard &= scheduler->phase == PS_JOB_RECOVERING;
	if ((peer->returner->is_done && message->type != PS_PRESENCE) || !ps_views_receive(scheduler, peer, message))
		return false;
	if (peer->returner->is_done && scheduler->recovery && scheduler->recovery->phase != PS_RECOVERY_DONE)
		scheduler->recovery->has_news = true;
	else if (peer->returner->is_done)
		ps_rebuild_admit_late(scheduler, peer);
	return true;
}

struct roll {
	bool workers[PS_MAX_WORKERS];
	bool servers[PS_MAX_SERVERS];
	uint32_t workers_back;
	uint32_t workers_missing;
	uint32_t workers_left;
	uint32_t leavers_missing; /* They have left, but cannot have had the reply, and may alone have their last state.
	                           */
	uint32_t servers_back;
	uint32_t servers_missing;
	bool lacks_shard;
};

static void call_roll(const struct ps_scheduler *scheduler, struct roll *roll)
{
	const struct ps_control_peer *peer;

	*roll = (struct roll){0};
	PS_FOREACH_RETURNER (peer, scheduler) {
		uint32_t rank = peer->returner->rank;

		if (ps_views_list(scheduler, peer) || ps_views_list_as_left(scheduler, peer))
			(peer->hello.roles == TIL_PS_WORKER ? roll->workers : roll->servers)[rank] = true;
	}
	for (uint32_t rank = 0; rank < scheduler->host_count; rank++) {
		roll->servers_back += roll->servers[rank];
		roll->servers_missing += scheduler->recovery->hosts[rank].lcores && !roll->servers[rank];
	}
	for (uint32_t rank = 0; rank < scheduler->worker_capacity; rank++) {
		enum ps_slot_state state = scheduler->workers[rank].state;

		roll->workers_back += state == PS_SLOT_TAKEN && roll->workers[rank];
		roll->workers_missing += state == PS_SLOT_TAKEN && !roll->workers[rank];
		roll->workers_left += state == PS_SLOT_LEFT;
		roll->leavers_missing += state == PS_SLOT_LEFT && !roll->workers[rank] &&
		                         scheduler->recovery->news[rank].hosts_told < roll->servers_back;
	}
	for (uint32_t index = 0; scheduler->map && index < scheduler->map->count; index++) {
		const struct ps_partition *shard = &scheduler->map->shards[index];

		roll->lacks_shard |= !roll->servers[shard->primary.host] &&
		                     (shard->backup_state != PS_BACKUP_CURRENT || !roll->servers[shard->backup.host]);
	}
}

static enum ps_attendance judge(const struct ps_recovery *recovery, const struct roll *roll)
{
	bool is_over = roll->workers_left && !roll->workers_back && !roll->workers_missing;

	if (!recovery->has_shape)
		return PS_NEEDED_ARE_MISSING;
	if (!roll->workers_missing && !roll->servers_missing)
		return roll->leavers_missing || (is_over && recovery->has_rival) ? PS_SPARE_ARE_MISSING
		                                                                 : PS_ALL_ARE_BACK;
	if (is_over)
		return PS_SPARE_ARE_MISSING;
	/* A node that is still opening its port does not dial yet. */
	if (!recovery->has_run || roll->lacks_shard)
		return PS_NEEDED_ARE_MISSING;
	return roll->workers_missing && !(recovery->job.membership.elastic && roll->workers_back)
	               ? PS_NEEDED_ARE_MISSING
	               : PS_SPARE_ARE_MISSING;
}

/*
 * Nodes notice a silent scheduler up to a heartbeat apart. The first may also come at once, if it was not connected to
 * that scheduler, so a node that the job needs is given the whole timeout besides.
 */
static uint64_t due_ns(const struct ps_scheduler *scheduler, enum ps_attendance attendance)
{
	uint64_t timeout_ns = scheduler->config.heartbeat_timeout_ns;

	if (attendance == PS_ALL_ARE_BACK)
		return 0;
	return ps_after(scheduler->recovery->began_ns + REDIAL_NS,
	                timeout_ns / PS_HEARTBEATS_PER_TIMEOUT + (attendance == PS_SPARE_ARE_MISSING ? 0 : timeout_ns));
}

/* What is left of a dead job must not take the scheduler from the next one at this address. */
static void gather_instead(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;

	til_log(TIL_LOG_WARNING, "too little is left of the earlier job; starting a new one instead");
	TAILQ_FOREACH (peer, &scheduler->peers, link)
		if (peer->returner && !peer->closing)
			ps_admission_refuse(peer, til_fail(-ECONNABORTED,
			                                   "the job has lost its scheduler and other nodes, and the "
			                                   "scheduler at its address goes on with another job"));
	ps_scheduler_forget_roster(scheduler);
	ps_recovery_free(scheduler);
	scheduler->phase = PS_JOB_GATHERING;
}

static void prepare(struct ps_scheduler *scheduler)
{
	struct ps_recovery *recovery = scheduler->recovery;
	const struct ps_membership *job = &recovery->job.membership;
	struct ps_scheduler_config *config = &scheduler->config;
	const struct ps_control_peer *peer;

	config->workers = job->worker_count;
	config->servers = job->server_count;
	config->elastic = job->elastic;
	/* As at the start, a node may name the folder only if the job has a token. */
	PS_FOREACH_RETURNER (peer, scheduler)
		if (!*config->checkpoints.dir && *config->token && *recovery->job.checkpoint_dir)
			config->checkpoints = peer->hello.checkpoints;
	config->checkpoints.incremental = job->tracks_changes;
	recovery->phase = PS_RECOVERY_PREPARING;
	recovery->has_read = !*config->checkpoints.dir;
	recovery->read_at_ns = recovery->has_read ? TIL_NEVER : 0;
	if (recovery->has_read && *recovery->job.checkpoint_dir)
		ps_scheduler_fail(scheduler, -EINVAL,
		                  "the running job has a `checkpoint-dir`; give its scheduler the same");
	else
		ps_welcome_newcomer(scheduler, scheduler->local, false);
}

static uint64_t collect(struct ps_scheduler *scheduler)
{
	struct ps_recovery *recovery = scheduler->recovery;
	struct roll roll;

	if (!recovery->has_news && scheduler->now_ns < recovery->count_at_ns)
		return recovery->count_at_ns;
	recovery->has_news = false;
	call_roll(scheduler, &roll);

	enum ps_attendance attendance = judge(recovery, &roll);

	recovery->count_at_ns = due_ns(scheduler, attendance);
	if (scheduler->now_ns < recovery->count_at_ns)
		return recovery->count_at_ns;
	if (!recovery->has_shape ||
	    (recovery->has_rival && recovery->has_run && (attendance == PS_NEEDED_ARE_MISSING || !roll.workers_back)))
		gather_instead(scheduler);
	else
		prepare(scheduler);
	return TIL_NEVER;
}

/* A lock that the last scheduler held on a shared file system may take a while to expire. */
void ps_recovery_disk_done(struct ps_scheduler *scheduler)
{
	if (scheduler->disk.status >= 0) {
		scheduler->recovery->has_read = true;
		return;
	}
	ps_checkpoint_summary_free(&scheduler->restored);
	if (scheduler->disk.status == -EBUSY && scheduler->now_ns < due_ns(scheduler, PS_NEEDED_ARE_MISSING))
		scheduler->recovery->read_at_ns = scheduler->now_ns + READ_AGAIN_NS;
	else
		ps_scheduler_fail(scheduler, scheduler->disk.status, "cannot take over the running job: %s",
		                  scheduler->disk.why);
}

static uint64_t finish_preparing(struct ps_scheduler *scheduler)
{
	struct ps_recovery *recovery = scheduler->recovery;
	uint64_t deadline_ns = ps_after(due_ns(scheduler, PS_NEEDED_ARE_MISSING), scheduler->config.join_timeout_ns);

	if (scheduler->now_ns >= recovery->read_at_ns) {
		recovery->read_at_ns = TIL_NEVER;
		scheduler->disk.task = PS_DISK_FIND_NEWEST;
		scheduler->disk_wanted = true;
	}
	if (recovery->has_read && scheduler->local->started) {
		recovery->phase = PS_RECOVERY_DONE;
		recovery->readers_due_ns =
		        til_max(due_ns(scheduler, PS_NEEDED_ARE_MISSING), scheduler->now_ns + REDIAL_NS);
		ps_rebuild(scheduler);
	} else if (scheduler->now_ns >= deadline_ns) {
		ps_scheduler_fail(scheduler, -ETIMEDOUT, "could not read %.300s within %.3g s (join-timeout)",
		                  scheduler->config.checkpoints.dir, ps_seconds(scheduler->config.join_timeout_ns));
	}
	return scheduler->phase == PS_JOB_RECOVERING ? til_min(recovery->read_at_ns, deadline_ns) : TIL_NEVER;
}

static void give_up_on_readers(struct ps_scheduler *scheduler)
{
	scheduler->recovery->readers_due_ns = TIL_NEVER;
	for (uint32_t rank = 0; rank < scheduler->config.max_readers; rank++)
		if (scheduler->readers[rank].is_awaited)
			ps_readers_announce_gone(scheduler, rank);
}

/* Nodes that still wait to hear from a scheduler that has failed dial again, in case another one comes. */
static void send_away_returners(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;

	PS_FOREACH_RETURNER (peer, scheduler)
		ps_admission_refuse(peer, til_fail(-EAGAIN, "it has failed; its log says why"));
}

uint64_t ps_recovery_tick(struct ps_scheduler *scheduler)
{
	uint64_t next_ns = TIL_NEVER;

	if (scheduler->phase == PS_JOB_RECOVERING && scheduler->recovery->phase == PS_RECOVERY_COLLECTING)
		next_ns = collect(scheduler);
	if (scheduler->phase == PS_JOB_RECOVERING && scheduler->recovery->phase == PS_RECOVERY_PREPARING)
		next_ns = finish_preparing(scheduler);
	if (scheduler->phase == PS_JOB_FAILED && scheduler->recovery)
		send_away_returners(scheduler);
	/* This needs no timer of its own: each probe brings a tick. */
	if (scheduler->phase == PS_JOB_RUNNING && scheduler->recovery &&
	    scheduler->now_ns >= scheduler->recovery->readers_due_ns)
		give_up_on_readers(scheduler);
	if (scheduler->has_deferred_stop)
		ps_scheduler_save_and_stop(scheduler);
	return next_ns;
}

bool ps_recovery_old_tasks_done(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                                const struct ps_message *message)
{
	(void)scheduler, (void)message;
	peer->has_old_tasks = false;
	return true;
}

/*
 * A server may report that a worker has left until it reads REJOINED. If the state was rebuilt before the report came,
 * that worker has already been counted as lost, and the report is ignored.
 */
bool ps_recovery_late_news(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                           const struct ps_message *message)
{
	(void)message;
	return scheduler->recovery && ps_peer_is_host(peer);
}

/* A server that still writes for the last scheduler could not cut a new checkpoint, and workers would wait for it. */
bool ps_recovery_holds_disk(const struct ps_scheduler *scheduler)
{
	const struct ps_control_peer *peer;

	PS_FOREACH_NODE (peer, scheduler)
		if (peer->has_old_tasks)
			return true;
	return false;
}

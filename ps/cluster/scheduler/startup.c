/* Starts a job once all its nodes have joined: assigns their ranks, and waits for them to open their ports. */
#include "cluster/scheduler/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
	LEAST_CAPACITY = 64 /* Where workers or servers may join, there is room for twice as many, and at least this. */
};

void ps_peer_set_name(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	const char *noun = peer->roles & TIL_PS_SERVER ? "server" : "worker";
	int rank = peer->server_rank >= 0 ? peer->server_rank : peer->worker_rank;
	char role[40];

	if (rank < 0)
		rank = (int)peer->hello.rank;
	if (peer->roles == TIL_PS_SCHEDULER)
		snprintf(role, sizeof(role), "the scheduler");
	else if (peer->server_rank >= 0 && peer->worker_rank >= 0)
		snprintf(role, sizeof(role), "worker %d and server %d", peer->worker_rank, peer->server_rank);
	else if (rank < 0)
		snprintf(role, sizeof(role), "a %s", noun);
	else
		snprintf(role, sizeof(role), "%s %d", noun, rank);
	snprintf(peer->name, sizeof(peer->name), "%s (pid %u on %s)", role, peer->hello.pid, peer->hello.hostname);
	if (peer->worker_rank >= 0)
		memcpy(scheduler->workers[peer->worker_rank].name, peer->name, sizeof(peer->name));
	if (peer == scheduler->local)
		memcpy(scheduler->local_name, peer->name, sizeof(peer->name));
}

/* Nodes that asked for a rank get it. The rest follow in order of arrival, the scheduler's process first. */
static int assign_ranks(struct ps_scheduler *scheduler, unsigned role, uint32_t count)
{
	bool taken[PS_MAX_WORKERS] = {0};
	struct ps_control_peer *peer;
	uint32_t next = 0;

	PS_FOREACH_NODE (peer, scheduler) {
		if (!(peer->roles & role) || peer->hello.rank == PS_ANY_RANK)
			continue;
		if (peer->hello.rank >= count)
			return til_fail(-EINVAL, "%s is out of range: the job's workers are %u processes", peer->name,
			                count);
		taken[peer->hello.rank] = true;
	}
	PS_FOREACH_NODE (peer, scheduler) {
		uint32_t rank = peer->hello.rank;

		if (!(peer->roles & role))
			continue;
		while (rank == PS_ANY_RANK || (peer->hello.rank == PS_ANY_RANK && taken[rank]))
			rank = next++;
		if (role == TIL_PS_SERVER) {
			peer->server_rank = (int)rank;
			scheduler->servers[rank] = peer;
		} else {
			peer->worker_rank = (int)rank;
			scheduler->workers[rank].peer = peer;
		}
	}
	return 0;
}

static uint32_t capacity_for(const struct ps_scheduler_config *config, uint32_t workers)
{
	uint32_t capacity = config->max_workers;

	if (!config->elastic)
		return workers;
	if (!capacity)
		capacity = (uint32_t)til_max(2 * (uint64_t)workers, LEAST_CAPACITY);
	return (uint32_t)til_min(til_max(capacity, workers), PS_MAX_WORKERS);
}

static uint32_t host_capacity_for(const struct ps_scheduler *scheduler)
{
	uint32_t servers = scheduler->config.servers;

	if (ps_has_replicas(scheduler))
		return (uint32_t)til_min(til_max(2 * (uint64_t)servers, LEAST_CAPACITY), PS_MAX_SERVERS);
	return servers ? servers : scheduler->worker_count;
}

static int assign_ranks_and_shards(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;

	PS_FOREACH_NODE (peer, scheduler)
		scheduler->unstarted++;
	/* Each process has a rank, and so has each worker that an elastic job starts without. */
	scheduler->worker_count =
	        scheduler->workers_admitted + scheduler->config.workers - scheduler->gathering.workers;
	scheduler->workers_present = scheduler->worker_count;
	scheduler->worker_capacity = capacity_for(&scheduler->config, scheduler->worker_count);
	scheduler->workers = calloc(scheduler->worker_capacity + 1, sizeof(*scheduler->workers));
	scheduler->host_capacity = host_capacity_for(scheduler);
	scheduler->servers = calloc(scheduler->host_capacity + 1, sizeof(struct ps_control_peer *));
	if (!scheduler->workers || !scheduler->servers)
		return til_fail(-ENOMEM, "the scheduler ran out of memory");
	for (uint32_t rank = 0; rank < scheduler->worker_count; rank++) {
		scheduler->workers[rank].state = PS_SLOT_TAKEN;
		snprintf(scheduler->workers[rank].name, PS_NAME_SIZE, "worker %u", rank);
	}
	int status = assign_ranks(scheduler, TIL_PS_WORKER, scheduler->worker_count);

	if (!status)
		status = assign_ranks(scheduler, TIL_PS_SERVER, scheduler->config.servers);
	if (status)
		return status;
	PS_FOREACH_NODE (peer, scheduler)
		ps_peer_set_name(scheduler, peer);
	return ps_map_create(scheduler);
}

void ps_startup_welcome(struct ps_scheduler *scheduler)
{
	scheduler->phase = PS_JOB_STARTING;
	scheduler->start_deadline_ns = ps_after(scheduler->now_ns, scheduler->config.join_timeout_ns);
	ps_servers_check_machines(scheduler);
	ps_welcome_everyone(scheduler);
}

void ps_startup_begin(struct ps_scheduler *scheduler)
{
	assert(scheduler->phase == PS_JOB_GATHERING);
	int status = assign_ranks_and_shards(scheduler);

	if (status) {
		ps_scheduler_fail(scheduler, status, "%s", til_last_error());
	} else if (*scheduler->config.checkpoints.dir) {
		scheduler->phase = PS_JOB_RESTORING;
		scheduler->start_deadline_ns = ps_after(scheduler->now_ns, scheduler->config.join_timeout_ns);
		scheduler->disk.task = PS_DISK_FIND_NEWEST;
		scheduler->disk_wanted = true;
	} else {
		ps_startup_welcome(scheduler);
	}
}

static void run(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;

	scheduler->phase = PS_JOB_RUNNING;
	scheduler->checkpointer.saved_ns = scheduler->now_ns;
	scheduler->checkpointer.timer_ns = ps_after(scheduler->now_ns, scheduler->config.checkpoints.every_ns);
	ps_presence_announce_missing(scheduler);
	PS_FOREACH_NODE (peer, scheduler)
		ps_map_send(scheduler, peer);
	ps_registry_note_restored(scheduler);
}

void ps_startup_count_down(struct ps_scheduler *scheduler)
{
	assert(scheduler->unstarted);
	if (!--scheduler->unstarted)
		run(scheduler);
}

void ps_startup_drop_late(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	ps_scheduler_disconnect(scheduler, peer, "joined but opened no port within `join-timeout`");
}

bool ps_startup_started(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	if (scheduler->phase < PS_JOB_STARTING || peer->started || message->bytes >= sizeof(peer->endpoint_address))
		return false;
	ps_message_text(message, peer->endpoint_address, sizeof(peer->endpoint_address));
	peer->started = true;
	peer->has_network_port = !message->status;
	if (scheduler->phase == PS_JOB_RECOVERING)
		return true;
	if (ps_peer_is_reader(peer))
		ps_readers_started(scheduler, peer);
	else if (scheduler->phase != PS_JOB_STARTING && peer->roles == TIL_PS_SERVER)
		ps_servers_started(scheduler, peer);
	else if (scheduler->phase != PS_JOB_STARTING)
		ps_presence_newcomer_started(scheduler, peer);
	else
		ps_startup_count_down(scheduler);
	return true;
}

static bool is_unstarted(const struct ps_control_peer *peer, const void *context)
{
	(void)context;
	return !peer->started;
}

uint64_t ps_startup_tick(struct ps_scheduler *scheduler)
{
	double seconds = ps_seconds(scheduler->config.join_timeout_ns);
	struct ps_control_peer *peer;

	if (scheduler->now_ns < scheduler->start_deadline_ns)
		return scheduler->start_deadline_ns;
	PS_FOREACH_NODE (peer, scheduler)
		if (scheduler->phase == PS_JOB_STARTING && !peer->started && ps_peer_is_expendable(scheduler, peer))
			ps_startup_drop_late(scheduler, peer);
	if (scheduler->phase == PS_JOB_RESTORING)
		ps_scheduler_fail(scheduler, -ETIMEDOUT, "could not read %.300s within %.3g s (join-timeout)",
		                  scheduler->config.checkpoints.dir, seconds);
	else if (scheduler->phase == PS_JOB_STARTING)
		ps_scheduler_fail(scheduler, -ETIMEDOUT, "%s joined but opened no port within %.3g s (join-timeout)",
		                  ps_list_nodes(scheduler, is_unstarted, NULL).text, seconds);
	return TIL_NEVER;
}

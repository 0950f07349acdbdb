/*
 * Starts a job once all its nodes have joined: assigns ranks and shards, finds the checkpoint to resume, and gives
 * every node the hosts' endpoint addresses.
 */
#include "cluster/scheduler/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
	LEAST_ELASTIC_CAPACITY = 64 /* The default of `max-workers` is twice `workers`, and at least this. */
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

bool ps_position_set(struct ps_position *position, const void *data, size_t bytes)
{
	void *copy = bytes ? malloc(bytes) : NULL;

	if (bytes && !copy)
		return false;
	if (bytes)
		memcpy(copy, data, bytes);
	free(position->data);
	*position = (struct ps_position){copy, bytes};
	return true;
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
		capacity = (uint32_t)til_max(2 * (uint64_t)workers, LEAST_ELASTIC_CAPACITY);
	return (uint32_t)til_min(til_max(capacity, workers), PS_MAX_WORKERS);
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
	scheduler->servers = calloc(scheduler->config.servers + 1, sizeof(struct ps_control_peer *));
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

static int compare_machines(const void *a, const void *b)
{
	return strcmp((*(struct ps_control_peer *const *)a)->hello.machine,
	              (*(struct ps_control_peer *const *)b)->hello.machine);
}

/* Finds out whether the job spans machines or network namespaces, and how many busy threads each machine has. */
static void survey_machines(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *nodes[PS_MAX_WORKERS + PS_MAX_SERVERS], *peer;
	size_t count = 0;

	/* A process that is only the scheduler moves no tensors, so its machine does not matter. */
	PS_FOREACH_NODE (peer, scheduler)
		if (peer->roles & ~TIL_PS_SCHEDULER)
			nodes[count++] = peer;
	qsort(nodes, count, sizeof(struct ps_control_peer *), compare_machines);
	scheduler->one_host = scheduler->one_machine = !count || !compare_machines(&nodes[0], &nodes[count - 1]);
	for (size_t first = 0, end = 0; first < count;) {
		uint32_t busy_threads = 0;

		for (; end < count && !compare_machines(&nodes[first], &nodes[end]); end++) {
			peer = nodes[end];
			scheduler->one_host &= peer->hello.network == nodes[0]->hello.network;
			busy_threads += !!(peer->roles & TIL_PS_WORKER) +
			                (peer->roles & TIL_PS_SERVER ? peer->hello.lcores : 0);
		}
		while (first < end)
			nodes[first++]->busy_threads_on_host = busy_threads;
	}
}

struct ps_control_welcome ps_startup_describe_job(const struct ps_scheduler *scheduler,
                                                  const struct ps_control_peer *peer)
{
	struct ps_control_welcome welcome = {.membership = {.worker_rank = peer->worker_rank,
	                                                    .server_rank = peer->server_rank,
	                                                    .worker_count = scheduler->worker_count,
	                                                    .worker_capacity = scheduler->worker_capacity,
	                                                    .reader_capacity = scheduler->config.max_readers,
	                                                    .server_count = scheduler->config.servers,
	                                                    .replicas = scheduler->config.replicas,
	                                                    .host = peer->host,
	                                                    .lcores = peer->lcores,
	                                                    .host_capacity = scheduler->host_capacity,
	                                                    .busy_threads_on_host = peer->busy_threads_on_host,
	                                                    .one_host = scheduler->one_host,
	                                                    .elastic = scheduler->config.elastic,
	                                                    .restored_number = scheduler->restored.number,
	                                                    .restored_step = scheduler->restored.step}};

	welcome.membership.tracks_changes = scheduler->config.checkpoints.incremental;
	welcome.one_machine = scheduler->one_machine;
	memcpy(welcome.membership.token, scheduler->config.data_token, PS_TOKEN_BYTES);
	memcpy(welcome.membership.translation, scheduler->translation, PS_TRANSLATION_SIZE);
	memcpy(welcome.scheduler_name, scheduler->local_name, PS_NAME_SIZE);
	memcpy(welcome.scheduler_address, scheduler->address, PS_ADDRESS_SIZE);
	return welcome;
}

void ps_startup_send_welcome(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                             struct ps_control_welcome *welcome)
{
	struct ps_bytes body = {0};
	struct ps_codec codec = {.out = &body};

	ps_code_welcome(&codec, welcome);
	ps_code_map(&codec, &scheduler->map, scheduler->host_count);
	ps_message_put_body(&peer->out, (struct ps_message){.type = PS_WELCOME}, &body);
}

static void welcome_node(struct ps_scheduler *scheduler, struct ps_control_peer *peer, bool replacement)
{
	struct ps_control_welcome welcome = ps_startup_describe_job(scheduler, peer);

	welcome.membership.replacement = replacement;
	memcpy(welcome.checkpoint_dir, scheduler->config.checkpoints.dir, PS_PATH_SIZE);
	if (peer->worker_rank >= 0) {
		const struct ps_position *position = &scheduler->workers[peer->worker_rank].position;

		if (scheduler->phase == PS_JOB_RUNNING)
			welcome.membership.incarnation = scheduler->workers[peer->worker_rank].incarnation + 1;
		else
			welcome.membership.has_restored_state = scheduler->workers[peer->worker_rank].attached;
		welcome.membership.restored_position_bytes = position->bytes;
		if (position->bytes)
			memcpy(welcome.position, position->data, position->bytes);
	}
	ps_startup_send_welcome(scheduler, peer, &welcome);
}

static void welcome_everyone(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;

	scheduler->phase = PS_JOB_STARTING;
	scheduler->start_deadline_ns = ps_after(scheduler->now_ns, scheduler->config.join_timeout_ns);
	survey_machines(scheduler);
	PS_FOREACH_NODE (peer, scheduler)
		welcome_node(scheduler, peer, false);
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
		welcome_everyone(scheduler);
	}
}

/*
 * Sync rounds need every initial worker at one step, so those without a saved position share the first one that was
 * saved. Returns its rank, or -1 if they get none.
 */
static int find_shared_position(const struct ps_scheduler *scheduler)
{
	const struct ps_checkpoint_summary *restored = &scheduler->restored;
	bool has_sync = false;

	for (uint32_t index = 0; index < restored->table_count; index++)
		has_sync |= restored->tables[index].options.consistency == TIL_PS_SYNC;
	for (uint32_t rank = 0; has_sync && rank < restored->worker_count; rank++)
		if (restored->positions[rank].bytes)
			return (int)rank;
	return -1;
}

static int restore_positions(struct ps_scheduler *scheduler)
{
	const struct ps_checkpoint_summary *restored = &scheduler->restored;
	int shared = find_shared_position(scheduler);
	uint32_t sharing = 0;

	for (uint32_t rank = 0; rank < scheduler->worker_capacity; rank++) {
		bool is_saved = rank < restored->worker_count && restored->positions[rank].bytes;
		bool shares = !is_saved && shared >= 0 && rank < scheduler->worker_count;

		if (rank >= restored->worker_count && !shares)
			break;
		const struct ps_position *position = &restored->positions[shares ? (uint32_t)shared : rank];

		sharing += shares;
		scheduler->workers[rank].step = restored->step;
		if (position->bytes > TIL_PS_POSITION_MAX ||
		    !ps_position_set(&scheduler->workers[rank].position, position->data, position->bytes))
			return til_fail(-ENOMEM, "cannot resume: no room for worker %u's position", rank);
	}
	if (sharing)
		til_log(TIL_LOG_INFO,
		        "the checkpoint has %u of the job's %u workers; the others resume at worker %d's position",
		        scheduler->worker_count - sharing, scheduler->worker_count, shared);
	return 0;
}

void ps_startup_restored(struct ps_scheduler *scheduler)
{
	const struct ps_checkpoint_summary *restored = &scheduler->restored;

	if (scheduler->disk.status < 0) {
		ps_scheduler_fail(scheduler, scheduler->disk.status, "%s", scheduler->disk.why);
		return;
	}
	if (restore_positions(scheduler)) {
		ps_scheduler_fail(scheduler, -ENOMEM, "%s", til_last_error());
		return;
	}
	ps_states_restore(scheduler);
	scheduler->checkpointer.last_number = restored->number;
	if (restored->number)
		til_log(TIL_LOG_INFO, "resuming from checkpoint %llu, at step %llu, in %s",
		        (unsigned long long)restored->number, (unsigned long long)restored->step,
		        scheduler->config.checkpoints.dir);
	welcome_everyone(scheduler);
}

void ps_startup_welcome_newcomer(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t rank)
{
	assert(!scheduler->workers[rank].peer && scheduler->workers[rank].state != PS_SLOT_TAKEN);
	scheduler->workers[rank].peer = peer;
	peer->worker_rank = (int)rank;
	ps_peer_set_name(scheduler, peer);
	survey_machines(scheduler);
	welcome_node(scheduler, peer, scheduler->workers[rank].state == PS_SLOT_DIED);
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
	if (ps_peer_is_reader(peer))
		ps_readers_started(scheduler, peer);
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

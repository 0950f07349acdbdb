/* The scheduler's connections, timers and failure. */
#include "cluster/scheduler/internal.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static uint64_t heartbeat_ns(const struct ps_scheduler *scheduler)
{
	return scheduler->config.heartbeat_timeout_ns / PS_HEARTBEATS_PER_TIMEOUT;
}

struct ps_scheduler *ps_scheduler_new(const struct ps_scheduler_config *config, uint64_t now_ns)
{
	struct ps_scheduler *scheduler = calloc(1, sizeof(*scheduler));

	if (!scheduler)
		return NULL;
	scheduler->config = *config;
	scheduler->now_ns = now_ns;
	scheduler->next_heartbeat_ns = ps_after(now_ns, heartbeat_ns(scheduler));
	scheduler->disk.retires_number = ps_has_replicas(scheduler);
	scheduler->disk.policy = &scheduler->config.checkpoints;
	TAILQ_INIT(&scheduler->peers);
	TAILQ_INIT(&scheduler->pending);
	for (int roles = 0; roles <= PS_ALL_ROLES; roles++)
		TAILQ_INIT(&scheduler->barriers[roles].waiters);
	TAILQ_INIT(&scheduler->registry.waiters);
	TAILQ_INIT(&scheduler->checkpointer.waiters);
	TAILQ_INIT(&scheduler->checkpointer.next_waiters);
	return scheduler;
}

static void free_peer(struct ps_control_peer *peer)
{
	ps_bytes_free(&peer->in);
	ps_bytes_free(&peer->out);
	ps_bytes_free(&peer->unconfirmed_presences);
	ps_bytes_free(&peer->unconfirmed_drops);
	ps_state_assign(&peer->next_state, NULL);
	ps_returner_free(peer);
	free(peer);
}

void ps_scheduler_forget_roster(struct ps_scheduler *scheduler)
{
	for (uint32_t rank = 0; scheduler->workers && rank < scheduler->worker_capacity; rank++) {
		free(scheduler->workers[rank].position.data);
		ps_state_assign(&scheduler->workers[rank].attached, NULL);
	}
	free(scheduler->workers);
	free(scheduler->servers);
	free(scheduler->readers);
	free(scheduler->map);
	scheduler->workers = NULL;
	scheduler->servers = NULL;
	scheduler->readers = NULL;
	scheduler->map = NULL;
	scheduler->worker_count = scheduler->worker_capacity = scheduler->host_count = scheduler->host_capacity = 0;
}

void ps_scheduler_free(struct ps_scheduler *scheduler)
{
	ps_waiters_drop_everywhere(scheduler, NULL);
	for (struct ps_control_peer *peer = TAILQ_FIRST(&scheduler->peers), *next; peer; peer = next) {
		next = TAILQ_NEXT(peer, link);
		free_peer(peer);
	}
	ps_registry_free(&scheduler->registry);
	ps_checkpointer_free(scheduler);
	ps_serving_free(scheduler);
	ps_recovery_free(scheduler);
	ps_replication_free(&scheduler->replication);
	ps_checkpoint_summary_free(&scheduler->restored);
	ps_scheduler_forget_roster(scheduler);
	free(scheduler);
}

static void set_pending(struct ps_control_peer *peer, bool pending)
{
	if (pending && !peer->is_pending)
		TAILQ_INSERT_TAIL(&peer->scheduler->pending, peer, pending_link);
	else if (!pending && peer->is_pending)
		TAILQ_REMOVE(&peer->scheduler->pending, peer, pending_link);
	peer->is_pending = pending;
}

static void on_output(struct ps_bytes *out)
{
	set_pending((struct ps_control_peer *)(void *)((char *)out - offsetof(struct ps_control_peer, out)), true);
}

void *ps_scheduler_take_pending(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer = TAILQ_FIRST(&scheduler->pending);

	if (!peer)
		return NULL;
	/* The scheduler's own process hears last, because it may exit on hearing, and take the scheduler with it. */
	if (peer == scheduler->local && TAILQ_NEXT(peer, pending_link))
		peer = TAILQ_NEXT(peer, pending_link);
	if (peer->out.broken && !peer->closing)
		ps_scheduler_disconnect(scheduler, peer, PS_LOST_TO_MEMORY);
	set_pending(peer, false);
	return peer->connection;
}

struct ps_control_peer *ps_scheduler_accept(struct ps_scheduler *scheduler, const char *address, void *connection)
{
	struct ps_control_peer *peer = calloc(1, sizeof(*peer));

	if (!peer)
		return NULL;
	snprintf(peer->address, sizeof(peer->address), "%s", address);
	peer->scheduler = scheduler;
	peer->connection = connection;
	peer->out.on_append = on_output;
	peer->worker_rank = peer->server_rank = peer->host = -1;
	TAILQ_INSERT_TAIL(&scheduler->peers, peer, link);
	if (!scheduler->has_had_local)
		scheduler->local = peer;
	scheduler->has_had_local = true;
	return peer;
}

struct ps_bytes *ps_control_peer_output(struct ps_control_peer *peer)
{
	return &peer->out;
}

bool ps_control_peer_is_closing(const struct ps_control_peer *peer)
{
	return peer->closing;
}

void ps_control_peer_reply(struct ps_control_peer *peer, uint32_t request, int status, uint64_t number, const char *why)
{
	ps_message_put_text(&peer->out,
	                    (struct ps_message){.type = PS_REPLY, .id = request, .status = status, .number = number},
	                    why);
}

void ps_scheduler_broadcast(struct ps_scheduler *scheduler, const struct ps_message *message)
{
	struct ps_control_peer *peer;

	PS_FOREACH_NODE (peer, scheduler)
		ps_message_put(&peer->out, message);
}

void ps_scheduler_fail(struct ps_scheduler *scheduler, int status, const char *format, ...)
{
	char why[TIL_ERROR_MAX];
	va_list arguments;

	if (scheduler->phase == PS_JOB_FAILED)
		return;
	va_start(arguments, format);
	vsnprintf(why, sizeof(why), format, arguments);
	va_end(arguments);
	scheduler->phase = PS_JOB_FAILED;
	ps_readers_dismiss(scheduler, why);
	ps_scheduler_broadcast(
	        scheduler,
	        &(struct ps_message){.type = PS_FAILED, .status = status, .body = why, .bytes = strlen(why)});
}

void ps_scheduler_hang_up(struct ps_control_peer *peer)
{
	peer->closing = peer->out.broken = true;
	set_pending(peer, true);
}

void ps_scheduler_disconnect(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const char *how)
{
	char why[TIL_ERROR_MAX];

	peer->closing = true;
	set_pending(peer, true);
	if (!peer->admitted)
		return;
	snprintf(why, sizeof(why), "%s%s %s", peer->name,
	         ps_peer_is_expendable(scheduler, peer) ? " was dropped from the job: it" : "", how);
	ps_message_put_text(&peer->out, (struct ps_message){.type = PS_FAILED, .status = -ECONNABORTED}, why);
	ps_presence_gone(scheduler, peer, how);
}

void ps_scheduler_lose(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint64_t now_ns)
{
	char how[96] = PS_LOST_CRASHED;

	scheduler->now_ns = now_ns;
	if (peer->said_goodbye)
		snprintf(how, sizeof(how), "was closed before the job had ended");
	else if (peer->exiting && ps_peer_is_expendable(scheduler, peer) && !ps_peer_is_reader(peer))
		/* This goes to the log, where ps/ps.h and Python cannot put their own name for til_ps_close(). */
		snprintf(how, sizeof(how), "exited with status %d without leaving the job", peer->exit_status);
	else if (peer->exiting)
		snprintf(how, sizeof(how), PS_LOST_EXITED, peer->exit_status);
	if (peer->admitted)
		ps_presence_gone(scheduler, peer, how);
	if (scheduler->local == peer)
		scheduler->local = NULL;
	set_pending(peer, false);
	TAILQ_REMOVE(&scheduler->peers, peer, link);
	free_peer(peer);
}

static void on_heartbeat_timer(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;
	char how[160];

	snprintf(how, sizeof(how), PS_LOST_SILENT, ps_seconds(scheduler->config.heartbeat_timeout_ns),
	         "heartbeat-timeout");
	TAILQ_FOREACH (peer, &scheduler->peers, link) {
		if (peer->closing)
			continue;
		if (++peer->missed_heartbeats > PS_HEARTBEATS_PER_TIMEOUT)
			ps_scheduler_disconnect(scheduler, peer, how);
		else if (peer->admitted && !peer->started && scheduler->phase == PS_JOB_RUNNING &&
		         scheduler->now_ns >= peer->join_deadline_ns)
			ps_startup_drop_late(scheduler, peer);
		else if (peer->admitted)
			ps_message_put(&peer->out, &(struct ps_message){.type = PS_HEARTBEAT});
	}
	ps_absence_check_link(scheduler);
	scheduler->next_heartbeat_ns = ps_after(scheduler->now_ns, heartbeat_ns(scheduler));
}

uint64_t ps_scheduler_tick(struct ps_scheduler *scheduler, uint64_t now_ns)
{
	uint64_t next_ns = TIL_NEVER;

	scheduler->now_ns = now_ns;
	if (now_ns >= scheduler->next_heartbeat_ns)
		on_heartbeat_timer(scheduler);
	uint64_t recovery_ns = ps_recovery_tick(scheduler);

	if (scheduler->phase == PS_JOB_GATHERING)
		next_ns = ps_gathering_tick(scheduler);
	if (scheduler->phase == PS_JOB_RESTORING || scheduler->phase == PS_JOB_STARTING)
		next_ns = ps_startup_tick(scheduler);
	if (scheduler->phase == PS_JOB_RUNNING && ps_has_replicas(scheduler))
		next_ns = ps_replication_tick(scheduler);
	if (scheduler->phase == PS_JOB_RUNNING && ps_serves_checkpoints(scheduler)) {
		next_ns = ps_serving_tick(scheduler);
	} else if (scheduler->phase == PS_JOB_RUNNING) {
		next_ns = til_min(next_ns, ps_checkpointer_tick(scheduler));
		ps_presence_check_end(scheduler);
	}
	if (scheduler->phase == PS_JOB_RUNNING || scheduler->phase == PS_JOB_ENDED)
		next_ns = til_min(next_ns, til_min(ps_barriers_tick(scheduler), ps_registry_tick(scheduler)));
	return til_min(til_min(next_ns, recovery_ns), scheduler->next_heartbeat_ns);
}

struct ps_disk_job *ps_scheduler_take_disk_job(struct ps_scheduler *scheduler)
{
	if (!scheduler->disk_wanted || ps_recovery_holds_disk(scheduler))
		return NULL;
	scheduler->disk_wanted = false;
	return &scheduler->disk;
}

void ps_scheduler_disk_done(struct ps_scheduler *scheduler, uint64_t now_ns)
{
	assert(!scheduler->disk_wanted);
	scheduler->now_ns = now_ns;
	if (scheduler->disk.task == PS_DISK_FIND_NEWEST) {
		scheduler->restored = scheduler->disk.summary;
		scheduler->disk.summary = (struct ps_checkpoint_summary){0};
		if (scheduler->phase == PS_JOB_RECOVERING)
			ps_recovery_disk_done(scheduler);
		else if (scheduler->phase == PS_JOB_RESTORING)
			ps_resume_disk_done(scheduler);
	} else if (scheduler->disk.task == PS_DISK_FOLLOW) {
		ps_serving_disk_done(scheduler);
	} else if (scheduler->phase == PS_JOB_RUNNING) {
		ps_checkpointer_disk_done(scheduler);
	}
}

/* Passes each message from a node to its handler. Those that need no file of their own are here. */
#include "cluster/scheduler/internal.h"

#include <errno.h>

/* Only this answers a probe. A server that can send and not receive goes on sending reports, which blame others. */
static bool on_heartbeat(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	(void)scheduler;
	peer->missed_probes = 0;
	return !message->bytes;
}

static bool on_goodbye(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	(void)scheduler, (void)message;
	peer->said_goodbye = true;
	return true;
}

/* The node stays in the job, because a later exit handler of its process may still close properly. */
static bool on_exiting(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	peer->exiting = true;
	peer->exit_status = message->status;
	if (peer == scheduler->local)
		ps_scheduler_broadcast(scheduler, &(struct ps_message){.type = PS_EXITING, .status = message->status});
	ps_control_peer_reply(peer, message->id, 0, 0, "");
	return true;
}

static bool on_fail(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	char why[TIL_ERROR_MAX], how[TIL_ERROR_MAX];

	snprintf(how, sizeof(how), "failed: %s", ps_message_text(message, why, sizeof(why)));
	if (ps_peer_is_reader(peer) || (!message->status && ps_peer_is_expendable(scheduler, peer)))
		ps_scheduler_disconnect(scheduler, peer, how);
	else
		ps_scheduler_fail(scheduler, -ECONNABORTED, "%s stopped the job: %s", peer->name, why);
	return true;
}

/* A rank is given out again only once this host has confirmed the death, so this cannot hit a replacement. */
static bool on_drop(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	char why[TIL_ERROR_MAX], how[TIL_ERROR_MAX];

	if (!ps_peer_is_host(peer) || !scheduler->config.elastic || message->rank >= scheduler->worker_capacity)
		return false;
	const struct ps_worker_slot *slot = &scheduler->workers[message->rank];

	snprintf(how, sizeof(how), "stopped answering: %s", ps_message_text(message, why, sizeof(why)));
	if (slot->state == PS_SLOT_TAKEN && slot->peer)
		ps_scheduler_disconnect(scheduler, slot->peer, how);
	return true;
}

static bool on_mail(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	struct ps_control_peer *to;

	(void)peer;
	if (message->role == TIL_PS_WORKER && message->rank < scheduler->worker_capacity)
		to = scheduler->workers[message->rank].peer;
	else if (message->role == TIL_PS_SERVER && scheduler->config.servers &&
	         message->rank < scheduler->host_capacity)
		to = scheduler->servers[message->rank];
	else if (message->role == TIL_PS_SCHEDULER && message->rank == 0)
		to = scheduler->local;
	else
		return false;
	if (to)
		ps_message_put(&to->out, message);
	return true;
}

static const struct route {
	ps_handler_fn *handler;
	bool needs_start;  /* The message is valid only from a node that has been sent MAP. */
	bool from_readers; /* Readers may send it too. */
} routes[PS_MESSAGE_TYPES] = {
        [PS_HEARTBEAT] = {on_heartbeat, .from_readers = true},
        [PS_LOGICAL_WORKERS] = {ps_gathering_logical_workers},
        [PS_START] = {ps_startup_started, .from_readers = true},
        [PS_GOODBYE] = {on_goodbye, .from_readers = true},
        [PS_EXITING] = {on_exiting, .from_readers = true},
        [PS_FAIL] = {on_fail, .from_readers = true},
        [PS_DROP] = {on_drop, true},
        [PS_LEAVE] = {ps_presence_leave, true},
        [PS_BARRIER] = {ps_barriers_enter, true},
        [PS_WITHDRAW] = {ps_barriers_withdraw, true},
        [PS_MAIL] = {on_mail, true},
        [PS_OPEN_TABLE] = {ps_registry_open, true},
        [PS_TABLE_MADE] = {ps_registry_made, true},
        [PS_ASK_TO_DROP_TABLE] = {ps_registry_drop, true},
        [PS_TABLE_DROPPED] = {ps_registry_dropped, true},
        [PS_PRESENCE_SEEN] = {ps_presence_seen, true},
        [PS_CHECKPOINT] = {ps_checkpointer_request, true},
        [PS_HELD] = {ps_pause_held, true},
        [PS_STATE] = {ps_states_receive, true},
        [PS_STATE_STEP] = {ps_states_commit, true},
        [PS_GET_STATE] = {ps_states_send, true},
        [PS_GET_SEED] = {ps_registry_seed, true},
        [PS_REACHED] = {ps_pause_reached, true},
        [PS_CUT_DONE] = {ps_checkpointer_cut_done, true},
        [PS_WRITTEN] = {ps_checkpointer_written, true},
        [PS_FIND_TABLE] = {ps_readers_find_table, true, .from_readers = true},
        [PS_LOAD_DONE] = {ps_serving_load_done, true},
        [PS_PRESENCE] = {ps_recovery_late_news},
        [PS_KEPT_STATE] = {ps_recovery_progress},
        [PS_KEPT_POSITION] = {ps_recovery_progress},
        [PS_OLD_TASKS_DONE] = {ps_recovery_old_tasks_done},
        [PS_MAP_SEEN] = {ps_map_seen, true},
        [PS_SHARD_REPORT] = {ps_backups_report, true, .from_readers = true},
};

static bool dispatch(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	const struct route *route = &routes[message->type];

	if (peer->returner)
		return ps_recovery_receive(scheduler, peer, message);
	if (!peer->admitted && message->type == PS_REJOIN)
		return ps_admission_rejoin(scheduler, peer, message);
	if (!peer->admitted && message->type == PS_DRAIN)
		return ps_admission_drain(scheduler, peer, message);
	if (!peer->admitted)
		return message->type == PS_HELLO && ps_admission_hello(scheduler, peer, message);
	if (scheduler->phase == PS_JOB_FAILED)
		return true;
	if (ps_peer_is_reader(peer) && !route->from_readers)
		return false;
	return route->handler && (peer->has_map || !route->needs_start) && route->handler(scheduler, peer, message);
}

void ps_scheduler_receive(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const void *data, size_t bytes,
                          uint64_t now_ns)
{
	struct ps_message message;

	scheduler->now_ns = now_ns;
	if (scheduler->has_resigned && peer != scheduler->local)
		ps_scheduler_hang_up(peer);
	if (peer->closing)
		return;
	/* Bytes count as a heartbeat only after admission, so that a slow trickle cannot hold a connection open. */
	if (peer->admitted || peer->returner)
		peer->missed_heartbeats = 0;
	ps_bytes_append(&peer->in, data, bytes);
	if (peer->in.broken)
		ps_scheduler_disconnect(scheduler, peer, PS_LOST_TO_MEMORY);
	while (!peer->closing) {
		bool may_mail = (peer->admitted || peer->returner) && !ps_peer_is_reader(peer);
		int whole = ps_message_peek(&peer->in, may_mail ? PS_MAX_MAIL : PS_MAX_SHORT_BODY, &message);

		if (!whole)
			return;
		if (whole < 0 || !dispatch(scheduler, peer, &message))
			ps_scheduler_disconnect(scheduler, peer, "sent the scheduler a malformed message");
		else
			ps_bytes_consume(&peer->in, PS_HEADER_BYTES + message.bytes);
	}
}

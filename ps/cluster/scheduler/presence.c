/* Nodes that come and go once the job has started, and the job's end. */
#include "cluster/scheduler/internal.h"

#include <errno.h>

static enum ps_presence presence_of(const struct ps_worker_slot *slot)
{
	return slot->state == PS_SLOT_TAKEN  ? PS_WORKER_JOINED
	       : slot->state == PS_SLOT_DIED ? PS_WORKER_DIED
	                                     : PS_WORKER_LEFT;
}

static void tell_presence(const struct ps_scheduler *scheduler, struct ps_control_peer *to, uint32_t rank, bool confirm)
{
	ps_message_put(&to->out, &(struct ps_message){.type = PS_PRESENCE,
	                                              .id = confirm,
	                                              .status = (int32_t)scheduler->workers[rank].incarnation,
	                                              .role = TIL_PS_WORKER,
	                                              .rank = rank,
	                                              .number = presence_of(&scheduler->workers[rank])});
}

/*
 * Lets a worker finish joining or leaving, once every host has confirmed the change and so expects its connections
 * to open or close.
 */
static void finish_change(struct ps_scheduler *scheduler, struct ps_worker_slot *slot)
{
	if (slot->unconfirmed_hosts || !slot->peer)
		return;
	if (slot->state == PS_SLOT_LEFT && slot->peer->leave_request)
		ps_control_peer_reply(slot->peer, slot->peer->leave_request, 0, 0, "");
	else if (slot->state == PS_SLOT_TAKEN && !slot->peer->has_map)
		ps_map_send(scheduler, slot->peer);
}

static void change_slot(struct ps_scheduler *scheduler, uint32_t rank, enum ps_slot_state state)
{
	struct ps_worker_slot *slot = &scheduler->workers[rank];
	struct ps_control_peer *peer;

	assert(rank < scheduler->worker_capacity && (slot->state == PS_SLOT_TAKEN) != (state == PS_SLOT_TAKEN));
	slot->state = state;
	slot->changed_ns = scheduler->now_ns;
	scheduler->workers_present += state == PS_SLOT_TAKEN ? 1 : -1;
	slot->incarnation += state == PS_SLOT_TAKEN;
	scheduler->workers_left += state == PS_SLOT_LEFT;
	PS_FOREACH_NODE (peer, scheduler) {
		bool is_host = ps_peer_is_host(peer);

		if (peer->started)
			tell_presence(scheduler, peer, rank, is_host);
		peer->presences_unconfirmed += is_host;
		slot->unconfirmed_hosts += is_host;
	}
	finish_change(scheduler, slot);
}

bool ps_presence_seen(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	if (message->role == TIL_PS_READER)
		return ps_readers_seen(scheduler, peer, message);
	if (!peer->presences_unconfirmed || message->rank >= scheduler->worker_capacity ||
	    !scheduler->workers[message->rank].unconfirmed_hosts)
		return false;
	peer->presences_unconfirmed--;
	scheduler->workers[message->rank].unconfirmed_hosts--;
	finish_change(scheduler, &scheduler->workers[message->rank]);
	return true;
}

void ps_presence_newcomer_started(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	if (scheduler->phase != PS_JOB_RUNNING) {
		ps_message_put_text(&peer->out, (struct ps_message){.type = PS_FAILED, .status = -ECONNABORTED},
		                    "the job ended while this worker was joining it");
		return;
	}
	/* A new node assumes that exactly the initial workers are present, so it is told of every difference. */
	for (uint32_t rank = 0; rank < scheduler->worker_capacity; rank++)
		if ((scheduler->workers[rank].state == PS_SLOT_TAKEN) != (rank < scheduler->worker_count))
			tell_presence(scheduler, peer, rank, false);
	til_log(TIL_LOG_INFO, "%s has joined", peer->name);
	change_slot(scheduler, (uint32_t)peer->worker_rank, PS_SLOT_TAKEN);
}

static void keep_logical_workers(struct ps_scheduler *scheduler, const struct ps_control_peer *peer)
{
	struct ps_worker_slot *slot = &scheduler->workers[peer->worker_rank];

	slot->logical_workers = til_max(slot->logical_workers, peer->logical_workers);
}

bool ps_presence_leave(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	if (!(peer->roles & TIL_PS_WORKER))
		return false;
	peer->roles &= ~TIL_PS_WORKER;
	peer->leave_request = message->id;
	scheduler->workers_admitted--;
	keep_logical_workers(scheduler, peer);
	change_slot(scheduler, (uint32_t)peer->worker_rank, PS_SLOT_LEFT);
	ps_barriers_review(scheduler);
	ps_checkpointer_worker_gone(scheduler, peer);
	return true;
}

static void forget(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	peer->admitted = false;
	scheduler->workers_admitted -= !!(peer->roles & TIL_PS_WORKER);
	if (peer->worker_rank >= 0) {
		keep_logical_workers(scheduler, peer);
		scheduler->workers[peer->worker_rank].peer = NULL;
	}
	if (peer->server_rank >= 0)
		scheduler->servers[peer->server_rank] = NULL;
	ps_waiters_drop_everywhere(scheduler, peer);
}

static bool is_needed(const struct ps_scheduler *scheduler, const struct ps_control_peer *peer)
{
	if (scheduler->phase >= PS_JOB_ENDED || ps_peer_is_expendable(scheduler, peer))
		return false;
	if (peer == scheduler->local || ps_peer_is_host(peer))
		return true;
	if (scheduler->phase == PS_JOB_GATHERING)
		return !peer->said_goodbye;
	return scheduler->phase != PS_JOB_RUNNING || peer->roles & TIL_PS_WORKER;
}

static void go_on_without(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const char *how)
{
	if (!scheduler->workers_admitted && !scheduler->workers_left) {
		ps_scheduler_fail(scheduler, -ECONNABORTED, "%s %s, and it was the last worker", peer->name, how);
		return;
	}
	til_log(TIL_LOG_WARNING, "%s %s; the job is elastic and goes on", peer->name, how);
	if (scheduler->phase == PS_JOB_RUNNING && peer->started) {
		change_slot(scheduler, (uint32_t)peer->worker_rank, PS_SLOT_DIED);
		ps_checkpointer_worker_gone(scheduler, peer);
	} else if (scheduler->phase != PS_JOB_RUNNING && !peer->started) {
		ps_startup_count_down(scheduler);
	}
}

void ps_presence_announce_missing(struct ps_scheduler *scheduler)
{
	for (uint32_t rank = 0; rank < scheduler->worker_count; rank++)
		if (!scheduler->workers[rank].peer)
			change_slot(scheduler, rank, PS_SLOT_DIED);
}

void ps_presence_gone(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const char *how)
{
	if (ps_peer_is_reader(peer)) {
		ps_readers_gone(scheduler, peer, how);
		return;
	}
	forget(scheduler, peer);
	if (is_needed(scheduler, peer)) {
		ps_scheduler_fail(scheduler, -ECONNABORTED, "%s %s", peer->name, how);
	} else if (scheduler->phase == PS_JOB_GATHERING) {
		if (!peer->said_goodbye)
			til_log(TIL_LOG_WARNING, "%s %s; the job is elastic and will start without it", peer->name,
			        how);
		ps_gathering_gone(scheduler, peer, !peer->said_goodbye);
	} else if (scheduler->phase < PS_JOB_ENDED && peer->roles & TIL_PS_WORKER) {
		go_on_without(scheduler, peer, how);
	}
	if (scheduler->phase == PS_JOB_ENDED && peer->server_rank >= 0)
		ps_scheduler_broadcast(scheduler, &(struct ps_message){.type = PS_PRESENCE,
		                                                       .role = TIL_PS_SERVER,
		                                                       .rank = (uint32_t)peer->server_rank,
		                                                       .number = PS_WORKER_LEFT});
	if (scheduler->phase == PS_JOB_RUNNING || scheduler->phase == PS_JOB_ENDED)
		ps_barriers_review(scheduler);
}

void ps_presence_check_end(struct ps_scheduler *scheduler)
{
	if (scheduler->phase != PS_JOB_RUNNING || scheduler->workers_admitted)
		return;
	for (uint32_t rank = 0; rank < scheduler->worker_capacity; rank++)
		if (scheduler->workers[rank].unconfirmed_hosts)
			return;
	if (!ps_checkpointer_allows_end(scheduler))
		return;
	scheduler->phase = PS_JOB_ENDED;
	ps_readers_dismiss(scheduler, "the job has ended, as its last worker has left");
	ps_scheduler_broadcast(scheduler, &(struct ps_message){.type = PS_END});
}

/* Nodes that come and go once the job has started, and the job's end. */
#include "cluster/scheduler/internal.h"

#include <errno.h>

static enum ps_presence presence_of(const struct ps_worker_slot *slot)
{
	return slot->state == PS_SLOT_TAKEN  ? PS_WORKER_JOINED
	       : slot->state == PS_SLOT_DIED ? PS_WORKER_DIED
	                                     : PS_WORKER_LEFT;
}

static void tell_presence(struct ps_control_peer *to, uint32_t rank, enum ps_presence presence, uint32_t incarnation,
                          bool confirm)
{
	ps_message_put(&to->out, &(struct ps_message){.type = PS_PRESENCE,
	                                              .id = confirm,
	                                              .status = (int32_t)incarnation,
	                                              .role = TIL_PS_WORKER,
	                                              .rank = rank,
	                                              .number = presence});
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

void ps_presence_announce(struct ps_scheduler *scheduler, uint32_t rank)
{
	struct ps_worker_slot *slot = &scheduler->workers[rank];
	struct ps_control_peer *peer;

	PS_FOREACH_NODE (peer, scheduler) {
		bool is_host = ps_peer_is_host(peer);

		if (peer->started)
			tell_presence(peer, rank, presence_of(slot), slot->incarnation, is_host);
		if (is_host)
			ps_unconfirmed_push(scheduler, &peer->unconfirmed_presences, rank);
		slot->unconfirmed_hosts += is_host;
	}
	finish_change(scheduler, slot);
}

static void change_slot(struct ps_scheduler *scheduler, uint32_t rank, enum ps_slot_state state)
{
	struct ps_worker_slot *slot = &scheduler->workers[rank];

	assert(rank < scheduler->worker_capacity && (slot->state == PS_SLOT_TAKEN) != (state == PS_SLOT_TAKEN));
	slot->state = state;
	slot->changed_ns = scheduler->now_ns;
	scheduler->workers_present += state == PS_SLOT_TAKEN ? 1 : -1;
	slot->incarnation += state == PS_SLOT_TAKEN;
	slot->initial_left |= state == PS_SLOT_LEFT && !slot->incarnation;
	scheduler->workers_left += state == PS_SLOT_LEFT;
	if (state != PS_SLOT_TAKEN && ps_has_replicas(scheduler))
		ps_recovery_entrust(scheduler, rank);
	ps_presence_announce(scheduler, rank);
}

static void confirm(struct ps_scheduler *scheduler, uint32_t rank)
{
	if (rank >= scheduler->worker_capacity) {
		ps_readers_confirm(scheduler, rank - scheduler->worker_capacity);
		return;
	}
	scheduler->workers[rank].unconfirmed_hosts--;
	finish_change(scheduler, &scheduler->workers[rank]);
}

bool ps_presence_seen(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	uint64_t rank = (uint64_t)message->rank + (message->role == TIL_PS_READER ? scheduler->worker_capacity : 0);

	if (!ps_unconfirmed_take(&peer->unconfirmed_presences, rank))
		return false;
	confirm(scheduler, (uint32_t)rank);
	return true;
}

void ps_presence_host_gone(struct ps_scheduler *scheduler, struct ps_control_peer *host)
{
	for (uint32_t rank; ps_unconfirmed_pop(&host->unconfirmed_presences, &rank);)
		confirm(scheduler, rank);
}

/* A new host assumes that the initial workers are present. Sync rounds must know if one has gone, even if replaced. */
void ps_presence_brief_host(struct ps_scheduler *scheduler, struct ps_control_peer *host)
{
	for (uint32_t rank = 0; rank < scheduler->worker_capacity; rank++) {
		const struct ps_worker_slot *slot = &scheduler->workers[rank];

		if (slot->incarnation && rank < scheduler->worker_count)
			tell_presence(host, rank, slot->initial_left ? PS_WORKER_LEFT : PS_WORKER_DIED, 0, false);
		if (slot->incarnation)
			tell_presence(host, rank, PS_WORKER_JOINED, slot->incarnation, false);
		if (slot->state == PS_SLOT_LEFT || slot->state == PS_SLOT_DIED)
			tell_presence(host, rank, presence_of(slot), slot->incarnation, false);
	}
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
			tell_presence(peer, rank, presence_of(&scheduler->workers[rank]),
			              scheduler->workers[rank].incarnation, false);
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
	/* It had left under an earlier scheduler, which did not live to reply. */
	if (!peer->roles && !peer->leave_request && scheduler->recovery) {
		peer->leave_request = message->id;
		finish_change(scheduler, &scheduler->workers[peer->worker_rank]);
		return true;
	}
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

void ps_presence_forget(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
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

static void announce_server_left(struct ps_scheduler *scheduler, uint32_t rank)
{
	struct ps_message news = {.type = PS_PRESENCE, .role = TIL_PS_SERVER, .rank = rank, .number = PS_WORKER_LEFT};
	struct ps_control_peer *peer;

	PS_FOREACH_NODE (peer, scheduler)
		if (peer->started)
			ps_message_put(&peer->out, &news);
}

void ps_presence_gone(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const char *how)
{
	if (ps_peer_is_reader(peer)) {
		ps_readers_gone(scheduler, peer, how);
		return;
	}
	ps_presence_forget(scheduler, peer);
	if (is_needed(scheduler, peer)) {
		ps_scheduler_fail(scheduler, -ECONNABORTED, "%s %s", peer->name, how);
	} else if (scheduler->phase == PS_JOB_GATHERING) {
		bool is_server = peer->roles & TIL_PS_SERVER;

		if (!peer->said_goodbye)
			til_log(TIL_LOG_WARNING, "%s %s; the job %s", peer->name, how,
			        is_server ? "waits for another server" : "is elastic and will start without it");
		ps_gathering_gone(scheduler, peer, !peer->said_goodbye && !is_server);
	} else if (scheduler->phase < PS_JOB_ENDED && ps_is_replicated_server(scheduler, &peer->hello)) {
		ps_failover_lose(scheduler, peer, how);
	} else if (scheduler->phase < PS_JOB_ENDED && peer->roles & TIL_PS_WORKER) {
		go_on_without(scheduler, peer, how);
	}
	if (scheduler->phase == PS_JOB_ENDED && peer->server_rank >= 0)
		announce_server_left(scheduler, (uint32_t)peer->server_rank);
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

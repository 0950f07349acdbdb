/*
 * The state that workers attach to checkpoints. The scheduler keeps each rank's latest, with the position of the same
 * step, because workers need not see the checkpoint folder, and may have left by the final checkpoint.
 */
#include "cluster/scheduler/internal.h"

#include <errno.h>
#include <string.h>

/* The replicas of a data-parallel model have the same bytes, which are then kept and written once. */
static struct ps_state *find_equal(const struct ps_scheduler *scheduler, const struct ps_message *message)
{
	const struct ps_state *different = NULL;

	for (uint32_t rank = 0; rank < scheduler->worker_capacity; rank++) {
		const struct ps_worker_slot *slot = &scheduler->workers[rank];
		struct ps_state *state = slot->peer && slot->peer->next_state ? slot->peer->next_state : slot->attached;

		if (!state || state == different || state->bytes != message->bytes)
			continue;
		if (!memcmp(state->data, message->body, state->bytes))
			return state;
		different = state;
	}
	return NULL;
}

bool ps_states_receive(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	if (peer->worker_rank < 0)
		return false;
	scheduler->checkpointer.most_state_bytes = til_max(scheduler->checkpointer.most_state_bytes, message->bytes);
	ps_state_assign(&peer->next_state, find_equal(scheduler, message));
	if (message->bytes && !peer->next_state && !(peer->next_state = ps_state_new(message->body, message->bytes)))
		ps_scheduler_fail(scheduler, -ENOMEM, "the scheduler has no memory for the attached state of %s",
		                  peer->name);
	return true;
}

bool ps_states_commit(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	if (peer->worker_rank < 0)
		return false;
	struct ps_worker_slot *slot = &scheduler->workers[peer->worker_rank];
	struct ps_message report = {.number = message->number,
	                            .status = slot->attached != peer->next_state,
	                            .body = message->body,
	                            .bytes = message->bytes};

	ps_state_assign(&slot->attached, peer->next_state);
	ps_state_assign(&peer->next_state, NULL);
	peer->has_attached = scheduler->checkpointer.has_states = true;
	if (message->status)
		ps_pause_reconsider(scheduler, peer);
	return ps_pause_reached(scheduler, peer, &report);
}

/* A worker without a state of its own gets the lowest rank's: an untrained model would not fit the trained tables. */
bool ps_states_send(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	if (peer->worker_rank < 0)
		return false;
	const struct ps_checkpoint_summary *restored = &scheduler->restored;
	const struct ps_state *state = scheduler->workers[peer->worker_rank].attached;
	uint32_t owner = (uint32_t)peer->worker_rank;
	bool is_newcomer = scheduler->workers[owner].incarnation;

	/* What another initial worker has attached since the job began is not for this one. */
	for (uint32_t rank = 0; !state && (is_newcomer || scheduler->checkpointer.has_restored_states) &&
	                        rank < scheduler->worker_capacity;
	     rank++)
		state = scheduler->workers[owner = rank].attached;
	if (state && !is_newcomer && owner != (uint32_t)peer->worker_rank &&
	    (uint32_t)peer->worker_rank < restored->worker_count)
		til_log(TIL_LOG_WARNING,
		        "%s had attached nothing when the checkpoint was taken, so it gets the state of worker %u%s",
		        peer->name, owner,
		        restored->step ? "" : ". That was at step 0; to start afresh, move the checkpoint away");
	if (!state && !is_newcomer && restored->step)
		ps_control_peer_reply(peer, message->id, -ENODATA, 0,
		                      "the job resumed from a checkpoint that holds no attached state");
	else
		ps_message_put(&peer->out, &(struct ps_message){.type = PS_REPLY,
		                                                .id = message->id,
		                                                .number = owner,
		                                                .body = state ? state->data : NULL,
		                                                .bytes = state ? state->bytes : 0});
	return true;
}

void ps_states_restore(struct ps_scheduler *scheduler)
{
	struct ps_checkpoint_summary *restored = &scheduler->restored;
	struct ps_state *first = NULL;
	uint32_t count = 0;
	bool differ = false;

	for (uint32_t rank = 0; restored->states && rank < restored->worker_count; rank++) {
		if (!restored->states[rank])
			continue;
		first = first ? first : restored->states[rank];
		differ |= restored->states[rank] != first;
		count = rank + 1;
		if (rank < scheduler->worker_capacity)
			ps_state_assign(&scheduler->workers[rank].attached, restored->states[rank]);
	}
	scheduler->checkpointer.has_restored_states = scheduler->checkpointer.has_states = first;
	if (differ && count != scheduler->worker_count)
		til_log(TIL_LOG_WARNING,
		        "the checkpoint has the attached state of %u workers, which differs between them, and the job "
		        "has %u; %s. To go on exactly as before, resume with %u",
		        count, scheduler->worker_count,
		        count < scheduler->worker_count ? "the new ones get that of the lowest rank"
		                                        : "that of the higher ranks is not used",
		        count);
	for (uint32_t rank = 0; restored->states && rank < restored->worker_count; rank++)
		ps_state_assign(&restored->states[rank], NULL);
}

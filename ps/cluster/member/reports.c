/* What a member tells the scheduler without asking for a reply. */
#include "cluster/member/internal.h"

#include <assert.h>
#include <string.h>

void ps_member_drop_worker(struct ps_member *member, uint32_t rank, const char *why)
{
	ps_control_send(member, &(struct ps_message){.type = PS_DROP, .rank = rank, .body = why, .bytes = strlen(why)});
}

void ps_member_report_shard(struct ps_member *member, uint32_t shard, uint32_t epoch, enum ps_shard_report report,
                            const char *why)
{
	ps_control_send(member, &(struct ps_message){.type = PS_SHARD_REPORT,
	                                             .status = (int32_t)report,
	                                             .rank = shard,
	                                             .number = epoch,
	                                             .body = why,
	                                             .bytes = why ? strlen(why) : 0});
}

void ps_member_checkpoint_held(struct ps_member *member, uint32_t order, uint64_t step, const struct ps_round *rounds,
                               size_t count)
{
	ps_control_send(member, &(struct ps_message){.type = PS_HELD,
	                                             .id = order,
	                                             .number = step,
	                                             .body = rounds,
	                                             .bytes = count * sizeof(*rounds)});
}

/* Sends REACHED or STATE_STEP. With replicas the worker keeps what they say, for a restarted scheduler. */
static void send_position(struct ps_member *member, const struct ps_message *message)
{
	const struct ps_membership *info = ps_member_info(member);
	struct ps_known_worker *own = member->view ? &member->view->workers[info->worker_rank] : NULL;

	assert(message->bytes <= TIL_PS_POSITION_MAX);
	pthread_mutex_lock(&member->lock);
	if (own)
		ps_view_keep(member->view, &own->position,
		             &(struct ps_message){.type = PS_KEPT_POSITION,
		                                  .status = (int32_t)info->incarnation,
		                                  .rank = (uint32_t)info->worker_rank,
		                                  .number = message->number,
		                                  .body = message->body,
		                                  .bytes = message->bytes});
	if (own && message->type == PS_STATE_STEP) {
		ps_bytes_free(&own->state);
		own->state = member->rejoin.next_state;
		member->rejoin.next_state = (struct ps_bytes){0};
		member->rejoin.has_newer_state = true;
	}
	ps_control_send_locked(member, message);
	pthread_mutex_unlock(&member->lock);
}

void ps_member_checkpoint_reached(struct ps_member *member, uint32_t order, uint64_t step, bool changed,
                                  const void *position, size_t bytes)
{
	send_position(member, &(struct ps_message){.type = PS_REACHED,
	                                           .id = order,
	                                           .status = changed,
	                                           .number = step,
	                                           .body = position,
	                                           .bytes = bytes});
}

void ps_member_send_state(struct ps_member *member, const void *state, size_t bytes)
{
	const struct ps_membership *info = ps_member_info(member);

	member->has_sent_state = true;
	pthread_mutex_lock(&member->lock);
	if (member->view)
		ps_view_keep(member->view, &member->rejoin.next_state,
		             &(struct ps_message){.type = PS_KEPT_STATE,
		                                  .status = (int32_t)info->incarnation,
		                                  .rank = (uint32_t)info->worker_rank,
		                                  .body = state,
		                                  .bytes = bytes});
	ps_control_send_locked(member, &(struct ps_message){.type = PS_STATE, .body = state, .bytes = bytes});
	pthread_mutex_unlock(&member->lock);
}

void ps_member_commit_state(struct ps_member *member, uint64_t step, bool is_idle, const void *position, size_t bytes)
{
	send_position(
	        member,
	        &(struct ps_message){
	                .type = PS_STATE_STEP, .status = is_idle, .number = step, .body = position, .bytes = bytes});
}

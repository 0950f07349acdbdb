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

void ps_member_checkpoint_reached(struct ps_member *member, uint32_t order, uint64_t step, bool changed,
                                  const void *position, size_t bytes)
{
	assert(bytes <= TIL_PS_POSITION_MAX);
	ps_control_send(member, &(struct ps_message){.type = PS_REACHED,
	                                             .id = order,
	                                             .status = changed,
	                                             .number = step,
	                                             .body = position,
	                                             .bytes = bytes});
}

void ps_member_send_state(struct ps_member *member, const void *state, size_t bytes)
{
	member->has_sent_state = true;
	ps_control_send(member, &(struct ps_message){.type = PS_STATE, .body = state, .bytes = bytes});
}

void ps_member_commit_state(struct ps_member *member, uint64_t step, bool is_idle, const void *position, size_t bytes)
{
	ps_control_send(
	        member,
	        &(struct ps_message){
	                .type = PS_STATE_STEP, .status = is_idle, .number = step, .body = position, .bytes = bytes});
}

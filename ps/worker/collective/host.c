/* What each kind of collective does within a host: the tasks that it gives to the two lanes. */
#include "worker/collective/group.h"

/*
 * Up to this many bytes from the other members together, each member reduces everything itself, and so waits for the
 * others only once. Above it, each reduces a part and returns it, which moves fewer bytes.
 */
#define REDUCED_BY_EACH_BYTES 16384u

/* A host's sum of float16 could overflow where the mean does not. */
bool ps_host_divides(const struct ps_group_op *op)
{
	const struct til_ps_group *group = op->group;

	return op->call.reduction == TIL_PS_REDUCE_MEAN &&
	       (ps_is_on_one_host(group) ||
	        (op->call.type == TIL_PS_FLOAT16 && group->layout.host_count < group->size));
}

bool ps_host_combines(const struct ps_group_op *op)
{
	return op->group->layout.local_count > 1 || ps_is_on_one_host(op->group) || ps_host_divides(op);
}

static bool needs_own_buffer(const struct ps_group_op *op)
{
	if (ps_is_on_one_host(op->group))
		return false;
	if (op->call.kind == PS_ALLGATHER)
		return !op->group->layout.is_in_rank_order;
	return ps_call_reduces(&op->call) && (!op->result || op->call.kind == PS_REDUCE_SCATTER) &&
	       ps_host_combines(op) && ps_op_is_led_here(op);
}

int ps_host_reserve(struct ps_group_op *op)
{
	return needs_own_buffer(op) ? ps_buffer_reserve(&op->whole, ps_op_bytes(op)) : 0;
}

char *ps_host_whole(const struct ps_group_op *op)
{
	return needs_own_buffer(op) ? op->whole.data : op->result;
}

/* The @index-th of the group's equal blocks in @whole. */
static struct til_ps_part block(const struct ps_group_op *op, char *whole, uint32_t index)
{
	size_t each = ps_op_bytes(op) / op->group->size;

	return (struct til_ps_part){ps_offset(whole, index * each), each};
}

bool ps_op_part(const struct ps_group_op *op, uint32_t rank, bool sends, struct til_ps_part *part)
{
	const struct til_ps_group *group = op->group;
	char *buffer = sends ? op->values : op->result;
	bool is_roots_side = sends == (op->call.kind == PS_SCATTER);

	if (op->call.kind == PS_ALLTOALL) {
		const uint64_t *offsets = (const uint64_t *)op->request->counts.data + (sends ? 0 : group->size + 1);

		*part = (struct til_ps_part){ps_offset(buffer, offsets[rank]), offsets[rank + 1] - offsets[rank]};
		return true;
	}
	if (op->root != (is_roots_side ? group->rank : rank))
		return false;
	*part = block(op, buffer, is_roots_side ? rank : 0);
	return true;
}

static void plan_parts(const struct ps_group_op *op, struct ps_lane_task *task)
{
	const struct ps_group_layout *layout = &op->group->layout;

	for (uint32_t i = 0; i < layout->local_count; i++) {
		ps_op_part(op, layout->local[i], true, &task->sends[i]);
		ps_op_part(op, layout->local[i], false, &task->receives[i]);
	}
}

static void plan_copy_from(const struct ps_group_op *op, uint32_t member, char *data, struct ps_lane_task *task)
{
	task->flags = PS_TASK_SAME_TO_ALL;
	(member == op->group->layout.own ? task->sends : task->receives)[member] =
	        (struct til_ps_part){data, ps_op_bytes(op)};
}

/* Where this member wants its host's combined data, or NULL. */
static char *destination_of(const struct ps_group_op *op)
{
	return ps_is_on_one_host(op->group) || ps_op_is_led_here(op) ? ps_host_whole(op) : NULL;
}

static void plan_allgather(const struct ps_group_op *op, struct ps_lane_task *task)
{
	const struct ps_group_layout *layout = &op->group->layout;
	char *whole = destination_of(op);

	task->flags = PS_TASK_SAME_TO_ALL;
	task->sends[layout->own] = block(op, op->values, 0);
	for (uint32_t i = 0; i < layout->local_count; i++)
		task->receives[i] = block(op, whole, layout->starts[layout->host] + i);
}

static void plan_reduction(const struct ps_group_op *op, struct ps_lane_task *task)
{
	const struct til_ps_group *group = op->group;
	uint32_t count = group->layout.local_count, own = group->layout.own;
	size_t bytes = ps_op_bytes(op);
	char *to = destination_of(op);

	task->flags = PS_TASK_REDUCES;
	task->reduction = (struct ps_reduction){ps_call_type(&op->call), op->call.reduction,
	                                        ps_host_divides(op) ? group->size : 1};
	if (op->call.kind == PS_REDUCE_SCATTER && ps_is_on_one_host(group)) {
		for (uint32_t i = 0; i < count; i++)
			task->sends[i] = block(op, op->values, i);
		task->receives[own] = block(op, to, 0);
	} else if (bytes * (count - 1) <= REDUCED_BY_EACH_BYTES) {
		task->flags |= PS_TASK_SAME_TO_ALL;
		task->sends[own] = (struct til_ps_part){op->values, bytes};
		task->receives[own] = (struct til_ps_part){to, bytes};
	} else {
		size_t each = ((bytes - 1) / count / 64 + 1) * 64;

		task->flags |= PS_TASK_RETURNS_SUMS;
		for (size_t i = 0, at = 0; i < count; at += task->sends[i++].bytes) {
			task->sends[i] = (struct til_ps_part){op->values + at, til_min(each, bytes - at)};
			task->receives[i] = (struct til_ps_part){ps_offset(to, at), task->sends[i].bytes};
		}
	}
}

static void plan_inward(const struct ps_group_op *op, struct ps_lane_task *task)
{
	if (ps_call_reduces(&op->call) && ps_host_combines(op))
		plan_reduction(op, task);
	else if (op->call.kind == PS_ALLGATHER && ps_host_combines(op))
		plan_allgather(op, task);
	else if (ps_call_has_pairs(&op->call))
		plan_parts(op, task);
	else if (op->call.kind == PS_BROADCAST && ps_local_index(op->group, op->root) >= 0)
		plan_copy_from(op, (uint32_t)ps_local_index(op->group, op->root), op->values ? op->values : op->result,
		               task);
}

static void plan_outward(const struct ps_group_op *op, struct ps_lane_task *task)
{
	const struct ps_group_layout *layout = &op->group->layout;
	int root = ps_local_index(op->group, op->root);
	uint32_t leader = ps_leader_of(op);
	uint8_t kind = op->call.kind;

	if (kind == PS_ALLREDUCE || kind == PS_ALLGATHER || (kind == PS_BROADCAST && root < 0)) {
		plan_copy_from(op, leader, ps_host_whole(op), task);
	} else if (kind == PS_REDUCE && root >= 0) {
		if (leader == layout->own)
			task->sends[root] = (struct til_ps_part){ps_host_whole(op), ps_op_bytes(op)};
		task->receives[leader] = (struct til_ps_part){op->result, ps_op_bytes(op)};
	} else if (kind == PS_REDUCE_SCATTER) {
		for (uint32_t i = 0; leader == layout->own && i < layout->local_count; i++)
			task->sends[i] = block(op, ps_host_whole(op), layout->local[i]);
		task->receives[leader] = block(op, op->result, 0);
	}
}

void ps_host_plan(const struct ps_group_op *op, struct ps_lane_task *task)
{
	task->call = op->call;
	task->flags = 0;
	for (uint32_t i = 0; i < op->group->layout.local_count; i++)
		task->sends[i] = task->receives[i] = (struct til_ps_part){0};
	if (op->stage == PS_INWARD)
		plan_inward(op, task);
	else
		plan_outward(op, task);
}

void ps_host_finish(const struct ps_group_op *op)
{
	if (op->call.kind != PS_ALLGATHER || !op->call.length || !needs_own_buffer(op))
		return;
	for (uint32_t i = 0; i < op->group->size; i++) {
		struct til_ps_part from = block(op, op->whole.data, i);

		memcpy(block(op, op->result, op->group->layout.order[i]).data, from.data, from.bytes);
	}
}

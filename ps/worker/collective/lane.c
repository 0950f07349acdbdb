#include "worker/collective/lane.h"

#include "protocol/table_spec.h"
#include <string.h>

static uint64_t observe(const _Atomic uint64_t *counter)
{
	return atomic_load_explicit(counter, memory_order_acquire);
}

static void publish(_Atomic uint64_t *counter, uint64_t value)
{
	atomic_store_explicit(counter, value, memory_order_release);
}

static struct ps_lane_slot *slot_of(const struct ps_lane *lane, uint32_t member, uint64_t step)
{
	return &lane->memory[member]->slots[step % PS_LANE_SLOTS];
}

/* Where member @from leaves a step's bytes for member @to. */
static char *piece_of(const struct ps_lane *lane, uint32_t from, uint32_t to, uint64_t step)
{
	size_t index = lane->task.flags & PS_TASK_SAME_TO_ALL ? 0 : to - (to > from);

	return slot_of(lane, from, step)->data + index * lane->piece_bytes;
}

/*
 * Where @member returns its sums: over a piece that it has just read. Those cache lines then travel to it and back,
 * which costs half as much as the others taking a further set of lines from it.
 */
static char *sums_of(const struct ps_lane *lane, uint32_t member, uint64_t step)
{
	return piece_of(lane, member + 1 == lane->count ? 0 : member + 1, member, step);
}

/* The bytes of @whole that belong to @step. */
static struct til_ps_part slice(const struct ps_lane *lane, struct til_ps_part whole, uint64_t step)
{
	uint64_t at = (step - lane->first) * lane->piece_bytes;

	if (!whole.data || at >= whole.bytes)
		return (struct til_ps_part){0};
	return (struct til_ps_part){(char *)whole.data + at, til_min(whole.bytes - at, lane->piece_bytes)};
}

static void copy_to(struct til_ps_part to, const void *from)
{
	if (to.bytes && from && to.data != from)
		memcpy(to.data, from, to.bytes);
}

void ps_lane_start(struct ps_lane *lane)
{
	uint64_t longest = 1;

	lane->piece_bytes = PS_LANE_SLOT_BYTES;
	if (!(lane->task.flags & PS_TASK_SAME_TO_ALL))
		lane->piece_bytes = (size_t)(PS_LANE_SLOT_BYTES / 64 / (lane->count - 1)) * 64;
	for (uint32_t member = 0; member < lane->count; member++)
		longest = til_max(longest, lane->task.sends[member].bytes);
	lane->first = lane->posted;
	lane->end = lane->first + (longest + lane->piece_bytes - 1) / lane->piece_bytes;
	lane->is_running = true;
	lane->has_agreed = false;
}

static bool has_free_slot(struct ps_lane *lane)
{
	uint64_t least = lane->consumed;

	if (lane->posted < lane->free_end)
		return true;
	for (uint32_t member = 0; member < lane->count; member++) {
		uint64_t consumed = observe(&lane->memory[member]->consumed);

		if (consumed < least) {
			least = consumed;
			lane->other = member;
		}
	}
	lane->free_end = least + PS_LANE_SLOTS;
	return lane->posted < lane->free_end;
}

static void post(struct ps_lane *lane)
{
	const struct ps_lane_task *task = &lane->task;
	uint64_t step = lane->posted++;
	struct ps_lane_slot *slot = slot_of(lane, lane->own, step);

	for (uint32_t member = 0; member < lane->count; member++) {
		struct til_ps_part from = slice(lane, task->sends[member], step);

		if (task->flags & PS_TASK_SAME_TO_ALL || member != lane->own)
			copy_to((struct til_ps_part){piece_of(lane, lane->own, member, step), from.bytes}, from.data);
	}
	if (step == lane->first) {
		for (uint32_t member = 0; task->call.kind == PS_ALLTOALL && member < lane->count; member++)
			slot->sizes[member] = task->sends[member].bytes;
		slot->steps = lane->end - lane->first;
		slot->call = task->call;
	}
	publish(&slot->posted, step + 1);
}

static bool all_have_posted(struct ps_lane *lane)
{
	for (uint32_t member = 0; member < lane->count; member++) {
		if (member != lane->own && observe(&slot_of(lane, member, lane->taken)->posted) <= lane->taken) {
			lane->other = member;
			return false;
		}
	}
	return true;
}

static bool agrees_with(struct ps_lane *lane, uint32_t member)
{
	const struct ps_lane_slot *slot = slot_of(lane, member, lane->first);
	uint64_t expected = lane->task.receives[member].bytes;

	lane->own_call = lane->task.call;
	lane->other_call = slot->call;
	if (lane->own_call.kind == PS_ALLTOALL && slot->call.kind == PS_ALLTOALL &&
	    slot->sizes[lane->own] != expected) {
		lane->own_call = (struct ps_collective_call){expected, PS_PAIR};
		lane->other_call = (struct ps_collective_call){slot->sizes[lane->own], PS_PAIR};
	}
	lane->other = member;
	lane->end = til_max(lane->end, lane->first + slot->steps);
	return !memcmp(&lane->own_call, &lane->other_call, sizeof(lane->own_call));
}

static bool agree(struct ps_lane *lane)
{
	for (uint32_t member = 0; member < lane->count; member++)
		if (member != lane->own && !agrees_with(lane, member))
			return false;
	/* A member that has begun this task has consumed every earlier step. */
	lane->free_end = til_max(lane->free_end, lane->first + PS_LANE_SLOTS);
	return lane->has_agreed = true;
}

static void take(struct ps_lane *lane)
{
	const struct ps_lane_task *task = &lane->task;
	uint64_t step = lane->taken++;
	struct til_ps_part own = slice(lane, task->sends[lane->own], step);
	char *result = slice(lane, task->receives[lane->own], step).data;
	char *returned = task->flags & PS_TASK_RETURNS_SUMS ? sums_of(lane, lane->own, step) : NULL;
	const char *sources[PS_LANE_MEMBERS_MAX];

	for (uint32_t member = 0; member < lane->count; member++) {
		sources[member] = member == lane->own ? own.data : piece_of(lane, member, lane->own, step);
		if (!(task->flags & PS_TASK_REDUCES))
			copy_to(slice(lane, task->receives[member], step), sources[member]);
	}
	if (task->flags & PS_TASK_REDUCES && own.bytes && (result || returned))
		ps_reduce_all(&task->reduction, result ? result : returned, result ? returned : NULL, sources,
		              lane->count, own.bytes / ps_type_size(task->reduction.type));
	if (returned)
		publish(&lane->memory[lane->own]->summed, lane->taken);
}

static bool collect_sums(struct ps_lane *lane)
{
	uint64_t step = lane->consumed;

	for (uint32_t member = 0; member < lane->count; member++) {
		if (lane->task.receives[member].data && observe(&lane->memory[member]->summed) <= step) {
			lane->other = member;
			return false;
		}
	}
	for (uint32_t member = 0; member < lane->count; member++)
		if (member != lane->own)
			copy_to(slice(lane, lane->task.receives[member], step), sums_of(lane, member, step));
	return true;
}

enum ps_lane_result ps_lane_advance(struct ps_lane *lane)
{
	struct ps_lane_memory *own = lane->memory[lane->own];
	bool has_moved = false;

	if (lane->posted < lane->end && has_free_slot(lane)) {
		post(lane);
		has_moved = true;
	}
	if (lane->taken < lane->posted && all_have_posted(lane)) {
		if (!lane->has_agreed && !agree(lane))
			return PS_LANE_MISMATCH;
		take(lane);
		has_moved = true;
	}
	if (lane->consumed < lane->taken && (!(lane->task.flags & PS_TASK_RETURNS_SUMS) || collect_sums(lane))) {
		publish(&own->consumed, ++lane->consumed);
		has_moved = true;
	}
	if (lane->consumed < lane->end)
		return has_moved ? PS_LANE_MOVED : PS_LANE_STALLED;
	publish(&own->tasks_done, ++lane->tasks_done);
	lane->is_running = false;
	return PS_LANE_DONE;
}

void ps_lane_run_alone(const struct ps_lane_task *task)
{
	const char *source = task->sends[0].data;

	if (task->flags & PS_TASK_REDUCES && task->reduction.divisor > 1 && task->receives[0].data)
		ps_reduce_all(&task->reduction, task->receives[0].data, NULL, &source, 1,
		              task->sends[0].bytes / ps_type_size(task->reduction.type));
	else if (task->receives[0].data)
		copy_to(task->receives[0], source);
}

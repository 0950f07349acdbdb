/*
 * A lane: shared memory through which a group's members on one host carry out tasks, one after the other.
 *
 * Each member has a ring of slots. A task is a number of steps, and in each step every member fills its next slot and
 * reads the others'. The first step also carries each member's call, so no member uses data from a different call.
 * A slot is published only once it is complete, and nothing is locked, so a member that dies only stalls the others.
 */
#ifndef PS_LANE_H
#define PS_LANE_H

#include "protocol/message.h"
#include "store/reduce.h"
#include <stdatomic.h>

#define PS_LANE_MEMBERS_MAX 64u
/* More or larger slots let a member run further ahead of the others, and take more of the cache. */
#define PS_LANE_SLOTS 2u
#define PS_LANE_SLOT_BYTES (256u << 10)

struct ps_lane_slot {
	_Alignas(128) _Atomic uint64_t posted; /* The number of the step that it holds, plus 1. */
	/* These two and @sizes are valid in a task's first step. */
	uint64_t steps; /* How many this member's sends need. */
	struct ps_collective_call call;
	_Alignas(64) char data[PS_LANE_SLOT_BYTES];
	uint64_t sizes[PS_LANE_MEMBERS_MAX]; /* Of an all-to-all's parts. */
};

/* One member's memory. Each counter is on a cache line of its own. */
struct ps_lane_memory {
	_Alignas(128) _Atomic uint64_t summed;   /* Steps whose sums it has returned. */
	_Alignas(128) _Atomic uint64_t consumed; /* Steps whose slots it no longer reads. */
	_Atomic uint64_t tasks_done;
	struct ps_lane_slot slots[PS_LANE_SLOTS];
};

enum ps_task_flags {
	/* Every member gets the same bytes from this one: sends[own]. Otherwise member i gets sends[i]. */
	PS_TASK_SAME_TO_ALL = 1,
	/* What the members send to this one is reduced, in their order, into receives[own]. */
	PS_TASK_REDUCES = 2,
	/* And then receives[i] gets what member i has reduced. */
	PS_TASK_RETURNS_SUMS = 4
};

/* One member's part in a task. Without flags, receives[i] gets what member i sends. A NULL receive is skipped. */
struct ps_lane_task {
	struct ps_collective_call call;
	unsigned flags;
	struct ps_reduction reduction;
	struct til_ps_part sends[PS_LANE_MEMBERS_MAX];
	struct til_ps_part receives[PS_LANE_MEMBERS_MAX];
};

struct ps_lane {
	uint32_t count;
	uint32_t own;
	bool is_running;
	bool has_agreed; /* Every member has begun the task, with the same call. */
	size_t piece_bytes;
	/* Steps are counted from the lane's start. The task has those from @first to @end. */
	uint64_t first;
	uint64_t end;
	uint64_t posted;
	uint64_t taken;
	uint64_t consumed;
	uint64_t free_end; /* The slots of steps below this are known to be free. */
	uint64_t tasks_done;
	uint32_t other;                                 /* The member that it last waited for, or that disagrees. */
	struct ps_collective_call own_call, other_call; /* After a mismatch. */
	struct ps_lane_memory *memory[PS_LANE_MEMBERS_MAX];
	struct ps_lane_task task;
};

enum ps_lane_result {
	PS_LANE_STALLED,
	PS_LANE_MOVED,
	PS_LANE_DONE,
	PS_LANE_MISMATCH
};

/* Start lane->task. */
void ps_lane_start(struct ps_lane *lane);
/* Do about one step's work. Unless it has stalled, the caller must then wake the other members. */
enum ps_lane_result ps_lane_advance(struct ps_lane *lane);
/* Carry out a whole task for a member that is alone on its host. */
void ps_lane_run_alone(const struct ps_lane_task *task);

#endif

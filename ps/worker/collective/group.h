/*
 * Groups of workers, and their collectives. A collective passes through up to four stages:
 *
 *   INWARD   The members on each host check their calls against each other, and combine their data in shared memory.
 *            If the group has only one host, that is all.
 *   NETWORK  One member of each host, the leader, takes part in a round on the shards. The members take turns to lead.
 *   OUTWARD  The leader hands the result to the other members on its host.
 *   PAIRS    In a gather, scatter or all-to-all, members on different hosts send each other their parts.
 *
 * A "host" here is a set of members that share memory. A member that shares with nobody is a host of its own.
 * No member finishes a collective before all have started it.
 */
#ifndef PS_GROUP_H
#define PS_GROUP_H

#include "protocol/collective.h"
#include "worker/collective/lane.h"
#include "worker/state.h"

/* The first two values also index a group's lanes. */
enum ps_op_stage {
	PS_INWARD,
	PS_OUTWARD,
	PS_NETWORK,
	PS_PAIRS
};

/* The `part` of a round in struct ps_collective_extension. */
enum {
	PS_PART_WHOLE,
	PS_PART_OFFERS,
	PS_PART_OUTCOMES,
	PS_PART_FIRST_PAIR
};

/* A collective that is running. Ranks are those in the group. */
struct ps_group_op {
	struct til_ps_group *group;
	struct til_ps_request *request; /* It holds the subrequests. */
	bool is_internal;               /* The request is the library's own, and is in none of the worker's lists. */
	enum ps_op_stage stage;
	struct ps_collective_call call;
	uint64_t number;
	uint32_t part;
	uint32_t root;
	char *values;
	char *result;
	/* These stay allocated when the struct is reused. */
	struct ps_buffer whole; /* A host's sums, or an allgather's result in the order of the hosts. */
	struct ps_buffer wire;  /* The values as bfloat16. */
	struct ps_buffer kept;  /* Stands in for the buffers of a caller that has given up. */
	TAILQ_ENTRY(ps_group_op) link;
};

/* Which members share memory. */
struct ps_group_layout {
	uint32_t *order;  /* The members, host by host, and ascending within a host. */
	uint32_t *starts; /* Where each host begins in @order, and then where the last ends. */
	uint32_t host_count;
	bool is_in_rank_order;
	uint32_t host; /* This worker's host, its members, and this worker's place among them. */
	const uint32_t *local;
	uint32_t local_count;
	uint32_t own;
};

/* What a member shares with the others on its host. */
struct ps_group_memory {
	/* It takes no part in collectives from this number less 1 on, for the reason in @failure. 0 until then. */
	_Alignas(128) _Atomic uint64_t failed_from;
	char failure[TIL_ERROR_MAX];
	struct ps_lane_memory lanes[2];
};

struct til_ps_group {
	struct ps_worker *worker;
	uint64_t id;
	uint32_t size;
	uint32_t rank;
	uint32_t *ranks; /* Each member's rank in the job. */
	uint64_t next_number;
	TAILQ_HEAD(, ps_group_op) ops;       /* In the order of their numbers. */
	struct ps_group_op *next_in_lane[2]; /* The first of them that has not left each lane, or NULL. */
	uint64_t stalled_ns;                 /* Since when a lane has waited, or 0. */

	bool is_set_up;
	struct ps_group_op *setup; /* The round of the set-up that is running, or NULL. */
	struct til_segment_offer *offers;
	uint8_t *outcomes;
	struct ps_group_layout layout;
	struct til_segment *own_segment;
	struct til_segment *segments[PS_LANE_MEMBERS_MAX]; /* The other local members'. */
	struct ps_group_memory *memories[PS_LANE_MEMBERS_MAX];
	struct ps_lane *lanes; /* Two, or NULL if it is alone on its host. */

	uint32_t lost_count;
	uint64_t failed_from; /* Collectives of this number and later cannot finish. UINT64_MAX if all can. */
	char failure[TIL_ERROR_MAX];

	uint32_t receives; /* That are running. */
	bool is_closed;
	bool is_busy;
	LIST_ENTRY(til_ps_group) link;
	LIST_ENTRY(til_ps_group) busy_link;
};

/* Whether the inward stage is all there is to a collective. */
static inline bool ps_is_on_one_host(const struct til_ps_group *group)
{
	return group->layout.host_count == 1 && !group->worker->options.moves_device_memory;
}

static inline uint32_t ps_leader_of(const struct ps_group_op *op)
{
	return (uint32_t)op->number % op->group->layout.local_count;
}

static inline bool ps_op_is_led_here(const struct ps_group_op *op)
{
	return ps_leader_of(op) == op->group->layout.own;
}

static inline size_t ps_op_bytes(const struct ps_group_op *op)
{
	return op->call.length * ps_type_size(ps_call_type(&op->call));
}

static inline bool ps_call_has_pairs(const struct ps_collective_call *call)
{
	return call->kind == PS_GATHER || call->kind == PS_SCATTER || call->kind == PS_ALLTOALL;
}

/* @buffer may be NULL. */
static inline char *ps_offset(char *buffer, uint64_t bytes)
{
	return buffer ? buffer + bytes : NULL;
}

/* group.c */

void ps_group_mark_busy(struct til_ps_group *group);
void ps_group_wake_host(const struct til_ps_group *group);
/* Free the group if it is closed and nothing uses it. */
void ps_group_release(struct til_ps_group *group);
/* Fail the collectives from @number on. @why names the cause, such as "worker 3 has died". */
void ps_group_fail_from(struct til_ps_group *group, uint64_t number, const char *why);

/* setup.c */

/* Take the set-up as far as it goes without waiting. */
void ps_setup_advance(struct til_ps_group *group);
void ps_setup_destroy(struct til_ps_group *group);
/* The place of member @rank among those on this host, or -1. */
int ps_local_index(const struct til_ps_group *group, uint32_t rank);

/* operation.c */

/* An op with no call yet. If @request is NULL, it gets an internal one. NULL after reporting a fatal error. */
struct ps_group_op *ps_op_create(struct til_ps_group *group, struct til_ps_request *request);
/* Free an op that is in no list. Its request is left alone, unless it is internal. */
void ps_op_recycle(struct ps_group_op *op);
void ps_op_destroy(struct ps_group_op *op);
int ps_collective_issue(struct til_ps_request *request);
/* End an op that has no subrequests with the group's failure. */
void ps_op_fail(struct ps_group_op *op);
/* Advance the op that is first in a lane. Returns how much was done. */
unsigned ps_ops_advance(struct til_ps_group *group, enum ps_op_stage lane);

/* host.c */

/* Make room for what the op keeps on this host. */
int ps_host_reserve(struct ps_group_op *op);
/* Describe this member's part in the op's present stage. */
void ps_host_plan(const struct ps_group_op *op, struct ps_lane_task *task);
/* Where a leader has its host's data, and the whole result. */
char *ps_host_whole(const struct ps_group_op *op);
/* Whether the inward stage leaves the host's data there. If not, the op's own values are all of it. */
bool ps_host_combines(const struct ps_group_op *op);
/* Whether the hosts divide a mean before the network sums it. */
bool ps_host_divides(const struct ps_group_op *op);
/* Put an allgather's result in rank order. */
void ps_host_finish(const struct ps_group_op *op);
/* What this member of a gather, scatter or all-to-all sends to @rank, or receives from it. False if it is nothing. */
bool ps_op_part(const struct ps_group_op *op, uint32_t rank, bool sends, struct til_ps_part *part);

/* network.c. The first two create subrequests; a failure is fatal to the worker. */

int ps_network_start(struct ps_group_op *op);
int ps_network_start_pairs(struct ps_group_op *op);
/* The round has succeeded. */
void ps_network_finish(const struct ps_group_op *op);
/* Have the shards fail the op's subrequests, because worker @rank of the job is lost. */
void ps_network_cancel(struct ps_group_op *op, uint32_t rank);

/* point_to_point.c */

/* Fail the group's receives from anyone, as no other member is left. */
void ps_cancel_receives(struct til_ps_group *group);

#endif

/* Checking the arguments of a collective, and filling in its request. */
#include "worker/collective/group.h"

#define MOST_BYTES (UINT64_C(1) << 48)

/* How much of a buffer a member has: none, one block, or a block for each member. */
enum extent {
	NONE,
	BLOCK,
	ALL
};

/* For each kind: the values and the result on the root, and on the other members. */
static const struct {
	enum extent values[2];
	enum extent result[2];
	bool has_root;
} shapes[] = {
        [PS_ALLREDUCE] = {{BLOCK, BLOCK}, {BLOCK, BLOCK}},  [PS_BROADCAST] = {{BLOCK, NONE}, {NONE, BLOCK}, true},
        [PS_ALLGATHER] = {{BLOCK, BLOCK}, {ALL, ALL}},      [PS_REDUCE] = {{BLOCK, BLOCK}, {BLOCK, NONE}, true},
        [PS_REDUCE_SCATTER] = {{ALL, ALL}, {BLOCK, BLOCK}}, [PS_GATHER] = {{BLOCK, BLOCK}, {ALL, NONE}, true},
        [PS_SCATTER] = {{ALL, NONE}, {BLOCK, BLOCK}, true}, [PS_ALLTOALL] = {{ALL, ALL}, {ALL, ALL}},
        [PS_GROUP_BARRIER] = {{NONE, NONE}, {NONE, NONE}},
};

static int refuse_size(size_t count)
{
	return til_fail(-EINVAL, "a collective has a NULL buffer, or a size of %zu that no buffer has", count);
}

/* request->counts gets where each part begins and the last ends: first for the values, then for the result. */
static int measure_parts(struct til_ps_request *request, const struct ps_collective_arguments *given)
{
	uint32_t size = request->collective.group->size, own = request->collective.group->rank;
	uint64_t *sent, *received;

	if (!given->send_bytes || !given->receive_bytes)
		return til_fail(-EINVAL, "an all-to-all needs the size of each member's part, in both directions");
	if (ps_buffer_reserve(&request->counts, (size + 1) * sizeof(uint64_t[2])))
		return -ENOMEM;
	sent = request->counts.data;
	received = sent + size + 1;
	*sent = *received = 0;
	for (uint32_t rank = 0; rank < size; rank++) {
		if (til_max(given->send_bytes[rank], given->receive_bytes[rank]) > MOST_BYTES / size)
			return refuse_size(til_max(given->send_bytes[rank], given->receive_bytes[rank]));
		sent[rank + 1] = sent[rank] + given->send_bytes[rank];
		received[rank + 1] = received[rank] + given->receive_bytes[rank];
	}
	request->pushed_bytes = sent[size];
	request->pulled_bytes = received[size];
	if (given->send_bytes[own] != given->receive_bytes[own])
		return til_fail(-EINVAL, "an all-to-all sends %zu bytes to its own member, but receives %zu from it",
		                given->send_bytes[own], given->receive_bytes[own]);
	return 0;
}

static int measure_blocks(struct til_ps_request *request, const struct ps_collective_arguments *given)
{
	const struct til_ps_group *group = request->collective.group;
	struct ps_collective_call *call = &request->collective.call;
	const uint64_t lengths[] = {0, given->count, given->count * group->size};
	bool is_other = group->rank != request->collective.root;
	size_t size = ps_type_size(ps_call_type(call));

	if (given->count > MOST_BYTES / 8)
		return refuse_size(given->count);
	call->length = lengths[til_max(shapes[call->kind].values[0], shapes[call->kind].result[0])];
	request->pushed_bytes = lengths[shapes[call->kind].values[is_other]] * size;
	request->pulled_bytes = lengths[shapes[call->kind].result[is_other]] * size;
	return 0;
}

/* In place is safe only at the same offset: the result then overwrites values that have been taken. */
static int check_overlap(const struct til_ps_request *request)
{
	uint64_t pushed = request->pushed_bytes, pulled = request->pulled_bytes, rank = request->collective.group->rank;
	uintptr_t values = (uintptr_t)request->values, result = (uintptr_t)request->result;

	if (!ps_overlap(request->values, pushed, request->result, pulled))
		return 0;
	if (request->collective.call.kind == PS_ALLTOALL)
		return til_fail(-EINVAL, "an all-to-all's values must lie apart from its result");
	if (values + (pulled < pushed ? rank * pulled : 0) == result + (pushed < pulled ? rank * pushed : 0))
		return 0;
	return til_fail(-EINVAL, "a collective's values must lie apart from its result, or at their own place in it");
}

static int check_memory(const struct til_ps_request *request)
{
	const struct ps_collective_call *call = &request->collective.call;

	if ((request->pushed_bytes && !request->values) || (request->pulled_bytes && !request->result))
		return refuse_size(til_max(request->pushed_bytes, request->pulled_bytes));
	if ((ps_call_has_pairs(call) || call->type == TIL_PS_FLOAT32_AS_BFLOAT16) &&
	    (ps_worker_is_device_memory(request->worker, request->values, request->pushed_bytes) ||
	     ps_worker_is_device_memory(request->worker, request->result, request->pulled_bytes)))
		return til_fail(-EINVAL,
		                "gather, scatter, all-to-all and compression cannot use device memory; copy it first");
	return check_overlap(request);
}

int ps_prepare_collective(struct til_ps_request *request, struct til_ps_group *group,
                          const struct ps_collective_arguments *given)
{
	static const struct ps_request_kind kind = {"a collective", ps_collective_issue};
	struct ps_collective_call *call = &request->collective.call;
	int status = group ? 0 : ps_group_of_all(request->worker, &group);

	*call = (struct ps_collective_call){0, (uint8_t)given->kind, (uint8_t)given->type, (uint8_t)given->reduction};
	if (!status && ps_call_reduces(call))
		status = ps_check_reduction(given->type, given->reduction);
	if (status)
		return status;
	if ((uint32_t)given->root >= group->size)
		return til_fail(-EINVAL, "there is no worker %d to be the root: ranks run from 0 to %u", given->root,
		                group->size - 1);
	call->root = shapes[call->kind].has_root ? group->ranks[given->root] : 0;
	request->kind = &kind;
	request->collective.group = group;
	request->collective.root = (uint32_t)given->root;
	status = call->kind == PS_ALLTOALL ? measure_parts(request, given) : measure_blocks(request, given);
	request->values = request->pushed_bytes ? given->values : NULL;
	request->result = request->pulled_bytes ? given->result : NULL;
	return status ? status : check_memory(request);
}

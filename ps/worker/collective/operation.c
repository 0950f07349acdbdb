/* The life of one collective, from stage to stage. group.h describes the stages. */
#include "worker/collective/group.h"

#include <inttypes.h>
#include <stdio.h>

/* Finished ops are kept for their buffers, so that a training loop allocates nothing after its first step. */
#define MAX_SPARE_OPS 16

static void report_no_memory(struct ps_worker *worker)
{
	ps_worker_report_fatal(worker, "worker %u failed in a collective: %s", worker->options.rank, til_last_error());
}

static void attach(struct ps_group_op *op, struct til_ps_request *request, bool is_internal)
{
	op->request = request;
	op->is_internal = is_internal;
	request->group_op = op;
}

static struct til_ps_request *create_internal_request(struct ps_worker *worker, bool urgent)
{
	static const struct ps_request_kind kind = {"a collective"};
	struct til_ps_request *request = ps_request_create(worker);

	if (request) {
		request->kind = &kind;
		request->stage = PS_ISSUED;
		request->urgent = urgent;
	}
	return request;
}

struct ps_group_op *ps_op_create(struct til_ps_group *group, struct til_ps_request *given)
{
	struct ps_groups *groups = &group->worker->groups;
	struct til_ps_request *request = given ? given : create_internal_request(group->worker, false);
	struct ps_group_op *op = request ? TAILQ_FIRST(&groups->spare_ops) : NULL;

	if (op) {
		TAILQ_REMOVE(&groups->spare_ops, op, link);
		groups->spare_op_count--;
	} else if (!request || !(op = calloc(1, sizeof(*op)))) {
		til_fail(-ENOMEM, "out of memory");
		report_no_memory(group->worker);
		return NULL;
	}
	op->group = group;
	op->stage = PS_INWARD;
	op->number = op->part = op->root = 0;
	attach(op, request, !given);
	return op;
}

void ps_op_destroy(struct ps_group_op *op)
{
	ps_buffer_free(&op->whole);
	ps_buffer_free(&op->wire);
	ps_buffer_free(&op->kept);
	free(op);
}

void ps_op_recycle(struct ps_group_op *op)
{
	struct ps_groups *groups = &op->group->worker->groups;

	op->request->group_op = NULL;
	if (op->is_internal)
		ps_request_discard(op->request);
	if (groups->spare_op_count == MAX_SPARE_OPS) {
		ps_op_destroy(op);
		return;
	}
	groups->spare_op_count++;
	TAILQ_INSERT_HEAD(&groups->spare_ops, op, link);
}

static void leave_lane(struct ps_group_op *op, enum ps_op_stage lane)
{
	if (op->group->next_in_lane[lane] == op)
		op->group->next_in_lane[lane] = TAILQ_NEXT(op, link);
}

static void end(struct ps_group_op *op)
{
	struct til_ps_request *request = op->is_internal ? NULL : op->request;

	leave_lane(op, PS_INWARD);
	leave_lane(op, PS_OUTWARD);
	TAILQ_REMOVE(&op->group->ops, op, link);
	ps_op_recycle(op);
	if (request)
		ps_request_end(request);
}

void ps_op_fail(struct ps_group_op *op)
{
	char text[TIL_ERROR_MAX];

	snprintf(text, sizeof(text), "collective %" PRIu64 " cannot finish: %.400s", op->number + 1,
	         op->group->failure);
	ps_request_note_error(op->request, -EPIPE, text);
	end(op);
}

/* Enter a stage that needs the other members. Returns false if the op has failed instead. */
static bool enter(struct ps_group_op *op, enum ps_op_stage stage)
{
	op->stage = stage;
	if (op->number < op->group->failed_from)
		return true;
	ps_op_fail(op);
	return false;
}

static void after_outward(struct ps_group_op *op)
{
	ps_host_finish(op);
	if (ps_call_has_pairs(&op->call)) {
		if (!enter(op, PS_PAIRS))
			return;
		if (ps_network_start_pairs(op)) {
			report_no_memory(op->group->worker);
			return;
		}
	}
	if (LIST_EMPTY(&op->request->subrequests))
		end(op);
}

static void after_inward(struct ps_group_op *op)
{
	struct til_ps_group *group = op->group;

	if (ps_is_on_one_host(group))
		end(op);
	else if (!ps_op_is_led_here(op))
		op->stage = PS_OUTWARD;
	else if (group->lost_count) /* The lost member cannot have finished without this round. */
		ps_group_fail_from(group, op->number, group->failure);
	else if (enter(op, PS_NETWORK) && ps_network_start(op))
		report_no_memory(group->worker);
}

void ps_collective_answered(struct til_ps_request *request)
{
	struct ps_group_op *op = request->group_op;
	struct til_ps_group *group = op->group;

	if (op == group->setup || op->stage < PS_NETWORK || group->worker->broken)
		return;
	if (request->status == -EPIPE || request->status == -EPROTO) {
		/* The shard has given only the cause. */
		request->status = 0;
		if (op->number >= group->failed_from)
			ps_op_fail(op);
		else
			ps_group_fail_from(group, op->number,
			                   request->error_text ? request->error_text : "out of memory");
	} else if (request->status || op->stage == PS_PAIRS) {
		end(op);
	} else {
		ps_network_finish(op);
		if (group->lanes)
			enter(op, PS_OUTWARD);
		else
			after_outward(op);
	}
}

static uint32_t rank_of_other(const struct til_ps_group *group, const struct ps_lane *lane)
{
	return group->ranks[group->layout.local[lane->other]];
}

__attribute__((cold)) static void report_mismatch(const struct ps_group_op *op, struct ps_lane *lane)
{
	struct ps_worker *worker = op->group->worker;
	uint32_t other = rank_of_other(op->group, lane);
	char text[TIL_ERROR_MAX];

	if (lane->own_call.kind == PS_PAIR)
		lane->own_call.root = lane->other_call.root = other;
	if (other < worker->options.rank)
		ps_describe_mismatch(text, op->number, &lane->other_call, other, &lane->own_call, worker->options.rank);
	else
		ps_describe_mismatch(text, op->number, &lane->own_call, worker->options.rank, &lane->other_call, other);
	ps_worker_report_fatal(worker, "%s", text);
}

/* Fail the op if the member that the lane waits for will never do its part. Returns whether it has. */
static bool fail_if_member_is_lost(const struct ps_group_op *op, const struct ps_lane *lane)
{
	struct til_ps_group *group = op->group;
	const struct ps_group_memory *other = group->memories[lane->other];
	uint64_t failed_from = atomic_load_explicit(&other->failed_from, memory_order_acquire);
	char why[TIL_ERROR_MAX];

	if (failed_from && failed_from - 1 <= op->number)
		snprintf(why, sizeof(why), "%.400s", other->failure);
	else if (group->lost_count && group->worker->groups.losses[rank_of_other(group, lane)] &&
	         lane->memory[lane->other]->tasks_done <= op->number)
		snprintf(why, sizeof(why), "%s", group->failure);
	else
		return false;
	ps_group_fail_from(group, op->number, why);
	return true;
}

static enum ps_lane_result run_in_lane(struct ps_group_op *op)
{
	struct til_ps_group *group = op->group;
	struct ps_lane *lane = group->lanes ? &group->lanes[op->stage] : NULL;
	enum ps_lane_result result;

	if (op->stage == PS_INWARD && !(lane && lane->is_running) && ps_host_reserve(op)) {
		report_no_memory(group->worker);
		return PS_LANE_STALLED;
	}
	if (!lane) {
		struct ps_lane_task task;

		ps_host_plan(op, &task);
		ps_lane_run_alone(&task);
		return PS_LANE_DONE;
	}
	if (!lane->is_running) {
		ps_host_plan(op, &lane->task);
		ps_lane_start(lane);
	}
	result = ps_lane_advance(lane);
	if (result == PS_LANE_STALLED)
		return fail_if_member_is_lost(op, lane) ? PS_LANE_MOVED : result;
	if (result == PS_LANE_MISMATCH)
		report_mismatch(op, lane);
	ps_group_wake_host(group);
	return result;
}

unsigned ps_ops_advance(struct til_ps_group *group, enum ps_op_stage lane)
{
	struct ps_group_op *op;
	unsigned work = 0;

	while ((op = group->next_in_lane[lane]) && op->stage == lane && !group->worker->broken) {
		enum ps_lane_result result = run_in_lane(op);

		work += result != PS_LANE_STALLED;
		if (result != PS_LANE_DONE)
			break;
		leave_lane(op, lane);
		if (lane == PS_INWARD)
			after_inward(op);
		else
			after_outward(op);
	}
	return work;
}

int ps_collective_issue(struct til_ps_request *request)
{
	struct til_ps_group *group = request->collective.group;
	struct ps_group_op *op = ps_op_create(group, request);

	if (!op)
		return -ENOMEM;
	op->call = request->collective.call;
	op->root = request->collective.root;
	op->values = (char *)request->values;
	op->result = request->result;
	op->number = group->next_number++;
	TAILQ_INSERT_TAIL(&group->ops, op, link);
	for (int lane = PS_INWARD; lane <= PS_OUTWARD; lane++)
		if (!group->next_in_lane[lane])
			group->next_in_lane[lane] = op;
	ps_group_mark_busy(group);
	if (!enter(op, PS_INWARD) || group->worker->broken)
		return 0;
	if (!group->is_set_up)
		ps_setup_advance(group);
	if (group->is_set_up)
		ps_ops_advance(group, PS_INWARD);
	return 0;
}

bool ps_collective_describe_wait(const struct til_ps_request *request, char text[TIL_ERROR_MAX])
{
	const struct til_ps_group *group = request->group_op->group;
	const struct ps_group_op *op = request->group_op;

	if (op->stage >= PS_NETWORK)
		return false;
	if (group->setup && group->setup->request->error_text)
		snprintf(text, TIL_ERROR_MAX, "%s", group->setup->request->error_text);
	else if (!group->lanes || group->next_in_lane[op->stage] != op || !group->lanes[op->stage].is_running)
		snprintf(text, TIL_ERROR_MAX, "collective %" PRIu64 " waits for other workers", op->number + 1);
	else
		snprintf(text, TIL_ERROR_MAX, "collective %" PRIu64 " waits for worker %u%s", op->number + 1,
		         rank_of_other(group, &group->lanes[op->stage]),
		         op->stage == PS_OUTWARD ? ", which may wait for other hosts" : "");
	return true;
}

/* Whether the op is small, and the network has finished with the caller's values and has no access to its result. */
static bool can_detach(const struct ps_group_op *op)
{
	const struct til_ps_request *request = op->request;
	const struct ps_subrequest *sub;

	LIST_FOREACH (sub, &request->subrequests, sibling)
		if (sub->tx.queued || sub->tx.unacknowledged || sub->rx.window_open)
			return false;
	return !ps_call_has_pairs(&op->call) && ps_op_bytes(op) <= PS_SEND_MAX &&
	       !ps_worker_is_device_memory(request->worker, op->values, request->pushed_bytes) &&
	       !ps_worker_is_device_memory(request->worker, op->result, request->pulled_bytes);
}

static char *keep(char *to, const char *from, size_t bytes)
{
	return from ? memcpy(to, from, bytes) : NULL;
}

/* If *@pointer points into @original, point it to the same place in @copy. Returns whether it did. */
static bool follow(void **pointer, size_t bytes, const char *original, size_t original_bytes, char *copy)
{
	if (!original || !bytes || !ps_overlap(*pointer, bytes, original, original_bytes))
		return false;
	*pointer = copy + ((char *)*pointer - original);
	return true;
}

bool ps_collective_detach(struct til_ps_request *request)
{
	struct ps_group_op *op = request->group_op;
	struct til_ps_group *group = op->group;
	struct til_ps_request *internal;
	struct ps_subrequest *sub;

	if (!can_detach(op) || ps_buffer_reserve(&op->kept, (size_t)2 * PS_SEND_MAX) ||
	    !(internal = create_internal_request(request->worker, request->urgent)))
		return false;

	const char *values = op->values, *result = op->result;

	op->values = keep(op->kept.data, op->values, request->pushed_bytes);
	op->result = keep((char *)op->kept.data + PS_SEND_MAX, op->result, request->pulled_bytes);
	while ((sub = LIST_FIRST(&request->subrequests))) {
		follow(&sub->result, sub->rx.result_bytes, result, request->pulled_bytes, op->result);
		/* After a failover the body is sent again. */
		if (!follow(&sub->body[0].data, sub->header.bytes, values, request->pushed_bytes, op->values))
			follow(&sub->body[0].data, sub->header.bytes, result, request->pulled_bytes, op->result);
		LIST_REMOVE(sub, sibling);
		LIST_INSERT_HEAD(&internal->subrequests, sub, sibling);
		sub->request = internal;
	}
	request->group_op = NULL;
	attach(op, internal, true);
	if (op->stage < PS_NETWORK && group->lanes && group->next_in_lane[op->stage] == op)
		ps_host_plan(op, &group->lanes[op->stage].task);
	return true;
}

/*
 * Finding out which members of a group can share memory, before its first collective.
 *
 * The members gather each other's offers of memory, and open those from their own host. They then gather the outcomes.
 * If any member of a host has failed, all of that host's members use the network instead.
 */
#include "worker/collective/group.h"

/* In an offer: the member's buffers may be out of the CPU's reach, so no stage may need it to touch them. */
#define PID_OF_DEVICE_USER (-1)

struct sorted_member {
	uint64_t key;
	uint32_t rank;
};

static int compare_members(const void *left, const void *right)
{
	const struct sorted_member *a = left, *b = right;

	if (a->key != b->key)
		return a->key < b->key ? -1 : 1;
	return (a->rank > b->rank) - (a->rank < b->rank);
}

/* Sort the members by host, with the rank of its first member as each one's key. */
static void sort_by_host(const struct til_ps_group *group, struct sorted_member *members)
{
	uint64_t host = 0;

	for (uint32_t rank = 0; rank < group->size; rank++)
		members[rank] = (struct sorted_member){group->offers[rank].host, rank};
	qsort(members, group->size, sizeof(*members), compare_members);
	for (uint32_t i = 0, first = 0; i < group->size; i++) {
		if (!members[i].key || members[i].key != host || i - first == PS_LANE_MEMBERS_MAX)
			first = i;
		host = members[i].key;
		members[i].key = members[first].rank;
	}
	qsort(members, group->size, sizeof(*members), compare_members);
}

/* Lay the group out as its offers say. The caller frees layout->order, even after a failure. */
static int lay_out(const struct til_ps_group *group, struct ps_group_layout *layout)
{
	struct sorted_member *members = malloc(group->size * sizeof(*members));

	free(layout->order);
	*layout = (struct ps_group_layout){.order = malloc((2 * group->size + 1) * sizeof(uint32_t)),
	                                   .is_in_rank_order = true};
	if (!members || !layout->order) {
		free(members);
		return -ENOMEM;
	}
	layout->starts = layout->order + group->size;
	sort_by_host(group, members);
	for (uint32_t i = 0; i < group->size; i++) {
		if (members[i].key == members[i].rank)
			layout->starts[layout->host_count++] = i;
		if (members[i].rank == group->rank) {
			layout->host = layout->host_count - 1;
			layout->own = i - layout->starts[layout->host];
		}
		layout->order[i] = members[i].rank;
		layout->is_in_rank_order &= members[i].rank == i;
	}
	layout->starts[layout->host_count] = group->size;
	layout->local = layout->order + layout->starts[layout->host];
	layout->local_count = layout->starts[layout->host + 1] - layout->starts[layout->host];
	free(members);
	return 0;
}

int ps_local_index(const struct til_ps_group *group, uint32_t rank)
{
	for (uint32_t i = 0; i < group->layout.local_count; i++)
		if (group->layout.local[i] == rank)
			return (int)i;
	return -1;
}

static void log_use_of_frames(void)
{
	til_log(TIL_LOG_INFO, "collectives on this host will use frames, not shared memory: %s", til_last_error());
}

/* An allgather in place of @each bytes, in which every member is a party. */
static int gather(struct til_ps_group *group, uint32_t part, void *all, size_t each)
{
	struct ps_group_op *op = group->setup = ps_op_create(group, NULL);

	if (!op)
		return -ENOMEM;
	op->stage = PS_NETWORK;
	op->call = (struct ps_collective_call){group->size * each, PS_ALLGATHER};
	op->part = part;
	op->result = all;
	op->values = op->result + group->rank * each;
	return ps_network_start(op);
}

static int make_offer(struct til_ps_group *group)
{
	const struct ps_worker_options *options = &group->worker->options;
	struct til_segment_offer *offer;

	group->offers = calloc(group->size, sizeof(*group->offers));
	group->outcomes = calloc(group->size, 1);
	if (!group->offers || !group->outcomes || lay_out(group, &group->layout))
		return -ENOMEM;
	group->is_set_up = group->size == 1;
	if (group->is_set_up)
		return 0;
	offer = &group->offers[group->rank];
	if (options->moves_device_memory)
		offer->pid = PID_OF_DEVICE_USER;
	else if (options->segments && options->segments->create(options->context, sizeof(struct ps_group_memory), offer,
	                                                        &group->own_segment))
		log_use_of_frames();
	return gather(group, PS_PART_OFFERS, group->offers, sizeof(*offer));
}

static void close_segments(struct til_ps_group *group)
{
	const struct ps_segment_ops *segments = group->worker->options.segments;

	if (!group->own_segment)
		return;
	for (uint32_t i = 0; i < PS_LANE_MEMBERS_MAX; i++) {
		segments->close(group->segments[i]);
		group->segments[i] = NULL;
	}
	segments->close(group->own_segment);
	group->own_segment = NULL;
}

static bool open_segments(struct til_ps_group *group, const struct ps_group_layout *layout)
{
	const struct ps_worker_options *options = &group->worker->options;

	for (uint32_t i = 0; i < layout->local_count; i++) {
		if (i != layout->own && options->segments->open(options->context, &group->offers[layout->local[i]],
		                                                sizeof(struct ps_group_memory), &group->segments[i])) {
			log_use_of_frames();
			return false;
		}
	}
	return true;
}

static int accept_offers(struct til_ps_group *group)
{
	struct ps_group_layout offered = {0};
	int status = lay_out(group, &offered);

	group->is_set_up = offered.host_count == group->size;
	for (uint32_t rank = 0; rank < group->size; rank++)
		group->is_set_up |= group->offers[rank].pid == PID_OF_DEVICE_USER;
	if (group->is_set_up) {
		close_segments(group);
	} else if (!status) {
		group->outcomes[group->rank] = open_segments(group, &offered);
		status = gather(group, PS_PART_OUTCOMES, group->outcomes, 1);
	}
	free(offered.order);
	return status;
}

static int open_lanes(struct til_ps_group *group)
{
	const struct ps_segment_ops *segments = group->worker->options.segments;
	const struct ps_group_layout *layout = &group->layout;

	segments->withdraw(group->own_segment);
	group->lanes = calloc(2, sizeof(*group->lanes));
	if (!group->lanes)
		return -ENOMEM;
	for (uint32_t i = 0; i < layout->local_count; i++)
		group->memories[i] = segments->memory(i == layout->own ? group->own_segment : group->segments[i]);
	for (int lane = PS_INWARD; lane <= PS_OUTWARD; lane++) {
		group->lanes[lane].count = layout->local_count;
		group->lanes[lane].own = layout->own;
		for (uint32_t i = 0; i < layout->local_count; i++)
			group->lanes[lane].memory[i] = &group->memories[i]->lanes[lane];
	}
	return 0;
}

static int settle(struct til_ps_group *group)
{
	struct ps_group_layout *layout = &group->layout;

	if (lay_out(group, layout))
		return -ENOMEM;
	for (uint32_t host = 0; host < layout->host_count; host++) {
		bool all_share = true;

		for (uint32_t i = layout->starts[host]; i < layout->starts[host + 1]; i++)
			all_share &= group->outcomes[layout->order[i]] != 0;
		for (uint32_t i = layout->starts[host]; !all_share && i < layout->starts[host + 1]; i++)
			group->offers[layout->order[i]].host = 0;
	}
	if (lay_out(group, layout) || (layout->local_count > 1 && open_lanes(group)))
		return -ENOMEM;
	if (!group->lanes)
		close_segments(group);
	group->is_set_up = true;
	return 0;
}

void ps_setup_advance(struct til_ps_group *group)
{
	struct ps_group_op *op = group->setup;
	uint32_t part = op ? op->part : PS_PART_WHOLE;
	int status;

	if (op && !LIST_EMPTY(&op->request->subrequests))
		return;
	if (op && op->request->status)
		ps_group_fail_from(group, 0, op->request->error_text ? op->request->error_text : "out of memory");
	if (op)
		ps_op_recycle(op);
	group->setup = NULL;
	if (!group->failed_from)
		return;
	status = part == PS_PART_WHOLE    ? make_offer(group)
	         : part == PS_PART_OFFERS ? accept_offers(group)
	                                  : settle(group);
	if (status)
		ps_worker_report_fatal(group->worker, "worker %u has no memory for a group",
		                       group->worker->options.rank);
}

void ps_setup_destroy(struct til_ps_group *group)
{
	close_segments(group);
	free(group->lanes);
	free(group->layout.order);
	free(group->offers);
	free(group->outcomes);
}

/* A worker's groups: their identity, their progress, and the loss of their members. */
#include "worker/collective/group.h"

#include <search.h>
#include <stdio.h>

/* How many groups with the same members and name this worker has opened. */
struct opened {
	uint64_t hash;
	uint64_t count;
};

static int compare_opened(const void *left, const void *right)
{
	const struct opened *a = left, *b = right;

	return (a->hash > b->hash) - (a->hash < b->hash);
}

static uint64_t mix(uint64_t hash, uint64_t value)
{
	return ps_hash_id(hash + value + 1);
}

/* Every member computes the same id, with no message. 0 is that of the job's own group. */
static int identify(struct til_ps_group *group, const char *name)
{
	struct opened *fresh = calloc(1, sizeof(*fresh)), **found = NULL;

	if (fresh) {
		fresh->hash = mix(0, group->size);
		for (uint32_t rank = 0; rank < group->size; rank++)
			fresh->hash = mix(fresh->hash, group->ranks[rank]);
		for (; *name; name++)
			fresh->hash = mix(fresh->hash, (uint8_t)*name);
		found = tsearch(fresh, &group->worker->groups.opened, compare_opened);
	}
	if (!found || *found != fresh)
		free(fresh);
	if (!found)
		return til_fail(-ENOMEM, "out of memory for a group");
	group->id = mix((*found)->hash, (*found)->count++) | 1;
	return 0;
}

static int list_members(struct til_ps_group *group, const int *ranks)
{
	const struct ps_worker_options *options = &group->worker->options;
	bool *is_member = calloc(options->worker_count, sizeof(bool));
	int status = 0;

	group->ranks = malloc(group->size * sizeof(*group->ranks));
	if (!is_member || !group->ranks) {
		free(is_member);
		return til_fail(-ENOMEM, "out of memory for a group");
	}
	for (uint32_t i = 0; !status && i < group->size; i++) {
		uint32_t rank = group->ranks[i] = ranks ? (uint32_t)ranks[i] : i;

		if (rank >= options->worker_count)
			status = til_fail(-EINVAL, "a group cannot have worker %d: ranks run from 0 to %u", (int)rank,
			                  options->worker_count - 1);
		else if (is_member[rank])
			status = til_fail(-EINVAL, "a group lists worker %u twice", rank);
		else
			is_member[rank] = true;
		if (rank == options->rank)
			group->rank = i;
	}
	if (!status && !is_member[options->rank])
		status = til_fail(-EINVAL, "worker %u is not in the group; only its members open it", options->rank);
	free(is_member);
	return status;
}

static void destroy(struct til_ps_group *group)
{
	LIST_REMOVE(group, link);
	ps_setup_destroy(group);
	free(group->ranks);
	free(group);
}

void ps_group_wake_host(const struct til_ps_group *group)
{
	for (uint32_t member = 0; member < group->layout.local_count; member++)
		if (member != group->layout.own)
			group->worker->options.segments->wake_owner(group->segments[member]);
}

void ps_group_fail_from(struct til_ps_group *group, uint64_t number, const char *why)
{
	struct ps_group_memory *memory =
	        group->own_segment ? group->worker->options.segments->memory(group->own_segment) : NULL;

	if (number >= group->failed_from)
		return;
	if (!*group->failure) {
		snprintf(group->failure, sizeof(group->failure), "%s", why);
		if (memory)
			memcpy(memory->failure, group->failure, sizeof(memory->failure));
	}
	group->failed_from = number;
	if (memory)
		atomic_store_explicit(&memory->failed_from, number + 1, memory_order_release);
	if (group->lanes)
		ps_group_wake_host(group);
	for (struct ps_group_op *op = TAILQ_FIRST(&group->ops), *next; op; op = next) {
		next = TAILQ_NEXT(op, link);
		if (op->number >= number && LIST_EMPTY(&op->request->subrequests))
			ps_op_fail(op);
	}
}

/*
 * A member that has left may have finished collectives that are still running here, and those must succeed. It has not
 * finished any that this worker is yet to start, nor any whose round is still open on a shard.
 */
static void lose_member(struct til_ps_group *group, uint32_t rank)
{
	enum ps_loss loss = group->worker->groups.losses[rank];
	bool ends_all = loss == PS_LOST_BY_DEATH || !group->is_set_up;
	struct ps_group_op *op;
	char why[64];

	group->lost_count++;
	snprintf(why, sizeof(why), "worker %u %s", rank, ps_loss_text(loss));
	ps_group_fail_from(group, ends_all ? 0 : group->next_number, why);
	if (group->setup)
		ps_network_cancel(group->setup, rank);
	TAILQ_FOREACH (op, &group->ops, link)
		if (op->stage == PS_NETWORK || (op->stage == PS_PAIRS && ends_all))
			ps_network_cancel(op, rank);
	if (group->receives && group->lost_count == group->size - 1)
		ps_cancel_receives(group);
}

static int create(struct ps_worker *worker, const int *ranks, uint32_t count, const char *name,
                  struct til_ps_group **created)
{
	struct til_ps_group *group;
	int status;

	if (worker->options.rank >= worker->options.worker_count)
		return til_fail(-EPERM, "worker %u joined a running job, so it has no part in collectives",
		                worker->options.rank);
	group = calloc(1, sizeof(*group));
	if (!group)
		return til_fail(-ENOMEM, "out of memory for a group");
	group->worker = worker;
	group->size = count;
	group->failed_from = UINT64_MAX;
	TAILQ_INIT(&group->ops);
	LIST_INSERT_HEAD(&worker->groups.all, group, link);
	status = list_members(group, ranks);
	if (!status && name)
		status = identify(group, name);
	if (status) {
		destroy(group);
		return status;
	}
	for (uint32_t i = 0; i < count; i++)
		if (worker->groups.losses[group->ranks[i]])
			lose_member(group, group->ranks[i]);
	*created = group;
	return 0;
}

int ps_group_open(struct ps_worker *worker, const int *ranks, int count, const char *name, struct til_ps_group **group)
{
	uint32_t workers = worker->options.worker_count;

	if (ranks && (count < 1 || (uint32_t)count > workers))
		return til_fail(-EINVAL, "a group has %d members; it needs from 1 to %u", count, workers);
	return create(worker, ranks, ranks ? (uint32_t)count : workers, name ? name : "", group);
}

int ps_group_of_all(struct ps_worker *worker, struct til_ps_group **group)
{
	int status = worker->groups.of_all
	                     ? 0
	                     : create(worker, NULL, worker->options.worker_count, NULL, &worker->groups.of_all);

	*group = worker->groups.of_all;
	return status;
}

void ps_group_release(struct til_ps_group *group)
{
	if (group->is_closed && !group->is_busy && !group->receives)
		destroy(group);
}

void ps_group_close(struct til_ps_group *group)
{
	group->is_closed = true;
	ps_group_release(group);
}

void *ps_group_host(const struct til_ps_group *group)
{
	return group->worker->options.context;
}

int til_ps_group_rank(const struct til_ps_group *group)
{
	return (int)group->rank;
}

int til_ps_group_size(const struct til_ps_group *group)
{
	return (int)group->size;
}

void ps_worker_note_loss(struct ps_worker *worker, uint32_t rank, bool died)
{
	struct til_ps_group *group;

	if (rank >= worker->options.worker_count || worker->groups.losses[rank] || worker->failed)
		return;
	worker->groups.losses[rank] = died ? PS_LOST_BY_DEATH : PS_LOST_BY_LEAVING;
	LIST_FOREACH (group, &worker->groups.all, link)
		for (uint32_t i = 0; i < group->size; i++)
			if (group->ranks[i] == rank)
				lose_member(group, rank);
}

void ps_group_mark_busy(struct til_ps_group *group)
{
	if (!group->is_busy)
		LIST_INSERT_HEAD(&group->worker->groups.busy, group, busy_link);
	group->is_busy = true;
}

/* The shards report on the waits that they see, and this on those in shared memory. */
static void report_if_slow(struct til_ps_group *group, unsigned work, uint64_t now_ns)
{
	char text[TIL_ERROR_MAX];

	if (work || !group->stalled_ns) {
		group->stalled_ns = now_ns;
	} else if (now_ns - group->stalled_ns >= group->worker->options.slow_ns) {
		group->stalled_ns = now_ns;
		if (ps_collective_describe_wait(TAILQ_FIRST(&group->ops)->request, text))
			til_log(TIL_LOG_WARNING, "%s", text);
	}
}

static unsigned advance(struct til_ps_group *group, uint64_t now_ns)
{
	unsigned work;

	if (!group->is_set_up)
		ps_setup_advance(group);
	if (!group->is_set_up)
		return 0;
	work = ps_ops_advance(group, PS_INWARD);
	if (!group->lanes)
		return work;
	work += ps_ops_advance(group, PS_OUTWARD);
	if (!TAILQ_EMPTY(&group->ops))
		report_if_slow(group, work, now_ns);
	return work;
}

unsigned ps_groups_work(struct ps_worker *worker, uint64_t now_ns)
{
	unsigned work = 0;

	for (struct til_ps_group *group = LIST_FIRST(&worker->groups.busy), *next; group; group = next) {
		next = LIST_NEXT(group, busy_link);
		if (!worker->broken)
			work += advance(group, now_ns);
		if (!TAILQ_EMPTY(&group->ops) || group->setup)
			continue;
		LIST_REMOVE(group, busy_link);
		group->is_busy = false;
		group->stalled_ns = 0;
		ps_group_release(group);
	}
	return work;
}

void ps_groups_abort(struct ps_worker *worker)
{
	struct til_ps_group *group;
	struct ps_group_op *op;

	while ((group = LIST_FIRST(&worker->groups.busy))) {
		while ((op = TAILQ_FIRST(&group->ops))) {
			TAILQ_REMOVE(&group->ops, op, link);
			ps_op_recycle(op);
		}
		if (group->setup)
			ps_op_recycle(group->setup);
		group->setup = NULL;
		LIST_REMOVE(group, busy_link);
		group->is_busy = false;
	}
}

int ps_groups_init(struct ps_worker *worker)
{
	const struct ps_worker_options *options = &worker->options;

	TAILQ_INIT(&worker->groups.spare_ops);
	worker->groups.losses = calloc(options->worker_count, 1);
	if (!worker->groups.losses)
		return til_fail(-ENOMEM, "out of memory for a worker");
	/* A replacement cannot stand in for the member that the others count on. */
	if (options->incarnation && options->rank < options->worker_count)
		worker->groups.losses[options->rank] = PS_LOST_BY_DEATH;
	return 0;
}

void ps_groups_destroy(struct ps_worker *worker)
{
	struct ps_groups *groups = &worker->groups;

	ps_groups_abort(worker);
	for (struct til_ps_group *group = LIST_FIRST(&groups->all), *next; group; group = next) {
		next = LIST_NEXT(group, link);
		destroy(group);
	}
	for (struct ps_group_op *op = TAILQ_FIRST(&groups->spare_ops), *next; op; op = next) {
		next = TAILQ_NEXT(op, link);
		ps_op_destroy(op);
	}
	tdestroy(groups->opened, free);
	free(groups->losses);
}

/* What a node does when the scheduler tells it something. */
#include "node/node.h"

#include "store/frozen.h"
#include <tillite/stack.h>
#include <unistd.h>

enum {
	DROP_POLL_US = 1000,
	DROP_POLLS_FOR_READERS = 1000 /* A reader that has stalled must not hold up the worker that drops. */
};

static void on_failure(void *context, const char *why)
{
	struct til_ps *ps = context;

	ps_node_cancel_snapshots(ps);
	if (!ps->loops)
		return;
	til_progress_lock(ps->loops->progress);
	ps->failed = true;
	if (ps->loops->worker)
		ps_worker_fail(ps->loops->worker, why);
	til_progress_wake(ps->loops->progress, TIL_WAKE_ALL);
	til_progress_unlock(ps->loops->progress);
}

static void on_presence(void *context, uint32_t rank, enum ps_presence presence, uint32_t incarnation)
{
	struct til_ps *ps = context;

	for (struct ps_loop *loop = ps->loops; loop < ps->loops + ps->info->lcores; loop++) {
		til_progress_lock(loop->progress);
		if (presence == PS_WORKER_JOINED)
			ps_shard_worker_joined(loop->shard, rank, incarnation);
		else
			ps_shard_worker_gone(loop->shard, rank, presence == PS_WORKER_DIED);
		til_progress_wake(loop->progress, TIL_WAKE_ALL);
		til_progress_unlock(loop->progress);
	}
	if (presence == PS_WORKER_JOINED || !ps->loops || !ps->loops->worker)
		return;
	til_progress_lock(ps->loops->progress);
	ps_worker_note_loss(ps->loops->worker, rank, presence == PS_WORKER_DIED);
	til_progress_wake(ps->loops->progress, TIL_WAKE_ALL);
	til_progress_unlock(ps->loops->progress);
}

/* Returns whether the checkpoint held the table. */
static int build_table(struct til_ps *ps, const struct ps_shard *shard, uint32_t id, const struct ps_table_spec *spec,
                       bool restores, struct ps_table **table)
{
	int status = ps_table_create(shard, id, spec, table);

	if (!status && restores)
		status = ps_checkpoint_restore(til_settings_text(ps->settings, "checkpoint-dir"),
		                               ps->info->restored_number, ps_table_store(*table));
	if (status >= 0 && ps->info->tracks_changes && ps_store_track_changes(ps_table_store(*table)))
		return -ENOMEM;
	return status;
}

/* The port registers only whole pages. A table's values start a mapping, so the rest of their last page is mapped. */
static int register_values(struct til_ps *ps, struct til_ps_part values)
{
	size_t page = (size_t)getpagesize();

	return ps->endpoint.register_memory(ps, values.data, (values.bytes + page - 1) / page * page);
}

static void serve_table(struct ps_loop *loop, struct ps_table *table)
{
	struct til_ps *ps = loop->node;
	struct til_ps_part values = ps_table_zero_copy_values(table);
	bool zero_copy = values.bytes && ps->endpoint.register_memory;
	int status = zero_copy ? register_values(ps, values) : 0;

	til_progress_lock(loop->progress);
	if (zero_copy && !status)
		status = ps_table_start_zero_copy(table, loop->stack);
	if (status) {
		til_log(TIL_LOG_INFO, "the answers of table \"%s\" will be copied: %s", ps_table_name(table),
		        til_last_error());
		ps->endpoint.deregister_memory(ps, values.data);
	}
	ps_shard_add_table(loop->shard, table);
	til_progress_unlock(loop->progress);
}

static int on_create_table(void *context, uint32_t id, const struct ps_table_spec *spec, bool restores)
{
	struct til_ps *ps = context;
	struct ps_table *tables[TIL_MAX_LCORES] = {0};
	int status = 0;

	for (uint32_t index = 0; status >= 0 && index < ps->info->lcores; index++)
		status = build_table(ps, ps->loops[index].shard, id, spec, restores, &tables[index]);
	for (uint32_t index = 0; index < ps->info->lcores && tables[index]; index++) {
		if (status < 0)
			ps_table_destroy(tables[index]);
		else
			serve_table(&ps->loops[index], tables[index]);
	}
	return status;
}

/*
 * Wait until the last answer from a dropped table is acknowledged, or its worker is gone. If the job ends first, the
 * shard keeps the table, and destroys it with the others.
 */
static struct ps_table *await_dropped(struct ps_loop *loop)
{
	for (unsigned polls = 0; !ps_member_status(loop->node->member) && !loop->node->closing; polls++) {
		struct ps_table *table;

		til_progress_lock(loop->progress);
		if (polls == DROP_POLLS_FOR_READERS) {
			ps_shard_disconnect_late_readers(loop->shard);
			ps_loop_hand_off_now(loop);
		}

		int status = ps_shard_take_dropped(loop->shard, &table);

		til_progress_unlock(loop->progress);
		if (!status)
			return table;
		usleep(DROP_POLL_US);
	}
	return NULL;
}

static int on_drop_table(void *context, uint32_t id, unsigned attempt)
{
	struct til_ps *ps = context;

	(void)attempt;
	for (struct ps_loop *loop = ps->loops; loop < ps->loops + ps->info->lcores; loop++) {
		til_progress_lock(loop->progress);
		ps_shard_drop_table(loop->shard, id);
		ps_loop_hand_off_now(loop);
		til_progress_unlock(loop->progress);

		struct ps_table *table = await_dropped(loop);

		if (!table)
			continue;
		if (ps_table_zero_copy_values(table).bytes && ps->endpoint.deregister_memory)
			ps->endpoint.deregister_memory(ps, ps_table_zero_copy_values(table).data);
		pthread_mutex_lock(&ps->metrics_lock);
		ps_table_destroy(table);
		pthread_mutex_unlock(&ps->metrics_lock);
	}
	return 0;
}

struct ps_member_events ps_node_events(struct til_ps *ps)
{
	struct ps_member_events events = {ps, on_failure, on_presence, on_create_table, on_drop_table};

	ps_node_add_checkpoint_events(&events);
	return events;
}

/* A node's part in a checkpoint: its worker pauses at the agreed step, and its shards are snapshotted and written. */
#include "node/node.h"

#include <stdlib.h>
#include <string.h>

static bool may_step(void *worker)
{
	return ps_worker_may_step(worker);
}

int til_ps_step(struct til_ps *ps, const void *position, size_t bytes)
{
	int status = ps_node_check(ps, TIL_PS_WORKER);
	bool stepped = false, needs_state = false;

	if (!status && (bytes > TIL_PS_POSITION_MAX || (bytes && !position)))
		return til_fail(-EINVAL, "a position is missing, or longer than %d bytes", TIL_PS_POSITION_MAX);
	while (!status && !stepped) {
		struct ps_loop *loop = ps->loops;

		til_progress_lock(loop->progress);
		if (ps->info->has_restored_state && !ps->has_attached) {
			til_progress_unlock(loop->progress);
			return til_fail(-EINVAL, "the job resumed from a checkpoint with this worker's own state, "
			                         "which has not been restored; "
			                         "call job.attach() or til_ps_attach() before the first step");
		}
		stepped = ps_worker_may_step(loop->worker);
		if (stepped) {
			ps_worker_step(loop->worker);
			needs_state = ps_worker_needs_state(loop->worker);
			ps->stepping_thread = pthread_self();
			ps->position_bytes = bytes;
			if (bytes)
				memcpy(ps->position, position, bytes);
			if (!ps_worker_may_step(loop->worker))
				ps_loop_hand_off_now(loop);
		}
		til_progress_unlock(loop->progress);
		if (!stepped)
			status = ps_node_await(ps, may_step, loop->worker, "a checkpoint to be cut");
	}
	return needs_state ? ps_node_save_state(ps, false) : status;
}

size_t til_ps_restored_position(const struct til_ps *ps, const void **position)
{
	if (position)
		*position = ps->info->restored_position;
	return ps->info->restored_position_bytes;
}

int til_ps_checkpoint_begin(struct til_ps *ps)
{
	int status = ps_node_check(ps, PS_ALL_ROLES);

	return status ? status : ps_member_checkpoint_begin(ps->member);
}

static int pause_worker(struct til_ps *ps, unsigned role)
{
	int status = ps_node_check(ps, role);

	if (status || !(ps->options.roles & TIL_PS_WORKER))
		return status;
	til_progress_lock(ps->loops->progress);
	ps_worker_pause(ps->loops->worker);
	ps_loop_hand_off_now(ps->loops);
	til_progress_unlock(ps->loops->progress);
	return 0;
}

int til_ps_checkpoint_wait(struct til_ps *ps)
{
	int status = pause_worker(ps, PS_ALL_ROLES);

	return status ? status : ps_member_checkpoint_wait(ps->member);
}

int til_ps_checkpoint(struct til_ps *ps)
{
	int status = pause_worker(ps, TIL_PS_WORKER);

	if (!status)
		status = ps_node_save_state(ps, true);
	return status ? status : ps_member_checkpoint_together(ps->member);
}

/* A resumed job may have a read-only folder, and its hosts show that they see it by loading their tables. */
int ps_node_check_checkpoint_dir(const struct til_ps *ps)
{
	const char *dir = til_settings_text(ps->settings, "checkpoint-dir");
	bool only_reads = ps->options.serves_checkpoints ||
	                  (ps->info->restored_number && !til_settings_number(ps->settings, "checkpoint-every"));

	return *dir && ps->info->lcores && !only_reads ? ps_checkpoint_check_shared(dir) : 0;
}

void ps_node_held(void *context, uint64_t step, const struct ps_round *rounds, size_t count)
{
	struct til_ps *ps = context;

	ps_member_checkpoint_held(ps->member, ps->checkpoint_order, step, rounds, count);
}

void ps_node_reached_step(void *context, uint64_t step)
{
	struct til_ps *ps = context;

	ps_member_checkpoint_reached(ps->member, ps->checkpoint_order, step, ps_worker_take_changed(ps->loops->worker),
	                             ps->position, ps->position_bytes);
}

static void on_hold(void *context, uint32_t order)
{
	struct til_ps *ps = context;

	til_progress_lock(ps->loops->progress);
	ps->checkpoint_order = order;
	ps_worker_hold(ps->loops->worker);
	til_progress_unlock(ps->loops->progress);
}

static void on_advance(void *context, uint32_t order, uint64_t step, const void *rounds, size_t count)
{
	struct til_ps *ps = context;
	struct ps_loop *loop = ps->loops;

	til_progress_lock(loop->progress);
	ps->checkpoint_order = order;
	for (size_t i = 0; i < count; i++)
		ps_worker_expect_round(loop->worker, ps_round_at(rounds, i));
	if (ps_worker_advance_to(loop->worker, step))
		ps_node_reached_step(context, ps_worker_steps(loop->worker));
	ps_loop_hand_off_now(loop);
	til_progress_unlock(loop->progress);
}

static void on_release(void *context)
{
	struct ps_loop *loop = ((struct til_ps *)context)->loops;

	til_progress_lock(loop->progress);
	ps_worker_release(loop->worker);
	ps_loop_hand_off_now(loop);
	til_progress_unlock(loop->progress);
}

/* Only a primary is saved. @snapshot stays NULL for any other copy. */
static int cut_shard(const struct ps_hosted *hosted, uint32_t tables, uint64_t number, uint64_t parent,
                     struct ps_snapshot **snapshot)
{
	uint32_t limit = (uint32_t)til_min(tables, ps_shard_table_limit(hosted->shard));
	struct ps_store **stores = calloc(limit + 1, sizeof(struct ps_store *));
	size_t count = 0;
	int status = 0;

	if (!stores)
		return til_fail(-ENOMEM, "out of memory for a checkpoint");
	for (uint32_t id = 0; id < limit; id++)
		if (ps_shard_table(hosted->shard, id))
			stores[count++] = ps_table_store(ps_shard_table(hosted->shard, id));
	til_progress_lock(hosted->loop->progress);
	if (!hosted->is_backup && !hosted->is_stopped && !(status = ps_shard_check_rounds(hosted->shard)))
		status = ps_snapshot_cut_after(stores, count, number, parent, snapshot);
	til_progress_unlock(hosted->loop->progress);
	free(stores);
	return status;
}

static int on_cut(void *context, uint32_t tables, uint64_t number, uint64_t parent)
{
	struct til_ps *ps = context;
	int status = 0;

	for (struct ps_hosted *hosted = TAILQ_FIRST(&ps->map.hosted); hosted && !status;
	     hosted = TAILQ_NEXT(hosted, link)) {
		struct ps_snapshot *snapshot = NULL;

		status = cut_shard(hosted, tables, number, parent, &snapshot);
		pthread_mutex_lock(&ps->map.lock);
		hosted->snapshot = status ? NULL : snapshot;
		pthread_mutex_unlock(&ps->map.lock);
	}
	if (status)
		ps_node_free_snapshots(ps);
	return status;
}

static int on_write(void *context, uint64_t number, char **receipts)
{
	struct til_ps *ps = context;
	const char *dir = til_settings_text(ps->settings, "checkpoint-dir");
	const struct ps_hosted *hosted;
	int status = 0;

	TAILQ_FOREACH (hosted, &ps->map.hosted, link)
		if (!status && hosted->snapshot)
			status = ps_snapshot_write(hosted->snapshot, dir, number, hosted->index,
			                           &receipts[hosted->index]);
	ps_node_free_snapshots(ps);
	return status;
}

void ps_node_cancel_snapshots(struct til_ps *ps)
{
	const struct ps_hosted *hosted;

	pthread_mutex_lock(&ps->map.lock);
	TAILQ_FOREACH (hosted, &ps->map.hosted, link)
		if (hosted->snapshot)
			ps_snapshot_cancel(hosted->snapshot);
	pthread_mutex_unlock(&ps->map.lock);
}

void ps_node_free_snapshots(struct til_ps *ps)
{
	struct ps_hosted *hosted;

	TAILQ_FOREACH (hosted, &ps->map.hosted, link) {
		struct ps_snapshot *snapshot = hosted->snapshot;

		if (!snapshot)
			continue;
		pthread_mutex_lock(&ps->map.lock);
		hosted->snapshot = NULL;
		pthread_mutex_unlock(&ps->map.lock);
		til_progress_lock(hosted->loop->progress);
		ps_snapshot_free(snapshot);
		til_progress_unlock(hosted->loop->progress);
	}
}

void ps_node_add_checkpoint_events(struct ps_member_events *events)
{
	events->checkpoint_hold = on_hold;
	events->checkpoint_advance = on_advance;
	events->checkpoint_cut = on_cut;
	events->checkpoint_release = on_release;
	events->checkpoint_write = on_write;
	events->waiting = ps_node_waiting;
}

/* What a node does when the scheduler tells it something. */
#include "node/node.h"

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

	if (ps->info->lcores)
		ps_node_note_presence(ps, rank, presence, incarnation);
	if (presence == PS_WORKER_JOINED || !ps->loops || !ps->loops->worker)
		return;
	til_progress_lock(ps->loops->progress);
	ps_worker_note_loss(ps->loops->worker, rank, presence == PS_WORKER_DIED);
	til_progress_wake(ps->loops->progress, TIL_WAKE_ALL);
	til_progress_unlock(ps->loops->progress);
}

static bool is_in_use(void *context)
{
	struct til_ps *ps = context;
	struct ps_hosted *hosted;
	bool is_used = false;

	pthread_mutex_lock(&ps->map.lock);
	TAILQ_FOREACH (hosted, &ps->map.hosted, link) {
		til_progress_lock(hosted->loop->progress);
		is_used |= !hosted->is_stopped && ps_shard_probe_use(hosted->shard);
		ps_loop_hand_off_now(hosted->loop);
		til_progress_unlock(hosted->loop->progress);
	}
	pthread_mutex_unlock(&ps->map.lock);
	return is_used;
}

static int find_finished(void *context)
{
	struct til_ps *ps = context;
	int rank = -1;

	pthread_mutex_lock(&ps->map.lock);
	for (struct ps_hosted *hosted = TAILQ_FIRST(&ps->map.hosted); hosted && rank < 0;
	     hosted = TAILQ_NEXT(hosted, link)) {
		til_progress_lock(hosted->loop->progress);
		rank = ps_shard_find_finished(hosted->shard);
		til_progress_unlock(hosted->loop->progress);
	}
	pthread_mutex_unlock(&ps->map.lock);
	return rank;
}

struct ps_member_events ps_node_events(struct til_ps *ps)
{
	struct ps_member_events events = {ps, on_failure, on_presence, ps_node_create_table, ps_node_drop_table};

	events.is_in_use = is_in_use;
	events.find_finished = find_finished;
	ps_node_add_map_events(&events);
	ps_node_add_checkpoint_events(&events);
	return events;
}

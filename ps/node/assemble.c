/* Building a node's loops, shards and worker on its endpoint, and taking them down again. Nothing here waits. */
#include "node/node.h"

#include "cluster/message.h"
#include "transport/stack/stack_transport.h"
#include "transport/verbs/verbs_transport.h"
#include <stdlib.h>
#include <string.h>

/* How many primaries an lcore's queues have room for. It has two until servers are lost. */
#define MOST_PRIMARIES 8u

struct til_ps *ps_node_new(void)
{
	struct til_ps *ps = calloc(1, sizeof(*ps));

	if (!ps)
		return NULL;
	pthread_mutex_init(&ps->metrics_lock, NULL);
	pthread_mutex_init(&ps->map.lock, NULL);
	TAILQ_INIT(&ps->map.hosted);
	ps->map.reach_ns = TIL_NEVER;
	ps->save_lock = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
	STAILQ_INIT(&ps->calls);
	for (int service = 0; service < TIL_PS_MAX_SERVICES; service++)
		STAILQ_INIT(&ps->services[service].early);
	return ps;
}

void ps_node_free(struct til_ps *ps)
{
	pthread_mutex_destroy(&ps->metrics_lock);
	pthread_mutex_destroy(&ps->map.lock);
	pthread_mutex_destroy(&ps->save_lock);
	til_settings_free(ps->settings);
	free(ps);
}

uint32_t ps_node_loops_needed(const struct til_ps *ps)
{
	return ps->info->lcores ? ps->info->lcores : ps_node_has_worker(ps);
}

static int build_loop(struct til_ps *ps, uint32_t index)
{
	const struct ps_membership *info = ps->info;
	struct ps_loop *loop = &ps->loops[index];
	uint32_t clients = info->lcores ? info->worker_capacity + info->reader_capacity : 0;
	uint32_t peers = clients + (ps_node_has_worker(ps) ? ps->shard_count : 0);

	/* A primary has one more peer, its backup. */
	if (info->replicas > 1 && info->lcores)
		peers = (clients + 1) * (uint32_t)til_min(ps->shard_count, MOST_PRIMARIES);
	loop->node = ps;
	if (!ps->endpoint.stack)
		return ps_verbs_transport_create(ps->settings, &loop->network);
	loop->lcore = ps->engine ? til_engine_lcore(ps->engine, index) : NULL;
	loop->stack = ps->endpoint.stack(ps, index);
	return ps_stack_transport_create(loop->stack, 2 * (uint32_t)til_min(til_max(peers, 1), PS_MAX_WORKERS),
	                                 ps->endpoint.send_depth, &loop->network);
}

static int build_loops(struct til_ps *ps)
{
	uint32_t count = ps_node_loops_needed(ps);
	int status = 0;

	ps->loops = aligned_alloc(_Alignof(struct ps_loop), count * sizeof(*ps->loops));
	if (!ps->loops)
		return til_fail(-ENOMEM, "out of memory");
	memset(ps->loops, 0, count * sizeof(*ps->loops));
	ps->loop_count = count;
	for (uint32_t index = 0; !status && index < count; index++)
		status = build_loop(ps, index);
	return !status && ps->info->lcores ? ps_node_open_shards(ps) : status;
}

static void on_broken_worker(void *context, const char *why)
{
	ps_member_fail(((struct til_ps *)context)->member, why, false);
}

static int create_worker(struct til_ps *ps)
{
	const struct ps_membership *info = ps->info;
	struct ps_loop *loop = ps->loops;
	struct ps_worker_options options = {
	        .rank = info->is_reader ? info->worker_capacity + info->reader_rank : (uint32_t)info->worker_rank,
	        .is_reader = info->is_reader,
	        .worker_count = info->worker_count,
	        .worker_capacity = info->worker_capacity,
	        .shard_count = ps->shard_count,
	        .timeout_ns = ps_setting_ns(ps->settings, "timeout"),
	        .slow_ns = ps_setting_ns(ps->settings, "slow-warning"),
	        .hosts_shard = !info->server_count,
	        .has_replicas = info->replicas > 1,
	        .moves_device_memory = !loop->stack,
	        .segments = ps->endpoint.segments,
	        .incarnation = info->incarnation,
	        .first_step = info->restored_step,
	        .connect_hint = info->translation,
	        .context = ps,
	        .broken = on_broken_worker,
	        .held = ps_node_held,
	        .reached = ps_node_reached_step,
	        .unreachable = ps_node_report_unreachable,
	};
	int status;

	memcpy(options.token, info->token, sizeof(options.token));
	ps->compresses = strcmp(til_settings_text(ps->settings, "compress"), "none") != 0;
	status = ps_worker_create(&options, &loop->worker);
	if (status)
		return status;
	ps->position_bytes = info->restored_position_bytes <= TIL_PS_POSITION_MAX ? info->restored_position_bytes : 0;
	if (ps->position_bytes) {
		memcpy(ps->position, info->restored_position, ps->position_bytes);
		ps_worker_use_explicit_steps(loop->worker);
	}
	return 0;
}

int ps_node_connect(struct til_ps *ps)
{
	struct ps_loop *loop = ps->loops;
	/* With replicas the control thread finds them, and goes on doing so. */
	int status = ps->info->replicas > 1 ? 0 : ps_node_find_shards(ps);

	if (status)
		return status;
	til_progress_lock(loop->progress);
	if (loop->lcore)
		til_lcore_receive(loop->lcore);
	for (int urgent = 0; !status && urgent < 2; urgent++)
		status = ps_worker_connect(loop->worker, urgent, ps_setting_ns(ps->settings, "heartbeat-timeout"));
	ps_loop_flush(loop);
	til_progress_unlock(loop->progress);
	return status;
}

int ps_node_assemble(struct til_ps *ps, struct ps_member_events *events)
{
	int status = ps_node_open_map(ps);

	*events = ps_node_events(ps);
	if (!status && ps_node_loops_needed(ps))
		status = build_loops(ps);
	if (!status && ps_node_has_worker(ps))
		status = create_worker(ps);
	if (!status && ps->options.serves_checkpoints && ps->info->lcores)
		status = ps_node_open_serving(ps, events);
	for (uint32_t index = 0; !status && index < ps->loop_count; index++)
		status = ps_loop_start(&ps->loops[index]);
	return status;
}

static void dismantle_loop(struct ps_loop *loop)
{
	const struct ps_hosted *hosted;

	if (loop->worker)
		ps_worker_destroy(loop->worker);
	LIST_FOREACH (hosted, &loop->shards, loop_link)
		ps_shard_stop(hosted->shard);
	if (loop->direct)
		loop->direct->ops->destroy(loop->direct);
	if (loop->network)
		loop->network->ops->destroy(loop->network);
	/* Send the disconnect messages now, so that the peers need not time out. */
	if (loop->lcore)
		til_lcore_transmit(loop->lcore);
}

void ps_node_dismantle(struct til_ps *ps)
{
	ps->closing = true;
	ps_node_stop_handlers(ps);
	for (uint32_t index = 0; index < ps->loop_count; index++)
		til_progress_stop(ps->loops[index].progress);
	ps_node_cancel_snapshots(ps);
	ps_member_close(ps->member);
	ps_node_free_snapshots(ps);
	ps_node_drop_calls(ps);
	for (uint32_t index = 0; index < ps->loop_count; index++)
		dismantle_loop(&ps->loops[index]);
	for (uint32_t index = 0; index < ps->loop_count; index++)
		til_progress_free(ps->loops[index].progress);
	if (ps->endpoint.close)
		ps->endpoint.close(ps);
	/* Until its port has closed, a queued frame may point into a table. */
	ps_node_close_serving(ps);
	ps_node_close_shards(ps);
	ps_node_close_map(ps);
	free(ps->loops);
}

/* Building a node's loops, shards and worker on its endpoint, and taking them down again. Nothing here waits. */
#include "node/node.h"

#include "cluster/message.h"
#include "transport/direct/direct_transport.h"
#include "transport/outbox.h"
#include "transport/stack/stack_transport.h"
#include "transport/verbs/verbs_transport.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct til_ps *ps_node_new(void)
{
	struct til_ps *ps = calloc(1, sizeof(*ps));

	if (!ps)
		return NULL;
	pthread_mutex_init(&ps->snapshots_lock, NULL);
	pthread_mutex_init(&ps->metrics_lock, NULL);
	ps->save_lock = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
	STAILQ_INIT(&ps->calls);
	for (int service = 0; service < TIL_PS_MAX_SERVICES; service++)
		STAILQ_INIT(&ps->services[service].early);
	return ps;
}

void ps_node_free(struct til_ps *ps)
{
	pthread_mutex_destroy(&ps->snapshots_lock);
	pthread_mutex_destroy(&ps->metrics_lock);
	pthread_mutex_destroy(&ps->save_lock);
	til_settings_free(ps->settings);
	free(ps);
}

uint32_t ps_node_loops_needed(const struct til_ps *ps)
{
	return ps->info->lcores ? ps->info->lcores : ps_node_has_worker(ps);
}

static void on_broken_connection(void *context, uint32_t rank, const char *why)
{
	struct til_ps *ps = ((struct ps_loop *)context)->node;
	char text[TIL_ERROR_MAX];

	snprintf(text, sizeof(text), "%s %d lost its connection to worker %u: %s",
	         ps->info->server_rank >= 0 ? "server" : "worker",
	         ps->info->server_rank >= 0 ? ps->info->server_rank : ps->info->worker_rank, rank, why);
	if (ps->info->elastic)
		ps_member_drop_worker(ps->member, rank, text);
	else
		ps_member_fail(ps->member, text, false);
}

/* Workers on other hosts share the port's receive buffer. On one host each has a link, and so a ring, of its own. */
static void choose_credits(const struct til_ps *ps, struct ps_shard_options *options)
{
	uint32_t senders = ps->info->worker_count - ps_node_has_worker(ps), depth = ps->endpoint.ring_depth;
	uint32_t total = depth ? depth : (uint32_t)(ps->endpoint.receive_bytes / PS_CREDIT_BYTES);

	options->credits = PS_MAX_CREDITS;
	if (ps->info->one_host || !total)
		return;
	options->credits = ps_credit_share(total, senders);
	options->ring_senders = senders;
	options->ring_depth = depth;
}

static int add_shard(struct til_ps *ps, uint32_t index)
{
	const struct ps_membership *info = ps->info;
	struct ps_loop *loop = &ps->loops[index];
	struct ps_shard_options options = {
	        .index = ps_shard_at(ps->first_map, info->host, index),
	        .count = ps->first_map->count,
	        .worker_count = info->worker_count,
	        .worker_capacity = info->worker_capacity,
	        .reader_capacity = info->reader_capacity,
	        .read_only = ps->options.serves_checkpoints,
	        .numa_node = loop->lcore ? til_lcore_numa_node(loop->lcore) : -1,
	        .slow_ns = ps_setting_ns(ps->settings, "slow-warning"),
	        .message_max = PS_MAX_MESSAGE_BYTES,
	        .context = loop,
	        .broken = on_broken_connection,
	        .called = index == 0 && info->server_rank >= 0 ? ps_node_take_call : NULL,
	};
	struct ps_acceptor acceptor;
	int status;

	memcpy(options.token, info->token, sizeof(options.token));
	choose_credits(ps, &options);
	status = ps_shard_create(&options, &loop->shard);
	if (status)
		return status;
	acceptor = ps_shard_acceptor(loop->shard);
	status = ps_stack_transport_listen(loop->network, ps_service(index, info->lcores), &acceptor);
	if (!status && index == 0 && ps_node_has_worker(ps))
		status = ps_direct_transport_create(&acceptor, &loop->direct);
	return status;
}

static int build_loop(struct til_ps *ps, uint32_t index)
{
	const struct ps_membership *info = ps->info;
	struct ps_loop *loop = &ps->loops[index];
	uint32_t peers = (info->lcores ? info->worker_capacity + info->reader_capacity : 0) +
	                 (ps_node_has_worker(ps) ? ps->first_map->count : 0);
	int status;

	loop->node = ps;
	if (!ps->endpoint.stack)
		return ps_verbs_transport_create(ps->settings, &loop->network);
	loop->lcore = ps->engine ? til_engine_lcore(ps->engine, index) : NULL;
	loop->stack = ps->endpoint.stack(ps, index);
	status = ps_stack_transport_create(loop->stack, 2 * (uint32_t)til_min(til_max(peers, 1), PS_MAX_WORKERS),
	                                   ps->endpoint.send_depth, &loop->network);
	return !status && info->lcores ? add_shard(ps, index) : status;
}

static int build_loops(struct til_ps *ps)
{
	uint32_t count = ps_node_loops_needed(ps);
	int status = 0;

	ps->loops = aligned_alloc(_Alignof(struct ps_loop), count * sizeof(*ps->loops));
	ps->snapshots = calloc(count, sizeof(struct ps_snapshot *));
	if (!ps->loops || !ps->snapshots)
		return til_fail(-ENOMEM, "out of memory");
	memset(ps->loops, 0, count * sizeof(*ps->loops));
	ps->loop_count = count;
	for (uint32_t index = 0; !status && index < count; index++)
		status = build_loop(ps, index);
	return status;
}

static int resolve_host(struct til_ps *ps, const struct ps_host *host, struct til_address *address)
{
	int status = ps->endpoint.reach(ps, host->endpoint_address, address);

	return status ? til_fail(status, "cannot reach %s: %s%s", host->name, ps->info->translation, til_last_error())
	              : 0;
}

static int address_shards(struct til_ps *ps, int rank, struct ps_shard_address *shards)
{
	const struct ps_host *host = &ps->hosts[rank];
	bool is_own = rank == ps->info->host;
	struct til_address peer = {0};
	int status = is_own && host->lcores == 1 ? 0 : resolve_host(ps, host, &peer);

	for (uint32_t shard = 0; shard < ps->first_map->count; shard++) {
		struct ps_place place = ps->first_map->shards[shard].primary;

		if (place.host == rank)
			shards[shard] = (struct ps_shard_address){
			        .transport = is_own && !place.lcore ? ps->loops->direct : ps->loops->network,
			        .peer = peer,
			        .service = ps_service(place.lcore, host->lcores),
			        .lcore = place.lcore,
			        .name = host->name,
			};
	}
	return status;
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
	        .shard_count = ps->first_map->count,
	        .timeout_ns = ps_setting_ns(ps->settings, "timeout"),
	        .slow_ns = ps_setting_ns(ps->settings, "slow-warning"),
	        .hosts_shard = !info->server_count,
	        .moves_device_memory = !loop->stack,
	        .segments = ps->endpoint.segments,
	        .incarnation = info->incarnation,
	        .first_step = info->restored_step,
	        .connect_hint = info->translation,
	        .context = ps,
	        .broken = on_broken_worker,
	        .held = ps_node_held,
	        .reached = ps_node_reached_step,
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

static int find_shards(struct til_ps *ps)
{
	uint32_t host_count;
	const struct ps_host *hosts = ps_member_hosts(ps->member, &host_count);
	struct ps_shard_address *shards = calloc(ps->first_map->count, sizeof(*shards));
	int status = 0;

	ps->hosts = calloc(host_count, sizeof(*ps->hosts));
	if (!shards || !ps->hosts) {
		free(shards);
		return til_fail(-ENOMEM, "out of memory");
	}
	for (uint32_t host = 0; !status && host < host_count; host++) {
		ps->hosts[host] = hosts[host];
		status = address_shards(ps, (int)host, shards);
	}
	if (!status)
		ps_worker_set_shards(ps->loops->worker, shards);
	free(shards);
	return status;
}

int ps_node_connect(struct til_ps *ps)
{
	struct ps_loop *loop = ps->loops;
	int status = find_shards(ps);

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
	int status = 0;

	ps->first_map = ps_member_first_map(ps->member);
	*events = ps_node_events(ps);
	if (ps_node_loops_needed(ps))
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
	if (loop->worker)
		ps_worker_destroy(loop->worker);
	if (loop->shard)
		ps_shard_stop(loop->shard);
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
	for (uint32_t index = 0; index < ps->loop_count; index++)
		if (ps->loops[index].shard)
			ps_shard_destroy(ps->loops[index].shard);
	free(ps->loops);
	free(ps->snapshots);
	free(ps->hosts);
}

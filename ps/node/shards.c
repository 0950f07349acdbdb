/* Making the copies of shards that a node hosts, and passing connections and news of workers on to them. */
#include "node/node.h"

#include "cluster/message.h"
#include "transport/direct/direct_transport.h"
#include "transport/outbox.h"
#include "transport/stack/stack_transport.h"
#include <stdio.h>

static void on_broken_connection(void *context, uint32_t rank, const char *why)
{
	struct til_ps *ps = ((struct ps_loop *)context)->node;
	char text[TIL_ERROR_MAX];

	/* The worker may have been sent a map that this server has missed. */
	if (ps->info->replicas > 1 && !ps_member_is_present(ps->member, TIL_PS_SCHEDULER, 0))
		return;
	snprintf(text, sizeof(text), "%s %d lost its connection to worker %u: %s",
	         ps->info->server_rank >= 0 ? "server" : "worker", ps->info->host, rank, why);
	if (ps->info->elastic)
		ps_member_drop_worker(ps->member, rank, text);
	else
		ps_member_fail(ps->member, text, false);
}

static void on_report(void *context, uint32_t shard, uint32_t epoch, enum ps_shard_report report, const char *why)
{
	ps_member_report_shard(((struct ps_loop *)context)->node->member, shard, epoch, report, why);
}

/*
 * Senders on other hosts share the port's receive buffer. On one host each has a link, and so a ring, of its own.
 * With replicas an lcore has two primaries, to which every worker sends, and two backups, which each get a log.
 */
static void choose_credits(const struct til_ps *ps, struct ps_shard_options *options)
{
	uint32_t workers = ps->info->worker_count - ps_node_has_worker(ps), depth = ps->endpoint.ring_depth;
	uint32_t senders = ps->info->replicas > 1 ? 2 * (workers + 1) : workers;
	uint32_t total = depth ? depth : (uint32_t)(ps->endpoint.receive_bytes / PS_CREDIT_BYTES);

	options->credits = PS_MAX_CREDITS;
	if (ps->info->one_host || !total)
		return;
	options->credits = ps_credit_share(total, senders);
	options->ring_senders = senders;
	options->ring_depth = depth;
}

struct ps_hosted *ps_hosted_create(struct til_ps *ps, uint32_t index, const struct ps_partition *partition,
                                   bool is_backup)
{
	const struct ps_membership *info = ps->info;
	struct ps_standby standby = ps_standby_on(partition, info->host);
	struct ps_loop *loop = &ps->loops[(is_backup ? standby.place : partition->primary).lcore % ps->loop_count];
	struct ps_shard_options options = {
	        .index = index,
	        .count = ps->shard_count,
	        .role = info->replicas < 2 ? PS_ONLY_COPY
	                : is_backup        ? PS_BACKUP
	                                   : PS_PRIMARY,
	        .epoch = is_backup ? standby.epoch : partition->primary_epoch,
	        .worker_count = info->worker_count,
	        .worker_capacity = info->worker_capacity,
	        .reader_capacity = info->reader_capacity,
	        .read_only = ps->options.serves_checkpoints,
	        .numa_node = loop->lcore ? til_lcore_numa_node(loop->lcore) : -1,
	        .slow_ns = ps_setting_ns(ps->settings, "slow-warning"),
	        .message_max = PS_MAX_MESSAGE_BYTES,
	        .context = loop,
	        .broken = on_broken_connection,
	        .called = loop == ps->loops && info->server_rank >= 0 && info->replicas < 2 ? ps_node_take_call : NULL,
	        .report = on_report,
	};
	struct ps_hosted *hosted = malloc(sizeof(*hosted));

	if (!hosted) {
		til_fail(-ENOMEM, "out of memory for a shard");
		return NULL;
	}
	*hosted = (struct ps_hosted){
	        .loop = loop,
	        .index = index,
	        .epoch = options.epoch,
	        .is_backup = is_backup,
	        .is_preparing = standby.state == PS_BACKUP_PREPARING,
	};
	memcpy(options.token, info->token, sizeof(options.token));
	choose_credits(ps, &options);
	if (!ps_shard_create(&options, &hosted->shard))
		return hosted;
	free(hosted);
	return NULL;
}

void ps_hosted_add(struct ps_hosted *hosted)
{
	struct til_ps *ps = hosted->loop->node;

	for (uint32_t rank = 0; rank < ps->info->worker_capacity + ps->info->reader_capacity; rank++) {
		const struct ps_known_peer *peer = &ps->map.peers[rank];

		if (peer->has_gone) {
			ps_shard_worker_joined(hosted->shard, rank, 0);
			ps_shard_worker_gone(hosted->shard, rank, peer->has_died);
		}
		if (peer->is_present)
			ps_shard_worker_joined(hosted->shard, rank, peer->incarnation);
	}
	TAILQ_INSERT_TAIL(&ps->map.hosted, hosted, link);
	LIST_INSERT_HEAD(&hosted->loop->shards, hosted, loop_link);
}

void ps_hosted_destroy(struct ps_hosted *hosted)
{
	ps_shard_destroy(hosted->shard);
	free(hosted);
}

struct ps_hosted *ps_node_hosted(const struct til_ps *ps, uint32_t index)
{
	struct ps_hosted *hosted;

	TAILQ_FOREACH (hosted, &ps->map.hosted, link)
		if (hosted->index == index && !hosted->is_stopped)
			break;
	return hosted;
}

void ps_node_note_presence(struct til_ps *ps, uint32_t rank, enum ps_presence presence, uint32_t incarnation)
{
	struct ps_known_peer *peer = &ps->map.peers[rank];
	struct ps_hosted *hosted;

	pthread_mutex_lock(&ps->map.lock);
	if (presence == PS_WORKER_JOINED) {
		peer->is_present = true;
		peer->incarnation = incarnation;
	} else {
		*peer = (struct ps_known_peer){.has_gone = true, .has_died = presence == PS_WORKER_DIED};
	}
	TAILQ_FOREACH (hosted, &ps->map.hosted, link) {
		til_progress_lock(hosted->loop->progress);
		if (presence == PS_WORKER_JOINED)
			ps_shard_worker_joined(hosted->shard, rank, incarnation);
		else
			ps_shard_worker_gone(hosted->shard, rank, presence == PS_WORKER_DIED);
		til_progress_wake(hosted->loop->progress, TIL_WAKE_ALL);
		til_progress_unlock(hosted->loop->progress);
	}
	pthread_mutex_unlock(&ps->map.lock);
}

/* An lcore has one service for all its copies. The shard that the hello names judges the rest of it. */
static struct ps_shard *shard_named(const struct ps_loop *loop, const void *request_data, size_t bytes)
{
	struct ps_hosted *hosted, *other = NULL;
	struct ps_hello hello = {0};

	memcpy(&hello, request_data, til_min(bytes, sizeof(hello)));
	LIST_FOREACH (hosted, &loop->shards, loop_link) {
		if (hosted->is_stopped)
			continue;
		if (hosted->index == hello.shard)
			return hosted->shard;
		other = hosted;
	}
	return other ? other->shard : NULL;
}

static int validate(void *loop, const void *request_data, size_t bytes)
{
	struct ps_shard *shard = shard_named(loop, request_data, bytes);

	return shard ? ps_shard_acceptor(shard).validate(shard, request_data, bytes)
	             : til_fail(-ENOENT, "it has no shard on that lcore");
}

static int accept_channel(void *loop, const void *request_data, struct ps_channel *channel, uint32_t sink_rkey,
                          struct ps_accepted *accepted)
{
	struct ps_shard *shard = shard_named(loop, request_data, sizeof(struct ps_hello));

	return ps_shard_acceptor(shard).accept(shard, request_data, channel, sink_rkey, accepted);
}

static int listen_on(struct til_ps *ps, uint32_t lcore)
{
	struct ps_loop *loop = &ps->loops[lcore];
	struct ps_acceptor acceptor = {loop, validate, accept_channel};
	int status = ps_stack_transport_listen(loop->network, ps_service(lcore, ps->info->lcores), &acceptor);

	if (!status && !lcore && ps_node_has_worker(ps))
		status = ps_direct_transport_create(&acceptor, &loop->direct);
	return status;
}

static int add_first_copy(struct til_ps *ps, uint32_t index, bool is_backup)
{
	static const struct ps_shard_address unknown;
	const struct ps_partition *partition = &ps->map.current->shards[index];
	struct ps_hosted *hosted = ps_hosted_create(ps, index, partition, is_backup);

	if (!hosted)
		return -ENOMEM;
	ps_hosted_add(hosted);
	/* A worker may come before the backup's address does, and must not be answered without the backup. */
	return !is_backup && ps->info->replicas > 1 ? ps_shard_lead(hosted->shard, partition, &unknown, &unknown) : 0;
}

int ps_node_open_shards(struct til_ps *ps)
{
	const struct ps_partition *shards = ps->map.current->shards;
	int status = 0;

	ps->map.peers = calloc(ps->info->worker_capacity + ps->info->reader_capacity + 1, sizeof(*ps->map.peers));
	if (!ps->map.peers)
		return til_fail(-ENOMEM, "out of memory");
	for (uint32_t index = 0; !status && index < ps->shard_count; index++)
		if (ps_is_primary(&shards[index], ps->info->host) || ps_is_backup(&shards[index], ps->info->host))
			status = add_first_copy(ps, index, ps_is_backup(&shards[index], ps->info->host));
	for (uint32_t lcore = 0; !status && lcore < ps->loop_count; lcore++)
		status = listen_on(ps, lcore);
	return status;
}

void ps_node_close_shards(struct til_ps *ps)
{
	for (struct ps_hosted *hosted = TAILQ_FIRST(&ps->map.hosted), *next; hosted; hosted = next) {
		next = TAILQ_NEXT(hosted, link);
		ps_hosted_destroy(hosted);
	}
	for (uint32_t id = 0; id < ps->map.spec_count; id++)
		free(((struct ps_table_spec **)ps->map.specs.data)[id]);
	ps_buffer_free(&ps->map.specs);
	free(ps->map.peers);
}

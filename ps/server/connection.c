/* Accepting and closing the connections of a shard's workers and readers. */
#include "server/replica/replica.h"

/* Readers send only ids. They get few credits, because they share the receive ring that was divided among workers. */
#define READER_CREDITS 16u

void ps_connection_close(struct ps_connection *connection)
{
	struct ps_shard *shard = connection->shard;

	if (connection->closed)
		return;
	connection->closed = true;
	connection->outbox.channel->ops->stop(connection->outbox.channel);
	if (connection->scheduled)
		TAILQ_REMOVE(&shard->scheduled, connection, link);
	TAILQ_INSERT_TAIL(&shard->closed, connection, link);
	connection->peer->connections[connection->urgent] = NULL;
	connection->arriving = NULL;
	if (connection->is_paused)
		shard->replica->paused_connections--;
	while (!LIST_EMPTY(&connection->exchanges))
		ps_exchange_drop(LIST_FIRST(&connection->exchanges));
}

void ps_connection_destroy(struct ps_connection *connection)
{
	assert(connection->closed && LIST_EMPTY(&connection->exchanges));
	TAILQ_REMOVE(&connection->shard->closed, connection, link);
	connection->outbox.channel->ops->destroy(connection->outbox.channel);
	ps_outbox_free(&connection->outbox);
	ps_buffer_free(&connection->carry);
	free(connection);
}

static void on_sent(void *context, void *cookie)
{
	struct ps_connection *connection = context;

	ps_outbox_acknowledge(&connection->outbox, cookie, ps_exchange_acknowledged);
	if (!TAILQ_EMPTY(&connection->outgoing))
		ps_connection_schedule(connection);
}

static void on_closed(void *context, const char *why)
{
	struct ps_connection *connection = context;

	/* Report it even if no request is open: a reply may have been lost, which the worker would never notice. */
	if (!connection->is_reader && (connection->is_used || !connection->shard->replica))
		ps_shard_note_disconnect(connection->shard, connection->rank, why);
	ps_connection_close(connection);
}

static bool is_reader(const struct ps_shard *shard, uint32_t rank)
{
	return rank >= shard->options.worker_capacity && rank < ps_shard_peer_count(shard);
}

static int validate(void *context, const void *request_data, size_t bytes)
{
	const struct ps_shard *shard = context;
	struct ps_hello hello = {0};
	uint8_t difference = 0;

	memcpy(&hello, request_data, til_min(bytes, sizeof(hello)));
	if (bytes < sizeof(hello) || hello.magic != PS_MAGIC)
		return til_fail(-EPROTO, "this is a tillite parameter server, and the request is not a worker's");
	if (hello.version != PS_PROTOCOL_VERSION)
		return til_fail(-EPROTO,
		                "the worker speaks protocol version %u and the server %u; run one release on both",
		                hello.version, PS_PROTOCOL_VERSION);
	for (size_t i = 0; i < sizeof(hello.token); i++)
		difference |= hello.token[i] ^ shard->options.token[i];
	if (difference)
		return til_fail(-EACCES, "the job token is wrong: the server belongs to another job");
	if (hello.shard != shard->options.index || (hello.is_log && !shard->replica))
		return til_fail(-ENOENT, "it does not have that copy of shard %u", hello.shard);
	if (shard->replica && ps_replica_validate(shard, &hello))
		return -ESTALE;
	if (hello.is_log)
		return 0;
	if (is_reader(shard, hello.rank) && (shard->peers[hello.rank].state != PS_PEER_PRESENT ||
	                                     hello.incarnation != shard->peers[hello.rank].incarnation))
		return til_fail(-ESTALE, "this reader was dropped from the job");
	if (hello.rank >= ps_shard_peer_count(shard) || shard->peers[hello.rank].state != PS_PEER_PRESENT)
		return til_fail(-ENOENT, "the job has no worker %u", hello.rank);
	if (hello.incarnation != shard->peers[hello.rank].incarnation)
		return til_fail(-ESTALE, "this process was dropped from the job, and another is worker %u", hello.rank);
	return hello.urgent != 0;
}

static uint16_t grant_credits(const struct ps_shard_options *options, const struct ps_channel *channel, bool urgent)
{
	if (!options->ring_depth || !channel->path_mtu)
		return (uint16_t)options->credits;

	uint32_t fitting = ps_ring_credits(options->ring_depth, options->ring_senders, channel->path_mtu, urgent);

	return (uint16_t)(fitting < options->credits ? fitting : options->credits);
}

static int accept_worker(struct ps_shard *shard, const struct ps_hello *hello, struct ps_channel *channel,
                         struct ps_accepted *accepted)
{
	static const struct ps_channel_events events = {NULL, ps_connection_on_send, on_sent, on_closed};
	static const struct ps_channel_events replicated = {NULL, ps_progress_on_send, on_sent, on_closed};
	struct ps_connection *connection = calloc(1, sizeof(*connection)), **place;

	if (!connection || ps_outbox_init(&connection->outbox, channel, shard->options.credits, &shard->spare_bundle)) {
		free(connection);
		return til_fail(-ENOMEM, "the server is out of memory");
	}
	connection->shard = shard;
	connection->peer = &shard->peers[hello->rank];
	connection->is_reader = is_reader(shard, hello->rank);
	connection->rank = connection->is_reader ? shard->options.worker_capacity : hello->rank;
	connection->urgent = hello->urgent;
	connection->serial_bytes = shard->replica ? sizeof(uint64_t) : 0;
	TAILQ_INIT(&connection->outgoing);
	place = &connection->peer->connections[connection->urgent];
	if (*place)
		ps_connection_close(*place);
	*place = connection;
	*accepted = (struct ps_accepted){shard->replica ? &replicated : &events, ps_connection_on_write, connection};
	return 0;
}

static int accept_channel(void *context, const void *request_data, struct ps_channel *channel, uint32_t sink_rkey,
                          struct ps_accepted *accepted)
{
	struct ps_shard *shard = context;
	struct ps_welcome welcome = {PS_MAGIC, PS_PROTOCOL_VERSION, 0, sink_rkey};
	struct ps_hello hello;

	memcpy(&hello, request_data, sizeof(hello));
	if (hello.is_log)
		ps_backup_accept(shard, channel, accepted);
	else if (accept_worker(shard, &hello, channel, accepted))
		return -ENOMEM;
	welcome.credits = grant_credits(&shard->options, channel, hello.urgent);
	if (is_reader(shard, hello.rank))
		welcome.credits = (uint16_t)til_min(welcome.credits, READER_CREDITS);
	memcpy(accepted->accept_data, &welcome, sizeof(welcome));
	return 0;
}

struct ps_acceptor ps_shard_acceptor(struct ps_shard *shard)
{
	return (struct ps_acceptor){shard, validate, accept_channel};
}

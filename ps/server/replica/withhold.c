/*
 * Holding replies back until they are safe, and holding workers back while the log is full.
 *
 * A reply waits until the backup has confirmed a transaction that was committed after the reply was ready. The backup
 * then has every change that the reply tells of, and had not taken over when the request came. So a primary that has
 * been replaced answers nothing. A pull may rely on the lease instead, if it need not wait for a change.
 */
#include "server/replica/replica.h"

static bool has_lease(const struct ps_shard *shard, uint64_t for_ns)
{
	uint64_t since_ns = ps_primary_confirmed(shard).committed_ns;

	return since_ns && shard->now_ns + for_ns < since_ns + PS_LEASE_NS;
}

/* A pull of an async table may see a push that is not confirmed. If the primary dies, that push is sent again. */
static bool may_use_lease(const struct ps_exchange *exchange)
{
	const struct ps_shard *shard = exchange->connection->shard;
	const struct ps_table *table = ps_shard_table(shard, exchange->header.target);

	if (exchange->body.progress || !has_lease(shard, 0))
		return false;
	return (table && table->options.consistency == TIL_PS_ASYNC) || ps_primary_is_settled(shard);
}

static void enqueue(struct ps_exchange *exchange, struct ps_exchange_list *queue, uint64_t number)
{
	struct ps_withheld *withheld = &exchange->withheld;

	withheld->queue = queue;
	withheld->number = number;
	withheld->ready = withheld->latest_ready;
	withheld->has_more = false;
	TAILQ_INSERT_TAIL(queue, exchange, withheld.link);
}

static void await_commit(struct ps_exchange *exchange)
{
	struct ps_shard *shard = exchange->connection->shard;

	enqueue(exchange, &shard->replica->awaiting_commit, ps_log_begin(shard->log));
}

void ps_withhold(struct ps_exchange *exchange, uint64_t ready)
{
	struct ps_replica *replica = exchange->connection->shard->replica;

	exchange->withheld.latest_ready = ready;
	/* It keeps its place, so that a reply which keeps growing is sent as it grows. */
	if (exchange->reply.is_withheld)
		exchange->withheld.has_more = true;
	else if (may_use_lease(exchange))
		enqueue(exchange, &replica->awaiting_clock, replica->passes);
	else
		await_commit(exchange);
	exchange->reply.is_withheld = true;
}

void ps_withheld_drop(struct ps_exchange *exchange)
{
	TAILQ_REMOVE(exchange->withheld.queue, exchange, withheld.link);
}

static void release(struct ps_exchange *exchange)
{
	const struct ps_withheld *withheld = &exchange->withheld;
	bool withholds = exchange->connection->shard->withholds;
	uint64_t ready = withholds ? withheld->ready : withheld->latest_ready;

	ps_withheld_drop(exchange);
	exchange->reply.is_withheld = withholds && withheld->has_more;
	if (exchange->reply.is_withheld)
		await_commit(exchange);
	ps_exchange_allow(exchange, ready);
}

/*
 * A pass reads the clock before it receives, and the process may be stopped in between. So the lease is tested in the
 * pass after the one in which the request came.
 */
static unsigned release_by_lease(struct ps_shard *shard)
{
	struct ps_replica *replica = shard->replica;
	struct ps_exchange *exchange;

	if (TAILQ_EMPTY(&replica->awaiting_clock))
		return 0;
	while ((exchange = TAILQ_FIRST(&replica->awaiting_clock)) &&
	       (!shard->withholds || exchange->withheld.number < replica->passes)) {
		if (!shard->withholds || has_lease(shard, 0)) {
			release(exchange);
		} else {
			ps_withheld_drop(exchange);
			await_commit(exchange);
		}
	}
	/* Renew it in good time, so that steady pulls never wait for the backup. */
	if (shard->withholds && !has_lease(shard, PS_LEASE_NS / 2) && ps_primary_is_settled(shard))
		ps_log_begin(shard->log);
	return 1;
}

unsigned ps_withheld_release(struct ps_shard *shard)
{
	struct ps_replica *replica = shard->replica;
	unsigned work = release_by_lease(shard);
	struct ps_exchange *exchange;

	for (; (exchange = TAILQ_FIRST(&replica->awaiting_commit)) &&
	       (!shard->withholds || exchange->withheld.number <= ps_primary_confirmed(shard).number);
	     work++)
		release(exchange);
	replica->passes++;
	return work;
}

/* A sink never refuses, and its ACK returns the worker's credits. So only a message can make a worker wait. */
static bool tell_pause(struct ps_connection *connection, bool pauses)
{
	struct ps_header header = {PS_MAGIC, PS_OP_PAUSE, .request = UINT32_MAX, .count = pauses};

	if (!ps_outbox_has_credit(&connection->outbox) ||
	    ps_outbox_send(&connection->outbox, &header, sizeof(header), NULL, 0, true, NULL) < 0)
		return false;
	connection->shard->replica->paused_connections += (uint32_t)(pauses - connection->is_paused);
	connection->is_paused = pauses;
	return true;
}

/* To repeat whether it is paused changes nothing for the worker, but needs an ACK. */
bool ps_shard_probe_use(struct ps_shard *shard)
{
	bool is_in_use = shard->replica->receiver.has_news;

	shard->replica->receiver.has_news = false;
	for (uint32_t rank = 0; rank < ps_shard_peer_count(shard); rank++) {
		for (int urgent = 0; urgent < 2; urgent++) {
			struct ps_connection *connection = shard->peers[rank].connections[urgent];

			if (connection && TAILQ_EMPTY(&connection->outgoing))
				tell_pause(connection, connection->is_paused);
			is_in_use |= connection != NULL;
		}
	}
	return is_in_use;
}

void ps_connection_pause(struct ps_connection *connection)
{
	if (!connection->is_paused)
		tell_pause(connection, true);
}

unsigned ps_connections_resume(struct ps_shard *shard)
{
	unsigned work = 0;

	for (uint32_t rank = 0; rank < shard->options.worker_capacity; rank++) {
		for (int urgent = 0; urgent < 2; urgent++) {
			struct ps_connection *connection = shard->peers[rank].connections[urgent];

			if (!connection || !connection->is_paused || (shard->log && ps_primary_holds_back(connection)))
				continue;
			/* Without credit it is tried again when an ACK comes. */
			if (ps_outbox_has_credit(&connection->outbox))
				work += 1 + tell_pause(connection, false);
		}
	}
	return work;
}

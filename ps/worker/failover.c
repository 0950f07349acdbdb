/*
 * Following a shard to its new primary, in a job with replicas. The worker sends every unanswered subrequest again,
 * whole and in the order of their serial numbers. The shard skips what it has applied (ps/server/replica/resume.c).
 *
 * A connection that has carried requests is never made again to the same primary. The worker reports it, and the
 * scheduler either moves the shard or ends the job.
 */
#include "worker/state.h"

static uint32_t shard_of(const struct ps_worker_conn *conn)
{
	return (uint32_t)(conn->shard - conn->worker->shards);
}

void ps_failover_number(struct ps_subrequest *sub)
{
	sub->serial = ++sub->conn->worker->serials;
	sub->rx.is_kept = sub->header.op == PS_OP_COLLECTIVE || sub->header.op == PS_OP_TAKE;
	ps_subrequest_add_extension(sub, &sub->serial, sizeof(sub->serial));
}

/* Without memory it is left out. The shard then keeps the answer until the subrequest's next change there. */
static void queue_forget(struct ps_worker_conn *conn, uint32_t id, uint64_t serial)
{
	if (ps_buffer_reserve(&conn->forgets, (conn->forget_count + 1) * sizeof(struct ps_forget_message)))
		return;
	((struct ps_forget_message *)conn->forgets.data)[conn->forget_count++] =
	        (struct ps_forget_message){{PS_MAGIC, PS_OP_FORGET, .request = id}, serial};
	ps_worker_conn_schedule(conn);
}

void ps_failover_forget(const struct ps_subrequest *sub)
{
	queue_forget(sub->conn, sub->id, sub->serial);
}

void ps_failover_send_forgets(struct ps_worker_conn *conn)
{
	const struct ps_forget_message *messages = conn->forgets.data;

	for (; conn->forget_count && ps_outbox_has_credit(&conn->outbox); conn->forget_count--) {
		if (ps_outbox_send(&conn->outbox, &messages[conn->forget_count - 1], sizeof(*messages), NULL, 0, false,
		                   NULL)) {
			ps_worker_conn_schedule(conn);
			return;
		}
	}
}

bool ps_worker_take_leave(struct ps_worker *worker)
{
	static const struct ps_forget_message notice = {{PS_MAGIC, PS_OP_LEAVE, .request = UINT32_MAX}};
	bool is_done = true;

	for (uint32_t i = 0; i < 2 * worker->options.shard_count; i++) {
		struct ps_worker_conn *conn = &worker->conns[i];

		if (conn->connected && !conn->has_left && TAILQ_EMPTY(&conn->outgoing) &&
		    ps_outbox_has_credit(&conn->outbox))
			conn->has_left = !ps_outbox_send(&conn->outbox, &notice, sizeof(notice), NULL, 0, false, NULL);
		is_done &= !conn->connected;
	}
	return is_done;
}

static void hang_up(struct ps_worker_conn *conn)
{
	if (conn->channel)
		conn->channel->ops->destroy(conn->channel);
	conn->channel = NULL;
	ps_outbox_free(&conn->outbox);
	conn->arriving = NULL;
	conn->connected = conn->is_dialling = false;
}

void ps_failover_dial(struct ps_worker_conn *conn)
{
	hang_up(conn);
	conn->worker->next_deadline_ns = 0;
	if (!conn->shard->transport)
		ps_redial_note_failure(conn->redial, "its address cannot be reached");
	else if (ps_worker_conn_dial(conn))
		ps_redial_note_failure(conn->redial, til_last_error());
}

/* A new primary refuses until it has the new map, and has waited out the old one's lease. */
static uint64_t tend(struct ps_worker_conn *conn, uint64_t now_ns)
{
	const struct ps_worker_options *options = &conn->worker->options;
	struct ps_redial *redial = conn->redial;
	bool may_dial = !conn->is_dialling && !conn->outbox.entries && conn->shard->transport;

	ps_redial_stamp(redial, now_ns);
	/* An idle connection also closes when the job ends. */
	if (ps_redial_must_report(redial, now_ns, conn->is_dialling) &&
	    (!TAILQ_EMPTY(&conn->worker->running) || conn->is_awaited))
		options->unreachable(options->context, shard_of(conn), conn->shard->epoch, redial->why);
	if (may_dial && now_ns >= redial->dial_ns) {
		ps_failover_dial(conn);
		ps_redial_stamp(redial, now_ns);
	}
	return may_dial && !conn->is_dialling ? til_min(redial->dial_ns, redial->report_ns) : redial->report_ns;
}

/* While a request is slow, every connection is probed: the shard that it waits for may itself wait for another. */
static void probe(struct ps_worker *worker, uint64_t now_ns)
{
	const struct til_ps_request *oldest = TAILQ_FIRST(&worker->running);

	worker->probe_ns = now_ns + PS_PROBE_NS;
	if (!oldest || now_ns < oldest->started_ns + PS_PROBE_NS)
		return;
	/* No request has the serial number 0. */
	for (uint32_t i = 0; i < 2 * worker->options.shard_count; i++)
		if (worker->conns[i].connected && !worker->conns[i].forget_count)
			queue_forget(&worker->conns[i], PS_SUBREQUEST_INDEX_MASK, 0);
}

uint64_t ps_failover_tend(struct ps_worker *worker, uint64_t now_ns)
{
	if (now_ns >= worker->probe_ns && !worker->failed)
		probe(worker, now_ns);

	uint64_t next_ns = worker->failed ? TIL_NEVER : worker->probe_ns;

	for (uint32_t i = 0; !worker->failed && i < 2 * worker->options.shard_count; i++)
		if (worker->conns[i].is_wanted && !worker->conns[i].connected)
			next_ns = til_min(next_ns, tend(&worker->conns[i], now_ns));
	return next_ns;
}

static bool changes_table(const struct ps_header *header)
{
	if (header->op == PS_OP_DENSE || header->op == PS_OP_ROWS)
		return header->flags & (PS_FLAG_PUSH | PS_FLAG_SET);
	return header->op == PS_OP_DELETE || header->op == PS_OP_IMPORT || header->op == PS_OP_RATE;
}

/* The caller has its memory back, so the body cannot be sent again. */
static void drop_cancelled(struct ps_subrequest *sub)
{
	if (!sub->rx.answered && changes_table(&sub->header))
		ps_worker_report_fatal(sub->conn->worker,
		                       "%s gave up on a change to a table, and then shard %u lost its primary, so "
		                       "only part of that change may have been applied",
		                       sub->conn->worker->name, shard_of(sub->conn));
	ps_subrequest_free(sub);
}

static void rewind_subrequest(struct ps_subrequest *sub)
{
	const struct til_ps_request *request = sub->request;
	uint64_t now_ns = request->worker->now_ns;

	sub->tx = (struct ps_send_state){.header_bytes = sub->tx.header_bytes,
	                                 .was_sent = sub->tx.was_sent || sub->tx.header_sent,
	                                 .queued = true};
	sub->rx = (struct ps_receive_state){sub->rx.result_bytes, .windowed = sub->rx.windowed,
	                                    .is_kept = sub->rx.is_kept};
	if (sub->header.op == PS_OP_TAKE && request->started_ns)
		sub->header.count = request->timeout_ns -
		                    til_min(request->timeout_ns, now_ns - til_min(now_ns, request->started_ns));
	TAILQ_INSERT_TAIL(&sub->conn->outgoing, sub, outgoing);
}

static int compare_serials(const void *left, const void *right)
{
	uint64_t one = (*(struct ps_subrequest *const *)left)->serial;
	uint64_t other = (*(struct ps_subrequest *const *)right)->serial;

	return (one > other) - (one < other);
}

/* @subs has room for all the worker's subrequests. */
static void start_over(struct ps_worker_conn *conn, struct ps_subrequest **subs)
{
	struct ps_subrequest *const *all = conn->worker->subrequests.data;
	size_t count = 0;

	if (conn->channel)
		conn->channel->ops->stop(conn->channel);
	for (uint32_t index = 0; index < conn->worker->subrequest_count; index++) {
		if (all[index]->conn != conn)
			continue;
		ps_subrequest_close_window(all[index], false);
		all[index]->tx.unacknowledged = 0;
		all[index]->tx.queued = false;
		subs[count++] = all[index];
	}
	TAILQ_INIT(&conn->outgoing);
	*conn->redial = (struct ps_redial){0};
	ps_failover_dial(conn);
	qsort(subs, count, sizeof(struct ps_subrequest *), compare_serials);
	for (size_t i = 0; i < count; i++)
		if (subs[i]->request && !subs[i]->rx.answered)
			rewind_subrequest(subs[i]);
	/* These come last, because a request that ends may start another. */
	for (size_t i = 0; i < count; i++) {
		if (subs[i]->request)
			ps_subrequest_try_finish(subs[i]);
		else
			drop_cancelled(subs[i]);
	}
}

void ps_worker_move_shard(struct ps_worker *worker, uint32_t shard, const struct ps_shard_address *address)
{
	struct ps_shard_address *known = &worker->shards[shard];

	if (worker->failed || (address->epoch == known->epoch && (known->transport || !address->transport)))
		return;
	*known = *address;
	for (int urgent = 0; urgent < 2; urgent++) {
		struct ps_worker_conn *conn = &worker->conns[2 * shard + urgent];

		if (!conn->is_wanted)
			continue;

		struct ps_subrequest **subs = malloc((worker->subrequest_count + 1) * sizeof(struct ps_subrequest *));

		if (!subs)
			ps_worker_report_fatal(worker, "%s has no memory to follow shard %u to %s", worker->name, shard,
			                       known->name);
		else
			start_over(conn, subs);
		free(subs);
	}
}

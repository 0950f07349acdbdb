/* A connection to a shard: opening it, and sending subrequests on it in order. */
#include "worker/state.h"

#include <string.h>

void ps_worker_conn_schedule(struct ps_worker_conn *conn)
{
	if (!conn->scheduled)
		TAILQ_INSERT_TAIL(&conn->worker->scheduled, conn, link);
	conn->scheduled = true;
}

static void report_closed(const struct ps_worker_conn *conn)
{
	const char *hint = conn->outbox.entries ? NULL : conn->worker->options.connect_hint;

	ps_worker_report_fatal(conn->worker, "%s %s %s: %s%s", conn->worker->name,
	                       conn->outbox.entries ? "lost its connection to" : "cannot connect to", conn->shard->name,
	                       hint ? hint : "", conn->closed_why ? conn->closed_why : "it is closed");
}

static void on_closed(void *context, const char *why)
{
	struct ps_worker_conn *conn = context;
	bool was_idle = conn->connected && (!conn->subrequests || !conn->worker->running_count);

	conn->connected = conn->is_dialling = false;
	if (conn->redial) {
		ps_redial_note_failure(conn->redial, why);
		conn->worker->next_deadline_ns = 0;
		return;
	}
	conn->closed_why = strdup(why);
	/* An idle connection also closes when the job ends, so it is an error only once a request needs it. */
	if (!was_idle)
		report_closed(conn);
}

static void on_connected(void *context, const void *accept_data, size_t bytes)
{
	struct ps_worker_conn *conn = context;
	struct ps_welcome welcome = {0};

	memcpy(&welcome, accept_data, til_min(bytes, sizeof(welcome)));
	if (welcome.magic != PS_MAGIC || welcome.version != PS_PROTOCOL_VERSION) {
		on_closed(conn, "it does not speak this release's protocol version");
	} else if (ps_outbox_init(&conn->outbox, conn->channel, welcome.credits, &conn->worker->spare_bundle)) {
		on_closed(conn, til_last_error());
	} else {
		conn->sink_rkey = welcome.sink_rkey;
		conn->credits = (uint16_t)conn->outbox.credits;
		conn->connected = true;
		conn->worker->connecting -= conn->is_awaited;
		conn->is_awaited = conn->is_dialling = false;
		if (conn->redial)
			conn->redial->since_ns = 0;
		if (!TAILQ_EMPTY(&conn->outgoing) || conn->forget_count)
			ps_worker_conn_schedule(conn);
	}
}

static void acknowledged(void *owner)
{
	struct ps_subrequest *sub = owner;

	assert(sub->tx.unacknowledged);
	sub->tx.unacknowledged--;
	ps_subrequest_try_finish(sub);
}

static void on_sent(void *context, void *cookie)
{
	struct ps_worker_conn *conn = context;

	ps_outbox_acknowledge(&conn->outbox, cookie, acknowledged);
	if (!TAILQ_EMPTY(&conn->outgoing) || conn->forget_count)
		ps_worker_conn_schedule(conn);
}

void ps_worker_conn_pause(struct ps_worker_conn *conn, bool pauses)
{
	conn->outbox.credits = pauses ? 0 : conn->credits;
	ps_worker_conn_schedule(conn);
}

int ps_worker_conn_dial(struct ps_worker_conn *conn)
{
	static const struct ps_channel_events events = {on_connected, ps_worker_conn_receive, on_sent, on_closed};
	const struct ps_shard_address *shard = conn->shard;
	bool urgent = (conn - conn->worker->conns) % 2;
	struct ps_hello hello = {PS_MAGIC,
	                         PS_PROTOCOL_VERSION,
	                         urgent,
	                         .rank = conn->worker->options.rank,
	                         .incarnation = conn->worker->options.incarnation,
	                         .shard = (uint32_t)(shard - conn->worker->shards),
	                         .epoch = shard->epoch};
	struct ps_connect how = {
	        .peer = shard->peer,
	        .service = shard->service,
	        .peer_lcore = shard->lcore,
	        .urgent = urgent,
	        .request_data = &hello,
	        .request_bytes = sizeof(hello),
	        .timeout_ns = conn->is_awaited ? conn->worker->connect_timeout_ns : PS_REDIAL_TIMEOUT_NS,
	        .events = &events,
	        .context = conn,
	};
	int status;

	memcpy(hello.token, conn->worker->options.token, sizeof(hello.token));
	status = shard->transport->ops->connect(shard->transport, &how, &conn->channel);
	if (status)
		return til_fail(status, "cannot connect to %s: %s", shard->name, til_last_error());
	conn->is_dialling = true;
	return 0;
}

/* A window may hold a bounce buffer or pinned pages, so it is opened only just before the request is sent. */
static int open_window(struct ps_subrequest *sub)
{
	struct ps_channel *channel = sub->conn->channel;
	int status = channel->ops->open_window(channel, sub->result, sub->rx.result_bytes, &sub->window);
	struct ps_window_extension extension = {sub->window.address, sub->window.rkey};

	if (status && status != -EAGAIN)
		ps_worker_report_fatal(sub->conn->worker, "%s cannot take an answer: %s", sub->conn->worker->name,
		                       til_last_error());
	sub->rx.window_open = !status;
	memcpy(sub->header_and_extensions + sizeof(sub->header), &extension, sizeof(extension));
	return status;
}

__attribute__((always_inline)) static inline int send_header(struct ps_subrequest *sub)
{
	struct til_ps_part body = sub->header.bytes ? ps_parts_at(sub->body, 0) : (struct til_ps_part){0};
	int lent;

	if (sub->rx.windowed && !sub->rx.window_open && open_window(sub))
		return -EAGAIN;
	if (body.bytes != sub->header.bytes || body.bytes > PS_SEND_MAX - sub->tx.header_bytes ||
	    ps_worker_is_device_memory(sub->conn->worker, body.data, body.bytes)) {
		sub->header.flags |= PS_FLAG_STREAMED;
		body.bytes = 0;
	}
	lent = ps_outbox_send(&sub->conn->outbox, &sub->header, sub->tx.header_bytes, body.data, (uint32_t)body.bytes,
	                      true, sub);
	if (lent >= 0) {
		sub->tx.header_sent = true;
		sub->tx.body_sent = body.bytes;
	}
	return lent;
}

static int write_body(struct ps_subrequest *sub)
{
	struct ps_worker_conn *conn = sub->conn;
	struct til_ps_part next = ps_parts_at(sub->body, sub->tx.body_sent);
	uint32_t bytes = (uint32_t)til_min(next.bytes, conn->outbox.write_max);
	int lent = ps_outbox_write(&conn->outbox, next.data, bytes, sub->tx.body_sent, conn->sink_rkey, sub);

	if (lent >= 0)
		sub->tx.body_sent += bytes;
	return lent;
}

static inline unsigned send_queued(struct ps_worker_conn *conn)
{
	struct ps_subrequest *sub;
	unsigned count = 0;

	while ((sub = TAILQ_FIRST(&conn->outgoing)) && ps_outbox_has_credit(&conn->outbox)) {
		int lent = sub->tx.header_sent ? write_body(sub) : send_header(sub);

		if (lent < 0) {
			ps_worker_conn_schedule(conn);
			break;
		}
		count++;
		sub->tx.unacknowledged += (uint32_t)lent;
		if (sub->tx.body_sent == sub->header.bytes) {
			sub->tx.queued = false;
			TAILQ_REMOVE(&conn->outgoing, sub, outgoing);
		}
	}
	return count;
}

unsigned ps_worker_conn_transmit(struct ps_worker_conn *conn)
{
	unsigned count;

	if (!conn->connected)
		return 0;
	if (conn->forget_count)
		ps_failover_send_forgets(conn);
	if (conn->subrequests >= PS_DEEP_PIPELINE)
		ps_outbox_cork(&conn->outbox);
	count = send_queued(conn);
	if (ps_outbox_uncork(&conn->outbox))
		ps_worker_conn_schedule(conn);
	return count;
}

/* Most subrequests leave whole and at once, and never enter the queue. */
void ps_subrequest_send(struct ps_subrequest *sub)
{
	struct ps_worker_conn *conn = sub->conn;
	bool is_first = conn->connected && TAILQ_EMPTY(&conn->outgoing);

	assert(!sub->tx.queued && !sub->tx.header_sent);
	if (conn->redial)
		ps_failover_number(sub);
	if (is_first && conn->subrequests >= PS_DEEP_PIPELINE && !conn->outbox.corked) {
		ps_outbox_cork(&conn->outbox);
		ps_worker_conn_schedule(conn);
	}
	if (is_first && ps_outbox_has_credit(&conn->outbox)) {
		int lent = send_header(sub);

		sub->tx.unacknowledged = lent > 0;
		if (lent >= 0 && sub->tx.body_sent == sub->header.bytes)
			return;
	}
	sub->tx.queued = true;
	TAILQ_INSERT_TAIL(&conn->outgoing, sub, outgoing);
	if (!conn->connected && !conn->redial)
		report_closed(conn);
	else if (is_first)
		send_queued(conn);
}

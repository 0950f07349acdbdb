/* A connection to a shard: making it, and sending legs on it in order. */
#include "worker/state.h"

#include <string.h>

static void schedule(struct ps_route *route)
{
	if (!route->scheduled)
		TAILQ_INSERT_TAIL(&route->worker->scheduled, route, link);
	route->scheduled = true;
}

static void report_closed(const struct ps_route *route)
{
	ps_worker_break(route->worker, "worker %u %s %s: %s", route->worker->options.rank,
	                route->outbox.entries ? "lost its connection to" : "cannot connect to", route->shard->name,
	                route->closed_why ? route->closed_why : "it is closed");
}

static void on_closed(void *context, const char *why)
{
	struct ps_route *route = context;
	bool was_idle = route->connected && !route->legs;

	route->connected = false;
	route->closed_why = strdup(why);
	/* An idle connection also closes when the job ends, so it is an error only once a request needs it. */
	if (!was_idle)
		report_closed(route);
}

static void on_connected(void *context, const void *accept_data, size_t bytes)
{
	struct ps_route *route = context;
	struct ps_welcome welcome = {0};

	memcpy(&welcome, accept_data, til_min(bytes, sizeof(welcome)));
	if (welcome.magic != PS_MAGIC || welcome.version != PS_PROTOCOL_VERSION) {
		on_closed(route, "it does not speak this release's protocol version");
	} else if (ps_outbox_init(&route->outbox, route->channel, welcome.credits, &route->worker->spare_bundle)) {
		on_closed(route, til_last_error());
	} else {
		route->sink_rkey = welcome.sink_rkey;
		route->connected = true;
		route->worker->connecting--;
	}
}

static void acknowledged(void *owner)
{
	struct ps_leg *leg = owner;

	leg->tx.unacknowledged--;
	ps_leg_settle(leg);
}

static void on_sent(void *context, void *cookie)
{
	struct ps_route *route = context;

	ps_outbox_settle(&route->outbox, cookie, acknowledged);
	if (!TAILQ_EMPTY(&route->outgoing))
		schedule(route);
}

int ps_route_connect(struct ps_route *route, bool urgent, uint64_t timeout_ns)
{
	static const struct ps_channel_events events = {on_connected, ps_route_receive, on_sent, on_closed};
	const struct ps_shard_address *shard = route->shard;
	struct ps_hello hello = {PS_MAGIC, PS_PROTOCOL_VERSION, urgent, .rank = route->worker->options.rank};
	struct ps_connect how = {
	        .peer = shard->peer,
	        .service = shard->service,
	        .peer_lcore = shard->lcore,
	        .urgent = urgent,
	        .request_data = &hello,
	        .request_bytes = sizeof(hello),
	        .timeout_ns = timeout_ns,
	        .events = &events,
	        .context = route,
	};
	int status;

	memcpy(hello.token, route->worker->options.token, sizeof(hello.token));
	status = shard->transport->ops->connect(shard->transport, &how, &route->channel);
	if (status)
		return til_fail(status, "cannot connect to %s: %s", shard->name, til_last_error());
	route->worker->connecting++;
	return 0;
}

/* A window is opened only now, as one may hold a bounce buffer or pinned pages. */
static int open_window(struct ps_leg *leg)
{
	struct ps_channel *channel = leg->route->channel;
	int status = channel->ops->open_window(channel, leg->result, leg->rx.result_bytes, &leg->window);
	struct ps_window_extension extension = {leg->window.address, leg->window.rkey};

	if (status && status != -EAGAIN)
		ps_worker_break(leg->route->worker, "worker %u cannot take an answer: %s",
		                leg->route->worker->options.rank, til_last_error());
	leg->rx.window_open = !status;
	memcpy(leg->head_and_extensions + sizeof(leg->head), &extension, sizeof(extension));
	return status;
}

static int send_head(struct ps_leg *leg)
{
	struct til_ps_part body = leg->head.bytes ? ps_parts_at(leg->body, 0) : (struct til_ps_part){0};
	int lent;

	if (leg->rx.windowed && !leg->rx.window_open && open_window(leg))
		return -EAGAIN;
	if (body.bytes != leg->head.bytes || body.bytes > PS_SEND_MAX - leg->tx.head_bytes ||
	    ps_worker_is_device_memory(leg->route->worker, body.data, body.bytes)) {
		leg->head.flags |= PS_FLAG_STREAMED;
		body.bytes = 0;
	}
	lent = ps_outbox_send(&leg->route->outbox, &leg->head, leg->tx.head_bytes, body.data, (uint32_t)body.bytes,
	                      true, leg);
	if (lent >= 0) {
		leg->tx.head_sent = true;
		leg->tx.body_sent = body.bytes;
	}
	return lent;
}

static int write_body(struct ps_leg *leg)
{
	struct ps_route *route = leg->route;
	struct til_ps_part next = ps_parts_at(leg->body, leg->tx.body_sent);
	uint32_t bytes = (uint32_t)til_min(next.bytes, route->outbox.write_max);
	int lent = ps_outbox_write(&route->outbox, next.data, bytes, leg->tx.body_sent, route->sink_rkey, leg);

	if (lent >= 0)
		leg->tx.body_sent += bytes;
	return lent;
}

static inline unsigned send_legs(struct ps_route *route)
{
	struct ps_leg *leg;
	unsigned count = 0;

	while ((leg = TAILQ_FIRST(&route->outgoing)) && ps_outbox_has_credit(&route->outbox)) {
		int lent = leg->tx.head_sent ? write_body(leg) : send_head(leg);

		if (lent < 0) {
			schedule(route);
			break;
		}
		count++;
		leg->tx.unacknowledged += (uint32_t)lent;
		if (leg->tx.body_sent == leg->head.bytes) {
			leg->tx.queued = false;
			TAILQ_REMOVE(&route->outgoing, leg, outgoing);
		}
	}
	return count;
}

unsigned ps_route_pump(struct ps_route *route)
{
	unsigned count;

	if (!route->connected)
		return 0;
	if (route->legs >= PS_DEEP_PIPELINE)
		ps_outbox_cork(&route->outbox);
	count = send_legs(route);
	if (ps_outbox_uncork(&route->outbox))
		schedule(route);
	return count;
}

void ps_route_launch(struct ps_leg *leg)
{
	struct ps_route *route = leg->route;

	leg->tx.queued = true;
	TAILQ_INSERT_TAIL(&route->outgoing, leg, outgoing);
	if (!route->connected) {
		report_closed(route);
	} else if (TAILQ_FIRST(&route->outgoing) == leg) {
		if (route->legs >= PS_DEEP_PIPELINE && !route->outbox.corked) {
			ps_outbox_cork(&route->outbox);
			schedule(route);
		}
		send_legs(route);
	}
}

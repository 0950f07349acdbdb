#include "transport/direct/direct_transport.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

enum {
	QUEUE_DEPTH = 64
};

struct operation {
	bool is_write;
	uint32_t copied_bytes;
	uint32_t lent_bytes;
	const void *lent;
	uint64_t address;
	void *cookie;
	/* Large enough for an error reply, whose text must arrive in one piece. */
	uint8_t copied[PS_HEADER_MAX + TIL_ERROR_MAX];
};

struct end {
	struct ps_channel base;
	struct pair *pair;
	struct end *peer;
	const struct ps_channel_events *events;
	til_sink_fn *written; /* NULL on the worker's end, whose windows are plain memory. */
	void *context;
	bool stopped;
	bool destroyed;
	uint32_t oldest;
	uint32_t next;
	struct operation queue[QUEUE_DEPTH];
};

struct pair {
	LIST_ENTRY(pair) link;
	struct end active;
	struct end passive;
	struct ps_accepted accepted;
	bool announced;
};

struct direct_transport {
	struct ps_transport base;
	struct ps_acceptor acceptor;
	LIST_HEAD(, pair) pairs;
};

static struct operation *enqueue(struct end *end, bool is_write, const void *lent, uint32_t lent_bytes, void *cookie)
{
	struct operation *operation = &end->queue[end->next % QUEUE_DEPTH];

	if (end->next - end->oldest == QUEUE_DEPTH)
		return NULL;
	end->next++;
	operation->is_write = is_write;
	operation->copied_bytes = 0;
	operation->lent = lent;
	operation->lent_bytes = lent_bytes;
	operation->cookie = cookie;
	return operation;
}

static int end_send(struct ps_channel *base, const void *header, uint32_t header_bytes, const void *body,
                    uint32_t body_bytes, void *cookie)
{
	struct operation *operation = enqueue((struct end *)base, false, body, body_bytes, cookie);

	if (!operation)
		return -EAGAIN;
	memcpy(operation->copied, header, header_bytes);
	operation->copied_bytes = header_bytes;
	if (body_bytes && header_bytes + body_bytes <= sizeof(operation->copied)) {
		memcpy(operation->copied + header_bytes, body, body_bytes);
		operation->copied_bytes += body_bytes;
		operation->lent_bytes = 0;
	}
	return 0;
}

static int end_write(struct ps_channel *base, const void *data, uint32_t bytes, uint64_t address, uint32_t rkey,
                     void *cookie)
{
	struct operation *operation = enqueue((struct end *)base, true, data, bytes, cookie);

	(void)rkey;
	if (!operation)
		return -EAGAIN;
	operation->address = address;
	return 0;
}

static int end_open_window(struct ps_channel *base, void *data, uint64_t bytes, struct ps_window *window)
{
	(void)base;
	(void)bytes;
	*window = (struct ps_window){.address = (uintptr_t)data, .handle = data};
	return 0;
}

static void end_close_window(struct ps_channel *base, struct ps_window *window, bool filled)
{
	(void)base;
	(void)window;
	(void)filled;
}

static void end_stop(struct ps_channel *base)
{
	((struct end *)base)->stopped = true;
}

static void end_destroy(struct ps_channel *base)
{
	struct end *end = (struct end *)base;

	end->stopped = end->destroyed = true;
	if (end->peer->destroyed) {
		LIST_REMOVE(end->pair, link);
		free(end->pair);
	}
}

static void deliver(const struct operation *operation, struct end *to)
{
	struct til_payload lent = {operation->lent, operation->lent_bytes, TIL_PAYLOAD_LAST, operation->address};
	struct til_payload copied = {operation->copied, operation->copied_bytes, TIL_PAYLOAD_FIRST};

	if (operation->is_write && to->written) {
		to->written(to->context, &lent);
	} else if (operation->is_write) {
		if (operation->address != (uintptr_t)lent.data)
			memcpy((void *)(uintptr_t)operation->address, lent.data, lent.length);
	} else {
		copied.flags |= lent.length ? 0 : TIL_PAYLOAD_LAST;
		to->events->received(to->context, &copied);
		if (lent.length && !to->stopped)
			to->events->received(to->context, &lent);
	}
}

/* Deliver queued operations. It stops after one WRITE, so that a large transfer does not starve the loop's ports. */
static unsigned drain(struct end *end)
{
	unsigned count = 0;

	if (end->stopped)
		return 0;
	if (end->peer->stopped) {
		end->stopped = true;
		end->events->closed(end->context, "the other end, in this process, closed the connection");
		return 1;
	}
	for (bool more = true; more && end->oldest != end->next && !end->stopped && !end->peer->stopped; count++) {
		const struct operation *operation = &end->queue[end->oldest % QUEUE_DEPTH];
		void *cookie = operation->cookie;

		more = !operation->is_write && count < QUEUE_DEPTH;
		deliver(operation, end->peer);
		end->oldest++;
		if (cookie && !end->stopped)
			end->events->sent(end->context, cookie);
	}
	return count;
}

static unsigned transport_poll(struct ps_transport *base)
{
	struct direct_transport *transport = (struct direct_transport *)base;
	unsigned count = 0;
	struct pair *pair;

	LIST_FOREACH (pair, &transport->pairs, link) {
		if (!pair->announced && !pair->active.stopped) {
			pair->announced = true;
			pair->active.events->connected(pair->active.context, pair->accepted.accept_data,
			                               sizeof(pair->accepted.accept_data));
			count++;
		}
		count += drain(&pair->active);
		count += drain(&pair->passive);
	}
	return count;
}

static void end_init(struct end *end, struct pair *pair, struct end *peer)
{
	static const struct ps_channel_ops ops = {
	        end_send, end_write, end_open_window, end_close_window, end_stop, end_destroy,
	};

	end->base.ops = &ops;
	end->base.is_direct = true;
	end->pair = pair;
	end->peer = peer;
}

static int transport_connect(struct ps_transport *base, const struct ps_connect *how, struct ps_channel **channel)
{
	struct direct_transport *transport = (struct direct_transport *)base;
	const struct ps_acceptor *acceptor = &transport->acceptor;
	int status = acceptor->validate(acceptor->context, how->request_data, how->request_bytes);
	struct pair *pair;

	if (status < 0)
		return status;
	pair = calloc(1, sizeof(*pair));
	if (!pair)
		return til_fail(-ENOMEM, "out of memory for a connection");
	end_init(&pair->active, pair, &pair->passive);
	end_init(&pair->passive, pair, &pair->active);
	status = acceptor->accept(acceptor->context, how->request_data, &pair->passive.base, 0, &pair->accepted);
	if (status) {
		free(pair);
		return status;
	}
	pair->active.events = how->events;
	pair->active.context = how->context;
	pair->passive.events = pair->accepted.events;
	pair->passive.written = pair->accepted.written;
	pair->passive.context = pair->accepted.context;
	LIST_INSERT_HEAD(&transport->pairs, pair, link);
	*channel = &pair->active.base;
	return 0;
}

static void transport_destroy(struct ps_transport *base)
{
	free(base);
}

int ps_direct_transport_create(const struct ps_acceptor *acceptor, struct ps_transport **created)
{
	static const struct ps_transport_ops ops = {
	        .connect = transport_connect,
	        .poll = transport_poll,
	        .destroy = transport_destroy,
	};
	struct direct_transport *transport = calloc(1, sizeof(*transport));

	if (!transport)
		return til_fail(-ENOMEM, "out of memory for a transport");
	transport->base.ops = &ops;
	transport->acceptor = *acceptor;
	*created = &transport->base;
	return 0;
}

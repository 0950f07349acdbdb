#include "worker/state.h"

#include <string.h>

enum {
	PLACE_BITS = 24,
	PLACE_MASK = (1 << PLACE_BITS) - 1
};

static struct ps_leg **places(const struct ps_worker *worker)
{
	return worker->legs.data;
}

static struct ps_leg *allocate(struct ps_worker *worker)
{
	struct ps_leg *leg;

	if (worker->leg_count == PLACE_MASK) {
		til_fail(-E2BIG, "more than %d exchanges are open at once; wait for some requests", PLACE_MASK);
		return NULL;
	}
	if (ps_buffer_reserve(&worker->legs, (worker->leg_count + 1) * sizeof(struct ps_leg *)) ||
	    !(leg = calloc(1, sizeof(*leg)))) {
		til_fail(-ENOMEM, "out of memory for a request");
		return NULL;
	}
	leg->id = worker->leg_count + 1;
	places(worker)[worker->leg_count++] = leg;
	return leg;
}

struct ps_leg *ps_leg_create(struct til_ps_request *request, uint32_t shard, enum ps_op op, uint32_t target)
{
	struct ps_worker *worker = request->worker;
	struct ps_leg *leg = LIST_FIRST(&worker->spare_legs);

	if (leg)
		LIST_REMOVE(leg, sibling);
	else if (!(leg = allocate(worker)))
		return NULL;
	leg->id += 1u << PLACE_BITS;
	leg->request = request;
	leg->route = &worker->routes[2 * shard + request->urgent];
	leg->route->legs++;
	leg->head = (struct ps_head){PS_MAGIC, (uint8_t)op, .request = leg->id, .target = target};
	leg->tx = (struct ps_send_state){.head_bytes = sizeof(leg->head)};
	leg->rx = (struct ps_receive_state){0};
	LIST_INSERT_HEAD(&request->legs, leg, sibling);
	return leg;
}

void ps_leg_expect(struct ps_leg *leg, void *result, uint64_t bytes)
{
	leg->result = result;
	leg->rx.result_bytes = bytes;
	leg->rx.windowed = bytes > PS_SEND_MAX - sizeof(struct ps_head) ||
	                   ps_worker_is_device_memory(leg->route->worker, result, bytes);
	if (leg->rx.windowed) {
		leg->head.flags |= PS_FLAG_WINDOW;
		leg->tx.head_bytes += sizeof(struct ps_window_extension);
	}
}

void ps_leg_extend(struct ps_leg *leg, const void *extension, size_t bytes)
{
	memcpy(leg->head_and_extensions + leg->tx.head_bytes, extension, bytes);
	leg->tx.head_bytes += (uint32_t)bytes;
}

struct ps_leg *ps_leg_find(const struct ps_route *route, uint32_t id)
{
	const struct ps_worker *worker = route->worker;
	uint32_t place = (id & PLACE_MASK) - 1;
	struct ps_leg *leg = place < worker->leg_count ? places(worker)[place] : NULL;

	return leg && leg->id == id && leg->route == route && leg->tx.head_sent ? leg : NULL;
}

void ps_leg_close_window(struct ps_leg *leg, bool filled)
{
	struct ps_channel *channel = leg->route->channel;

	if (leg->rx.window_open)
		channel->ops->close_window(channel, &leg->window, filled);
	leg->rx.window_open = false;
}

void ps_leg_free(struct ps_leg *leg)
{
	struct ps_route *route = leg->route;

	ps_leg_close_window(leg, false);
	if (leg->tx.queued)
		TAILQ_REMOVE(&route->outgoing, leg, outgoing);
	if (leg->request) {
		LIST_REMOVE(leg, sibling);
		route->legs--;
	}
	leg->route = NULL;
	LIST_INSERT_HEAD(&route->worker->spare_legs, leg, sibling);
}

void ps_leg_settle(struct ps_leg *leg)
{
	struct til_ps_request *request = leg->request;

	if (!leg->rx.answered || leg->tx.unacknowledged || leg->tx.queued)
		return;
	ps_leg_free(leg);
	if (request && LIST_EMPTY(&request->legs))
		ps_request_end(request);
}

void ps_legs_free_all(struct ps_worker *worker)
{
	for (uint32_t place = 0; place < worker->leg_count; place++)
		if (places(worker)[place]->route)
			ps_leg_free(places(worker)[place]);
}

void ps_legs_destroy(struct ps_worker *worker)
{
	for (uint32_t place = 0; place < worker->leg_count; place++)
		free(places(worker)[place]);
	ps_buffer_free(&worker->legs);
}

/* An lcore, and its pass through the ports and the stack. */
#include "engine/engine.h"
#include "host/descriptors.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>
#include <tillite/neighbour.h>

enum {
	SHORTEST_TX_BURST = 4,   /* On a port that shares its buffers, where bursts grow from this. */
	BLOCKED_RETRY_NS = 50000 /* How long an lcore may sleep while a full link holds up its frames. */
};

static void note_failure(void *lcore)
{
	if (((struct til_lcore *)lcore)->tap)
		tap_connection_failed(((struct til_lcore *)lcore)->tap);
}

static int create_stack(struct til_lcore *lcore)
{
	const struct til_settings *settings = lcore->engine->settings;
	struct til_stack_options options = {
	        .size = sizeof(options),
	        .address = lcore->engine->endpoint.address,
	        .lcore = lcore->index,
	        .lcore_count = (uint16_t)lcore->engine->lcore_count,
	        .dscp = (uint8_t)til_settings_number(settings, "dscp"),
	        .no_ecn = !til_settings_number(settings, "ecn"),
	        .plain_rc = til_settings_number(settings, "plain-rc"),
	        .peer_timeout_ns = (uint64_t)til_settings_number(settings, "peer-timeout"),
	        .on_failure = note_failure,
	        .failure_context = lcore,
	        .sharing = lcore->engine->endpoint.shares_address ? &engine_sharing_ops : NULL,
	        .sharing_context = lcore->engine,
	};

	if (getrandom(&options.seed, sizeof(options.seed), 0) != sizeof(options.seed))
		return til_fail(-errno, "cannot draw random numbers from the kernel: %s", strerror(errno));

	int status = til_stack_create(&options, &lcore->stack);

	if (status)
		return status;
	til_stack_set_resolver(lcore->stack, neighbours_ask, lcore);
	til_stack_advance(lcore->stack, til_lcore_now(lcore));
	return 0;
}

int lcore_create(struct til_engine *engine, unsigned index, struct til_lcore **created)
{
	struct til_lcore *lcore = *created = aligned_alloc(_Alignof(struct til_lcore), sizeof(*lcore));

	if (!lcore)
		return til_fail(-ENOMEM, "out of memory for an lcore");
	memset(lcore, 0, sizeof(*lcore));
	lcore->engine = engine;
	lcore->index = (uint16_t)index;
	lcore->doorbell = &engine->port_config.doorbells[index];
	lcore->doorbell->cpu = -1;
	lcore->clock.now = til_clock_ns();
	lcore->idle.wake_at = TIL_NEVER;
	lcore->core.number = lcore->core.claim = -1;
	return create_stack(lcore);
}

void lcore_destroy(struct til_lcore *lcore)
{
	if (!lcore)
		return;
	lcore->tap = NULL; /* The inspector has closed. */
	if (lcore->stack)
		til_stack_destroy(lcore->stack);
	if (lcore->idle.slices)
		slices_leave(lcore->idle.slices);
	fd_close(&lcore->core.claim);
	free(lcore->hand_off.ring);
	free(lcore);
}

struct til_stack *til_lcore_stack(struct til_lcore *lcore)
{
	return lcore->stack;
}

uint64_t til_lcore_now(const struct til_lcore *lcore)
{
	return lcore_now(lcore);
}

unsigned lcore_receive_from(struct til_lcore *lcore, struct port_queue *queue)
{
	struct til_frame frames[PORT_MAX_BURST];
	uint8_t links[PORT_MAX_BURST];
	unsigned n = queue_receive(queue, frames, links, queue->port->can.rx_burst);

	if (n) {
		tap_frames(lcore->tap, frames, n, lcore_now(lcore));
		lcore_deliver(lcore, frames, links, n, true);
	}
	return n;
}

unsigned til_lcore_receive(struct til_lcore *lcore)
{
	unsigned n = 0;

	loop_clock_update(&lcore->clock);
	if (!lcore_check_news(lcore))
		return 0;
	for (struct port_queue **queue = lcore->ports.queues; *queue; queue++)
		n += lcore_receive_from(lcore, *queue);
	if (lcore->hand_off.ring)
		n += hand_off_receive(lcore);
	til_stack_advance(lcore->stack, lcore_now(lcore));
	return n;
}

/*
 * A peer that shares the buffers sees nothing of a burst until all of it is built, and claiming buffers that go unused
 * delays a lone request. So such bursts start short, and double while they are filled.
 */
static unsigned burst_limit(const struct til_lcore *lcore, const struct port_capabilities *can)
{
	if (!can->shares_buffers)
		return can->tx_burst;
	return (unsigned)til_min(til_max(2 * lcore->ports.latest_burst, SHORTEST_TX_BURST), can->tx_burst);
}

static unsigned transmit_link(struct til_lcore *lcore, unsigned link)
{
	struct port_queue *queue = lcore->ports.by_link[link];
	struct til_frame frames[PORT_MAX_BURST];
	bool keeps_buffers = queue->port->can.keeps_buffers;
	unsigned n = queue->ops->claim(queue, link, frames, burst_limit(lcore, &queue->port->can));

	if (!n || !(n = til_stack_transmit(lcore->stack, link, frames, n, lcore_now(lcore))))
		return 0;
	/* Where it can, the capture comes last: the peer need not wait for it, and a socket link has added its ICRCs.
	 */
	if (!keeps_buffers)
		tap_frames(lcore->tap, frames, n, lcore_now(lcore));
	lcore_send(lcore, link, frames, n);
	lcore->ports.latest_burst = n;
	if (!keeps_buffers)
		return n;
	if (n >= SHORTEST_TX_BURST && queue->port->can.shares_buffers)
		til_stack_link_bypass_cache(lcore->stack, link, queue->ops->bypasses_cache(queue, link));
	tap_frames(lcore->tap, frames, n, lcore_now(lcore));
	return n;
}

/* Tell a thread that is about to sleep when it must wake. */
static void publish_wake_time(struct til_lcore *lcore)
{
	uint64_t deadline = til_stack_next_deadline(lcore->stack);

	if (lcore->ports.blocked || til_stack_links_ready(lcore->stack) & lcore->ports.lossy_links)
		deadline = til_min(deadline, lcore_now(lcore) + BLOCKED_RETRY_NS);
	atomic_store_explicit(&lcore->idle.wake_at, deadline, memory_order_relaxed);
}

unsigned til_lcore_transmit(struct til_lcore *lcore)
{
	unsigned n = 0;

	if (til_unlikely(lcore->inherited))
		return 0;
	lcore_flush(lcore);
	for (uint64_t ready = til_stack_links_ready(lcore->stack) & lcore->ports.links_up; ready; ready &= ready - 1)
		n += transmit_link(lcore, (unsigned)__builtin_ctzll(ready));
	if (til_unlikely(doorbell_is_armed(lcore->doorbell)))
		publish_wake_time(lcore);
	return n;
}

/* An lcore, and its pass through the ports and the stack. */
#include "engine/burst.h"
#include "engine/guest.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>
#include <tillite/neighbour.h>

enum {
	WIRE_TX_BURST = 16,
	SHORTEST_TX_BURST = 4,
	BLOCKED_RETRY_NS = 50000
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
	        .address = lcore->engine->site.address,
	        .lcore = lcore->index,
	        .lcore_count = (uint16_t)lcore->engine->lcore_count,
	        .dscp = (uint8_t)til_settings_number(settings, "dscp"),
	        .no_ecn = !til_settings_number(settings, "ecn"),
	        .plain_rc = til_settings_number(settings, "plain-rc"),
	        .peer_timeout_ns = (uint64_t)til_settings_number(settings, "peer-timeout"),
	        .on_failure = note_failure,
	        .failure_context = lcore,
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
	lcore->bell = &engine->bells[index];
	lcore->bell->cpu = -1;
	lcore->now = til_clock_ns();
	lcore->wake_at = TIL_NEVER;
	lcore->core = lcore->core_claim = -1;
	shm_queue_init(&lcore->local, lcore->bell);

	int status = hand_off_open(lcore);

	return status ? status : create_stack(lcore);
}

void lcore_destroy(struct til_lcore *lcore)
{
	if (!lcore)
		return;
	lcore->tap = NULL; /* The inspector has closed. */
	if (lcore->stack)
		til_stack_destroy(lcore->stack);
	guest_close(&lcore->core_claim);
	free(lcore->handed);
	free(lcore);
}

struct til_stack *til_lcore_stack(struct til_lcore *lcore)
{
	return lcore->stack;
}

uint64_t til_lcore_now(const struct til_lcore *lcore)
{
	return atomic_load_explicit(&lcore->now, memory_order_relaxed);
}

unsigned lcore_receive_local(struct til_lcore *lcore)
{
	struct rte_mbuf *mbufs[SHM_BURST];
	struct til_frame frames[SHM_BURST];
	unsigned n =
	        burst_receive(lcore->local_port, lcore->index, mbufs, frames, SHM_BURST, &lcore->local_counters.rx);
	uint64_t now = til_lcore_now(lcore);

	if (!n)
		return 0;
	tap_frames(lcore->tap, frames, n, now);
	for (unsigned first = 0, end = 0; first < n; first = end) {
		unsigned link = SHM_MBUF_LINK(mbufs[first]);

		while (end < n && SHM_MBUF_LINK(mbufs[end]) == link)
			end++;

		uint64_t strays = til_stack_receive(lcore->stack, link, frames + first, end - first, now);

		if (unlikely(strays))
			hand_off(lcore, link, frames + first, NULL, strays);
	}
	return n;
}

static unsigned receive_wire(struct til_lcore *lcore, unsigned link)
{
	const struct wire_queue *queue = lcore->wires[link];
	struct rte_mbuf *mbufs[WIRE_BURST];
	struct til_frame frames[WIRE_BURST];
	unsigned n;

	if (!queue->receives ||
	    !(n = burst_receive(queue->port, queue->index, mbufs, frames, WIRE_BURST, &lcore->wire_counters[link].rx)))
		return 0;
	for (unsigned i = 0; i < n; i++)
		rte_prefetch0(frames[i].data);
	tap_frames(lcore->tap, frames, n, til_lcore_now(lcore));
	if (likely(lcore->wires_up & link_bit(link)))
		hand_off(lcore, link, frames, mbufs,
		         til_stack_receive(lcore->stack, link, frames, n, til_lcore_now(lcore)));
	rte_pktmbuf_free_bulk(mbufs, n);
	return n;
}

unsigned til_lcore_receive(struct til_lcore *lcore)
{
	if (!burst_begin(lcore))
		return 0;

	unsigned n = lcore_receive_local(lcore);

	for (unsigned link = 0; link < lcore->wire_count; link++)
		n += receive_wire(lcore, link);
	if (lcore->handed)
		n += hand_off_receive(lcore);
	til_stack_advance(lcore->stack, til_lcore_now(lcore));
	return n;
}

/* A local peer sees nothing of a burst until it is whole, and unused buffers delay a lone request. So bursts grow. */
static unsigned local_burst(const struct til_lcore *lcore)
{
	return RTE_MIN(RTE_MAX(2 * lcore->latest_burst, (unsigned)SHORTEST_TX_BURST), (unsigned)SHM_BURST);
}

static unsigned transmit_link(struct til_lcore *lcore, unsigned link)
{
	struct til_frame frames[SHM_BURST];
	unsigned n = burst_claim(lcore, link, frames, link < lcore->wire_count ? WIRE_TX_BURST : local_burst(lcore));

	if (!n || !(n = til_stack_transmit(lcore->stack, link, frames, n, til_lcore_now(lcore))))
		return 0;
	/* A local link's frames stay as they are until the next claim, so the peer need not wait for the tap. */
	if (link < lcore->wire_count)
		tap_frames(lcore->tap, frames, n, til_lcore_now(lcore));
	burst_send(lcore, link, frames, n);
	lcore->latest_burst = n;
	if (link < lcore->wire_count)
		return n;
	if (n >= SHORTEST_TX_BURST)
		til_stack_link_bypass_cache(lcore->stack, link, lcore->local.lanes[link]->bypass.on);
	tap_frames(lcore->tap, frames, n, til_lcore_now(lcore));
	return n;
}

/* A full local link rings the doorbell when it has room again; a full wire must be tried. */
static void publish_wake_time(struct til_lcore *lcore)
{
	uint64_t deadline = til_stack_next_deadline(lcore->stack);

	if (lcore->wires_blocked || til_stack_links_ready(lcore->stack) & lcore->wires_up)
		deadline = RTE_MIN(deadline, til_lcore_now(lcore) + BLOCKED_RETRY_NS);
	atomic_store_explicit(&lcore->wake_at, deadline, memory_order_relaxed);
}

unsigned til_lcore_transmit(struct til_lcore *lcore)
{
	unsigned n = 0;

	if (unlikely(lcore->orphaned))
		return 0;
	burst_flush(lcore);
	for (uint64_t ready = til_stack_links_ready(lcore->stack); ready; ready &= ready - 1)
		n += transmit_link(lcore, (unsigned)__builtin_ctzll(ready));
	if (unlikely(doorbell_is_armed(lcore->bell)))
		publish_wake_time(lcore);
	return n;
}

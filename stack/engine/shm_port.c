#include "engine/shm_port.h"
#include "engine/eal.h"

#include <errno.h>
#include <rte_ethdev.h>

enum {
	COOLING_BURSTS = 4096,
	COLD_LINKS_WHEN_IDLE = 8,
	PREFETCHED_BYTES = 256,
	SPARE_BUFFERS_PER_LCORE = 32,
};

/* The first link of @p links, which is not empty, at or after @p start, going round. */
static unsigned next_link(uint64_t links, unsigned start)
{
	uint64_t later = links & ~UINT64_C(0) << start % TIL_MAX_LINKS;

	return (unsigned)__builtin_ctzll(later ? later : links);
}

static uint64_t next_descriptor(const struct shm_pair *pair)
{
	return atomic_load_explicit(&pair->in->descriptors[pair->received % SHM_SLOTS], memory_order_acquire);
}

static bool is_published(const struct shm_pair *pair, uint64_t descriptor)
{
	return (uint32_t)(descriptor >> 32) == pair->received + 1;
}

static void release_lane(struct shm_lane *lane)
{
	for (struct shm_pair *pair = lane->pairs; pair < lane->pairs + lane->pair_count; pair++) {
		if (pair->released == pair->received)
			continue;
		pair->released = pair->received;
		atomic_store_explicit(&pair->in->consumed, pair->received, memory_order_release);
		if (unlikely(atomic_load_explicit(&pair->in->starved, memory_order_relaxed))) {
			atomic_store_explicit(&pair->in->starved, false, memory_order_relaxed);
			doorbell_ring(pair->bell);
		}
	}
}

static inline unsigned poll_link(struct shm_queue *queue, unsigned link, struct rte_mbuf **mbufs, unsigned count,
                                 unsigned limit)
{
	struct shm_lane *lane = queue->lanes[link];
	unsigned before = count, index = lane->pair_count > 1 ? queue->bursts % lane->pair_count : 0;

	for (unsigned left = lane->pair_count; left; left--, index = index + 1 < lane->pair_count ? index + 1 : 0) {
		struct shm_pair *pair = &lane->pairs[index];
		uint64_t descriptor;

		for (; count < limit && is_published(pair, descriptor = next_descriptor(pair)); pair->received++) {
			struct rte_mbuf *mbuf = &queue->rx_mbufs[count];
			uint8_t *frame = shm_frame(pair->in_slots, (uint16_t)(descriptor >> 16));
			uint16_t length = RTE_MIN((uint16_t)descriptor, TIL_MAX_FRAME);
			bool is_fetched_later =
			        length >= TIL_LARGE_FRAME && count && mbuf[-1].data_len >= TIL_LARGE_FRAME;

			for (unsigned at = 0;
			     !is_fetched_later && at < PREFETCHED_BYTES && at < length + (unsigned)SHM_FRAME_AT;
			     at += 64)
				rte_prefetch0(frame + at);
			mbuf->buf_addr = frame;
			mbuf->pkt_len = mbuf->data_len = length;
			SHM_MBUF_LINK(mbuf) = link;
			mbufs[count++] = mbuf;
		}
	}
	if (count != before)
		queue->lent |= link_bit(link);
	return count;
}

static unsigned poll_cold_links(struct shm_queue *queue, struct rte_mbuf **mbufs, unsigned count, unsigned limit)
{
	uint64_t cold = queue->attached & ~queue->hot;
	unsigned turns = count ? 1 : doorbell_is_armed(queue->bell) ? TIL_MAX_LINKS : COLD_LINKS_WHEN_IDLE;

	for (; cold && turns; turns--) {
		unsigned link = next_link(cold, queue->first_cold);

		cold &= ~link_bit(link);
		queue->first_cold = link + 1;
		count = poll_link(queue, link, mbufs, count, limit);
	}
	queue->hot |= queue->lent;
	return count;
}

static uint16_t receive_burst(void *context, struct rte_mbuf **mbufs, uint16_t n)
{
	struct shm_queue *queue = context;
	unsigned count = 0, limit = RTE_MIN(n, (uint16_t)SHM_BURST);

	for (queue->seen |= queue->lent; queue->lent; queue->lent &= queue->lent - 1)
		release_lane(queue->lanes[__builtin_ctzll(queue->lent)]);
	if (unlikely(++queue->bursts % COOLING_BURSTS == 0) && queue->seen) {
		queue->hot = queue->seen;
		queue->seen = 0;
	}
	/* Hot links leave a place free, so that they cannot starve the cold ones. */
	unsigned hot_limit = limit - (limit > 1 && queue->hot != queue->attached);

	for (uint64_t hot = queue->hot; hot && count < hot_limit;) {
		unsigned link = next_link(hot, queue->first_hot);

		hot &= ~link_bit(link);
		count = poll_link(queue, link, mbufs, count, hot_limit);
		if (count == hot_limit)
			queue->first_hot = link + 1;
	}
	if (queue->hot != queue->attached)
		count = poll_cold_links(queue, mbufs, count, limit);
	return (uint16_t)count;
}

static void time_burst(struct cache_bypass *bypass, struct rte_mbuf *const *mbufs, unsigned n)
{
	uint64_t bytes = 0;

	for (unsigned i = 0; i < n; i++)
		bytes += mbufs[i]->data_len;
	if (bytes >= CACHE_BYPASS_TIMED_BYTES)
		cache_bypass_note(bypass, rte_rdtsc() - bypass->claimed_at, bytes);
}

/* The burst is for one link, and in the order of its claim. */
static uint16_t transmit_burst(void *context, struct rte_mbuf **mbufs, uint16_t n)
{
	struct shm_queue *queue = context;
	struct shm_pair *pair = NULL;
	uint64_t receivers = 0;

	if (!n)
		return 0;

	struct shm_lane *lane = queue->lanes[SHM_MBUF_LINK(mbufs[0])];

	if (lane->bypass.on)
		rte_wmb();
	if (lane->bypass.claimed_at)
		time_burst(&lane->bypass, mbufs, n);
	for (unsigned i = 0; i < n; i++) {
		unsigned index = SHM_MBUF_PEER_LCORE(mbufs[i]), slot = lane->head++ % SHM_SLOTS;

		if (unlikely(index >= lane->pair_count))
			index %= lane->pair_count;
		pair = &lane->pairs[index];

		_Atomic uint64_t *descriptor = &pair->out->descriptors[pair->sent++ % SHM_SLOTS];

		atomic_store_explicit(descriptor, (uint64_t)pair->sent << 32 | slot << 16 | mbufs[i]->data_len,
		                      memory_order_release);
		lane->holders[slot].position = pair->sent;
		lane->holders[slot].pair = index;
		receivers |= link_bit(index);
	}
	for (; receivers; receivers &= receivers - 1)
		doorbell_ring(lane->pairs[__builtin_ctzll(receivers)].bell);
	/* Otherwise the next frame's ICRC would wait for its buffer to come back from the peer's cache. */
	if (lane->head - lane->tail < SHM_SLOTS)
		til_prefetch_for_writing(shm_frame(lane->slots, lane->head), PREFETCHED_BYTES);
	if (!lane->is_loop)
		atomic_store_explicit(&queue->peer_cpu, atomic_load_explicit(&pair->bell->cpu, memory_order_relaxed),
		                      memory_order_relaxed);
	return n;
}

void shm_lane_reclaim(struct shm_lane *lane)
{
	for (; lane->tail != lane->head; lane->tail++) {
		uint32_t position = lane->holders[lane->tail % SHM_SLOTS].position;
		struct shm_pair *pair = &lane->pairs[lane->holders[lane->tail % SHM_SLOTS].pair];

		if ((int32_t)(pair->known_consumed - position) >= 0)
			continue;
		pair->known_consumed = atomic_load_explicit(&pair->out->consumed, memory_order_acquire);
		if ((int32_t)(pair->known_consumed - position) >= 0)
			continue;
		if (lane->head - lane->tail == SHM_SLOTS &&
		    !atomic_load_explicit(&pair->out->starved, memory_order_relaxed))
			atomic_store_explicit(&pair->out->starved, true, memory_order_relaxed);
		return;
	}
}

void shm_queue_attach(struct shm_queue *queue, unsigned link, struct shm_lane *lane)
{
	queue->lanes[link] = lane;
	queue->attached |= link_bit(link);
	queue->hot |= link_bit(link);
	queue->seen |= link_bit(link);
}

void shm_queue_detach(struct shm_queue *queue, unsigned link)
{
	queue->lanes[link] = NULL;
	queue->attached &= ~link_bit(link);
	queue->hot &= ~link_bit(link);
	queue->seen &= ~link_bit(link);
	queue->lent &= ~link_bit(link);
}

bool shm_queue_prefer(struct shm_queue *queue, unsigned link)
{
	struct shm_lane *lane = queue->lanes[link];

	queue->hot |= link_bit(link);
	queue->seen |= link_bit(link);
	queue->first_hot = link;
	for (struct shm_pair *pair = lane->pairs; pair < lane->pairs + lane->pair_count; pair++)
		if (is_published(pair, next_descriptor(pair)))
			return true;
	return false;
}

void shm_queue_init(struct shm_queue *queue, struct doorbell *bell)
{
	*queue = (struct shm_queue){.bell = bell, .peer_cpu = -1};
	for (unsigned i = 0; i < SHM_BURST; i++) {
		queue->rx_mbufs[i] = (struct rte_mbuf){.buf_len = TIL_MAX_FRAME, .nb_segs = 1, .refcnt = 1};
		queue->tx_mbufs[i] = queue->rx_mbufs[i];
		queue->tx[i] = &queue->tx_mbufs[i];
	}
}

static int start(const struct shm_port *port, uint16_t count)
{
	int status = rte_eth_dev_configure(port->id, count, count, &(struct rte_eth_conf){0});

	for (uint16_t queue = 0; queue < count && !status; queue++)
		if (!(status = rte_eth_rx_queue_setup(port->id, queue, SHM_SLOTS, SOCKET_ID_ANY, NULL, port->pool)))
			status = rte_eth_tx_queue_setup(port->id, queue, SHM_SLOTS, SOCKET_ID_ANY, NULL);
	if (status || (status = rte_eth_dev_start(port->id)))
		return til_fail(-EIO, "cannot start the local port: %s", eal_reason(status));
	return 0;
}

/*
 * Distributions do not ship the headers that a whole driver needs. So the null driver supplies the port's control
 * path, and the burst functions go into the table through which rte_eth_rx_burst() and rte_eth_tx_burst() call.
 */
int shm_port_open(struct shm_port *port, unsigned count)
{
	unsigned buffers = count > 1 ? count * SPARE_BUFFERS_PER_LCORE : 1;
	int status;

	if (!(port->pool = eal_create_pool(buffers, RTE_PKTMBUF_HEADROOM + TIL_MAX_FRAME, SOCKET_ID_ANY)))
		return -ENOMEM;
	if ((status = eal_add_port("net_null", "", &port->id)))
		return status;
	port->is_open = true;
	if ((status = start(port, (uint16_t)count)))
		return status;

	struct rte_eth_fp_ops *driver = &rte_eth_fp_ops[port->id];

	driver->rx_pkt_burst = receive_burst;
	driver->tx_pkt_burst = transmit_burst;
	driver->rxq.data = driver->txq.data = port->queues;
	return 0;
}

void shm_port_close(struct shm_port *port)
{
	if (port->is_open) {
		rte_eth_dev_stop(port->id);
		eal_remove_port(port->id);
	}
	rte_mempool_free(port->pool);
}

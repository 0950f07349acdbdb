#include "port/shm/queue.h"
#include "host/cpu.h"

#include <assert.h>

enum {
	COOLING_BURSTS = 4096,    /* A hot link that stays silent for this many polls becomes cold. */
	COLD_LINKS_WHEN_IDLE = 8, /* More finds a cold link's frame sooner, but delays a hot link's. */
	PREFETCHED_BYTES = 256,   /* The headers and a small payload. */
};

static uint8_t *frame_in(uint8_t *slots, uint32_t slot)
{
	return slots + (size_t)(slot % SHM_SLOTS) * SHM_SLOT_BYTES + PORT_FRAME_OFFSET;
}

/* The first link of @p links, which is not empty, at or after @p start, wrapping round. */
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

static void release_view(struct shm_view *view)
{
	for (struct shm_pair *pair = view->pairs; pair < view->pairs + view->pair_count; pair++) {
		if (pair->released == pair->received)
			continue;
		pair->released = pair->received;
		atomic_store_explicit(&pair->in->consumed, pair->received, memory_order_release);
		if (til_unlikely(atomic_load_explicit(&pair->in->starved, memory_order_relaxed))) {
			atomic_store_explicit(&pair->in->starved, false, memory_order_relaxed);
			doorbell_ring(pair->doorbell);
		}
	}
}

static inline unsigned poll_link(struct shm_queue *queue, unsigned link, struct til_frame *frames, uint8_t *links,
                                 unsigned count, unsigned limit)
{
	struct shm_view *view = queue->views[link];
	unsigned before = count, index = view->pair_count > 1 ? queue->bursts % view->pair_count : 0;

	for (unsigned left = view->pair_count; left; left--, index = index + 1 < view->pair_count ? index + 1 : 0) {
		struct shm_pair *pair = &view->pairs[index];
		uint64_t descriptor;

		for (; count < limit && is_published(pair, descriptor = next_descriptor(pair)); pair->received++) {
			uint8_t *frame = frame_in(pair->in_slots, (uint16_t)(descriptor >> 16));
			uint16_t length = (uint16_t)til_min((uint16_t)descriptor, TIL_MAX_FRAME);
			/* The stack prefetches a large frame while it checks the large one before it. */
			bool is_fetched_later =
			        length >= TIL_LARGE_FRAME && count && frames[count - 1].length >= TIL_LARGE_FRAME;

			for (unsigned at = 0;
			     !is_fetched_later && at < PREFETCHED_BYTES && at < length + (unsigned)PORT_FRAME_OFFSET;
			     at += 64)
				__builtin_prefetch(frame + at);
			frames[count] = (struct til_frame){.data = frame, .length = length};
			links[count++] = (uint8_t)link;
		}
	}
	if (count != before)
		queue->lent |= link_bit(link);
	return count;
}

static unsigned poll_cold_links(struct shm_queue *queue, struct til_frame *frames, uint8_t *links, unsigned count,
                                unsigned limit)
{
	uint64_t cold = queue->attached & ~queue->hot;
	/* Before a sleep every link is polled, as a frame that is already there will ring no doorbell. */
	unsigned polls = count ? 1 : doorbell_is_armed(queue->doorbell) ? TIL_MAX_LINKS : COLD_LINKS_WHEN_IDLE;

	for (; cold && polls; polls--) {
		unsigned link = next_link(cold, queue->first_cold);

		cold &= ~link_bit(link);
		queue->first_cold = link + 1;
		count = poll_link(queue, link, frames, links, count, limit);
	}
	queue->hot |= queue->lent;
	return count;
}

unsigned shm_queue_receive(struct port_queue *base, struct til_frame *frames, uint8_t *links, unsigned limit)
{
	struct shm_queue *queue = (struct shm_queue *)base;
	unsigned count = 0;

	for (queue->seen |= queue->lent; queue->lent; queue->lent &= queue->lent - 1)
		release_view(queue->views[__builtin_ctzll(queue->lent)]);
	if (til_unlikely(++queue->bursts % COOLING_BURSTS == 0) && queue->seen) {
		queue->hot = queue->seen;
		queue->seen = 0;
	}
	/* Hot links leave room for one frame, so that they cannot starve the cold ones. */
	unsigned hot_limit = limit - (limit > 1 && queue->hot != queue->attached);

	for (uint64_t hot = queue->hot; hot && count < hot_limit;) {
		unsigned link = next_link(hot, queue->first_hot);

		hot &= ~link_bit(link);
		count = poll_link(queue, link, frames, links, count, hot_limit);
		if (count == hot_limit)
			queue->first_hot = link + 1;
	}
	if (queue->hot != queue->attached)
		count = poll_cold_links(queue, frames, links, count, limit);
	return count;
}

static void time_burst(struct cache_bypass *bypass, const struct til_frame *frames, unsigned n)
{
	uint64_t bytes = 0;

	for (unsigned i = 0; i < n; i++)
		bytes += frames[i].length;
	if (bytes >= CACHE_BYPASS_TIMED_BYTES)
		cache_bypass_note(bypass, cpu_cycles() - bypass->claimed_at, bytes);
}

bool shm_queue_send(struct port_queue *base, unsigned link, const struct til_frame *frames, unsigned n)
{
	struct shm_view *view = ((struct shm_queue *)base)->views[link];
	struct shm_pair *pair = view->pairs;
	uint64_t receivers = 0;

	assert(view->head + n - view->tail <= SHM_SLOTS && frames->data == frame_in(view->slots, view->head));
	if (view->bypass.on)
		cpu_store_fence();
	if (view->bypass.claimed_at)
		time_burst(&view->bypass, frames, n);
	for (unsigned i = 0; i < n; i++) {
		unsigned index = frames[i].owner, slot = view->head++ % SHM_SLOTS;

		if (til_unlikely(index >= view->pair_count))
			index %= view->pair_count;
		pair = &view->pairs[index];

		_Atomic uint64_t *descriptor = &pair->out->descriptors[pair->sent++ % SHM_SLOTS];

		atomic_store_explicit(descriptor, (uint64_t)pair->sent << 32 | slot << 16 | frames[i].length,
		                      memory_order_release);
		view->in_flight[slot].position = pair->sent;
		view->in_flight[slot].pair = index;
		receivers |= link_bit(index);
	}
	for (; receivers; receivers &= receivers - 1)
		doorbell_ring(view->pairs[__builtin_ctzll(receivers)].doorbell);
	/* Take the next slot back from the peer's cache now, or building the next frame would wait for it. */
	if (view->head - view->tail < SHM_SLOTS)
		til_prefetch_for_writing(frame_in(view->slots, view->head), PREFETCHED_BYTES);
	if (!view->is_loopback)
		atomic_store_explicit(&base->peer_cpu, atomic_load_explicit(&pair->doorbell->cpu, memory_order_relaxed),
		                      memory_order_relaxed);
	return false;
}

/* Free the slots that the peer has finished with, oldest first. If none is, ask for the doorbell. */
static void reclaim_slots(struct shm_view *view)
{
	for (; view->tail != view->head; view->tail++) {
		uint32_t position = view->in_flight[view->tail % SHM_SLOTS].position;
		struct shm_pair *pair = &view->pairs[view->in_flight[view->tail % SHM_SLOTS].pair];

		if ((int32_t)(pair->known_consumed - position) >= 0)
			continue;
		pair->known_consumed = atomic_load_explicit(&pair->out->consumed, memory_order_acquire);
		if ((int32_t)(pair->known_consumed - position) >= 0)
			continue;
		if (view->head - view->tail == SHM_SLOTS &&
		    !atomic_load_explicit(&pair->out->starved, memory_order_relaxed))
			atomic_store_explicit(&pair->out->starved, true, memory_order_relaxed);
		return;
	}
}

unsigned shm_queue_claim(struct port_queue *base, unsigned link, struct til_frame *frames, unsigned n)
{
	struct shm_view *view = ((struct shm_queue *)base)->views[link];

	if (SHM_SLOTS - (view->head - view->tail) < n) {
		reclaim_slots(view);
		n = (unsigned)til_min(n, SHM_SLOTS - (view->head - view->tail));
	}

	uint8_t *slots = view->slots;
	uint32_t head = view->head;

	view->bypass.claimed_at = n >= CACHE_BYPASS_TIMED_FRAMES ? cpu_cycles() : 0;
	for (unsigned i = 0; i < n; i++)
		frames[i] = (struct til_frame){.data = frame_in(slots, head + i)};
	return n;
}

void shm_queue_attach(struct shm_queue *queue, unsigned link, struct shm_view *view)
{
	assert(!queue->views[link]);
	queue->base.accepted_links += view->was_accepted;
	queue->views[link] = view;
	queue->attached |= link_bit(link);
	queue->hot |= link_bit(link);
	queue->seen |= link_bit(link);
}

void shm_queue_detach(struct shm_queue *queue, unsigned link)
{
	queue->base.accepted_links -= queue->views[link]->was_accepted;
	queue->views[link] = NULL;
	queue->attached &= ~link_bit(link);
	queue->hot &= ~link_bit(link);
	queue->seen &= ~link_bit(link);
	queue->lent &= ~link_bit(link);
}

bool shm_queue_has_frames(struct port_queue *base, unsigned link)
{
	struct shm_queue *queue = (struct shm_queue *)base;
	struct shm_view *view = queue->views[link];

	queue->hot |= link_bit(link);
	queue->seen |= link_bit(link);
	queue->first_hot = link;
	for (struct shm_pair *pair = view->pairs; pair < view->pairs + view->pair_count; pair++)
		if (is_published(pair, next_descriptor(pair)))
			return true;
	return false;
}

bool shm_queue_bypasses_cache(const struct port_queue *base, unsigned link)
{
	return ((const struct shm_queue *)base)->views[link]->bypass.on;
}

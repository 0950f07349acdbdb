/* Frames that arrive on one lcore and belong to another. */
#include "engine/burst.h"

#include <errno.h>
#include <rte_ring.h>
#include <stdlib.h>

enum {
	RING_PLACES = 512
};

int hand_off_open(struct til_lcore *lcore)
{
	if (lcore->engine->lcore_count == 1)
		return 0;
	if (!(lcore->handed = aligned_alloc(RTE_CACHE_LINE_SIZE, (size_t)rte_ring_get_memsize(RING_PLACES))))
		return til_fail(-ENOMEM, "out of memory for an lcore's ring");
	/* In this mode a producer that loses its core does not hold up the others. */
	return rte_ring_init(lcore->handed, "hand-off", RING_PLACES, RING_F_MP_RTS_ENQ | RING_F_SC_DEQ);
}

static struct rte_mbuf *copy_frame(struct til_lcore *lcore, const struct til_frame *frame)
{
	struct rte_mbuf *mbuf = rte_pktmbuf_alloc(lcore->engine->local.pool);

	if (mbuf)
		memcpy(rte_pktmbuf_append(mbuf, frame->length), frame->data, frame->length);
	return mbuf;
}

static void give(struct til_lcore *lcore, struct til_lcore *owner, struct rte_mbuf *mbuf)
{
	rte_mbuf_refcnt_update(mbuf, 1);
	if (rte_ring_enqueue(owner->handed, mbuf) == 0) {
		lcore->handed_over++;
	} else {
		rte_mbuf_refcnt_update(mbuf, -1);
		lcore->hand_off_drops++;
	}
	doorbell_ring(owner->bell);
}

void hand_off(struct til_lcore *lcore, unsigned link, const struct til_frame *frames, struct rte_mbuf *const *mbufs,
              uint64_t strays)
{
	struct til_engine *engine = lcore->engine;

	for (; strays && lcore->handed; strays &= strays - 1) {
		unsigned i = (unsigned)__builtin_ctzll(strays), owner = frames[i].owner;
		struct rte_mbuf *mbuf = mbufs ? mbufs[i] : copy_frame(lcore, &frames[i]);

		if (!mbuf) {
			lcore->hand_off_drops++;
			continue;
		}
		mbuf->port = (uint16_t)link;
		if (owner < engine->lcore_count)
			give(lcore, engine->lcores[owner], mbuf);
		for (unsigned other = 0; owner == TIL_OWNER_ALL && other < engine->lcore_count; other++)
			if (other != lcore->index)
				give(lcore, engine->lcores[other], mbuf);
		if (!mbufs)
			rte_pktmbuf_free(mbuf);
	}
}

unsigned hand_off_receive(struct til_lcore *lcore)
{
	struct rte_mbuf *mbufs[WIRE_BURST];
	struct til_frame frames[WIRE_BURST];
	unsigned n = rte_ring_sc_dequeue_burst(lcore->handed, (void **)mbufs, WIRE_BURST, NULL);

	if (!n)
		return 0;
	for (unsigned first = 0, end = 0; first < n; first = end) {
		unsigned link = mbufs[first]->port;

		for (; end < n && mbufs[end]->port == link; end++)
			frames[end] = frame_of(mbufs[end]);
		if ((lcore->wires_up | lcore->local.attached) & link_bit(link))
			til_stack_receive(lcore->stack, link, frames + first, end - first, til_lcore_now(lcore));
	}
	rte_pktmbuf_free_bulk(mbufs, n);
	return n;
}

#include "engine/burst.h"

#include <errno.h>

int til_raw_link(struct til_lcore *lcore, const struct til_address *peer)
{
	if (!burst_begin(lcore))
		return engine_refuse_orphan();
	for (unsigned link = lcore->wire_count; link < TIL_MAX_LINKS; link++)
		if (lcore->local.attached & link_bit(link) &&
		    (!peer || !address_compare(peer, &lcore->engine->peers.by_link[link].greeting.address)))
			return (int)link;
	return lcore->wires_up ? __builtin_ctzll(lcore->wires_up) : til_fail(-ENOTCONN, "no link leads there yet");
}

unsigned til_raw_receive(struct til_lcore *lcore, struct til_frame *frames, unsigned n)
{
	struct rte_mbuf *mbufs[TIL_RAW_BURST];

	if (unlikely(atomic_load_explicit(&lcore->attention, memory_order_relaxed)) && !burst_begin(lcore))
		return 0;
	n = RTE_MIN(n, (unsigned)TIL_RAW_BURST);

	unsigned count = burst_receive(lcore->local_port, lcore->index, mbufs, frames, n, &lcore->local_counters.rx);

	if (!lcore->wire_count)
		return count;
	burst_flush(lcore);
	rte_pktmbuf_free_bulk(lcore->lent, lcore->lent_count);
	lcore->lent_count = 0;
	for (unsigned link = 0; link < lcore->wire_count && count + lcore->lent_count < n; link++) {
		const struct wire_queue *queue = lcore->wires[link];
		unsigned taken = count + lcore->lent_count;

		if (queue->receives)
			lcore->lent_count += burst_receive(queue->port, queue->index, lcore->lent + lcore->lent_count,
			                                   frames + taken, n - taken, &lcore->wire_counters[link].rx);
	}
	return count + lcore->lent_count;
}

unsigned til_raw_claim(struct til_lcore *lcore, unsigned link, struct til_frame *frames, unsigned n)
{
	if (link >= TIL_MAX_LINKS || lcore->orphaned)
		return 0;
	burst_flush(lcore);
	return burst_claim(lcore, link, frames, RTE_MIN(n, (unsigned)TIL_RAW_BURST));
}

bool til_raw_bypasses_cache(const struct til_lcore *lcore, unsigned link)
{
	return link < TIL_MAX_LINKS && lcore->local.attached & link_bit(link) && lcore->local.lanes[link]->bypass.on;
}

void til_raw_send(struct til_lcore *lcore, unsigned link, const struct til_frame *frames, unsigned n)
{
	if (n && (link < lcore->wire_count || lcore->local.attached & link_bit(link)))
		burst_send(lcore, link, frames, n);
}

#include "engine/engine.h"

#include <errno.h>

static struct port_queue *queue_for(const struct til_lcore *lcore, unsigned link)
{
	return link < TIL_MAX_LINKS && !lcore->inherited ? lcore->ports.by_link[link] : NULL;
}

int til_raw_link(struct til_lcore *lcore, const struct til_address *peer)
{
	if (!lcore_check_news(lcore))
		return engine_refuse_inherited();
	for (unsigned link = 0; link < TIL_MAX_LINKS; link++) {
		const struct port_queue *queue = lcore->ports.by_link[link];

		if (queue && queue->ops->peer && (!peer || !address_compare(peer, queue->ops->peer(queue->port, link))))
			return (int)link;
	}
	if (!lcore->ports.lossy_links)
		return til_fail(-ENOTCONN, "no link leads there yet");
	return __builtin_ctzll(lcore->ports.lossy_links);
}

unsigned til_raw_receive(struct til_lcore *lcore, struct til_frame *frames, unsigned n)
{
	uint8_t links[PORT_BURST];
	unsigned count = 0;

	if (!lcore_check_news(lcore))
		return 0;
	lcore_flush(lcore);
	n = (unsigned)til_min(n, PORT_BURST);
	for (struct port_queue **queue = lcore->ports.queues; *queue; queue++)
		count += queue_receive(*queue, frames + count, links, n - count);
	return count;
}

unsigned til_raw_claim(struct til_lcore *lcore, unsigned link, struct til_frame *frames, unsigned n)
{
	struct port_queue *queue = queue_for(lcore, link);

	if (!queue)
		return 0;
	lcore_flush(lcore);
	return queue->ops->claim(queue, link, frames, (unsigned)til_min(n, PORT_BURST));
}

bool til_raw_bypasses_cache(const struct til_lcore *lcore, unsigned link)
{
	const struct port_queue *queue = queue_for(lcore, link);

	return queue && queue->port->can.shares_buffers && queue->ops->bypasses_cache(queue, link);
}

void til_raw_send(struct til_lcore *lcore, unsigned link, const struct til_frame *frames, unsigned n)
{
	if (n && queue_for(lcore, link))
		lcore_send(lcore, link, frames, n);
}

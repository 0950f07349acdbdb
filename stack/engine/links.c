/* Keeps an lcore's stack up to date with the links that other threads bring up and down. */
#include "engine/engine.h"

void lcore_notify(struct til_lcore *lcore)
{
	lcore->ports.has_news = true;
	til_lcore_wake(lcore);
}

static void attach(struct til_lcore *lcore, struct port_queue *queue, unsigned link)
{
	const struct port *port = queue->port;
	struct til_link_options options = port->link_options;

	options.mtu = port->can.mtu;
	options.point_to_point = port->can.lossless;
	if (port->can.zero_copy)
		options.reads_in_place = port->ops->reads_in_place;
	options.context = queue;
	/* With no subnet, the stack asks the kernel about each peer, and so the kernel's routes decide. */
	if (options.driver_resolves)
		options.prefix_length = 0;
	if (port->ops->attach && !port->ops->attach(queue, link, &options))
		return;
	lcore->ports.by_link[link] = queue;
	lcore->ports.links_up |= link_bit(link);
	lcore->ports.lossy_links |= port->can.lossless ? 0 : link_bit(link);
	if (til_stack_link_up(lcore->stack, link, &options))
		til_log(TIL_LOG_ERROR, "%s", til_last_error());
}

static void detach(struct til_lcore *lcore, struct port_queue *queue, unsigned link)
{
	unsigned bursts = 4 * TIL_MAX_LCORES * queue->port->can.ring_depth / PORT_BURST;
	char why[TIL_ERROR_MAX];

	/* What the peer sent before it went still counts, such as its last acknowledgement. */
	while (queue->port->can.lossless && bursts-- && queue->ops->has_frames(queue, link))
		lcore_receive_from(lcore, queue);
	snprintf(why, sizeof(why), "link %s is down", queue->port->name);
	queue->ops->detach(queue, link, why);
	lcore->ports.by_link[link] = NULL;
	lcore->ports.links_up &= ~link_bit(link);
	lcore->ports.lossy_links &= ~link_bit(link);
	lcore->ports.blocked &= ~link_bit(link);
	til_stack_link_down(lcore->stack, link, queue->port->can.lossless ? why : port_failure(queue->port));
}

static void report_refusals(struct til_lcore *lcore)
{
	struct port *port = engine_local_port(lcore->engine);
	struct til_address peer;
	char why[TIL_ERROR_MAX];

	while (port->ops->take_refusal(port, &peer, why))
		til_stack_link_refused(lcore->stack, &peer, why);
}

bool lcore_apply_news(struct til_lcore *lcore)
{
	if (lcore->inherited)
		return false;
	lcore->ports.has_news = false;
	for (struct port_queue **queue = lcore->ports.queues; *queue; queue++) {
		uint64_t up = (*queue)->port->links_up;

		/* Departures come first, because a new peer may have the address of one that has gone. */
		for (uint64_t gone = lcore->ports.links_up & ~up; gone; gone &= gone - 1)
			if (lcore->ports.by_link[__builtin_ctzll(gone)] == *queue)
				detach(lcore, *queue, (unsigned)__builtin_ctzll(gone));
		/* A device can fail while its link is down. Its queue must still stop, and errors must name the cause.
		 */
		if (port_failure((*queue)->port) && !lcore->ports.by_link[(*queue)->port->first_link])
			detach(lcore, *queue, (*queue)->port->first_link);
		for (uint64_t added = up & ~lcore->ports.links_up; added; added &= added - 1)
			attach(lcore, *queue, (unsigned)__builtin_ctzll(added));
	}
	if (lcore->engine->endpoint.shares_address)
		report_refusals(lcore);
	neighbours_deliver(lcore);
	return true;
}

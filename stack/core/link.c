/* What every layer does with a link: choose one, address frames for it, and queue them on it. */
#include "core/core.h"

#include <errno.h>

#define DYNAMIC_PORTS 0xc000u

void til_tx_queue_remove(struct til_tx_queue *queue, struct til_tx_entry *entry)
{
	struct til_tx_entry **at = &queue->first, *previous = NULL;

	if (!entry->queued)
		return;
	for (; *at != entry; at = &previous->next) {
		assert(*at);
		previous = *at;
	}
	*at = entry->next;
	if (queue->last == entry)
		queue->last = previous;
	entry->queued = false;
}

int til_link_queue_frame(struct til_stack *stack, struct til_link *link, const struct til_frame *frame)
{
	if (!link || !link->up)
		return -ENETDOWN;
	struct til_queued *record = til_frame_queue_push(&link->control, frame->length);

	if (!record) {
		til_counter_add(&link->counters.drop_control_queue_full, 1);
		return -ENOBUFS;
	}
	record->tag = frame->owner;
	memcpy(record->data, frame->data, frame->length);
	stack->links_ready |= UINT64_C(1) << link->index;
	return 0;
}

int til_stack_send_frame(struct til_stack *stack, unsigned link, const void *frame, size_t length)
{
	if (length > TIL_MAX_FRAME)
		return -EMSGSIZE;
	return til_link_queue_frame(stack, stack->links[link],
	                            &(struct til_frame){.data = (uint8_t *)frame, .length = (uint16_t)length});
}

struct til_link *til_link_pick(struct til_stack *stack, uint64_t mask, unsigned spread)
{
	if (!mask)
		return NULL;
	for (spread %= (unsigned)__builtin_popcountll(mask); spread; spread--)
		mask &= mask - 1;
	return stack->links[__builtin_ctzll(mask)];
}

uint32_t til_link_path_mtu(const struct til_stack *stack, const struct til_link *link, const struct til_address *peer)
{
	const struct til_link_options *options = &link->options;
	uint32_t largest = options->sockets ? options->sockets->mtu_to(options->context, peer) : options->mtu;
	uint32_t mtu = TIL_MAX_PATH_MTU;

	while (mtu >= TIL_MIN_PATH_MTU && til_ip_packet_size(stack->ipv4, mtu) > largest)
		mtu /= 2;
	return mtu >= TIL_MIN_PATH_MTU ? mtu : 0;
}

struct til_flow til_link_flow(const struct til_stack *stack, const struct til_link *link, const uint8_t mac[6],
                              const struct til_address *peer, uint32_t qp_num)
{
	return (struct til_flow){
	        .source_mac = link->options.mac,
	        .destination_mac = mac,
	        .source = &stack->options.address,
	        .destination = peer,
	        .qp_num = qp_num,
	        .vlan = link->options.vlan,
	        .traffic_class = til_stack_traffic_class(stack),
	};
}

uint16_t til_source_port(const struct til_link *link, unsigned entropy, unsigned peer_lcore)
{
	if (link->options.sockets)
		return link->options.sockets->source_port(link->options.context, peer_lcore % TIL_MAX_LCORES);
	return (uint16_t)(DYNAMIC_PORTS | entropy << TIL_LCORE_BITS | peer_lcore % TIL_MAX_LCORES);
}

bool til_stack_reads_virtual_cable(const struct til_stack *stack)
{
	for (uint64_t rest = stack->links_up; rest; rest &= rest - 1) {
		const struct til_link_options *link = &stack->links[__builtin_ctzll(rest)]->options;

		if (!link->point_to_point && !link->sockets && !link->bits_per_second)
			return true;
	}
	return false;
}

/* Receiving: each segment of a datagram is copied behind made-up headers, and its ICRC is checked in the same pass. */
#include "port/udp/udp.h"

#include <netinet/udp.h>

enum {
	SHORTEST_PACKET = sizeof(struct til_bth) + TIL_ICRC_SIZE,
	/* After a datagram this large, they are fetched one at a time, so that each is still in the cache when used. */
	LARGE_DATAGRAM = 16 << 10,
	/* More leaves more time for sending, and lets a request wait behind as many datagrams. */
	MOST_SKIPPED_POLLS = 3,
};

/* While an lcore streams data and gets little back, most polls would find nothing, at a twentieth of its time. */
static bool may_skip_poll(struct udp_queue *queue)
{
	struct udp_receiver *receiver = queue->receiver;
	bool skips = queue->sender->is_streaming && receiver->skipped_polls < MOST_SKIPPED_POLLS &&
	             (!receiver->count || receiver->wanted > 1);

	queue->sender->is_streaming = false;
	receiver->skipped_polls = skips ? receiver->skipped_polls + 1 : 0;
	return skips;
}

/* Asking for several messages costs a failed attempt after the last, which would delay a lone request. */
static bool fetch_messages(struct udp_queue *queue)
{
	struct udp_receiver *receiver = queue->receiver;

	for (unsigned i = 0; i < til_max(receiver->count, 1); i++) {
		receiver->messages[i].msg_hdr.msg_namelen = sizeof(receiver->envelopes[i].address);
		receiver->messages[i].msg_hdr.msg_controllen = sizeof(receiver->envelopes[i].control);
	}

	int count = recvmmsg(queue->base.wake_fd, receiver->messages, receiver->wanted, 0, NULL);

	receiver->next = 0;
	receiver->count = count > 0 ? (unsigned)count : 0;
	receiver->wanted = count > 0 && receiver->messages[count - 1].msg_len < LARGE_DATAGRAM ? UDP_RECEIVED_MAX : 1;
	return count > 0;
}

/* Make the headers that all the segments of the next message share. */
static void begin_message(struct udp_queue *queue)
{
	struct udp_receiver *receiver = queue->receiver;
	struct mmsghdr *message = &receiver->messages[receiver->next];
	const uint8_t *mac = queue->base.port->link_options.mac;
	struct til_address peer;
	struct til_flow flow = {.source_mac = mac, .destination_mac = mac, .source = &peer, .destination = queue->self};

	ip_from_socket_address(message->msg_hdr.msg_name, &peer);
	flow.source_port = peer.udp_port;
	receiver->segment_size = message->msg_len;
	for (struct cmsghdr *control = CMSG_FIRSTHDR(&message->msg_hdr); control;
	     control = CMSG_NXTHDR(&message->msg_hdr, control)) {
		if (control->cmsg_level == SOL_UDP)
			receiver->segment_size = til_load32(CMSG_DATA(control));
		else
			flow.traffic_class =
			        queue->ipv4 ? *CMSG_DATA(control) : (uint8_t)til_load32(CMSG_DATA(control));
	}
	til_template_init(&receiver->headers, &flow);
}

/* Whether some IPv4 ID accounts for the @p difference between the ICRC that came and the one for ID 0. */
static bool is_explained_by_id(struct udp_queue *queue, uint32_t covered, uint32_t difference)
{
	struct udp_receiver *receiver = queue->receiver;
	int id = difference ? receiver->expected_id : 0;

	if (difference && difference != ip_id_difference(&receiver->ids, covered, (uint16_t)id)) {
		if ((id = ip_id_solve(covered, difference)) < 0)
			return false;
		til_counter_add(&queue->base.rx_unexpected_ip_id, 1);
	}
	receiver->expected_id = (uint16_t)(id + 1);
	return true;
}

/* An intact frame gets ID 0 and the ICRC that goes with it, so that captures of it are valid too. */
static void build_frame(struct udp_queue *queue, struct til_frame *frame, const uint8_t *packet, uint32_t size)
{
	const struct til_template *headers = &queue->receiver->headers;
	uint8_t *ip = frame->data + headers->ip_at;

	/* No RoCE packet has such a size. The stack drops and counts a frame that ends after its UDP header. */
	if (til_unlikely(size < SHORTEST_PACKET || size % 4 || headers->bth_at + size > TIL_MAX_FRAME)) {
		til_frame_begin(headers, frame, 0, 0, 0, 0);
		frame->length = headers->bth_at;
		return;
	}

	uint8_t *body = til_frame_begin(headers, frame, 0, 0, 0, size - SHORTEST_PACKET);

	memcpy(body - sizeof(struct til_bth), packet, sizeof(struct til_bth));

	uint32_t covered = (uint32_t)til_icrc_seal(ip, (size_t)(body - ip), packet + sizeof(struct til_bth),
	                                           size - SHORTEST_PACKET) -
	                   TIL_ICRC_SIZE;
	uint32_t given = til_load32(packet + size - TIL_ICRC_SIZE),
	         difference = le32toh(given ^ til_load32(ip + covered));

	if (til_unlikely(queue->ipv4 ? !is_explained_by_id(queue, covered, difference) : difference)) {
		til_store32(ip + covered, given);
		frame->owner = TIL_OWNER_DAMAGED;
	}
}

unsigned udp_receive(struct port_queue *base, struct til_frame *frames, uint8_t *links, unsigned n)
{
	struct udp_queue *queue = (struct udp_queue *)base;
	struct udp_receiver *receiver = queue->receiver;
	unsigned count = 0;

	if (receiver->next == receiver->count && (may_skip_poll(queue) || !fetch_messages(queue)))
		return 0;
	for (; count < n && receiver->next < receiver->count; count++) {
		uint32_t left = receiver->messages[receiver->next].msg_len - receiver->offset;

		if (!receiver->offset)
			begin_message(queue);

		uint32_t size = (uint32_t)til_min(left, receiver->segment_size);

		frames[count].data = receiver->slots[count] + PORT_FRAME_OFFSET;
		links[count] = (uint8_t)base->port->first_link;
		build_frame(queue, &frames[count], receiver->datagrams[receiver->next] + receiver->offset, size);
		receiver->offset = size < left ? receiver->offset + size : 0;
		receiver->next += size == left;
	}
	return count;
}

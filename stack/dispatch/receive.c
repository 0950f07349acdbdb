/* From a burst of frames to the queue pair, the connection manager or the network layer that each is for. */
#include "cm/cm.h"
#include "net/sharing.h"

static int dropped(uint64_t *counter)
{
	til_counter_add(counter, 1);
	return TIL_CONSUMED;
}

TIL_COLD static uint64_t *counter_for(struct til_link_counters *counters, enum til_verdict verdict)
{
	uint64_t *const by_verdict[] = {
	        [TIL_TRUNCATED] = &counters->drop_truncated,     [TIL_WRONG_ADDRESS] = &counters->drop_wrong_address,
	        [TIL_BAD_IP_HEADER] = &counters->drop_ip_header, [TIL_BAD_LENGTH] = &counters->drop_bad_length,
	        [TIL_BAD_VERSION] = &counters->drop_bad_version, [TIL_BAD_PKEY] = &counters->drop_bad_pkey,
	        [TIL_BAD_OPCODE] = &counters->drop_bad_opcode,
	};

	return by_verdict[verdict];
}

static int receive_mad(struct til_stack *stack, struct til_link *link, const struct til_packet *packet)
{
	const struct til_deth *deth = (const void *)packet->extension;
	struct til_address source = {.udp_port = TIL_ROCE_UDP_PORT};

	if (packet->opcode != TIL_OP_UD_SEND)
		return dropped(&link->counters.drop_bad_opcode);
	if (be32toh(deth->qkey) != TIL_CM_QKEY)
		return dropped(&link->counters.drop_bad_qkey);
	if (packet->length != TIL_MAD_SIZE)
		return dropped(&link->counters.drop_bad_length);
	til_packet_source(packet, source.ip);
	if (link->options.point_to_point)
		source.udp_port = link->options.peer.udp_port;
	if (!stack->options.sharing || ((const struct til_hello *)packet->payload)->management_class != TIL_HELLO_CLASS)
		return til_cm_receive(stack, &source, packet->payload);
	til_hello_receive(stack, link, source, packet->payload);
	return TIL_CONSUMED;
}

TIL_COLD static int receive_damaged(struct til_stack *stack, struct til_link *link, const struct til_packet *packet)
{
	if (packet->qp_num == TIL_CM_QPN && packet->length == TIL_MAD_SIZE)
		til_cm_check_translation(stack, packet);
	return dropped(&link->counters.rx_icrc_encapsulated);
}

TIL_INLINE bool is_from_peer(const struct til_qp *qp, const struct til_link *link, const struct til_packet *packet)
{
	if (til_unlikely(link != qp->link) && (qp->point_to_point || link->options.point_to_point))
		return false;
	if (til_likely(qp->stack->ipv4))
		return !memcmp(packet->ip + offsetof(struct til_ipv4, source), qp->peer.ip + 12, 4);
	return !memcmp(packet->ip + offsetof(struct til_ipv6, source), qp->peer.ip, 16);
}

/* Datagrams, congestion signals, first packets and wrong senders. Returns TIL_CONSUMED, or 0 to pass it on to RC. */
TIL_COLD static int filter_unusual(struct til_qp *qp, struct til_link *link, const struct til_ethernet *ethernet,
                                   const struct til_packet *packet)
{
	if (qp->type == TIL_QP_UD) {
		til_ud_receive(qp, link, packet);
		return TIL_CONSUMED;
	}
	if (packet->traits & TIL_IS_DATAGRAM)
		return dropped(&link->counters.drop_bad_opcode);
	if (qp->state != TIL_QP_RTR && qp->state != TIL_QP_RTS) {
		if (packet->traits & TIL_IS_REQUEST && is_from_peer(qp, link, packet))
			til_responder_repeat_refusal(qp);
		return dropped(&link->counters.drop_qp_state);
	}
	if (!is_from_peer(qp, link, packet))
		return dropped(&link->counters.drop_wrong_peer);
	if (packet->traits & TIL_IS_CNP) {
		til_congestion_on_cnp(qp);
		return TIL_CONSUMED;
	}
	if (packet->congested && packet->opcode != TIL_OP_ACK)
		til_dcqcn_notify(qp);
	if (!qp->established) {
		qp->established = true;
		til_path_learn_mac(qp, link, ethernet->source);
		til_qp_raise(qp, TIL_EVENT_COMM_EST);
	}
	return 0;
}

/* State kept from one frame of a burst to the next. */
struct burst {
	const uint8_t *to_fetch;  /* A later frame, prefetched while this one's ICRC is computed. */
	struct til_packet packet; /* The latest that was parsed. */
	struct til_qp *writing;   /* Its queue pair, if it was a WRITE Middle on the fast path; else NULL. */
};

TIL_INLINE bool is_intact(const struct til_link *link, const struct burst *burst, const struct til_frame *frame)
{
	const struct til_packet *packet = &burst->packet;

	if (link->options.sockets)
		return frame->owner != TIL_OWNER_DAMAGED;
	return til_icrc_fetching(packet->ip, packet->icrc_at, burst->to_fetch) ==
	       le32toh(til_load32(packet->ip + packet->icrc_at));
}

/* Another lcore's frame goes there unchecked, because that lcore checks it anyway. A socket's is checked already. */
TIL_COLD static int receive_for_no_qp(struct til_stack *stack, struct til_link *link, const struct til_frame *frame,
                                      const struct burst *burst)
{
	const struct til_packet *packet = &burst->packet;
	unsigned owner = packet->qp_num % TIL_MAX_LCORES;
	bool is_mad = packet->qp_num == TIL_CM_QPN;
	bool is_stray = !is_mad && owner != stack->options.lcore && owner < stack->options.lcore_count;

	if ((!is_stray || link->options.sockets) && !is_intact(link, burst, frame))
		return receive_damaged(stack, link, packet);
	if (is_mad)
		return receive_mad(stack, link, packet);
	return is_stray ? (int)owner : dropped(&link->counters.drop_unknown_qp);
}

TIL_INLINE void note_heard(struct til_qp *qp, const struct til_packet *packet)
{
	til_counter_add(&qp->counters.rx_packets, 1);
	til_counter_add(&qp->counters.rx_bytes, packet->length);
	qp->heard_psn = packet->psn;
}

TIL_INLINE int receive_packet(struct til_stack *stack, struct til_link *link, const struct til_frame *frame,
                              struct burst *burst)
{
	const struct til_packet *packet = &burst->packet;
	struct til_qp *qp = til_table_find(&stack->qps, packet->qp_num >> TIL_LCORE_BITS);

	if (til_unlikely(!qp))
		return receive_for_no_qp(stack, link, frame, burst);
	/* The queue pair's cache misses overlap with the ICRC's computation. */
	if (packet->qp_num != stack->latest_qp_num)
		til_prefetch(qp, offsetof(struct til_qp, counters.roce_adp_retrans));
	if (til_unlikely(qp->qp_num != packet->qp_num))
		return receive_for_no_qp(stack, link, frame, burst);
	if (til_unlikely(!is_intact(link, burst, frame)))
		return receive_damaged(stack, link, packet);
	stack->latest_qp_num = packet->qp_num;

	bool unusual = !qp->established | packet->congested | !!(packet->traits & (TIL_IS_DATAGRAM | TIL_IS_CNP));

	if (til_unlikely(unusual || !is_from_peer(qp, link, packet))) {
		if (filter_unusual(qp, link, (const void *)frame->data, packet) == TIL_CONSUMED)
			return TIL_CONSUMED;
	} else if (packet->opcode == TIL_OP_WRITE_MIDDLE) {
		burst->writing = qp;
	}
	note_heard(qp, packet);
	qp->heard_ns = stack->now_ns;
	qp->heard_opcode = packet->opcode;
	if (packet->length == qp->path_mtu && !qp->point_to_point)
		til_congestion_count_sender(qp, link, packet->traits & TIL_IS_RESPONSE);
	if (packet->traits & TIL_IS_RESPONSE)
		til_requester_receive(qp, packet);
	else
		til_responder_receive(qp, link, packet);
	return TIL_CONSUMED;
}

TIL_INLINE uint64_t difference(const uint8_t *left, const uint8_t *right, size_t begin, size_t bytes)
{
	uint64_t bits = 0;

	for (size_t at = begin; at < begin + bytes; at += sizeof(bits))
		bits |= til_load64(left + at) ^ til_load64(right + at);
	return bits;
}

/* For a peer that numbers its IPv4 packets: whether only the ID and the checksum differ, and the checksum is right. */
TIL_INLINE bool repeats_but_for_ip_id(const struct burst *burst, const struct til_frame *frame)
{
	const uint8_t *data = frame->data, *before = frame[-1].data;
	size_t ip_at = (size_t)(burst->packet.ip - before), fragment_at = ip_at + offsetof(struct til_ipv4, fragment);

	if (!burst->writing->stack->ipv4)
		return false;
	/* From the start to the ID; from there to the checksum; and from the addresses to the PSN. */
	return !(difference(data, before, 0, 16) | difference(data, before, ip_at - 4, 8) |
	         (til_load32(data + fragment_at) ^ til_load32(before + fragment_at)) |
	         difference(data, before, ip_at + offsetof(struct til_ipv4, source), 24)) &&
	       til_ipv4_sum(data + ip_at) == 0xffff;
}

/* Header prediction: a frame whose headers equal the previous frame's, up to the PSN, needs no parsing. */
TIL_INLINE bool repeats_headers(const struct burst *burst, const struct til_frame *frame)
{
	const uint8_t *before = frame[-1].data;
	size_t psn_at = (size_t)(burst->packet.payload - before) - sizeof(uint32_t);

	/* Two overlapping ranges cover the headers, which are from 50 bytes (IPv4) to 74 (IPv6 with a VLAN tag). */
	return frame->length == frame[-1].length &&
	       (!(difference(frame->data, before, 0, 48) | difference(frame->data, before, psn_at - 32, 32)) ||
	        repeats_but_for_ip_id(burst, frame));
}

TIL_INLINE void receive_repeat(struct til_link *link, const struct til_frame *frame, struct burst *burst)
{
	struct til_packet *packet = &burst->packet;

	packet->ip = frame->data + (packet->ip - frame[-1].data);
	packet->extension = packet->payload = frame->data + (packet->payload - frame[-1].data);

	uint32_t psn = be32toh(til_load32(packet->payload - sizeof(psn)));

	packet->psn = psn & TIL_24_BITS;
	packet->ack_requested = psn & TIL_BTH_ACK_REQUEST;
	if (til_unlikely(!is_intact(link, burst, frame))) {
		til_counter_add(&link->counters.rx_icrc_encapsulated, 1);
		return;
	}
	note_heard(burst->writing, packet);
	til_responder_receive_middle(burst->writing, link, packet);
}

TIL_INLINE int receive_frame(struct til_stack *stack, struct til_link *link, const struct til_frame *frame,
                             struct burst *burst)
{
	const struct til_ethernet *ethernet = (const void *)frame->data;
	const uint8_t *ip = (const uint8_t *)(ethernet + 1);
	enum til_verdict verdict = TIL_NOT_ROCE;

	burst->writing = NULL;
	if (til_unlikely(frame->length < sizeof(*ethernet) + sizeof(struct til_vlan)))
		return dropped(&link->counters.drop_truncated);

	uint16_t ethertype = be16toh(ethernet->type), vlan = 0;

	if (til_unlikely(ethertype == TIL_ETHERTYPE_VLAN)) {
		const struct til_vlan *tag = (const void *)ip;

		vlan = be16toh(tag->tag) & 0xfff;
		ethertype = be16toh(tag->type);
		ip += sizeof(*tag);
	}
	if (til_unlikely(vlan != link->options.vlan))
		return dropped(&link->counters.drop_wrong_vlan);

	size_t available = frame->length - (size_t)(ip - frame->data);

	if (til_likely(ethertype == TIL_ETHERTYPE_IPV4 && stack->ipv4))
		verdict = til_parse_ipv4(ip, available, &stack->options.address, &burst->packet);
	else if (ethertype == TIL_ETHERTYPE_IPV6 && !stack->ipv4)
		verdict = til_parse_ipv6(ip, available, &stack->options.address, &burst->packet);
	if (til_likely(verdict == TIL_PARSED))
		return receive_packet(stack, link, frame, burst);
	if (verdict == TIL_NOT_ROCE)
		return til_net_receive(stack, link->index, ethernet, ethertype, ip, available);
	return dropped(counter_for(&link->counters, verdict));
}

/* Prefetch the headers of frames[1]. Returns the payload to prefetch next: that of frames[1] or frames[2], if large. */
TIL_INLINE const uint8_t *look_ahead(const struct til_frame *frames, unsigned n)
{
	if (n < 2)
		return frames->data;
	__builtin_prefetch(frames[1].data);
	__builtin_prefetch(frames[1].data + 64);
	if (frames[1].length >= TIL_LARGE_FRAME)
		return frames[1].data + 64;
	return n > 2 && frames[2].length >= TIL_LARGE_FRAME ? frames[2].data + 64 : frames->data;
}

uint64_t til_stack_receive(struct til_stack *stack, unsigned index, struct til_frame *frames, unsigned n,
                           uint64_t now_ns)
{
	struct til_link *link = index < TIL_MAX_LINKS ? stack->links[index] : NULL;
	uint64_t strays = 0;
	struct burst burst;

	stack->now_ns = now_ns;
	if (til_unlikely(!link || !link->up)) {
		if (link)
			til_counter_add(&link->counters.drop_link_down, n);
		return 0;
	}
	til_counter_add(&link->counters.port_rcv_packets, n);
	burst.writing = NULL;
	for (unsigned i = 0; i < n; i++) {
		burst.to_fetch = look_ahead(&frames[i], n - i);
		til_counter_add(&link->counters.port_rcv_bytes, frames[i].length);
		if (burst.writing && burst.writing->established && repeats_headers(&burst, &frames[i])) {
			receive_repeat(link, &frames[i], &burst);
			continue;
		}

		int owner = receive_frame(stack, link, &frames[i], &burst);

		if (til_unlikely(owner != TIL_CONSUMED)) {
			frames[i].owner = (uint16_t)owner;
			strays |= UINT64_C(1) << i % 64;
			til_counter_add(&link->counters.strays, 1);
		}
	}
	return strays;
}

/* From a burst of frames to the queue pair, the connection manager or the network layer that each is for. */
#include "core/hooks.h"
#include "rc/qp.h"

static int dropped(uint64_t *counter)
{
	++*counter;
	return TIL_CONSUMED;
}

static uint64_t *counter_for(struct til_link_counters *counters, enum til_verdict verdict)
{
	switch (verdict) {
	case TIL_TRUNCATED:
		return &counters->drop_truncated;
	case TIL_WRONG_ADDRESS:
		return &counters->drop_wrong_address;
	case TIL_BAD_IP_HEADER:
		return &counters->drop_ip_header;
	case TIL_BAD_VERSION:
		return &counters->drop_bad_version;
	case TIL_BAD_PKEY:
		return &counters->drop_bad_pkey;
	case TIL_BAD_OPCODE:
		return &counters->drop_bad_opcode;
	default:
		return &counters->drop_bad_length;
	}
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
	return til_cm_receive(stack, &source, packet->payload);
}

TIL_COLD static int receive_for_no_qp(struct til_stack *stack, struct til_link *link, const struct til_packet *packet)
{
	unsigned owner = packet->qp_num % TIL_MAX_LCORES;

	if (packet->qp_num == TIL_CM_QPN)
		return receive_mad(stack, link, packet);
	if (owner != stack->options.lcore && owner < stack->options.lcore_count)
		return (int)owner;
	return dropped(&link->counters.drop_unknown_qp);
}

TIL_INLINE bool is_from_peer(const struct til_qp *qp, const struct til_link *link, const struct til_packet *packet)
{
	if (til_unlikely(link != qp->link) && (qp->point_to_point || link->options.point_to_point))
		return false;
	if (til_likely(qp->stack->ipv4))
		return !memcmp(packet->ip + offsetof(struct til_ipv4, source), qp->peer.ip + 12, 4);
	return !memcmp(packet->ip + offsetof(struct til_ipv6, source), qp->peer.ip, 16);
}

static bool refused(uint64_t *counter)
{
	++*counter;
	return false;
}

/* Whether the packet goes on to the requester or the responder. */
TIL_COLD static bool admit_unusual(struct til_qp *qp, struct til_link *link, const struct til_ethernet *ethernet,
                                   const struct til_packet *packet)
{
	if (qp->type == TIL_QP_UD) {
		til_ud_receive(qp, link, packet);
		return false;
	}
	if (packet->traits & TIL_IS_DATAGRAM)
		return refused(&link->counters.drop_bad_opcode);
	if (qp->state != TIL_QP_RTR && qp->state != TIL_QP_RTS) {
		if (packet->traits & TIL_IS_REQUEST && is_from_peer(qp, link, packet))
			til_responder_repeat_refusal(qp);
		return refused(&link->counters.drop_qp_state);
	}
	if (!is_from_peer(qp, link, packet))
		return refused(&link->counters.drop_wrong_peer);
	if (packet->traits & TIL_IS_CNP) {
		til_dcqcn_slow_down(qp);
		return false;
	}
	if (packet->congested && packet->opcode != TIL_OP_ACK)
		til_dcqcn_notify(qp);
	if (!qp->established) {
		qp->established = true;
		til_path_overhear(qp, link, ethernet->source);
		til_qp_raise(qp, TIL_EVENT_COMM_EST);
	}
	return true;
}

TIL_INLINE int receive_packet(struct til_stack *stack, struct til_link *link, const struct til_ethernet *ethernet,
                              const struct til_packet *packet, const uint8_t *next)
{
	struct til_qp *qp = til_table_find(&stack->qps, packet->qp_num >> TIL_LCORE_BITS);

	/* It arrives while the ICRC is worked out. */
	if (qp && packet->qp_num != stack->latest_qp_num)
		til_prefetch(qp, offsetof(struct til_qp, counters.roce_adp_retrans));
	if (til_unlikely(til_icrc_fetching(packet->ip, packet->icrc_at, next) !=
	                 le32toh(til_load32(packet->ip + packet->icrc_at))))
		return dropped(&link->counters.rx_icrc_encapsulated);
	if (til_unlikely(!qp || qp->qp_num != packet->qp_num))
		return receive_for_no_qp(stack, link, packet);
	stack->latest_qp_num = packet->qp_num;

	bool unusual = !qp->established | packet->congested | !!(packet->traits & (TIL_IS_DATAGRAM | TIL_IS_CNP));

	if (til_unlikely(unusual || !is_from_peer(qp, link, packet)) && !admit_unusual(qp, link, ethernet, packet))
		return TIL_CONSUMED;
	qp->counters.rx_packets++;
	qp->counters.rx_bytes += packet->length;
	qp->heard_ns = stack->now_ns;
	qp->heard_opcode = packet->opcode;
	qp->heard_psn = packet->psn;
	if (packet->length == qp->path_mtu && !qp->point_to_point)
		til_congestion_join_crowd(qp, link, packet->traits & TIL_IS_RESPONSE);
	if (packet->traits & TIL_IS_RESPONSE)
		til_requester_receive(qp, packet);
	else
		til_responder_receive(qp, link, packet);
	return TIL_CONSUMED;
}

/* @next is what to fetch while a large frame is checked. */
TIL_INLINE int receive_frame(struct til_stack *stack, struct til_link *link, const struct til_frame *frame,
                             const uint8_t *next)
{
	const struct til_ethernet *ethernet = (const void *)frame->data;
	const uint8_t *ip = (const uint8_t *)(ethernet + 1);
	enum til_verdict verdict = TIL_NOT_ROCE;
	struct til_packet packet;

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
		verdict = til_parse_ipv4(ip, available, &stack->options.address, &packet);
	else if (ethertype == TIL_ETHERTYPE_IPV6 && !stack->ipv4)
		verdict = til_parse_ipv6(ip, available, &stack->options.address, &packet);
	if (til_likely(verdict == TIL_PARSED))
		return receive_packet(stack, link, ethernet, &packet, next);
	if (verdict == TIL_NOT_ROCE)
		return til_net_receive(stack, link->index, ethernet, ethertype, ip, available);
	return dropped(counter_for(&link->counters, verdict));
}

uint64_t til_stack_receive(struct til_stack *stack, unsigned index, struct til_frame *frames, unsigned n,
                           uint64_t now_ns)
{
	struct til_link *link = index < TIL_MAX_LINKS ? stack->links[index] : NULL;
	uint64_t strays = 0;

	stack->now_ns = now_ns;
	if (til_unlikely(!link || !link->up)) {
		if (link)
			link->counters.drop_link_down += n;
		return 0;
	}
	link->counters.port_rcv_packets += n;
	for (unsigned i = 0; i < n; i++) {
		const uint8_t *next = frames[i].data;

		if (i + 1 < n) {
			__builtin_prefetch(frames[i + 1].data);
			__builtin_prefetch(frames[i + 1].data + 64);
			if (frames[i + 1].length >= TIL_LARGE_FRAME)
				next = frames[i + 1].data + 64;
		}
		link->counters.port_rcv_bytes += frames[i].length;

		int owner = receive_frame(stack, link, &frames[i], next);

		if (til_unlikely(owner != TIL_CONSUMED)) {
			frames[i].owner = (uint16_t)owner;
			strays |= UINT64_C(1) << i % 64;
			link->counters.strays++;
		}
	}
	return strays;
}

/* Unreliable datagram queue pairs. A datagram is copied as it is posted, and completes at once. */
#include "net/network.h"
#include "net/sharing.h"
#include "rc/qp.h"
#include <errno.h>

/* A Q_Key with this bit in a work request stands for the queue pair's own. */
#define OWN_QKEY 0x80000000u
enum {
	BACKLOG_BYTES = 256 << 10
};

static int fail_request(struct til_qp *qp, const struct til_send_wr *wr, uint32_t length, enum til_wc_status status,
                        const char *fault)
{
	char peer[TIL_ADDRESS_TEXT_MAX];

	til_send_complete(qp, wr->wr_id, wr->opcode, length, status);
	til_qp_fail(qp, NULL, status, "a datagram of %u bytes to %s %s", length, til_address_format(wr->ud.peer, peer),
	            fault);
	return 0;
}

int til_ud_post(struct til_qp *qp, const struct til_send_wr *wr, uint32_t length)
{
	char peer[TIL_ADDRESS_TEXT_MAX];
	uint8_t payload[TIL_MAX_PATH_MTU];

	if ((wr->opcode != TIL_WR_SEND && wr->opcode != TIL_WR_SEND_WITH_IMM) || !wr->ud.peer ||
	    wr->ud.qp_num > TIL_24_BITS)
		return til_fail(-EINVAL, "a UD queue pair takes only SENDs, each with ud.peer and a 24-bit ud.qp_num");

	bool by_gid = til_is_named_by_gid(qp->stack, wr->ud.peer);
	struct til_address address = by_gid ? til_sharing_locate(qp->stack, wr->ud.peer, wr->ud.qp_num)
	                                    : til_with_default_port(*wr->ud.peer);
	uint32_t mtu = by_gid ? til_sharing_datagram_mtu(qp->stack, &address) : til_stack_path_mtu(qp->stack, &address);

	if (!mtu)
		return til_fail(-ENETUNREACH, "no link that is up reaches %s", til_address_format(wr->ud.peer, peer));
	if (length > mtu)
		return fail_request(qp, wr, length, TIL_WC_LOC_LEN_ERR, "is longer than the path MTU");
	if (!(wr->flags & TIL_SEND_INLINE) && til_sges_find_fault(qp->pd, wr->sges, wr->sge_count, 0))
		return fail_request(qp, wr, length, TIL_WC_LOC_PROT_ERR,
		                    "names memory that its local key does not cover");

	struct til_datagram datagram = {
	        .peer = address,
	        .qp_num = wr->ud.qp_num,
	        .source_qp_num = qp->qp_num,
	        .qkey = wr->ud.qkey & OWN_QKEY ? qp->qkey : wr->ud.qkey,
	        .psn = (uint32_t)qp->counters.tx_packets,
	        .imm_data = wr->imm_data,
	        .length = length,
	        .peer_lcore = wr->ud.qp_num,
	        .spread = qp->qp_num >> TIL_LCORE_BITS,
	        .with_imm = wr->opcode == TIL_WR_SEND_WITH_IMM,
	        .solicited = wr->flags & TIL_SEND_SOLICITED,
	};

	til_sges_gather(wr->sges, 0, payload, length);
	int refused = by_gid ? til_sharing_send_datagram(qp->stack, &datagram, payload, BACKLOG_BYTES)
	                     : til_datagram_send(qp->stack, &datagram, payload, BACKLOG_BYTES);

	if (refused && !(wr->flags & TIL_SEND_MAY_DROP))
		return -EAGAIN;
	til_counter_add(&qp->counters.tx_packets, 1);
	til_counter_add(&qp->counters.tx_bytes, length);
	if ((wr->flags | qp->requester.forced_flags) & TIL_SEND_SIGNALED &&
	    !til_send_complete(qp, wr->wr_id, wr->opcode, length, TIL_WC_SUCCESS))
		til_qp_fail_on_overrun(qp);
	return 0;
}

/* A receive starts with the IPv6 header, or with 20 zeros and the IPv4 one. */
static void fill_receive(struct til_qp *qp, const struct til_packet *packet)
{
	size_t ip_header_size = qp->stack->ipv4 ? sizeof(struct til_ipv4) : sizeof(struct til_ipv6);
	uint8_t grh[TIL_GRH_SIZE] = {0};

	memcpy(grh + sizeof(grh) - ip_header_size, packet->ip, ip_header_size);
	til_sges_scatter(qp->receive.sges, 0, grh, sizeof(grh));
	til_sges_scatter(qp->receive.sges, sizeof(grh), packet->payload, packet->length);
}

static void deliver(struct til_qp *qp, const struct til_packet *packet)
{
	const struct til_deth *deth = (const void *)packet->extension;
	const struct til_receive *receive = &qp->receive;
	struct til_wc wc = {
	        .opcode = TIL_WC_RECV,
	        .byte_len = TIL_GRH_SIZE + packet->length,
	        .imm_data = til_packet_imm(packet),
	        .src_qp = be32toh(deth->source_qp_num) & TIL_24_BITS,
	        .flags = TIL_WC_GRH | (packet->traits & TIL_HAS_IMM ? TIL_WC_WITH_IMM : 0),
	};

	if (til_sges_find_fault(qp->srq ? qp->srq->pd : qp->pd, receive->sges, receive->sge_count,
	                        TIL_ACCESS_LOCAL_WRITE))
		wc.status = TIL_WC_LOC_PROT_ERR;
	else if (wc.byte_len > receive->length) /* Any host may send it, so only this receive fails. */
		wc.status = TIL_WC_LOC_LEN_ERR;
	else
		fill_receive(qp, packet);
	til_counter_add(&qp->counters.resp_local_length_error, wc.status == TIL_WC_LOC_LEN_ERR);
	if (!til_qp_complete_receive(qp, packet, wc))
		til_qp_fail_on_overrun(qp);
	else if (wc.status == TIL_WC_LOC_PROT_ERR)
		til_qp_fail(qp, NULL, wc.status, "a receive names memory that its local key does not let it write");
}

static void accept_datagram(struct til_qp *qp, const struct til_packet *packet)
{
	uint32_t flags =
	        TIL_PAYLOAD_FIRST | TIL_PAYLOAD_LAST | (packet->traits & TIL_HAS_IMM ? TIL_PAYLOAD_WITH_IMM : 0);

	til_counter_add(&qp->counters.rx_packets, 1);
	til_counter_add(&qp->counters.rx_bytes, packet->length);
	if (qp->recv_sink)
		qp->recv_sink(qp->context, &(struct til_payload){packet->payload, packet->length, flags, 0,
		                                                 til_packet_imm(packet), qp});
	else if (til_qp_take_receive(qp))
		deliver(qp, packet);
	else
		til_counter_add(&qp->counters.out_of_buffer, 1);
}

void til_ud_receive(struct til_qp *qp, struct til_link *link, const struct til_packet *packet)
{
	const struct til_deth *deth = (const void *)packet->extension;

	if (!(packet->traits & TIL_IS_DATAGRAM))
		til_counter_add(&link->counters.drop_bad_opcode, 1);
	else if (qp->state != TIL_QP_RTR && qp->state != TIL_QP_RTS)
		til_counter_add(&link->counters.drop_qp_state, 1);
	else if (be32toh(deth->qkey) != qp->qkey)
		til_counter_add(&link->counters.drop_bad_qkey, 1);
	else
		accept_datagram(qp, packet);
}

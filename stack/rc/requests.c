/* Turning the send queue into packets. */
#include "rc/qp.h"

/* Half of the PSN space: any more in flight, and a duplicate would look like a new packet. */
#define MOST_PSNS_IN_FLIGHT (1u << 23)

/* When the stack's unacknowledged requests take more memory than this, early ACKs free them to keep the cache warm. */
#define WQE_CACHE_BYTES (64u << 10)
#define FEW_PACKETS 4
#define MANY_PACKETS 16
#define LONGEST_HEADERS 96 /* Through the RETH, on IPv6 with a VLAN tag. */
#define WINDOW_BESIDE_URGENT 32

bool til_wqe_check_keys(struct til_qp *qp, const struct til_wqe *wqe)
{
	unsigned access = til_wqe_needs_response(wqe) ? TIL_ACCESS_LOCAL_WRITE : 0;
	const struct til_sge *sge = til_sges_find_fault(qp->pd, wqe->sges, wqe->sge_count, access);

	if (sge && wqe == qp->requester.oldest)
		til_qp_fail(qp, wqe, TIL_WC_LOC_PROT_ERR, "names %u bytes at %p with local key %#x, but %s",
		            sge->length, sge->address, sge->lkey, til_region_fault(qp->pd, sge->lkey, access));
	return !sge;
}

TIL_INLINE uint32_t payload_size(const struct til_qp *qp, const struct til_wqe *wqe, uint64_t psn)
{
	return (uint32_t)til_min(wqe->length - ((psn - wqe->first_psn) << qp->mtu_shift), qp->path_mtu);
}

/* Whether its keys and the pacer let a packet of @wqe leave now. */
TIL_INLINE bool may_send(struct til_qp *qp, const struct til_wqe *wqe, uint64_t psn)
{
	if (til_unlikely(wqe->flags & TIL_WQE_KEYED) && !til_wqe_check_keys(qp, wqe))
		return false;
	return til_likely(!qp->paced) ||
	       til_congestion_admit(qp, til_wqe_needs_response(wqe) ? 0 : payload_size(qp, wqe, psn), true);
}

/* This and the next are out of line, so that a plain copy saves no registers. */
__attribute__((noinline)) static void fill_by_gathering(struct til_qp *qp, const struct til_wqe *wqe, uint32_t offset,
                                                        uint32_t size, struct til_frame *frame, uint8_t *at)
{
	if (size < TIL_FUSED_COPY_MIN) {
		til_sges_gather(wqe->sges, offset, at, size);
		til_frame_seal(&qp->headers, frame, at + size);
	} else {
		uint32_t crc = til_frame_crc_of_headers(&qp->headers, frame, at);

		til_frame_seal_from(frame, at + size, til_sges_gather_crc(wqe->sges, offset, at, size, crc));
	}
}

__attribute__((noinline)) static void fill_as_link_allows(struct til_qp *qp, const struct til_wqe *wqe, uint32_t offset,
                                                          uint32_t size, struct til_frame *frame, uint8_t *at)
{
	bool resent = wqe->first_psn + (offset >> qp->mtu_shift) < qp->requester.unsent_psn;

	til_qp_fill(qp, frame, at, (const uint8_t *)wqe->sges[0].address + offset, size, resent);
}

static void fill_from_list(struct til_qp *qp, const struct til_wqe *wqe, uint32_t offset, uint32_t size,
                           struct til_frame *frame, uint8_t *at)
{
	if (!size || offset + size > wqe->sges[0].length)
		fill_by_gathering(qp, wqe, offset, size, frame, at);
	else if (size >= TIL_ZERO_COPY_MIN && qp->link->options.reads_in_place)
		fill_as_link_allows(qp, wqe, offset, size, frame, at);
	else
		til_qp_fill_by_copy(qp, frame, at, (const uint8_t *)wqe->sges[0].address + offset, size);
}

const til_data_opcodes *til_requester_opcodes(const struct til_qp *qp)
{
#define OTHER_OPCODES                                                                                                  \
	[TIL_WR_RDMA_WRITE_WITH_IMM] = {{TIL_OP_WRITE_MIDDLE, TIL_OP_WRITE_LAST_IMM},                                  \
	                                {TIL_OP_WRITE_FIRST, TIL_OP_WRITE_ONLY_IMM}},                                  \
	[TIL_WR_SEND] = {{TIL_OP_SEND_MIDDLE, TIL_OP_SEND_LAST}, {TIL_OP_SEND_FIRST, TIL_OP_SEND_ONLY}},               \
	[TIL_WR_SEND_WITH_IMM] = {                                                                                     \
		{TIL_OP_SEND_MIDDLE, TIL_OP_SEND_LAST_IMM},                                                            \
		{TIL_OP_SEND_FIRST, TIL_OP_SEND_ONLY_IMM}                                                              \
	}
	static const til_data_opcodes whole[] = {
	        [TIL_WR_RDMA_WRITE] = {{TIL_OP_WRITE_MIDDLE, TIL_OP_WRITE_LAST},
	                               {TIL_OP_WRITE_FIRST, TIL_OP_WRITE_ONLY}},
	        OTHER_OPCODES,
	};
	static const til_data_opcodes split[] = {
	        [TIL_WR_RDMA_WRITE] = {{TIL_OP_WRITE_ONLY, TIL_OP_WRITE_ONLY}, {TIL_OP_WRITE_ONLY, TIL_OP_WRITE_ONLY}},
	        OTHER_OPCODES,
	};

	return qp->may_split_writes && qp->link->options.sockets && !qp->unbatched ? split : whole;
}

/* Build the packet with @psn of a SEND or WRITE. @ask requests an ACK. */
TIL_INLINE void build_data(struct til_qp *qp, const struct til_wqe *wqe, uint64_t psn, bool ask,
                           struct til_frame *frame)
{
	uint32_t offset = (uint32_t)(psn - wqe->first_psn) << qp->mtu_shift, size = payload_size(qp, wqe, psn);
	bool first = !offset, last = psn + 1 == til_wqe_end(wqe);
	uint8_t opcode = qp->opcodes[wqe->opcode][first][last];
	struct til_opcode_info info = til_opcodes[opcode];
	bool solicited = wqe->flags & TIL_SEND_SOLICITED && last && wqe->opcode != TIL_WR_RDMA_WRITE;
	uint8_t *at =
	        til_frame_begin(&qp->headers, frame, opcode, solicited ? TIL_BTH_SOLICITED : 0,
	                        (psn & TIL_24_BITS) | (ask ? TIL_BTH_ACK_REQUEST : 0), info.extension_size + size);

	if (info.extension_size) {
		if (info.extension_size >= sizeof(struct til_reth))
			*(struct til_reth *)at =
			        (struct til_reth){htobe64(wqe->remote_address + offset), htobe32(wqe->rkey),
			                          htobe32(info.traits & TIL_IS_LAST ? size : wqe->length)};
		at += info.extension_size;
		if (info.traits & TIL_HAS_IMM)
			til_store32(at - 4, wqe->imm_data);
	}
	til_counter_add(&qp->counters.tx_bytes, size);
	if (wqe->flags & TIL_SEND_INLINE)
		til_frame_fill(&qp->headers, frame, at, (const uint8_t *)wqe->sges + offset, size);
	else
		fill_from_list(qp, wqe, offset, size, frame, at);
}

static void build_with_reth(struct til_qp *qp, uint8_t opcode, uint64_t psn, struct til_reth reth,
                            struct til_frame *frame)
{
	uint8_t *at = til_frame_begin(&qp->headers, frame, opcode, 0, (psn & TIL_24_BITS) | TIL_BTH_ACK_REQUEST,
	                              sizeof(reth));

	*(struct til_reth *)at = reth;
	til_frame_seal(&qp->headers, frame, at + sizeof(reth));
}

static void build_atomic(struct til_qp *qp, const struct til_wqe *wqe, struct til_frame *frame)
{
	uint8_t opcode = wqe->opcode == TIL_WR_ATOMIC_CMP_AND_SWP ? TIL_OP_COMPARE_SWAP : TIL_OP_FETCH_ADD;
	uint8_t *at =
	        til_frame_begin(&qp->headers, frame, opcode, 0, (wqe->first_psn & TIL_24_BITS) | TIL_BTH_ACK_REQUEST,
	                        sizeof(struct til_atomic_eth));
	struct til_atomic_operands operands;

	memcpy(&operands, &wqe->sges[1], sizeof(operands));
	*(struct til_atomic_eth *)at =
	        (struct til_atomic_eth){htobe64(wqe->remote_address), htobe32(wqe->rkey), htobe64(operands.swap_or_add),
	                                htobe64(operands.compare)};
	til_frame_seal(&qp->headers, frame, at + sizeof(struct til_atomic_eth));
}

/* Build an atomic request, or a READ request for the @count response packets from @psn on. */
static void build_rd_atomic(struct til_qp *qp, const struct til_wqe *wqe, uint64_t psn, uint32_t count,
                            struct til_frame *frame)
{
	uint64_t offset = (psn - wqe->first_psn) << qp->mtu_shift;
	uint32_t length = (uint32_t)til_min(wqe->length - offset, (uint64_t)count << qp->mtu_shift);

	if (til_wqe_is_atomic(wqe))
		build_atomic(qp, wqe, frame);
	else
		build_with_reth(
		        qp, TIL_OP_READ_REQUEST, psn,
		        (struct til_reth){htobe64(wqe->remote_address + offset), htobe32(wqe->rkey), htobe32(length)},
		        frame);
}

TIL_INLINE uint64_t in_flight(const struct til_requester *requester)
{
	return requester->next_psn - requester->unacked_psn -
	       (til_unlikely(requester->board) ? requester->board->left_network : 0);
}

/* Account for a packet that took @count PSNs from next_psn on. */
TIL_INLINE void note_sent(struct til_qp *qp, const struct til_wqe *wqe, uint32_t count, bool asked)
{
	struct til_requester *requester = &qp->requester;
	uint64_t psn = requester->next_psn;
	bool is_new = psn >= requester->unsent_psn;
	bool first_to_ask = asked && requester->asked_psn <= requester->unacked_psn;

	assert(psn >= requester->unacked_psn && psn + count <= til_wqe_end(wqe));
	requester->next_psn = psn + count;
	if (til_likely(is_new))
		requester->unsent_psn = psn + count;
	else
		til_counter_add(&qp->counters.roce_adp_retrans, 1);
	if (psn + count == til_wqe_end(wqe))
		requester->sending = wqe->next;
	requester->unasked++;
	if (asked) {
		requester->unasked = 0;
		requester->asked_psn = psn + count;
		if (!requester->timing && is_new && qp->selective && !qp->point_to_point) {
			requester->timing = true;
			requester->timed_psn = psn;
			requester->timed_ns = qp->stack->now_ns;
		}
	}
	if (til_unlikely(!requester->deadline_ns || first_to_ask))
		til_retry_restart_timer(qp);
}

/*
 * How many PSNs the next request of a READ or atomic takes; 0 if it must wait. A tillite peer is asked for a long
 * READ in parts, which puts its responses under this end's window.
 */
static uint32_t rd_atomic_span(struct til_qp *qp, const struct til_wqe *wqe, uint64_t room)
{
	const struct til_requester *requester = &qp->requester;
	uint64_t psn = requester->next_psn, span = psn - requester->unacked_psn, left = til_wqe_end(wqe) - psn;

	if (psn < requester->unsent_psn)
		return (uint32_t)til_min(left, requester->unsent_psn - psn);
	if (requester->open_count >= requester->max_rd_atomic)
		return 0;
	if (!qp->selective)
		return span + left <= MOST_PSNS_IN_FLIGHT ? (uint32_t)left : 0;
	room = til_min(room, TIL_SPAN - span);
	qp->congestion.limited |= room < left;
	return room >= til_min(left, requester->window / 4u) ? (uint32_t)til_min(left, room) : 0;
}

static bool send_rd_atomic(struct til_qp *qp, const struct til_wqe *wqe, uint64_t room, struct til_frame *frame)
{
	struct til_requester *requester = &qp->requester;
	uint64_t psn = requester->next_psn;
	uint32_t count = rd_atomic_span(qp, wqe, room);

	if (!count || !may_send(qp, wqe, psn))
		return false;
	assert(psn < requester->unsent_psn || requester->open_count < TIL_MAX_RD_ATOMIC);
	if (psn >= requester->unsent_psn)
		requester->open_ends[(requester->open_head + requester->open_count++) % TIL_MAX_RD_ATOMIC] =
		        psn + count;
	build_rd_atomic(qp, wqe, psn, count, frame);
	note_sent(qp, wqe, count, true);
	return true;
}

TIL_INLINE bool wqes_exceed_cache(const struct til_requester *requester, const struct til_wqe *wqe)
{
	const struct til_slab *slab = requester->slabs[wqe->is_large];

	return (wqe->is_large || requester->unasked >= FEW_PACKETS) && slab->taken * slab->entry_size > WQE_CACHE_BYTES;
}

/*
 * A point-to-point link is one FIFO, so bulk senders shrink their window while urgent traffic shares it. READs are
 * exempt: their data travels the other way, and they could stall behind packets that requested no ACK.
 */
TIL_INLINE uint32_t bulk_window(const struct til_qp *qp, const struct til_wqe *wqe)
{
	bool yields =
	        qp->point_to_point && qp->stack->now_ns < qp->link->urgent_until_ns && !til_wqe_needs_response(wqe);

	return yields ? (uint32_t)til_min(qp->requester.window, WINDOW_BESIDE_URGENT) : qp->requester.window;
}

/*
 * Whether the last packet of @wqe asks for an ACK. On a socket link, where ACKs are dear and ask_every is large, a long
 * request leaves that to those behind it. So the last in the queue asks if many packets have not.
 */
TIL_INLINE bool asks_at_end(const struct til_qp *qp, const struct til_wqe *wqe, bool on_sockets)
{
	const struct til_requester *requester = &qp->requester;
	bool many_have_not = on_sockets && requester->unasked + 1u >= til_min(requester->small_ask_every, MANY_PACKETS);

	if (!qp->selective)
		return true;
	if (wqe->flags & TIL_SEND_SIGNALED)
		return !(many_have_not && wqe->next);
	return !wqe->next && (many_have_not || wqes_exceed_cache(requester, wqe));
}

TIL_INLINE bool send_next(struct til_qp *qp, const struct til_wqe *wqe, struct til_frame *frame, bool on_sockets)
{
	struct til_requester *requester = &qp->requester;
	uint64_t psn = requester->next_psn, flight = in_flight(requester);
	bool small = wqe->length < qp->path_mtu;
	uint32_t window = small ? requester->small_window : bulk_window(qp, wqe);

	if (til_unlikely(flight >= window || psn - requester->unacked_psn >= TIL_SPAN)) {
		qp->congestion.limited = true;
		return false;
	}
	if (til_unlikely(wqe->flags & TIL_SEND_FENCE) && requester->open_count &&
	    wqe->first_psn == requester->unsent_psn)
		return false;
	if (til_unlikely(til_wqe_needs_response(wqe)))
		return send_rd_atomic(qp, wqe, window - flight, frame);
	if (!may_send(qp, wqe, psn))
		return false;

	bool ask = requester->unasked + 1 >= (small ? requester->small_ask_every : requester->ask_every);

	ask |= psn + 1 == til_wqe_end(wqe) && asks_at_end(qp, wqe, on_sockets);
	ask |= flight + 1 >= window && requester->asked_psn <= requester->unacked_psn;
	build_data(qp, wqe, psn, ask, frame);
	note_sent(qp, wqe, 1, ask);
	return true;
}

static unsigned resend_lost(struct til_qp *qp, struct til_frame *frames, unsigned n)
{
	struct til_requester *requester = &qp->requester;
	struct til_scoreboard *board = requester->board;
	const struct til_wqe *wqe = requester->oldest;
	uint64_t psn = requester->unacked_psn;
	unsigned made = 0;

	for (; made < n && board->lost; made++) {
		psn = til_scoreboard_next_lost(board, psn);
		while (psn >= til_wqe_end(wqe))
			wqe = wqe->next;
		if (!board->probes && psn != requester->unacked_psn && in_flight(requester) >= requester->window)
			break;
		if (!may_send(qp, wqe, psn))
			break;
		uint64_t room = til_max(requester->window - til_min(in_flight(requester), requester->window), 1);
		uint64_t end_psn = til_wqe_needs_response(wqe) ? til_min(til_wqe_end(wqe), psn + room) : psn + 1;
		uint32_t count = til_scoreboard_lost_run(board, psn, end_psn);

		if (til_wqe_needs_response(wqe))
			build_rd_atomic(qp, wqe, psn, count, &frames[made]);
		else
			build_data(qp, wqe, psn, true, &frames[made]);
		til_scoreboard_resent(qp, psn, count);
		til_counter_add(&qp->counters.roce_adp_retrans, 1);
	}
	return made;
}

/*
 * An empty WRITE with a PSN already acknowledged: any responder answers it, and none executes it. To a tillite peer it
 * also says how far this end has sent, so that the answer shows what is missing.
 */
static void build_probe(struct til_qp *qp, struct til_frame *frame)
{
	struct til_requester *requester = &qp->requester;
	struct til_reth reth = {.address = qp->selective ? htobe64(requester->next_psn & TIL_24_BITS) : 0};

	requester->probe_due = false;
	build_with_reth(qp, TIL_OP_WRITE_ONLY, requester->unacked_psn - (qp->selective ? TIL_PROBE_DISTANCE : 1), reth,
	                frame);
}

__attribute__((noinline)) static unsigned send_repairs(struct til_qp *qp, struct til_frame *frames, unsigned n)
{
	unsigned made = 0;

	if (n && qp->requester.probe_due)
		build_probe(qp, &frames[made++]);
	return qp->requester.board ? made + resend_lost(qp, frames + made, n - made) : made;
}

/* How many packets after the one just sent would be full, new, in the middle of @wqe and not ask for an ACK. */
static uint64_t plain_packets_ahead(const struct til_qp *qp, const struct til_wqe *wqe)
{
	const struct til_requester *requester = &qp->requester;
	uint64_t psn = requester->next_psn, ask_psn = psn + requester->ask_every - requester->unasked;
	uint64_t end_psn = til_min(til_min(til_wqe_end(wqe), ask_psn), requester->unacked_psn + requester->window);

	if (wqe != requester->sending || wqe->sge_count != 1 || psn != requester->unsent_psn || requester->board ||
	    qp->paced)
		return 0;
	return til_max(end_psn, psn + 1) - psn - 1;
}

/* Make up to @n more packets of @wqe by editing copies of @model, which was just built with an external payload. */
static unsigned continue_run(struct til_qp *qp, const struct til_wqe *wqe, struct til_frame *model, unsigned n)
{
	struct til_requester *requester = &qp->requester;
	uint8_t opcode = qp->opcodes[wqe->opcode][false][false];
	size_t bth_at = qp->headers.bth_at;

	if (model->data[bth_at] != opcode)
		return 0;
	n = (unsigned)til_min(n, plain_packets_ahead(qp, wqe));
	for (struct til_frame *frame = model + 1; frame <= model + n; frame++) {
		struct til_bth *bth = (void *)(frame->data + bth_at);
		uint64_t psn = requester->next_psn++, offset = (psn - wqe->first_psn) << qp->mtu_shift;

		memcpy(frame->data, model->data, LONGEST_HEADERS);
		bth->psn = htobe32(psn & TIL_24_BITS);
		if (opcode == TIL_OP_WRITE_ONLY)
			((struct til_reth *)(bth + 1))->address = htobe64(wqe->remote_address + offset);
		*frame = (struct til_frame){frame->data, model->length, model->owner, model->external_length,
		                            (const uint8_t *)wqe->sges[0].address + offset};
	}
	requester->unsent_psn += n;
	requester->unasked += n;
	til_counter_add(&qp->counters.tx_bytes, (uint64_t)n << qp->mtu_shift);
	return n;
}

TIL_INLINE unsigned transmit(struct til_qp *qp, struct til_frame *frames, unsigned n, bool on_sockets)
{
	struct til_requester *requester = &qp->requester;
	unsigned made = 0;

	if (til_unlikely(requester->board || requester->probe_due)) {
		made = send_repairs(qp, frames, n);
		if (requester->board && requester->board->lost)
			return made;
	}
	for (const struct til_wqe *wqe;
	     made < n && (wqe = requester->sending) && send_next(qp, wqe, &frames[made], on_sockets); made++)
		if (on_sockets && frames[made].external_length)
			made += continue_run(qp, wqe, &frames[made], n - made - 1);
	return made;
}

unsigned til_requester_transmit(struct til_qp *qp, struct til_frame *frames, unsigned n)
{
	return transmit(qp, frames, n, false);
}

unsigned til_requester_transmit_runs(struct til_qp *qp, struct til_frame *frames, unsigned n)
{
	return transmit(qp, frames, n, true);
}

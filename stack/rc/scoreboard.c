#include "rc/qp.h"

enum fate {
	IN_FLIGHT,
	AT_PEER, /* Held there behind a gap. */
	LOST,
	DONE, /* Executed, or its response is held here. */
};

static void set_fate(struct til_scoreboard *board, uint64_t psn, enum fate fate)
{
	uint8_t *old = &board->fates[psn % TIL_SPAN];

	board->landed += (uint32_t)((fate != IN_FLIGHT) - (*old != IN_FLIGHT));
	board->lost += (uint32_t)((fate == LOST) - (*old == LOST));
	*old = (uint8_t)fate;
}

/* The board, reaching at least to @end_psn. NULL with no memory, which leaves the loss to a later timeout. */
static struct til_scoreboard *cover(struct til_qp *qp, uint64_t end_psn)
{
	struct til_requester *requester = &qp->requester;
	struct til_scoreboard *board = requester->board;

	if (!board) {
		board = requester->board = til_pool_get(&qp->stack->scoreboards);
		if (!board)
			return NULL;
		*board = (struct til_scoreboard){.end_psn = requester->unacked_psn};
	}
	for (; board->end_psn < end_psn; board->end_psn++) {
		board->fates[board->end_psn % TIL_SPAN] = IN_FLIGHT;
		board->proofs[board->end_psn % TIL_SPAN] = 0;
	}
	return board;
}

static bool holds(struct til_holdings holdings, uint64_t index)
{
	return index < holdings.count && holdings.bits[index / 8] >> index % 8 & 1;
}

/* Frames of a flow keep their order, so a packet is lost as soon as one that left after it has arrived. */
void til_scoreboard_judge(struct til_qp *qp, uint64_t seen_psn, struct til_holdings holdings)
{
	struct til_requester *requester = &qp->requester;
	const struct til_wqe *wqe = requester->oldest;
	uint64_t end_psn = til_min(seen_psn, requester->next_psn), newest_lost = 0;
	struct til_scoreboard *board = end_psn > requester->unacked_psn ? cover(qp, end_psn) : NULL;
	uint32_t newly_lost = 0;

	for (uint64_t psn = requester->unacked_psn; board && psn < end_psn; psn++) {
		enum fate fate = board->fates[psn % TIL_SPAN];

		if (psn == til_wqe_end(wqe))
			wqe = wqe->next;
		if (fate == DONE)
			continue;
		if (psn < requester->executed_psn && !til_wqe_is_answered(wqe)) {
			set_fate(board, psn, DONE);
		} else if (holds(holdings, psn - requester->executed_psn)) {
			set_fate(board, psn, AT_PEER);
		} else if (fate != LOST && seen_psn > psn + board->proofs[psn % TIL_SPAN]) {
			set_fate(board, psn, LOST);
			/* A run of responses may be missing for one lost request. */
			newly_lost += !til_wqe_is_answered(wqe) || psn != newest_lost + 1;
			newest_lost = psn;
		}
	}
	if (newly_lost)
		til_congestion_on_loss(qp, newest_lost, newly_lost);
}

void til_scoreboard_hold(struct til_qp *qp, uint64_t psn, const struct til_packet *packet)
{
	struct til_scoreboard *board = psn < qp->requester.next_psn ? cover(qp, psn + 1) : NULL;

	if (board && til_hold_add(qp, &board->responses, psn, packet))
		set_fate(board, psn, DONE);
}

void til_scoreboard_expire(struct til_qp *qp)
{
	if (qp->requester.board)
		memset(qp->requester.board->proofs, 0, sizeof(qp->requester.board->proofs));
}

void til_scoreboard_probe(struct til_qp *qp)
{
	struct til_requester *requester = &qp->requester;
	struct til_scoreboard *board = cover(qp, requester->next_psn);

	if (!board)
		return;
	til_scoreboard_expire(qp);
	set_fate(board, requester->unacked_psn, LOST);
	if (board->fates[(requester->next_psn - 1) % TIL_SPAN] != DONE)
		set_fate(board, requester->next_psn - 1, LOST);
	board->probes = (uint32_t)til_min(board->lost, 2);
}

uint64_t til_scoreboard_next_lost(const struct til_scoreboard *board, uint64_t psn)
{
	while (board->fates[psn % TIL_SPAN] != LOST)
		psn++;
	return psn;
}

uint32_t til_scoreboard_lost_run(const struct til_scoreboard *board, uint64_t psn, uint64_t end_psn)
{
	uint32_t count = 0;

	while (psn + count < til_min(end_psn, board->end_psn) && board->fates[(psn + count) % TIL_SPAN] == LOST)
		count++;
	return count;
}

void til_scoreboard_resent(struct til_qp *qp, uint64_t psn, uint32_t count)
{
	struct til_requester *requester = &qp->requester;
	struct til_scoreboard *board = requester->board;

	/* An answer could be to either copy. */
	if (requester->timed_psn - psn < count)
		requester->timing = false;
	if (psn == requester->unacked_psn)
		til_retry_restart_clock(qp);
	board->probes -= board->probes > 0;
	for (uint64_t end_psn = psn + count; psn < end_psn; psn++) {
		set_fate(board, psn, IN_FLIGHT);
		board->proofs[psn % TIL_SPAN] = (uint16_t)(requester->next_psn - psn);
	}
}

void til_scoreboard_advance(struct til_qp *qp, uint64_t old_psn)
{
	struct til_requester *requester = &qp->requester;

	if (requester->unacked_psn >= requester->board->end_psn) {
		til_scoreboard_drop(qp);
		return;
	}
	for (uint64_t psn = old_psn; psn < requester->unacked_psn; psn++)
		set_fate(requester->board, psn, IN_FLIGHT);
}

void til_scoreboard_drop(struct til_qp *qp)
{
	struct til_scoreboard *board = qp->requester.board;

	if (!board)
		return;
	til_hold_clear(qp->stack, &board->responses);
	til_pool_put(&qp->stack->scoreboards, board);
	qp->requester.board = NULL;
}

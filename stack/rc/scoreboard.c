#include "rc/qp.h"

enum packet_state {
	IN_FLIGHT,
	AT_PEER, /* Held there behind a gap. */
	LOST,
	DONE, /* Executed, or its response is held here. */
};

static void set_state(struct til_scoreboard *board, uint64_t psn, enum packet_state state)
{
	uint8_t *old = &board->states[psn % TIL_SPAN];

	board->left_network += (uint32_t)((state != IN_FLIGHT) - (*old != IN_FLIGHT));
	board->lost += (uint32_t)((state == LOST) - (*old == LOST));
	*old = (uint8_t)state;
}

/* Make or extend the scoreboard to reach @end_psn. NULL without memory; a later timeout then repairs the loss. */
static struct til_scoreboard *cover(struct til_qp *qp, uint64_t end_psn)
{
	struct til_requester *requester = &qp->requester;
	struct til_scoreboard *board = requester->board;

	assert(end_psn <= requester->unacked_psn + TIL_SPAN);
	if (!board) {
		board = requester->board = til_pool_get(&qp->stack->scoreboards);
		if (!board)
			return NULL;
		*board = (struct til_scoreboard){.end_psn = requester->unacked_psn};
	}
	for (; board->end_psn < end_psn; board->end_psn++) {
		board->states[board->end_psn % TIL_SPAN] = IN_FLIGHT;
		board->loss_distances[board->end_psn % TIL_SPAN] = 0;
	}
	return board;
}

static bool holds(struct til_sack sack, uint64_t index)
{
	return index < sack.count && sack.bits[index / 8] >> index % 8 & 1;
}

/* Frames of a flow keep their order, so a packet is lost as soon as one that left after it has arrived. */
void til_scoreboard_detect_loss(struct til_qp *qp, uint64_t seen_psn, struct til_sack sack)
{
	struct til_requester *requester = &qp->requester;
	const struct til_wqe *wqe = requester->oldest;
	uint64_t end_psn = til_min(seen_psn, requester->next_psn), newest_lost = 0;
	struct til_scoreboard *board = end_psn > requester->unacked_psn ? cover(qp, end_psn) : NULL;
	uint32_t newly_lost = 0;

	for (uint64_t psn = requester->unacked_psn; board && psn < end_psn; psn++) {
		enum packet_state state = board->states[psn % TIL_SPAN];

		if (psn == til_wqe_end(wqe))
			wqe = wqe->next;
		if (state == DONE)
			continue;
		if (psn < requester->executed_psn && !til_wqe_needs_response(wqe)) {
			set_state(board, psn, DONE);
		} else if (holds(sack, psn - requester->executed_psn)) {
			set_state(board, psn, AT_PEER);
		} else if (state != LOST && seen_psn > psn + board->loss_distances[psn % TIL_SPAN]) {
			set_state(board, psn, LOST);
			/* A run of missing READ responses counts once: perhaps only their request was lost. */
			newly_lost += !til_wqe_needs_response(wqe) || psn != newest_lost + 1;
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
		set_state(board, psn, DONE);
}

void til_scoreboard_expire(struct til_qp *qp)
{
	if (qp->requester.board)
		memset(qp->requester.board->loss_distances, 0, sizeof(qp->requester.board->loss_distances));
}

void til_scoreboard_probe(struct til_qp *qp)
{
	struct til_requester *requester = &qp->requester;
	struct til_scoreboard *board = cover(qp, requester->next_psn);

	if (!board)
		return;
	til_scoreboard_expire(qp);
	set_state(board, requester->unacked_psn, LOST);
	if (board->states[(requester->next_psn - 1) % TIL_SPAN] != DONE)
		set_state(board, requester->next_psn - 1, LOST);
	board->probes = (uint32_t)til_min(board->lost, 2);
}

uint64_t til_scoreboard_next_lost(const struct til_scoreboard *board, uint64_t psn)
{
	assert(board->lost);
	while (board->states[psn % TIL_SPAN] != LOST)
		psn++;
	return psn;
}

uint32_t til_scoreboard_lost_run(const struct til_scoreboard *board, uint64_t psn, uint64_t end_psn)
{
	uint32_t count = 0;

	while (psn + count < til_min(end_psn, board->end_psn) && board->states[(psn + count) % TIL_SPAN] == LOST)
		count++;
	return count;
}

void til_scoreboard_resent(struct til_qp *qp, uint64_t psn, uint32_t count)
{
	struct til_requester *requester = &qp->requester;
	struct til_scoreboard *board = requester->board;

	/* Karn's rule: an ACK could be for either copy, so it is no round-trip sample. */
	if (requester->timed_psn - psn < count)
		requester->timing = false;
	if (psn == requester->unacked_psn)
		til_retry_restart_timer(qp);
	board->probes -= board->probes > 0;
	for (uint64_t end_psn = psn + count; psn < end_psn; psn++) {
		set_state(board, psn, IN_FLIGHT);
		board->loss_distances[psn % TIL_SPAN] = (uint16_t)(requester->next_psn - psn);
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
		set_state(requester->board, psn, IN_FLIGHT);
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

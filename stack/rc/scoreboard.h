/* What a selective-repeat requester knows of each packet in flight, while some are missing. */
#ifndef TIL_RC_SCOREBOARD_H
#define TIL_RC_SCOREBOARD_H

#include "rc/hold.h"
#include "rc/requester.h"

/* It covers the PSNs from unacked_psn up to @end_psn, indexed modulo TIL_SPAN. Later ones count as in flight. */
struct til_scoreboard {
	uint64_t end_psn;
	uint32_t left_network; /* Covered packets that are not in flight, lost ones included. */
	uint32_t lost;
	uint32_t probes; /* Lost packets that may be sent whatever the window. */
	struct til_hold responses;
	uint8_t states[TIL_SPAN];
	/* A packet is lost once the peer has seen this far past it: 0 at first, and up to next_psn after a resend. */
	uint16_t loss_distances[TIL_SPAN];
};

/* A selective NAK's bitmap: bit i says that the responder holds executed_psn + i. */
struct til_sack {
	const uint8_t *bits;
	uint32_t count;
};

/* The packet just before @seen_psn has arrived. Mark as lost the earlier ones that are neither executed nor held. */
void til_scoreboard_detect_loss(struct til_qp *qp, uint64_t seen_psn, struct til_sack sack);
/* Keep a response that arrived out of order. */
void til_scoreboard_hold(struct til_qp *qp, uint64_t psn, const struct til_packet *packet);
/* After a timeout: let the next NAK mark resent packets as lost again. */
void til_scoreboard_expire(struct til_qp *qp);
/* After a timeout: resend the oldest and the newest packet, so that the peer's reply shows what is missing. */
void til_scoreboard_probe(struct til_qp *qp);
/* The first lost PSN from @psn on. There must be one. */
uint64_t til_scoreboard_next_lost(const struct til_scoreboard *board, uint64_t psn);
/* How many PSNs in a row are lost, from @psn up to @end_psn. */
uint32_t til_scoreboard_lost_run(const struct til_scoreboard *board, uint64_t psn, uint64_t end_psn);
void til_scoreboard_resent(struct til_qp *qp, uint64_t psn, uint32_t count);
/* Call when unacked_psn has moved on from @old_psn. It frees the scoreboard once that covers nothing. */
void til_scoreboard_advance(struct til_qp *qp, uint64_t old_psn);
void til_scoreboard_drop(struct til_qp *qp);

#endif

/* What a selective-repeat requester knows of each packet in flight, while some are missing. */
#ifndef TIL_RC_SCOREBOARD_H
#define TIL_RC_SCOREBOARD_H

#include "rc/hold.h"
#include "rc/requester.h"

/* It covers the PSNs from unacked_psn up to @end_psn, each at its value modulo TIL_SPAN. Later ones are in flight. */
struct til_scoreboard {
	uint64_t end_psn;
	uint32_t landed; /* Covered packets that are not in flight, lost ones included. */
	uint32_t lost;
	uint32_t probes; /* Lost packets that may be sent whatever the window. */
	struct til_hold responses;
	uint8_t fates[TIL_SPAN];
	/* How far past its own PSN one must arrive to prove a packet lost: 0, or next_psn when it was last resent. */
	uint16_t proofs[TIL_SPAN];
};

/* A selective NAK's bitmap: bit i says that the responder holds executed_psn + i. */
struct til_holdings {
	const uint8_t *bits;
	uint32_t count;
};

/* Something just before @seen_psn has arrived, so what left earlier and is unaccounted for is lost. */
void til_scoreboard_judge(struct til_qp *qp, uint64_t seen_psn, struct til_holdings holdings);
/* Keep a response that came ahead of its turn. */
void til_scoreboard_hold(struct til_qp *qp, uint64_t psn, const struct til_packet *packet);
/* Whatever was resent has had its time, so it is lost if the next answer lacks it. */
void til_scoreboard_expire(struct til_qp *qp);
/* Nothing is heard: have the oldest and the newest packet sent again, so that the answer shows what is missing. */
void til_scoreboard_probe(struct til_qp *qp);
/* The first lost PSN from @psn on. There must be one. */
uint64_t til_scoreboard_next_lost(const struct til_scoreboard *board, uint64_t psn);
/* How many PSNs in a row are lost, from @psn up to @end_psn. */
uint32_t til_scoreboard_lost_run(const struct til_scoreboard *board, uint64_t psn, uint64_t end_psn);
void til_scoreboard_resent(struct til_qp *qp, uint64_t psn, uint32_t count);
/* unacked_psn has moved on from @old_psn. The board goes once it covers nothing. */
void til_scoreboard_advance(struct til_qp *qp, uint64_t old_psn);
void til_scoreboard_drop(struct til_qp *qp);

#endif

/* The side of a queue pair that executes the peer's requests and answers them. PSNs are counted in 64 bits. */
#ifndef TIL_RC_RESPONDER_H
#define TIL_RC_RESPONDER_H

#include "rc/hold.h"

#define TIL_MAX_RESPONSES (3 * TIL_MAX_RD_ATOMIC)

/* Responses that are still to be sent for one READ or atomic. */
struct til_response {
	uint64_t psn;
	uint64_t address; /* Or an atomic's result. */
	uint32_t length;
	uint32_t rkey;
	uint32_t msn;
	bool atomic, begun, replay;
};

struct til_responses {
	struct til_response waiting[TIL_MAX_RESPONSES]; /* In PSN order. Replays may take two thirds. */
	struct {
		uint64_t psn, result;
	} atomics[TIL_MAX_RD_ATOMIC];
	unsigned atomic_count;
};

struct til_responder {
	uint64_t expected_psn;
	/* The newest executed PSN of a SEND or WRITE. Never a READ's: Linux would complete it without its data. */
	uint64_t ackable_psn;
	uint64_t delayed_ack_ns; /* When the delayed ACK is due; 0 if none is owed. */
	uint64_t acked_ns;
	uint64_t address; /* Of the open WRITE's next byte. */
	uint32_t msn;
	uint32_t done, left; /* Bytes of the open message; @left only of a WRITE. */
	uint32_t rkey;
	uint8_t open;              /* TIL_IS_SEND, TIL_IS_WRITE or 0. */
	uint8_t responses_waiting; /* How many are in @responses. ACKs wait until these have been sent. */
	bool ack_owed;
	bool slow_path; /* A gap, a refusal or a failure keeps packets off the fast path. */
	bool nak_sent;  /* A NAK has asked for @expected_psn, so later packets are dropped without another. */
	bool has_receive;
	bool repeating;  /* The owed ACK is for a duplicate, so it is no round-trip sample. */
	uint8_t nak;     /* The syndrome that the owed ACK bears, if it is a NAK. */
	uint8_t refusal; /* The syndrome of the fatal NAK for @refused_psn; 0 if there is none. */

	uint8_t access, max_dest_rd_atomic, min_rnr_timer;
	uint64_t refused_psn;
	uint32_t repeats; /* How often the peer has retried while @expected_psn stayed at @repeated_psn. */
	uint64_t repeated_psn, repeated_ns;
	uint64_t seen_psn; /* Just past the newest packet that arrived ahead of @expected_psn. */
	struct til_hold hold;
	struct til_responses *responses; /* Made for the first READ or atomic. */
};

/* responder.c */
void til_responder_receive(struct til_qp *qp, struct til_link *link, const struct til_packet *packet);
/* A faster til_responder_receive() for WRITE Middle packets, which carry most data. */
void til_responder_receive_middle(struct til_qp *qp, struct til_link *link, const struct til_packet *packet);
/* Fail the connection with a NAK for @psn, once earlier responses have left. Returns false. */
bool til_responder_refuse(struct til_qp *qp, uint64_t psn, enum til_syndrome syndrome, const char *format, ...)
        TIL_PRINTF(4, 5) TIL_COLD;
/* Whether the connection and the region allow a request. Refuses it if not. */
struct til_region *til_responder_authorize(struct til_qp *qp, const char *operation, uint32_t rkey, uint64_t address,
                                           uint64_t length, unsigned access);

/* responses.c: READs and atomics. The first two return whether the request was executed. */
bool til_respond_to_read(struct til_qp *qp, const struct til_packet *packet);
bool til_respond_to_atomic(struct til_qp *qp, const struct til_packet *packet);
void til_respond_again(struct til_qp *qp, const struct til_packet *packet, uint64_t psn);
unsigned til_responder_transmit(struct til_qp *qp, struct til_frame *frames, unsigned n);
/* How many PSNs a request takes. */
uint32_t til_request_span(const struct til_qp *qp, const struct til_packet *packet);

/* acks.c */
/* Returns how many frames it made, 0 or 1. */
unsigned til_responder_transmit_ack(struct til_qp *qp, struct til_frame *frame);
/* Queue an ACK or NAK that does not depend on the queue pair living on. */
void til_responder_send_now(struct til_qp *qp, uint8_t syndrome, uint64_t psn);
/* Acknowledge what was executed, before the queue pair stops. */
void til_responder_flush_ack(struct til_qp *qp);
/* Send the fatal NAK and fail. */
void til_responder_conclude_refusal(struct til_qp *qp);
/* A request reached a failed queue pair: send a tillite peer the fatal NAK again, in case the first was lost. */
void til_responder_repeat_refusal(struct til_qp *qp);

#endif

/*
 * The side of a queue pair that sends requests and receives their responses. PSNs are counted in 64 bits, and cut to
 * 24 only on the wire.
 */
#ifndef TIL_RC_REQUESTER_H
#define TIL_RC_REQUESTER_H

#include "core/core.h"
#include "wire/packet.h"

/* With selective repeat, the most PSNs from the oldest that is unacknowledged to the newest sent. */
#define TIL_SPAN 2048u
/* The delayed ACK: how long a responder may wait to acknowledge a packet that did not request it. */
#define TIL_DELAYED_ACK_NS 100000u
#define TIL_DELAYED_ACK_LOSSLESS_NS 50000000u

/* A tail-loss probe has a PSN this far behind the oldest in flight, so it cannot be taken for a real duplicate. */
#define TIL_PROBE_DISTANCE (1u << 22)

/* In til_wqe.flags, beside enum til_send_flags: some entry has a real local key, to be checked at each use. */
#define TIL_WQE_KEYED 0x80u

struct til_atomic_operands {
	uint64_t swap_or_add, compare;
};

/* A posted request. Inline data lies in place of @sges; an atomic's operands follow its one entry. */
struct til_wqe {
	struct til_wqe *next;
	uint64_t wr_id;
	uint64_t first_psn;
	uint64_t remote_address;
	uint32_t packets;
	uint32_t length;
	uint32_t rkey;
	uint32_t imm_data;
	uint8_t opcode;
	uint8_t flags;
	uint8_t sge_count;
	bool is_large;
	struct til_sge sges[];
};

/* Fits any scatter-gather list, or a little inline data. A request with more inline data takes a large entry. */
#define TIL_SMALL_WQE_SIZE 192u
_Static_assert(sizeof(struct til_wqe) + TIL_MAX_SGE * sizeof(struct til_sge) <= TIL_SMALL_WQE_SIZE, "a list fits");

struct til_requester {
	struct til_wqe *oldest, *newest;
	struct til_wqe *sending;      /* Holds @next_psn; NULL when all is sent. */
	struct til_slab *slabs[2];    /* By til_wqe.is_large. */
	uint64_t unacked_psn;         /* The oldest that is not acknowledged. These four are in ascending order. */
	uint64_t next_psn;            /* The next to send. Go-back-N moves it back. */
	uint64_t unsent_psn;          /* The first that has never been sent. */
	uint64_t unassigned_psn;      /* The first of the next request to be posted. */
	uint64_t executed_psn;        /* The peer has executed all before it, though responses may be missing. */
	uint64_t asked_psn;           /* Just past the latest packet that requested an ACK. */
	uint64_t deadline_ns;         /* When the retransmission timer expires; 0 if it is not running. */
	uint64_t rto_ns;              /* The retransmission timeout, before any backoff. */
	struct til_scoreboard *board; /* Only while selective repeat has holes to fill. */
	uint32_t free_slots;          /* Of the send queue. */
	uint16_t window, ask_every;   /* Packets in flight, and between requests for an ACK. */
	uint16_t small_window, small_ask_every; /* The same for messages shorter than the path MTU. */
	uint16_t unasked;                       /* Packets sent since the last that requested an ACK. */
	uint16_t max_inline;
	uint8_t max_sge;
	uint8_t forced_flags;
	uint8_t open_count; /* READs and atomics that await responses. */
	bool timing;        /* The packet with @timed_psn, sent at @timed_ns, is a round-trip sample. */

	uint64_t timed_psn, timed_ns;
	uint64_t progress_ns;
	uint32_t timeouts; /* Since the last progress. */
	uint16_t ramp;     /* A limit on the window that starts small after an RNR NAK; 0 for none. */
	uint8_t backoff;
	uint8_t retries, rnr_naks; /* Since the last progress. */
	bool rewound;   /* It has gone back since the last progress, so further NAKs for the same loss are ignored. */
	bool probe_due; /* A probe is to be sent: an empty duplicate, which the peer must acknowledge. */
	uint8_t open_head;
	uint8_t max_rd_atomic, retry_cnt, rnr_retry;
	uint64_t rnr_until_ns;
	uint64_t answered_ns; /* When the latest ACK, NAK or response arrived that may have completed nothing. */
	uint64_t ack_timeout_ns;
	uint64_t stalled_ns, stalled_packets; /* Since when tx_packets has stayed at this value with work queued. */
	uint32_t stalled_checks;
	uint64_t open_ends[TIL_MAX_RD_ATOMIC]; /* A ring, from @open_head: the PSN after each open READ or atomic. */
};

static inline uint64_t til_wqe_end(const struct til_wqe *wqe)
{
	return wqe->first_psn + wqe->packets;
}

/* Whether it is a READ or an atomic, which a response completes and an ACK does not. */
static inline bool til_wqe_needs_response(const struct til_wqe *wqe)
{
	return wqe->opcode >= TIL_WR_RDMA_READ;
}

static inline bool til_wqe_is_atomic(const struct til_wqe *wqe)
{
	return wqe->opcode > TIL_WR_RDMA_READ;
}

static inline void til_requester_drop_oldest(struct til_requester *requester)
{
	struct til_wqe *wqe = requester->oldest;

	assert(wqe);
	requester->oldest = wqe->next;
	requester->free_slots++;
	til_slab_return(requester->slabs[wqe->is_large], wqe);
}

/* post.c */
/* False if the completion queue overran. */
bool til_send_complete(struct til_qp *qp, uint64_t wr_id, enum til_wr_opcode opcode, uint32_t length,
                       enum til_wc_status status);
/* Forget every request. */
void til_requester_discard(struct til_requester *requester);
/* Complete every request: @culprit, if any, with @status and the others as flushed. */
void til_requester_flush(struct til_qp *qp, const struct til_wqe *culprit, enum til_wc_status status);

/* requests.c */
unsigned til_requester_transmit(struct til_qp *qp, struct til_frame *frames, unsigned n);
/* The same for a socket link, whose driver seals large frames. Their headers are then cheaper to copy than to build. */
unsigned til_requester_transmit_runs(struct til_qp *qp, struct til_frame *frames, unsigned n);
/* Whether the request's local memory may be used. If not, the queue pair fails once the request is the oldest. */
bool til_wqe_check_keys(struct til_qp *qp, const struct til_wqe *wqe);

/* completer.c */
void til_requester_receive(struct til_qp *qp, const struct til_packet *packet);

/* retry.c */
/* Restart the retransmission timer, or stop it if no ACK or response is expected. */
void til_retry_restart_timer(struct til_qp *qp);
void til_retry_on_progress(struct til_qp *qp);
/* Go-back-N: after a loss, send again from the oldest unacknowledged packet. */
void til_retry_go_back(struct til_qp *qp);
/* The same, but it spends no retry: what was sent went to the wrong place. */
void til_retry_start_over(struct til_qp *qp);
void til_retry_after_rnr(struct til_qp *qp, uint8_t timer_code);
/* Act on whatever is due. Returns when to be called again. */
uint64_t til_retry_on_timer(struct til_qp *qp);

#endif

/* A queue pair, and how its parts call each other. */
#ifndef TIL_RC_QP_H
#define TIL_RC_QP_H

#include "rc/congestion.h"
#include "rc/cq.h"
#include "rc/receive_queue.h"
#include "rc/responder.h"
#include "rc/scoreboard.h"

/* How often a queue pair with work to do is looked at, even if it awaits no answer. */
#define TIL_WATCH_NS 100000000u

/* What packets commonly touch comes first, up to the first counters. */
struct til_qp {
	struct til_stack *stack;
	struct til_link *link; /* NULL while it has none. */
	til_sink_fn *recv_sink;
	void *context;
	uint64_t heard_ns;
	uint32_t heard_psn;
	uint32_t qp_num;
	uint16_t path_mtu;
	uint8_t mtu_shift;
	uint8_t heard_opcode;
	uint8_t state;
	uint8_t type;
	bool established; /* In RTR or RTS, and the peer has been heard. */
	bool routed;      /* @headers lead to the peer over @link. */
	bool selective;
	bool point_to_point;
	bool urgent;
	bool paced;
	bool requests_first;
	uint8_t link_index;
	struct til_address peer;
	struct til_template headers;
	struct til_turn data_turn;
	struct til_timer timer;
	struct til_responder responder;
	struct til_requester requester;
	struct til_turn ack_turn;
	uint8_t events_for_observer, events_for_user; /* A bit for each enum til_event_type. */
	struct til_pd *pd;
	struct til_cq *send_cq, *recv_cq;
	struct til_congestion congestion;
	struct til_qp_counters counters;

	struct til_dcqcn dcqcn;
	struct til_srq *srq;
	struct til_receive_queue receives;
	struct til_receive receive; /* The one that the arriving message fills. */

	uint32_t send_depth;
	uint32_t peer_qp_num;
	uint32_t qkey;
	uint16_t source_port;
	uint8_t home_link; /* Where it returns when that link is back. */
	til_event_fn *observer, *event_handler;
	void *observer_context;
	char *diagnosis;
};

static inline uint32_t til_packets_for(const struct til_qp *qp, uint32_t length)
{
	return length ? ((length - 1) >> qp->mtu_shift) + 1 : 1;
}

static inline void til_line_join(struct til_line *line, struct til_turn *turn)
{
	turn->next = NULL;
	turn->waiting = true;
	*(line->first ? &line->last->next : &line->first) = turn;
	line->last = turn;
}

static inline struct til_line *til_qp_line(const struct til_qp *qp)
{
	return qp->urgent ? &qp->link->urgent : &qp->link->bulk;
}

/* Line up to send requests or responses. */
static inline void til_qp_wake(struct til_qp *qp)
{
	if (qp->data_turn.waiting || til_unlikely(!qp->routed))
		return;
	til_line_join(til_qp_line(qp), &qp->data_turn);
	qp->stack->links_ready |= UINT64_C(1) << qp->link_index;
}

/* Line up to send an ACK, which will cover whatever else has arrived by then. */
static inline void til_qp_owe_ack(struct til_qp *qp)
{
	qp->responder.ack_owed = true;
	if (qp->ack_turn.waiting || til_unlikely(!qp->routed))
		return;
	til_line_join(&qp->link->acks, &qp->ack_turn);
	qp->stack->links_ready |= UINT64_C(1) << qp->link_index;
}

static inline bool til_qp_has_data(const struct til_qp *qp)
{
	const struct til_requester *requester = &qp->requester;

	return requester->sending || qp->responder.answers_waiting || (requester->board && requester->board->lost);
}

static inline void til_qp_remind(struct til_qp *qp, uint64_t due_ns)
{
	til_timer_no_later(&qp->stack->timers, &qp->timer, due_ns);
}

/* Put a payload that is one stretch of the caller's memory into a frame, or leave it for the device to fetch. */
static inline void til_qp_fill(const struct til_qp *qp, struct til_frame *frame, uint8_t *at, const void *payload,
                               uint32_t size)
{
	const struct til_link_options *link = &qp->link->options;

	if (size >= 1024 && size % 4 == 0 && link->reads_in_place &&
	    link->reads_in_place(link->context, payload, size)) {
		if (size == qp->path_mtu)
			til_prefetch_following(payload, size);
		til_frame_attach(&qp->headers, frame, at, payload, size);
	} else if (size == qp->path_mtu) {
		til_frame_fill_stream(&qp->headers, frame, at, payload, size, qp->link->bypasses_cache);
	} else {
		til_frame_fill(&qp->headers, frame, at, payload, size);
	}
}

/* counters.c: take the queue pair out of the stack's table, leaving its counts in the totals. */
void til_qp_retire(struct til_qp *qp);

/* qp.c */
/* Forget requests, completions and the connection. */
void til_qp_reset(struct til_qp *qp);
bool til_qp_take_receive(struct til_qp *qp);
/* Complete the receive that was taken, as @wc says. False if the completion queue overran. */
bool til_qp_complete_receive(struct til_qp *qp, struct til_wc wc);
void til_qp_flush_receives(struct til_qp *qp);

/* events.c */
/* Set a second event handler, for the connection manager, which gets each event before the user's. NULL removes it. */
void til_qp_observe(struct til_qp *qp, til_event_fn *observer, void *context);
void til_qp_on_timer(struct til_timer *timer);
/* No request is left. A short timer that nothing else needs is cheaper to cancel now than to fire out of the cache. */
void til_qp_rest(struct til_qp *qp);
void til_qp_raise(struct til_qp *qp, enum til_event_type type);

/* failure.c */
/* Set the diagnosis, unless there is one: @cause, between the peer and what was last heard from it. */
void til_qp_diagnose(struct til_qp *qp, const char *cause);
/* Enter TIL_QP_ERROR and flush, with no event but that of a shared receive queue. */
void til_qp_stop(struct til_qp *qp, const struct til_wqe *culprit, enum til_wc_status status);
/* Diagnose, stop and tell everybody. The sentence names @culprit, if there is one, before the cause. */
void til_qp_fail(struct til_qp *qp, const struct til_wqe *culprit, enum til_wc_status status, const char *format, ...)
        TIL_PRINTF(4, 5) TIL_COLD;
void til_qp_fail_on_overrun(struct til_qp *qp) TIL_COLD;

/* path.c */
/* The one whose turn it is to take a connection. */
struct til_link *til_path_deal(struct til_qp *qp, uint64_t mask);
/* Send over @link from now on; NULL for none. */
void til_path_move(struct til_qp *qp, struct til_link *link);
/* Look the next hop up again. */
void til_path_refresh(struct til_qp *qp);
/* The peer was heard. Until the next hop is resolved, answer to where that frame came from. */
void til_path_overhear(struct til_qp *qp, const struct til_link *link, const uint8_t source_mac[6]);
/* The peer is silent: check the next hop, and try another link if there is one. */
void til_path_doubt(struct til_qp *qp);
/* The peer repeats itself over @link, so it may not hear this end's. */
void til_path_follow(struct til_qp *qp, struct til_link *link);
void til_path_link_up(struct til_qp *qp, struct til_link *link);
void til_path_link_down(struct til_qp *qp, struct til_link *link, const char *why);

/* ud.c */
int til_ud_post(struct til_qp *qp, const struct til_send_wr *wr, uint32_t length);
void til_ud_receive(struct til_qp *qp, struct til_link *link, const struct til_packet *packet);

#endif

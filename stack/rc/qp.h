/* A queue pair, and how its parts call each other. */
#ifndef TIL_RC_QP_H
#define TIL_RC_QP_H

#include "rc/congestion.h"
#include "rc/cq.h"
#include "rc/receive_queue.h"
#include "rc/responder.h"
#include "rc/scoreboard.h"

/* How often the timer checks a queue pair that has requests queued but none in flight, to notice a stuck link. */
#define TIL_WATCH_NS 100000000u
/* A smaller payload is cheaper to copy than to give the device as a buffer of its own. */
#define TIL_ZERO_COPY_MIN 1024u

/* The opcodes of a kind of work request, by whether the packet is its first, and whether it is its last. */
typedef uint8_t til_data_opcodes[2][2];

/* See hello.c. */
struct til_hello_state {
	struct til_timer timer;
	uint8_t count;
	bool has_met;      /* A hello has come from the peer, so it is tillite. */
	bool is_confirmed; /* The peer has taken this end's hello. */
};

/* The members that every packet uses come first, up to the first few counters: receive.c prefetches that far. */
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
	bool established; /* In RTR or RTS, and a packet has come from the peer. */
	bool routed;      /* The next hop on @link is known, and @headers are filled in. */
	bool selective;   /* Both ends agreed on selective repeat. */
	bool point_to_point;
	bool urgent;
	bool paced;
	bool requests_first;
	uint8_t link_index;
	const til_data_opcodes *opcodes;
	struct til_address peer;
	struct til_template headers;
	struct til_tx_entry data_entry;
	struct til_timer timer;
	struct til_responder responder;
	struct til_requester requester;
	struct til_tx_entry ack_entry;
	uint8_t events_for_observer, events_for_user; /* A bit for each enum til_event_type. */
	struct til_pd *pd;
	struct til_cq *send_cq, *recv_cq;
	struct til_congestion congestion;
	struct til_qp_counters counters;

	struct til_dcqcn dcqcn;
	struct til_srq *srq;
	struct til_receive_queue receives;
	struct til_receive receive; /* The receive that the arriving message is filling. */

	uint32_t send_depth;
	uint32_t peer_qp_num;
	uint32_t qkey;
	uint16_t source_port;
	bool may_split_writes;
	bool unbatched;    /* The peer reads frames off a virtual cable, where merged ones would arrive still merged. */
	uint8_t home_link; /* The link first chosen. After a failover the connection returns to it when it is up. */
	bool named_by_gid; /* The peer was given without a UDP port, to a stack that shares its address. */
	bool lost_peer;    /* Such a peer cannot be reached, as the diagnosis says. The next request fails. */
	struct til_hello_state hello;
	til_event_fn *observer, *event_handler;
	void *observer_context;
	char *diagnosis;
};

static inline bool til_qp_is_connected(const struct til_qp *qp)
{
	return qp->type == TIL_QP_RC && (qp->state == TIL_QP_RTR || qp->state == TIL_QP_RTS);
}

static inline uint32_t til_packets_for(const struct til_qp *qp, uint32_t length)
{
	return length ? ((length - 1) >> qp->mtu_shift) + 1 : 1;
}

static inline void til_tx_queue_push(struct til_tx_queue *queue, struct til_tx_entry *entry)
{
	assert(!entry->queued);
	entry->next = NULL;
	entry->queued = true;
	*(queue->first ? &queue->last->next : &queue->first) = entry;
	queue->last = entry;
}

static inline struct til_tx_queue *til_qp_tx_queue(const struct til_qp *qp)
{
	return qp->urgent ? &qp->link->urgent : &qp->link->bulk;
}

/* Schedule the queue pair to send its requests or responses. */
static inline void til_qp_wake(struct til_qp *qp)
{
	if (qp->data_entry.queued || til_unlikely(!qp->routed))
		return;
	til_tx_queue_push(til_qp_tx_queue(qp), &qp->data_entry);
	qp->stack->links_ready |= UINT64_C(1) << qp->link_index;
}

/* Schedule an ACK. It is built when it is sent, so it also covers whatever arrives until then. */
static inline void til_qp_owe_ack(struct til_qp *qp)
{
	qp->responder.ack_owed = true;
	if (qp->ack_entry.queued || til_unlikely(!qp->routed))
		return;
	til_tx_queue_push(&qp->link->acks, &qp->ack_entry);
	qp->stack->links_ready |= UINT64_C(1) << qp->link_index;
}

static inline bool til_qp_has_data(const struct til_qp *qp)
{
	const struct til_requester *requester = &qp->requester;

	return requester->sending || qp->responder.responses_waiting || (requester->board && requester->board->lost);
}

static inline void til_qp_arm_timer(struct til_qp *qp, uint64_t due_ns)
{
	til_timer_no_later(&qp->stack->timers, &qp->timer, due_ns);
}

TIL_INLINE void til_qp_fill_by_copy(const struct til_qp *qp, struct til_frame *frame, uint8_t *at, const void *payload,
                                    uint32_t size)
{
	if (size == qp->path_mtu)
		til_frame_fill_stream(&qp->headers, frame, at, payload, size, qp->link->bypasses_cache);
	else
		til_frame_fill(&qp->headers, frame, at, payload, size);
}

/* zero_copy.c: finish a frame whose payload the link's device can read where it lies. */
void til_qp_fill_in_place(struct til_qp *qp, struct til_frame *frame, uint8_t *at, const void *payload, uint32_t size);

/*
 * Finish a frame with a contiguous payload: by a copy or, where the link can read that memory, by reference.
 *
 * A packet that is @resent may still be in the device's ring when the ACK of its first transmission gives the memory
 * back, so it is copied. A socket link's driver copies every frame at once.
 */
TIL_INLINE void til_qp_fill(struct til_qp *qp, struct til_frame *frame, uint8_t *at, const void *payload, uint32_t size,
                            bool resent)
{
	const struct til_link_options *link = &qp->link->options;

	if (size >= TIL_ZERO_COPY_MIN && size % 4 == 0 && link->reads_in_place && (link->sockets || !resent) &&
	    link->reads_in_place(link->context, payload, size)) {
		if (link->sockets)
			til_frame_attach(frame, at, payload, size);
		else
			til_qp_fill_in_place(qp, frame, at, payload, size);
	} else {
		til_qp_fill_by_copy(qp, frame, at, payload, size);
	}
}

/* requests.c: the opcodes for each enum til_wr_opcode that carries data, once the queue pair has its link. */
const til_data_opcodes *til_requester_opcodes(const struct til_qp *qp);

/* counters.c: take the queue pair out of the stack's table, leaving its counts in the totals. */
void til_qp_retire(struct til_qp *qp);

/* qp.c */
/* Forget requests, completions and the connection. */
void til_qp_reset(struct til_qp *qp);
bool til_qp_take_receive(struct til_qp *qp);
/* Complete the receive from til_qp_take_receive(), with its @last packet if any. False if the queue overran. */
bool til_qp_complete_receive(struct til_qp *qp, const struct til_packet *last, struct til_wc wc);
void til_qp_flush_receives(struct til_qp *qp);

/* events.c */
/* Set a second event handler, for the connection manager, which gets each event before the user's. NULL removes it. */
void til_qp_observe(struct til_qp *qp, til_event_fn *observer, void *context);
void til_qp_on_timer(struct til_timer *timer);
/* Call when the send queue empties. It cancels an unneeded timer, which is cheaper than firing on a cold queue pair. */
void til_qp_disarm_if_idle(struct til_qp *qp);
void til_qp_raise(struct til_qp *qp, enum til_event_type type);

/* failure.c */
/* Set the diagnosis, unless there is one. It gives the peer's address, @cause, and the last packet received. */
void til_qp_diagnose(struct til_qp *qp, const char *cause);
/* Enter TIL_QP_ERROR and flush the queues. The only event raised is TIL_EVENT_QP_LAST_WQE_REACHED. */
void til_qp_stop(struct til_qp *qp, const struct til_wqe *culprit, enum til_wc_status status);
/* Set the diagnosis, stop, and raise the events. The message follows a description of @culprit, unless that is NULL. */
void til_qp_fail(struct til_qp *qp, const struct til_wqe *culprit, enum til_wc_status status, const char *format, ...)
        TIL_PRINTF(4, 5) TIL_COLD;
void til_qp_fail_on_overrun(struct til_qp *qp) TIL_COLD;

/* path.c */
/* Give a new connection its first link. One that is named by GID may have to wait for it, or may get none. */
void til_path_open(struct til_qp *qp);
bool til_path_awaits_link(const struct til_qp *qp, const struct til_address *peer);
/* The peer of a connection that is named by GID is out of reach for good. Requests fail with @why, now or later. */
void til_path_lose_peer(struct til_qp *qp, const char *why);
/* Call after a change to the peer's UDP port or to @unbatched. */
void til_path_rebuild_headers(struct til_qp *qp);
/* Send over @link from now on; NULL for none. */
void til_path_move(struct til_qp *qp, struct til_link *link);
/* Look the next hop up again. */
void til_path_refresh(struct til_qp *qp);
/* While the next hop is unresolved, send to the source MAC address of a frame that came from the peer. */
void til_path_learn_mac(struct til_qp *qp, const struct til_link *link, const uint8_t source_mac[6]);
/* The peer is silent: check the next hop, and try another link if there is one. */
void til_path_suspect(struct til_qp *qp);
/* A duplicate request came over @link, so this end's ACKs may be getting lost: consider moving to that link. */
void til_path_follow(struct til_qp *qp, struct til_link *link);
void til_path_link_up(struct til_qp *qp, struct til_link *link);
void til_path_link_down(struct til_qp *qp, struct til_link *link, const char *why);

/* hello.c */
void til_hello_start(struct til_qp *qp);
/* Send another hello, if the connection still needs an answer. */
void til_hello_repeat(struct til_qp *qp);
void til_hello_receive(struct til_stack *stack, const struct til_link *link, struct til_address source,
                       const uint8_t mad[TIL_MAD_SIZE]);

/* ud.c */
int til_ud_post(struct til_qp *qp, const struct til_send_wr *wr, uint32_t length);
void til_ud_receive(struct til_qp *qp, struct til_link *link, const struct til_packet *packet);

#endif

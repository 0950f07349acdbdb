/* How fast a queue pair may send: DCQCN's rate with any peer, and a window that follows the delay with tillite. */
#ifndef TIL_RC_CONGESTION_H
#define TIL_RC_CONGESTION_H

#include "core/core.h"

struct til_congestion {
	float window; /* In packets. Below 1, packets are paced more than a round trip apart. */
	float loss_rate;
	bool limited;    /* The window held something back in this round. */
	bool starting;   /* Slow start: the window doubles with each round trip. */
	bool overflowed; /* Congestion has lost packets since the flow was last alone. */
	bool like_tcp;   /* On a socket link: losses and marks cut the window, and delay does not. */
	uint8_t delayed_rounds;
	uint32_t peer_buffer;             /* How many bytes the peer can hold unread; 0 if it has not said. */
	uint32_t own_buffer;              /* The same for this end. */
	uint32_t peer_incast, own_incast; /* The incast degree of the peer's link, and of this end's for READs. */
	uint32_t incast_to_report;        /* This end's incast degree and buffer, for the next ACK. */
	uint64_t incast_epoch;            /* The latest epoch in which the link counted this connection. */
	uint64_t target_rtt_ns;           /* A longer round trip means congestion. It follows from the link's speed. */
	uint64_t least_rtt_ns, latest_rtt_ns, smoothed_rtt_ns, rtt_variation_ns;
	uint64_t counted_psn; /* @loss_rate covers the packets before it. */
	uint64_t cut_psn;     /* The window has been cut already for any loss before this PSN. */
	uint64_t release_ns;  /* When the pacer lets the next packet go. */
	uint64_t resume_ns;   /* Equals @release_ns while a packet waits for the pacer; else 0. */
};

/* Rates are in bits per nanosecond. */
struct til_dcqcn {
	bool limiting;
	float line_rate, rate, target_rate, alpha;
	uint32_t time_steps, byte_steps, bytes;
	uint64_t stepped_ns;
	uint64_t quiet_until_ns; /* No CNP is sent before. */
};

/* congestion.c */
void til_congestion_init(struct til_qp *qp);
/* Recompute the requester's windows and retransmission timeout, after a change in what they depend on. */
void til_congestion_apply(struct til_qp *qp);
/* Count the peer towards the incast degree of @link, a shared link on which a full packet has arrived. */
void til_congestion_count_sender(struct til_qp *qp, struct til_link *link, bool is_response);
/* The bits with which an ACK reports a receive buffer of @bytes. */
uint32_t til_congestion_report_buffer(uint64_t bytes);
/* An ACK or NAK reported the incast degree at the peer, and its buffer. */
void til_congestion_on_incast(struct til_qp *qp, uint32_t report);
void til_congestion_on_cnp(struct til_qp *qp);
void til_congestion_on_round_trip(struct til_qp *qp, uint64_t rtt_ns);
/* @count packets were found lost, the newest of them at @psn. */
void til_congestion_on_loss(struct til_qp *qp, uint64_t psn, uint32_t count);
/* For a paced queue pair: whether a packet may leave now. If not, it is woken when one may. */
bool til_congestion_admit(struct til_qp *qp, uint32_t payload_size, bool is_request);

/* dcqcn.c */
/* A packet arrived with an ECN mark: send the peer a CNP, unless one was sent a moment ago. */
void til_dcqcn_notify(struct til_qp *qp);
/* A CNP arrived: cut the sending rate. */
void til_dcqcn_slow_down(struct til_qp *qp);
/* Run the rate increases that are due, and return how many nanoseconds @bytes take at the resulting rate. */
uint64_t til_dcqcn_charge(struct til_qp *qp, uint32_t bytes);

#endif

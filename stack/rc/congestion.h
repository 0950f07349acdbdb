/* How fast a queue pair may send: DCQCN's rate with any peer, and a window that follows the delay with tillite. */
#ifndef TIL_RC_CONGESTION_H
#define TIL_RC_CONGESTION_H

#include "core/core.h"

struct til_congestion {
	float window; /* Packets. Below 1, it spaces them out. */
	float loss_rate;
	bool limited; /* The window held something back in this round. */
	bool starting;
	bool overflowed; /* Congestion has lost packets since the flow was last alone. */
	uint8_t delayed_rounds;
	uint32_t peer_crowd, own_crowd; /* How many send beside this end's requests, and its READs' responses. */
	uint32_t crowd_to_report;       /* In the next ACK. */
	uint64_t crowd_epoch;
	uint64_t target_rtt_ns; /* What the link's speed allows a path to queue. */
	uint64_t least_rtt_ns, latest_rtt_ns, smoothed_rtt_ns, rtt_variation_ns;
	uint64_t counted_psn; /* @loss_rate covers the packets before it. */
	uint64_t cut_psn;     /* The loss of a packet before it has been answered. */
	uint64_t release_ns;  /* When the pacer lets the next packet go. */
	uint64_t resume_ns;   /* The same, while a packet waits for it; else 0. */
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
/* Work out the requester's windows and patience again, after a change in what they depend on. */
void til_congestion_apply(struct til_qp *qp);
/* A full packet came over a shared link. */
void til_congestion_join_crowd(struct til_qp *qp, struct til_link *link, bool is_response);

void til_congestion_on_crowd(struct til_qp *qp, uint32_t crowd);
void til_congestion_on_round_trip(struct til_qp *qp, uint64_t rtt_ns);
/* @count packets were found lost, the newest of them at @psn. */
void til_congestion_on_loss(struct til_qp *qp, uint64_t psn, uint32_t count);
/* For a paced queue pair: whether a packet may leave now. If not, it is woken when one may. */
bool til_congestion_admit(struct til_qp *qp, uint32_t payload_size, bool is_request);

/* dcqcn.c */
/* A packet arrived marked. */
void til_dcqcn_notify(struct til_qp *qp);
/* A CNP arrived. */
void til_dcqcn_slow_down(struct til_qp *qp);
/* How long @bytes take at the current rate, which this also lets recover. */
uint64_t til_dcqcn_charge(struct til_qp *qp, uint32_t bytes);

#endif

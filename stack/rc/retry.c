/* The requester's timeouts: when to retransmit, and when to give up. */
#include "net/network.h"
#include "rc/qp.h"
#include <stdio.h>

enum {
	UNLIMITED_RNR = 7,
	LONGEST_BACKOFF_NS = 250000000,
	LONGEST_RNR_BACKOFF_NS = 1000000,
	MOST_DOUBLINGS = 16,
	/* After this many timeouts in a row, the path is suspected and not just a lost packet. */
	SUSPICIOUS_TIMEOUTS = 3,
	/* A payload up to this size fits every MTU, so its loss says nothing about an MTU mismatch. */
	MTU_SAFE_PAYLOAD = 255,
};

static uint64_t selective_rto(const struct til_qp *qp)
{
	const struct til_requester *requester = &qp->requester;
	uint64_t longest = til_min(LONGEST_BACKOFF_NS, qp->stack->options.peer_timeout_ns / 8 + 1);
	uint64_t rto = til_min(requester->rto_ns << requester->backoff, longest);

	return requester->asked_psn > requester->unacked_psn ? rto : rto + TIL_DELAYED_ACK_NS;
}

void til_retry_restart_timer(struct til_qp *qp)
{
	struct til_requester *requester = &qp->requester;
	uint64_t now_ns = qp->stack->now_ns;

	if (!requester->timeouts)
		requester->progress_ns = now_ns;
	/* Without selective repeat, the responder acknowledges only packets that request it. */
	if ((qp->selective ? requester->next_psn : requester->asked_psn) <= requester->unacked_psn) {
		requester->deadline_ns = 0;
		return;
	}
	requester->deadline_ns = now_ns + (qp->selective ? selective_rto(qp) : requester->rto_ns);
	til_qp_arm_timer(qp, requester->deadline_ns);
}

void til_retry_on_progress(struct til_qp *qp)
{
	struct til_requester *requester = &qp->requester;

	requester->timeouts = requester->retries = requester->rnr_naks = 0;
	requester->rewound = requester->probe_due = false;
	if (til_unlikely(requester->ramp)) {
		requester->ramp = requester->ramp < TIL_SPAN ? 2 * requester->ramp : 0;
		til_congestion_apply(qp);
	}
	til_retry_restart_timer(qp);
	if (requester->oldest && !requester->deadline_ns)
		til_qp_arm_timer(qp, qp->stack->now_ns + TIL_WATCH_NS);
	else if (!requester->oldest && !qp->point_to_point)
		til_qp_disarm_if_idle(qp);
}

static void rewind_to_unacked(struct til_qp *qp)
{
	struct til_requester *requester = &qp->requester;

	til_scoreboard_drop(qp);
	requester->next_psn = requester->asked_psn = requester->unacked_psn;
	requester->sending = requester->oldest;
	requester->unasked = 0;
	requester->timing = false;
	requester->rewound = true;
	requester->deadline_ns = 0;
	til_qp_arm_timer(qp, qp->stack->now_ns + TIL_WATCH_NS);
}

void til_retry_start_over(struct til_qp *qp)
{
	rewind_to_unacked(qp);
	qp->requester.timeouts = qp->requester.retries = 0;
	til_qp_wake(qp);
}

/* The payload size of the oldest unacknowledged packet, or of the READ response that is awaited. */
static uint32_t stuck_payload(const struct til_qp *qp)
{
	const struct til_wqe *wqe = qp->requester.oldest;

	return (uint32_t)til_min(wqe->length - ((qp->requester.unacked_psn - wqe->first_psn) << qp->mtu_shift),
	                         qp->path_mtu);
}

static bool is_in_second_half(const struct til_qp *qp, uint64_t since_ns, uint64_t event_ns)
{
	return qp->established && event_ns > since_ns + (qp->stack->now_ns - since_ns) / 2;
}

/* Only an answer shows that small frames reach the peer. Its own requests arrive even if nothing does. */
static bool only_small_frames_pass(const struct til_qp *qp, uint64_t since_ns)
{
	return is_in_second_half(qp, since_ns, qp->requester.answered_ns) && qp->requester.timeouts > 1 &&
	       stuck_payload(qp) > MTU_SAFE_PAYLOAD;
}

static void explain_silence(struct til_qp *qp, uint64_t since_ns, char *text, size_t size)
{
	const struct til_requester *requester = &qp->requester;
	uint32_t path_mtu = stuck_payload(qp) > MTU_SAFE_PAYLOAD ? qp->path_mtu : 0;
	const struct til_link *latest = qp->stack->links[qp->link_index];

	if (!qp->link && latest && *latest->why_down)
		snprintf(text, size, "no link to the peer is up: %s", latest->why_down);
	else if (!qp->link)
		snprintf(text, size, "no link to the peer is up");
	else if (!qp->point_to_point && til_net_explain(qp->stack, &qp->peer, path_mtu, text, size))
		return;
	else if (!qp->routed)
		snprintf(text, size, "the next hop does not answer address resolution");
	else if (!requester->timeouts && !requester->retries)
		snprintf(text, size, "the link takes no frames");
	else if (only_small_frames_pass(qp, since_ns))
		snprintf(text, size,
		         "MTU mismatch: the path drops large frames, as small ones are answered (raise every hop's MTU "
		         "to %u, or lower the path MTU of %u)",
		         til_ip_packet_size(qp->stack->ipv4, qp->path_mtu), qp->path_mtu);
	else if (is_in_second_half(qp, since_ns, qp->heard_ns) &&
	         !is_in_second_half(qp, since_ns, requester->answered_ns))
		snprintf(text, size,
		         "the peer's packets arrive and this end's do not, as when a firewall blocks one direction "
		         "(open UDP port %u towards the peer)",
		         qp->peer.udp_port);
	else
		snprintf(text, size, "it was sent %u times (is the peer running, and UDP port %u open?)",
		         qp->selective ? requester->timeouts : requester->retries + 1u, qp->peer.udp_port);
}

static void give_up(struct til_qp *qp, uint64_t since_ns)
{
	char explanation[TIL_ERROR_MAX / 2];

	explain_silence(qp, since_ns, explanation, sizeof(explanation));
	til_counter_add(&qp->counters.req_transport_retries_exceeded, 1);
	til_qp_fail(qp, qp->requester.oldest, TIL_WC_RETRY_EXC_ERR, "was not acknowledged in %.3g s: %s",
	            (double)(qp->stack->now_ns - since_ns) / 1e9, explanation);
}

static void spend_retry(struct til_qp *qp)
{
	struct til_requester *requester = &qp->requester;

	if (requester->retries == requester->retry_cnt) {
		give_up(qp, requester->progress_ns);
		return;
	}
	requester->retries++;
	rewind_to_unacked(qp);
}

void til_retry_go_back(struct til_qp *qp)
{
	if (!qp->requester.rewound)
		spend_retry(qp);
}

static uint64_t rnr_wait_ns(uint8_t code)
{
	if (code < 2)
		return code ? 10000 : 655360000;
	return (uint64_t)(code & 1 ? 30000 : 20000) << (code / 2 - 1);
}

/* The window reopens from one packet, so that a slow receiver is not sent the whole queue over and over. */
void til_retry_after_rnr(struct til_qp *qp, uint8_t timer_code)
{
	struct til_requester *requester = &qp->requester;
	uint64_t wait_ns = rnr_wait_ns(timer_code);

	if (requester->rnr_until_ns)
		return;
	if (requester->rnr_retry != UNLIMITED_RNR && requester->rnr_naks == requester->rnr_retry) {
		til_counter_add(&qp->counters.req_rnr_retries_exceeded, 1);
		til_qp_fail(qp, requester->oldest, TIL_WC_RNR_RETRY_EXC_ERR,
		            "found no receive posted at the peer in %u tries", requester->rnr_naks + 1u);
		return;
	}
	wait_ns = til_max(wait_ns, til_min(wait_ns << requester->rnr_naks, LONGEST_RNR_BACKOFF_NS));
	if (requester->rnr_naks < MOST_DOUBLINGS)
		requester->rnr_naks++;
	rewind_to_unacked(qp);
	requester->timeouts = requester->retries = requester->backoff = 0;
	requester->stalled_ns = 0;
	requester->ramp = 1;
	requester->rnr_until_ns = qp->stack->now_ns + wait_ns;
	til_congestion_apply(qp);
	til_qp_arm_timer(qp, requester->rnr_until_ns);
}

/* Giving up takes several timeouts as well as the elapsed time, since this process may itself have been suspended. */
static void probe_or_give_up(struct til_qp *qp)
{
	struct til_requester *requester = &qp->requester;

	if (requester->timeouts > SUSPICIOUS_TIMEOUTS &&
	    qp->stack->now_ns - requester->progress_ns >= qp->stack->options.peer_timeout_ns) {
		give_up(qp, requester->progress_ns);
		return;
	}
	til_counter_add(&qp->counters.tail_loss_probes, 1);
	/* The timeout may be due only to a long queue, so probe with an empty packet and do not resend large ones. */
	if (stuck_payload(qp) > MTU_SAFE_PAYLOAD && !til_wqe_needs_response(requester->oldest)) {
		til_scoreboard_expire(qp);
		requester->probe_due = true;
	} else {
		til_scoreboard_probe(qp);
		requester->timing = false;
	}
	requester->asked_psn = requester->next_psn;
	/* The backoff lasts until the next round-trip sample. Meanwhile every packet requests an ACK. */
	if (requester->backoff < MOST_DOUBLINGS && !qp->point_to_point)
		requester->backoff++;
	til_congestion_apply(qp);
	til_retry_restart_timer(qp);
}

static void on_timeout(struct til_qp *qp)
{
	struct til_requester *requester = &qp->requester;

	/* A timer this late means that the process was suspended. Its peer may have been too, and needs time to wake.
	 */
	if (qp->stack->now_ns - requester->deadline_ns > LONGEST_BACKOFF_NS)
		requester->progress_ns += qp->stack->now_ns - requester->deadline_ns;
	til_counter_add(&qp->counters.local_ack_timeout_err, 1);
	requester->timeouts++;
	if (qp->selective)
		probe_or_give_up(qp);
	else
		spend_retry(qp);
	if (qp->state != TIL_QP_RTS)
		return;
	requester->probe_due |= stuck_payload(qp) > MTU_SAFE_PAYLOAD &&
	                        (requester->timeouts >= SUSPICIOUS_TIMEOUTS ||
	                         (!qp->selective && requester->retries == requester->retry_cnt));
	til_hello_repeat(qp);
	if (requester->timeouts % SUSPICIOUS_TIMEOUTS == 0)
		til_path_suspect(qp);
	til_qp_wake(qp);
}

/* Requests are queued but no ACK is awaited. Give up if nothing is sent for long: the link is down or stuck. */
static void watch_for_stall(struct til_qp *qp)
{
	struct til_requester *requester = &qp->requester;
	uint64_t now_ns = qp->stack->now_ns;

	if (!requester->stalled_ns || requester->stalled_packets != qp->counters.tx_packets) {
		requester->stalled_ns = now_ns;
		requester->stalled_packets = qp->counters.tx_packets;
		requester->stalled_checks = 0;
	}
	if (qp->lost_peer || (++requester->stalled_checks > SUSPICIOUS_TIMEOUTS &&
	                      now_ns - requester->stalled_ns >= qp->stack->options.peer_timeout_ns))
		give_up(qp, requester->stalled_ns);
	else if (!qp->routed)
		til_path_suspect(qp);
}

uint64_t til_retry_on_timer(struct til_qp *qp)
{
	struct til_requester *requester = &qp->requester;
	uint64_t now_ns = qp->stack->now_ns;

	if (requester->rnr_until_ns > now_ns)
		return requester->rnr_until_ns;
	if (requester->rnr_until_ns) {
		requester->rnr_until_ns = 0;
		til_congestion_apply(qp);
		til_qp_wake(qp);
	}
	if (requester->deadline_ns && requester->deadline_ns <= now_ns)
		on_timeout(qp);
	else if (!requester->deadline_ns && requester->oldest)
		watch_for_stall(qp);
	if (requester->deadline_ns)
		return requester->deadline_ns;
	return requester->oldest ? now_ns + TIL_WATCH_NS : TIL_NEVER;
}

/*
 * The congestion window between two tillite ends is the smaller of two.
 *
 * The fair share handles incast. The receiver reports how many connections are sending to its link, and each takes
 * an equal part of SHARED_BYTES. That is fair from the first ACK, even to a flow that has never seen an empty queue.
 *
 * The delay-based window handles congestion elsewhere. Once a round trip it grows a little, or shrinks by the fraction
 * of that round trip which lies above a target. A loss cuts it only together with delay or with many other losses.
 *
 * A socket link is likely to share its network with TCP, which fills queues and would starve a window that yields to
 * delay. So there the second window behaves as TCP's does: it grows in spite of delay, and any loss or ECN mark cuts
 * it. The first is then a share of the receiver's socket buffer, whose size the receiver reports too.
 */
#include "rc/qp.h"
#include <math.h>

enum {
	PLAIN_WINDOW = 256,
	/* On a lossless link the window only bounds what an urgent packet can find ahead of it in the ring. */
	LOSSLESS_WINDOW = 112,
	LOSSLESS_SMALL_WINDOW = 512,
	LOSSLESS_RTO_NS = 250000000,
	ASK_EVERY = 16,
	SMALL_ASK_EVERY = 32,
	FIRST_WINDOW = 16,
	LARGEST_WINDOW = 512,
	/* Between sockets. Beside TCP, a flow's share of the link is its share of the queue, and TCP queues megabytes.
	 */
	LARGEST_TCP_WINDOW = TIL_SPAN,
	/* In flight to one receiver, over all senders. More fills longer paths, and needs deeper switch buffers. */
	SHARED_BYTES = 512 << 10,
	TARGET_QUEUE_BYTES = 704 << 10,
	/*
	 * A connection counts as a sender for one or two epochs of 524 us after a full packet. The count cannot exceed
	 * the packets that the link carries in an epoch: 1,560 at 100 Gbit/s.
	 */
	EPOCH_SHIFT = 19,
	SHORTEST_TARGET_NS = 20000,
	/* On a software link most delay comes from the CPU scheduler, and a smaller window would not reduce it. */
	SOFTWARE_TARGET_NS = 1000000,
	SOFTWARE_FLOOR = 64,
	SOFTWARE_RTO_NS = 250000,
	ROUNDS_TO_LEARN = 16,
	/* The pacer makes up for a late wake-up of at most this long. */
	PACING_SLACK_NS = 4000,
	FRAME_OVERHEAD = 82,
	/* A receiver's report has the incast degree in its low bits, and above them its buffer in these units, or 0. */
	REPORT_INCAST_MASK = 0xffff,
	REPORT_BUFFER_SHIFT = 16,
	REPORT_BUFFER_UNIT = 16 << 10,
	FIRST_SOCKET_BYTES = 64 << 10,
	SOCKET_ACK_GAP_NS = 200000,
	TCP_BURST_BYTES = 60 << 10,
	/* Slow start ends at this much queue, as with HyStart. A flow that filled the queue would keep later ones out.
	 */
	TCP_START_QUEUE_NS = 4000000,
};

#define SMALLEST_WINDOW (1.0f / 64)
#define GROWTH 0.125f
#define LOSS_GAIN (1.0f / 128)
#define CONGESTED_LOSS_RATE 0.125f
/* As CUBIC keeps after a loss, and about what it adds in each round trip on a short path. */
#define TCP_DECREASE 0.7f
#define TCP_INCREASE_BYTES 1024.0f
#define TCP_STEP_BACK 0.875f
#define UNKNOWN_LINE_RATE 10.0f

static bool is_software(const struct til_congestion *congestion)
{
	return congestion->target_rtt_ns == SOFTWARE_TARGET_NS;
}

void til_congestion_init(struct til_qp *qp)
{
	struct til_congestion *congestion = &qp->congestion;
	float rate = (float)qp->link->options.bits_per_second / 1e9f;

	qp->dcqcn.line_rate = rate > 0 ? rate : UNKNOWN_LINE_RATE;
	congestion->target_rtt_ns = SOFTWARE_TARGET_NS;
	if (rate > 0)
		congestion->target_rtt_ns = til_max((uint64_t)(8.0f * TARGET_QUEUE_BYTES / rate), SHORTEST_TARGET_NS);
	congestion->window = is_software(congestion) ? SOFTWARE_FLOOR : FIRST_WINDOW;
	congestion->like_tcp = qp->link->options.sockets;
	if (congestion->like_tcp)
		congestion->window = (float)FIRST_SOCKET_BYTES / (float)qp->path_mtu;
	congestion->starting = true;
	congestion->own_buffer = (uint32_t)til_min(qp->link->options.receive_bytes, UINT32_MAX);
	congestion->incast_to_report = qp->link->buffer_report;
}

static uint64_t rto_for(const struct til_qp *qp)
{
	const struct til_congestion *congestion = &qp->congestion;
	uint64_t rtt = congestion->smoothed_rtt_ns;

	if (!qp->selective)
		return qp->requester.ack_timeout_ns;
	if (qp->point_to_point)
		return LOSSLESS_RTO_NS;
	if (!rtt)
		return 2 * congestion->target_rtt_ns;
	return til_max(rtt + til_max(rtt, 4 * congestion->rtt_variation_ns),
	               is_software(congestion) ? SOFTWARE_RTO_NS : congestion->target_rtt_ns);
}

/* Packets between requests for an ACK: few enough that neither the window nor the send queue fills while waiting. */
static uint16_t ask_interval(const struct til_qp *qp, uint64_t window, uint64_t longest)
{
	if (qp->requester.backoff)
		return 1;
	if (qp->selective)
		longest = til_min(longest, qp->send_depth / 4);
	return (uint16_t)til_max(til_min(window / 2, longest), 1);
}

/*
 * Between sockets an ACK costs each end a system call, so a fast flow asks seldom. A slow one asks more often, to keep
 * its window full, but still sends in bursts like TCP's: a full queue lets shorter ones in while it drops TCP's.
 */
static uint64_t socket_ask_interval(const struct til_qp *qp)
{
	uint64_t window = qp->requester.window, rtt_ns = til_max(qp->congestion.smoothed_rtt_ns, 1);
	uint64_t wanted = til_max(window * SOCKET_ACK_GAP_NS / rtt_ns, TCP_BURST_BYTES >> qp->mtu_shift);

	return til_min(wanted, til_min(window / 3, 2 * (uint64_t)qp->send_depth));
}

/* The round trip at which the fair shares just fill the link. After an overflow, least_rtt_ns may be all queue. */
static float full_round_trip(const struct til_qp *qp)
{
	float rtt = 8.0f * SHARED_BYTES / qp->dcqcn.line_rate;

	return qp->congestion.overflowed ? rtt : fmaxf(rtt, (float)qp->congestion.least_rtt_ns);
}

static float share_of_buffer(const struct til_qp *qp, uint64_t bytes, uint32_t incast)
{
	return fmaxf((float)bytes / (float)(til_max(incast, 1) * qp->path_mtu), 2);
}

static float share_of(const struct til_qp *qp)
{
	const struct til_congestion *congestion = &qp->congestion;
	uint64_t incast = til_max(congestion->peer_incast, congestion->own_incast);
	float in_buffer = congestion->like_tcp && congestion->peer_buffer ? LARGEST_TCP_WINDOW : LARGEST_WINDOW;

	if (congestion->peer_buffer)
		in_buffer = fminf(in_buffer, share_of_buffer(qp, congestion->peer_buffer, congestion->peer_incast));
	/* READ responses land in this end's buffer. */
	if (congestion->own_incast && congestion->own_buffer)
		in_buffer = fminf(in_buffer, share_of_buffer(qp, congestion->own_buffer, congestion->own_incast));
	if (incast < 2 || is_software(congestion))
		return in_buffer;
	float bytes = full_round_trip(qp) * qp->dcqcn.line_rate / 8 + 1;

	return fminf(fmaxf(bytes / (float)(incast * qp->path_mtu), SMALLEST_WINDOW), in_buffer);
}

void til_congestion_apply(struct til_qp *qp)
{
	struct til_requester *requester = &qp->requester;
	uint64_t window = PLAIN_WINDOW, small_window = PLAIN_WINDOW;
	uint64_t limit = requester->ramp ? requester->ramp : TIL_SPAN;

	if (qp->selective && qp->point_to_point) {
		window = LOSSLESS_WINDOW;
		small_window = LOSSLESS_SMALL_WINDOW;
	} else if (qp->selective) {
		qp->congestion.window = fminf(qp->congestion.window, share_of(qp));
		window = small_window = til_max((uint64_t)qp->congestion.window, 1);
	}
	if (requester->rnr_until_ns)
		limit = 0;
	til_publish(requester->window, (uint16_t)til_min(window, limit));
	requester->small_window = (uint16_t)til_min(small_window, limit);
	requester->ask_every = ask_interval(qp, requester->window, ASK_EVERY);
	if (qp->selective && qp->congestion.like_tcp && !requester->backoff)
		requester->ask_every = (uint16_t)til_max(requester->ask_every, socket_ask_interval(qp));
	requester->small_ask_every = ask_interval(qp, requester->small_window, SMALL_ASK_EVERY);
	requester->rto_ns = rto_for(qp);
	qp->paced = qp->dcqcn.limiting || qp->congestion.window < 1;
}

uint32_t til_congestion_report_buffer(uint64_t bytes)
{
	return bytes ? (uint32_t)til_min(til_max(bytes / REPORT_BUFFER_UNIT, 1), UINT8_MAX) << REPORT_BUFFER_SHIFT : 0;
}

void til_congestion_count_sender(struct til_qp *qp, struct til_link *link, bool is_response)
{
	struct til_incast *incast = &link->incast;
	uint64_t epoch = qp->stack->now_ns >> EPOCH_SHIFT;

	if (qp->congestion.incast_epoch != epoch) {
		qp->congestion.incast_epoch = epoch;
		if (incast->epoch != epoch)
			*incast =
			        (struct til_incast){epoch, .earlier = incast->epoch + 1 == epoch ? incast->current : 0};
		incast->current++;
	}

	uint32_t degree = (uint32_t)til_max(incast->current, incast->earlier);

	if (is_response)
		qp->congestion.own_incast = degree;
	else
		qp->congestion.incast_to_report = (degree & REPORT_INCAST_MASK) | link->buffer_report;
}

void til_congestion_on_incast(struct til_qp *qp, uint32_t report)
{
	uint32_t incast = report & REPORT_INCAST_MASK, buffer = (report >> REPORT_BUFFER_SHIFT) * REPORT_BUFFER_UNIT;

	if (qp->point_to_point || (incast == qp->congestion.peer_incast && buffer == qp->congestion.peer_buffer))
		return;
	qp->congestion.peer_buffer = buffer;
	qp->congestion.peer_incast = incast;
	qp->congestion.overflowed &= incast != 1;
	til_congestion_apply(qp);
}

static void measure(struct til_congestion *congestion, uint64_t rtt)
{
	uint64_t smoothed = congestion->smoothed_rtt_ns ? congestion->smoothed_rtt_ns : rtt;
	uint64_t error = rtt > smoothed ? rtt - smoothed : smoothed - rtt;

	congestion->rtt_variation_ns = (3 * congestion->rtt_variation_ns + error) / 4;
	til_publish(congestion->smoothed_rtt_ns, (7 * smoothed + rtt) / 8);
	congestion->latest_rtt_ns = rtt;
	if (!congestion->least_rtt_ns || rtt < congestion->least_rtt_ns)
		congestion->least_rtt_ns = rtt;
}

static uint64_t target_of(const struct til_congestion *congestion)
{
	return til_max(congestion->target_rtt_ns, congestion->least_rtt_ns + congestion->least_rtt_ns / 4);
}

/* Windows grow with their square root and shrink in proportion, so competing flows converge to equal ones. */
static void grow(struct til_qp *qp)
{
	struct til_congestion *congestion = &qp->congestion;
	float window = congestion->window;
	float step = congestion->like_tcp ? TCP_INCREASE_BYTES / (float)qp->path_mtu
	                                  : GROWTH * sqrtf(window * TIL_MAX_PATH_MTU / (float)qp->path_mtu);

	congestion->window = window + (congestion->starting || window < 1 ? window : step);
	congestion->delayed_rounds = 0;
}

static void shrink(struct til_congestion *congestion, uint64_t rtt)
{
	float floor = fminf(congestion->window + GROWTH, is_software(congestion) ? SOFTWARE_FLOOR : 1);
	float excess = (float)(rtt - target_of(congestion)) / (float)rtt;

	congestion->window = fmaxf(congestion->window * (1 - fminf(excess, 0.5f)), floor);
	congestion->starting = false;
	/* Delay that persists at the smallest window is not this flow's doing, so it becomes the new baseline. */
	if (congestion->window < 2 && ++congestion->delayed_rounds >= ROUNDS_TO_LEARN)
		congestion->least_rtt_ns = rtt;
}

/*
 * A full queue drops the packets of the flows that grow. So a window that rested at its limit would never lose one, and
 * would keep TCP down for good. It steps back, to grow again.
 */
static void step_back(struct til_congestion *congestion)
{
	congestion->window = fmaxf(congestion->window * TCP_STEP_BACK, 2);
	congestion->starting = false;
}

void til_congestion_on_round_trip(struct til_qp *qp, uint64_t rtt_ns)
{
	struct til_congestion *congestion = &qp->congestion;

	measure(congestion, til_max(rtt_ns, 1));
	if (congestion->like_tcp && rtt_ns > congestion->least_rtt_ns + TCP_START_QUEUE_NS)
		congestion->starting = false;
	if (congestion->like_tcp && rtt_ns > target_of(congestion) && congestion->window >= share_of(qp))
		step_back(congestion);
	else if (congestion->limited && (congestion->like_tcp || rtt_ns <= target_of(congestion)))
		grow(qp);
	else if (congestion->limited)
		shrink(congestion, rtt_ns);
	congestion->limited = false;
	qp->requester.backoff = 0;
	til_congestion_apply(qp);
	congestion->own_incast = 0;
}

/* Cut the window once for all that was in flight with @psn. */
static void cut_like_tcp(struct til_qp *qp, uint64_t psn)
{
	struct til_congestion *congestion = &qp->congestion;

	if (psn < congestion->cut_psn)
		return;
	congestion->cut_psn = qp->requester.unsent_psn;
	congestion->starting = false;
	congestion->window = fmaxf(congestion->window * TCP_DECREASE, 2);
	til_congestion_apply(qp);
}

/* DCQCN needs the line rate, which a socket link does not know. But only its pacer can slow READ responses. */
void til_congestion_on_cnp(struct til_qp *qp)
{
	if (!qp->congestion.like_tcp || !qp->selective || !qp->requester.oldest) {
		til_dcqcn_slow_down(qp);
		return;
	}
	til_counter_add(&qp->counters.rp_cnp_handled, 1);
	cut_like_tcp(qp, qp->requester.unacked_psn);
}

void til_congestion_on_loss(struct til_qp *qp, uint64_t psn, uint32_t count)
{
	struct til_congestion *congestion = &qp->congestion;
	uint64_t sent_psn = qp->requester.unsent_psn;

	if (qp->point_to_point)
		return;
	if (congestion->like_tcp) {
		cut_like_tcp(qp, psn);
		return;
	}
	congestion->loss_rate *= expf(-LOSS_GAIN * (float)(sent_psn - congestion->counted_psn));
	congestion->loss_rate = fminf(congestion->loss_rate + LOSS_GAIN * (float)count, 1);
	congestion->counted_psn = sent_psn;

	bool delayed = !is_software(congestion) && congestion->latest_rtt_ns > target_of(congestion);

	if (psn < congestion->cut_psn || (!delayed && congestion->loss_rate < CONGESTED_LOSS_RATE))
		return;
	congestion->cut_psn = sent_psn;
	congestion->overflowed = true;
	congestion->starting = false;
	congestion->window = fmaxf(congestion->window / 2, fminf(congestion->window, is_software(congestion) ? 2 : 1));
	til_congestion_apply(qp);
}

/*
 * The round trip to pace by. It follows the measured one, so that senders slow down as the queue grows, but only by a
 * tenth: a paced flow's sample is a whole gap old, and a stronger response would swing between full and empty queues.
 */
static float pacing_round_trip(const struct til_qp *qp)
{
	float full = full_round_trip(qp);

	return fminf(0.95f * full + 0.1f * (float)qp->congestion.latest_rtt_ns, 2 * full);
}

bool til_congestion_admit(struct til_qp *qp, uint32_t payload_size, bool is_request)
{
	struct til_congestion *congestion = &qp->congestion;
	uint64_t now_ns = qp->stack->now_ns, gap_ns = 0;

	if (now_ns < congestion->release_ns) {
		congestion->resume_ns = congestion->release_ns;
		til_qp_arm_timer(qp, congestion->resume_ns);
		return false;
	}
	if (qp->dcqcn.limiting)
		gap_ns = til_dcqcn_charge(qp, payload_size + FRAME_OVERHEAD);
	if (is_request && congestion->window < 1) {
		gap_ns = til_max(gap_ns, (uint64_t)(pacing_round_trip(qp) / congestion->window));
		congestion->limited = true;
	}
	congestion->release_ns = til_max(congestion->release_ns, now_ns - til_min(now_ns, PACING_SLACK_NS)) + gap_ns;
	return true;
}

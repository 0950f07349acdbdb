/*
 * The window. Once a round trip it grows a little, and shrinks by the share of that round trip which lies above a
 * target. The target depends only on the link's speed, so that flows which share a queue agree on it, even those that
 * never saw the queue empty. A loss counts as congestion only beside delay or other losses.
 */
#include "rc/qp.h"
#include <math.h>

enum {
	PLAIN_WINDOW = 256,
	/* On a lossless link the window only bounds what an urgent packet can find ahead of it in the ring. */
	LOSSLESS_WINDOW = 64,
	LOSSLESS_SMALL_WINDOW = 512,
	LOSSLESS_PATIENCE_NS = 250000000,
	ASK_EVERY = 16,
	SMALL_ASK_EVERY = 32,
	FIRST_WINDOW = 16,
	LARGEST_WINDOW = TIL_SPAN / 2,
	TARGET_QUEUE_BYTES = 512 << 10,
	SHORTEST_TARGET_NS = 20000,
	/* On a software link most delay is the scheduler's, which no window can cure. */
	SOFTWARE_TARGET_NS = 1000000,
	SOFTWARE_FLOOR = 64,
	SOFTWARE_PATIENCE_NS = 250000,
	FIRST_PATIENCE_NS = 1000000,
	ROUNDS_TO_FORGET = 32,
	/* The pacer makes up for a late wake-up of at most this long. */
	PACING_SLACK_NS = 4000,
	FRAME_OVERHEAD = 82,
};

#define SMALLEST_WINDOW (1.0f / 32)
#define LOSS_GAIN (1.0f / 128)
#define CONGESTED_LOSS_RATE 0.08f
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
	congestion->starting = true;
}

static uint64_t patience_for(const struct til_qp *qp)
{
	const struct til_congestion *congestion = &qp->congestion;
	uint64_t rtt = congestion->smoothed_rtt_ns;

	if (!qp->selective)
		return qp->requester.ack_timeout_ns;
	if (qp->point_to_point)
		return LOSSLESS_PATIENCE_NS;
	if (!rtt)
		return FIRST_PATIENCE_NS;
	return til_max(rtt + til_max(rtt, 4 * congestion->rtt_variation_ns),
	               is_software(congestion) ? SOFTWARE_PATIENCE_NS : congestion->target_rtt_ns);
}

/* Often enough that neither the window nor the send queue fills for want of an ACK. */
static uint16_t ask_interval(const struct til_qp *qp, uint64_t window, uint64_t longest)
{
	if (qp->requester.backoff)
		return 1;
	if (qp->selective)
		longest = til_min(longest, qp->send_depth / 4);
	return (uint16_t)til_max(til_min(window / 2, longest), 1);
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
		window = small_window = til_max((uint64_t)(qp->congestion.window + 0.5f), 1);
	}
	if (requester->rnr_until_ns)
		limit = 0;
	requester->window = (uint16_t)til_min(window, limit);
	requester->small_window = (uint16_t)til_min(small_window, limit);
	requester->ask_every = ask_interval(qp, requester->window, ASK_EVERY);
	requester->small_ask_every = ask_interval(qp, requester->small_window, SMALL_ASK_EVERY);
	requester->patience_ns = patience_for(qp);
	qp->paced = qp->dcqcn.limiting || qp->congestion.window < 1;
}

static void measure(struct til_congestion *congestion, uint64_t rtt)
{
	uint64_t smoothed = congestion->smoothed_rtt_ns ? congestion->smoothed_rtt_ns : rtt;
	uint64_t error = rtt > smoothed ? rtt - smoothed : smoothed - rtt;

	congestion->rtt_variation_ns = (3 * congestion->rtt_variation_ns + error) / 4;
	congestion->smoothed_rtt_ns = (7 * smoothed + rtt) / 8;
	congestion->latest_rtt_ns = rtt;
	/* Delay that the smallest window has not cured is the path's own, or a busy peer's. */
	if (!congestion->least_rtt_ns || rtt < congestion->least_rtt_ns ||
	    congestion->rounds_at_floor > ROUNDS_TO_FORGET) {
		congestion->least_rtt_ns = rtt;
		congestion->rounds_at_floor = 0;
	}
}

static uint64_t target_of(const struct til_congestion *congestion)
{
	return til_max(congestion->target_rtt_ns, congestion->least_rtt_ns + congestion->least_rtt_ns / 8);
}

static float next_window(const struct til_qp *qp, uint64_t rtt)
{
	const struct til_congestion *congestion = &qp->congestion;
	uint64_t target = target_of(congestion);
	float window = congestion->window, floor = is_software(congestion) ? SOFTWARE_FLOOR : 1;
	float step = fminf((float)TIL_MAX_PATH_MTU / (float)qp->path_mtu, window) / 4;

	if (rtt <= target)
		return congestion->starting ? 2 * window : window + step + window / 32;
	float excess = (float)(rtt - target) / (float)rtt;

	return fmaxf(window + step - window * fminf(excess, 0.5f), fminf(window + step / 2, floor));
}

void til_congestion_on_round_trip(struct til_qp *qp, uint64_t rtt_ns)
{
	struct til_congestion *congestion = &qp->congestion;

	measure(congestion, til_max(rtt_ns, 1));
	if (congestion->limited) {
		bool delayed = rtt_ns > target_of(congestion);

		congestion->window = fminf(next_window(qp, rtt_ns), LARGEST_WINDOW);
		congestion->starting &= !delayed;
		congestion->rounds_at_floor = delayed && congestion->window <= 1 ? congestion->rounds_at_floor + 1 : 0;
	}
	congestion->limited = false;
	qp->requester.backoff = 0;
	til_congestion_apply(qp);
}

void til_congestion_on_loss(struct til_qp *qp, uint64_t psn, uint32_t count)
{
	struct til_congestion *congestion = &qp->congestion;
	uint64_t sent_psn = qp->requester.unsent_psn;

	if (qp->point_to_point)
		return;
	congestion->loss_rate *= expf(-LOSS_GAIN * (float)(sent_psn - congestion->counted_psn));
	congestion->loss_rate = fminf(congestion->loss_rate + LOSS_GAIN * (float)count, 1);
	congestion->counted_psn = sent_psn;
	congestion->rounds_at_floor = 0;

	bool delayed = !is_software(congestion) && congestion->latest_rtt_ns > target_of(congestion);

	if (psn < congestion->cut_psn || (!delayed && congestion->loss_rate < CONGESTED_LOSS_RATE))
		return;
	congestion->cut_psn = sent_psn;
	congestion->starting = false;
	congestion->window = fmaxf(congestion->window / 2, delayed ? SMALLEST_WINDOW : fminf(congestion->window, 2));
	til_congestion_apply(qp);
}

bool til_congestion_admit(struct til_qp *qp, uint32_t payload_size, bool is_request)
{
	struct til_congestion *congestion = &qp->congestion;
	uint64_t now_ns = qp->stack->now_ns, gap_ns = 0;

	if (now_ns < congestion->release_ns) {
		congestion->resume_ns = congestion->release_ns;
		til_qp_remind(qp, congestion->resume_ns);
		return false;
	}
	if (qp->dcqcn.limiting)
		gap_ns = til_dcqcn_charge(qp, payload_size + FRAME_OVERHEAD);
	if (is_request && congestion->window < 1) {
		uint64_t rtt = til_min(congestion->smoothed_rtt_ns, 4 * target_of(congestion));

		gap_ns = til_max(gap_ns, (uint64_t)((float)rtt / congestion->window));
		congestion->limited = true;
	}
	congestion->release_ns = til_max(congestion->release_ns, now_ns - til_min(now_ns, PACING_SLACK_NS)) + gap_ns;
	return true;
}

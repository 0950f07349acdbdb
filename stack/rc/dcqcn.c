/* DCQCN (Zhu and others, SIGCOMM 2015). Its timers are worked out when next needed, so an idle flow has none. */
#include "rc/qp.h"
#include <math.h>

enum {
	CNP_INTERVAL_NS = 50000,
	STEP_NS = 55000,
	STEP_BYTES = 10000000,
	FAST_RECOVERY_STEPS = 5,
	/* After this many increase steps any rate is back at the line rate, so no more are computed. */
	MOST_STEPS = 2048,
};

#define ALPHA_GAIN (1.0f / 256)
/* Shares of the line rate: the paper's 40 and 200 Mbit/s were for 40 Gbit/s. */
#define ADDITIVE_INCREASE 0.001f
#define HYPER_INCREASE 0.005f
#define LOWEST_RATE 0.001f

void til_dcqcn_notify(struct til_qp *qp)
{
	struct til_stack *stack = qp->stack;
	uint8_t bytes[TIL_MAX_FRAME];
	struct til_frame frame = {.data = bytes};
	struct til_template headers;

	til_counter_add(&qp->counters.np_ecn_marked_roce_packets, 1);
	if (stack->now_ns < qp->dcqcn.quiet_until_ns || !qp->routed)
		return;
	struct til_flow flow =
	        til_link_flow(stack, qp->link, qp->headers.bytes, &qp->peer, qp->peer_qp_num | TIL_BTH_BECN);

	flow.source_port = qp->source_port;
	flow.traffic_class = TIL_CNP_DSCP << 2 | TIL_ECN_CAPABLE;
	til_template_init(&headers, &flow);

	uint8_t *at = til_frame_begin(&headers, &frame, TIL_OP_CNP, 0, 0, TIL_CNP_PAYLOAD_SIZE);

	memset(at, 0, TIL_CNP_PAYLOAD_SIZE);
	til_frame_seal(&headers, &frame, at + TIL_CNP_PAYLOAD_SIZE);
	til_counter_add(&qp->counters.np_cnp_sent, !til_link_queue_frame(stack, qp->link, &frame));
	qp->dcqcn.quiet_until_ns = stack->now_ns + CNP_INTERVAL_NS;
}

static void raise_rate(struct til_dcqcn *dcqcn)
{
	bool by_time = dcqcn->time_steps > FAST_RECOVERY_STEPS, by_bytes = dcqcn->byte_steps > FAST_RECOVERY_STEPS;

	if (by_time || by_bytes)
		dcqcn->target_rate += dcqcn->line_rate * (by_time && by_bytes ? HYPER_INCREASE : ADDITIVE_INCREASE);
	dcqcn->target_rate = fminf(dcqcn->target_rate, dcqcn->line_rate);
	dcqcn->rate = (dcqcn->rate + dcqcn->target_rate) / 2;
}

static void catch_up(struct til_dcqcn *dcqcn, uint64_t now_ns)
{
	uint64_t steps = (now_ns - til_min(dcqcn->stepped_ns, now_ns)) / STEP_NS;

	dcqcn->stepped_ns += steps * STEP_NS;
	for (steps = til_min(steps, MOST_STEPS); steps; steps--) {
		dcqcn->alpha *= 1 - ALPHA_GAIN;
		dcqcn->time_steps++;
		raise_rate(dcqcn);
	}
}

void til_dcqcn_slow_down(struct til_qp *qp)
{
	struct til_dcqcn *dcqcn = &qp->dcqcn;

	if (dcqcn->alpha > 0) {
		catch_up(dcqcn, qp->stack->now_ns);
		dcqcn->alpha = fmaxf(dcqcn->alpha, ALPHA_GAIN);
	} else {
		dcqcn->alpha = 1;
	}
	dcqcn->target_rate = dcqcn->limiting ? dcqcn->rate : dcqcn->line_rate;
	dcqcn->rate = fmaxf(dcqcn->target_rate * (1 - dcqcn->alpha / 2), dcqcn->line_rate * LOWEST_RATE);
	dcqcn->alpha += ALPHA_GAIN * (1 - dcqcn->alpha);
	dcqcn->time_steps = dcqcn->byte_steps = dcqcn->bytes = 0;
	dcqcn->stepped_ns = qp->stack->now_ns;
	dcqcn->limiting = qp->paced = true;
	til_counter_add(&qp->counters.rp_cnp_handled, 1);
}

uint64_t til_dcqcn_charge(struct til_qp *qp, uint32_t bytes)
{
	struct til_dcqcn *dcqcn = &qp->dcqcn;

	catch_up(dcqcn, qp->stack->now_ns);
	dcqcn->bytes += bytes;
	if (dcqcn->bytes >= STEP_BYTES) {
		dcqcn->bytes = 0;
		dcqcn->byte_steps++;
		raise_rate(dcqcn);
	}
	if (dcqcn->rate >= 0.999f * dcqcn->line_rate) {
		dcqcn->limiting = false;
		til_congestion_apply(qp);
	}
	return (uint64_t)(8.0f * (float)bytes / dcqcn->rate);
}

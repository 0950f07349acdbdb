/* The queue-pair state machine. */
#include "net/network.h"
#include "net/sharing.h"
#include "rc/qp.h"
#include <errno.h>

enum {
	LARGEST_TIMER_CODE = 31,
	LARGEST_RETRY_COUNT = 7,
	TIMEOUT_UNIT_NS = 4096
};

#define FOR_EVER_NS (UINT64_C(1) << 62)
/* 64-bit PSNs start here and not at 0, so that those of duplicates and probes never wrap below zero. */
#define PSN_ORIGIN (UINT64_C(1) << 32)

static int check_path(struct til_stack *stack, struct til_qp_attributes *attributes, bool named_by_gid)
{
	char peer[TIL_ADDRESS_TEXT_MAX];

	if (til_check_path_mtu(attributes->path_mtu))
		return -EINVAL;
	if (named_by_gid && !til_net_links_to(stack, &attributes->peer)) {
		attributes->path_mtu = attributes->path_mtu ? attributes->path_mtu : TIL_MAX_PATH_MTU;
		return 0;
	}
	if (!til_net_links_to(stack, &attributes->peer))
		return til_fail(-ENETUNREACH, "no link that is up reaches %s; check the interface, address and gateway",
		                til_address_format(&attributes->peer, peer));
	if (til_stack_check_path_fits(stack, &attributes->peer, attributes->path_mtu))
		return -EMSGSIZE;
	if (!attributes->path_mtu)
		attributes->path_mtu = til_stack_path_mtu(stack, &attributes->peer);
	return 0;
}

static int check_receiving(struct til_qp *qp, struct til_qp_attributes *attributes)
{
	qp->named_by_gid = til_is_named_by_gid(qp->stack, &attributes->peer);
	attributes->peer = qp->named_by_gid ? til_sharing_locate(qp->stack, &attributes->peer, attributes->dest_qp_num)
	                                    : til_with_default_port(attributes->peer);
	if ((attributes->dest_qp_num <= TIL_CM_QPN && !qp->named_by_gid) || attributes->dest_qp_num > TIL_24_BITS)
		return til_fail(-EINVAL, "dest_qp_num %#x is out of range; use 2 to %#x", attributes->dest_qp_num,
		                TIL_24_BITS);
	if (attributes->extensions & ~(uint32_t)TIL_EXTENSION_SELECTIVE_REPEAT)
		return til_fail(-EINVAL, "extensions %#x are unknown to this release", attributes->extensions);
	if (attributes->max_dest_rd_atomic > TIL_MAX_RD_ATOMIC || attributes->min_rnr_timer > LARGEST_TIMER_CODE)
		return til_fail(-EINVAL, "max_dest_rd_atomic %u and min_rnr_timer %u must be at most %d and %d",
		                attributes->max_dest_rd_atomic, attributes->min_rnr_timer, TIL_MAX_RD_ATOMIC,
		                LARGEST_TIMER_CODE);
	return check_path(qp->stack, attributes, qp->named_by_gid);
}

static int check_sending(const struct til_qp_attributes *attributes)
{
	if (attributes->max_rd_atomic > TIL_MAX_RD_ATOMIC || attributes->timeout > LARGEST_TIMER_CODE)
		return til_fail(-EINVAL, "max_rd_atomic %u and timeout %u must be at most %d and %d",
		                attributes->max_rd_atomic, attributes->timeout, TIL_MAX_RD_ATOMIC, LARGEST_TIMER_CODE);
	if (attributes->retry_cnt > LARGEST_RETRY_COUNT || attributes->rnr_retry > LARGEST_RETRY_COUNT)
		return til_fail(-EINVAL, "retry_cnt %u and rnr_retry %u must be at most %d", attributes->retry_cnt,
		                attributes->rnr_retry, LARGEST_RETRY_COUNT);
	return 0;
}

static void start_receiving(struct til_qp *qp, const struct til_qp_attributes *attributes)
{
	struct til_stack *stack = qp->stack;
	struct til_responder *responder = &qp->responder;

	pthread_mutex_lock(&stack->report_lock);
	qp->peer = attributes->peer;
	qp->peer_qp_num = attributes->dest_qp_num;
	qp->path_mtu = (uint16_t)attributes->path_mtu;
	qp->mtu_shift = (uint8_t)__builtin_ctz(attributes->path_mtu);
	qp->selective = attributes->extensions & TIL_EXTENSION_SELECTIVE_REPEAT;
	pthread_mutex_unlock(&stack->report_lock);
	responder->expected_psn = PSN_ORIGIN + (attributes->rq_psn & TIL_24_BITS);
	responder->ackable_psn = responder->expected_psn - 1;
	responder->access = (uint8_t)attributes->access;
	responder->max_dest_rd_atomic = attributes->max_dest_rd_atomic;
	responder->min_rnr_timer = attributes->min_rnr_timer;
	til_publish(qp->state, TIL_QP_RTR);
	til_path_open(qp);
}

static void start_sending(struct til_qp *qp, const struct til_qp_attributes *attributes)
{
	struct til_requester *requester = &qp->requester;
	uint64_t psn = PSN_ORIGIN + (attributes->sq_psn & TIL_24_BITS);

	requester->unacked_psn = requester->next_psn = requester->unsent_psn = requester->unassigned_psn = psn;
	requester->executed_psn = requester->asked_psn = qp->congestion.counted_psn = psn;
	requester->max_rd_atomic = attributes->max_rd_atomic;
	requester->retry_cnt = attributes->retry_cnt;
	requester->rnr_retry = attributes->rnr_retry;
	requester->ack_timeout_ns =
	        attributes->timeout ? (uint64_t)TIMEOUT_UNIT_NS << attributes->timeout : FOR_EVER_NS;
	til_publish(qp->state, TIL_QP_RTS);
	til_congestion_apply(qp);
}

static int connect_qp(struct til_qp *qp, enum til_qp_state state, const struct til_qp_attributes *given)
{
	struct til_qp_attributes attributes;
	int error = til_options_copy(&attributes, sizeof(attributes), given, "til_qp_attributes");

	if (!given)
		return til_fail(-EINVAL, "an RC queue pair needs attributes to become ready");
	if (!error && qp->state == TIL_QP_INIT)
		error = check_receiving(qp, &attributes);
	if (!error && state == TIL_QP_RTS)
		error = check_sending(&attributes);
	if (error)
		return error;
	if (qp->state == TIL_QP_INIT)
		start_receiving(qp, &attributes);
	if (state == TIL_QP_RTS)
		start_sending(qp, &attributes);
	return 0;
}

static const char *state_name(enum til_qp_state state)
{
	static const char *const names[] = {"RESET", "INIT", "RTR", "RTS", "ERROR"};

	return (unsigned)state <= TIL_QP_ERROR ? names[state] : "an unknown state";
}

int til_qp_modify(struct til_qp *qp, enum til_qp_state state, const struct til_qp_attributes *attributes)
{
	bool becomes_ready = (state == TIL_QP_RTR && qp->state == TIL_QP_INIT) ||
	                     (state == TIL_QP_RTS && (qp->state == TIL_QP_INIT || qp->state == TIL_QP_RTR));

	if (becomes_ready && qp->type == TIL_QP_RC)
		return connect_qp(qp, state, attributes);
	if (state == TIL_QP_RESET)
		til_qp_reset(qp);
	else if (state == TIL_QP_ERROR)
		til_qp_abort(qp, "it was moved to the error state");
	else if (becomes_ready || (state == TIL_QP_INIT && qp->state <= TIL_QP_INIT))
		til_publish(qp->state, (uint8_t)state);
	else
		return til_fail(-EINVAL, "a queue pair cannot go from %s to %s; reset it first", state_name(qp->state),
		                state_name(state));
	return 0;
}

int til_qp_set_responder(struct til_qp *qp, uint32_t access, uint8_t min_rnr_timer)
{
	if (qp->type != TIL_QP_RC || (qp->state != TIL_QP_RTR && qp->state != TIL_QP_RTS))
		return til_fail(-EINVAL, "only an RC queue pair in RTR or RTS has a responder to change");
	if (min_rnr_timer > LARGEST_TIMER_CODE)
		return til_fail(-EINVAL, "min_rnr_timer %u must be at most %d", min_rnr_timer, LARGEST_TIMER_CODE);
	qp->responder.access = (uint8_t)access;
	qp->responder.min_rnr_timer = min_rnr_timer;
	return 0;
}

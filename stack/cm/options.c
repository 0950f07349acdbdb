/* A caller's options, checked and turned into a queue pair's attributes. */
#include "cm/cm.h"

#include <errno.h>

#define DEFAULT_LIMIT_NS (10 * NET_S)

enum {
	DEFAULT_ACK_TIMEOUT = 16,
	MAX_ACK_TIMEOUT = 31,
	MAX_TRANSMISSIONS = 8,
	RNR_TIMER_640_US = 12,
};

static int check_range(const char *name, unsigned value, unsigned most)
{
	return value <= most ? 0 : til_fail(-EINVAL, "til_cm_options.%s is %u; the most is %u", name, value, most);
}

int cm_check_port_space(enum til_cm_port_space port_space)
{
	if (port_space == TIL_CM_TCP || port_space == TIL_CM_UDP)
		return 0;
	return til_fail(-EINVAL, "port space %#x is unknown; use TIL_CM_TCP or TIL_CM_UDP", port_space);
}

int cm_read_options(struct til_cm_options *options, const struct til_cm_options *given, uint32_t private_max)
{
	int error = til_options_copy(options, sizeof(*options), given, "til_cm_options");

	if (error)
		return error;
	if (options->literal_depths) {
		options->responder_resources = (uint8_t)til_min(options->responder_resources, TIL_MAX_RD_ATOMIC);
		options->initiator_depth = (uint8_t)til_min(options->initiator_depth, TIL_MAX_RD_ATOMIC);
	}
	if (!options->port_space)
		options->port_space = TIL_CM_TCP;
	if (cm_check_port_space(options->port_space) || check_range("qp_num", options->qp_num, TIL_24_BITS) ||
	    check_range("private_length", options->private_length, private_max) ||
	    check_range("peer_lcore", options->peer_lcore, TIL_MAX_LCORES - 1) ||
	    check_range("responder_resources", options->responder_resources, TIL_MAX_RD_ATOMIC) ||
	    check_range("initiator_depth", options->initiator_depth, TIL_MAX_RD_ATOMIC) ||
	    check_range("ack_timeout", options->ack_timeout, MAX_ACK_TIMEOUT) ||
	    check_range("transmissions", options->transmissions, MAX_TRANSMISSIONS) ||
	    check_range("rnr_transmissions", options->rnr_transmissions, CM_RETRIES_FOREVER))
		return -EINVAL;
	if (options->private_length && !options->private_data)
		return til_fail(-EINVAL, "til_cm_options.private_length is set but private_data is NULL");
	if (til_check_path_mtu(options->path_mtu))
		return -EINVAL;
	if (!options->responder_resources && !options->literal_depths)
		options->responder_resources = TIL_MAX_RD_ATOMIC;
	if (!options->initiator_depth && !options->literal_depths)
		options->initiator_depth = TIL_MAX_RD_ATOMIC;
	if (!options->transmissions)
		options->transmissions = MAX_TRANSMISSIONS;
	if (!options->rnr_transmissions)
		options->rnr_transmissions = CM_RETRIES_FOREVER + 1;
	return 0;
}

int cm_check_qp(struct til_qp *qp)
{
	if (!qp)
		return 0;
	if (qp->type != TIL_QP_RC)
		return til_fail(-EINVAL, "queue pair %#x is not an RC one; create it with TIL_QP_RC", til_qp_num(qp));
	if (til_qp_state(qp) != TIL_QP_INIT)
		return til_fail(-EINVAL,
		                "queue pair %#x is not in TIL_QP_INIT; use a new one, or reset it with til_qp_modify()",
		                til_qp_num(qp));
	return 0;
}

void cm_take_qp(struct til_cm_id *id, struct til_qp *qp, const struct til_cm_options *options)
{
	id->qp = qp;
	id->qp_num = qp ? til_qp_num(qp) : options->qp_num;
	id->has_qp = true;
	if (qp)
		til_qp_observe(qp, cm_observe_qp, id);
}

void cm_init_attributes(struct til_cm_id *id)
{
	struct til_qp_attributes *attributes = &id->attributes;

	attributes->rq_psn = til_random(&id->stack->random_state) & TIL_24_BITS;
	attributes->access = TIL_ACCESS_REMOTE_WRITE | TIL_ACCESS_REMOTE_READ | TIL_ACCESS_REMOTE_ATOMIC;
	attributes->min_rnr_timer = RNR_TIMER_640_US;
	/* A tillite requester's timeout is kept. Any other is capped, since rdma_cm's default is two seconds. */
	if (!attributes->timeout || (!id->tillite_peer && attributes->timeout > DEFAULT_ACK_TIMEOUT))
		attributes->timeout = DEFAULT_ACK_TIMEOUT;
}

void cm_apply_options(struct til_cm_id *id, const struct til_cm_options *options)
{
	id->limit_fixed = options->timeout_ns != 0;
	id->retry.limit_ns = options->timeout_ns ? options->timeout_ns : DEFAULT_LIMIT_NS;
	if (options->ack_timeout)
		id->attributes.timeout = options->ack_timeout;
}

int cm_ready_qp(const struct til_cm_id *id, struct til_qp *qp)
{
	struct til_qp_attributes attributes = id->attributes;

	/* Soft-RoCE rounds the depth that it was granted up to a power of two. So serve more than was promised. */
	if (!id->tillite_peer && attributes.max_dest_rd_atomic)
		attributes.max_dest_rd_atomic = TIL_MAX_RD_ATOMIC;
	qp->unbatched = id->unbatched;
	return til_qp_modify(qp, TIL_QP_RTS, &attributes);
}

void cm_note_mtus(struct til_cm_id *id, uint32_t own_mtu, uint32_t peer_mtu)
{
	if (own_mtu == peer_mtu || id->service == CM_PATH_SERVICE || id->stack->cm->warned_of_mtu)
		return;
	id->stack->cm->warned_of_mtu = true;
	til_log(TIL_LOG_WARNING,
	        "MTU mismatch: %s takes a path MTU of %u and this end %u; using the smaller, which is slower",
	        net_address_text(&id->attributes.peer).text, peer_mtu, own_mtu);
}

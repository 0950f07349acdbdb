/*
 * Finding which of the processes that share an address has a service. On this host the driver knows. To another host
 * the request goes to the standard port, and a tillite process there that lacks the service names the one that has it.
 * That port may also be silent, or an RDMA NIC's, so repeated requests go to the other slots as well.
 */
#include "cm/cm.h"

#define SWEEP_AFTER_NS (10 * NET_MS)
/*
 * How long "no listener" is set aside, which each refused request pays. Meanwhile the slots are tried. Programs such as
 * perftest also connect just as their peer is about to listen, and count on the kernel's slowness to lose that race.
 */
#define NO_LISTENER_WAIT_NS NET_S
/* A service that was open this recently is likely to reopen. Requests wait longer, and another stack's are ignored. */
#define REOPENING_NS (10 * NET_S)

enum {
	SLOTS_AT_ONCE = 21
};

void cm_search_start(struct til_cm_id *id, const struct til_address *gid)
{
	id->is_searching = true;
	id->attributes.peer = til_sharing_locate(id->stack, gid, 0);
	cm_search_on(id);
}

void cm_search_on(struct til_cm_id *id)
{
	struct til_address peer = id->attributes.peer;

	if (til_shares_address(id->stack, &peer)) {
		uint16_t owner = cm_find_owner(id->stack, cm_service_id(id));

		id->attributes.peer.udp_port = owner ? owner : TIL_ROCE_UDP_PORT;
		return;
	}
	for (unsigned i = 0; i < SLOTS_AT_ONCE && id->retry.waited_ns >= SWEEP_AFTER_NS; i++) {
		id->latest_slot = (uint8_t)(id->latest_slot % (TIL_MAX_SLOTS - 1) + 1);
		peer.udp_port = til_slot_port(id->latest_slot);
		til_stack_send_mad(id->stack, &peer, 0, id->retry.transmissions, (const uint8_t *)&id->sent);
	}
}

void cm_write_referral(struct til_stack *stack, uint64_t service_id, bool to_tillite, struct cm_referral *referral)
{
	uint16_t owner = cm_find_owner(stack, service_id);

	if (!stack->options.sharing)
		return;
	cm_put24(referral->magic, CM_TAG_MAGIC);
	referral->udp_port = htobe16(owner);
	if (!owner || to_tillite || stack->cm->warned_of_slot)
		return;
	stack->cm->warned_of_slot = true;
	til_log(TIL_LOG_WARNING,
	        "a peer that is not tillite asked for service %u, which the process with UDP port %u has; such peers "
	        "reach only the one with port %d, so start that program first",
	        (uint16_t)service_id, owner, TIL_ROCE_UDP_PORT);
}

bool cm_search_is_young(const struct til_cm_id *id)
{
	const struct til_cm *cm = id->stack->cm;
	bool was_open = cm->found_service == cm_service_id(id) && id->stack->now_ns < cm->found_ns + REOPENING_NS &&
	                !memcmp(cm->found_at.ip, id->attributes.peer.ip, sizeof(cm->found_at.ip));

	return id->retry.waited_ns < til_min(was_open ? REOPENING_NS : NO_LISTENER_WAIT_NS, id->retry.limit_ns / 2);
}

void cm_search_end(struct til_cm_id *id, const struct til_address *listener)
{
	struct til_cm *cm = id->stack->cm;

	id->attributes.peer.udp_port = listener->udp_port;
	cm->found_at = *listener;
	cm->found_service = cm_service_id(id);
	cm->found_ns = id->stack->now_ns;
}

bool cm_may_reopen(const struct til_stack *stack, uint64_t service_id)
{
	const struct til_cm *cm = stack->cm;

	return cm->closed_service && service_id == cm->closed_service && stack->now_ns < cm->closed_ns + REOPENING_NS;
}

bool cm_follow_referral(struct til_cm_id *id, const struct cm_referral *referral)
{
	uint16_t owner = be16toh(referral->udp_port);

	if (!id->is_searching)
		return false;
	if (cm_get24(referral->magic) != CM_TAG_MAGIC || !til_is_slot_port(owner))
		return cm_search_is_young(id);
	if (id->attributes.peer.udp_port != owner) {
		id->attributes.peer.udp_port = owner;
		cm_send(id, &id->sent);
	}
	return true;
}

/* Which link a connection uses. A queue pair keeps its PSNs when it moves, so nothing is lost or executed twice. */
#include "net/explain.h"
#include "net/sharing.h"
#include "rc/qp.h"

enum {
	/* Duplicates that arrive closer together than this belong to one retransmission. */
	ONE_BURST_NS = 50000,
	REPEATS_PER_LINK = 2,
};

/* The first link depends on the endpoint's address, so that endpoints with one connection each spread too. */
static struct til_link *choose_link(struct til_qp *qp, uint64_t mask)
{
	struct til_stack *stack = qp->stack;
	const struct til_address *self = &stack->options.address;
	unsigned first = (unsigned)self->ip[15] + self->udp_port + stack->options.lcore;

	return til_link_pick(stack, mask, first + stack->next_link[qp->urgent]++);
}

static void route_by(struct til_qp *qp, const uint8_t mac[6])
{
	struct til_flow flow = til_link_flow(qp->stack, qp->link, mac, &qp->peer, qp->peer_qp_num);

	flow.source_port = qp->source_port;
	til_template_init(&qp->headers, &flow);
	if (qp->unbatched && qp->link->options.sockets)
		qp->headers.peer_lcore |= TIL_OWNER_UNBATCHED;
	qp->routed = true;
	if (til_qp_has_data(qp))
		til_qp_wake(qp);
	if (qp->responder.ack_owed)
		til_qp_owe_ack(qp);
}

void til_path_rebuild_headers(struct til_qp *qp)
{
	uint8_t mac[6];

	memcpy(mac, qp->headers.bytes, sizeof(mac));
	if (qp->routed)
		route_by(qp, mac);
}

void til_path_refresh(struct til_qp *qp)
{
	uint8_t mac[6];

	if (qp->link && til_net_resolve(qp->stack, qp->link->index, &qp->peer, mac) &&
	    (!qp->routed || memcmp(qp->headers.bytes, mac, sizeof(mac)) != 0))
		route_by(qp, mac);
}

/* The links of a bond share their next hop, so the old MAC address is used until the new link has resolved it. */
void til_path_move(struct til_qp *qp, struct til_link *link)
{
	bool was_routed = qp->routed;
	uint8_t old_mac[6];

	if (qp->link) {
		til_tx_queue_remove(til_qp_tx_queue(qp), &qp->data_entry);
		til_tx_queue_remove(&qp->link->acks, &qp->ack_entry);
		til_counter_add(&qp->counters.link_changes, link != NULL);
	}
	qp->link = link;
	qp->routed = false;
	if (!link)
		return;
	til_publish(qp->link_index, link->index);
	memcpy(old_mac, qp->headers.bytes, sizeof(old_mac));
	til_path_refresh(qp);
	if (was_routed && !qp->routed)
		route_by(qp, old_mac);
}

static void start_on(struct til_qp *qp, struct til_link *link)
{
	struct til_stack *stack = qp->stack;

	pthread_mutex_lock(&stack->report_lock);
	qp->source_port = til_source_port(link, (unsigned)til_random(&stack->random_state), qp->peer_qp_num);
	pthread_mutex_unlock(&stack->report_lock);
	qp->point_to_point = link->options.point_to_point;
	qp->home_link = link->index;
	if (qp->named_by_gid)
		qp->unbatched = til_sharing_is_unbatched(stack, &qp->peer, qp->peer_qp_num);
	til_path_move(qp, link);
	til_congestion_init(qp);
	qp->opcodes = til_requester_opcodes(qp);
	if (qp->state == TIL_QP_RTS)
		til_congestion_apply(qp);
	if (qp->named_by_gid)
		til_hello_start(qp);
}

static void fail_for_want_of_link(struct til_qp *qp)
{
	til_qp_stop(qp, qp->requester.oldest, TIL_WC_RETRY_EXC_ERR);
	til_qp_raise(qp, TIL_EVENT_QP_FATAL);
}

void til_path_lose_peer(struct til_qp *qp, const char *why)
{
	til_qp_diagnose(qp, why);
	qp->lost_peer = qp->point_to_point = true; /* So that no other link takes the connection. */
	if (qp->requester.oldest)
		fail_for_want_of_link(qp);
}

void til_path_open(struct til_qp *qp)
{
	struct net_path path = {.stack = qp->stack, .peer = &qp->peer};
	uint64_t links = til_net_links_to(qp->stack, &qp->peer);
	char why[TIL_ERROR_MAX / 2];

	if (qp->peer_qp_num <= TIL_CM_QPN) {
		til_path_lose_peer(qp, "no connected queue pair can have that number");
	} else if (links) {
		start_on(qp, choose_link(qp, links));
	} else if (til_shares_address(qp->stack, &qp->peer)) {
		qp->point_to_point = true;
		til_sharing_request_link(qp->stack, &qp->peer);
	} else {
		net_explain_route(&path, why, sizeof(why));
		til_path_lose_peer(qp, why);
	}
}

bool til_path_awaits_link(const struct til_qp *qp, const struct til_address *peer)
{
	return til_qp_is_connected(qp) && qp->named_by_gid && !qp->link && !qp->lost_peer &&
	       til_is_same_endpoint(&qp->peer, peer);
}

void til_path_learn_mac(struct til_qp *qp, const struct til_link *link, const uint8_t source_mac[6])
{
	if (!qp->routed && qp->link == link)
		route_by(qp, source_mac);
}

/* The shared links that could carry the connection. */
static uint64_t candidates(struct til_qp *qp)
{
	uint64_t usable = 0;

	for (uint64_t mask = til_net_links_to(qp->stack, &qp->peer); mask; mask &= mask - 1) {
		const struct til_link *link = qp->stack->links[__builtin_ctzll(mask)];

		if (!link->options.point_to_point &&
		    (link->options.sockets || til_link_path_mtu(qp->stack, link, &qp->peer) >= qp->path_mtu))
			usable |= UINT64_C(1) << link->index;
	}
	return usable;
}

void til_path_suspect(struct til_qp *qp)
{
	if (qp->point_to_point || !qp->link)
		return;
	uint64_t others = candidates(qp) & ~(UINT64_C(1) << qp->link_index);
	uint64_t later = others >> qp->link_index << qp->link_index;

	til_net_suspect(qp->stack, qp->link_index, &qp->peer);
	if (others)
		til_path_move(qp, til_link_pick(qp->stack, later ? later : others, 0));
	else
		til_path_refresh(qp);
}

/* A link may receive and yet fail to send, so if duplicates keep coming, every candidate link is tried in order. */
void til_path_follow(struct til_qp *qp, struct til_link *link)
{
	struct til_responder *responder = &qp->responder;
	uint64_t now_ns = qp->stack->now_ns;

	if (qp->point_to_point || now_ns < responder->repeated_ns + ONE_BURST_NS)
		return;
	uint64_t usable = candidates(qp);

	responder->repeats = responder->repeated_psn == responder->expected_psn ? responder->repeats + 1 : 0;
	responder->repeated_psn = responder->expected_psn;
	responder->repeated_ns = now_ns;
	if (responder->repeats >= REPEATS_PER_LINK || !(usable >> link->index & 1))
		link = til_link_pick(qp->stack, usable, responder->repeats / REPEATS_PER_LINK);
	if (link != qp->link)
		til_path_move(qp, link);
	else if (!qp->routed)
		til_path_refresh(qp);
}

void til_path_link_up(struct til_qp *qp, struct til_link *link)
{
	if (til_qp_is_connected(qp) && !qp->point_to_point && (!qp->link || link->index == qp->home_link) &&
	    candidates(qp) >> link->index & 1)
		til_path_move(qp, link);
	else if (link->options.point_to_point && til_path_awaits_link(qp, &link->options.peer))
		start_on(qp, link);
}

void til_path_link_down(struct til_qp *qp, struct til_link *link, const char *why)
{
	if (qp->link != link)
		return;
	if (til_qp_is_connected(qp) && !qp->point_to_point) {
		til_path_move(qp, choose_link(qp, candidates(qp)));
		return;
	}
	til_path_move(qp, NULL);
	if (!til_qp_is_connected(qp))
		return;
	if (qp->named_by_gid && !qp->hello.has_met && !qp->established) {
		/* The link may have led to the slot's previous process. */
		til_sharing_request_link(qp->stack, &qp->peer);
	} else if (qp->named_by_gid) {
		til_path_lose_peer(qp, why);
	} else {
		til_qp_diagnose(qp, why);
		fail_for_want_of_link(qp);
	}
}

/*
 * A connection whose peer was named by GID and queue-pair number alone. It starts as plain RC to the standard port,
 * and each end sends hellos. One from a tillite peer gives its UDP port and its extensions.
 *
 * So the ends turn selective repeat on at different moments. A plain requester understands a selective responder. A
 * selective requester cannot repair a loss while the responder is plain, so each of its timeouts repeats the hello,
 * until an answer confirms that the peer has changed too.
 */
#include "net/explain.h"
#include "net/sharing.h"
#include "rc/qp.h"

#define FIRST_WAIT_NS (2 * NET_MS)

enum {
	MOST_HELLOS = 8 /* Without a timeout to prompt them. Each waits twice as long as the one before. */
};

void til_hello_repeat(struct til_qp *qp)
{
	struct til_address peer = qp->peer;

	peer.udp_port = til_slot_port(qp->peer_qp_num);
	if (qp->named_by_gid && !qp->hello.is_confirmed && qp->link)
		til_hello_send(qp->stack, &peer, qp->qp_num, qp->peer_qp_num, TIL_HELLO_CONNECTED);
}

static void on_timer(struct til_timer *timer)
{
	struct til_qp *qp = til_container_of(timer, struct til_qp, hello.timer);

	if (!til_qp_is_connected(qp))
		return;
	til_hello_repeat(qp);
	if (++qp->hello.count < MOST_HELLOS)
		til_timer_set(&qp->stack->timers, timer, qp->stack->now_ns + (FIRST_WAIT_NS << qp->hello.count));
}

void til_hello_start(struct til_qp *qp)
{
	qp->hello.timer.fire = on_timer;
	qp->hello.count = 0;
	on_timer(&qp->hello.timer);
}

static void use_extensions(struct til_qp *qp, uint32_t extensions)
{
	if (qp->selective || !(extensions & til_stack_extensions(qp->stack) & TIL_EXTENSION_SELECTIVE_REPEAT))
		return;
	pthread_mutex_lock(&qp->stack->report_lock);
	qp->selective = true;
	pthread_mutex_unlock(&qp->stack->report_lock);
	/* From now on packets beyond a gap are held, even if a plain NAK has gone out for it. */
	qp->responder.nak_sent = false;
	if (qp->state != TIL_QP_RTS)
		return;
	til_congestion_apply(qp);
	til_retry_restart_timer(qp);
}

static void meet(struct til_qp *qp, const struct til_hello *hello)
{
	bool has_moved = qp->peer.udp_port != be16toh(hello->udp_port);

	pthread_mutex_lock(&qp->stack->report_lock);
	qp->peer.udp_port = be16toh(hello->udp_port);
	pthread_mutex_unlock(&qp->stack->report_lock);
	qp->hello.has_met = true;
	qp->unbatched = hello->flags & TIL_HELLO_UNBATCHED;
	qp->opcodes = til_requester_opcodes(qp);
	til_path_rebuild_headers(qp);
	if (has_moved && qp->state == TIL_QP_RTS && qp->requester.oldest)
		til_retry_start_over(qp);
	if (!(hello->flags & TIL_HELLO_CONNECTED))
		return;
	use_extensions(qp, hello->extensions);
	if (hello->flags & TIL_HELLO_ANSWER) {
		qp->hello.is_confirmed = true;
		til_timer_cancel(&qp->stack->timers, &qp->hello.timer);
	}
}

static bool is_peer(const struct til_qp *qp, const struct til_link *link, const struct til_address *source,
                    uint32_t qp_num)
{
	return til_qp_is_connected(qp) && qp->named_by_gid && qp->link && qp->peer_qp_num == qp_num &&
	       !memcmp(qp->peer.ip, source->ip, sizeof(source->ip)) &&
	       (link == qp->link || (!qp->point_to_point && !link->options.point_to_point));
}

void til_hello_receive(struct til_stack *stack, const struct til_link *link, struct til_address source,
                       const uint8_t mad[TIL_MAD_SIZE])
{
	/* A copy, since the peer of a local link can still write to the frame. */
	const struct til_hello hello = *(const struct til_hello *)mad;
	uint32_t sender = be32toh(hello.sender_qp_num), receiver = be32toh(hello.receiver_qp_num);
	struct til_qp *qp = til_table_find(&stack->qps, receiver >> TIL_LCORE_BITS);

	if (!til_hello_is_valid(&hello) || !qp || qp->qp_num != receiver) {
		til_counter_add(&stack->counters.drop_cm_unexpected, 1);
		return;
	}
	source.udp_port = be16toh(hello.udp_port);

	bool from_peer = is_peer(qp, link, &source, sender);

	if (from_peer)
		meet(qp, &hello);
	if (!(hello.flags & TIL_HELLO_ANSWER))
		til_hello_send(stack, &source, receiver, sender,
		               TIL_HELLO_ANSWER | (from_peer ? TIL_HELLO_CONNECTED : 0));
	else if (qp->type == TIL_QP_UD)
		til_sharing_note_owner(stack, &source, sender, hello.flags & TIL_HELLO_UNBATCHED);
}

/* Making and destroying queue pairs, and their receives. */
#include "rc/qp.h"

#include <errno.h>

enum {
	DEFAULT_SEND_DEPTH = 256,
	DEFAULT_MAX_INLINE = 256,
};

static size_t round_to_cache_line(size_t size)
{
	return (size + TIL_CACHE_LINE - 1) / TIL_CACHE_LINE * TIL_CACHE_LINE;
}

static int read_options(struct til_qp_options *options, const struct til_qp_options *given, struct til_stack *stack)
{
	int error = til_options_copy(options, sizeof(*options), given, "til_qp_options");

	if (error)
		return error;
	if (options->type != TIL_QP_RC && options->type != TIL_QP_UD)
		return til_fail(-EINVAL, "queue-pair type %d is unknown; use TIL_QP_RC or TIL_QP_UD", options->type);
	if (!options->send_cq || (!options->recv_cq && !options->recv_sink))
		return til_fail(-EINVAL, "a queue pair needs a send_cq, and a recv_cq or a recv_sink");
	if (options->srq && options->recv_sink)
		return til_fail(-EINVAL, "a queue pair cannot have both an srq and a recv_sink");
	if (options->send_cq->stack != stack || (options->recv_cq && options->recv_cq->stack != stack) ||
	    (options->srq && options->srq->pd->stack != stack))
		return til_fail(-EINVAL, "a queue pair's queues must be of the same stack as its protection domain");
	if (options->send_depth > TIL_MAX_DEPTH || options->max_sge > TIL_MAX_SGE ||
	    options->max_inline > TIL_MAX_INLINE)
		return til_fail(-EINVAL, "send_depth %u, max_sge %u and max_inline %u must be at most %u, %d and %d",
		                options->send_depth, options->max_sge, options->max_inline, TIL_MAX_DEPTH, TIL_MAX_SGE,
		                TIL_MAX_INLINE);
	if (!options->send_depth)
		options->send_depth = DEFAULT_SEND_DEPTH;
	if (!options->max_sge)
		options->max_sge = TIL_DEFAULT_MAX_SGE;
	if (!options->max_inline)
		options->max_inline = DEFAULT_MAX_INLINE;
	return 0;
}

static bool reserve_wqes(struct til_qp *qp, bool is_large, size_t size)
{
	struct til_slab *slab = &qp->stack->wqes[size / TIL_CACHE_LINE];

	if (!til_slab_reserve(slab, size, qp->send_depth))
		return false;
	qp->requester.slabs[is_large] = slab;
	return true;
}

static int make_queues(struct til_qp *qp, const struct til_qp_options *options)
{
	size_t largest = round_to_cache_line(sizeof(struct til_wqe) + options->max_inline);

	qp->requester.free_slots = qp->send_depth = options->send_depth;
	if (options->type == TIL_QP_RC && (!reserve_wqes(qp, false, TIL_SMALL_WQE_SIZE) ||
	                                   (largest > TIL_SMALL_WQE_SIZE && !reserve_wqes(qp, true, largest))))
		return til_fail(-ENOMEM, "no memory for a send queue of %u requests", qp->send_depth);
	if (options->srq || options->recv_sink)
		return 0;
	return til_receive_queue_init(&qp->receives, options->recv_depth, options->max_sge);
}

static int give_number(struct til_qp *qp)
{
	struct til_stack *stack = qp->stack;
	uint32_t key = 0;

	pthread_mutex_lock(&stack->report_lock);
	int error = til_table_insert(&stack->qps, qp, &stack->random_state, &key);

	qp->qp_num = key << TIL_LCORE_BITS | til_stack_qp_bits(stack);
	pthread_mutex_unlock(&stack->report_lock);
	if (error == -ENOSPC)
		return til_fail(error, "an lcore holds at most %u queue pairs; use more lcores", stack->qps.count);
	return error ? til_fail(error, "no memory for the table of queue pairs") : 0;
}

static void free_qp(struct til_qp *qp)
{
	free(qp->receives.entries);
	for (size_t i = 0; i < 2; i++)
		if (qp->requester.slabs[i])
			til_slab_unreserve(qp->requester.slabs[i], qp->send_depth);
	free(qp);
}

static void count_uses(struct til_qp *qp, size_t change)
{
	qp->pd->users += change;
	qp->send_cq->users += change;
	if (qp->recv_cq)
		qp->recv_cq->users += change;
	if (qp->srq)
		qp->srq->users += change;
}

int til_qp_create(struct til_pd *pd, const struct til_qp_options *given, struct til_qp **created)
{
	struct til_qp_options options;
	int error = read_options(&options, given, pd->stack);

	if (error)
		return error;
	struct til_qp *qp = aligned_alloc(TIL_CACHE_LINE, round_to_cache_line(sizeof(*qp)));

	if (!qp)
		return til_fail(-ENOMEM, "no memory for a queue pair");
	*qp = (struct til_qp){
	        .stack = pd->stack,
	        .pd = pd,
	        .type = (uint8_t)options.type,
	        .state = options.type == TIL_QP_UD ? TIL_QP_RTS : TIL_QP_INIT,
	        .send_cq = options.send_cq,
	        .recv_cq = options.recv_cq,
	        .srq = options.srq,
	        .recv_sink = options.recv_sink,
	        .context = options.context,
	        .event_handler = options.event_handler,
	        .qkey = options.qkey,
	        .urgent = options.urgent,
	        .may_split_writes = options.may_split_writes,
	        .timer.fire = til_qp_on_timer,
	        .requester.max_sge = (uint8_t)options.max_sge,
	        .requester.max_inline = (uint16_t)options.max_inline,
	        .requester.forced_flags = options.signal_all ? TIL_SEND_SIGNALED : 0,
	};
	error = make_queues(qp, &options);
	if (!error)
		error = give_number(qp);
	if (error) {
		free_qp(qp);
		return error;
	}
	count_uses(qp, 1);
	*created = qp;
	return 0;
}

void til_qp_reset(struct til_qp *qp)
{
	til_responder_flush_ack(qp);
	til_path_move(qp, NULL);
	til_timer_cancel(&qp->stack->timers, &qp->timer);
	til_timer_cancel(&qp->stack->timers, &qp->hello.timer);
	til_scoreboard_drop(qp);
	til_requester_discard(&qp->requester);
	til_hold_clear(qp->stack, &qp->responder.hold);
	til_cq_purge(qp->send_cq, qp->qp_num);
	if (qp->recv_cq)
		til_cq_purge(qp->recv_cq, qp->qp_num);
	free(qp->responder.responses);
	free(qp->diagnosis);
	qp->diagnosis = NULL;
	pthread_mutex_lock(&qp->stack->report_lock);
	qp->responder = (struct til_responder){0};
	qp->requester = (struct til_requester){
	        .slabs = {qp->requester.slabs[0], qp->requester.slabs[1]},
	        .free_slots = qp->send_depth,
	        .max_sge = qp->requester.max_sge,
	        .max_inline = qp->requester.max_inline,
	        .forced_flags = qp->requester.forced_flags,
	};
	qp->congestion = (struct til_congestion){0};
	qp->dcqcn = (struct til_dcqcn){0};
	qp->peer = (struct til_address){0};
	qp->peer_qp_num = qp->receives.count = 0;
	qp->events_for_observer = qp->events_for_user = 0;
	qp->established = qp->selective = qp->point_to_point = qp->paced = false;
	qp->named_by_gid = qp->lost_peer = qp->hello.has_met = qp->hello.is_confirmed = false;
	qp->heard_ns = 0;
	qp->path_mtu = 0;
	qp->state = TIL_QP_RESET;
	pthread_mutex_unlock(&qp->stack->report_lock);
}

void til_qp_destroy(struct til_qp *qp)
{
	if (!qp)
		return;
	til_qp_reset(qp);
	til_qp_retire(qp);
	count_uses(qp, (size_t)-1);
	free_qp(qp);
}

int til_qp_post_recv(struct til_qp *qp, const struct til_recv_wr *wrs, uint16_t n)
{
	if (!qp->receives.entries)
		return til_fail(-EINVAL, "a queue pair with a %s takes no receives of its own",
		                qp->srq ? "shared receive queue" : "receive sink");
	if (qp->state == TIL_QP_RESET)
		return til_fail(-ENOTCONN, "the queue pair is reset; move it to TIL_QP_INIT first");
	int posted = til_receive_queue_post(&qp->receives, wrs, n);

	if (qp->state == TIL_QP_ERROR)
		til_qp_flush_receives(qp);
	return posted;
}

bool til_qp_take_receive(struct til_qp *qp)
{
	qp->responder.has_receive =
	        qp->srq ? til_srq_take(qp->srq, &qp->receive) : til_receive_queue_take(&qp->receives, &qp->receive);
	return qp->responder.has_receive;
}

bool til_qp_complete_receive(struct til_qp *qp, const struct til_packet *last, struct til_wc wc)
{
	qp->responder.has_receive = false;
	if (til_unlikely(wc.status)) {
		til_counter_add(&qp->counters.resp_cqe_error, 1);
		til_counter_add(&qp->counters.resp_cqe_flush_error, wc.status == TIL_WC_WR_FLUSH_ERR);
	}
	wc.wr_id = qp->receive.wr_id;
	wc.qp_context = qp->context;
	wc.qp_num = qp->qp_num;
	if (!til_cq_is_fast(qp->recv_cq))
		return til_cq_push_slowly(qp->recv_cq, &wc, last && til_packet_is_solicited(last));
	*til_cq_append(qp->recv_cq) = wc;
	return true;
}

void til_qp_flush_receives(struct til_qp *qp)
{
	while (qp->responder.has_receive || til_receive_queue_take(&qp->receives, &qp->receive))
		til_qp_complete_receive(qp, NULL,
		                        (struct til_wc){.status = TIL_WC_WR_FLUSH_ERR, .opcode = TIL_WC_RECV});
}

void til_qp_set_qkey(struct til_qp *qp, uint32_t qkey)
{
	qp->qkey = qkey;
}

uint64_t til_qp_writes_received(const struct til_qp *qp)
{
	return qp->counters.rx_write_requests;
}

uint32_t til_qp_num(const struct til_qp *qp)
{
	return qp->qp_num;
}

void *til_qp_context(const struct til_qp *qp)
{
	return qp->context;
}

enum til_qp_state til_qp_state(const struct til_qp *qp)
{
	return qp->state;
}

uint32_t til_qp_path_mtu(const struct til_qp *qp)
{
	return qp->path_mtu;
}

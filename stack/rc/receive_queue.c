#include "rc/receive_queue.h"

#include "rc/cq.h"
#include <errno.h>

enum {
	DEFAULT_DEPTH = 256
};

static size_t entry_size(uint32_t sge_count)
{
	return offsetof(struct til_receive, sges) + sge_count * sizeof(struct til_sge);
}

static uint8_t *entry_at(const struct til_receive_queue *queue, uint32_t position)
{
	uint32_t at = queue->head + position;

	return queue->entries + (at < queue->depth ? at : at - queue->depth) * entry_size(queue->max_sge);
}

int til_receive_queue_init(struct til_receive_queue *queue, uint32_t depth, uint32_t max_sge)
{
	if (depth > TIL_MAX_DEPTH || max_sge > TIL_MAX_SGE)
		return til_fail(-EINVAL,
		                "a receive queue of %u requests with %u entries each is beyond the limit of %u with %d",
		                depth, max_sge, TIL_MAX_DEPTH, TIL_MAX_SGE);
	*queue = (struct til_receive_queue){
	        .depth = depth ? depth : DEFAULT_DEPTH,
	        .max_sge = max_sge ? max_sge : TIL_DEFAULT_MAX_SGE,
	};
	queue->entries = malloc(queue->depth * entry_size(queue->max_sge));
	return queue->entries ? 0 : til_fail(-ENOMEM, "no memory for a receive queue of %u requests", queue->depth);
}

static int post_one(struct til_receive_queue *queue, const struct til_recv_wr *wr)
{
	struct til_receive receive;
	uint64_t length = 0;

	if (wr->sge_count > queue->max_sge)
		return til_fail(-EINVAL, "a receive has %u scatter entries, and its queue allows %u; raise max_sge",
		                wr->sge_count, queue->max_sge);
	if (queue->count == queue->depth)
		return -EAGAIN;
	for (uint32_t i = 0; i < wr->sge_count; i++) {
		receive.sges[i] = wr->sges[i];
		length += wr->sges[i].length;
	}
	receive.wr_id = wr->wr_id;
	receive.length = (uint32_t)til_min(length, TIL_MAX_MESSAGE);
	receive.sge_count = wr->sge_count;
	memcpy(entry_at(queue, queue->count++), &receive, entry_size(wr->sge_count));
	return 0;
}

int til_receive_queue_post(struct til_receive_queue *queue, const struct til_recv_wr *wrs, uint16_t n)
{
	for (int i = 0; i < n; i++) {
		int error = post_one(queue, &wrs[i]);

		if (error)
			return i ? i : error;
	}
	return n;
}

bool til_receive_queue_take(struct til_receive_queue *queue, struct til_receive *receive)
{
	if (!queue->count)
		return false;
	const uint8_t *entry = entry_at(queue, 0);

	memcpy(receive, entry, entry_size(til_load32(entry + offsetof(struct til_receive, sge_count))));
	queue->count--;
	queue->head = queue->head + 1 == queue->depth ? 0 : queue->head + 1;
	return true;
}

static void report_limit(struct til_timer *timer)
{
	struct til_srq *srq = til_container_of(timer, struct til_srq, event_timer);

	srq->event_handler(srq->context, &(struct til_event){TIL_EVENT_SRQ_LIMIT_REACHED, .srq = srq, .diagnosis = ""});
}

int til_srq_create(struct til_pd *pd, const struct til_srq_options *given, struct til_srq **created)
{
	struct til_srq_options options;
	int error = til_options_copy(&options, sizeof(options), given, "til_srq_options");

	if (error)
		return error;
	struct til_srq *srq = calloc(1, sizeof(*srq));

	if (!srq)
		return til_fail(-ENOMEM, "no memory for a shared receive queue");
	error = til_receive_queue_init(&srq->queue, options.depth, options.max_sge);
	if (error) {
		free(srq);
		return error;
	}
	srq->pd = pd;
	srq->event_timer.fire = report_limit;
	srq->event_handler = options.event_handler;
	srq->context = options.context;
	pd->users++;
	LIST_INSERT_HEAD(&pd->stack->srqs, srq, sibling);
	*created = srq;
	return 0;
}

int til_srq_destroy(struct til_srq *srq)
{
	if (!srq)
		return 0;
	if (srq->users)
		return til_fail(-EBUSY, "%zu queue pairs still use the shared receive queue; destroy them first",
		                srq->users);
	til_timer_cancel(&srq->pd->stack->timers, &srq->event_timer);
	srq->pd->users--;
	LIST_REMOVE(srq, sibling);
	free(srq->queue.entries);
	free(srq);
	return 0;
}

int til_srq_post_recv(struct til_srq *srq, const struct til_recv_wr *wrs, uint16_t n)
{
	return til_receive_queue_post(&srq->queue, wrs, n);
}

void til_srq_arm(struct til_srq *srq, uint32_t limit)
{
	srq->limit = limit;
}

bool til_srq_take(struct til_srq *srq, struct til_receive *receive)
{
	if (!til_receive_queue_take(&srq->queue, receive))
		return false;
	if (srq->queue.count < srq->limit) {
		srq->limit = 0;
		if (srq->event_handler)
			til_timer_no_later(&srq->pd->stack->timers, &srq->event_timer, srq->pd->stack->now_ns);
	}
	return true;
}

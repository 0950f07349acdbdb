#include "rc/cq.h"

#include <errno.h>

static void set_fast_limit(struct til_cq *cq)
{
	cq->fast_limit = cq->overran || cq->notify ? 0 : cq->depth;
}

int til_cq_resize(struct til_cq *cq, uint32_t depth)
{
	if (!depth || depth < cq->count || depth > TIL_MAX_DEPTH)
		return til_fail(-EINVAL, "a completion queue's depth of %u is out of range; use %u to %u", depth,
		                cq->count ? cq->count : 1, TIL_MAX_DEPTH);
	struct til_wc *entries = calloc(depth, sizeof(*entries));

	if (!entries)
		return til_fail(-ENOMEM, "no memory for a completion queue of %u entries", depth);
	for (uint32_t i = 0; i < cq->count; i++)
		entries[i] = cq->entries[(cq->head + i) % cq->depth];
	free(cq->entries);
	cq->entries = entries;
	cq->head = 0;
	cq->depth = depth;
	set_fast_limit(cq);
	return 0;
}

int til_cq_create(struct til_stack *stack, uint32_t depth, struct til_cq **created)
{
	struct til_cq *cq = calloc(1, sizeof(*cq));

	if (!cq)
		return til_fail(-ENOMEM, "no memory for a completion queue");
	int error = til_cq_resize(cq, depth);

	if (error) {
		free(cq);
		return error;
	}
	cq->stack = stack;
	LIST_INSERT_HEAD(&stack->cqs, cq, sibling);
	*created = cq;
	return 0;
}

int til_cq_destroy(struct til_cq *cq)
{
	if (!cq)
		return 0;
	if (cq->users)
		return til_fail(-EBUSY, "a queue pair still uses the completion queue; destroy it first");
	LIST_REMOVE(cq, sibling);
	free(cq->entries);
	free(cq);
	return 0;
}

void til_cq_arm(struct til_cq *cq, bool solicited_only, til_cq_notify_fn *notify, void *context)
{
	cq->solicited_only = solicited_only && (!cq->notify || cq->solicited_only);
	cq->notify = notify;
	cq->notify_context = context;
	set_fast_limit(cq);
}

bool til_cq_push_slowly(struct til_cq *cq, const struct til_wc *wc, bool solicited)
{
	til_cq_notify_fn *notify = cq->notify;

	cq->overran |= cq->count == cq->depth;
	if (!cq->overran)
		*til_cq_append(cq) = *wc;
	if (notify && (!cq->solicited_only || solicited || wc->status || cq->overran)) {
		cq->notify = NULL;
		notify(cq->notify_context);
	}
	set_fast_limit(cq);
	return !cq->overran;
}

int til_cq_poll(struct til_cq *cq, struct til_wc *wcs, uint32_t n)
{
	uint32_t taken = 0;

	if (til_unlikely(cq->overran))
		return til_fail(-EOVERFLOW,
		                "a completion queue of %u entries overran; make it deeper or poll it sooner",
		                cq->depth);
	for (; taken < n && cq->count; taken++) {
		wcs[taken] = cq->entries[cq->head++];
		/* Restarting at entry 0 whenever the queue is empty keeps a deep queue in a few cache lines. */
		if (!--cq->count || cq->head == cq->depth)
			cq->head = 0;
	}
	return (int)taken;
}

void til_cq_purge(struct til_cq *cq, uint32_t qp_num)
{
	uint32_t kept = 0;

	for (uint32_t i = 0; i < cq->count; i++) {
		const struct til_wc *wc = &cq->entries[(cq->head + i) % cq->depth];

		if (wc->qp_num != qp_num)
			cq->entries[(cq->head + kept++) % cq->depth] = *wc;
	}
	cq->count = kept;
}

const char *til_wc_status_str(enum til_wc_status status)
{
	static const char *const names[] = {
	        [TIL_WC_SUCCESS] = "success",
	        [TIL_WC_LOC_LEN_ERR] = "local length error",
	        [TIL_WC_LOC_QP_OP_ERR] = "local QP operation error",
	        [TIL_WC_LOC_PROT_ERR] = "local protection error",
	        [TIL_WC_WR_FLUSH_ERR] = "work request flushed",
	        [TIL_WC_BAD_RESP_ERR] = "bad response error",
	        [TIL_WC_LOC_ACCESS_ERR] = "local access error",
	        [TIL_WC_REM_INV_REQ_ERR] = "remote invalid request error",
	        [TIL_WC_REM_ACCESS_ERR] = "remote access error",
	        [TIL_WC_REM_OP_ERR] = "remote operation error",
	        [TIL_WC_RETRY_EXC_ERR] = "transport retry counter exceeded",
	        [TIL_WC_RNR_RETRY_EXC_ERR] = "RNR retry counter exceeded",
	};

	return (size_t)status < sizeof(names) / sizeof(names[0]) && names[status] ? names[status] : "unknown status";
}

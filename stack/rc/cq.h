/* Completion queues. */
#ifndef TIL_RC_CQ_H
#define TIL_RC_CQ_H

#include "core/core.h"

/* The deepest queue of any kind. */
#define TIL_MAX_DEPTH (1u << 22)

struct til_cq {
	uint32_t head, count, depth;
	uint32_t fast_limit; /* @depth, or 0 while the queue is armed or has overrun: one test covers all three. */
	struct til_wc *entries;
	bool overran;
	bool solicited_only;
	til_cq_notify_fn *notify; /* NULL unless it is armed. */
	void *notify_context;
	struct til_stack *stack;
	size_t users;
	LIST_ENTRY(til_cq) sibling;
};

/* The place of a new completion, for the caller to fill. The queue must have room. */
static inline struct til_wc *til_cq_append(struct til_cq *cq)
{
	assert(cq->head < cq->depth);
	uint32_t at = cq->head + cq->count++;

	return &cq->entries[at < cq->depth ? at : at - cq->depth];
}

static inline bool til_cq_is_fast(const struct til_cq *cq)
{
	return til_likely(cq->count < cq->fast_limit);
}

/* Add a completion to a queue that is full or armed. False if the queue overruns, or has before. */
bool til_cq_push_slowly(struct til_cq *cq, const struct til_wc *wc, bool solicited);

/* Remove the completions of one queue pair. */
void til_cq_purge(struct til_cq *cq, uint32_t qp_num);

#endif

/* Completion queues. */
#ifndef TIL_RC_CQ_H
#define TIL_RC_CQ_H

#include "core/core.h"

/* The deepest queue of any kind. */
#define TIL_MAX_DEPTH (1u << 22)

struct til_cq {
	uint32_t head, count, depth;
	bool overran;
	struct til_stack *stack;
	size_t users;
	LIST_ENTRY(til_cq) sibling;
	struct til_wc entries[];
};

/* The place of a new completion, for the caller to fill. NULL if the queue overruns, or has before. */
static inline struct til_wc *til_cq_push(struct til_cq *cq)
{
	if (til_unlikely(cq->count == cq->depth || cq->overran)) {
		cq->overran = true;
		return NULL;
	}
	assert(cq->head < cq->depth);
	uint32_t at = cq->head + cq->count++;

	return &cq->entries[at < cq->depth ? at : at - cq->depth];
}

/* Remove the completions of one queue pair. */
void til_cq_purge(struct til_cq *cq, uint32_t qp_num);

#endif

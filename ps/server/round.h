/*
 * The sum of one dense contribution from each worker, chunk by chunk.
 *
 * Every worker sends its values in order, so chunks fill and close in order too. The first values to reach a place
 * are copied, later ones added, and the last worker's go with the sum straight to finish(), from the receive buffer.
 */
#ifndef PS_ROUND_H
#define PS_ROUND_H

#include "protocol/buffer.h"
#include "server/pages.h"
#include <tillite/ps_collective.h>

struct ps_round_options {
	uint64_t length;
	uint64_t chunk_length;
	enum til_ps_type type;
	enum til_ps_reduction reduction;
	uint32_t workers;
	int numa_node;
	bool in_rank_order;
	bool whole_chunks; /* finish() takes only whole chunks, and never @pushed. */
	void *context;
	/* The result at these elements is @pushed combined with @wide_sum. Either may be NULL. Places ascend. */
	void (*finish)(void *context, uint64_t at, size_t count, const void *pushed, void *wide_sum);
};

struct ps_round {
	struct ps_round_options options;
	uint32_t expected;
	uint64_t filled;     /* Elements that hold a sum. */
	uint64_t finished;   /* Elements given to finish(). */
	uint64_t open_chunk; /* The first that is not closed, and its end. */
	uint64_t open_end;
	struct ps_pages sum;
	uint8_t *in_place; /* Or NULL. The sums lie there, but for those from apart_begin up to apart_end. */
	uint64_t own_begin;
	uint64_t own_end;
	struct ps_buffer arrivals; /* uint32_t per chunk. */
	struct ps_pages copies;    /* In rank order: every worker's values. */
	struct ps_buffer present;  /* In rank order: a bool per worker. */
};

/* @round is zero, or an earlier one whose memory is reused. With @touch, no page is left to fault in later. */
int ps_round_init(struct ps_round *round, const struct ps_round_options *options, bool touch);
void ps_round_free(struct ps_round *round);
/* Start the next round, once this one is finished. */
void ps_round_restart(struct ps_round *round);
void ps_round_add(struct ps_round *round, uint32_t rank, uint64_t at, size_t count, const void *values);
/*
 * Sum in @home from now on, which holds the values of a worker that has added none yet. It must still add them, from
 * there, and none is copied. Only for a round of sums as wide as their values, in any order, and without whole_chunks.
 */
void ps_round_sum_in_place(struct ps_round *round, void *in_place);
/* Go on without a worker that has sent nothing to this round. */
void ps_round_remove_worker(struct ps_round *round, uint32_t rank);

/* Elements whose chunks have closed. */
static inline uint64_t ps_round_closed(const struct ps_round *round)
{
	uint64_t closed = round->open_chunk * round->options.chunk_length;

	return closed < round->options.length ? closed : round->options.length;
}

#endif

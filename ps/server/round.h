/*
 * A round: the sum of one dense contribution from each worker, computed chunk by chunk.
 *
 * Every worker sends its values in order, so chunks complete in order too. The first values to arrive for an element
 * are copied and later ones are added. The last worker's values are not added: they are passed from the receive buffer
 * to finish(), together with the sum so far.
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
	bool whole_chunks; /* Call finish() only for whole chunks, with @pushed NULL. */
	void *context;
	/* Called in ascending order of @at. The result is @pushed reduced with @wide_sum; either may be NULL. */
	void (*finish)(void *context, uint64_t at, size_t count, const void *pushed, void *wide_sum);
};

struct ps_round {
	struct ps_round_options options;
	uint32_t expected;
	uint64_t filled;     /* Elements that hold a sum. */
	uint64_t finished;   /* Elements given to finish(). */
	uint64_t open_chunk; /* The first incomplete chunk, and the element at which it ends. */
	uint64_t open_end;
	struct ps_pages sum;
	/*
	 * If not NULL, the sums are kept in this buffer of a worker's, except that elements [own_begin, own_end) are
	 * still in the round's own buffer.
	 */
	uint8_t *in_place;
	uint64_t own_begin;
	uint64_t own_end;
	struct ps_buffer arrivals; /* For each chunk, a uint32_t: how many workers have sent all of it. */
	struct ps_pages copies;    /* If in_rank_order: a copy of every worker's values. */
	struct ps_buffer present;  /* If in_rank_order: a bool for each worker, false once it has left. */
};

/* @round must be zeroed, or be an earlier round whose memory is reused. @touch faults all its pages in now. */
int ps_round_init(struct ps_round *round, const struct ps_round_options *options, bool touch);
void ps_round_free(struct ps_round *round);
/* Start the next round, once this one is finished. */
void ps_round_restart(struct ps_round *round);
/* Go on with a round whose first @finished elements were finished elsewhere. Every worker, even one that was removed,
 * adds from there on. */
void ps_round_resume(struct ps_round *round, uint64_t finished);
void ps_round_add(struct ps_round *round, uint32_t rank, uint64_t at, size_t count, const void *values);
/*
 * Keep the sums in @in_place from now on. It holds the values of a worker that has not yet called ps_round_add(), and
 * must still do so, with pointers into this buffer. Requires a 32- or 64-bit type, and neither in_rank_order nor
 * whole_chunks.
 */
void ps_round_sum_in_place(struct ps_round *round, void *in_place);
/* Stop waiting for worker @rank, which has sent nothing to this round. */
void ps_round_remove_worker(struct ps_round *round, uint32_t rank);

/* Elements whose chunks have closed. */
static inline uint64_t ps_round_closed(const struct ps_round *round)
{
	uint64_t closed = round->open_chunk * round->options.chunk_length;

	return closed < round->options.length ? closed : round->options.length;
}

#endif

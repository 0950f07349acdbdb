/* A shard's share of one collective. */
#ifndef PS_SERVER_COLLECTIVE_H
#define PS_SERVER_COLLECTIVE_H

#include "protocol/collective.h"
#include "server/round.h"
#include "server/state.h"

struct ps_collective {
	struct ps_shard *shard;
	uint32_t number;
	struct ps_collective_extension shape; /* From the first request. */
	uint32_t first_rank;
	/* Unless it reduces: the bytes that requests have announced, those that have arrived, and those without a gap.
	 */
	uint64_t promised;
	uint64_t supplied;
	uint64_t leading;
	uint64_t ready_bytes;
	uint32_t joined;
	bool is_open;
	uint32_t references; /* One for each exchange, and one while it is open. */
	struct ps_exchange_list members;
	struct ps_exchange *buffer_owner;
	enum ps_loss loss;
	uint32_t lost_rank;
	struct ps_round round;
	struct ps_pages result;         /* Unused if the round's sums can be sent as they are. */
	struct ps_buffer has_joined;    /* A bool for each party. */
	LIST_ENTRY(ps_collective) link; /* In the open or the spare list. */
	LIST_ENTRY(ps_collective) bucket_link;
};

/* collective.c */

/* The open collective that @exchange names, which is opened if this is its first request. NULL if out of memory. */
struct ps_collective *ps_collective_open(struct ps_exchange *exchange, const struct ps_collective_extension *shape);
/* Add a checked request. */
void ps_collective_join(struct ps_exchange *exchange, struct ps_collective *collective,
                        const struct ps_collective_extension *shape);
/* Fail the collective that the request names, if it is open, and answer the request. */
void ps_collective_cancel(struct ps_exchange *exchange, const struct ps_collective_extension *shape);

/* collective_pool.c */

/* A collective whose buffers suit a share of @bytes, or a zeroed one. NULL if out of memory. */
struct ps_collective *ps_collective_take_spare(struct ps_collectives *all, uint64_t bytes);
/* Keep a finished collective for its buffers, or destroy it if enough are kept. */
void ps_collective_recycle(struct ps_collectives *all, struct ps_collective *collective);
void ps_collective_destroy(struct ps_collective *collective);

#endif

/* A shard's share of one allreduce, broadcast or allgather. */
#ifndef PS_SERVER_COLLECTIVE_H
#define PS_SERVER_COLLECTIVE_H

#include "server/round.h"
#include "server/state.h"

struct ps_collective {
	struct ps_shard *shard;
	uint32_t number;
	struct ps_collective_extension shape;
	uint32_t first_rank;
	struct ps_range share;
	uint64_t bytes;
	uint64_t supplied; /* How many bytes of a broadcast or allgather have arrived. */
	uint64_t ready_bytes;
	uint32_t joined;
	bool is_open;
	uint32_t references; /* One for each exchange, and one while it is open. */
	struct ps_exchange_list members;
	struct ps_exchange *buffer_owner;
	int lost_rank; /* The rank of the worker whose loss failed the collective, or -1. */
	struct ps_round round;
	struct ps_pages result; /* Unused if the round's sums can be sent as they are. */
	struct ps_buffer has_joined;
	LIST_ENTRY(ps_collective) link; /* In the open or the spare list. */
	LIST_ENTRY(ps_collective) bucket_link;
};

/* collective.c */

/* The open collective that @exchange names, which is opened if this is its first request. NULL if out of memory. */
struct ps_collective *ps_collective_open(struct ps_exchange *exchange, const struct ps_collective_extension *shape,
                                         struct ps_range share);
/* Add a checked request, whose body belongs at byte @offset of the share. */
void ps_collective_join(struct ps_exchange *exchange, struct ps_collective *collective, uint64_t offset);
/* Fail the request because worker @rank has left or died. */
void ps_collective_fail(struct ps_exchange *exchange, uint32_t rank);

/* collective_pool.c */

/* A collective whose buffers suit a share of @bytes, or a zeroed one. NULL if out of memory. */
struct ps_collective *ps_collective_take_spare(struct ps_collectives *all, uint64_t bytes);
/* Keep a finished collective for its buffers, or destroy it if enough are kept. */
void ps_collective_recycle(struct ps_collectives *all, struct ps_collective *collective);
void ps_collective_destroy(struct ps_collective *collective);

#endif

/*
 * A shard and its workers in one thread, whose stacks hand frames straight to each other under a virtual clock.
 * With no port and no waiting, what is left is the cost of tillite's own code.
 */
#ifndef BENCH_IN_MEMORY_H
#define BENCH_IN_MEMORY_H

#include <tillite/base.h>

#define IN_MEMORY_DEPTH 16

struct in_memory;

struct in_memory_totals {
	uint64_t requests;
	uint64_t wrong;
};

/* Each worker has one queue pair. All push to the same async table of @length floats. */
int in_memory_create(unsigned workers, size_t length, bool with_replay, struct in_memory **created);
/* In each batch the next worker makes @depth push-pulls at once. Adds to @totals. */
int in_memory_run(struct in_memory *job, unsigned batches, unsigned depth, struct in_memory_totals *totals);
/*
 * Replay, on a second server, the frames that the first has received since the last call, and return the time taken.
 * This times a server whose caches no worker disturbs, as on a machine of its own. It needs @with_replay.
 */
uint64_t in_memory_replay(struct in_memory *job, struct in_memory_totals *totals);
void in_memory_destroy(struct in_memory *job);

#endif

/* Finished collectives are kept for their buffers, so that a training loop allocates nothing after its first step. */
#include "server/collective.h"

#define MAX_SPARES 16

void ps_collective_destroy(struct ps_collective *collective)
{
	ps_round_free(&collective->round);
	ps_pages_free(&collective->result);
	ps_buffer_free(&collective->has_joined);
	free(collective);
}

/* The smallest spare that is large enough or, failing that, the largest. */
struct ps_collective *ps_collective_take_spare(struct ps_collectives *all, uint64_t bytes)
{
	struct ps_collective *spare, *best = NULL;
	size_t best_room = 0;

	LIST_FOREACH (spare, &all->spares, link) {
		size_t room = spare->round.sum.capacity + spare->result.capacity;

		if (!best || (best_room < bytes ? room > best_room : room >= bytes && room < best_room)) {
			best = spare;
			best_room = room;
		}
	}
	if (!best)
		return calloc(1, sizeof(*best));
	LIST_REMOVE(best, link);
	all->spare_count--;
	return best;
}

void ps_collective_recycle(struct ps_collectives *all, struct ps_collective *collective)
{
	if (all->spare_count == MAX_SPARES) {
		ps_collective_destroy(collective);
		return;
	}
	all->spare_count++;
	LIST_INSERT_HEAD(&all->spares, collective, link);
}

void ps_collectives_destroy(struct ps_shard *shard)
{
	ps_collectives_close_all(shard);
	free(shard->collectives.buckets);
	for (struct ps_collective *spare = LIST_FIRST(&shard->collectives.spares), *next; spare; spare = next) {
		next = LIST_NEXT(spare, link);
		ps_collective_destroy(spare);
	}
}

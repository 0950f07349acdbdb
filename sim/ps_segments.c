/* Shared memory between simulated workers, which all live in one process. An offer names the memory by its address. */
#include "ps_job.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct memory {
	_Alignas(128) struct sim_node *owner;
	unsigned references;
};

static int create(void *context, size_t bytes, struct til_segment_offer *offer, struct til_segment **segment)
{
	struct sim_process *worker = ((struct til_ps *)context)->endpoint.owner;
	struct memory *memory = aligned_alloc(_Alignof(struct memory), sizeof(*memory) + bytes);

	if (!memory)
		return til_fail(-ENOMEM, "out of memory");
	*memory = (struct memory){worker->node, 1};
	memset(memory + 1, 0, bytes);
	*offer = (struct til_segment_offer){worker->host, (uintptr_t)memory};
	*segment = (struct til_segment *)memory;
	return 0;
}

static int open_offer(void *context, const struct til_segment_offer *offer, size_t bytes, struct til_segment **segment)
{
	struct sim_process *worker = ((struct til_ps *)context)->endpoint.owner;
	struct memory *memory = (struct memory *)(uintptr_t)offer->name;

	(void)bytes;
	if (worker->cannot_open)
		return til_fail(-EACCES, "this worker may not open shared memory");
	memory->references++;
	*segment = (struct til_segment *)memory;
	return 0;
}

static void withdraw(struct til_segment *segment)
{
	(void)segment;
}

static void *memory_of(const struct til_segment *segment)
{
	return (struct memory *)segment + 1;
}

static void wake_owner(struct til_segment *segment)
{
	sim_wake(((struct memory *)segment)->owner);
}

static void close_segment(struct til_segment *segment)
{
	if (segment && !--((struct memory *)segment)->references)
		free(segment);
}

const struct ps_segment_ops sim_segment_ops = {create, open_offer, withdraw, memory_of, wake_owner, close_segment};

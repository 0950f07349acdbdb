/* The buffers that only the NIC may access. They have their own lock, as requests are prepared without the loop's. */
#include "worker/state.h"

#include <search.h>

/* Registered buffers never overlap each other, so any range compares as equal to a buffer that it overlaps. */
static int compare_ranges(const void *left, const void *right)
{
	const struct til_ps_part *a = left, *b = right;

	if (ps_overlap(a->data, a->bytes, b->data, b->bytes))
		return 0;
	return (uintptr_t)a->data <= (uintptr_t)b->data ? -1 : 1;
}

int ps_worker_add_device_memory(struct ps_worker *worker, void *address, size_t bytes)
{
	struct til_ps_part *buffer = malloc(sizeof(*buffer)), **node = NULL;
	bool added;

	pthread_mutex_lock(&worker->device_lock);
	if (buffer) {
		*buffer = (struct til_ps_part){address, bytes};
		node = tsearch(buffer, &worker->device_memory, compare_ranges);
	}
	added = node && *node == buffer;
	worker->device_count += added;
	pthread_mutex_unlock(&worker->device_lock);
	if (added)
		return 0;
	free(buffer);
	return node ? til_fail(-EEXIST, "the buffer at %p overlaps one that is registered", address)
	            : til_fail(-ENOMEM, "out of memory for a registration");
}

void ps_worker_remove_device_memory(struct ps_worker *worker, void *address)
{
	struct til_ps_part **node;

	pthread_mutex_lock(&worker->device_lock);
	node = tfind(&(struct til_ps_part){address, 1}, &worker->device_memory, compare_ranges);
	if (node) {
		struct til_ps_part *buffer = *node;

		tdelete(buffer, &worker->device_memory, compare_ranges);
		free(buffer);
		worker->device_count--;
	}
	pthread_mutex_unlock(&worker->device_lock);
}

bool ps_worker_find_device_memory(struct ps_worker *worker, const void *address, size_t bytes)
{
	bool found;

	pthread_mutex_lock(&worker->device_lock);
	found = tfind(&(struct til_ps_part){(void *)address, bytes}, &worker->device_memory, compare_ranges);
	pthread_mutex_unlock(&worker->device_lock);
	return found;
}

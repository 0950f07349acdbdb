/* The buffers that only the NIC may access. The list has its own lock, as requests are prepared without the loop's. */
#include "worker/state.h"

int ps_worker_add_device_memory(struct ps_worker *worker, void *address, size_t bytes)
{
	int status;

	pthread_mutex_lock(&worker->device_lock);
	status = ps_buffer_reserve(&worker->device_memory, (worker->device_count + 1) * sizeof(struct til_ps_part));
	if (!status)
		((struct til_ps_part *)worker->device_memory.data)[worker->device_count++] =
		        (struct til_ps_part){address, bytes};
	pthread_mutex_unlock(&worker->device_lock);
	return status;
}

void ps_worker_remove_device_memory(struct ps_worker *worker, void *address)
{
	struct til_ps_part *buffers;

	pthread_mutex_lock(&worker->device_lock);
	buffers = worker->device_memory.data;
	for (size_t i = 0; i < worker->device_count; i++) {
		if (buffers[i].data == address) {
			buffers[i] = buffers[--worker->device_count];
			break;
		}
	}
	pthread_mutex_unlock(&worker->device_lock);
}

bool ps_worker_find_device_memory(struct ps_worker *worker, const void *address, size_t bytes)
{
	const struct til_ps_part *buffers;
	bool found = false;

	pthread_mutex_lock(&worker->device_lock);
	buffers = worker->device_memory.data;
	for (size_t i = 0; !found && i < worker->device_count; i++)
		found = ps_overlap(address, bytes, buffers[i].data, buffers[i].bytes);
	pthread_mutex_unlock(&worker->device_lock);
	return found;
}

#include "core/frame_queue.h"

#include <stdlib.h>
#include <string.h>

enum {
	FIRST_CAPACITY = 16 << 10,
	MOST_BYTES = 4 << 20
};

static uint32_t record_size(size_t length)
{
	return (uint32_t)((sizeof(struct til_queued) + length + 7) & ~(size_t)7);
}

/* Compact the buffer or grow it. Half of it is left free, so that this is seldom needed. */
static bool make_room(struct til_frame_queue *queue, uint32_t size)
{
	uint32_t used = til_frame_queue_bytes(queue);

	if (2 * (used + size) > queue->capacity) {
		uint32_t capacity = queue->capacity ? 2 * queue->capacity : FIRST_CAPACITY;
		uint8_t *bytes = realloc(queue->bytes, capacity);

		if (!bytes)
			return false;
		queue->bytes = bytes;
		queue->capacity = capacity;
	}
	memmove(queue->bytes, queue->bytes + queue->head, used);
	queue->head = 0;
	queue->tail = used;
	return true;
}

struct til_queued *til_frame_queue_push(struct til_frame_queue *queue, size_t length)
{
	uint32_t size = record_size(length);

	if (til_frame_queue_bytes(queue) + size > MOST_BYTES)
		return NULL;
	if (queue->tail + size > queue->capacity && !make_room(queue, size))
		return NULL;
	struct til_queued *record = (void *)(queue->bytes + queue->tail);

	record->length = (uint32_t)length;
	queue->tail += size;
	return record;
}

const struct til_queued *til_frame_queue_pop(struct til_frame_queue *queue)
{
	if (queue->head == queue->tail)
		return NULL;
	const struct til_queued *record = (void *)(queue->bytes + queue->head);

	queue->head += record_size(record->length);
	if (queue->head == queue->tail)
		queue->head = queue->tail = 0;
	return record;
}

void til_frame_queue_free(struct til_frame_queue *queue)
{
	free(queue->bytes);
	*queue = (struct til_frame_queue){0};
}

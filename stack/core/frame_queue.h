/* Records of any size, first in, first out, in a buffer that grows up to a limit. Zeros are an empty queue. */
#ifndef TIL_CORE_FRAME_QUEUE_H
#define TIL_CORE_FRAME_QUEUE_H

#include <tillite/base.h>

struct til_frame_queue {
	uint8_t *bytes;
	uint32_t head, tail, capacity;
};

struct til_queued {
	uint32_t length;
	uint32_t tag;
	uint8_t data[]; /* Aligned to 8 bytes. */
};

/* Append a record for the caller to fill. NULL if the queue is full. */
struct til_queued *til_frame_queue_push(struct til_frame_queue *queue, size_t length);
/* The oldest record, which lasts until the next push. NULL if there is none. */
const struct til_queued *til_frame_queue_pop(struct til_frame_queue *queue);
void til_frame_queue_free(struct til_frame_queue *queue);

static inline uint32_t til_frame_queue_bytes(const struct til_frame_queue *queue)
{
	return queue->tail - queue->head;
}

#endif

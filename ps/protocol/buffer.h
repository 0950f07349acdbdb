/* Memory that grows to the largest use made of it and is then reused, so that steady work allocates nothing. */
#ifndef PS_BUFFER_H
#define PS_BUFFER_H

#include <errno.h>
#include <stdlib.h>
#include <tillite/base.h>

struct ps_buffer {
	void *data;
	size_t capacity;
};

/* Make room for @bytes, keeping the contents. Fails with -ENOMEM. */
static inline int ps_buffer_reserve(struct ps_buffer *buffer, size_t bytes)
{
	size_t capacity = bytes + bytes / 4;
	void *data;

	if (bytes <= buffer->capacity)
		return 0;
	data = capacity < bytes ? NULL : realloc(buffer->data, capacity);
	if (!data) {
		til_fail(-ENOMEM, "out of memory for a buffer of %zu bytes", bytes);
		return -ENOMEM;
	}
	*buffer = (struct ps_buffer){data, capacity};
	return 0;
}

static inline void ps_buffer_free(struct ps_buffer *buffer)
{
	free(buffer->data);
	*buffer = (struct ps_buffer){0};
}

#endif

/* A message's parts, seen as one run of bytes. */
#ifndef PS_PARTS_H
#define PS_PARTS_H

#include <string.h>
#include <tillite/ps_call.h>

/* The bytes from @offset to the end of the part that contains it. @offset must be less than the total size. */
static inline struct til_ps_part ps_parts_at(const struct til_ps_part *parts, uint64_t offset)
{
	for (; offset >= parts->bytes; parts++)
		offset -= parts->bytes;
	return (struct til_ps_part){(uint8_t *)parts->data + offset, parts->bytes - offset};
}

static inline void ps_scatter(const struct til_ps_part *parts, uint64_t offset, const uint8_t *data, size_t bytes)
{
	for (size_t done = 0; done < bytes;) {
		struct til_ps_part to = ps_parts_at(parts, offset + done);
		size_t taken = bytes - done < to.bytes ? bytes - done : to.bytes;

		memcpy(to.data, data + done, taken);
		done += taken;
	}
}

/* Copy all the parts, end to end. */
static inline void ps_gather(uint8_t *to, const struct til_ps_part parts[TIL_PS_MAX_PARTS])
{
	for (int i = 0; i < TIL_PS_MAX_PARTS; i++) {
		if (parts[i].bytes) {
			memcpy(to, parts[i].data, parts[i].bytes);
			to += parts[i].bytes;
		}
	}
}

#endif

/* One cache line of a sparse table's index. */
#ifndef PS_BUCKET_H
#define PS_BUCKET_H

#include <stdint.h>

#define PS_BUCKET_SLOTS 5
#define PS_NO_ROW UINT32_MAX

/* Slots fill from the front, and a bucket with a successor is full. */
struct ps_bucket {
	uint64_t ids[PS_BUCKET_SLOTS];
	uint32_t entries[PS_BUCKET_SLOTS]; /* The row plus one; 0 if the slot is free. */
	uint32_t next;                     /* In the overflow array, which starts at 1. */
};

/* Without a branch, since which slot matches cannot be predicted. */
static inline uint32_t ps_bucket_find(const struct ps_bucket *bucket, uint64_t id)
{
	uint32_t entry = 0;

	for (int slot = 0; slot < PS_BUCKET_SLOTS; slot++)
		entry |= bucket->entries[slot] & -(uint32_t)(bucket->ids[slot] == id);
	return entry - 1;
}

#endif

/*
 * From ids to row numbers, by linear hashing: every few insertions split one bucket, so there is never a rehash to
 * wait for and memory follows the count. A bucket is one cache line, and most ids are in the first of their chain.
 */
#ifndef PS_INDEX_H
#define PS_INDEX_H

#include "array.h"
#include "bucket.h"
#include "protocol/placement.h"

/* The most memory that the index takes for each id, with its overflow buckets. */
#define PS_INDEX_BYTES_PER_ID 24

struct ps_index {
	uint32_t bucket_count;
	uint32_t mask; /* One less than the least power of two that is at least the bucket count. */
	uint32_t overflow_count;
	uint32_t free_overflow;
	uint64_t id_count;
	struct ps_array buckets;
	struct ps_array overflow;
};

bool ps_index_init(struct ps_index *index, uint64_t expected_ids, int numa_node);
void ps_index_free(struct ps_index *index);
/* Make room for one insertion. Returns false if memory is short. */
bool ps_index_reserve(struct ps_index *index);
/* @id must be absent, and ps_index_reserve() must have succeeded. */
void ps_index_insert(struct ps_index *index, uint64_t id, uint32_t row);
/* For these two, @id must be present. */
void ps_index_remove(struct ps_index *index, uint64_t id);
void ps_index_renumber(struct ps_index *index, uint64_t id, uint32_t row);

/* The ids of a bucket that is yet to be made are in the one without its top bit. kernels/lookup.h does the same. */
static inline struct ps_bucket *ps_index_bucket(const struct ps_index *index, uint64_t id)
{
	uint32_t number = (uint32_t)ps_hash_id(id) & index->mask;

	return ps_array_at(&index->buckets, number & index->mask >> (number >= index->bucket_count));
}

static inline uint32_t ps_index_find(const struct ps_index *index, uint64_t id)
{
	const struct ps_bucket *bucket = ps_index_bucket(index, id);
	uint32_t row;

	while ((row = ps_bucket_find(bucket, id)) == PS_NO_ROW && bucket->next)
		bucket = ps_array_at(&index->overflow, bucket->next);
	return row;
}

static inline uint64_t ps_index_bytes(const struct ps_index *index)
{
	return ((uint64_t)index->bucket_count + index->overflow_count) * sizeof(struct ps_bucket);
}

#endif

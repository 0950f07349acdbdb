/* Numbers distinct ids in the order in which they first appear, to sum the rows of repeated ones. */
#ifndef PS_ID_INDEX_H
#define PS_ID_INDEX_H

#include "protocol/buffer.h"
#include "protocol/placement.h"

struct ps_id_index {
	struct ps_buffer ids;   /* uint64_t, by number. */
	struct ps_buffer slots; /* uint32_t: a number plus one, or 0. */
	uint32_t mask;
	uint32_t count;
};

/* Make room for @more new ids. */
int ps_id_index_reserve(struct ps_id_index *index, size_t more);
void ps_id_index_free(struct ps_id_index *index);

/* Keep only the first @count ids. The next call must be ps_id_index_reserve(), which indexes them again. */
static inline void ps_id_index_truncate(struct ps_id_index *index, uint32_t count)
{
	index->mask = 0;
	index->count = count;
}

static inline void ps_id_index_clear(struct ps_id_index *index)
{
	ps_id_index_truncate(index, 0);
}

/* The id's number, which for a new id is the count before the call. */
static inline uint32_t ps_id_index_add(struct ps_id_index *index, uint64_t id)
{
	uint64_t *ids = index->ids.data;
	uint32_t *slots = index->slots.data;
	uint32_t at = (uint32_t)ps_hash_id(id) & index->mask;

	for (; slots[at]; at = (at + 1) & index->mask)
		if (ids[slots[at] - 1] == id)
			return slots[at] - 1;
	ids[index->count] = id;
	slots[at] = ++index->count;
	return index->count - 1;
}

/* ps_id_index_reserve() must have succeeded. */
static inline bool ps_id_index_has(const struct ps_id_index *index, uint64_t id)
{
	const uint64_t *ids = index->ids.data;
	const uint32_t *slots = index->slots.data;
	uint32_t at = (uint32_t)ps_hash_id(id) & index->mask;

	while (slots[at] && ids[slots[at] - 1] != id)
		at = (at + 1) & index->mask;
	return slots[at];
}

#endif

#include "index.h"

#include <assert.h>

enum {
	IDS_PER_BUCKET = 3,
	SPLIT_LOOKAHEAD = 8,
};

_Static_assert(sizeof(struct ps_bucket) == 64, "a bucket is a cache line");

bool ps_index_init(struct ps_index *index, uint64_t expected_ids, int numa_node)
{
	uint64_t buckets = expected_ids / IDS_PER_BUCKET + 2;

	*index = (struct ps_index){.bucket_count = 1, .overflow_count = 1};
	return ps_array_init(&index->buckets, sizeof(struct ps_bucket), buckets, numa_node) &&
	       ps_array_init(&index->overflow, sizeof(struct ps_bucket), buckets / 8 + 2, numa_node);
}

void ps_index_free(struct ps_index *index)
{
	ps_array_free(&index->buckets);
	ps_array_free(&index->overflow);
}

/* A split frees each overflow bucket before it places that bucket's ids, so it needs none of its own. */
bool ps_index_reserve(struct ps_index *index)
{
	return ps_array_reserve(&index->buckets, index->bucket_count + UINT64_C(1)) &&
	       ps_array_reserve(&index->overflow, index->overflow_count + UINT64_C(1));
}

static struct ps_bucket *overflow_at(const struct ps_index *index, uint32_t number)
{
	return ps_array_at(&index->overflow, number);
}

static uint32_t take_overflow(struct ps_index *index)
{
	uint32_t number = index->free_overflow;

	if (!number)
		return index->overflow_count++;
	index->free_overflow = overflow_at(index, number)->next;
	overflow_at(index, number)->next = 0;
	return number;
}

static void release_overflow(struct ps_index *index, uint32_t number)
{
	*overflow_at(index, number) = (struct ps_bucket){.next = index->free_overflow};
	index->free_overflow = number;
}

static int used_slots(const struct ps_bucket *bucket)
{
	int used = 0;

	for (int slot = 0; slot < PS_BUCKET_SLOTS; slot++)
		used += bucket->entries[slot] != 0;
	return used;
}

static void place(struct ps_index *index, uint64_t id, uint32_t entry)
{
	struct ps_bucket *bucket = ps_index_bucket(index, id);

	while (bucket->entries[PS_BUCKET_SLOTS - 1]) {
		if (!bucket->next)
			bucket->next = take_overflow(index);
		bucket = overflow_at(index, bucket->next);
	}

	int slot = used_slots(bucket);

	bucket->ids[slot] = id;
	bucket->entries[slot] = entry;
}

/* Add a bucket, and share with it the ids of the one whose number lacks its top bit. They keep their order. */
static void split(struct ps_index *index)
{
	if (index->bucket_count > index->mask)
		index->mask = index->mask << 1 | 1;

	uint32_t number = index->bucket_count++ & index->mask >> 1;
	struct ps_bucket *head = ps_array_at(&index->buckets, number), moving = *head;
	const struct ps_bucket *later = ps_array_at(&index->buckets, (number + SPLIT_LOOKAHEAD) & index->mask >> 1);

	__builtin_prefetch(overflow_at(index, later->next));
	*head = (struct ps_bucket){0};
	for (;;) {
		uint32_t next = moving.next;

		for (int slot = 0; slot < PS_BUCKET_SLOTS && moving.entries[slot]; slot++)
			place(index, moving.ids[slot], moving.entries[slot]);
		if (!next)
			return;
		moving = *overflow_at(index, next);
		release_overflow(index, next);
	}
}

void ps_index_insert(struct ps_index *index, uint64_t id, uint32_t row)
{
	assert(ps_index_find(index, id) == PS_NO_ROW);
	place(index, id, row + 1);
	if (++index->id_count > (uint64_t)index->bucket_count * IDS_PER_BUCKET)
		split(index);
}

/* The bucket that holds @id, and its slot there. */
static struct ps_bucket *find_holder(const struct ps_index *index, uint64_t id, int *slot)
{
	struct ps_bucket *holder = ps_index_bucket(index, id);

	assert(ps_index_find(index, id) != PS_NO_ROW);
	for (;; holder = overflow_at(index, holder->next))
		for (*slot = 0; *slot < PS_BUCKET_SLOTS; ++*slot)
			if (holder->ids[*slot] == id)
				return holder;
}

void ps_index_renumber(struct ps_index *index, uint64_t id, uint32_t row)
{
	int slot;
	struct ps_bucket *holder = find_holder(index, id, &slot);

	holder->entries[slot] = row + 1;
}

/* The last id of the chain moves into the freed slot, so that buckets stay filled from the front. */
void ps_index_remove(struct ps_index *index, uint64_t id)
{
	int hole;
	struct ps_bucket *holder = find_holder(index, id, &hole), *last = ps_index_bucket(index, id),
	                 *before_last = NULL;

	for (; last->next; last = overflow_at(index, last->next))
		before_last = last;

	int end = used_slots(last) - 1;

	holder->ids[hole] = last->ids[end];
	holder->entries[hole] = last->entries[end];
	last->entries[end] = 0;
	if (end == 0 && before_last) {
		release_overflow(index, before_last->next);
		before_last->next = 0;
	}
	index->id_count--;
}

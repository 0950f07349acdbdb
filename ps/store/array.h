/*
 * An array of up to 2^32 elements that grows without moving. Each chunk is as long as all before it together. The
 * helper thread faults its pages in a little ahead of their use, so that the lcore takes no page fault.
 */
#ifndef PS_ARRAY_H
#define PS_ARRAY_H

#include "helper.h"
#include "memory.h"

#include <stdatomic.h>
#include <stdint.h>

#define PS_ARRAY_CHUNKS 32

struct ps_array {
	struct ps_helper_task task;
	size_t stride;
	uint32_t first_mask; /* The first chunk's last index. */
	int numa_node;
	uint64_t usable;           /* Up to this count, ps_array_reserve() has nothing to do. */
	uint64_t expected;         /* Memory past this count is not touched in advance. */
	_Atomic uint64_t reserved; /* The count that was last asked for. @wanted is a margin beyond it. */
	_Atomic uint64_t wanted;
	uint64_t checked_bytes;  /* Up to here, the helper thread has seen that the machine has the memory. */
	uint64_t touched;        /* How many elements the helper thread has faulted in, on its way to @wanted. */
	atomic_uint slow_faults; /* While it is loaded. After a few, it takes no more hugepages. */
	atomic_bool task_posted;
	atomic_bool is_loading; /* It is being loaded, so its memory is not urgent. */
	atomic_bool starved;    /* The machine has no memory to spare, as the helper thread last saw. */
	/* By the highest bit of the index: where element 0 would lie if the chunk began there. 0 until it is mapped. */
	_Atomic uintptr_t origins[PS_ARRAY_CHUNKS];
};

/* True on a thread while it loads rows from a checkpoint, or from a primary. */
extern _Thread_local bool ps_array_loading;

/* Off the lcore. Elements start as zeros. Returns false if memory is short; the array must be freed even so. */
bool ps_array_init(struct ps_array *array, size_t stride, uint64_t expected, int numa_node);
void ps_array_free(struct ps_array *array);
bool ps_array_extend(struct ps_array *array, uint64_t count);

/* Make the first @count elements usable. Returns false if memory is short. */
static inline bool ps_array_reserve(struct ps_array *array, uint64_t count)
{
	return count <= array->usable || ps_array_extend(array, count);
}

static inline int ps_array_chunk(uint32_t first_mask, uint32_t index)
{
	return 31 ^ __builtin_clz(index | first_mask);
}

static inline void *ps_array_at(const struct ps_array *array, uint32_t index)
{
	const _Atomic uintptr_t *origin = &array->origins[ps_array_chunk(array->first_mask, index)];

	return (void *)(atomic_load_explicit(origin, memory_order_relaxed) + index * array->stride);
}

/* Find many elements, and start reading the first cache line of each. */
static inline void ps_array_locate(const struct ps_array *array, const uint32_t *indices, size_t count,
                                   char **addresses)
{
	uint32_t first_mask = array->first_mask;
	size_t stride = array->stride;

	for (size_t i = 0; i < count; i++) {
		const _Atomic uintptr_t *origin = &array->origins[ps_array_chunk(first_mask, indices[i])];

		addresses[i] = (char *)(atomic_load_explicit(origin, memory_order_relaxed) + indices[i] * stride);
		__builtin_prefetch(addresses[i]);
	}
}

#endif

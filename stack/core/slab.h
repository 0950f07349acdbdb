/*
 * Work queue entries of one size, shared by a stack's send queues. Each queue reserves its depth when it is made, so
 * taking one cannot fail. Reuse is last in, first out, so a thousand queues touch little more memory than one.
 */
#ifndef TIL_CORE_SLAB_H
#define TIL_CORE_SLAB_H

#include <assert.h>
#include <tillite/base.h>

/* Zeros are an empty slab. */
struct til_slab {
	void *spare; /* The free list, linked through each entry's first word. */
	size_t taken;
	size_t entry_size, reserved, capacity;
	struct til_slab_block *fresh_blocks, *spent_blocks;
};

/* @entry_size, a multiple of the cache line, is the same in every call. Returns whether there was memory. */
bool til_slab_reserve(struct til_slab *slab, size_t entry_size, size_t count);
/* Undo a reservation. The memory is kept for the next one. */
void til_slab_unreserve(struct til_slab *slab, size_t count);
void til_slab_free(struct til_slab *slab);
void *til_slab_take_fresh(struct til_slab *slab);

static inline void *til_slab_take(struct til_slab *slab)
{
	void *entry = slab->spare;

	assert(slab->taken < slab->reserved);
	slab->taken++;
	if (__builtin_expect(!entry, 0))
		return til_slab_take_fresh(slab);
	slab->spare = *(void **)entry;
	return entry;
}

static inline void til_slab_return(struct til_slab *slab, void *entry)
{
	assert(slab->taken);
	*(void **)entry = slab->spare;
	slab->spare = entry;
	slab->taken--;
}

#endif

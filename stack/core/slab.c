#include "core/slab.h"

#include "core/core.h"

struct til_slab_block {
	struct til_slab_block *next;
	size_t used, count;
	_Alignas(TIL_CACHE_LINE) uint8_t entries[];
};

bool til_slab_reserve(struct til_slab *slab, size_t entry_size, size_t count)
{
	if (slab->reserved + count > slab->capacity) {
		size_t added = til_max(slab->reserved + count - slab->capacity, slab->capacity / 4);
		struct til_slab_block *block = aligned_alloc(TIL_CACHE_LINE, sizeof(*block) + added * entry_size);

		if (!block)
			return false;
		*block = (struct til_slab_block){slab->fresh_blocks, 0, added};
		slab->fresh_blocks = block;
		slab->capacity += added;
	}
	slab->entry_size = entry_size;
	slab->reserved += count;
	return true;
}

void til_slab_unreserve(struct til_slab *slab, size_t count)
{
	slab->reserved -= count;
}

void *til_slab_take_fresh(struct til_slab *slab)
{
	struct til_slab_block *block = slab->fresh_blocks;
	void *entry = block->entries + block->used++ * slab->entry_size;

	if (block->used == block->count) {
		slab->fresh_blocks = block->next;
		block->next = slab->spent_blocks;
		slab->spent_blocks = block;
	}
	return entry;
}

static void free_blocks(struct til_slab_block *block)
{
	while (block) {
		struct til_slab_block *next = block->next;

		free(block);
		block = next;
	}
}

void til_slab_free(struct til_slab *slab)
{
	free_blocks(slab->fresh_blocks);
	free_blocks(slab->spent_blocks);
}

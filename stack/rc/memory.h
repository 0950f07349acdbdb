/* Protection domains, memory regions and scatter-gather lists. */
#ifndef TIL_RC_MEMORY_H
#define TIL_RC_MEMORY_H

#include "core/core.h"

struct til_pd {
	struct til_stack *stack;
	size_t users;
	LIST_ENTRY(til_pd) sibling;
};

struct til_region {
	struct til_mr mr;
	struct til_pd *pd;
	unsigned access;
	til_sink_fn *sink;
	void *context;
};

/* The region under @key, if it is @pd's, grants all of @access and holds the whole range. */
static inline struct til_region *til_region_find(const struct til_stack *stack, const struct til_pd *pd, uint32_t key,
                                                 uint64_t address, uint64_t length, unsigned access)
{
	struct til_region *region = til_table_find(&stack->regions, key);

	if (!region || region->pd != pd || (region->access & access) != access)
		return NULL;
	uint64_t offset = address - (uintptr_t)region->mr.address;

	return offset <= region->mr.length && length <= region->mr.length - offset ? region : NULL;
}

/* False for a region from til_mr_register_sink(). */
static inline bool til_region_has_memory(const struct til_region *region)
{
	return !region->sink || region->access & TIL_ACCESS_ORDERED;
}

/* The memory at a remote @address that til_region_find() accepted, in a region that has memory. */
static inline uint8_t *til_region_memory(const struct til_region *region, uint64_t address)
{
	return (uint8_t *)region->mr.address + (address - (uintptr_t)region->mr.address);
}

/* Why til_region_find() found nothing, as a clause. */
const char *til_region_fault(const struct til_pd *pd, uint32_t key, unsigned access);

/* The first entry that its local key does not cover with @access, or NULL. */
const struct til_sge *til_sges_find_fault(const struct til_pd *pd, const struct til_sge *sges, uint32_t count,
                                          unsigned access);
/* Copy into, or out of, a scatter-gather list that holds at least @offset + @length bytes. */
void til_sges_scatter(const struct til_sge *sges, uint32_t offset, const void *data, uint32_t length);
void til_sges_gather(const struct til_sge *sges, uint32_t offset, uint8_t *to, uint32_t length);
/* As til_sges_gather(), going on from the raw state @crc. */
uint32_t til_sges_gather_crc(const struct til_sge *sges, uint32_t offset, uint8_t *to, uint32_t length, uint32_t crc);

#endif

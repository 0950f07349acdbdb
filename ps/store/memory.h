/* Table memory: mapping it, touching it and giving it back. */
#ifndef PS_MEMORY_H
#define PS_MEMORY_H

#include <stdbool.h>
#include <stddef.h>

#define PS_HUGEPAGE_BYTES ((size_t)2 << 20)

enum ps_memory_flags {
	PS_MEMORY_HUGE = 1 << 0,   /* Use transparent hugepages where they fit. */
	PS_MEMORY_SPARSE = 1 << 1, /* Most of it may never be touched, so reserve no swap. */
};

/* Zeroed and untouched, on @numa_node if that is not -1 and has room. NULL if the kernel refuses. */
void *ps_memory_map(size_t bytes, int numa_node, unsigned flags);
/* Zeroed heap memory that shares no cache line with anything else, to free(). NULL if memory is short. */
void *ps_memory_allocate(size_t bytes);
/* The size of the last mapping that this thread was refused. */
size_t ps_memory_refused(void);
void ps_memory_unmap(void *memory, size_t bytes);
/* Take the page faults now. It changes no byte, so another thread may be using the range. */
void ps_memory_touch(void *memory, size_t bytes);
/*
 * ps_memory_touch() for at most a hugepage. Returns true if the fault was slow, and this thread has only one core, so
 * that it has held up any lcore there.
 */
bool ps_memory_touch_stalls(void *memory, size_t bytes);
/* Have what is still untouched of a mapping use small pages, whose faults can be spread over slices. */
void ps_memory_avoid_hugepages(void *memory, size_t bytes);
/* Give back the whole pages in the range. */
void ps_memory_forget(void *memory, size_t bytes);

#endif

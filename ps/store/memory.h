/* Table memory, and the one thread per process that takes its page faults and unmappings off the lcores. */
#ifndef PS_MEMORY_H
#define PS_MEMORY_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#define PS_HUGEPAGE_BYTES ((size_t)2 << 20)

enum ps_memory_flags {
	PS_MEMORY_HUGE = 1 << 0,   /* Use transparent hugepages where they fit. */
	PS_MEMORY_SPARSE = 1 << 1, /* Most of it may never be touched, so reserve no swap. */
};

/* Zeroed and untouched, on @numa_node if that is not -1 and has room. NULL if the kernel refuses. */
void *ps_memory_map(size_t bytes, int numa_node, unsigned flags);
/* The size of the last mapping that this thread was refused. */
size_t ps_memory_refused(void);
void ps_memory_unmap(void *memory, size_t bytes);
/* Take the page faults now. It changes no byte, so another thread may be using the range. */
void ps_memory_touch(void *memory, size_t bytes);
/* Give back the whole pages in the range. */
void ps_memory_forget(void *memory, size_t bytes);

struct ps_chore {
	struct ps_chore *next;
	void (*run)(struct ps_chore *chore); /* Its last use of the chore may be to free it. */
};

/* Off the lcore. Without the thread, whoever posts a chore runs it. */
void ps_chores_start(void);
/* False in a forked child, where chores that the parent posted never run. */
bool ps_chores_running(void);
/* Never blocks. */
void ps_chore_post(struct ps_chore *chore);

#endif

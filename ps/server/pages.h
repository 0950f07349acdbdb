/* Room for a round's values, placed as a table's own are: aligned, on the lcore's NUMA node, in hugepages. */
#ifndef PS_PAGES_H
#define PS_PAGES_H

#include <stddef.h>

struct ps_pages {
	void *data;
	size_t capacity;
};

/* It only ever grows, and growing loses the contents. Fails with -ENOMEM. */
int ps_pages_reserve(struct ps_pages *pages, size_t bytes, int numa_node);
void ps_pages_free(struct ps_pages *pages);

#endif

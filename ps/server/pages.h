/* Memory for a round's values. Like a table's, it is aligned, on the lcore's NUMA node, and in hugepages if large. */
#ifndef PS_PAGES_H
#define PS_PAGES_H

#include <stddef.h>

struct ps_pages {
	void *data;
	size_t capacity;
};

/* Make room for @bytes. Growing discards the contents. Fails with -ENOMEM. */
int ps_pages_reserve(struct ps_pages *pages, size_t bytes, int numa_node);
void ps_pages_free(struct ps_pages *pages);

#endif

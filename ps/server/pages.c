#include "server/pages.h"

#include "store/memory.h"
#include <errno.h>
#include <stdlib.h>
#include <tillite/base.h>

/* Small buffers come from the heap: with many small tables, one mapping each would exceed vm.max_map_count. */
enum {
	SMALLEST_MAPPING = 256 << 10,
	CACHE_LINE = 64
};

int ps_pages_reserve(struct ps_pages *pages, size_t bytes, int numa_node)
{
	size_t capacity = (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;

	if (bytes <= pages->capacity)
		return 0;
	ps_pages_free(pages);
	pages->data = capacity < SMALLEST_MAPPING ? aligned_alloc(CACHE_LINE, capacity)
	                                          : ps_memory_map(capacity, numa_node, PS_MEMORY_HUGE);
	if (!pages->data)
		return til_fail(-ENOMEM, "no memory for %zu bytes of a round's sums; add memory or servers", bytes);
	pages->capacity = capacity;
	return 0;
}

void ps_pages_free(struct ps_pages *pages)
{
	if (pages->capacity < SMALLEST_MAPPING)
		free(pages->data);
	else
		ps_memory_unmap(pages->data, pages->capacity);
	*pages = (struct ps_pages){0};
}

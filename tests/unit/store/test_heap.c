#include "protocol/heap.h"

#include <criterion/criterion.h>
#include <stdlib.h>

Test(heap, its_root_has_the_lowest_key_through_random_changes_and_a_wrap_around)
{
	enum {
		NODES = 200,
		SPREAD = 100
	};
	static struct ps_heap_node nodes[NODES];
	const uint64_t base = UINT64_MAX - SPREAD / 2;
	struct ps_heap_node *heap = NULL;
	unsigned seed = 1;

	for (int step = 0; step < 20000; step++) {
		struct ps_heap_node *node = heap && step % 4 == 0 ? heap : &nodes[rand_r(&seed) % NODES];
		uint64_t lowest = SPREAD;

		if (node->link)
			ps_heap_remove(node);
		else
			ps_heap_insert(&heap, node, base + (uint64_t)(rand_r(&seed) % SPREAD));
		for (int i = 0; i < NODES; i++)
			if (nodes[i].link && nodes[i].key - base < lowest)
				lowest = nodes[i].key - base;
		if ((heap ? heap->key - base : SPREAD) != lowest)
			cr_assert_fail("after step %d the root is not the lowest node", step);
	}
	cr_expect_not_null(heap, "the changes kept the heap in use");
}

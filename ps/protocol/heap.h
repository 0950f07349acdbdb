/*
 * A priority queue that never allocates: a pairing heap whose nodes are embedded in their owners. A heap is a pointer
 * to its node with the lowest key, or NULL. Keys may wrap around, provided that those in one heap differ by under 2^63.
 */
#ifndef PS_HEAP_H
#define PS_HEAP_H

#include <stddef.h>
#include <stdint.h>

/* The longest wait whose deadline is safe to use as a key: 146 years. */
#define PS_MAX_WAIT_NS (UINT64_C(1) << 62)

/* The struct of type @type whose member @member is at @pointer. */
#define PS_OWNER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

struct ps_heap_node {
	uint64_t key;
	struct ps_heap_node *child;
	struct ps_heap_node *next;
	struct ps_heap_node **link; /* The pointer that points to this node, or NULL if it is in no heap. */
};

/* Takes constant time. */
void ps_heap_insert(struct ps_heap_node **heap, struct ps_heap_node *node, uint64_t key);
/* Takes amortized logarithmic time. Does nothing if @node is in no heap. */
void ps_heap_remove(struct ps_heap_node *node);

#endif

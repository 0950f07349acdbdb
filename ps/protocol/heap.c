#include "protocol/heap.h"

#include <assert.h>

static void push_front(struct ps_heap_node **list, struct ps_heap_node *node)
{
	node->next = *list;
	if (node->next)
		node->next->link = &node->next;
	node->link = list;
	*list = node;
}

/* Make one root the other's child, and return the parent. @b may be NULL. */
static struct ps_heap_node *meld(struct ps_heap_node *a, struct ps_heap_node *b)
{
	if (b && (int64_t)(b->key - a->key) <= 0) {
		push_front(&b->child, a);
		return b;
	}
	if (b)
		push_front(&a->child, b);
	return a;
}

void ps_heap_insert(struct ps_heap_node **heap, struct ps_heap_node *node, uint64_t key)
{
	assert(!node->link);
	*node = (struct ps_heap_node){.key = key};
	node = meld(node, *heap);
	*heap = NULL;
	push_front(heap, node);
}

void ps_heap_remove(struct ps_heap_node *node)
{
	struct ps_heap_node *pairs = NULL, *root = NULL, *next;

	if (!node->link)
		return;
	/* Meld the children in pairs, then the pairs from last to first. The result takes the node's place. */
	for (struct ps_heap_node *child = node->child; child; child = next) {
		next = child->next ? child->next->next : NULL;
		push_front(&pairs, meld(child, child->next));
	}
	for (; pairs; pairs = next) {
		next = pairs->next;
		root = meld(pairs, root);
	}
	*node->link = node->next;
	if (node->next)
		node->next->link = node->link;
	if (root)
		push_front(node->link, root);
	node->link = NULL;
}

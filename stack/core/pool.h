/* Objects of one size that are allocated on first need and then reused, so that the steady state allocates nothing. */
#ifndef TIL_CORE_POOL_H
#define TIL_CORE_POOL_H

#include <stdlib.h>

struct til_pool {
	size_t object_size;
	size_t allowance; /* How many more may be allocated. */
	void *spare;      /* The free list, linked through each object's first word. */
};

/* The object is not cleared. NULL at the pool's limit, or with no memory. */
static inline void *til_pool_get(struct til_pool *pool)
{
	void *object = pool->spare;

	if (object) {
		pool->spare = *(void **)object;
	} else if (pool->allowance) {
		object = malloc(pool->object_size);
		pool->allowance -= object != NULL;
	}
	return object;
}

static inline void til_pool_put(struct til_pool *pool, void *object)
{
	*(void **)object = pool->spare;
	pool->spare = object;
}

/* Free the pool's memory. Every object must have been put back. */
static inline void til_pool_free(struct til_pool *pool)
{
	while (pool->spare)
		free(til_pool_get(pool));
}

#endif

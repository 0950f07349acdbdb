#include "core/table.h"

#include "core/random.h"
#include <assert.h>
#include <errno.h>
#include <stdlib.h>

enum {
	FIRST_SIZE = 64
};

int til_table_init(struct til_table *table, unsigned key_bits)
{
	*table = (struct til_table){
	        .slots = calloc(FIRST_SIZE, sizeof(*table->slots)),
	        .mask = FIRST_SIZE - 1,
	        .key_mask = (uint32_t)((UINT64_C(1) << key_bits) - 1),
	};
	return table->slots ? 0 : -ENOMEM;
}

void til_table_free(struct til_table *table)
{
	free(table->slots);
	table->slots = NULL;
}

/* Doubling causes no collision: keys that differ in their low n bits also differ in their low n + 1. */
static int grow(struct til_table *table)
{
	if (table->mask == table->key_mask)
		return -ENOSPC;
	uint32_t mask = table->mask * 2 + 1;
	struct til_table_slot *slots = calloc((size_t)mask + 1, sizeof(*slots));

	if (!slots)
		return -ENOMEM;
	for (size_t i = 0; i <= table->mask; i++)
		if (table->slots[i].object)
			slots[table->slots[i].key & mask] = table->slots[i];
	free(table->slots);
	table->slots = slots;
	table->mask = mask;
	return 0;
}

int til_table_insert(struct til_table *table, void *object, uint64_t *random_state, uint32_t *key)
{
	int error = table->count > table->mask / 2 ? grow(table) : 0;

	if (error)
		return error;
	do
		*key = (uint32_t)til_random(random_state) & table->key_mask;
	while (!*key || table->slots[*key & table->mask].object);
	table->slots[*key & table->mask] = (struct til_table_slot){object, *key};
	table->count++;
	return 0;
}

void til_table_remove(struct til_table *table, uint32_t key)
{
	assert(til_table_find(table, key));
	table->slots[key & table->mask] = (struct til_table_slot){0};
	table->count--;
}

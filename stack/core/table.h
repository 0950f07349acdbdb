/* Objects under random keys that are chosen never to collide, so that a lookup is one load and one comparison. */
#ifndef TIL_CORE_TABLE_H
#define TIL_CORE_TABLE_H

#include <tillite/base.h>

struct til_table_slot {
	void *object;
	uint32_t key;
};

struct til_table {
	struct til_table_slot *slots;
	uint32_t mask;
	uint32_t count;
	uint32_t key_mask;
};

/* Keys have @key_bits bits and are never zero. Returns 0 or -ENOMEM. */
int til_table_init(struct til_table *table, unsigned key_bits);
void til_table_free(struct til_table *table);
/* Returns 0, -ENOMEM, or -ENOSPC once half of the keys are taken. */
int til_table_insert(struct til_table *table, void *object, uint64_t *random_state, uint32_t *key);
void til_table_remove(struct til_table *table, uint32_t key);

static inline void *til_table_find(const struct til_table *table, uint32_t key)
{
	const struct til_table_slot *slot = &table->slots[key & table->mask];

	return slot->key == key ? slot->object : NULL;
}

/* Walk the objects, starting with *@at zero. Removing one meanwhile is safe. */
static inline void *til_table_next(const struct til_table *table, size_t *at)
{
	while (table->count && *at <= table->mask) {
		void *object = table->slots[(*at)++].object;

		if (object)
			return object;
	}
	return NULL;
}

#endif

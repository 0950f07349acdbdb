#include "protocol/id_index.h"

#include <string.h>

int ps_id_index_reserve(struct ps_id_index *index, size_t more)
{
	enum {
		MAX_IDS = 1 << 30,
		SMALL_SLOTS = 8192
	};
	size_t wanted = index->count + more, slots = 16;
	uint32_t count = index->count;

	if (wanted * 2 <= index->mask)
		return 0;
	if (wanted >= MAX_IDS)
		return til_fail(-E2BIG, "%zu distinct ids are more than the %d that one round may hold", wanted,
		                MAX_IDS);
	/* While it fits the first-level cache, a sparser table saves mispredicted probes. */
	while (slots <= wanted * 2 || (slots < SMALL_SLOTS && slots < wanted * 8))
		slots *= 2;
	if (ps_buffer_reserve(&index->ids, slots / 2 * sizeof(uint64_t)) ||
	    ps_buffer_reserve(&index->slots, slots * sizeof(uint32_t)))
		return -ENOMEM;
	memset(index->slots.data, 0, slots * sizeof(uint32_t));
	index->mask = (uint32_t)slots - 1;
	index->count = 0;
	for (uint32_t number = 0; number < count; number++)
		ps_id_index_add(index, ((const uint64_t *)index->ids.data)[number]);
	return 0;
}

void ps_id_index_free(struct ps_id_index *index)
{
	ps_buffer_free(&index->ids);
	ps_buffer_free(&index->slots);
	ps_id_index_clear(index);
}

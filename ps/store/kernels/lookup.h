/* The stages of a sparse lookup that gain from vectors. */

typedef uint32_t half_vu32 __attribute__((vector_size(VECTOR_BYTES / 2)));

/* ps_hash_id() in each lane. */
INLINE vu64 hash_ids(vu64 ids)
{
	ids = (ids ^ ids >> 32) * UINT64_C(0xd6e8feb86659fd93);
	ids = (ids ^ ids >> 32) * UINT64_C(0xd6e8feb86659fd93);
	return ids ^ ids >> 32;
}

/* It writes whole vectors, so @numbers has room for a multiple of 8. */
KERNEL void choose_buckets(uint32_t *numbers, const char *ids, size_t count, uint32_t mask, uint32_t bucket_count)
{
	EACH_VECTOR(at, size, count * sizeof(uint64_t), {
		half_vu32 chosen = __builtin_convertvector(hash_ids((vu64)load(ids + at, size)), half_vu32) & mask;

		chosen &= (half_vu32)(chosen < bucket_count) | mask >> 1;
		memcpy(numbers + at / sizeof(uint64_t), &chosen, sizeof(chosen));
	});
}

KERNEL size_t search_buckets(uint32_t *rows, char *const *buckets, const char *ids, size_t count, uint8_t *missed)
{
	size_t miss_count = 0;

	for (size_t i = 0; i < count; i++) {
		uint64_t id;

		memcpy(&id, ids + i * sizeof(id), sizeof(id));
		rows[i] = find_in_bucket((const struct ps_bucket *)buckets[i], id);
	}
	EACH_VECTOR(at, size, count * sizeof(*rows), {
		for (uint32_t lanes = lane_bits(load((char *)rows + at, size) == PS_NO_ROW); lanes; lanes &= lanes - 1)
			missed[miss_count++] = (uint8_t)(at / sizeof(*rows) + (size_t)__builtin_ctz(lanes));
	});
	return miss_count;
}

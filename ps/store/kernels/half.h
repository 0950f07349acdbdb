/* The kernels of one 16-bit float, which TYPED() names. Offsets count the bytes of the float32 side. */

KERNEL void TYPED(widen)(void *wide, const void *from, size_t count)
{
	EACH_VECTOR(at, size, count * sizeof(float),
	            store((char *)wide + at, (vu32)TYPED(load)((const char *)from + at / 2, size / 2), size));
}

KERNEL void TYPED(narrow)(void *to, const void *wide, size_t count)
{
	EACH_VECTOR(at, size, count * sizeof(float),
	            TYPED(store)((char *)to + at / 2, (vf32)load((const char *)wide + at, size), size / 2));
}

KERNEL void TYPED(reduce)(void *wide, const void *from, size_t count, enum til_ps_reduction reduction)
{
	EACH_VECTOR(at, size, count * sizeof(float),
	            combine_float32((char *)wide + at, TYPED(load)((const char *)from + at / 2, size / 2), size,
	                            reduction));
}

KERNEL void TYPED(widen_rows)(char *wide, char *const *rows, size_t count, size_t bytes, size_t state_bytes)
{
	for (size_t i = 0; i < count; i++, wide += bytes + state_bytes) {
		const char *row = rows[i], *state = row + bytes / 2;

		EACH_VECTOR(at, size, bytes, store(wide + at, (vu32)TYPED(load)(row + at / 2, size / 2), size));
		EACH_VECTOR(at, size, state_bytes, store(wide + bytes + at, load(state + at, size), size));
	}
}

INLINE void TYPED(round_vector)(char *row, const char *wide, size_t at, size_t size, uint32_t key)
{
	vu32 random = rounding_bits(key, (uint32_t)(at / sizeof(float)));

	TYPED(store_randomly)(row + at / 2, load(wide + at, size), random, size / 2);
}

KERNEL void TYPED(round_rows)(char *const *rows, const char *wide, const uint32_t *keys, size_t count, size_t bytes,
                              size_t state_bytes)
{
	for (size_t i = 0; i < count; i++, wide += bytes + state_bytes) {
		char *row = rows[i], *state = row + bytes / 2;
		uint32_t key = keys[i];

		EACH_VECTOR(at, size, bytes, TYPED(round_vector)(row, wide, at, size, key));
		EACH_VECTOR(at, size, state_bytes, store(state + at, load(wide + bytes + at, size), size));
	}
}

static const struct ps_typed_kernels TYPED(kernels) = {
        .widen = TYPED(widen),
        .narrow = TYPED(narrow),
        .reduce = TYPED(reduce),
        .widen_rows = TYPED(widen_rows),
        .round_rows = TYPED(round_rows),
};

#undef TYPED

/*
 * Stochastic rounding. Random bits are added below the bits that a 16-bit float keeps, and then cut off. So a value
 * goes to each of its two neighbours with a chance that grows as it nears that one, and on average nothing is lost.
 */

/* Words @first and on of a random stream. It mixes less than random_bits(), as each value needs only a fair chance. */
INLINE vu32 rounding_bits(uint32_t key, uint32_t first)
{
	return scramble((lane_numbers() + first) * 0x9e3779b9u + key);
}

INLINE void store_randomly_bfloat16(void *to, vu32 bits, vu32 random, size_t bytes)
{
	vu32 rounded = bits + (random >> 16);

	store_u16(to, SELECT((vi32)(bits & 0x7fffffff) > 0x7f800000, bits | 0x400000, rounded) >> 16, bytes);
}

INLINE void store_randomly_float16(void *to, vu32 bits, vu32 random, size_t bytes)
{
	const uint32_t sign = 0x80000000u, infinity = 0x7f800000u;
	vu32 magnitude = bits & ~sign;
	/* Below 2^-14, float16 is spaced as it is just above. So such values are rounded up there. */
	vf32 shift = SELECT((vf32)magnitude < 0x1p-14f, (vf32){0} + 0x1p-14f, (vf32){0});
	vu32 rounded = (vu32)((vf32)(((vu32)((vf32)magnitude + shift) + (random >> 19)) & 0xffffe000u) - shift);

	store_float16(to, (vf32)SELECT(magnitude >= infinity, bits, rounded | (bits & sign)), bytes);
}

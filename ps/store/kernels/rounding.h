/*
 * Stochastic rounding. Random bits are added below the bits that a 16-bit float keeps, and then cut off. So a value
 * goes to each of its two neighbours with a chance that grows as it nears that one, and on average nothing is lost.
 */

INLINE vu32 round_vector_randomly(vu32 bits, vu32 random, enum til_ps_type type)
{
	const uint32_t sign = 0x80000000u, infinity = 0x7f800000u;
	vu32 magnitude = bits & ~sign, rounded;

	if (type == TIL_PS_BFLOAT16) {
		rounded = (magnitude + (random >> 16)) & 0xffff0000u;
	} else {
		/* Below 2^-14, float16 is spaced as it is just above. So such values are rounded up there. */
		vf32 shift = SELECT((vf32)magnitude < 0x1p-14f, (vf32){0} + 0x1p-14f, (vf32){0});

		rounded = (vu32)((vf32)(((vu32)((vf32)magnitude + shift) + (random >> 19)) & 0xffffe000u) - shift);
	}
	return SELECT(magnitude >= infinity, bits, rounded | (bits & sign));
}

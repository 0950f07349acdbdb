/*
 * Random initial values, as a function of a key and a position. The series below replace libm, which is slower and
 * rounds differently from one machine to the next. Rows that a restored job has yet to make depend on every bit here.
 */

INLINE vu32 scramble(vu32 bits)
{
	bits = (bits ^ bits >> 16) * 0x85ebca6bu;
	bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
	return bits ^ bits >> 16;
}

/* An odd multiple of 2^-24 in (-1, 1). */
INLINE vf32 symmetric_uniform(vu32 bits)
{
	return __builtin_convertvector((vi32)bits >> 7 | 1, vf32) * 0x1p-24f;
}

/* Split off a power of two, leaving m in [sqrt(1/2), sqrt(2)); then ln m = 2 artanh((m - 1) / (m + 1)). */
INLINE vf32 logarithm(vf32 x)
{
	vi32 exponent = ((vi32)x - 0x3f3504f3) >> 23;
	vf32 m = (vf32)((vu32)x - ((vu32)exponent << 23));
	vf32 t = (m - 1) / (m + 1), t2 = t * t;
	vf32 series = 2 + t2 * (2.0f / 3 + t2 * (2.0f / 5 + t2 * (2.0f / 7)));

	return __builtin_convertvector(exponent, vf32) * 0.69314718f + t * series;
}

/* For x within a quarter turn of zero. */
INLINE vf32 sine(vf32 x)
{
	vf32 x2 = x * x;

	return x * (1 + x2 * (-1.0f / 6 + x2 * (1.0f / 120 + x2 * (-1.0f / 5040 + x2 * (1.0f / 362880)))));
}

INLINE vu32 lane_numbers(void)
{
	static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

	return load(numbers, VECTOR_BYTES);
}

/* Words @first and on of the random stream @key. */
INLINE vu32 random_bits(uint64_t key, uint32_t first)
{
	vu32 stream = scramble((lane_numbers() + first) * 0x9e3779b9u + (uint32_t)key);

	return scramble(stream ^ (uint32_t)(key >> 32));
}

INLINE vf32 draw_vector(uint64_t key, uint32_t first, bool normal)
{
	vu32 bits = random_bits(key, first);
	vf32 uniform = symmetric_uniform(bits);

	if (!normal)
		return uniform;

	/* Box and Muller's transform. */
	vu32 other = scramble(bits + 0x9e3779b9u);
	vf32 above_zero = __builtin_convertvector((vi32)(other >> 1 | 1), vf32) * 0x1p-31f;

	return root_float32(-2 * logarithm(above_zero)) * sine(uniform * 1.57079633f);
}

KERNEL void draw(float *to, uint64_t key, uint32_t first, size_t count, bool normal)
{
	EACH_VECTOR(
	        at, size, count * sizeof(float),
	        store((char *)to + at, (vu32)draw_vector(key, first + (uint32_t)(at / sizeof(float)), normal), size));
}

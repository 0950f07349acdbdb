/*
 * The kernels of one instruction set. Its file first defines load() and store() for whole 32-bit words, their
 * 16-bit forms, the square roots, lane_bits() and find_in_bucket(). A short load fills the other lanes with zeros.
 */
#include "draw.h"
#include "lookup.h"
#include "rounding.h"

#define TYPED(name) name##_float32
#define ELEMENT float
#define VECTOR vf32
#define SCALARS float32
#include "typed.h"

#define TYPED(name) name##_float64
#define ELEMENT double
#define VECTOR vf64
#define SCALARS float64
#include "typed.h"

#define TYPED(name) name##_int32
#define ELEMENT int32_t
#define VECTOR vi32
#define WRAPPING vu32
#include "typed.h"

#define TYPED(name) name##_int64
#define ELEMENT int64_t
#define VECTOR vi64
#define WRAPPING vu64
#include "typed.h"

INLINE vf32 load_bfloat16(const void *from, size_t bytes)
{
	return (vf32)(load_u16(from, bytes) << 16);
}

/* To the nearest, ties to even. Rounding could turn a NaN into an infinity, so NaNs are cut and made quiet. */
INLINE void store_bfloat16(void *to, vf32 lanes, size_t bytes)
{
	vu32 bits = (vu32)lanes, rounded = bits + 0x7fff + (bits >> 16 & 1);

	store_u16(to, SELECT((vi32)(bits & 0x7fffffff) > 0x7f800000, bits | 0x400000, rounded) >> 16, bytes);
}

#define TYPED(name) name##_float16
#include "half.h"

#define TYPED(name) name##_bfloat16
#include "half.h"

KERNEL void gather(char *to, char *const *rows, size_t count, size_t bytes)
{
	for (size_t i = 0; i < count; i++, to += bytes) {
		const char *row = rows[i];

		EACH_VECTOR(at, size, bytes, store(to + at, load(row + at, size), size));
	}
}

KERNEL bool any_carry(const char *values, size_t bytes, uint64_t exponents, uint64_t carries, uint64_t tops)
{
	vu64 seen = {0};
	uint64_t any = 0;

	EACH_VECTOR(at, size, bytes, seen |= ((vu64)load(values + at, size) & exponents) + carries);
	for (size_t lane = 0; lane < VECTOR_BYTES / sizeof(any); lane++)
		any |= seen[lane];
	return any & tops;
}

#define KERNEL_TABLE                                                                                                   \
	.of =                                                                                                          \
	        {&kernels_float32,  &kernels_float64, &kernels_float16,                                                \
	         &kernels_bfloat16, &kernels_int32,   &kernels_int64},                                                 \
	.choose_buckets = choose_buckets, .search_buckets = search_buckets, .gather = gather, .any_carry = any_carry,  \
	.draw = draw

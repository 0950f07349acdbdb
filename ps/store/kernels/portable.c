/* For any CPU: the compiler turns these vectors into SSE2, NEON or plain arithmetic. */
#include <math.h>

#define VECTOR_BYTES 16
#define TARGET
#include "vector.h"

typedef uint16_t vu16 __attribute__((vector_size(VECTOR_BYTES / 2)));

INLINE vu32 load(const void *from, size_t bytes)
{
	vu32 lanes = {0};

	memcpy(&lanes, from, bytes);
	return lanes;
}

INLINE void store(void *to, vu32 lanes, size_t bytes)
{
	memcpy(to, &lanes, bytes);
}

INLINE vu32 load_u16(const void *from, size_t bytes)
{
	vu16 lanes = {0};

	memcpy(&lanes, from, bytes);
	return __builtin_convertvector(lanes, vu32);
}

INLINE void store_u16(void *to, vu32 lanes, size_t bytes)
{
	vu16 packed = __builtin_convertvector(lanes, vu16);

	memcpy(to, &packed, bytes);
}

enum {
	REBIAS = (127 - 15) << 23,
	FLOAT32_INFINITY = 0x7f800000,
	FLOAT16_INFINITY = 0x7c00,
	FLOAT16_LEAST_NORMAL = 0x400,
};

INLINE vf32 load_float16(const void *from, size_t bytes)
{
	vu32 half = load_u16(from, bytes), size = half & 0x7fff;
	vu32 bits = (size << 13) + REBIAS;

	bits = SELECT(size < FLOAT16_LEAST_NORMAL, (vu32)(__builtin_convertvector((vi32)size, vf32) * 0x1p-24f), bits);
	bits |= (vu32)(size >= FLOAT16_INFINITY) & FLOAT32_INFINITY;
	bits |= (vu32)(size > FLOAT16_INFINITY) & 0x400000;
	return (vf32)(bits | (half & 0x8000) << 16);
}

INLINE void store_float16(void *to, vf32 lanes, size_t bytes)
{
	vu32 size = (vu32)lanes & 0x7fffffff;
	vu32 half = (size - REBIAS + 0xfff + (size >> 13 & 1)) >> 13;
	/* The last place of 0.5 is 2^-24, so this addition rounds a subnormal. */
	vu32 subnormal = (vu32)((vf32)size + 0.5f) & 0xffff;

	half = SELECT((vf32)size < 0x1p-14f, subnormal, half);
	half = SELECT((vf32)size >= 0x1p16f, (vu32){0} + FLOAT16_INFINITY, half);
	half = SELECT(size > FLOAT32_INFINITY, (size >> 13 & 0x3ff) | 0x7e00, half);
	store_u16(to, half | ((vu32)lanes >> 16 & 0x8000), bytes);
}

INLINE vf32 root_float32(vf32 lanes)
{
	return (vf32){sqrtf(lanes[0]), sqrtf(lanes[1]), sqrtf(lanes[2]), sqrtf(lanes[3])};
}

INLINE vf64 root_float64(vf64 lanes)
{
	return (vf64){sqrt(lanes[0]), sqrt(lanes[1])};
}

INLINE uint32_t lane_bits(vi32 mask)
{
	return (uint32_t)((mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8));
}

#define find_in_bucket ps_bucket_find
#include "body.h"

const struct ps_kernels ps_kernels_portable = {.name = "portable", KERNEL_TABLE};

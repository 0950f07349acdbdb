#include <immintrin.h>

#define VECTOR_BYTES 32
#define TARGET __attribute__((target("avx2,f16c")))
#include "vector.h"

INLINE __m256i first_words(size_t bytes)
{
	return (__m256i)((vi32){0, 4, 8, 12, 16, 20, 24, 28} < (int32_t)bytes);
}

INLINE vu32 load(const void *from, size_t bytes)
{
	if (bytes == VECTOR_BYTES)
		return (vu32)_mm256_loadu_si256(from);
	return (vu32)_mm256_maskload_epi32(from, first_words(bytes));
}

INLINE void store(void *to, vu32 lanes, size_t bytes)
{
	if (bytes == VECTOR_BYTES)
		_mm256_storeu_si256(to, (__m256i)lanes);
	else
		_mm256_maskstore_epi32(to, first_words(bytes), (__m256i)lanes);
}

INLINE __m128i load_half_vector(const void *from, size_t bytes)
{
	__m128i lanes = {0};

	memcpy(&lanes, from, bytes);
	return lanes;
}

INLINE vu32 load_u16(const void *from, size_t bytes)
{
	return (vu32)_mm256_cvtepu16_epi32(load_half_vector(from, bytes));
}

INLINE void store_u16(void *to, vu32 lanes, size_t bytes)
{
	__m128i low = _mm256_castsi256_si128((__m256i)lanes), high = _mm256_extracti128_si256((__m256i)lanes, 1);
	__m128i packed = _mm_packus_epi32(low, high);

	memcpy(to, &packed, bytes);
}

INLINE vf32 load_float16(const void *from, size_t bytes)
{
	return _mm256_cvtph_ps(load_half_vector(from, bytes));
}

INLINE void store_float16(void *to, vf32 lanes, size_t bytes)
{
	__m128i packed = _mm256_cvtps_ph(lanes, _MM_FROUND_TO_NEAREST_INT);

	memcpy(to, &packed, bytes);
}

INLINE vf32 root_float32(vf32 lanes)
{
	return _mm256_sqrt_ps(lanes);
}

INLINE vf64 root_float64(vf64 lanes)
{
	return _mm256_sqrt_pd(lanes);
}

INLINE uint32_t lane_bits(vi32 mask)
{
	return (uint32_t)_mm256_movemask_ps((__m256)mask);
}

/* A free slot may match by a stale id, but only after the slots in use. */
INLINE uint32_t find_in_bucket(const struct ps_bucket *bucket, uint64_t id)
{
	uint32_t matches = (uint32_t)_mm256_movemask_pd((__m256d)((vu64)load(bucket->ids, VECTOR_BYTES) == id));
	uint32_t slot = (uint32_t)__builtin_ctz(matches | 1u << (PS_BUCKET_SLOTS - 1));

	return (bucket->entries[slot] & -(uint32_t)(bucket->ids[slot] == id)) - 1;
}

#include "body.h"

const struct ps_kernels ps_kernels_avx2 = {.name = "avx2", KERNEL_TABLE};

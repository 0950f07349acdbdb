#include <immintrin.h>

#define VECTOR_BYTES 64
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,bmi2")))
#include "vector.h"

INLINE vu32 load(const void *from, size_t bytes)
{
	if (bytes == VECTOR_BYTES)
		return (vu32)_mm512_loadu_si512(from);
	return (vu32)_mm512_maskz_loadu_epi8(_bzhi_u64(UINT64_MAX, bytes), from);
}

INLINE void store(void *to, vu32 lanes, size_t bytes)
{
	if (bytes == VECTOR_BYTES)
		_mm512_storeu_si512(to, (__m512i)lanes);
	else
		_mm512_mask_storeu_epi8(to, _bzhi_u64(UINT64_MAX, bytes), (__m512i)lanes);
}

INLINE __m256i load_half_vector(const void *from, size_t bytes)
{
	if (bytes == VECTOR_BYTES / 2)
		return _mm256_loadu_si256(from);
	return _mm256_maskz_loadu_epi8(_bzhi_u32(UINT32_MAX, bytes), from);
}

INLINE void store_half_vector(void *to, __m256i lanes, size_t bytes)
{
	if (bytes == VECTOR_BYTES / 2)
		_mm256_storeu_si256(to, lanes);
	else
		_mm256_mask_storeu_epi8(to, _bzhi_u32(UINT32_MAX, bytes), lanes);
}

INLINE vu32 load_u16(const void *from, size_t bytes)
{
	return (vu32)_mm512_cvtepu16_epi32(load_half_vector(from, bytes));
}

INLINE void store_u16(void *to, vu32 lanes, size_t bytes)
{
	store_half_vector(to, _mm512_cvtepi32_epi16((__m512i)lanes), bytes);
}

INLINE vf32 load_float16(const void *from, size_t bytes)
{
	return _mm512_cvtph_ps(load_half_vector(from, bytes));
}

INLINE void store_float16(void *to, vf32 lanes, size_t bytes)
{
	store_half_vector(to, _mm512_maskz_cvtps_ph(UINT16_MAX, lanes, _MM_FROUND_TO_NEAREST_INT), bytes);
}

INLINE vf32 root_float32(vf32 lanes)
{
	return _mm512_sqrt_ps(lanes);
}

INLINE vf64 root_float64(vf64 lanes)
{
	return _mm512_sqrt_pd(lanes);
}

INLINE uint32_t lane_bits(vi32 mask)
{
	return _mm512_movepi32_mask((__m512i)mask);
}

/* A free slot may match by a stale id, but only after the slots in use. */
INLINE uint32_t find_in_bucket(const struct ps_bucket *bucket, uint64_t id)
{
	__mmask8 matches = _mm512_mask_cmpeq_epi64_mask((1 << PS_BUCKET_SLOTS) - 1, _mm512_load_si512(bucket),
	                                                _mm512_set1_epi64((int64_t)id));
	uint32_t slot = (uint32_t)__builtin_ctz(matches | 1u << (PS_BUCKET_SLOTS - 1));

	return (bucket->entries[slot] & -(uint32_t)(matches != 0)) - 1;
}

#include "body.h"

const struct ps_kernels ps_kernels_avx512 = {.name = "avx512", KERNEL_TABLE};

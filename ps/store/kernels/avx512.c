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

#include "body.h"

const struct ps_kernels ps_kernels_avx512 = {.name = "avx512", KERNEL_TABLE};

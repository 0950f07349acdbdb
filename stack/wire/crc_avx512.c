/* CRC-32 on 512-bit vectors. */
#define CRC_TARGET "avx512f,avx512bw,avx512vl,bmi2,pclmul,vpclmulqdq"
#include "wire/crc_x86.h"

#define WIDTH ((size_t)64)
typedef __m512i vec;

CRC_INLINE vec vec_load(const void *from)
{
	return _mm512_loadu_si512(from);
}

CRC_INLINE void vec_store(void *to, vec value)
{
	_mm512_storeu_si512(to, value);
}

CRC_INLINE void vec_store_past_cache(void *to, vec value)
{
	_mm512_stream_si512(to, value);
}

CRC_INLINE vec vec_move_part(uint8_t *to, const uint8_t *from, size_t bytes, bool copying)
{
	__mmask64 mask = _bzhi_u64(UINT64_MAX, (unsigned)bytes);
	vec data = _mm512_maskz_loadu_epi8(mask, from);

	if (copying) {
		CRC_PIN(data);
		_mm512_mask_storeu_epi8(to, mask, data);
	}
	return data;
}

CRC_INLINE vec vec_broadcast(const void *lane)
{
	return _mm512_broadcast_i32x4(_mm_load_si128(lane));
}

CRC_INLINE vec vec_from_state(uint32_t state)
{
	return _mm512_zextsi128_si512(_mm_cvtsi32_si128((int)state));
}

CRC_INLINE vec vec_multiply(vec value, vec by)
{
	return _mm512_clmulepi64_epi128(value, by, 0x00) ^ _mm512_clmulepi64_epi128(value, by, 0x11);
}

CRC_INLINE vec vec_multiply_add(vec value, vec by, vec addend)
{
	return _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(value, by, 0x00),
	                                 _mm512_clmulepi64_epi128(value, by, 0x11), addend, 0x96);
}

CRC_INLINE __m128i vec_xor_lanes(vec value)
{
	__m256i half = _mm512_castsi512_si256(value) ^ _mm512_extracti64x4_epi64(value, 1);

	return _mm256_castsi256_si128(half) ^ _mm256_extracti128_si256(half, 1);
}

#include "wire/crc_fold.h"

const struct crc_kernels crc_avx512_kernels = {"avx512-vpclmulqdq", kernel_sum,  kernel_copy,
                                               kernel_icrc,         kernel_seal, kernel_seal_stream};

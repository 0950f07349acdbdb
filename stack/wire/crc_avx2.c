/* CRC-32 on 256-bit vectors. */
#define CRC_TARGET "avx2,pclmul,vpclmulqdq"
#include "wire/crc_x86.h"

#define WIDTH ((size_t)32)
typedef __m256i vec;

CRC_INLINE vec vec_load(const void *from)
{
	return _mm256_loadu_si256(from);
}

CRC_INLINE void vec_store(void *to, vec value)
{
	_mm256_storeu_si256(to, value);
}

CRC_INLINE void vec_store_past_cache(void *to, vec value)
{
	_mm256_stream_si256(to, value);
}

CRC_INLINE vec vec_move_part(uint8_t *to, const uint8_t *from, size_t bytes, bool copying)
{
	__m128i low = lane_move_unmasked(to, from, 0, bytes, copying);

	if (bytes <= 16)
		return _mm256_zextsi128_si256(low);
	return _mm256_set_m128i(lane_move_unmasked(to, from, 16, bytes - 16, copying), low);
}

CRC_INLINE vec vec_broadcast(const void *lane)
{
	return _mm256_broadcastsi128_si256(_mm_load_si128(lane));
}

CRC_INLINE vec vec_from_state(uint32_t state)
{
	return _mm256_zextsi128_si256(_mm_cvtsi32_si128((int)state));
}

CRC_INLINE vec vec_multiply(vec value, vec by)
{
	return _mm256_clmulepi64_epi128(value, by, 0x00) ^ _mm256_clmulepi64_epi128(value, by, 0x11);
}

CRC_INLINE vec vec_multiply_add(vec value, vec by, vec addend)
{
	return vec_multiply(value, by) ^ addend;
}

CRC_INLINE __m128i vec_xor_lanes(vec value)
{
	return _mm256_castsi256_si128(value) ^ _mm256_extracti128_si256(value, 1);
}

#include "wire/crc_fold.h"

const struct crc_kernels crc_avx2_kernels = {"avx2-vpclmulqdq", kernel_sum,  kernel_copy,
                                             kernel_icrc,       kernel_seal, kernel_seal_stream};

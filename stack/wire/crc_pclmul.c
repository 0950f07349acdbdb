/* CRC-32 on 128-bit vectors. */
#define CRC_TARGET "sse4.1,pclmul"
#include "wire/crc_x86.h"

#define WIDTH ((size_t)16)
typedef __m128i vec;

CRC_INLINE vec vec_load(const void *from)
{
	return _mm_loadu_si128(from);
}

CRC_INLINE void vec_store(void *to, vec value)
{
	_mm_storeu_si128(to, value);
}

CRC_INLINE void vec_store_past_cache(void *to, vec value)
{
	_mm_stream_si128(to, value);
}

CRC_INLINE vec vec_move_part(uint8_t *to, const uint8_t *from, size_t bytes, bool copying)
{
	return move_lane_part(to, from, 0, bytes, copying);
}

CRC_INLINE vec vec_broadcast(const void *lane)
{
	return _mm_load_si128(lane);
}

CRC_INLINE vec vec_from_state(uint32_t state)
{
	return _mm_cvtsi32_si128((int)state);
}

CRC_INLINE vec vec_multiply(vec value, vec by)
{
	return _mm_clmulepi64_si128(value, by, 0x00) ^ _mm_clmulepi64_si128(value, by, 0x11);
}

CRC_INLINE vec vec_multiply_add(vec value, vec by, vec addend)
{
	return vec_multiply(value, by) ^ addend;
}

CRC_INLINE __m128i vec_xor_lanes(vec value)
{
	return value;
}

#include "wire/crc_fold.h"

const struct crc_kernels crc_pclmul_kernels = {"pclmulqdq", kernel_sum,  kernel_copy,
                                               kernel_icrc, kernel_seal, kernel_seal_past_cache};

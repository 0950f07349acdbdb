/* CRC-32 with 128-bit multiplies. */
#define CRC_TARGET "sse4.1,pclmul"
#include "wire/crc_x86.h"

#define lane_move_part lane_move_unmasked

CRC_INLINE __m128i lane_multiply_add(__m128i value, __m128i by, __m128i addend)
{
	return (_mm_clmulepi64_si128(value, by, 0x00) ^ addend) ^ _mm_clmulepi64_si128(value, by, 0x11);
}

#include "wire/crc_pair.h"

#include "wire/crc_fold.h"

const struct crc_kernels crc_pclmul_kernels = {"pclmulqdq", kernel_sum,  kernel_copy,
                                               kernel_icrc, kernel_seal, kernel_seal_stream};

/* CRC-32 with 128-bit multiplies and AVX-512's masks and three-way XOR: Skylake and Cascade Lake. */
#define CRC_TARGET "avx512f,avx512bw,avx512vl,bmi2,pclmul"
#include "wire/crc_x86.h"

CRC_INLINE __m128i lane_move_part(uint8_t *to, const uint8_t *from, size_t offset, size_t bytes, bool copying)
{
	if (bytes >= 16)
		return lane_move_unmasked(to, from, offset, 16, copying);

	__mmask16 mask = (__mmask16)_bzhi_u32(UINT16_MAX, (unsigned)bytes);
	__m128i lane = _mm_maskz_loadu_epi8(mask, from + offset);

	if (copying) {
		CRC_PIN(lane);
		_mm_mask_storeu_epi8(to + offset, mask, lane);
	}
	return lane;
}

CRC_INLINE __m128i lane_multiply_add(__m128i value, __m128i by, __m128i addend)
{
	return _mm_ternarylogic_epi64(_mm_clmulepi64_si128(value, by, 0x00), _mm_clmulepi64_si128(value, by, 0x11),
	                              addend, 0x96);
}

#include "wire/crc_pair.h"

#include "wire/crc_fold.h"

const struct crc_kernels crc_avx512_pclmul_kernels = {"avx512-pclmulqdq", kernel_sum,  kernel_copy,
                                                      kernel_icrc,        kernel_seal, kernel_seal_stream};

/* What the x86-64 CRC kernels share. Define CRC_TARGET, the instruction sets to use, first. */
#ifndef TILLITE_WIRE_CRC_X86_H
#define TILLITE_WIRE_CRC_X86_H

#include "wire/crc.h"

#include <immintrin.h>
#include <string.h>

#define CRC_FUNCTION static __attribute__((target(CRC_TARGET)))
#define CRC_INLINE static inline __attribute__((always_inline, target(CRC_TARGET)))
/* Forbids loading the value a second time: its source may have changed. */
#define CRC_PIN(vector) __asm__("" : "+v"(vector))

CRC_INLINE uint64_t move_word(uint8_t *to, const uint8_t *from, size_t offset, size_t bytes, bool copying)
{
	uint64_t word = 0;

	memcpy(&word, from + offset, bytes);
	if (copying) {
		__asm__("" : "+r"(word));
		memcpy(to + offset, &word, bytes);
	}
	return word;
}

/* Up to 16 bytes at @p offset, zero-extended, for processors without byte masks. */
CRC_INLINE __m128i lane_move_unmasked(uint8_t *to, const uint8_t *from, size_t offset, size_t bytes, bool copying)
{
	if (bytes >= 16) {
		__m128i lane = _mm_loadu_si128((const __m128i *)(from + offset));

		if (copying) {
			CRC_PIN(lane);
			_mm_storeu_si128((__m128i *)(to + offset), lane);
		}
		return lane;
	}

	uint64_t whole = bytes & 8 ? move_word(to, from, offset, 8, copying) : 0, rest = 0;

	if (bytes & 4)
		rest = move_word(to, from, offset + (bytes & 8), 4, copying);
	if (bytes & 2)
		rest |= move_word(to, from, offset + (bytes & 12), 2, copying) << 8 * (bytes & 4);
	if (bytes & 1)
		rest |= move_word(to, from, offset + (bytes & 14), 1, copying) << 8 * (bytes & 6);
	return bytes & 8 ? _mm_set_epi64x((long long)rest, (long long)whole) : _mm_cvtsi64_si128((long long)rest);
}

#endif

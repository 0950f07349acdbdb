/*
 * A vector made of two 128-bit registers, for processors that multiply only one at a time: with half as many chains
 * the multiplier would wait for its own results. Define lane_move_part() and lane_multiply_add() first.
 */
#ifndef TILLITE_WIRE_CRC_PAIR_H
#define TILLITE_WIRE_CRC_PAIR_H

#define VEC_IS_PAIR
#define WIDTH ((size_t)32)

typedef struct {
	__m128i low, high;
} vec;

CRC_INLINE vec vec_xor(vec left, vec right)
{
	return (vec){left.low ^ right.low, left.high ^ right.high};
}

CRC_INLINE vec vec_or(vec left, vec right)
{
	return (vec){left.low | right.low, left.high | right.high};
}

CRC_INLINE vec vec_pin(vec value)
{
	CRC_PIN(value.low);
	CRC_PIN(value.high);
	return value;
}

CRC_INLINE vec vec_load(const void *from)
{
	return (vec){_mm_loadu_si128(from), _mm_loadu_si128((const __m128i *)from + 1)};
}

CRC_INLINE void vec_store(void *to, vec value)
{
	_mm_storeu_si128(to, value.low);
	_mm_storeu_si128((__m128i *)to + 1, value.high);
}

CRC_INLINE void vec_store_past_cache(void *to, vec value)
{
	_mm_stream_si128(to, value.low);
	_mm_stream_si128((__m128i *)to + 1, value.high);
}

CRC_INLINE vec vec_move_part(uint8_t *to, const uint8_t *from, size_t bytes, bool copying)
{
	__m128i low = lane_move_part(to, from, 0, bytes, copying);

	return (vec){low, bytes <= 16 ? _mm_setzero_si128() : lane_move_part(to, from, 16, bytes - 16, copying)};
}

CRC_INLINE vec vec_broadcast(const void *lane)
{
	return (vec){_mm_load_si128(lane), _mm_load_si128(lane)};
}

CRC_INLINE vec vec_from_state(uint32_t state)
{
	return (vec){_mm_cvtsi32_si128((int)state), _mm_setzero_si128()};
}

CRC_INLINE __m128i lane_multiply(__m128i value, __m128i by)
{
	return _mm_clmulepi64_si128(value, by, 0x00) ^ _mm_clmulepi64_si128(value, by, 0x11);
}

CRC_INLINE vec vec_multiply(vec value, vec by)
{
	return (vec){lane_multiply(value.low, by.low), lane_multiply(value.high, by.high)};
}

CRC_INLINE vec vec_multiply_add(vec value, vec by, vec addend)
{
	return (vec){lane_multiply_add(value.low, by.low, addend.low),
	             lane_multiply_add(value.high, by.high, addend.high)};
}

CRC_INLINE __m128i vec_xor_lanes(vec value)
{
	return value.low ^ value.high;
}

#endif

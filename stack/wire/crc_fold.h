/*
 * CRC-32 by folding with carry-less multiplies, written once for every vector width. Each crc_ISA.c includes this
 * after defining `vec`, WIDTH and the vec_* operations.
 *
 * The running value, `carry`, is a vector to be XORed onto the next WIDTH bytes. It can be moved forward by any
 * number of bytes, so headers, unaligned heads and short tails need no scalar step.
 */
#ifndef TILLITE_WIRE_CRC_FOLD_H
#define TILLITE_WIRE_CRC_FOLD_H

#ifndef VEC_IS_PAIR
CRC_INLINE vec vec_xor(vec left, vec right)
{
	return left ^ right;
}

CRC_INLINE vec vec_or(vec left, vec right)
{
	return left | right;
}

CRC_INLINE vec vec_pin(vec value)
{
	CRC_PIN(value);
	return value;
}
#endif

/* What remains to be summed. With `copying`, every vector is loaded once and then both stored and summed. */
struct cursor {
	const uint8_t *from;
	uint8_t *to;
	size_t left;
	bool copying;
	bool past_cache; /* Only where `to` is aligned, which is from fold_long() on. */
	bool fetching;
	uintptr_t fetch_distance;
};

CRC_INLINE void step(struct cursor *at, size_t bytes)
{
	at->from += bytes;
	at->left -= bytes;
	if (at->copying)
		at->to += bytes;
}

CRC_INLINE vec take(struct cursor *at)
{
	vec data = vec_load(at->from);

	if (at->copying) {
		data = vec_pin(data);
		if (at->past_cache)
			vec_store_past_cache(at->to, data);
		else
			vec_store(at->to, data);
	}
	step(at, WIDTH);
	return data;
}

CRC_INLINE vec take_part(struct cursor *at, size_t bytes)
{
	vec data = vec_move_part(at->to, at->from, bytes, at->copying);

	step(at, bytes);
	return data;
}

CRC_INLINE vec advance(vec value, size_t bytes)
{
	return vec_multiply(value, vec_broadcast(crc_multipliers.advance[bytes]));
}

/* Prefetches are spread among the multiplies, which leave the memory system idle. All at once they would stall. */
CRC_INLINE void fetch_ahead(const struct cursor *at)
{
	for (size_t line = 0; at->fetching && line < 4 * WIDTH; line += 64)
		__builtin_prefetch((const void *)((uintptr_t)at->from + at->fetch_distance + line), 0, 2);
}

/* Four chains hide the multiplier's latency. Leaves less than four vectors. */
CRC_INLINE vec fold_long(vec carry, struct cursor *at)
{
	size_t head = -(uintptr_t)(at->copying ? at->to : at->from) % WIDTH;

	if (head)
		carry = advance(vec_xor(carry, take_part(at, head)), head);
	fetch_ahead(at);

	vec a = vec_xor(carry, take(at)), b = take(at), c = take(at), d = take(at);
	const vec stride = vec_broadcast(crc_multipliers.advance[4 * WIDTH]);

	while (at->left >= 4 * WIDTH) {
		fetch_ahead(at);
		a = vec_multiply_add(a, stride, take(at));
		b = vec_multiply_add(b, stride, take(at));
		c = vec_multiply_add(c, stride, take(at));
		d = vec_multiply_add(d, stride, take(at));
	}
	return vec_xor(vec_xor(advance(a, 4 * WIDTH), advance(b, 3 * WIDTH)),
	               vec_xor(advance(c, 2 * WIDTH), advance(d, WIDTH)));
}

/* Barrett's reduction of 96 bits, with floor(x^95 / P) and P. */
CRC_INLINE uint32_t reduce(__m128i value)
{
	const __m128i constants = _mm_set_epi64x(0x1db710641, (long long)0xb4e5b025f7011641);
	__m128i quotient = _mm_clmulepi64_si128(value, constants, 0x00);

	return (uint32_t)_mm_extract_epi32(value ^ _mm_clmulepi64_si128(quotient, constants, 0x10), 2);
}

/* Fold the remaining bytes and then @p zeros bytes of padding, at most three. Returns the CRC register. */
CRC_INLINE uint32_t fold_rest(vec carry, struct cursor at, size_t zeros)
{
	if (at.left >= 6 * WIDTH)
		carry = fold_long(carry, &at);
	while (at.left > WIDTH)
		carry = advance(vec_xor(carry, take(&at)), WIDTH);

	vec finish = vec_load(crc_multipliers.finish[at.left + zeros]);

	return reduce(vec_xor_lanes(vec_multiply(vec_xor(carry, take_part(&at, at.left)), finish)));
}

/* Fold the start of a packet, with the header fields that the ICRC ignores set to ones. */
CRC_INLINE vec fold_headers(struct cursor *at)
{
	const uint8_t *mask = icrc_mask_of(at->from);
	vec carry = vec_from_state(ICRC_START);

	for (size_t done = 0; done < ICRC_MASK_BYTES && at->left; done += WIDTH) {
		size_t bytes = at->left < WIDTH ? at->left : WIDTH;

		carry = advance(vec_xor(carry, vec_or(take_part(at, bytes), vec_load(mask + done))), bytes);
	}
	return carry;
}

CRC_FUNCTION uint32_t kernel_sum(uint32_t state, const void *data, size_t length)
{
	return length ? fold_rest(vec_from_state(state), (struct cursor){.from = data, .left = length}, 0) : state;
}

CRC_FUNCTION uint32_t kernel_copy(uint32_t state, void *to, const void *from, size_t length)
{
	return length ? fold_rest(vec_from_state(state), (struct cursor){from, to, length, true}, 0) : state;
}

CRC_FUNCTION uint32_t kernel_icrc(const uint8_t *ip, size_t length, const void *next)
{
	struct cursor at = {
	        .from = ip, .left = length, .fetching = true, .fetch_distance = (uintptr_t)next - (uintptr_t)ip};
	vec carry = fold_headers(&at);

	return ~fold_rest(carry, at, 0);
}

CRC_INLINE size_t seal(uint8_t *ip, size_t written, const void *payload, size_t payload_length, bool streams,
                       bool past_cache)
{
	struct cursor at = {.from = ip, .left = written};
	size_t end = written + payload_length, pad = -end & 3;
	vec carry = fold_headers(&at);
	uint32_t icrc;

	if (payload_length) {
		while (at.left) {
			size_t bytes = at.left < WIDTH ? at.left : WIDTH;

			carry = advance(vec_xor(carry, take_part(&at, bytes)), bytes);
		}
		icrc = ~fold_rest(carry,
		                  (struct cursor){payload, ip + written, payload_length, true, past_cache, streams,
		                                  payload_length},
		                  pad);
	} else {
		icrc = ~fold_rest(carry, at, pad);
	}
	memset(ip + end, 0, 4);
	memcpy(ip + end + pad, &icrc, sizeof(icrc));
	return end + pad + sizeof(icrc);
}

CRC_FUNCTION size_t kernel_seal(uint8_t *ip, size_t written, const void *payload, size_t payload_length)
{
	return seal(ip, written, payload, payload_length, false, false);
}

CRC_FUNCTION size_t kernel_seal_stream(uint8_t *ip, size_t written, const void *payload, size_t payload_length,
                                       bool past_cache)
{
	_Static_assert(CRC_PAST_CACHE_MIN >= 6 * WIDTH, "the payload must reach fold_long()");

	if (past_cache && payload_length >= CRC_PAST_CACHE_MIN)
		return seal(ip, written, payload, payload_length, true, true);
	return seal(ip, written, payload, payload_length, true, false);
}

#endif

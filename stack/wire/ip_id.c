#include "wire/ip_id.h"
#include "wire/crc.h"

#include <assert.h>
#include <pthread.h>
#include <tillite/stack.h>

enum {
	/* The ID and the fragment field are the second word of the header. This is that word, read low byte first. */
	WORD_ID = 0xffff,
	WORD_DONT_FRAGMENT = 0x40 << 16,
	WORD_AT = 4,
	LENGTHS = TIL_MAX_FRAME / 4 + 1,
};

/* By length in words: what the word's lowest bit does to the ICRC, and what the ICRC's lowest bit says of the word. */
static uint32_t forward[LENGTHS], backward[LENGTHS];

static void fill_tables(void)
{
	forward[WORD_AT / 4] = backward[WORD_AT / 4] = 1;
	for (unsigned words = WORD_AT / 4 + 1; words < LENGTHS; words++) {
		forward[words] = crc_times_x(forward[words - 1], 32);
		backward[words] = crc_times_x(backward[words - 1], -32);
	}
}

static uint32_t multiply(uint32_t value, const uint32_t table[LENGTHS], uint32_t length)
{
	static pthread_once_t filled = PTHREAD_ONCE_INIT;
	uint32_t product = 0;

	assert(length % 4 == 0 && length / 4 < LENGTHS);
	pthread_once(&filled, fill_tables);
	for (uint32_t term = table[length / 4]; value; value >>= 1, term = crc_times_x(term, -1))
		product ^= term & -(value & 1);
	return product;
}

uint32_t ip_id_compute_difference(struct ip_id_cache *cache, uint32_t length, uint16_t id)
{
	/* A third packet of one length is likely part of a long run. Other lengths must not evict that run's. */
	if (id != 2)
		return multiply(__builtin_bswap16(id), forward, length);
	cache->length = length;
	for (unsigned bit = 1; bit < IP_ID_CACHED; bit *= 2) {
		uint32_t difference = multiply(__builtin_bswap16((uint16_t)bit), forward, length);

		for (unsigned lower = 0; lower < bit; lower++)
			cache->differences[bit + lower] = cache->differences[lower] ^ difference;
	}
	return cache->differences[id];
}

int ip_id_solve(uint32_t length, uint32_t difference)
{
	uint32_t word = multiply(difference, backward, length);

	return word & ~(uint32_t)(WORD_ID | WORD_DONT_FRAGMENT) ? -1 : __builtin_bswap16((uint16_t)word);
}

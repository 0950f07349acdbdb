/* Joining two CRCs: the state after A and B is shift(state after A, length of B) xor til_crc32(0, B). */
#ifndef TILLITE_WIRE_CRC_SHIFT_H
#define TILLITE_WIRE_CRC_SHIFT_H

#include "wire/crc.h"

/* What a fixed number of zero bytes does to a CRC state. That is linear, so each four bits have a table. */
struct crc_shift {
	uint32_t by_nibble[8][16];
};

void crc_shift_init(struct crc_shift *shift, size_t bytes);

static inline uint32_t crc_shift_apply(const struct crc_shift *shift, uint32_t state)
{
	uint32_t shifted = 0;

#pragma GCC unroll 8
	for (unsigned nibble = 0; nibble < 8; nibble++)
		shifted ^= shift->by_nibble[nibble][state >> 4 * nibble & 15];
	return shifted;
}

#endif

/* Firmware commands and flow rules are big-endian bit strings. A field is a position and a width, both in bits. */
#pragma once

#include <stdint.h>

static inline uint64_t field_get(const void *bits, unsigned position, unsigned width)
{
	uint64_t value = 0;

	for (unsigned at = position; at < position + width; at++)
		value = value << 1 | (((const uint8_t *)bits)[at / 8] >> (7 - at % 8) & 1);
	return value;
}

/* The field must be zero beforehand. */
static inline void field_set(void *bits, unsigned position, unsigned width, uint64_t value)
{
	for (unsigned at = position + width; at-- > position; value >>= 1)
		((uint8_t *)bits)[at / 8] |= (uint8_t)((value & 1) << (7 - at % 8));
}

#include "wire/crc_shift.h"

void crc_shift_init(struct crc_shift *shift, size_t bytes)
{
	static const uint8_t zeros[256];
	uint32_t of_bit[32] = {[31] = UINT32_C(1) << 31};

	for (size_t done = 0; done < bytes; done += sizeof(zeros))
		of_bit[31] = til_crc32(of_bit[31], zeros, til_min(bytes - done, sizeof(zeros)));
	/* The state is reflected: each lower bit stands for the next higher power of x. */
	for (unsigned bit = 31; bit--;)
		of_bit[bit] = crc_times_x(of_bit[bit + 1], 1);
	for (unsigned nibble = 0; nibble < 8; nibble++) {
		uint32_t *table = shift->by_nibble[nibble];

		table[0] = 0;
		for (unsigned value = 1; value < 16; value++)
			table[value] = table[value & (value - 1)] ^ of_bit[4 * nibble + (unsigned)__builtin_ctz(value)];
	}
}

/* The kernels behind <tillite/crc.h>. */
#ifndef TILLITE_WIRE_CRC_H
#define TILLITE_WIRE_CRC_H

#include <tillite/crc.h>

#define CRC_POLYNOMIAL 0xedb88320u
/* The register after the eight bytes of ones that stand for InfiniBand's local route header. */
#define ICRC_START 0xdebb20e3u
#define ICRC_MASK_BYTES 64
#define CRC_WIDEST_VECTOR 64
#define CRC_PAST_CACHE_MIN 1024

struct crc_kernels {
	const char *name;
	uint32_t (*sum)(uint32_t state, const void *data, size_t length);
	uint32_t (*copy)(uint32_t state, void *to, const void *from, size_t length);
	uint32_t (*icrc)(const uint8_t *ip, size_t length, const void *next);
	size_t (*seal)(uint8_t *ip, size_t written, const void *payload, size_t payload_length);
	size_t (*seal_stream)(uint8_t *ip, size_t written, const void *payload, size_t payload_length, bool past_cache);
};

/* The kernels that this processor runs, fastest first; NULL past the last. */
const struct crc_kernels *crc_kernels_supported(unsigned rank);

extern const struct crc_kernels crc_avx512_kernels, crc_avx2_kernels, crc_avx512_pclmul_kernels, crc_pclmul_kernels;

/* Carry-less multipliers for the two halves of a 128-bit lane. */
struct crc_multipliers {
	/* [n] moves a lane n bytes towards the end of the message. */
	_Alignas(64) uint64_t advance[4 * CRC_WIDEST_VECTOR + 1][2];
	/* [n] takes the lanes of a vector that starts n bytes before the end to the remainder's place. */
	_Alignas(64) uint64_t finish[CRC_WIDEST_VECTOR + 4][CRC_WIDEST_VECTOR / 16][2];
};

extern struct crc_multipliers crc_multipliers __attribute__((visibility("hidden")));
/* Ones over the fields that may change on the way: [0] for IPv4, [1] for IPv6. */
extern const uint8_t icrc_masks[2][ICRC_MASK_BYTES] __attribute__((visibility("hidden")));

/* Multiply by x^exponent modulo the polynomial, bit-reflected. The exponent may be negative. */
static inline uint32_t crc_times_x(uint32_t value, int exponent)
{
	for (; exponent > 0; exponent--)
		value = value & 1 ? value >> 1 ^ CRC_POLYNOMIAL : value >> 1;
	for (; exponent < 0; exponent++)
		value = value >> 31 ? (value ^ CRC_POLYNOMIAL) << 1 | 1 : value << 1;
	return value;
}

static inline const uint8_t *icrc_mask_of(const uint8_t *ip)
{
	return icrc_masks[ip[0] >> 4 == 6];
}

#endif

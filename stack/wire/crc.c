/* The choice of CRC kernels, their constants, and the portable ones. */
#include "wire/crc.h"

#include <endian.h>
#include <libdeflate.h>
#include <string.h>
#include <tillite/prefetch.h>

struct crc_multipliers crc_multipliers;

_Alignas(64) const uint8_t icrc_masks[2][ICRC_MASK_BYTES] = {
        /* Type of service, time to live and checksum; UDP's checksum; the BTH's congestion bits. */
        {[1] = 0xff, [8] = 0xff, [10] = 0xff, 0xff, [26] = 0xff, 0xff, [32] = 0xff},
        /* Traffic class, flow label and hop limit; then the same. */
        {0x0f, 0xff, 0xff, 0xff, [7] = 0xff, [46] = 0xff, 0xff, [52] = 0xff},
};

static uint32_t portable_sum(uint32_t state, const void *data, size_t length)
{
	return length ? ~libdeflate_crc32(~state, data, length) : state;
}

static uint32_t portable_copy(uint32_t state, void *to, const void *from, size_t length)
{
	if (length)
		memcpy(to, from, length);
	return portable_sum(state, to, length);
}

static uint32_t portable_icrc(const uint8_t *ip, size_t length, const void *next)
{
	const uint8_t *mask = icrc_mask_of(ip);
	uint8_t masked[ICRC_MASK_BYTES];
	size_t head = length < sizeof(masked) ? length : sizeof(masked);

	(void)next;
	for (size_t i = 0; i < head; i++)
		masked[i] = ip[i] | mask[i];
	return ~portable_sum(portable_sum(ICRC_START, masked, head), ip + head, length - head);
}

static size_t portable_seal(uint8_t *ip, size_t written, const void *payload, size_t payload_length)
{
	size_t end = written + payload_length;
	size_t padded = end + (-end & 3);

	if (payload_length)
		memcpy(ip + written, payload, payload_length);
	memset(ip + end, 0, 4);
	uint32_t icrc = htole32(portable_icrc(ip, padded, ip));
	memcpy(ip + padded, &icrc, sizeof(icrc));
	return padded + sizeof(icrc);
}

static size_t portable_seal_stream(uint8_t *ip, size_t written, const void *payload, size_t payload_length,
                                   bool past_cache)
{
	(void)past_cache;
	til_prefetch_following(payload, payload_length);
	return portable_seal(ip, written, payload, payload_length);
}

static const struct crc_kernels portable = {"libdeflate",  portable_sum,  portable_copy,
                                            portable_icrc, portable_seal, portable_seal_stream};
static struct crc_kernels chosen = {"libdeflate",  portable_sum,  portable_copy,
                                    portable_icrc, portable_seal, portable_seal_stream};

const struct crc_kernels *crc_kernels_supported(unsigned rank)
{
	const struct crc_kernels *supported[5];
	unsigned count = 0;

#ifdef __x86_64__
	__builtin_cpu_init();
	bool pclmul = __builtin_cpu_supports("pclmul") && __builtin_cpu_supports("sse4.1");
	bool avx2 = pclmul && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq");
	bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
	              __builtin_cpu_supports("bmi2");

	if (avx2 && avx512)
		supported[count++] = &crc_avx512_kernels;
	if (avx2)
		supported[count++] = &crc_avx2_kernels;
	if (pclmul && avx512)
		supported[count++] = &crc_avx512_pclmul_kernels;
	if (pclmul)
		supported[count++] = &crc_pclmul_kernels;
#endif
	supported[count++] = &portable;
	return rank < count ? supported[rank] : NULL;
}

/* Fill a pair that moves a lane by some distance, and give the low power for one byte more. */
static uint32_t fill_pair(uint64_t pair[2], uint32_t power)
{
	pair[0] = crc_times_x(power, 64);
	pair[1] = power;
	return crc_times_x(power, 8);
}

__attribute__((constructor)) static void choose_kernels(void)
{
	/* A reflected product of 64 by 32 bits comes out multiplied by x^33. */
	const uint32_t unmoved = crc_times_x(UINT32_C(1) << 31, -33);
	uint32_t power = unmoved;

	for (int bytes = 0; bytes <= 4 * CRC_WIDEST_VECTOR; bytes++)
		power = fill_pair(crc_multipliers.advance[bytes], power);
	for (int lane = 0; lane < CRC_WIDEST_VECTOR / 16; lane++) {
		power = crc_times_x(unmoved, 64 - 128 * (lane + 1));
		for (int bytes = 0; bytes < CRC_WIDEST_VECTOR + 4; bytes++)
			power = fill_pair(crc_multipliers.finish[bytes][lane], power);
	}
	chosen = *crc_kernels_supported(0);
}

uint32_t til_crc32(uint32_t state, const void *data, size_t length)
{
	return chosen.sum(state, data, length);
}

uint32_t til_crc32_copy(uint32_t state, void *to, const void *from, size_t length)
{
	return chosen.copy(state, to, from, length);
}

uint32_t til_icrc(const uint8_t *ip, size_t length)
{
	return chosen.icrc(ip, length, ip);
}

uint32_t til_icrc_fetching(const uint8_t *ip, size_t length, const void *next)
{
	return chosen.icrc(ip, length, next);
}

size_t til_icrc_seal(uint8_t *ip, size_t written, const void *payload, size_t payload_length)
{
	return chosen.seal(ip, written, payload, payload_length);
}

size_t til_icrc_seal_stream(uint8_t *ip, size_t written, const void *payload, size_t payload_length, bool past_cache)
{
	return chosen.seal_stream(ip, written, payload, payload_length, past_cache);
}

const char *til_crc_kernel_name(void)
{
	return chosen.name;
}

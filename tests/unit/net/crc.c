#include "wire/crc.h"

#include <criterion/criterion.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#define EACH_KERNEL(kernels) for (unsigned rank = 0; ((kernels) = crc_kernels_supported(rank)); rank++)
enum {
	ROOM = 4500,
	UNTOUCHED = 0xa5
};

static uint8_t source[ROOM], target[ROOM], expected[ROOM];
static const struct crc_kernels *kernels;

static void fill_source(void)
{
	for (uint32_t i = 0, x = 1; i < ROOM; i++, x = x * 1664525 + 1013904223)
		source[i] = (uint8_t)(x >> 24);
}

TestSuite(crc, .init = fill_source);

static uint32_t bit_by_bit(uint32_t state, const uint8_t *data, size_t length)
{
	for (size_t i = 0; i < length * 8; i++)
		state = state >> 1 ^ ((state ^ data[i / 8] >> i % 8) & 1 ? 0xedb88320 : 0);
	return state;
}

static uint32_t reference_icrc(const uint8_t *packet, size_t length)
{
	uint8_t input[8 + ROOM], *ip = input + 8, *udp = ip + (packet[0] >> 4 == 6 ? 40 : 20);

	memset(input, 0xff, 8);
	memcpy(ip, packet, length);
	if (ip[0] >> 4 == 6) {
		ip[0] |= 0x0f;
		ip[1] = ip[2] = ip[3] = ip[7] = 0xff;
	} else {
		ip[1] = ip[8] = ip[10] = ip[11] = 0xff;
	}
	udp[6] = udp[7] = udp[8 + 4] = 0xff;
	return ~bit_by_bit(UINT32_MAX, input, 8 + length);
}

/* Every length through two rounds of the widest loop, then those around the largest payload. */
static size_t next_length(size_t length)
{
	return length == 700 ? 4090 : length + 1;
}

Test(crc, every_kernel_sums_and_copies_any_length_at_any_alignment)
{
	for (size_t length = 0; length < 4100; length = next_length(length)) {
		const uint8_t *from = source + length * 7 % 64;
		uint32_t state = (uint32_t)length * 0x9e3779b9, sum = bit_by_bit(state, from, length);

		for (size_t offset = length % 5; offset < 64; offset += 5) {
			memset(expected, UNTOUCHED, ROOM);
			memcpy(expected + offset, from, length);
			EACH_KERNEL(kernels)
			{
				memset(target, UNTOUCHED, ROOM);
				if (kernels->copy(state, target + offset, from, length) != sum ||
				    memcmp(target, expected, ROOM) != 0 ||
				    kernels->sum(state, target + offset, length) != sum)
					cr_assert_fail("%s: %zu bytes to offset %zu", kernels->name, length, offset);
			}
		}
	}
}

static void check_sealing(uint8_t first_byte, size_t written, size_t length)
{
	static const char *const ways[] = {"", " in a stream", " past the cache"};
	const uint8_t *payload = length ? source + written : NULL;
	size_t padded = (written + length + 3) / 4 * 4;

	memset(expected, UNTOUCHED, ROOM);
	memcpy(expected, source, written + length);
	memset(expected + written + length, 0, padded - written - length);
	expected[0] = first_byte;

	uint32_t icrc = reference_icrc(expected, padded);

	for (size_t i = 0; i < 4; i++)
		expected[padded + i] = (uint8_t)(icrc >> 8 * i);
	EACH_KERNEL(kernels)
	{
		for (size_t way = 0; way < 3; way++) {
			memset(target, UNTOUCHED, ROOM);
			memcpy(target, expected, written);

			size_t sealed = way ? kernels->seal_stream(target, written, payload, length, way == 2)
			                    : kernels->seal(target, written, payload, length);

			if (sealed != padded + 4 || memcmp(target, expected, ROOM) != 0 ||
			    kernels->icrc(target, padded, NULL) != icrc)
				cr_assert_fail("%s: %zu bytes in place and %zu appended%s", kernels->name, written,
				               length, ways[way]);
		}
	}
}

Test(crc, every_kernel_pads_seals_and_checks_packets_of_both_ip_versions)
{
	static const size_t after_bth[] = {0, 4, 8, 16, 20, 28, 101};

	for (size_t length = 0; length < 4100; length = next_length(length)) {
		for (size_t i = 0; i < sizeof(after_bth) / sizeof(*after_bth); i++) {
			check_sealing(0x45, 40 + after_bth[i], length);
			check_sealing(0x61, 60 + after_bth[i], length);
		}
	}
}

Test(crc, packets_from_linux_and_from_a_connectx_check_out)
{
	static const char *const packets[] = {
	        "450000304eab4000401167fac000020bc000020cf02a12b7001c00001100ffff0000001100fbfab41f0000010c483177",
	        ("60000000001c1140fe80000000000000505400fffe000012fe80000000000000505400fffe000011"
	         "c54012b7001c00000410ffff0000002a803f0ab17b7b7b00db08d9eb"),
	        ("45c2003c718c4000401191610a0011010a001201000012b7002800008100ffff4000011800000000"
	         "0000000000000000000000000000000082fd002a"),
	};

	for (size_t i = 0; i < sizeof(packets) / sizeof(*packets); i++) {
		size_t length = strlen(packets[i]) / 2;

		for (size_t at = 0; at < length; at++)
			expected[at] =
			        (uint8_t)strtoul((char[]){packets[i][2 * at], packets[i][2 * at + 1], 0}, NULL, 16);
		memcpy(target, expected, length - 4);
		cr_assert_eq(til_icrc_seal(target, length - 4, NULL, 0), length);
		cr_expect_arr_eq(target, expected, length, "packet %zu", i);
	}
}

static void *scribble(void *stop)
{
	for (uint8_t value = 0; !atomic_load((atomic_bool *)stop); value++)
		memset(source, value, 512);
	return NULL;
}

Test(crc, the_sum_is_of_the_bytes_stored_while_the_source_changes)
{
	atomic_bool stop = false;
	pthread_t thread;
	unsigned wrong = 0;

	cr_assert_eq(pthread_create(&thread, NULL, scribble, &stop), 0);
	EACH_KERNEL(kernels)
	{
		for (size_t round = 0; round < 50000; round++) {
			uint32_t sum = kernels->copy(1, target + round % 64, source, round % 512);

			wrong += sum != kernels->sum(1, target + round % 64, round % 512);
		}
	}
	atomic_store(&stop, true);
	pthread_join(thread, NULL);
	cr_expect_eq(wrong, 0, "%u copies differ from what was summed", wrong);
}

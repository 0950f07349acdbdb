/* Going between an IPv4 ID and what it does to the ICRC, against ICRCs computed in full. Run it among the captures. */
#include "wire/ip_id.h"
#include "wire/packet.h"
#include <criterion/criterion.h>
#include <pcap.h>
#include <tillite/crc.h>
#include <tillite/stack.h>

enum {
	SHORTEST = sizeof(struct til_ipv4) + sizeof(struct til_udp) + sizeof(struct til_bth),
	LONGEST = (TIL_MAX_FRAME - sizeof(struct til_ethernet) - TIL_ICRC_SIZE) / 4 * 4,
};

static uint8_t packet[TIL_MAX_FRAME];

static void fill_packet(void)
{
	for (size_t at = 0; at < sizeof(packet); at++)
		packet[at] = (uint8_t)(at * 131 + at / 251);
	packet[0] = 0x45;
}

TestSuite(ip_id, .init = fill_packet);

static uint32_t icrc_with(uint32_t length, uint16_t id, bool dont_fragment)
{
	memcpy(packet + 4, (uint8_t[]){(uint8_t)(id >> 8), (uint8_t)id, dont_fragment ? 0x40 : 0, 0}, 4);
	return til_icrc(packet, length);
}

Test(ip_id, a_sender_gets_the_icrc_of_each_packet_of_a_batch_at_every_length)
{
	struct ip_id_cache cache = {0};
	unsigned wrong = 0;

	for (uint32_t length = SHORTEST; length <= LONGEST; length += 4) {
		uint32_t base = icrc_with(length, 0, true);

		for (unsigned id = 0; id < 2 * IP_ID_CACHED; id++)
			wrong += (base ^ ip_id_difference(&cache, length, (uint16_t)id)) !=
			         icrc_with(length, (uint16_t)id, true);
	}
	cr_expect_eq(wrong, 0);
}

Test(ip_id, a_receiver_finds_every_id_with_or_without_dont_fragment)
{
	const uint32_t lengths[] = {SHORTEST, SHORTEST + 1024, LONGEST};
	unsigned wrong = 0;

	for (size_t i = 0; i < sizeof(lengths) / sizeof(*lengths); i++) {
		uint32_t base = icrc_with(lengths[i], 0, true);

		for (int id = 0; id <= UINT16_MAX; id++)
			wrong += ip_id_solve(lengths[i], base ^ icrc_with(lengths[i], (uint16_t)id, id % 3)) != id;
	}
	cr_expect_eq(wrong, 0);
}

Test(ip_id, the_ids_that_linux_chose_are_found_from_its_icrcs)
{
	char error[PCAP_ERRBUF_SIZE];
	pcap_t *capture = pcap_open_offline("all-ops.pcap", error);
	struct pcap_pkthdr *header;
	const uint8_t *frame;
	unsigned not_zero = 0;

	cr_assert(capture, "%s", error);
	while (pcap_next_ex(capture, &header, &frame) == 1) {
		const uint8_t *ip = frame + sizeof(struct til_ethernet);

		if (be16toh(((const struct til_ethernet *)frame)->type) != TIL_ETHERTYPE_IPV4 || ip[9] != 17)
			continue;

		uint32_t length = (uint32_t)(ip[2] << 8 | ip[3]) - TIL_ICRC_SIZE;
		int id = ip[4] << 8 | ip[5];

		memcpy(packet, ip, length);
		cr_assert_eq(ip_id_solve(length, le32toh(til_load32(ip + length)) ^ icrc_with(length, 0, true)), id);
		not_zero += id != 0;
	}
	pcap_close(capture);
	cr_expect_gt(not_zero, 10);
}

/* The ID and Don't Fragment use up 17 of the ICRC's 32 bits, so one damaged packet in 32,768 passes for intact. */
Test(ip_id, a_damaged_packet_is_refused_as_often_as_fifteen_bits_allow)
{
	const uint32_t length = LONGEST, base = icrc_with(length, 0, true), tries = 1 << 20;
	unsigned passed = 0;

	icrc_with(length, 0x1234, true);
	for (uint32_t bit = 8 * SHORTEST; bit < 8 * length; bit++) {
		packet[bit / 8] ^= 1 << bit % 8;
		passed += ip_id_solve(length, base ^ til_icrc(packet, length)) >= 0;
		packet[bit / 8] ^= 1 << bit % 8;
	}
	cr_expect_leq(passed, 2, "of the 33,000 single wrong bits, only two look like another ID");
	passed = 0;
	for (uint32_t i = 1; i <= tries; i++)
		passed += ip_id_solve(length, i * 0x9e3779b1) >= 0;
	cr_expect(passed > tries >> 16 && passed < tries >> 14, "%u of %u passed", passed, tries);
}

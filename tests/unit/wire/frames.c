/* The parser against what Linux Soft-RoCE sent, and the builder against the parser. Run it among the captures. */
#include "wire/build.h"
#include "wire/packet.h"
#include <criterion/criterion.h>
#include <glob.h>
#include <pcap.h>

static enum til_verdict parse(const uint8_t *ip, size_t size, struct til_packet *packet)
{
	struct til_address self = {.udp_port = TIL_ROCE_UDP_PORT};

	if (ip[0] >> 4 == 6) {
		memcpy(self.ip, ip + offsetof(struct til_ipv6, destination), 16);
		return til_parse_ipv6(ip, size, &self, packet);
	}
	memcpy(self.ip + 12, ip + offsetof(struct til_ipv4, destination), 4);
	return til_parse_ipv4(ip, size, &self, packet);
}

static bool has_right_icrc(const struct til_packet *packet)
{
	return til_icrc(packet->ip, packet->icrc_at) == le32toh(til_load32(packet->ip + packet->icrc_at));
}

static void parse_capture(const char *path, unsigned counts[256])
{
	char error[PCAP_ERRBUF_SIZE];
	pcap_t *capture = pcap_open_offline(path, error);
	struct pcap_pkthdr *header;
	const uint8_t *frame;

	cr_assert(capture, "%s", error);
	while (pcap_next_ex(capture, &header, &frame) == 1) {
		struct til_packet packet = {0};

		if (be16toh(((const struct til_ethernet *)frame)->type) == TIL_ETHERTYPE_ARP)
			continue;
		enum til_verdict verdict = parse(frame + 14, header->caplen - 14, &packet);

		if (verdict == TIL_NOT_ROCE)
			continue;
		cr_assert(verdict == TIL_PARSED && has_right_icrc(&packet), "%s: verdict %d", path, verdict);
		if (!(packet.traits & TIL_IS_LAST))
			cr_expect(packet.length >= 256 && !(packet.length & (packet.length - 1)), "%s: no path MTU",
			          path);
		counts[packet.opcode]++;
	}
	pcap_close(capture);
}

Test(parser, takes_every_frame_that_linux_sent)
{
	unsigned counts[256] = {0};
	glob_t captures;

	cr_assert_eq(glob("*.pcap", 0, NULL, &captures), 0, "there are no captures in this folder");
	for (size_t i = 0; i < captures.gl_pathc; i++)
		parse_capture(captures.gl_pathv[i], counts);
	globfree(&captures);
	for (unsigned opcode = 0; opcode <= TIL_OP_FETCH_ADD; opcode++)
		cr_expect(counts[opcode], "opcode %#x never came", opcode);
	cr_expect(counts[TIL_OP_UD_SEND]);
}

static size_t from_hex(const char *text, uint8_t *bytes)
{
	size_t size = 0;

	for (; text[2 * size]; size++)
		bytes[size] = (uint8_t)strtoul((char[]){text[2 * size], text[2 * size + 1], '\0'}, NULL, 16);
	return size;
}

Test(parser, finds_the_fields_of_a_write_with_immediate_and_refuses_every_truncation)
{
	uint8_t ip[128];
	size_t size = from_hex("450000441e58400040119839c000020cc000020bc22812b7003000000b10ffff0000001780000005"
	                       "000055a1826ef00000000ae500000003112233440001020045469f73",
	                       ip);
	struct til_packet packet;

	cr_assert_eq(parse(ip, size + 2, &packet), TIL_PARSED, "Ethernet's padding is no part of the packet");
	cr_expect(packet.qp_num == 0x17 && packet.psn == 5 && packet.ack_requested && packet.length == 3);
	cr_expect_eq(be32toh(((const struct til_reth *)packet.extension)->rkey), 0xae5);
	cr_expect_eq(til_packet_imm(&packet), htobe32(0x11223344));
	cr_expect_arr_eq(packet.payload, "\0\1\2", 3);
	while (size--)
		cr_expect_eq(parse(ip, size, &packet), TIL_TRUNCATED);
}

Test(parser, takes_a_cnp_from_a_connectx)
{
	uint8_t ip[128];
	size_t size = from_hex("45c2003c718c4000401191610a0011010a001201000012b7002800008100ffff4000011800000000"
	                       "0000000000000000000000000000000082fd002a",
	                       ip);
	struct til_packet packet;

	cr_assert_eq(parse(ip, size, &packet), TIL_PARSED);
	cr_expect(packet.traits == TIL_IS_CNP && packet.qp_num == 0x118 && has_right_icrc(&packet));
}

Test(builder, makes_the_very_bytes_of_a_send_that_linux_made)
{
	struct til_address source, destination;
	uint8_t expected[128], bytes[TIL_MAX_FRAME], mac[6] = {0};
	size_t size = from_hex("60000000001c1140fe80000000000000505400fffe000012fe80000000000000505400fffe000011"
	                       "c54012b7001c00000410ffff0000002a803f0ab17b7b7b00db08d9eb",
	                       expected);
	struct til_frame frame = {.data = bytes};
	struct til_template headers;

	til_address_parse("fe80::5054:ff:fe00:12", &source);
	til_address_parse("fe80::5054:ff:fe00:11", &destination);
	til_template_init(&headers, &(struct til_flow){mac, mac, &source, &destination, 0x2a, .source_port = 0xc540});
	til_frame_fill(&headers, &frame, til_frame_begin(&headers, &frame, TIL_OP_SEND_ONLY, 0, 0x803f0ab1, 3), "{{{",
	               3);
	cr_assert_eq(frame.length, 14 + size);
	cr_expect_arr_eq(bytes + 14, expected, size);
}

Test(builder, gets_lengths_and_checksums_right_for_every_payload_size)
{
	static uint8_t payload[TIL_MAX_PATH_MTU] = {1, 2, 3}, bytes[TIL_MAX_FRAME], mac[6];
	struct til_frame frame = {.data = bytes};
	struct til_template headers;
	struct til_address address;
	unsigned wrong = 0;

	til_address_parse("255.255.189.0", &address);
	til_template_init(&headers,
	                  &(struct til_flow){mac, mac, &address, &address, 2, .vlan = 5, .traffic_class = 106});
	for (uint32_t size = 0; size <= TIL_MAX_PATH_MTU; size++) {
		struct til_packet packet;

		til_frame_fill(&headers, &frame, til_frame_begin(&headers, &frame, TIL_OP_SEND_ONLY, 0, 0, size),
		               payload, size);
		wrong += parse(bytes + 18, frame.length - 18u, &packet) != TIL_PARSED || !has_right_icrc(&packet) ||
		         packet.length != size || memcmp(packet.payload, payload, size) != 0;
	}
	cr_expect_eq(wrong, 0);
	cr_expect_arr_eq(bytes + 12, "\x81\x00\x60\x05", 4, "DSCP 26 is priority 3");
}

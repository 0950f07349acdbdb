/* Parsing a received frame. The frame is only read, and every length in it is checked before use. */
#ifndef TIL_WIRE_PACKET_H
#define TIL_WIRE_PACKET_H

#include "wire/headers.h"
#include <tillite/address.h>

enum til_trait {
	TIL_IS_SEND = 1 << 0,
	TIL_IS_WRITE = 1 << 1,
	TIL_IS_READ = 1 << 2,
	TIL_IS_ATOMIC = 1 << 3,
	TIL_IS_RESPONSE = 1 << 4,
	TIL_IS_DATAGRAM = 1 << 5,
	TIL_IS_CNP = 1 << 6,
	TIL_IS_UNSUPPORTED = 1 << 7, /* An RC request that draws a NAK. */
	TIL_IS_FIRST = 1 << 8,
	TIL_IS_LAST = 1 << 9,
	TIL_HAS_IMM = 1 << 10,
	TIL_HAS_AETH = 1 << 11,
	TIL_IS_REQUEST = TIL_IS_SEND | TIL_IS_WRITE | TIL_IS_READ | TIL_IS_ATOMIC | TIL_IS_UNSUPPORTED,
};

struct til_opcode_info {
	uint16_t traits; /* None for an opcode of another service. */
	uint16_t extension_size;
};

extern const struct til_opcode_info til_opcodes[256] __attribute__((visibility("hidden")));

#define TIL_MAX_EXTENSION_SIZE sizeof(struct til_atomic_eth)

struct til_packet {
	const uint8_t *ip;
	const uint8_t *extension; /* The headers after the BTH. Immediate data comes last, just before the payload. */
	const uint8_t *payload;
	uint32_t length;  /* Of the payload, without its padding. */
	uint32_t icrc_at; /* From @ip. */
	uint32_t psn;
	uint32_t qp_num;
	uint16_t traits;
	uint8_t opcode;
	bool ack_requested;
	bool congested;
};

static inline bool til_packet_is_solicited(const struct til_packet *packet)
{
	return ((const struct til_bth *)(packet->extension - sizeof(struct til_bth)))->flags & TIL_BTH_SOLICITED;
}

enum til_verdict {
	TIL_PARSED,
	TIL_NOT_ROCE,
	TIL_TRUNCATED,
	TIL_WRONG_ADDRESS,
	TIL_BAD_IP_HEADER,
	TIL_BAD_LENGTH,
	TIL_BAD_VERSION,
	TIL_BAD_PKEY,
	TIL_BAD_OPCODE,
};

/* The one's-complement sum of an IPv4 header without options, in the byte order of the wire. */
static inline uint16_t til_ipv4_sum(const uint8_t *ip)
{
	uint64_t sum = (uint64_t)til_load32(ip) + til_load32(ip + 4) + til_load32(ip + 8) + til_load32(ip + 12) +
	               til_load32(ip + 16);

	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return (uint16_t)(sum + (sum >> 16));
}

/* Parse from the UDP header on. @size is the IP packet's length, already checked against the frame's. */
static inline enum til_verdict til_parse_transport(const uint8_t *ip, size_t ip_header_size, size_t size,
                                                   struct til_packet *packet)
{
	const struct til_udp *udp = (const void *)(ip + ip_header_size);
	const struct til_bth *bth = (const void *)(udp + 1);
	size_t overhead = ip_header_size + sizeof(*udp) + sizeof(*bth) + TIL_ICRC_SIZE;

	if (size < overhead || size % 4 || be16toh(udp->length) != size - ip_header_size)
		return TIL_BAD_LENGTH;
	if (bth->flags & TIL_BTH_VERSION_MASK)
		return TIL_BAD_VERSION;
	if ((bth->pkey | htobe16(0x8000)) != TIL_DEFAULT_PKEY)
		return TIL_BAD_PKEY;

	struct til_opcode_info info = til_opcodes[bth->opcode];
	size_t length = size - overhead - info.extension_size - (bth->flags >> TIL_BTH_PAD_SHIFT & 3);

	if (!info.traits)
		return TIL_BAD_OPCODE;
	if (length > TIL_MAX_PATH_MTU) /* Also when the subtraction wrapped. */
		return TIL_BAD_LENGTH;
	packet->ip = ip;
	packet->extension = (const uint8_t *)(bth + 1);
	packet->payload = packet->extension + info.extension_size;
	packet->length = (uint32_t)length;
	packet->icrc_at = (uint32_t)size - TIL_ICRC_SIZE;
	packet->psn = be32toh(bth->psn) & TIL_24_BITS;
	packet->qp_num = be32toh(bth->qp_num) & TIL_24_BITS;
	packet->traits = info.traits;
	packet->opcode = bth->opcode;
	packet->ack_requested = bth->psn & htobe32(TIL_BTH_ACK_REQUEST);
	return TIL_PARSED;
}

/* Parse the @available bytes at @ip as a RoCEv2 packet for @self, checking everything but the ICRC. */
static inline enum til_verdict til_parse_ipv4(const uint8_t *ip, size_t available, const struct til_address *self,
                                              struct til_packet *packet)
{
	const struct til_ipv4 *header = (const void *)ip;
	const struct til_udp *udp = (const void *)(header + 1);

	if (available < sizeof(*header) + sizeof(*udp))
		return TIL_TRUNCATED;
	if (header->protocol != TIL_IP_PROTOCOL_UDP)
		return TIL_NOT_ROCE;
	if (header->version_and_length != 0x45 || header->fragment & htobe16(0x3fff) || til_ipv4_sum(ip) != 0xffff)
		return TIL_BAD_IP_HEADER;
	if (be16toh(udp->destination_port) != self->udp_port)
		return TIL_NOT_ROCE;
	if (memcmp(header->destination, self->ip + 12, 4) != 0)
		return TIL_WRONG_ADDRESS;
	if (be16toh(header->total_length) > available)
		return TIL_TRUNCATED;
	packet->congested = (header->traffic_class & TIL_ECN_MARKED) == TIL_ECN_MARKED;
	return til_parse_transport(ip, sizeof(*header), be16toh(header->total_length), packet);
}

enum til_verdict til_parse_ipv6(const uint8_t *ip, size_t available, const struct til_address *self,
                                struct til_packet *packet);

/* The sender's IP address, as a GID. */
void til_packet_source(const struct til_packet *packet, uint8_t ip[16]);

/* The immediate data, with its bytes in wire order; zero if there is none. */
static inline uint32_t til_packet_imm(const struct til_packet *packet)
{
	return packet->traits & TIL_HAS_IMM ? til_load32(packet->payload - 4) : 0;
}

#endif

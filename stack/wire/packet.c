#include "wire/packet.h"

enum {
	ONLY = TIL_IS_FIRST | TIL_IS_LAST,
	RETH = sizeof(struct til_reth),
	DETH = sizeof(struct til_deth),
	ATOMIC_ETH = sizeof(struct til_atomic_eth),
	ATOMIC_ACK_ETH = 8,
	AETH = 4,
	IMM = 4,
	IETH = 4,
};

const struct til_opcode_info til_opcodes[256] = {
        [TIL_OP_SEND_FIRST] = {TIL_IS_SEND | TIL_IS_FIRST, 0},
        [TIL_OP_SEND_MIDDLE] = {TIL_IS_SEND, 0},
        [TIL_OP_SEND_LAST] = {TIL_IS_SEND | TIL_IS_LAST, 0},
        [TIL_OP_SEND_LAST_IMM] = {TIL_IS_SEND | TIL_IS_LAST | TIL_HAS_IMM, IMM},
        [TIL_OP_SEND_ONLY] = {TIL_IS_SEND | ONLY, 0},
        [TIL_OP_SEND_ONLY_IMM] = {TIL_IS_SEND | ONLY | TIL_HAS_IMM, IMM},
        [TIL_OP_WRITE_FIRST] = {TIL_IS_WRITE | TIL_IS_FIRST, RETH},
        [TIL_OP_WRITE_MIDDLE] = {TIL_IS_WRITE, 0},
        [TIL_OP_WRITE_LAST] = {TIL_IS_WRITE | TIL_IS_LAST, 0},
        [TIL_OP_WRITE_LAST_IMM] = {TIL_IS_WRITE | TIL_IS_LAST | TIL_HAS_IMM, IMM},
        [TIL_OP_WRITE_ONLY] = {TIL_IS_WRITE | ONLY, RETH},
        [TIL_OP_WRITE_ONLY_IMM] = {TIL_IS_WRITE | ONLY | TIL_HAS_IMM, RETH + IMM},
        [TIL_OP_READ_REQUEST] = {TIL_IS_READ | ONLY, RETH},
        [TIL_OP_READ_FIRST] = {TIL_IS_RESPONSE | TIL_IS_FIRST | TIL_HAS_AETH, AETH},
        [TIL_OP_READ_MIDDLE] = {TIL_IS_RESPONSE, 0},
        [TIL_OP_READ_LAST] = {TIL_IS_RESPONSE | TIL_IS_LAST | TIL_HAS_AETH, AETH},
        [TIL_OP_READ_ONLY] = {TIL_IS_RESPONSE | ONLY | TIL_HAS_AETH, AETH},
        [TIL_OP_ACK] = {TIL_IS_RESPONSE | ONLY | TIL_HAS_AETH, AETH},
        [TIL_OP_ATOMIC_ACK] = {TIL_IS_RESPONSE | ONLY | TIL_HAS_AETH, AETH + ATOMIC_ACK_ETH},
        [TIL_OP_COMPARE_SWAP] = {TIL_IS_ATOMIC | ONLY, ATOMIC_ETH},
        [TIL_OP_FETCH_ADD] = {TIL_IS_ATOMIC | ONLY, ATOMIC_ETH},
        [0x15] = {TIL_IS_UNSUPPORTED, 0},
        [TIL_OP_SEND_LAST_INVALIDATE] = {TIL_IS_UNSUPPORTED, IETH},
        [TIL_OP_SEND_ONLY_INVALIDATE] = {TIL_IS_UNSUPPORTED, IETH},
        [0x18 ... 0x1f] = {TIL_IS_UNSUPPORTED, 0},
        [TIL_OP_UD_SEND] = {TIL_IS_DATAGRAM | ONLY, DETH},
        [TIL_OP_UD_SEND_IMM] = {TIL_IS_DATAGRAM | ONLY | TIL_HAS_IMM, DETH + IMM},
        [TIL_OP_CNP] = {TIL_IS_CNP, 0},
};

enum til_verdict til_parse_ipv6(const uint8_t *ip, size_t available, const struct til_address *self,
                                struct til_packet *packet)
{
	const struct til_ipv6 *header = (const void *)ip;
	const struct til_udp *udp = (const void *)(header + 1);

	if (available < sizeof(*header) + sizeof(*udp))
		return TIL_TRUNCATED;
	if (header->protocol != TIL_IP_PROTOCOL_UDP || be16toh(udp->destination_port) != self->udp_port)
		return TIL_NOT_ROCE;
	if (ip[0] >> 4 != 6)
		return TIL_BAD_IP_HEADER;
	if (memcmp(header->destination, self->ip, 16) != 0)
		return TIL_WRONG_ADDRESS;

	size_t size = sizeof(*header) + be16toh(header->payload_length);

	if (size > available)
		return TIL_TRUNCATED;
	packet->congested = (ip[1] >> 4 & TIL_ECN_MARKED) == TIL_ECN_MARKED;
	return til_parse_transport(ip, sizeof(*header), size, packet);
}

void til_packet_source(const struct til_packet *packet, uint8_t ip[16])
{
	if (packet->ip[0] >> 4 == 6) {
		memcpy(ip, packet->ip + offsetof(struct til_ipv6, source), 16);
		return;
	}
	memset(ip, 0, 10);
	memset(ip + 10, 0xff, 2);
	memcpy(ip + 12, packet->ip + offsetof(struct til_ipv4, source), 4);
}

/* The layouts of the headers in a RoCEv2 frame. Members are big-endian, and a header may lie at any address. */
#ifndef TIL_WIRE_HEADERS_H
#define TIL_WIRE_HEADERS_H

#include <endian.h>
#include <stdint.h>
#include <string.h>

#define TIL_WIRE __attribute__((packed, may_alias))

enum {
	TIL_ETHERTYPE_IPV4 = 0x0800,
	TIL_ETHERTYPE_ARP = 0x0806,
	TIL_ETHERTYPE_VLAN = 0x8100,
	TIL_ETHERTYPE_IPV6 = 0x86dd,
	TIL_IP_PROTOCOL_UDP = 17,
	TIL_IPV4_DONT_FRAGMENT = 0x4000,
	TIL_HOP_LIMIT = 64,
	TIL_ECN_CAPABLE = 2,
	TIL_ECN_MARKED = 3,
	TIL_CNP_DSCP = 48,
	TIL_CNP_PAYLOAD_SIZE = 16,
	TIL_ICRC_SIZE = 4,
	TIL_GRH_SIZE = 40,
	TIL_MAD_SIZE = 256,
	TIL_CM_QPN = 1,
	TIL_DEFAULT_PKEY = 0xffff,
	TIL_MIN_PATH_MTU = 256,
	TIL_MAX_PATH_MTU = 4096,
};

#define TIL_CM_QKEY 0x80010000u
#define TIL_24_BITS 0xffffffu

struct til_ethernet {
	uint8_t destination[6];
	uint8_t source[6];
	uint16_t type;
} TIL_WIRE;

/* Follows an Ethernet header of type TIL_ETHERTYPE_VLAN. */
struct til_vlan {
	uint16_t tag;
	uint16_t type;
} TIL_WIRE;

struct til_ipv4 {
	uint8_t version_and_length;
	uint8_t traffic_class;
	uint16_t total_length;
	uint16_t id;
	uint16_t fragment;
	uint8_t hop_limit;
	uint8_t protocol;
	uint16_t checksum;
	uint8_t source[4];
	uint8_t destination[4];
} TIL_WIRE;

struct til_ipv6 {
	uint32_t version_class_flow;
	uint16_t payload_length;
	uint8_t protocol;
	uint8_t hop_limit;
	uint8_t source[16];
	uint8_t destination[16];
} TIL_WIRE;

struct til_udp {
	uint16_t source_port;
	uint16_t destination_port;
	uint16_t length;
	uint16_t checksum;
} TIL_WIRE;

struct til_bth {
	uint8_t opcode;
	uint8_t flags;
	uint16_t pkey;
	uint32_t qp_num; /* The low 24 bits. The top byte holds the congestion bits. */
	uint32_t psn;    /* The low 24 bits. The top bit is TIL_BTH_ACK_REQUEST. */
} TIL_WIRE;

#define TIL_BTH_SOLICITED 0x80u
#define TIL_BTH_PAD_SHIFT 4
#define TIL_BTH_VERSION_MASK 0x0fu
#define TIL_BTH_BECN 0x40000000u
#define TIL_BTH_ACK_REQUEST 0x80000000u

struct til_reth {
	uint64_t address;
	uint32_t rkey;
	uint32_t length;
} TIL_WIRE;

struct til_atomic_eth {
	uint64_t address;
	uint32_t rkey;
	uint64_t swap_or_add;
	uint64_t compare;
} TIL_WIRE;

struct til_deth {
	uint32_t qkey;
	uint32_t source_qp_num;
} TIL_WIRE;

/* The top byte of an AETH, above the message sequence number. */
enum til_syndrome {
	TIL_SYNDROME_TIMELY_ACK = 0x00, /* With selective repeat: a round-trip sample, with the incast degree. */
	TIL_SYNDROME_ACK = 0x1f,        /* With credits "not counted". */
	TIL_SYNDROME_RNR = 0x20,        /* The low five bits are the RNR timer's code. */
	TIL_SYNDROME_SEQUENCE = 0x60,
	TIL_SYNDROME_INVALID_REQUEST = 0x61,
	TIL_SYNDROME_REMOTE_ACCESS = 0x62,
	TIL_SYNDROME_REMOTE_OPERATION = 0x63,
};

enum til_opcode {
	TIL_OP_SEND_FIRST = 0x00,
	TIL_OP_SEND_MIDDLE,
	TIL_OP_SEND_LAST,
	TIL_OP_SEND_LAST_IMM,
	TIL_OP_SEND_ONLY,
	TIL_OP_SEND_ONLY_IMM,
	TIL_OP_WRITE_FIRST,
	TIL_OP_WRITE_MIDDLE,
	TIL_OP_WRITE_LAST,
	TIL_OP_WRITE_LAST_IMM,
	TIL_OP_WRITE_ONLY,
	TIL_OP_WRITE_ONLY_IMM,
	TIL_OP_READ_REQUEST,
	TIL_OP_READ_FIRST,
	TIL_OP_READ_MIDDLE,
	TIL_OP_READ_LAST,
	TIL_OP_READ_ONLY,
	TIL_OP_ACK,
	TIL_OP_ATOMIC_ACK,
	TIL_OP_COMPARE_SWAP,
	TIL_OP_FETCH_ADD,
	TIL_OP_SEND_LAST_INVALIDATE = 0x16,
	TIL_OP_SEND_ONLY_INVALIDATE,
	TIL_OP_UD_SEND = 0x64,
	TIL_OP_UD_SEND_IMM,
	TIL_OP_CNP = 0x81,
};

static inline uint32_t til_load32(const void *at)
{
	uint32_t value;

	memcpy(&value, at, sizeof(value));
	return value;
}

static inline uint64_t til_load64(const void *at)
{
	uint64_t value;

	memcpy(&value, at, sizeof(value));
	return value;
}

static inline void til_store32(void *at, uint32_t value)
{
	memcpy(at, &value, sizeof(value));
}

static inline void til_store64(void *at, uint64_t value)
{
	memcpy(at, &value, sizeof(value));
}

#endif

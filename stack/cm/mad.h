/* The layouts of the connection manager's messages. Members are big-endian; docs/network.md specifies the tag. */
#ifndef TIL_CM_MAD_H
#define TIL_CM_MAD_H

#include "wire/headers.h"
#include <tillite/cm.h>

enum {
	MAD_BASE_VERSION = 1,
	MAD_CLASS_CM = 7,
	MAD_CLASS_VERSION = 2,
	MAD_METHOD_SEND = 3,
	CM_PERMISSIVE_LID = 0xffff,
	CM_TAG_MAGIC = 0x74696c, /* "til" */
	CM_TAG_MTU_FIXED = 1,
	CM_TAG_UNBATCHED = 0x80, /* Among the extensions: the sender of the tag cannot take merged datagrams. */
	CM_TAG_KEEPALIVE = 0x40, /* Likewise: the sender's connection is bare, and it sends keep-alive messages. */
};

enum cm_attribute {
	CM_REQ = 0x10,
	CM_MRA,
	CM_REJ,
	CM_REP,
	CM_RTU,
	CM_DREQ,
	CM_DREP,
	CM_SIDR_REQ,
	CM_SIDR_REP,
	CM_KEEPALIVE = 0xff01, /* These two are tillite's own, and have no content. */
	CM_KEEPALIVE_REPLY,
};

/* Which message an MRA or a REJ is about. */
enum cm_subject {
	CM_ABOUT_REQ,
	CM_ABOUT_REP,
	CM_ABOUT_OTHER,
};

/* The first half of tillite's tag lies in a Q_Key field, which RC does not use... */
struct cm_tag_key {
	uint8_t magic[3];
	uint8_t extensions;
} TIL_WIRE;

/* ...and the second in an end-to-end context number, which only reliable datagrams use. */
struct cm_tag_context {
	uint16_t udp_port;
	uint8_t mtu; /* REQ: CM_TAG_MTU_FIXED or 0. REP: the code of the agreed path MTU. */
} TIL_WIRE;

/* With "no listener", from a process that shares its address: the UDP port of the one that has the service, or 0. */
struct cm_referral {
	uint8_t magic[3];
	uint16_t udp_port;
	uint8_t unused[67];
} TIL_WIRE;

struct cm_ip_header {
	uint8_t version;
	uint8_t ip_version; /* In the high half. */
	uint16_t source_port;
	uint8_t source[16]; /* IPv4 follows twelve zeros. */
	uint8_t destination[16];
} TIL_WIRE;

struct cm_req {
	uint64_t service_id;
	uint64_t guid;
	uint32_t reserved;
	struct cm_tag_key tag_key;
	uint8_t qp_num[3];
	uint8_t responder_resources;
	struct cm_tag_context tag_context;
	uint8_t initiator_depth;
	uint8_t remote_context[3];
	uint8_t remote_timeout5_transport2_flow1;
	uint8_t psn[3];
	uint8_t local_timeout5_retries3;
	uint16_t pkey;
	uint8_t mtu4_rdc1_rnr_retries3;
	uint8_t cm_retries4_srq1_extended3;
	uint16_t local_lid;
	uint16_t remote_lid;
	uint8_t local_gid[16];
	uint8_t remote_gid[16];
	uint32_t flow_label20_rate12;
	uint8_t traffic_class;
	uint8_t hop_limit;
	uint8_t service_level4;
	uint8_t ack_timeout5;
	uint8_t alternate_path[44];
	struct cm_ip_header ip;
	uint8_t private_data[TIL_CM_REQUEST_DATA_MAX];
} TIL_WIRE;

struct cm_rep {
	struct cm_tag_key tag_key;
	uint8_t qp_num[3];
	uint8_t vendor_high;
	struct cm_tag_context tag_context;
	uint8_t vendor_middle;
	uint8_t psn[3];
	uint8_t vendor_low;
	uint8_t responder_resources;
	uint8_t initiator_depth;
	uint8_t ack_delay5_failover2_flow1;
	uint8_t rnr_retries3_srq1;
	uint64_t guid;
	uint8_t private_data[TIL_CM_ACCEPT_DATA_MAX];
} TIL_WIRE;

struct cm_rej {
	uint8_t subject2;
	uint8_t information_length7;
	uint16_t reason;
	union {
		uint8_t information[72];
		struct cm_referral referral;
	};
	uint8_t private_data[TIL_CM_REJECT_DATA_MAX];
} TIL_WIRE;

struct cm_mra {
	uint8_t subject2;
	uint8_t service_timeout5;
} TIL_WIRE;

struct cm_dreq {
	uint8_t remote_qp_num[3];
	uint8_t reserved;
	/* The private data, which rdma_cm gives to no program. */
	struct cm_tag_key tag_key;
	struct cm_tag_context tag_context;
	char failure[213]; /* Empty when the end is orderly. */
} TIL_WIRE;

struct cm_sidr_req {
	uint64_t service_id;
	struct cm_ip_header ip;
	uint8_t private_data[TIL_CM_LOOKUP_DATA_MAX];
} TIL_WIRE;

struct cm_sidr_rep {
	uint8_t qp_num[3];
	uint8_t vendor_low;
	uint64_t service_id;
	uint32_t qkey;
	struct cm_referral referral;
	uint8_t private_data[TIL_CM_LOOKUP_REPLY_DATA_MAX];
} TIL_WIRE;

struct cm_mad {
	uint8_t base_version;
	uint8_t management_class;
	uint8_t class_version;
	uint8_t method;
	uint32_t status;
	uint64_t transaction;
	uint16_t attribute;
	uint16_t reserved;
	uint32_t modifier;
	uint32_t sender_id;
	uint32_t receiver_id; /* Reserved in a REQ. */
	union {
		struct cm_req req;
		struct cm_rep rep;
		struct cm_rej rej;
		struct cm_mra mra;
		struct cm_dreq dreq;
		struct cm_sidr_req sidr_req;
		struct cm_sidr_rep sidr_rep;
	};
} TIL_WIRE;

_Static_assert(sizeof(struct cm_mad) == TIL_MAD_SIZE, "a MAD has a fixed size");
_Static_assert(sizeof(struct cm_req) == 224 && sizeof(struct cm_rep) == 224 && sizeof(struct cm_rej) == 224 &&
                       sizeof(struct cm_dreq) == 224 && sizeof(struct cm_sidr_req) == 224 &&
                       sizeof(struct cm_sidr_rep) == 224,
               "private data fills a message");

static inline uint32_t cm_get24(const uint8_t field[3])
{
	return (uint32_t)field[0] << 16 | (uint32_t)field[1] << 8 | field[2];
}

static inline void cm_put24(uint8_t field[3], uint32_t value)
{
	field[0] = (uint8_t)(value >> 16);
	field[1] = (uint8_t)(value >> 8);
	field[2] = (uint8_t)value;
}

static inline bool cm_is_tagged(const struct cm_tag_key *key)
{
	return cm_get24(key->magic) == CM_TAG_MAGIC;
}

/* 0 for a code that means no MTU. */
static inline uint32_t cm_mtu_of_code(unsigned code)
{
	return code >= 1 && code <= 5 ? 128u << code : 0;
}

static inline uint8_t cm_code_of_mtu(uint32_t mtu)
{
	return mtu ? (uint8_t)(__builtin_ctz(mtu) - 7) : 0;
}

#endif

/* Building frames in place, from a template of the headers that every frame of a flow shares. */
#ifndef TIL_WIRE_BUILD_H
#define TIL_WIRE_BUILD_H

#include "wire/crc.h"
#include "wire/headers.h"
#include <tillite/stack.h>

/* From this size on, a gathered payload is copied and summed in one pass. Below it, summing afterwards is quicker. */
#define TIL_FUSED_COPY_MIN 320

struct til_flow {
	const uint8_t *source_mac, *destination_mac;
	const struct til_address *source, *destination;
	uint32_t qp_num;
	uint16_t vlan;
	uint16_t source_port;
	uint8_t traffic_class;
};

struct til_template {
	uint16_t ipv4_sum; /* The IPv4 header's checksum sum, taken with a total length of zero. */
	uint8_t ip_at;
	uint8_t bth_at;
	uint8_t peer_lcore;
	bool ipv4;
	uint8_t bytes[80];
};

void til_template_init(struct til_template *shared, const struct til_flow *flow);

/* memcpy() for the tens of bytes of a small message, where a call would cost as much as the copy. */
static inline void til_copy(uint8_t *to, const void *source, size_t size)
{
	const uint8_t *from = source;

	if (size > 128) {
		__asm__("" : "+r"(size)); /* Knowing a bound, gcc would use "rep movs", which is slow to start. */
		memcpy(to, from, size);
	} else if (size > 64) {
		memcpy(to, from, 64);
		memcpy(to + size - 64, from + size - 64, 64);
	} else if (size >= 32) {
		memcpy(to, from, 32);
		memcpy(to + size - 32, from + size - 32, 32);
	} else if (size >= 16) {
		memcpy(to, from, 16);
		memcpy(to + size - 16, from + size - 16, 16);
	} else if (size >= 8) {
		memcpy(to, from, 8);
		memcpy(to + size - 8, from + size - 8, 8);
	} else {
		for (size_t i = 0; i < size; i++)
			to[i] = from[i];
	}
}

/* The size of the IP packet around a payload that has the longest extension headers. */
static inline uint32_t til_ip_packet_size(bool ipv4, uint32_t payload_size)
{
	return (uint32_t)((ipv4 ? sizeof(struct til_ipv4) : sizeof(struct til_ipv6)) + sizeof(struct til_udp) +
	                  sizeof(struct til_bth) + sizeof(struct til_reth) + 4 + payload_size + TIL_ICRC_SIZE);
}

/*
 * Write the headers up to the BTH, for @body_size bytes of extension headers and payload, and return where those go.
 * @psn may carry TIL_BTH_ACK_REQUEST.
 */
static inline uint8_t *til_frame_begin(const struct til_template *shared, struct til_frame *frame, uint8_t opcode,
                                       uint8_t flags, uint32_t psn, uint32_t body_size)
{
	uint8_t *data = frame->data;
	size_t bth_at = shared->bth_at, ip_at = shared->ip_at;
	struct til_bth *bth = (void *)(data + bth_at);
	struct til_udp *udp = (struct til_udp *)bth - 1;
	uint32_t pad = -body_size & 3;
	uint32_t udp_size = (uint32_t)(sizeof(*udp) + sizeof(*bth)) + body_size + pad + TIL_ICRC_SIZE;

	if (__builtin_expect(shared->ipv4, 1)) {
		struct til_ipv4 *ip = (void *)(data + ip_at);
		uint16_t total_length = htobe16((uint16_t)(udp_size + sizeof(*ip)));
		uint32_t sum = (uint32_t)shared->ipv4_sum + total_length;

		memcpy(data, shared->bytes, 64);
		ip->total_length = total_length;
		ip->checksum = (uint16_t) ~(sum + (sum >> 16));
	} else {
		memcpy(data, shared->bytes, sizeof(shared->bytes));
		((struct til_ipv6 *)(data + ip_at))->payload_length = htobe16((uint16_t)udp_size);
	}
	udp->length = htobe16((uint16_t)udp_size);
	bth->opcode = opcode;
	bth->flags = (uint8_t)(flags | pad << TIL_BTH_PAD_SHIFT);
	bth->psn = htobe32(psn);
	frame->length = (uint16_t)(bth_at - sizeof(*udp) + udp_size);
	frame->owner = shared->peer_lcore;
	frame->external_length = 0;
	return (uint8_t *)(bth + 1);
}

/* Copy the payload to @at, pad it and add the ICRC, which is of the copy even if @payload is changing. */
static inline void til_frame_fill(const struct til_template *shared, struct til_frame *frame, const uint8_t *at,
                                  const void *payload, uint32_t size)
{
	uint8_t *ip = frame->data + shared->ip_at;

	til_icrc_seal(ip, (size_t)(at - ip), payload, size);
}

static inline void til_frame_fill_stream(const struct til_template *shared, struct til_frame *frame, const uint8_t *at,
                                         const void *payload, uint32_t size, bool past_cache)
{
	uint8_t *ip = frame->data + shared->ip_at;

	til_icrc_seal_stream(ip, (size_t)(at - ip), payload, size, past_cache);
}

/* As til_frame_fill(), for a frame that is written up to @end. */
static inline void til_frame_seal(const struct til_template *shared, struct til_frame *frame, const uint8_t *end)
{
	til_frame_fill(shared, frame, end, NULL, 0);
}

/* The raw CRC state after the headers, which end at @end, for til_crc32_copy() to go on from. */
static inline uint32_t til_frame_crc_of_headers(const struct til_template *shared, const struct til_frame *frame,
                                                const uint8_t *end)
{
	const uint8_t *ip = frame->data + shared->ip_at;

	return ~til_icrc(ip, (size_t)(end - ip));
}

/* As til_frame_seal(), given the raw CRC state at @end. */
static inline void til_frame_seal_from(struct til_frame *frame, uint8_t *end, uint32_t crc)
{
	uint8_t *icrc = frame->data + frame->length - TIL_ICRC_SIZE;

	if (end != icrc) {
		til_store32(end, 0);
		crc = til_crc32(crc, end, (size_t)(icrc - end));
	}
	til_store32(icrc, htole32(~crc));
}

/* End a frame whose payload, a multiple of 4 bytes that belongs at @at, stays where it is. */
static inline void til_frame_attach(struct til_frame *frame, const uint8_t *at, const void *payload, uint32_t size)
{
	frame->length = (uint16_t)(at - frame->data);
	frame->external = payload;
	frame->external_length = (uint16_t)size;
}

#endif

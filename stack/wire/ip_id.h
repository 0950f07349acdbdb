/*
 * The ICRC covers the IPv4 header's ID and Don't Fragment bit, which a UDP socket neither sets nor sees. A CRC is
 * linear, so what those fields do to it depends only on the packet's length. These calls go from one to the other. A
 * length is from the IP header through the pad, and a difference is against the ICRC for ID 0 with Don't Fragment set.
 */
#ifndef TIL_WIRE_IP_ID_H
#define TIL_WIRE_IP_ID_H

#include <tillite/base.h>

enum {
	IP_ID_CACHED = 64
};

/* The differences for the first IDs at one length. Start it at zero. */
struct ip_id_cache {
	uint32_t length;
	uint32_t differences[IP_ID_CACHED];
};

uint32_t ip_id_compute_difference(struct ip_id_cache *cache, uint32_t length, uint16_t id);
/* @return The ID that makes @p difference, or -1 if none does, which means that the packet is damaged. */
int ip_id_solve(uint32_t length, uint32_t difference);

/* What to XOR onto the ICRC when the packet has this @p id. */
static inline uint32_t ip_id_difference(struct ip_id_cache *cache, uint32_t length, uint16_t id)
{
	return length == cache->length && id < IP_ID_CACHED ? cache->differences[id]
	                                                    : ip_id_compute_difference(cache, length, id);
}

#endif

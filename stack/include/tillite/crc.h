/**
 * @file CRC-32 and RoCEv2's ICRC, with the fastest kernels that the processor has. Any thread.
 *
 * A state is the raw register: start with all ones and invert the result to get Ethernet's and zlib's CRC.
 */
#ifndef TILLITE_CRC_H
#define TILLITE_CRC_H

#include <tillite/base.h>

TIL_BEGIN_DECLS

TIL_API uint32_t til_crc32(uint32_t state, const void *data, size_t length);
/** Copy and sum in one pass. The sum is of the bytes stored, even if @p from changes meanwhile. No overlap. */
TIL_API uint32_t til_crc32_copy(uint32_t state, void *to, const void *from, size_t length);

/**
 * The ICRC of the @p length bytes from an IP header through the pad, to be stored low byte first.
 * The IP header (IPv4 without options, or IPv6), the UDP header and the BTH up to its PSN must be whole.
 */
TIL_API uint32_t til_icrc(const uint8_t *ip, size_t length);
/** The same, meanwhile asking the cache for about as many bytes at @p next, which need not be readable. */
TIL_API uint32_t til_icrc_fetching(const uint8_t *ip, size_t length, const void *next);
/**
 * Finish a packet whose first @p written bytes, from the IP header through at least the BTH, are in place: append
 * @p payload, zeros up to a multiple of four bytes, and the ICRC. @p payload may be NULL if it is empty.
 *
 * @return The length of the IP packet.
 */
TIL_API size_t til_icrc_seal(uint8_t *ip, size_t written, const void *payload, size_t payload_length);
/**
 * The same for a payload that is one of a run: it asks the cache for the next one's bytes meanwhile.
 *
 * With @p past_cache a large payload is stored straight to memory, which is quicker when its reader shares no cache
 * with this core. Such stores are not ordered: a write barrier must come before the packet is published.
 */
TIL_API size_t til_icrc_seal_stream(uint8_t *ip, size_t written, const void *payload, size_t payload_length,
                                    bool past_cache);

/** Which kernels run here, as "avx512-vpclmulqdq". */
TIL_API const char *til_crc_kernel_name(void);

TIL_END_DECLS

#endif

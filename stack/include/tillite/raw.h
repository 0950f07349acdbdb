/**
 * @file An lcore's ports with no protocol, to measure what the link alone can do.
 *
 * Use these in place of til_lcore_receive() and til_lcore_transmit(), under the same rules for threads. A `local` link
 * carries any bytes, and byte @ref TIL_RAW_ALIGNED_AT of each frame starts a cache line. Other links need real headers.
 * A `udp` link keeps only what follows the UDP header, which must be a multiple of 4 bytes, and at least 16.
 */
#ifndef TILLITE_RAW_H
#define TILLITE_RAW_H

#include <tillite/engine.h>
#include <tillite/prefetch.h>
#include <tillite/stack.h>

/** The most frames that one call moves. */
#define TIL_RAW_BURST 32
/** Where the payload of an IPv4 packet with only a base transport header begins. */
#define TIL_RAW_ALIGNED_AT 54

TIL_BEGIN_DECLS

/**
 * The number of the link that leads to @p peer or, for NULL, of any link that is up.
 * @retval -ENOTCONN There is none yet. One end calls til_engine_reach(); the other asks again.
 */
TIL_API int til_raw_link(struct til_lcore *lcore, const struct til_address *peer);
/** Take up to @p n frames from any link. They are lent until the next call. @return How many. */
TIL_API unsigned til_raw_receive(struct til_lcore *lcore, struct til_frame *frames, unsigned n);
/** Borrow up to @p n buffers of TIL_MAX_FRAME bytes to build frames in. @return How many; 0 while the link is full. */
TIL_API unsigned til_raw_claim(struct til_lcore *lcore, unsigned link, struct til_frame *frames, unsigned n);
/** Whether the buffers of the latest claim are best filled past the cache. Sending orders such stores. */
TIL_API bool til_raw_bypasses_cache(const struct til_lcore *lcore, unsigned link);
/** Send the first @p n buffers of the latest claim, each with its length set, to the peer's lcore in its owner. */
TIL_API void til_raw_send(struct til_lcore *lcore, unsigned link, const struct til_frame *frames, unsigned n);

TIL_END_DECLS

#endif

/**
 * @file Fan-out regions: memory whose same bytes are sent to many peers. Threading is as in verbs.h.
 *
 * Where a link sends a payload of such a region without a copy, the stack keeps that payload's CRC. The ICRC of the
 * next packet that carries it then costs only the CRC of its headers. That needs messages that start a multiple of the
 * path MTU into the region. Other messages, and other links, work as they do for any memory.
 */
#ifndef TILLITE_FANOUT_H
#define TILLITE_FANOUT_H

#include <tillite/stack.h>

/** CRCs are forgotten in blocks of this size, which every path MTU divides. */
#define TIL_FANOUT_BLOCK 4096u

TIL_BEGIN_DECLS

struct til_fanout;

/**
 * It takes 1/128 of @p length, and neither registers nor owns the memory.
 *
 * @retval -EINVAL The range is empty, or overlaps another fan-out region of the stack.
 */
TIL_API int til_fanout_create(struct til_stack *stack, const void *address, size_t length, struct til_fanout **fanout);
TIL_API void til_fanout_destroy(struct til_fanout *fanout);
/** Forget the CRCs of bytes that change. Call it before the stack next transmits. */
TIL_API void til_fanout_invalidate(struct til_fanout *fanout, size_t offset, size_t length);
/**
 * While @p paused, every payload of the region is copied, so its bytes may change while requests name them. Frames
 * that were built earlier still point to it, until their requests complete.
 */
TIL_API void til_fanout_pause(struct til_fanout *fanout, bool paused);

TIL_END_DECLS

#endif

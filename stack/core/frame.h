#ifndef TIL_CORE_FRAME_H
#define TIL_CORE_FRAME_H

#include "wire/headers.h"
#include <tillite/stack.h>

/* A frame's size on the wire. With an external payload, til_frame.length counts neither that nor the ICRC. */
static inline uint32_t til_frame_wire_length(const struct til_frame *frame)
{
	return (uint32_t)(frame->length + (frame->external_length ? frame->external_length + TIL_ICRC_SIZE : 0));
}

#endif

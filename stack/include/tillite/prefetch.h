/** @file Prefetching. The memory that is prefetched does not have to be readable. */
#ifndef TILLITE_PREFETCH_H
#define TILLITE_PREFETCH_H

#include <string.h>
#include <tillite/base.h>

/** From this size on, a frame is fetched while the one before it is checked. */
#define TIL_LARGE_FRAME 1024

/** Start taking the cache lines of @p size bytes from the core that read them last. */
static inline void til_prefetch_for_writing(const uint8_t *memory, size_t size)
{
	for (size_t at = 0; at < size; at += 64)
#ifdef __x86_64__
		__asm__("prefetchw %0" : : "m"(memory[at]));
#else
		__builtin_prefetch(memory + at, 1);
#endif
}

/** What follows a full packet's memory is likely the next packet's, and the CPU's own prefetcher stops at each page. */
static inline void til_prefetch_following(const void *memory, size_t size)
{
	for (uintptr_t at = (uintptr_t)memory + size, end = at + size; at < end; at += 64)
		__builtin_prefetch((const void *)at, 0, 2);
}

/** Copy a full packet's payload, a multiple of 64 bytes, and ask for the memory that follows @p to on the way. */
static inline void til_copy_stream(void *to, const void *from, size_t size)
{
	for (size_t at = 0; at < size; at += 64) {
		__builtin_prefetch((const void *)((uintptr_t)to + size + at), 0, 2);
		memcpy((uint8_t *)to + at, (const uint8_t *)from + at, 64);
	}
}

#endif

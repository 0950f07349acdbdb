/* Vector types of VECTOR_BYTES, for functions compiled with TARGET. The file that includes this defines both. */
#ifndef PS_VECTOR_H
#define PS_VECTOR_H

#include "kernels.h"

#include <string.h>

/* GCC fuses nothing in ISO C mode. */
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#endif

#define KERNEL static TARGET
#define INLINE static inline __attribute__((always_inline)) TARGET

typedef float vf32 __attribute__((vector_size(VECTOR_BYTES)));
typedef double vf64 __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi32 __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t vi64 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu32 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t vu64 __attribute__((vector_size(VECTOR_BYTES)));

/* Run @step on each whole vector of @total bytes, where @size is a constant, and then on what is left. */
#define EACH_VECTOR(at, size, total, step) EACH_VECTOR_FETCHING(at, size, total, false, (void)0, step)

/* The same. If @fetches, which is a constant, @fetch runs once for each whole cache line. */
#define EACH_VECTOR_FETCHING(at, size, total, fetches, fetch, step)                                                    \
	do {                                                                                                           \
		size_t at = 0;                                                                                         \
		while ((fetches) && (at) + 64 <= (total)) {                                                            \
			fetch;                                                                                         \
			for (size_t part = 0; part < 64 / VECTOR_BYTES; part++, (at) += VECTOR_BYTES) {                \
				const size_t size = VECTOR_BYTES;                                                      \
				step;                                                                                  \
			}                                                                                              \
		}                                                                                                      \
		for (; (at) + VECTOR_BYTES <= (total); (at) += VECTOR_BYTES) {                                         \
			const size_t size = VECTOR_BYTES;                                                              \
			step;                                                                                          \
		}                                                                                                      \
		if ((at) < (total)) {                                                                                  \
			const size_t size = (total) % VECTOR_BYTES;                                                    \
			step;                                                                                          \
		}                                                                                                      \
	} while (0)

/*
 * A large range arrives one packet at a time, and the CPU's own prefetcher stops between packets. So each step through
 * one packet's part of the table prefetches the same offset in the next packet's part.
 */
#define STREAM_MIN_BYTES 1024
#define STREAM_AHEAD_BYTES 4096

INLINE void prefetch_ahead(const char *memory)
{
	__builtin_prefetch((const void *)((uintptr_t)memory + STREAM_AHEAD_BYTES), 0, 2);
}

INLINE void prefetch_columns_ahead(enum ps_formula formula, const char *values, size_t state_offset, const char *addend,
                                   size_t at)
{
	prefetch_ahead(values + at);
	if (formula >= PS_FORMULA_MOMENTUM)
		prefetch_ahead(values + state_offset + at);
	if (formula >= PS_FORMULA_ADAM)
		prefetch_ahead(values + 2 * state_offset + at);
	if (addend)
		prefetch_ahead(addend + at);
}

/* Lanes of @yes where the comparison @mask holds, and of @no elsewhere. */
#define SELECT(mask, yes, no) ((__typeof__(yes))(((vu32)(mask) & (vu32)(yes)) | (~(vu32)(mask) & (vu32)(no))))

#endif

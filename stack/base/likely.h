/* Hints that keep rare cases off the straight path through hot code. */
#ifndef TIL_BASE_LIKELY_H
#define TIL_BASE_LIKELY_H

#define til_likely(condition) __builtin_expect(!!(condition), 1)
#define til_unlikely(condition) __builtin_expect(!!(condition), 0)

#endif

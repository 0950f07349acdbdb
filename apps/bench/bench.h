/* Units and helpers for all of tillite-bench. */
#ifndef BENCH_H
#define BENCH_H

#include <tillite/base.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define KiB (UINT64_C(1) << 10)
#define MiB (UINT64_C(1) << 20)
#define MILLISECOND UINT64_C(1000000)

#endif

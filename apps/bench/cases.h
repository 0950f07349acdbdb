/* The list of all cases, and of all systems. */
#ifndef BENCH_CASES_H
#define BENCH_CASES_H

#include "case.h"

extern const struct bench_case bench_cases[];
extern const unsigned bench_case_count;

/* NULL if there is no such system. The case may have a variant of its own. */
const struct system *system_named(const struct bench_case *bench_case, const char *name);

#endif

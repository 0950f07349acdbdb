#ifndef BENCH_COMPARISON_H
#define BENCH_COMPARISON_H

#include "case.h"

/* Run a case on the selected systems and report. A system that fails is named, and the rest go on. */
int comparison_run(const struct bench_case *bench_case);

#endif

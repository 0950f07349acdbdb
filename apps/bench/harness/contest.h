#ifndef BENCH_CONTEST_H
#define BENCH_CONTEST_H

#include "case.h"

/* Let the chosen systems take turns at a case, and report. One that fails is named, and the rest go on. */
int contest_run(const struct bench_case *bench_case);

#endif

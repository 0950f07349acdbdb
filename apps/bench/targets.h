#ifndef BENCH_TARGETS_H
#define BENCH_TARGETS_H

/* Report, for each performance target whose figures were measured, whether it was met. */
void targets_judge(void);

#endif

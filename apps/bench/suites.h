/* The suites that run inside this process. Each returns 0, or a til_fail() error. */
#ifndef BENCH_SUITES_H
#define BENCH_SUITES_H

int bench_scaling(void);
int bench_loss(void);

#endif

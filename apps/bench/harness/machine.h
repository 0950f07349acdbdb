/* The two cores that every system runs on. */
#ifndef BENCH_MACHINE_H
#define BENCH_MACHINE_H

#include <tillite/base.h>

/* The first two CPUs that this process may use. */
int machine_choose_cpus(int cpus[2]);
/* Keep the calling thread, and those that it starts, on these CPUs, which may be the same one. */
int machine_confine(int first, int second);
/* A cache line's round trip between the CPUs, in nanoseconds. Both must be free. */
double machine_ping_pong_ns(const int cpus[2]);
bool machine_is_amd(void);
/* The CPU's nominal clock. */
double machine_cycles_per_ns(void);
const char *machine_description(void);

#endif

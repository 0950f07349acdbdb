/* Sets of CPUs, and their lists as the kernel writes them: "4-7,9". */
#ifndef TILLITE_COMMAND_CPUS_H
#define TILLITE_COMMAND_CPUS_H

#include <sched.h>
#include <stdbool.h>

enum {
	CPU_LIST_MAX = 4096
};

cpu_set_t parse_cpus(const char *list);
/* The result lasts as long as one of text_of(). */
const char *cpu_list(const cpu_set_t *cpus);
cpu_set_t cpus_without(const cpu_set_t *cpus, const cpu_set_t *removed);
bool cpus_overlap(const cpu_set_t *a, const cpu_set_t *b);

#endif

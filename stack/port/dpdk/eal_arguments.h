/* DPDK's command line: the setting `eal-args`, then tillite's defaults. There is one, under eal_lock(). */
#ifndef TILLITE_PORT_DPDK_EAL_ARGUMENTS_H
#define TILLITE_PORT_DPDK_EAL_ARGUMENTS_H

#include "port/dpdk/eal.h"

enum {
	MIB = 1 << 20
};

/* Refuses a command line that is too long, or that would make DPDK end the process. */
int eal_arguments_build(const struct til_settings *settings, const struct eal_needs *needs, uint64_t heap);
/* Refuses a command line that starts DPDK on a CPU whose node lacks the hugepage that it needs. */
int eal_arguments_check_cpu(const struct til_settings *settings, const struct eal_needs *needs);
/* Whether some word starts with @p option. */
bool eal_arguments_have(const char *option);
char **eal_arguments(int *count);

#endif

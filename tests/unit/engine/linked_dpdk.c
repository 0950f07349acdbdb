/* Takes the place of the library's loader, in tests that link the DPDK back end in. */
#include "port/backends.h"

const struct dpdk_backend *dpdk_load(const char *need)
{
	(void)need;
	return &til_dpdk_backend;
}

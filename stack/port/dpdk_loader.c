#include "port/backends.h"

#include <dlfcn.h>
#include <errno.h>
#include <libgen.h>
#include <limits.h>

const struct dpdk_backend *dpdk_load(const char *need)
{
	char library[PATH_MAX], path[PATH_MAX];
	Dl_info self;

	/* The module lies in a folder beside this library, under any prefix. It is never unloaded: DPDK cannot stop. */
	snprintf(library, sizeof(library), "%s", dladdr(til_version(), &self) ? self.dli_fname : "");
	snprintf(path, sizeof(path), "%s/tillite/port-dpdk.so", dirname(library));

	void *module = dlopen(path, RTLD_NOW);
	const struct dpdk_backend *backend = module ? dlsym(module, "til_dpdk_backend") : NULL;

	if (backend && !strcmp(backend->version, til_version()))
		return backend;
	til_blame_address_space(til_fail(-ENOTSUP,
	                                 "%s needs tillite's DPDK back end, which cannot be loaded (%s); install DPDK "
	                                 "22.11 or later and build tillite against it, or change that setting",
	                                 need, backend ? "it is from another release" : dlerror()),
	                        0);
	return NULL;
}

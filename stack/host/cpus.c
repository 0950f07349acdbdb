/* Cores, NUMA nodes and hugepages. */
#include "host/sysfs.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/host.h>

static bool list_has(const char *list, unsigned core)
{
	uint16_t cores[TIL_MAX_CPUS];

	for (int i = til_parse_cpus(list, cores) - 1; i >= 0; i--)
		if (cores[i] == core)
			return true;
	return false;
}

int til_host_core_node(const struct til_settings *settings, unsigned core)
{
	static const char prefix[] = "devices/system/node/node";
	char list[SYSFS_TEXT_MAX];
	glob_t nodes;
	int node = -1;

	sysfs_glob(sysfs_root(settings), &nodes, "%s[0-9]*/cpulist", prefix);
	for (size_t i = 0; i < nodes.gl_pathc && node < 0; i++)
		if (sysfs_text(sysfs_root(settings), list, "%s", nodes.gl_pathv[i]) && list_has(list, core))
			node = (int)strtol(nodes.gl_pathv[i] + strlen(prefix), NULL, 10);
	globfree(&nodes);
	return node;
}

int til_host_cores(const struct til_settings *settings, int numa_node, uint16_t cores[TIL_MAX_CPUS])
{
	char isolated[SYSFS_TEXT_MAX], near[SYSFS_TEXT_MAX];

	if (settings && *til_settings_text(settings, "cores"))
		return til_parse_cpus(til_settings_text(settings, "cores"), cores);
	sysfs_text(sysfs_root(settings), isolated, "devices/system/cpu/isolated");
	sysfs_text(sysfs_root(settings), near, "devices/system/node/node%d/cpulist", numa_node);

	int count = til_parse_cpus(isolated, cores), near_count = 0;

	for (int i = 0; i < count; i++) {
		uint16_t core = cores[i];

		if (list_has(near, core)) {
			memmove(&cores[near_count + 1], &cores[near_count], (size_t)(i - near_count) * sizeof(*cores));
			cores[near_count++] = core;
		}
	}
	return count;
}

uint64_t til_host_free_hugepages(const struct til_settings *settings, int numa_node)
{
	const char *root = sysfs_root(settings);
	uint64_t bytes = 0;
	glob_t sizes;

	sysfs_glob(root, &sizes, "devices/system/node/node%d/hugepages/hugepages-*kB/free_hugepages", numa_node);
	if (!sizes.gl_pathc) {
		globfree(&sizes);
		sysfs_glob(root, &sizes, "kernel/mm/hugepages/hugepages-*kB/free_hugepages");
	}
	for (size_t i = 0; i < sizes.gl_pathc; i++)
		bytes += (uint64_t)sysfs_number(root, 0, "%s", sizes.gl_pathv[i]) * 1024 *
		         strtoull(strrchr(sizes.gl_pathv[i], '-') + 1, NULL, 10);
	globfree(&sizes);
	return bytes;
}

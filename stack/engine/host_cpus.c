/* Cores, NUMA nodes and hugepages. */
#include "engine/sysfs.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/host.h>

/* Read "4-7,9". @return How many cores, or -EINVAL. */
static int parse_cores(const char *list, uint16_t cores[TIL_MAX_CPUS])
{
	int count = 0;

	for (char *end; *list; list = end + (*end == ',')) {
		unsigned long first = strtoul(list, &end, 10), last = first;

		if (end != list && *end == '-')
			last = strtoul(end + 1, &end, 10);
		if (end == list || first > last || last >= TIL_MAX_CPUS || count + (last - first) >= TIL_MAX_CPUS)
			return til_fail(-EINVAL, "\"%.40s\" is not a list of cores below %d, as 4-7,9", list,
			                TIL_MAX_CPUS);
		while (first <= last)
			cores[count++] = (uint16_t)first++;
	}
	return count;
}

static bool list_has(const char *list, unsigned core)
{
	uint16_t cores[TIL_MAX_CPUS];

	for (int i = parse_cores(list, cores) - 1; i >= 0; i--)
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
		return parse_cores(til_settings_text(settings, "cores"), cores);
	sysfs_text(sysfs_root(settings), isolated, "devices/system/cpu/isolated");
	sysfs_text(sysfs_root(settings), near, "devices/system/node/node%d/cpulist", numa_node);

	int count = parse_cores(isolated, cores), near_count = 0;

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

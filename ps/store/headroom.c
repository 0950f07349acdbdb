#include "headroom.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/background.h>

#define UNKNOWN UINT64_MAX
/* For requests, and for the rows that an lcore makes before it hears of the shortage. */
#define RESERVE_BYTES (UINT64_C(32) << 20)

const char *ps_system_root = "";

/* Page cache gives way, so only anonymous memory counts against a limit. */
static const struct hierarchy {
	const char *marker; /* Before the group's path in /proc/self/cgroup. */
	const char *mount;
	const char *limit_file;
	const char *used_key;
} hierarchies[] = {
        {"0::", "/sys/fs/cgroup", "memory.max", "anon "},
        {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss "},
};

static FILE *open_file(const char *mount, const char *group, const char *name)
{
	char path[PATH_MAX];

	til_background_yield();
	snprintf(path, sizeof(path), "%s%s%s/%s", ps_system_root, mount, group, name);
	return fopen(path, "re");
}

/* The number on the first line that starts with @key. It closes the file. */
static uint64_t read_number(FILE *file, const char *key)
{
	uint64_t number = UNKNOWN;

	if (!file)
		return UNKNOWN;
	for (char line[256], *end; fgets(line, sizeof(line), file);) {
		if (!strncmp(line, key, strlen(key))) {
			number = strtoull(line + strlen(key), &end, 10);
			number = end == line + strlen(key) ? UNKNOWN : number;
			break;
		}
	}
	fclose(file);
	return number;
}

/* Lower @least to what @group and those above it have free. */
static void walk_up(const struct hierarchy *hierarchy, char *group, uint64_t *least)
{
	for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
		*end = 0;

		uint64_t limit = read_number(open_file(hierarchy->mount, group, hierarchy->limit_file), "");

		if (limit == UNKNOWN)
			continue;

		uint64_t used = read_number(open_file(hierarchy->mount, group, "memory.stat"), hierarchy->used_key);
		uint64_t left = used == UNKNOWN ? limit : used < limit ? limit - used : 0;

		*least = left < *least ? left : *least;
	}
}

uint64_t ps_memory_headroom(void)
{
	uint64_t kib = read_number(open_file("/proc", "", "meminfo"), "MemAvailable:");
	uint64_t least = kib == UNKNOWN ? UNKNOWN : kib << 10;
	FILE *groups = open_file("/proc", "/self", "cgroup");

	for (char line[PATH_MAX]; groups && fgets(line, sizeof(line), groups);) {
		for (size_t i = 0; i < sizeof(hierarchies) / sizeof(hierarchies[0]); i++) {
			char *marker = strstr(line, hierarchies[i].marker);

			if (marker)
				walk_up(&hierarchies[i], marker + strlen(hierarchies[i].marker), &least);
		}
	}
	if (groups)
		fclose(groups);
	return least > RESERVE_BYTES ? least - RESERVE_BYTES : 0;
}

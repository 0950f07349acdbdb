#include "doctor/cpus.h"
#include "doctor/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <tillite/cpus.h>

cpu_set_t parse_cpus(const char *list)
{
	uint16_t numbers[TIL_MAX_CPUS];
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	for (int i = list ? til_parse_cpus(list, numbers) : 0; i > 0; i--)
		CPU_SET(numbers[i - 1], &cpus);
	return cpus;
}

const char *cpu_list(const cpu_set_t *cpus)
{
	char list[CPU_LIST_MAX] = "";
	size_t used = 0;

	for (int first = 0, last; first < CPU_SETSIZE; first = last + 1) {
		last = first;
		if (!CPU_ISSET(first, cpus))
			continue;
		while (last + 1 < CPU_SETSIZE && CPU_ISSET(last + 1, cpus))
			last++;
		used += (size_t)snprintf(list + used, sizeof(list) - used, "%s%d", used ? "," : "", first);
		if (last > first)
			used += (size_t)snprintf(list + used, sizeof(list) - used, "-%d", last);
	}
	return text_of("%s", list);
}

cpu_set_t cpus_without(const cpu_set_t *cpus, const cpu_set_t *removed)
{
	cpu_set_t rest;

	CPU_AND(&rest, cpus, removed);
	CPU_XOR(&rest, &rest, cpus);
	return rest;
}

bool cpus_overlap(const cpu_set_t *a, const cpu_set_t *b)
{
	cpu_set_t both;

	CPU_AND(&both, a, b);
	return CPU_COUNT(&both) > 0;
}

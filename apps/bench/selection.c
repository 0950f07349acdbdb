#include "selection.h"

#include <string.h>

struct selection selection;
volatile sig_atomic_t bench_interrupted;

static bool is_listed(const char *list, const char *name)
{
	size_t length = strlen(name);

	for (const char *at = list; at; at = strchr(at, ',') ? strchr(at, ',') + 1 : NULL)
		if (!strncasecmp(at, name, length) && (at[length] == ',' || !at[length]))
			return true;
	return !list;
}

bool bench_wants(const char *case_name, const char *system)
{
	bool wanted = is_listed(selection.cases, case_name) && (!system || is_listed(selection.systems, system));

	selection.matched |= wanted && system;
	return wanted && !bench_interrupted;
}

bool bench_is_narrowed(void)
{
	return selection.cases || selection.systems;
}

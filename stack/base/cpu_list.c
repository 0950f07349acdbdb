#include <errno.h>
#include <stdlib.h>
#include <tillite/cpus.h>

static bool read_number(const char **text, unsigned long *number)
{
	char *end;

	if (**text < '0' || **text > '9')
		return false;
	*number = strtoul(*text, &end, 10);
	*text = end;
	return true;
}

int til_parse_cpus(const char *list, uint16_t cpus[TIL_MAX_CPUS])
{
	int count = 0;

	for (const char *at = list; *at && *at != '\n' && *at != ' '; at += *at == ',') {
		unsigned long first = 0;
		bool valid = read_number(&at, &first);
		unsigned long last = first;

		if (valid && *at == '-') {
			at++;
			valid = read_number(&at, &last);
		}
		if (!valid || first > last || last >= TIL_MAX_CPUS || count + (last - first) >= TIL_MAX_CPUS)
			return til_fail(-EINVAL, "\"%.40s\" is not a list of cores below %d, as 4-7,9", list,
			                TIL_MAX_CPUS);
		while (first <= last)
			cpus[count++] = (uint16_t)first++;
	}
	return count;
}

#include "settings/table.h"

#include <errno.h>
#include <limits.h>
#include <string.h>

/* Fold case and separators, for comparing names. tolower() would follow the host program's locale. */
static char plain(char c)
{
	if (c >= 'A' && c <= 'Z')
		return (char)(c - 'A' + 'a');
	return (char)(c == '_' || c == ' ' ? '-' : c);
}

const struct setting *setting_find(const char *name, size_t length)
{
	for (unsigned i = 0; i < settings_count; i++) {
		const char *known = settings_table[i].name;
		size_t same = 0;

		while (same < length && known[same] && known[same] == plain(name[same]))
			same++;
		if (same == length && !known[same])
			return &settings_table[i];
	}
	return NULL;
}

/* Twice the edit distance with swaps. A name that holds the other counts as between one edit and two. */
static unsigned name_distance(const char *typed, const char *known)
{
	size_t rows = strlen(typed), columns = strnlen(known, SETTING_NAME_MAX - 1);
	unsigned cost[SETTING_NAME_MAX][SETTING_NAME_MAX];

	for (size_t i = 0; i <= rows; i++) {
		for (size_t j = 0; j <= columns; j++) {
			if (!i || !j) {
				cost[i][j] = (unsigned)(i + j);
				continue;
			}
			cost[i][j] = til_min(til_min(cost[i - 1][j], cost[i][j - 1]) + 1,
			                     cost[i - 1][j - 1] + (typed[i - 1] != known[j - 1]));
			if (i > 1 && j > 1 && typed[i - 1] == known[j - 2] && typed[i - 2] == known[j - 1])
				cost[i][j] = til_min(cost[i][j], cost[i - 2][j - 2] + 1);
		}
	}
	bool contained = rows >= 3 && columns >= 3 && (strstr(known, typed) || strstr(typed, known));

	return til_min(2 * cost[rows][columns], contained ? 3 : UINT_MAX);
}

const char *setting_nearest(const char *name, size_t length, const char *const *others)
{
	char typed[SETTING_NAME_MAX] = "";
	const char *nearest = "";
	unsigned least = UINT_MAX;

	for (size_t i = 0; i < length && i < sizeof(typed) - 1; i++)
		typed[i] = plain(name[i]);
	for (unsigned row = 0; row < settings_count;) {
		const char *known = others && *others ? *others++ : settings_table[row++].name;

		known += strspn(known, "-");
		unsigned score = name_distance(typed, known);

		if (score < least) {
			least = score;
			nearest = known;
		}
	}
	return nearest;
}

const char *setting_variable(const char *name, char variable[SETTING_NAME_MAX])
{
	snprintf(variable, SETTING_NAME_MAX, "TILLITE_%s", name);
	for (char *c = variable; *c; c++) {
		if (*c == '-')
			*c = '_';
		else if (*c >= 'a' && *c <= 'z')
			*c = (char)(*c - 'a' + 'A');
	}
	return variable;
}

int til_settings_unknown_flag(const char *flag, const char *const *own_flags)
{
	const char *name = flag + strspn(flag, "-");
	size_t length = strcspn(name, "=");

	if (name == flag || length < 2)
		return til_fail(-EINVAL, "did not expect \"%.80s\"; --help lists the options", flag);
	return til_fail(-EINVAL, "there is no option %.*s; the nearest is --%s, and --help lists them all",
	                (int)strnlen(flag, til_min((unsigned)(name - flag + length), SETTING_NAME_MAX)), flag,
	                setting_nearest(name, length, own_flags));
}

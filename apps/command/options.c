#include "options.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/settings.h>

enum {
	MOST_SUGGESTED_FLAGS = 32
};

static int parse_value(enum option_kind kind, const char *text, int64_t *value)
{
	char *end;

	if (kind != OPTION_COUNT)
		return kind == OPTION_SIZE ? til_parse_size(text, value) : til_parse_duration(text, value);
	*value = strtoll(text, &end, 10);
	return end == text || *end ? til_fail(-EINVAL, "\"%s\" is not a whole number", text) : 0;
}

int parse_positive(const char *flag, enum option_kind kind, const char *text, int64_t *value)
{
	int error = parse_value(kind, text, value);

	if (error)
		return til_fail(error, "%s: %s", flag, til_last_error());
	return *value > 0 ? 0 : til_fail(-EINVAL, "%s must be above 0, not %s", flag, text);
}

int parse_in_range(const char *flag, enum option_kind kind, const char *text, int64_t least, int64_t most,
                   int64_t *value)
{
	if (text && !parse_value(kind, text, value) && *value >= least && *value <= most)
		return 0;
	return til_fail(-EINVAL, "%s needs a whole number from %" PRId64 " to %" PRId64 ", not \"%s\"", flag, least,
	                most, text ? text : "");
}

bool asks_for_help(int argc, char **argv)
{
	for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++)
		if (!strcmp(argv[i], "--help") || !strcmp(argv[i], "-h"))
			return true;
	return false;
}

/* getopt_long() sets optopt both for an unknown letter and for a value after a long flag that takes none. */
static int refuse_letter_or_value(const char *word, const struct option *flags)
{
	size_t length = strcspn(word, "=");

	if (!strncmp(word, "--", 2) && word[length])
		for (; flags->name; flags++)
			if (flags->val == optopt && !strncmp(flags->name, word + 2, length - 2))
				return til_fail(-EINVAL, "--%s takes no value", flags->name);
	return til_fail(-EINVAL, "there is no option -%c; --help lists them", optopt);
}

int refuse_flag_without_settings(int found, char **argv, const struct option *flags)
{
	const char *word = argv[optind - 1];

	if (found == ':')
		return til_fail(-EINVAL, "%s needs a value", word);
	if (optopt)
		return refuse_letter_or_value(word, flags);
	return til_fail(-EINVAL, "there is no option %s; --help lists them", word);
}

int refuse_flag(int found, char **argv, const struct option *flags)
{
	const char *names[MOST_SUGGESTED_FLAGS + 1] = {NULL};

	if (found == ':' || optopt)
		return refuse_flag_without_settings(found, argv, flags);
	for (size_t i = 0; i < MOST_SUGGESTED_FLAGS && flags[i].name; i++)
		names[i] = flags[i].name;
	return til_settings_unknown_flag(argv[optind - 1], names);
}

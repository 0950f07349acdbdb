/* Reading the values of options, and refusing wrong ones in the same words everywhere. */
#ifndef TILLITE_COMMAND_OPTIONS_H
#define TILLITE_COMMAND_OPTIONS_H

#include <getopt.h>
#include <stdbool.h>
#include <stdint.h>

enum option_kind {
	OPTION_COUNT,
	OPTION_SIZE,
	OPTION_TIME
};

/* Read the value of @p flag, which must be above zero. */
int parse_positive(const char *flag, enum option_kind kind, const char *text, int64_t *value);
/* Read a count or size from @p least to @p most. @p text is NULL if the value is missing. */
int parse_in_range(const char *flag, enum option_kind kind, const char *text, int64_t least, int64_t most,
                   int64_t *value);

/* Whether -h or --help comes before any "--". */
bool asks_for_help(int argc, char **argv);

/* The error for getopt_long()'s '?' and ':'. It suggests the nearest of @p flags and the settings. */
int refuse_flag(int found, char **argv, const struct option *flags);
/* The same for a command that takes no settings, and so must not suggest one. */
int refuse_flag_without_settings(int found, char **argv, const struct option *flags);

#endif

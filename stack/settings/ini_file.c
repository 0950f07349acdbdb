/* The INI file. inih parses it; this file feeds it clean lines and turns its errors into messages. */
#include "settings/table.h"

#include <errno.h>
#include <ini.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
	LARGEST_FILE = 1 << 20
};

struct reading {
	const char *path;
	const char *rest; /* The text not yet given to inih. */
	int line;
	bool commented; /* The line ended in a comment. */
	int error;
	int *line_of; /* For each setting, where it was last set. */
	ini_entry_fn *entry;
	void *context;
};

/* Byte-order marks, also where files were joined, and the no-break spaces of text copied from a web page. */
static void blank_invisible_characters(char *text)
{
	char *to = text;

	for (const char *from = text; *from; to++) {
		int invisible = !strncmp(from, "\xc2\xa0", 2) ? 2 : !strncmp(from, "\xef\xbb\xbf", 3) ? 3 : 0;

		*to = (char)(invisible ? ' ' : *from);
		from += invisible ? invisible : 1;
	}
	*to = '\0';
}

/* The length without a comment that starts after a blank, outside quotes. */
static size_t length_before_comment(const char *line, size_t length)
{
	for (size_t at = 0; at < length; at++) {
		bool starts_word = at == 0 || strchr(" \t=", line[at - 1]);
		const char *closing = memchr(line + at + 1, line[at], length - at - 1);

		if (starts_word && closing && strchr("\"'", line[at]))
			at = (size_t)(closing - line);
		else if (strchr("#;", line[at]) && starts_word && (at == 0 || line[at - 1] != '='))
			length = at;
	}
	while (length && strchr(" \t", line[length - 1]))
		length--;
	return length;
}

/* Give inih the next line, without its comment or indentation: inih would take an indented line for a continuation. */
static char *next_line(char *line, int room, void *context)
{
	struct reading *reading = context;

	if (!*reading->rest || reading->error)
		return NULL;
	const char *start = reading->rest + strspn(reading->rest, " \t");
	const char *end = start + strcspn(start, "\r\n");
	size_t length = length_before_comment(start, end - start < SETTING_VALUE_MAX ? end - start : SETTING_VALUE_MAX);

	reading->line++;
	reading->commented = start + length + strspn(start + length, " \t") < end;
	reading->rest = end + (!strncmp(end, "\r\n", 2) ? 2 : *end != '\0');
	if (length + 2 > (size_t)room) {
		reading->error = til_fail(-EINVAL,
		                          "%s:%d: the line is longer than %d bytes; use a flag or a variable, or give "
		                          "eal-args on several lines",
		                          reading->path, reading->line, room - 2);
		return NULL;
	}
	snprintf(line, (size_t)room, "%.*s\n", (int)length, start);
	return line;
}

static bool is_section(const char *section)
{
	for (unsigned i = 0; i < settings_count; i++)
		if (!strcasecmp(section, settings_table[i].section))
			return true;
	return !*section || !strcasecmp(section, "tillite");
}

static int take_entry(struct reading *reading, const char *section, const char *name, const char *value)
{
	const struct setting *setting = setting_find(name, strlen(name));
	char place[PATH_MAX + 16], unquoted[SETTING_VALUE_MAX];
	size_t length = strlen(value);
	bool opens_quote = length && strchr("\"'", value[0]);

	snprintf(place, sizeof(place), "%s:%d", reading->path, reading->line);
	if (!is_section(section))
		return til_fail(-EINVAL, "%s: there is no section [%s]; every setting may stand under [tillite]", place,
		                section);
	if (!setting)
		return til_fail(-EINVAL, "%s: there is no setting \"%s\"; the nearest is \"%s\"", place, name,
		                setting_nearest(name, strlen(name), NULL));
	if (!strcmp(setting->name, "config"))
		return til_fail(-EINVAL, "%s: one INI file cannot name another; use --config or TILLITE_CONFIG", place);
	int *line = &reading->line_of[setting - settings_table];

	if (*line && !setting->accumulates)
		return til_fail(-EINVAL, "%s: %s was already set on line %d; keep one", place, setting->name, *line);
	*line = reading->line;
	if (!length && reading->commented)
		return til_fail(-EINVAL,
		                "%s: a comment stands where the value should; quote the value, or remove the line",
		                place);
	if (!strncmp(value, "\xe2\x80\x9c", 3) || !strncmp(value, "\xe2\x80\x98", 3))
		return til_fail(-EINVAL, "%s: the value has curly quotes; use straight ones", place);
	if (opens_quote && !strchr(value + 1, value[0]))
		return til_fail(-EINVAL, "%s: the quote is not closed, or holds \" ;\", which starts a comment", place);
	if (opens_quote && value[length - 1] == value[0])
		snprintf(unquoted, sizeof(unquoted), "%.*s", (int)length - 2, value + 1);
	else
		snprintf(unquoted, sizeof(unquoted), "%s", value);
	return reading->entry(reading->context, setting, unquoted, place);
}

static int on_entry(void *context, const char *section, const char *name, const char *value)
{
	struct reading *reading = context;

	reading->error = take_entry(reading, section, name, value);
	return 1;
}

static int read_text(const char *path, char *text)
{
	FILE *file = fopen(path, "re");
	size_t length = file ? fread(text, 1, LARGEST_FILE + 1, file) : 0;
	int error = !file || ferror(file) ? errno : 0;

	if (file)
		fclose(file);
	if (error)
		return til_fail(-error, "cannot read the settings file %s: %s", path, strerror(error));
	if (length > LARGEST_FILE)
		return til_fail(-EINVAL, "%s is over 1 MiB, too large for a settings file", path);
	if (memchr(text, '\0', length))
		return til_fail(-EINVAL, "%s is UTF-16 or not text; save it as UTF-8", path);
	text[length] = '\0';
	blank_invisible_characters(text);
	return 0;
}

int settings_read_ini(const char *path, ini_entry_fn *entry, void *context)
{
	char *text = malloc(LARGEST_FILE + 1);
	struct reading reading = {.path = path,
	                          .rest = text,
	                          .line_of = calloc(settings_count, sizeof(int)),
	                          .entry = entry,
	                          .context = context};
	int error = text && reading.line_of ? read_text(path, text) : til_fail(-ENOMEM, "no memory to read %s", path);

	if (!error) {
		int bad_line = ini_parse_stream(next_line, &reading, on_entry, &reading);

		error = reading.error;
		if (bad_line)
			error = til_fail(-EINVAL, "%s:%d: expected \"name = value\", \"[section]\" or a # comment",
			                 path, bad_line);
	}
	free(reading.line_of);
	free(text);
	return error;
}

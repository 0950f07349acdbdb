/* The table of settings, and what reads names and values for it. */
#ifndef TILLITE_SETTINGS_TABLE_H
#define TILLITE_SETTINGS_TABLE_H

#include <tillite/settings.h>

enum {
	SETTING_NAME_MAX = 64,
	SETTING_VALUE_MAX = 4096
};

enum setting_kind {
	SETTING_TEXT,
	SETTING_SWITCH,
	SETTING_CHOICE,
	SETTING_INTEGER,
	SETTING_SIZE,
	SETTING_DURATION,
	SETTING_IP,
	SETTING_CIDR,
	SETTING_HOST_PORT,
	SETTING_CORES,
	SETTING_INTERFACES,
};

struct setting {
	const char *section; /* A heading in the help, and an optional one in the INI file. */
	const char *name;
	enum setting_kind kind;
	const char *argument; /* As the help shows it. For a choice, the choices with '|' between them. */
	const char *initial;  /* "" if it has no default. */
	const char *help;
	const char *least, *most; /* Of a number, written as a user would. */
	bool accumulates;         /* Several lines of an INI file add up. */
};

extern const struct setting settings_table[];
extern const unsigned settings_count;

/* Letter case, and '_' for '-', make no difference. NULL if there is none. */
const struct setting *setting_find(const char *name, size_t length);
/* The name of a setting, or one of @p others (ended by NULL, or NULL), that is most like @p name. */
const char *setting_nearest(const char *name, size_t length, const char *const *others);
const char *setting_variable(const char *name, char variable[SETTING_NAME_MAX]);

/* Check @p text and give its number and, in @p spelling, the text to keep. The error says what would be right. */
int setting_parse(const struct setting *setting, const char *text, char spelling[SETTING_VALUE_MAX], int64_t *number);

typedef int ini_entry_fn(void *context, const struct setting *setting, const char *value, const char *place);
/* Give each entry of an INI file to @p entry. */
int settings_read_ini(const char *path, ini_entry_fn *entry, void *context);

#endif

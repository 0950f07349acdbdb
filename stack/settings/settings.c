#include "settings/table.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PREFIX "TILLITE_"

/* Where a value came from, in rising order of precedence. */
enum source {
	FROM_DEFAULT,
	FROM_FALLBACK,
	FROM_FILE,
	FROM_VARIABLE,
	FROM_FLAG
};

struct value {
	enum source source;
	int64_t number;
	char *text;
	char *place;
};

struct til_settings {
	unsigned count;
	struct value values[];
};

static int out_of_memory(void)
{
	return til_fail(-ENOMEM, "no memory for the settings");
}

static int store(struct value *value, enum source source, int64_t number, const char *text, const char *place)
{
	struct value fresh = {source, number, strdup(text), strdup(place)};

	if (!fresh.text || !fresh.place) {
		free(fresh.text);
		free(fresh.place);
		return out_of_memory();
	}
	free(value->text);
	free(value->place);
	*value = fresh;
	return 0;
}

/* A value is checked even where a stronger source hides it. An empty one leaves it to the INI file. */
static int assign(struct til_settings *settings, const struct setting *setting, const char *text, enum source source,
                  const char *place)
{
	struct value *value = &settings->values[setting - settings_table];
	char trimmed[SETTING_VALUE_MAX], spelling[SETTING_VALUE_MAX] = "";
	int64_t number = 0;

	text += strspn(text, " \t");
	size_t length = strlen(text);

	while (length && strchr(" \t\r\n", text[length - 1]))
		length--;
	if (length >= sizeof(trimmed))
		return til_fail(-EINVAL, "%s: %s is longer than %d bytes", place, setting->name, SETTING_VALUE_MAX - 1);
	snprintf(trimmed, sizeof(trimmed), "%.*s", (int)length, text);
	const char *wanted = length ? trimmed : setting->initial;

	if (*wanted && setting_parse(setting, wanted, spelling, &number))
		return til_fail(-EINVAL, "%s: %s %s, not \"%.80s\"", place, setting->name, til_last_error(), wanted);
	if (source < value->source)
		return 0;
	return store(value, length ? source : FROM_DEFAULT, number, spelling, length ? place : "the default");
}

static const struct value *value_of(const struct til_settings *settings, const char *name)
{
	static const struct value none = {.text = "", .place = "nowhere"};
	const struct setting *setting = setting_find(name, strlen(name));

	if (setting)
		return &settings->values[setting - settings_table];
	til_log(TIL_LOG_ERROR, "the program asked for a setting \"%s\", which does not exist", name);
	return &none;
}

static int read_variables(struct til_settings *settings)
{
	for (char **entry = environ; entry && *entry; entry++) {
		if (strncmp(*entry, PREFIX, strlen(PREFIX)) != 0)
			continue;
		const char *name = *entry + strlen(PREFIX);
		size_t length = strcspn(name, "=");
		const struct setting *setting = setting_find(name, length);
		char variable[SETTING_NAME_MAX];

		if (!setting)
			return til_fail(-EINVAL, "the variable " PREFIX "%.*s is not a setting; the nearest is %s",
			                (int)strnlen(name, length < SETTING_NAME_MAX ? length : SETTING_NAME_MAX), name,
			                setting_variable(setting_nearest(name, length, NULL), variable));
		int error = assign(settings, setting, name + length + (name[length] != '\0'), FROM_VARIABLE,
		                   setting_variable(setting->name, variable));

		if (error)
			return error;
	}
	return 0;
}

/* @return How many of the @p count arguments made up a setting's flag, 0 if the first is not one, or an error. */
static int read_flag(struct til_settings *settings, char **arguments, int count)
{
	if (strncmp(arguments[0], "--", 2) != 0)
		return 0;
	const char *name = arguments[0] + 2;
	size_t length = strcspn(name, "=");
	const char *text = name[length] ? name + length + 1 : NULL;
	const struct setting *setting = setting_find(name, length);
	char place[SETTING_NAME_MAX];
	int taken = 1;

	if (!setting && !text && !strncmp(name, "no-", 3)) {
		setting = setting_find(name + 3, length - 3);
		if (setting && setting->kind != SETTING_SWITCH)
			return 0;
		text = "off";
	}
	if (!setting)
		return 0;
	snprintf(place, sizeof(place), "--%s", setting->name);
	if (!text && setting->kind == SETTING_SWITCH) {
		text = "on";
	} else if (!text) {
		/* EAL arguments start with dashes themselves. */
		if (count < 2 || !strcmp(arguments[1], "--") ||
		    (!setting->accumulates && !strncmp(arguments[1], "--", 2)))
			return til_fail(-EINVAL, "%s needs a value: %s", place, setting->argument);
		text = arguments[taken++];
	}
	int error = assign(settings, setting, text, FROM_FLAG, place);

	return error ? error : taken;
}

static int read_flags(struct til_settings *settings, int *argc, char **argv)
{
	int kept = 1, at = 1;

	while (at < *argc && strcmp(argv[at], "--") != 0) {
		int taken = read_flag(settings, argv + at, *argc - at);

		if (taken < 0)
			return taken;
		if (!taken)
			argv[kept++] = argv[at++];
		at += taken;
	}
	while (at < *argc)
		argv[kept++] = argv[at++];
	if (kept < *argc) {
		argv[kept] = NULL;
		*argc = kept;
	}
	return 0;
}

static int on_ini_entry(void *context, const struct setting *setting, const char *text, const char *place)
{
	struct til_settings *settings = context;
	const struct value *value = &settings->values[setting - settings_table];
	char joined[2 * SETTING_VALUE_MAX];

	if (value->source == FROM_FILE) {
		snprintf(joined, sizeof(joined), "%s %s", value->text, text);
		text = joined;
	}
	return assign(settings, setting, text, FROM_FILE, place);
}

static int read_sources(struct til_settings *settings, int *argc, char **argv)
{
	int error = read_variables(settings);

	if (!error && argc && argv)
		error = read_flags(settings, argc, argv);
	const struct value *config = value_of(settings, "config");

	if (!error && (config->source != FROM_DEFAULT || access(config->text, F_OK) == 0))
		error = settings_read_ini(config->text, on_ini_entry, settings);
	const char *interface = getenv("DMLC_INTERFACE");

	if (!error && interface && !til_settings_given(settings, "interface"))
		error = assign(settings, setting_find("interface", strlen("interface")), interface, FROM_FALLBACK,
		               "DMLC_INTERFACE");
	return error;
}

static void apply_log_level(const struct til_settings *settings)
{
	if (til_settings_given(settings, "log-level"))
		til_log_set_level((enum til_log_level)til_settings_number(settings, "log-level"));
}

static struct til_settings *allocate(void)
{
	struct til_settings *settings = calloc(1, sizeof(*settings) + settings_count * sizeof(struct value));

	if (settings)
		settings->count = settings_count;
	return settings;
}

static int hand_over(struct til_settings *made, int error, struct til_settings **settings)
{
	if (error)
		til_settings_free(made);
	*settings = error ? NULL : made;
	return error;
}

int til_settings_load(int *argc, char **argv, struct til_settings **settings)
{
	struct til_settings *loaded = allocate();
	int error = 0;

	if (!loaded)
		return out_of_memory();
	for (unsigned i = 0; !error && i < settings_count; i++)
		error = assign(loaded, &settings_table[i], "", FROM_DEFAULT, "the default");
	if (!error)
		error = read_sources(loaded, argc, argv);
	if (!error)
		apply_log_level(loaded);
	return hand_over(loaded, error, settings);
}

int til_settings_copy(const struct til_settings *from, struct til_settings **settings)
{
	if (!from)
		return til_settings_load(NULL, NULL, settings);
	struct til_settings *copy = allocate();
	int error = 0;

	if (!copy)
		return out_of_memory();
	for (unsigned i = 0; !error && i < from->count; i++) {
		const struct value *value = &from->values[i];

		error = store(&copy->values[i], value->source, value->number, value->text, value->place);
	}
	return hand_over(copy, error, settings);
}

void til_settings_free(struct til_settings *settings)
{
	for (unsigned i = 0; settings && i < settings->count; i++) {
		free(settings->values[i].text);
		free(settings->values[i].place);
	}
	free(settings);
}

int til_settings_set(struct til_settings *settings, const char *name, const char *value)
{
	const struct setting *setting = setting_find(name, strlen(name));
	char place[SETTING_NAME_MAX];

	if (!setting)
		return til_fail(-EINVAL, "there is no setting \"%.80s\"; the nearest is \"%s\"", name,
		                setting_nearest(name, strlen(name), NULL));
	snprintf(place, sizeof(place), "--%s", setting->name);
	int error = assign(settings, setting, value ? value : "", FROM_FLAG, place);

	if (!error && !strcmp(setting->name, "log-level"))
		apply_log_level(settings);
	return error;
}

bool til_settings_given(const struct til_settings *settings, const char *name)
{
	return value_of(settings, name)->source != FROM_DEFAULT;
}

const char *til_settings_place(const struct til_settings *settings, const char *name)
{
	return value_of(settings, name)->place;
}

const char *til_settings_text(const struct til_settings *settings, const char *name)
{
	return value_of(settings, name)->text;
}

int64_t til_settings_number(const struct til_settings *settings, const char *name)
{
	return value_of(settings, name)->number;
}

int til_settings_export(const struct til_settings *settings)
{
	for (unsigned i = 0; i < settings->count; i++) {
		const struct value *value = &settings->values[i];
		char variable[SETTING_NAME_MAX];

		setting_variable(settings_table[i].name, variable);
		/* Children inherit a fallback's own variable, and it must stay the weakest source there too. */
		if (value->source <= FROM_FALLBACK ? unsetenv(variable) : setenv(variable, value->text, 1))
			return out_of_memory();
	}
	return 0;
}

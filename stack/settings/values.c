#include "settings/table.h"

#include <arpa/inet.h>
#include <errno.h>
#include <net/if.h>
#include <string.h>
#include <strings.h>
#include <tillite/cpus.h>

#define DIGITS "0123456789"
#define SECOND INT64_C(1000000000)

struct unit {
	const char *spellings;
	int64_t scale;
};

static const struct unit no_units[] = {{"", 1}, {NULL}};
static const struct unit time_units[] = {
        {"|s|sec|second|seconds", SECOND},
        {"ns", 1},
        {"us|µs", 1000},
        {"ms", 1000000},
        {"m|min|minute|minutes", 60 * SECOND},
        {"h|hour|hours", 3600 * SECOND},
        {"d|day|days", 86400 * SECOND},
        {NULL},
};
static const struct unit size_units[] = {
        {"|b", 1},
        {"k|kb|kib", INT64_C(1) << 10},
        {"m|mb|mib", INT64_C(1) << 20},
        {"g|gb|gib", INT64_C(1) << 30},
        {"t|tb|tib", INT64_C(1) << 40},
        {NULL},
};

/* The index of @p word among @p choices, which have '|' between them, or -1. */
static int choose(const char *choices, const char *word, const char **listed)
{
	for (int index = 0;; index++) {
		size_t length = strcspn(choices, "|");

		if (length == strlen(word) && !strncasecmp(choices, word, length)) {
			if (listed)
				*listed = choices;
			return index;
		}
		if (!choices[length])
			return -1;
		choices += length + 1;
	}
}

/* Not strtod(), whose decimal point follows the host program's locale. */
static bool read_quantity(const char *text, const struct unit *units, int64_t *value)
{
	size_t whole = strspn(text, DIGITS);
	size_t decimals = text[whole] == '.' ? strspn(text + whole + 1, DIGITS) : 0;
	const char *suffix = text + whole + (decimals ? decimals + 1 : 0);
	__int128 digits = 0, divisor = 1;

	if (whole + decimals == 0 || whole + decimals > 20)
		return false;
	for (const char *at = text; at < suffix; at++)
		if (*at != '.')
			digits = digits * 10 + (*at - '0');
	while (decimals--)
		divisor *= 10;
	suffix += strspn(suffix, " ");
	for (const struct unit *unit = units; unit->spellings; unit++) {
		if (choose(unit->spellings, suffix, NULL) < 0)
			continue;
		digits *= unit->scale;
		*value = (int64_t)(digits / divisor);
		return digits / divisor <= INT64_MAX && (unit->scale > 1 || divisor == 1);
	}
	return false;
}

int til_parse_duration(const char *text, int64_t *nanoseconds)
{
	if (!read_quantity(text, time_units, nanoseconds))
		return til_fail(-EINVAL, "\"%.80s\" is not a time such as 250ms, 30s or 10m", text);
	return 0;
}

int til_parse_size(const char *text, int64_t *bytes)
{
	if (!read_quantity(text, size_units, bytes))
		return til_fail(-EINVAL, "\"%.80s\" is not a size such as 4096, 64M or 2G", text);
	return 0;
}

static int parse_number(const struct setting *setting, const char *text, int64_t *number)
{
	const struct unit *units = no_units;
	const char *what = "a whole number";
	int64_t least = 0, most = 0;

	if (setting->kind != SETTING_INTEGER) {
		units = setting->kind == SETTING_SIZE ? size_units : time_units;
		what = setting->kind == SETTING_SIZE ? "a size" : "a time";
	}
	read_quantity(setting->least, units, &least);
	read_quantity(setting->most, units, &most);
	if (!read_quantity(text, units, number) || *number < least || *number > most)
		return til_fail(-EINVAL, "must be %s from %s to %s", what, setting->least, setting->most);
	return 0;
}

static int parse_switch(const char *text, char *spelling, int64_t *number)
{
	int index = choose("off|on|0|1|false|true|no|yes", text, NULL);

	if (index < 0)
		return til_fail(-EINVAL, "must be on or off");
	*number = index % 2;
	snprintf(spelling, SETTING_VALUE_MAX, "%s", *number ? "on" : "off");
	return 0;
}

static int parse_choice(const struct setting *setting, const char *text, char *spelling, int64_t *number)
{
	const char *listed = NULL;

	*number = choose(setting->argument, text, &listed);
	if (*number < 0)
		return til_fail(-EINVAL, "must be one of %s", setting->argument);
	snprintf(spelling, SETTING_VALUE_MAX, "%.*s", (int)strlen(text), listed);
	return 0;
}

static int check_ip(const char *text, bool with_prefix)
{
	size_t length = with_prefix ? strcspn(text, "/") : strlen(text);
	char ip[INET6_ADDRSTRLEN + 1];
	struct in6_addr bytes;
	int64_t prefix = 0;

	snprintf(ip, sizeof(ip), "%.*s", (int)length, text);
	bool ipv6 = strchr(ip, ':');

	if (inet_pton(ipv6 ? AF_INET6 : AF_INET, ip, &bytes) != 1 ||
	    (text[length] && !read_quantity(text + length + 1, no_units, &prefix)) || prefix > (ipv6 ? 128 : 32))
		return til_fail(-EINVAL, "must be an IP address such as %s",
		                with_prefix ? "192.0.2.2/24 or 2001:db8::2/64" : "192.0.2.1 or 2001:db8::1");
	return 0;
}

static int check_host_port(const char *text)
{
	const char *colon = strrchr(text, ':');
	int64_t port;

	if (!colon || !read_quantity(colon + 1, no_units, &port) || port > UINT16_MAX || strpbrk(text, " /") ||
	    (text[0] == '[' ? colon[-1] != ']' : strchr(text, ':') != colon))
		return til_fail(-EINVAL, "must be a host and a port, such as node0:7400 or [2001:db8::1]:7400");
	return 0;
}

/* Commas or spaces part the items; the spelling kept has commas alone. */
static int parse_list(const struct setting *setting, const char *text, char *spelling)
{
	char copy[SETTING_VALUE_MAX], *rest = NULL;
	size_t used = 0;

	snprintf(copy, sizeof(copy), "%s", text);
	spelling[0] = '\0';
	for (char *item = strtok_r(copy, ", \t", &rest); item; item = strtok_r(NULL, ", \t", &rest)) {
		used += (size_t)snprintf(spelling + used, SETTING_VALUE_MAX - used, "%s%s", used ? "," : "", item);
		if (setting->kind == SETTING_CORES && til_parse_cpus(item, (uint16_t[TIL_MAX_CPUS]){0}) <= 0)
			return til_fail(-EINVAL, "must list CPUs below %d, such as 4-7 or 4,6", TIL_MAX_CPUS);
		if (setting->kind == SETTING_INTERFACES && (strlen(item) >= IFNAMSIZ || strchr(item, '/')))
			return til_fail(-EINVAL, "must list interfaces as `ip link` names them, such as eth0,eth1");
	}
	return used ? 0 : til_fail(-EINVAL, "must list at least one item");
}

int setting_parse(const struct setting *setting, const char *text, char spelling[SETTING_VALUE_MAX], int64_t *number)
{
	*number = 0;
	snprintf(spelling, SETTING_VALUE_MAX, "%s", text);
	switch (setting->kind) {
	case SETTING_TEXT:
		return 0;
	case SETTING_SWITCH:
		return parse_switch(text, spelling, number);
	case SETTING_CHOICE:
		return parse_choice(setting, text, spelling, number);
	case SETTING_INTEGER:
	case SETTING_SIZE:
	case SETTING_DURATION:
		return parse_number(setting, text, number);
	case SETTING_IP:
	case SETTING_CIDR:
		return check_ip(text, setting->kind == SETTING_CIDR);
	case SETTING_HOST_PORT:
		return check_host_port(text);
	case SETTING_CORES:
	case SETTING_INTERFACES:
		return parse_list(setting, text, spelling);
	}
	return 0;
}

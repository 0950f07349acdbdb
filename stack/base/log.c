#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <tillite/base.h>

static atomic_int finest_level = TIL_LOG_INFO;
static char process_name[48];

void til_log_set_level(enum til_log_level level)
{
	finest_level = level;
}

void til_log_set_name(const char *name)
{
	snprintf(process_name, sizeof(process_name), " %s", name);
}

void til_log(enum til_log_level level, const char *format, ...)
{
	static const char *const prefixes[] = {"error: ", "warning: ", "", "debug: "};
	char line[2 * TIL_ERROR_MAX];
	va_list arguments;

	if ((int)level > finest_level)
		return;
	va_start(arguments, format);
	vsnprintf(line, sizeof(line), format, arguments);
	va_end(arguments);
	fprintf(stderr, "tillite%s: %s%s\n", process_name, prefixes[level], line);
}

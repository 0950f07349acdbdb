#include "host/sysfs.h"

#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static TIL_PRINTF(3, 0) void join(char full[PATH_MAX], const char *root, const char *format, va_list arguments)
{
	size_t used = (size_t)snprintf(full, PATH_MAX, "%s/", root);

	if (used < PATH_MAX)
		vsnprintf(full + used, PATH_MAX - used, format, arguments);
}

static bool read_line(const char *path, char text[SYSFS_TEXT_MAX])
{
	FILE *file = fopen(path, "re");
	bool found = file && fgets(text, SYSFS_TEXT_MAX, file);

	text[found ? strcspn(text, "\r\n") : 0] = '\0';
	if (file)
		fclose(file);
	return found;
}

const char *sysfs_root(const struct til_settings *settings)
{
	return settings ? til_settings_text(settings, "sysfs-root") : "/sys";
}

bool sysfs_text(const char *root, char text[SYSFS_TEXT_MAX], const char *path, ...)
{
	char full[PATH_MAX];
	va_list arguments;

	va_start(arguments, path);
	join(full, root, path, arguments);
	va_end(arguments);
	return read_line(full, text);
}

long long sysfs_number(const char *root, long long fallback, const char *path, ...)
{
	char full[PATH_MAX], text[SYSFS_TEXT_MAX], *end;
	va_list arguments;

	va_start(arguments, path);
	join(full, root, path, arguments);
	va_end(arguments);
	read_line(full, text);

	long long number = strtoll(text, &end, 10);

	return end == text ? fallback : number;
}

void sysfs_target(const char *root, char *name, size_t size, const char *path, ...)
{
	char full[PATH_MAX], target[PATH_MAX];
	va_list arguments;

	va_start(arguments, path);
	join(full, root, path, arguments);
	va_end(arguments);
	snprintf(name, size, "%s", realpath(full, target) ? strrchr(target, '/') + 1 : "");
}

void sysfs_glob(const char *root, glob_t *found, const char *pattern, ...)
{
	char literal_root[PATH_MAX], full[PATH_MAX];
	size_t used = 0, skip = strlen(root) + 1;
	va_list arguments;

	for (const char *at = root; *at && used + 2 < sizeof(literal_root); at++) {
		if (strchr("*?[\\", *at))
			literal_root[used++] = '\\';
		literal_root[used++] = *at;
	}
	literal_root[used] = '\0';
	va_start(arguments, pattern);
	join(full, literal_root, pattern, arguments);
	va_end(arguments);
	*found = (glob_t){0};
	glob(full, 0, NULL, found);
	for (size_t i = 0; i < found->gl_pathc; i++) {
		char *path = found->gl_pathv[i];
		size_t length = strlen(path);

		if (length >= skip)
			memmove(path, path + skip, length - skip + 1);
	}
}

/* Files under the sysfs-root setting. Each path is a printf format, relative to that root. */
#ifndef TILLITE_ENGINE_SYSFS_H
#define TILLITE_ENGINE_SYSFS_H

#include <glob.h>
#include <tillite/settings.h>

enum {
	SYSFS_TEXT_MAX = 4096
};

const char *sysfs_root(const struct til_settings *settings);
/* The first line, without its end. @return Whether it could be read. */
bool sysfs_text(const char *root, char text[SYSFS_TEXT_MAX], const char *path, ...) TIL_PRINTF(3, 4);
long long sysfs_number(const char *root, long long fallback, const char *path, ...) TIL_PRINTF(3, 4);
/* The last part of where the path really leads; "" if nowhere. */
void sysfs_target(const char *root, char *name, size_t size, const char *path, ...) TIL_PRINTF(4, 5);
/* The paths that match, relative to the root again. Free them with globfree(). */
void sysfs_glob(const char *root, glob_t *found, const char *pattern, ...) TIL_PRINTF(3, 4);

#endif

/* Reading /sys, or the folder that the setting `sysfs-root` puts in its place. A path is a printf format, below it. */
#ifndef TILLITE_HOST_SYSFS_H
#define TILLITE_HOST_SYSFS_H

#include <glob.h>
#include <tillite/settings.h>

enum {
	SYSFS_TEXT_MAX = 4096
};

const char *sysfs_root(const struct til_settings *settings);
/* Read a file's first line, without the line break. @return Whether it could be read. */
bool sysfs_text(const char *root, char text[SYSFS_TEXT_MAX], const char *path, ...) TIL_PRINTF(3, 4);
long long sysfs_number(const char *root, long long fallback, const char *path, ...) TIL_PRINTF(3, 4);
/* Follow a symbolic link and give the last component of its target; "" if there is none. */
void sysfs_target(const char *root, char *name, size_t size, const char *path, ...) TIL_PRINTF(4, 5);
/* The paths that match, also relative to the root. Free them with globfree(). */
void sysfs_glob(const char *root, glob_t *found, const char *pattern, ...) TIL_PRINTF(3, 4);

#endif

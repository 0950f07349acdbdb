/*
 * Preloaded by `tillite verbs`. It answers for the few files that the kernel would have made for tillite0, and that
 * programs look at without asking libibverbs. Every other path goes to the C library untouched.
 */
#undef _FILE_OFFSET_BITS /* Each function is defined under its own name, not its 64-bit twin's. */
#undef _FORTIFY_SOURCE

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEVICE_NODE "/dev/infiniband/tillite0"
#define SYSFS "/sys/class/infiniband/tillite0/"
/* Set by `tillite verbs` to the interface whose address is the GID. */
#define NETDEV_VARIABLE "TIL_VERBS_NETDEV"

enum {
	REDIRECTED_MAX = 64
};

static void *find_next(void *_Atomic *cached, const char *name)
{
	if (!*cached)
		*cached = dlsym(RTLD_NEXT, name);
	return *cached;
}

/* The function that this library hides. The calling function declares `next`. */
#define NEXT(name) ((__typeof__(&(name)))find_next(&next, #name))

/* The rest of @path after @prefix, or NULL. The C library's headers promise that a path is not null, but callers do
 * not. */
static const char *after(const char *volatile path, const char *prefix)
{
	const char *checked = path;

	return checked && !strncmp(checked, prefix, strlen(prefix)) ? checked + strlen(prefix) : NULL;
}

static bool names(const char *rest, const char *name)
{
	const char *end = after(rest, name);

	return end && (!*end || !strcmp(end, "/"));
}

/* UCX skips a device whose node it cannot use. Others list device/net to learn the interface. */
static const char *redirect(const char *path, char redirected[REDIRECTED_MAX])
{
	if (names(path, DEVICE_NODE))
		return "/dev/null";
	if (!names(after(path, SYSFS), "device/net") || !getenv(NETDEV_VARIABLE))
		return path;
	snprintf(redirected, REDIRECTED_MAX, "/sys/class/net/%s/..", getenv(NETDEV_VARIABLE));
	return redirected;
}

#define REDIRECT(path) redirect(path, (char[REDIRECTED_MAX]){0})

/* A descriptor with the contents of one of the device's attributes, or -1 if @path is not one. */
static int open_attribute(const char *path)
{
	const char *rest = after(path, SYSFS), *text = NULL;

	if (names(rest, "ports/1/gid_attrs/types/0"))
		text = "RoCE v2";
	else if (names(rest, "ports/1/gid_attrs/ndevs/0"))
		text = getenv(NETDEV_VARIABLE);
	int fd = text ? memfd_create("tillite0", MFD_CLOEXEC) : -1;

	if (fd >= 0) {
		dprintf(fd, "%s\n", text);
		lseek(fd, 0, SEEK_SET);
	}
	return fd;
}

static mode_t mode_argument(int flags, va_list arguments)
{
	return flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0;
}

#define DEFINE_OPEN(name)                                                                                              \
	int name(const char *path, int flags, ...)                                                                     \
	{                                                                                                              \
		static void *_Atomic next;                                                                             \
		int fd = open_attribute(path);                                                                         \
		va_list arguments;                                                                                     \
                                                                                                                       \
		va_start(arguments, flags);                                                                            \
		if (fd < 0)                                                                                            \
			fd = NEXT(name)(path, flags, mode_argument(flags, arguments));                                 \
		va_end(arguments);                                                                                     \
		return fd;                                                                                             \
	}

#define DEFINE_FOPEN(name)                                                                                             \
	FILE *name(const char *path, const char *mode)                                                                 \
	{                                                                                                              \
		static void *_Atomic next;                                                                             \
		int fd = open_attribute(path);                                                                         \
                                                                                                                       \
		return fd < 0 ? NEXT(name)(path, mode) : fdopen(fd, mode);                                             \
	}

#define DEFINE_STAT(name)                                                                                              \
	int name(const char *path, struct name *status)                                                                \
	{                                                                                                              \
		static void *_Atomic next;                                                                             \
                                                                                                                       \
		return NEXT(name)(REDIRECT(path), status);                                                             \
	}

DEFINE_OPEN(open)
DEFINE_OPEN(open64)
DEFINE_FOPEN(fopen)
DEFINE_FOPEN(fopen64)
DEFINE_STAT(stat)
DEFINE_STAT(stat64)

int statx(int folder, const char *path, int flags, unsigned mask, struct statx *status)
{
	static void *_Atomic next;

	return NEXT(statx)(folder, REDIRECT(path), flags, mask, status);
}

int access(const char *path, int mode)
{
	static void *_Atomic next;

	return NEXT(access)(REDIRECT(path), mode);
}

DIR *opendir(const char *path)
{
	static void *_Atomic next;

	return NEXT(opendir)(REDIRECT(path));
}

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
#include <stdatomic.h>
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

/* The latest listing of device/net, which is that of all interfaces less the others. */
static DIR *_Atomic net_folder;

static void *find_next(void *_Atomic *cached, const char *name)
{
	if (!*cached)
		*cached = dlsym(RTLD_NEXT, name);
	return *cached;
}

/* The function that this library hides. The calling function declares `next`. */
#define NEXT(name) ((__typeof__(&(name)))find_next(&next, #name))

/* The rest of @path after @prefix, or NULL. A caller may pass NULL, which the C library's headers rule out. */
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

static bool names_net_folder(const char *path)
{
	return names(after(path, SYSFS), "device/net");
}

/* UCX skips a device whose node it cannot use. Others list device/net to learn the interface. */
static const char *redirect(const char *path)
{
	if (names(path, DEVICE_NODE))
		return "/dev/null";
	return names_net_folder(path) ? "/sys/class/net" : path;
}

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
		return NEXT(name)(redirect(path), status);                                                             \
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

	return NEXT(statx)(folder, redirect(path), flags, mask, status);
}

int access(const char *path, int mode)
{
	static void *_Atomic next;

	return NEXT(access)(redirect(path), mode);
}

DIR *opendir(const char *path)
{
	static void *_Atomic next;
	DIR *folder = NEXT(opendir)(redirect(path));

	if (names_net_folder(path))
		net_folder = folder;
	return folder;
}

int closedir(DIR *folder)
{
	static void *_Atomic next;
	DIR *expected = folder;

	atomic_compare_exchange_strong(&net_folder, &expected, NULL);
	return NEXT(closedir)(folder);
}

static bool is_hidden(const DIR *folder, const char *name)
{
	return folder == net_folder && !names(getenv(NETDEV_VARIABLE), name);
}

#define DEFINE_READDIR(name, type)                                                                                     \
	struct type *name(DIR *folder)                                                                                 \
	{                                                                                                              \
		static void *_Atomic next;                                                                             \
		struct type *entry;                                                                                    \
                                                                                                                       \
		while ((entry = NEXT(name)(folder)) && is_hidden(folder, entry->d_name))                               \
			;                                                                                              \
		return entry;                                                                                          \
	}

DEFINE_READDIR(readdir, dirent)
DEFINE_READDIR(readdir64, dirent64)

#include "engine/eal_files.h"
#include "engine/guest.h"

#include <dirent.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	MOST_FILES = 512
};

struct files {
	int fds[MOST_FILES];
	unsigned count;
};

/* The application may have such files of its own, as NCCL does. */
static struct files dpdks, others;

static bool has(const struct files *files, int fd)
{
	for (unsigned i = 0; i < files->count; i++)
		if (files->fds[i] == fd)
			return true;
	return false;
}

static bool is_memory_or_device(const char *target)
{
	static const char *const prefixes[] = {"/memfd:nohuge", "/dev/infiniband/", "/dev/vfio/", "/dev/uio",
	                                       "anon_inode:[vfio"};

	for (size_t i = 0; i < sizeof(prefixes) / sizeof(*prefixes); i++)
		if (!strncmp(target, prefixes[i], strlen(prefixes[i])))
			return true;
	return false;
}

static void list_all_but(const struct files *except, struct files *found)
{
	DIR *folder = opendir("/proc/self/fd");

	found->count = 0;
	for (struct dirent *entry; folder && found->count < MOST_FILES && (entry = readdir(folder));) {
		int fd = (int)strtol(entry->d_name, NULL, 10);
		char target[32] = "";

		if (readlinkat(dirfd(folder), entry->d_name, target, sizeof(target) - 1) > 0 &&
		    is_memory_or_device(target) && !has(except, fd))
			found->fds[found->count++] = fd;
	}
	if (folder)
		closedir(folder);
}

void eal_files_before(void)
{
	for (unsigned i = 0; i < dpdks.count; i++)
		guest_disown(dpdks.fds[i]);
	list_all_but(&dpdks, &others);
}

void eal_files_after(void)
{
	list_all_but(&others, &dpdks);
	for (unsigned i = 0; i < dpdks.count; i++)
		guest_adopt(dpdks.fds[i]);
}

#include "run/trim.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdint.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <tillite/stack.h>
#include <unistd.h>

#define NANOSECOND_PCAP_MAGIC 0xa1b23c4d

enum {
	FILE_HEADER_BYTES = 24,
	RECORD_HEADER_BYTES = 16,
	CAPTURED_LENGTH_AT = 8
};

static uint32_t number_at(const uint8_t *bytes)
{
	uint32_t number;

	memcpy(&number, bytes, sizeof(number));
	return number;
}

/* The offset at which the last whole frame ends. Damage that an interrupted write cannot explain is left alone. */
static size_t whole_length(const uint8_t *file, size_t size)
{
	size_t end = FILE_HEADER_BYTES;

	if (number_at(file) != NANOSECOND_PCAP_MAGIC)
		return size;
	while (end + RECORD_HEADER_BYTES <= size) {
		size_t captured = number_at(file + end + CAPTURED_LENGTH_AT);

		if (captured > TIL_MAX_FRAME)
			return size;
		if (end + RECORD_HEADER_BYTES + captured > size)
			break;
		end += RECORD_HEADER_BYTES + captured;
	}
	return end;
}

static void trim(int fd, const char *name)
{
	struct stat status;

	/* A process that is still writing the file holds this lock. */
	if (flock(fd, LOCK_EX | LOCK_NB) != 0 || fstat(fd, &status) != 0 || status.st_size < FILE_HEADER_BYTES)
		return;
	size_t size = (size_t)status.st_size;
	uint8_t *file = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);

	if (file == MAP_FAILED)
		return;
	size_t whole = whole_length(file, size);

	munmap(file, size);
	if (whole < size && ftruncate(fd, (off_t)whole) != 0)
		til_log(TIL_LOG_WARNING, "the last frame of %s is cut short", name);
}

void trim_pcap_folder(const char *folder)
{
	DIR *entries = opendir(folder);

	if (!entries)
		return;
	for (struct dirent *entry; (entry = readdir(entries));) {
		if (fnmatch("*-[0-9]*.pcap", entry->d_name, 0) != 0)
			continue;
		int fd = openat(dirfd(entries), entry->d_name, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);

		if (fd >= 0) {
			trim(fd, entry->d_name);
			close(fd);
		}
	}
	closedir(entries);
}

#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* Writing back as we go keeps the final fsync(), which cannot be cancelled, short. */
enum {
	FLUSH_BYTES = 64 << 20
};

int ps_path_format(char path[PATH_MAX], const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	int length = vsnprintf(path, PATH_MAX, format, arguments);

	va_end(arguments);
	return length < PATH_MAX ? 0 : til_fail(-ENAMETOOLONG, "the path %.100s... is too long", path);
}

int ps_fail_errno(const char *verb, const char *path)
{
	int error = errno;
	const char *cure = error == ENOSPC || error == EDQUOT ? "; free some space, or choose another folder" : "";

	return til_fail(-error, "cannot %s %s: %s%s", verb, path, strerror(error), cure);
}

int ps_fail_memory(void)
{
	return til_fail(-ENOMEM, "no memory for a checkpoint");
}

int ps_file_create(struct ps_file *file, const char *path, uint64_t bytes)
{
	struct rlimit limit;

	*file = (struct ps_file){.fd = -1, .bytes = bytes};
	snprintf(file->path, sizeof(file->path), "%s", path);
	/* Writing past this limit raises a signal that would kill the server. */
	if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < bytes)
		return til_fail(-EFBIG,
		                "%s needs %" PRIu64 " bytes but files are limited to %" PRIu64 "; raise `ulimit -f`",
		                path, bytes, (uint64_t)limit.rlim_cur);
	file->fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
	if (file->fd < 0)
		return ps_fail_errno("create", path);
	if (fallocate(file->fd, 0, 0, (off_t)bytes) && (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
		char verb[64];

		snprintf(verb, sizeof(verb), "write %" PRIu64 " bytes to", bytes);
		return ps_file_finish(file, ps_fail_errno(verb, path));
	}
	return 0;
}

int ps_file_write(struct ps_file *file, uint64_t offset, const void *data, size_t bytes)
{
	for (size_t done = 0; done < bytes;) {
		ssize_t written = pwrite(file->fd, (const char *)data + done, bytes - done, (off_t)(offset + done));

		if (written < 0 && errno != EINTR)
			return ps_fail_errno("write", file->path);
		done += written > 0 ? (size_t)written : 0;
	}
	file->unflushed += bytes;
	if (file->unflushed >= FLUSH_BYTES) {
		sync_file_range(file->fd, 0, 0, SYNC_FILE_RANGE_WRITE);
		file->unflushed = 0;
	}
	return 0;
}

int ps_file_finish(struct ps_file *file, int status)
{
	if (!status && fsync(file->fd))
		status = ps_fail_errno("write", file->path);
	if (close(file->fd) && !status)
		status = ps_fail_errno("write", file->path);
	if (status)
		unlink(file->path);
	file->fd = -1;
	return status;
}

int ps_file_open(struct ps_file *file, const char *path)
{
	struct stat status;

	snprintf(file->path, sizeof(file->path), "%s", path);
	file->fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	if (file->fd < 0)
		return errno == ENOENT ? til_fail(-EBADMSG, "%s is missing", path) : ps_fail_errno("open", path);
	if (fstat(file->fd, &status) || !S_ISREG(status.st_mode)) {
		ps_file_close(file);
		return til_fail(-EBADMSG, "%s is not a plain file", path);
	}
	file->bytes = (uint64_t)status.st_size;
	return 0;
}

int ps_file_read(const struct ps_file *file, uint64_t offset, void *data, size_t bytes)
{
	for (size_t done = 0; done < bytes;) {
		ssize_t got = pread(file->fd, (char *)data + done, bytes - done, (off_t)(offset + done));

		if (got == 0)
			return til_fail(-EBADMSG, "%s is damaged: it was cut short while being read", file->path);
		if (got < 0 && errno != EINTR)
			return ps_fail_errno("read", file->path);
		done += got > 0 ? (size_t)got : 0;
	}
	return 0;
}

void ps_file_close(struct ps_file *file)
{
	if (file->fd >= 0)
		close(file->fd);
	file->fd = -1;
}

int ps_sync_folder(const char *path)
{
	int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	/* Some network file systems cannot sync a folder, and have no need to. */
	int status = fd < 0 || (fsync(fd) && errno != EINVAL) ? ps_fail_errno("sync", path) : 0;

	if (fd >= 0)
		close(fd);
	return status;
}

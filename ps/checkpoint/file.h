/* Files that are read or written at offsets, with errors that name them. */
#ifndef PS_FILE_H
#define PS_FILE_H

#include <limits.h>
#include <tillite/base.h>

struct ps_file {
	int fd;
	uint64_t bytes;
	uint64_t unflushed;
	char path[PATH_MAX];
};

int ps_path_format(char path[PATH_MAX], const char *format, ...) TIL_PRINTF(2, 3);
/* Fail with errno, as "cannot VERB PATH: ...". */
int ps_fail_errno(const char *verb, const char *path);
int ps_fail_memory(void);

/* Make a new file of @bytes. Its space is claimed at once, so that a full disk shows before any work is done. */
int ps_file_create(struct ps_file *file, const char *path, uint64_t bytes);
int ps_file_write(struct ps_file *file, uint64_t offset, const void *data, size_t bytes);
/* Close a created file: durably if @status is 0, and otherwise removing it. Returns the first error. */
int ps_file_finish(struct ps_file *file, int status);

int ps_file_open(struct ps_file *file, const char *path);
int ps_file_read(const struct ps_file *file, uint64_t offset, void *data, size_t bytes);
void ps_file_close(struct ps_file *file);

/* Make a folder's list of names durable. */
int ps_sync_folder(const char *path);

#endif

/*
 * Writes one range of a file from start to end. A long range bypasses the page cache and is left to the kernel's
 * asynchronous I/O, since filling the cache and writing it back take milliseconds of a core at a time, in threads
 * that no lcore controls. Where the system refuses that, and for a range's unaligned ends, it makes plain writes.
 */
#ifndef PS_STREAM_H
#define PS_STREAM_H

#include "file.h"

#include <linux/aio_abi.h>

#define PS_STREAM_BUFFERS 8

struct ps_stream {
	struct ps_file *file;
	uint64_t offset; /* Where the buffer that is being filled belongs. */
	size_t filled;
	unsigned current;
	char *buffers; /* NULL if all writes are plain. */
	int direct_fd;
	aio_context_t context;
	struct iocb writes[PS_STREAM_BUFFERS]; /* With no bytes while that buffer is free. */
};

void ps_stream_open(struct ps_stream *stream, struct ps_file *file, uint64_t offset, uint64_t bytes);
int ps_stream_write(struct ps_stream *stream, const void *data, size_t bytes);
/* Write the rest if @status is 0, and wait for all of it. Returns the first error. ps_file_finish() makes it durable.
 */
int ps_stream_close(struct ps_stream *stream, int status);

#endif

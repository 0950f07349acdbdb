#include "stream.h"

#include "store/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
	BUFFER_BYTES = 512 << 10,
	ALL_BUFFERS_BYTES = PS_STREAM_BUFFERS * BUFFER_BYTES,
	ALIGNMENT = 64 << 10, /* Of direct writes: at least a disk's block, and a page. */
	/* Below this, the tens of milliseconds that the kernel takes to free a context would outweigh the writes. */
	SHORTEST_DIRECT_BYTES = 16 << 20,
};

static void release(struct ps_stream *stream)
{
	/* This waits for any write that is still under way. */
	if (stream->context)
		syscall(SYS_io_destroy, stream->context);
	if (stream->direct_fd >= 0)
		close(stream->direct_fd);
	ps_memory_unmap(stream->buffers, ALL_BUFFERS_BYTES);
	*stream = (struct ps_stream){stream->file, stream->offset, .direct_fd = -1};
}

void ps_stream_open(struct ps_stream *stream, struct ps_file *file, uint64_t offset, uint64_t bytes)
{
	*stream = (struct ps_stream){file, offset, .direct_fd = -1};
	if (bytes < SHORTEST_DIRECT_BYTES)
		return;
	stream->direct_fd = open(file->path, O_WRONLY | O_DIRECT | O_CLOEXEC);
	if (stream->direct_fd < 0 || syscall(SYS_io_setup, PS_STREAM_BUFFERS, &stream->context) ||
	    !(stream->buffers = ps_memory_map(ALL_BUFFERS_BYTES, -1, PS_MEMORY_HUGE)))
		release(stream);
}

/* A direct write that was refused, failed or fell short is made again plainly, which also names any error. */
static int end_write(struct ps_stream *stream, struct iocb *write, bool is_whole)
{
	size_t bytes = write->aio_nbytes;

	write->aio_nbytes = 0;
	return is_whole ? 0 : ps_file_write(stream->file, (uint64_t)write->aio_offset, (void *)write->aio_buf, bytes);
}

static int await_buffer(struct ps_stream *stream, unsigned buffer)
{
	int status = 0;

	while (!status && stream->writes[buffer].aio_nbytes) {
		struct io_event event = {0};

		if (syscall(SYS_io_getevents, stream->context, 1L, 1L, &event, NULL) == 1) {
			struct iocb *write = &stream->writes[event.data];

			status = end_write(stream, write, event.res == (int64_t)write->aio_nbytes);
		} else if (errno != EINTR) {
			status = ps_fail_errno("write", stream->file->path);
		}
	}
	return status;
}

static char *current_buffer(const struct ps_stream *stream)
{
	return stream->buffers + (size_t)stream->current * BUFFER_BYTES;
}

static int submit(struct ps_stream *stream)
{
	struct iocb *write = &stream->writes[stream->current];

	*write = (struct iocb){
	        .aio_data = stream->current,
	        .aio_lio_opcode = IOCB_CMD_PWRITE,
	        .aio_fildes = (uint32_t)stream->direct_fd,
	        .aio_buf = (uintptr_t)current_buffer(stream),
	        .aio_nbytes = BUFFER_BYTES,
	        .aio_offset = (int64_t)stream->offset,
	};

	int status = syscall(SYS_io_submit, stream->context, 1L, &write) == 1 ? 0 : end_write(stream, write, false);

	stream->offset += BUFFER_BYTES;
	stream->filled = 0;
	stream->current = (stream->current + 1) % PS_STREAM_BUFFERS;
	return status ? status : await_buffer(stream, stream->current);
}

int ps_stream_write(struct ps_stream *stream, const void *data, size_t bytes)
{
	size_t done = stream->buffers ? til_min(bytes, -stream->offset % ALIGNMENT) : bytes;
	int status = done ? ps_file_write(stream->file, stream->offset, data, done) : 0;

	stream->offset += done;
	for (size_t step; !status && done < bytes; done += step) {
		step = til_min(bytes - done, BUFFER_BYTES - stream->filled);
		memcpy(current_buffer(stream) + stream->filled, (const char *)data + done, step);
		stream->filled += step;
		if (stream->filled == BUFFER_BYTES)
			status = submit(stream);
	}
	return status;
}

int ps_stream_close(struct ps_stream *stream, int status)
{
	for (unsigned buffer = 0; !status && buffer < PS_STREAM_BUFFERS; buffer++)
		status = await_buffer(stream, buffer);
	if (!status && stream->filled)
		status = ps_file_write(stream->file, stream->offset, current_buffer(stream), stream->filled);
	release(stream);
	return status;
}

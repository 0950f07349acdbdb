#include "inspect/capture_output.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

enum {
	FILE_HEADER_BYTES = 24,
	RECORD_HEADER_BYTES = 16
};

/* job.pcap becomes job-00001.pcap, job-00002.pcap and so on. */
static void name_file(const struct capture_output *output, int64_t number, char name[PATH_MAX])
{
	size_t stem = strlen(output->path);

	if (stem > 5 && !strcmp(output->path + stem - 5, ".pcap"))
		stem -= 5;
	if (output->rotate_bytes || output->rotate_ns)
		snprintf(name, PATH_MAX, "%.*s-%05" PRId64 ".pcap", (int)stem, output->path, number);
	else
		snprintf(name, PATH_MAX, "%s", output->path);
}

static int fail_to_write(const struct capture_output *output)
{
	return til_fail(errno ? -errno : -EIO, "cannot write %s: %s",
	                strcmp(output->path, "-") ? output->current : "to standard output", strerror(errno));
}

/* Frames hold a job's data, so a new file is for its owner alone. */
static FILE *create_stream(const char *name)
{
	int fd = strcmp(name, "-") ? open(name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600) : dup(STDOUT_FILENO);
	FILE *stream = fd < 0 ? NULL : fdopen(fd, "w");
	static char buffer[1 << 18];

	if (stream)
		setvbuf(stream, buffer, _IOFBF, sizeof(buffer));
	else if (fd >= 0)
		close(fd);
	return stream;
}

int output_open(struct capture_output *output)
{
	int snap_length =
	        output->snap_length && output->snap_length < UINT16_MAX ? (int)output->snap_length : UINT16_MAX;
	pcap_t *format = pcap_open_dead_with_tstamp_precision(DLT_EN10MB, snap_length, PCAP_TSTAMP_PRECISION_NANO);
	char oldest[PATH_MAX];

	if (!format)
		return til_fail(-ENOMEM, "out of memory");
	name_file(output, ++output->files, output->current);
	FILE *stream = create_stream(output->current);

	output->dumper = stream ? pcap_dump_fopen(format, stream) : NULL;
	int error = output->dumper ? output_flush(output) : fail_to_write(output);

	pcap_close(format);
	output->bytes_in_file = FILE_HEADER_BYTES;
	output->opened_ns = til_clock_ns();
	if (!error && output->keep && output->files > output->keep) {
		name_file(output, output->files - output->keep, oldest);
		unlink(oldest);
	}
	return error;
}

static bool is_full(const struct capture_output *output, int64_t more_bytes)
{
	if (output->bytes_in_file == FILE_HEADER_BYTES)
		return false;
	return (output->rotate_bytes && output->bytes_in_file + more_bytes > output->rotate_bytes) ||
	       (output->rotate_ns && til_clock_ns() - output->opened_ns >= (uint64_t)output->rotate_ns);
}

int output_add(struct capture_output *output, const struct til_captured_frame *frame)
{
	struct pcap_pkthdr header = {
	        .ts = {(time_t)(frame->time_ns / 1000000000), (suseconds_t)(frame->time_ns % 1000000000)},
	        .caplen = frame->captured_length,
	        .len = frame->length,
	};

	if (is_full(output, RECORD_HEADER_BYTES + header.caplen)) {
		int error = output_close(output);

		if (error || (error = output_open(output)))
			return error;
	}
	pcap_dump((u_char *)output->dumper, &header, frame->data);
	output->bytes_in_file += RECORD_HEADER_BYTES + header.caplen;
	return ferror(pcap_dump_file(output->dumper)) ? fail_to_write(output) : 0;
}

int output_flush(struct capture_output *output)
{
	return pcap_dump_flush(output->dumper) == 0 ? 0 : fail_to_write(output);
}

int output_close(struct capture_output *output)
{
	if (!output->dumper)
		return 0;
	int error = output_flush(output);

	pcap_dump_close(output->dumper);
	output->dumper = NULL;
	return error;
}

/* Where `tillite capture` writes: standard output, a file, or a series of files. */
#ifndef TILLITE_COMMAND_CAPTURE_OUTPUT_H
#define TILLITE_COMMAND_CAPTURE_OUTPUT_H

#include <limits.h>
#include <pcap/pcap.h>
#include <tillite/attach.h>

struct capture_output {
	const char *path; /* "-" for standard output. */
	int64_t snap_length;
	int64_t rotate_bytes, rotate_ns, keep; /* 0 for no limit. */

	pcap_dumper_t *dumper;
	char current[PATH_MAX];
	int64_t files, bytes_in_file;
	uint64_t opened_ns;
};

int output_open(struct capture_output *output);
int output_add(struct capture_output *output, const struct til_captured_frame *frame);
int output_flush(struct capture_output *output);
int output_close(struct capture_output *output);

#endif

#include "inspect/pcap_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* Holds a whole burst, so that each write ends at a frame's end. */
enum {
	BUFFER_BYTES = 512 << 10,
	MOST_FILES_WITH_ONE_STEM = 10000
};

/* Like `mkdir -p`. Errors are ignored here, since creating the file then fails with the reason. */
static void make_folders(const char *folder)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/", folder);
	for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
		*slash = '\0';
		mkdir(path, 0777);
		*slash = '/';
	}
}

static int create_unused(char path[PATH_MAX], const char *folder, const char *stem)
{
	int fd = -1;

	make_folders(folder);
	errno = EEXIST;
	for (int n = 1; fd < 0 && errno == EEXIST && n <= MOST_FILES_WITH_ONE_STEM; n++) {
		if (n == 1)
			snprintf(path, PATH_MAX, "%s/%s.pcap", folder, stem);
		else
			snprintf(path, PATH_MAX, "%s/%s-%d.pcap", folder, stem, n);
		fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	}
	return fd;
}

int pcap_file_create(struct pcap_file *file, const char *folder, const char *stem, int snap_length)
{
	int fd = create_unused(file->path, folder, stem);

	if (fd < 0)
		return til_fail(-errno, "cannot create a capture in %s: %s", folder, strerror(errno));
	/* Tells `tillite run`, which trims the files of killed processes, that this one is in use. */
	flock(fd, LOCK_SH);
	pcap_t *format = pcap_open_dead_with_tstamp_precision(DLT_EN10MB, snap_length, PCAP_TSTAMP_PRECISION_NANO);
	FILE *stream = NULL;

	file->dumper = NULL;
	file->buffer = malloc(BUFFER_BYTES);
	if (format && file->buffer && (stream = fdopen(fd, "w"))) {
		setvbuf(stream, file->buffer, _IOFBF, BUFFER_BYTES);
		file->dumper = pcap_dump_fopen(format, stream);
	}
	if (format)
		pcap_close(format);
	if (!stream)
		close(fd);
	int error = file->dumper ? pcap_file_flush(file) : til_fail(-ENOMEM, "no memory to write %s", file->path);

	if (error) {
		pcap_file_close(file);
		unlink(file->path);
	}
	return error;
}

void pcap_file_add(struct pcap_file *file, uint64_t time_ns, const uint8_t *data, uint32_t kept, uint32_t length)
{
	struct pcap_pkthdr header = {
	        .ts = {.tv_sec = (time_t)(time_ns / 1000000000), .tv_usec = (suseconds_t)(time_ns % 1000000000)},
	        .caplen = kept,
	        .len = length,
	};

	pcap_dump((u_char *)file->dumper, &header, data);
}

int pcap_file_flush(struct pcap_file *file)
{
	if (pcap_dump_flush(file->dumper) != 0 || ferror(pcap_dump_file(file->dumper)))
		return til_fail(errno ? -errno : -EIO, "cannot write %s: %s", file->path, strerror(errno));
	return 0;
}

void pcap_file_close(struct pcap_file *file)
{
	if (file->dumper)
		pcap_dump_close(file->dumper);
	free(file->buffer);
	file->dumper = NULL;
	file->buffer = NULL;
}

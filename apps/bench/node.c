#include "node.h"

#include <errno.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct node node;

void node_die(const char *format, ...)
{
	char text[2 * TIL_ERROR_MAX];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	fprintf(stderr, "tillite-bench: %s %s: %s\n", node.system ? node.system->name : "a",
	        node.is_server ? "server" : "worker", text);
	_exit(1);
}

int node_check(int status)
{
	if (status < 0)
		node_die("%s", til_last_error());
	return status;
}

void *node_alloc(size_t bytes)
{
	size_t alignment = bytes < MiB ? 64 : 2 * MiB, rounded = (bytes + alignment - 1) / alignment * alignment;
	void *memory = aligned_alloc(alignment, rounded);

	if (!memory)
		node_die("there is no memory for %zu bytes more", bytes);
	if (bytes >= MiB)
		madvise(memory, rounded, MADV_HUGEPAGE);
	return memset(memory, 0, rounded);
}

int node_cpu(void)
{
	return node.cpus[node.is_server ? 1 : node.rank % 2];
}

char *node_helper_path(const char *name)
{
	static const char *const places[] = {".", "bench", ("../" BENCH_LIBEXEC)};
	char *self = realpath("/proc/self/exe", NULL), *path;
	const char *folder = self ? dirname(self) : ".";

	for (unsigned i = 0; i < COUNT_OF(places) && asprintf(&path, "%s/%s/%s", folder, places[i], name) > 0; i++) {
		if (!access(path, R_OK)) {
			free(self);
			return path;
		}
		free(path);
	}
	node_die("%s is not installed beside %s/tillite-bench; build and install the whole project", name, folder);
}

void node_metric(const char *name, const char *unit, double value)
{
	dprintf(node.control, "metric %s %s %.9g\n", name, unit, value);
}

void node_share_times(const struct til_histogram *nanoseconds)
{
	char path[128];

	snprintf(path, sizeof(path), "%s/" TIMES_FILE, node.folder);

	FILE *file = fopen(path, "we");

	if (!file || fwrite(nanoseconds, sizeof(*nanoseconds), 1, file) != 1 || fclose(file))
		node_die("cannot write %s: %s", path, strerror(errno));
}

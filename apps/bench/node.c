#include "node.h"

#include <errno.h>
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

const char *node_path(const char *name)
{
	static char path[160];

	snprintf(path, sizeof(path), "%s/%s", node.folder, name);
	return path;
}

int node_cpu(void)
{
	return node.cpus[node.is_server ? 1 : node.rank % 2];
}

void node_metric(const char *name, const char *unit, double value)
{
	dprintf(node.control, "metric %s %s %.9g %s\n", name, unit, value, node.baseline ? node.baseline : "");
}

void node_quantile(const char *name, const struct til_histogram *nanoseconds, double quantile)
{
	node_metric(name, "us", til_histogram_quantile(nanoseconds, quantile) / 1e3);
}

void node_share_times(const struct til_histogram *nanoseconds)
{
	const char *path = node_path(TIMES_FILE);
	FILE *file = fopen(path, "we");

	if (!file || fwrite(nanoseconds, sizeof(*nanoseconds), 1, file) != 1 || fclose(file))
		node_die("cannot write %s: %s", path, strerror(errno));
}

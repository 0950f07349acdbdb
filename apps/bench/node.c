/*
 * One process of one system. A worker talks to the harness over the socket "control" in its folder, in lines:
 * it says "ready"; hears "go NANOSECONDS TUNING"; says "metric NAME UNIT VALUE" for each figure, then "done WRONG".
 */
#include "case.h"
#include "harness/machine.h"
#include "workloads/workloads.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

struct node node;
static int control;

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

char *node_companion(const char *name)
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
	dprintf(control, "metric %s %s %.9g\n", name, unit, value);
}

void node_share_times(const struct til_histogram *nanoseconds)
{
	char path[128];

	snprintf(path, sizeof(path), "%s/" TIMES_FILE, node.folder);

	FILE *file = fopen(path, "we");

	if (!file || fwrite(nanoseconds, sizeof(*nanoseconds), 1, file) != 1 || fclose(file))
		node_die("cannot write %s: %s", path, strerror(errno));
}

static const char *from_harness(const char *variable)
{
	const char *value = getenv(variable);

	if (!value)
		node_die("--node is for tillite-bench's own use");
	return value;
}

static void read_identity(char **argv)
{
	const char *suite = from_harness("BENCH_SUITE"), *name = from_harness("BENCH_CASE");

	for (unsigned i = 0; i < bench_case_count; i++)
		if (!strcmp(bench_cases[i].suite, suite) && !strcmp(bench_cases[i].name, name))
			node.bench_case = &bench_cases[i];
	node.system = system_named(from_harness("BENCH_SYSTEM"));
	if (!node.bench_case || !node.system)
		node_die("the program changed while it ran; start again");
	node.argv = argv;
	node.is_server = !strcmp(from_harness("BENCH_ROLE"), "server");
	node.rank = atoi(from_harness("BENCH_RANK"));
	node.folder = from_harness("BENCH_FOLDER");
	node.host = from_harness("BENCH_HOST");
	node.server_pid = atoi(from_harness("BENCH_SERVER_PID"));
	node.is_short = atoi(from_harness("BENCH_SHORT"));
	sscanf(from_harness("BENCH_PORTS"), "%u,%u", &node.ports[0], &node.ports[1]);
	sscanf(from_harness("BENCH_CPUS"), "%d,%d", &node.cpus[0], &node.cpus[1]);
}

static void take_cores(void)
{
	node_check(node.bench_case->shared_cores ? machine_confine(node.cpus[0], node.cpus[1])
	                                         : machine_confine(node_cpu(), node_cpu()));
}

static void obey_harness(const struct workload *workload)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	uint64_t duration_ns;
	char line[64];

	snprintf(address.sun_path, sizeof(address.sun_path), "%s/control", node.folder);
	control = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (connect(control, (struct sockaddr *)&address, sizeof(address)))
		node_die("cannot reach the harness: %s", strerror(errno));
	dprintf(control, "ready\n");

	FILE *orders = fdopen(control, "r");

	while (fgets(line, sizeof(line), orders) &&
	       sscanf(line, "go %" SCNu64 " %u", &duration_ns, &node.tuning) == 2) {
		workload->round(duration_ns);
		dprintf(control, "done %" PRIu64 "\n", node.wrong);
		node.wrong = 0;
	}
	fclose(orders);
}

int node_main(char **argv)
{
	read_identity(argv);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	prctl(PR_SET_TIMERSLACK, 1);

	const struct system *system = node.system;
	const struct workload *workload = system->workload ? system->workload : node.bench_case->workload;
	bool joins = !node.bench_case->own_job;

	take_cores();
	if (joins && system->launch) {
		system->launch();
		take_cores(); /* A launcher may have given it another rank. */
	}
	if (workload->tables)
		node.table_count = workload->tables(node.tables);
	if (node.is_server) {
		system->serve();
		return 0;
	}
	if (workload == &python_workload)
		python_exec();
	if (joins && system->connect)
		system->connect();
	if (workload->prepare)
		workload->prepare();
	obey_harness(workload);
	if (joins && system->close)
		system->close();
	return 0;
}

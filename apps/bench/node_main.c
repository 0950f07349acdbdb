/*
 * The life of a node: one process of the system being measured. A worker exchanges lines of text with the harness over
 * the socket "control" in its folder. It sends "ready". Then, for each "go NANOSECONDS TUNING" that it receives, it
 * runs a round, and sends "metric NAME UNIT VALUE [BASELINE]" for each figure and "done WRONG" with the number of
 * wrong results.
 */
#include "node_main.h"
#include "cases.h"
#include "harness/machine.h"
#include "node.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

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
	if (!node.bench_case || !(node.system = system_named(node.bench_case, from_harness("BENCH_SYSTEM"))))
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

static void pin_to_cores(void)
{
	node_check(node.bench_case->shared_cores ? machine_confine(node.cpus[0], node.cpus[1])
	                                         : machine_confine(node_cpu(), node_cpu()));
}

static void run_rounds(const struct workload *workload)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	uint64_t duration_ns;
	char line[64];

	snprintf(address.sun_path, sizeof(address.sun_path), "%s/control", node.folder);
	node.control = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (connect(node.control, (struct sockaddr *)&address, sizeof(address)))
		node_die("cannot reach the harness: %s", strerror(errno));
	dprintf(node.control, "ready\n");

	FILE *commands = fdopen(node.control, "r");

	while (fgets(line, sizeof(line), commands) &&
	       sscanf(line, "go %" SCNu64 " %u", &duration_ns, &node.tuning) == 2) {
		workload->round(duration_ns);
		dprintf(node.control, "done %" PRIu64 "\n", node.wrong);
		node.wrong = 0;
	}
	fclose(commands);
}

int node_main(char **argv)
{
	read_identity(argv);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	prctl(PR_SET_TIMERSLACK, 1);

	const struct system *system = node.system;
	const struct workload *workload = system->workload ? system->workload : node.bench_case->workload;
	bool joins = !node.bench_case->own_job;

	pin_to_cores();
	if (joins && system->launch) {
		system->launch();
		pin_to_cores(); /* A launcher such as mpirun may have changed the rank. */
	}
	if (workload->tables)
		node.table_count = workload->tables(node.tables);
	if (node.is_server) {
		system->serve();
		return 0;
	}
	if (workload->exec)
		workload->exec();
	if (joins && system->connect)
		system->connect();
	if (workload->prepare)
		workload->prepare();
	run_rounds(workload);
	if (joins && system->close)
		system->close();
	return 0;
}

/* Cases that run other programs. */
#include "harness/machine.h"
#include "process.h"
#include "workloads/workloads.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

const char *run_job(const char **argv)
{
	static char output[4096];
	int ends[2], status = -1;
	size_t length = 0;

	setenv("TILLITE_PROFILE", "local", 1);
	setenv("TILLITE_LOG_LEVEL", "error", 0);
	node_check(machine_confine(node.cpus[0], node.cpus[1]));
	if (pipe(ends))
		node_die("cannot make a pipe: %s", strerror(errno));

	pid_t pid = process_fork(SIGTERM);

	if (!pid) {
		dup2(ends[1], STDOUT_FILENO);
		process_exec(argv);
	}
	close(ends[1]);
	for (ssize_t got; (got = read(ends[0], output + length, sizeof(output) - 1 - length)) > 0;)
		length += got;
	output[length] = '\0';
	close(ends[0]);
	if (waitpid(pid, &status, 0) < 0 || status)
		node_die("the job failed. %s", output);
	return output;
}

static double figure_after(const char *output, const char *label)
{
	const char *found = strstr(output, label);

	if (!found)
		node_die("the job printed no \"%s\" in \"%s\"", label, output);
	return atof(found + strlen(label));
}

static void measure_ps_lite(uint64_t duration_ns)
{
	char *program = helper_path("ps-lite-latency"), requests[32], cores[32];

	snprintf(requests, sizeof(requests), "%ju", (uintmax_t)(duration_ns / 2000));
	snprintf(cores, sizeof(cores), "%d,%d", node.cpus[1], node.cpus[0]);

	const char *output = run_job((const char *[]){"tillite", "run", "--ps-lite", "-w", "1", "-s", "1", "--cores",
	                                              cores, "--idle", "spin", "--", program, requests, NULL});

	node.wrong += figure_after(output, "wrong ");
	node_metric("p50", "us", figure_after(output, "p50 ") / 1e3);
	free(program);
}

const struct workload ps_lite_workload = {.round = measure_ps_lite};
const struct workload python_workload = {.exec = process_exec_python};

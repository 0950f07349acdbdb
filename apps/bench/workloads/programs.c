/* Cases that run other programs. */
#include "harness/machine.h"
#include "workloads/workloads.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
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

	char *tillite = node_helper_path("tillite");
	pid_t pid = pipe(ends) ? -1 : fork();

	if (pid < 0)
		node_die("cannot start a job: %s", strerror(errno));
	if (!pid) {
		prctl(PR_SET_PDEATHSIG, SIGTERM);
		dup2(ends[1], STDOUT_FILENO);
		execv(tillite, (char **)argv);
		node_die("cannot run %s: %s", tillite, strerror(errno));
	}
	close(ends[1]);
	for (ssize_t got; (got = read(ends[0], output + length, sizeof(output) - 1 - length)) > 0;)
		length += got;
	output[length] = '\0';
	close(ends[0]);
	free(tillite);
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
	char *program = node_helper_path("ps-lite-latency"), requests[32], cores[32];

	snprintf(requests, sizeof(requests), "%ju", (uintmax_t)(duration_ns / 2000));
	snprintf(cores, sizeof(cores), "%d,%d", node.cpus[1], node.cpus[0]);

	const char *output = run_job((const char *[]){"tillite", "run", "--ps-lite", "-w", "1", "-s", "1", "--cores",
	                                              cores, "--idle", "spin", "--", program, requests, NULL});

	node.wrong += figure_after(output, "wrong ");
	node_metric("p50", "us", figure_after(output, "p50 ") / 1e3);
	free(program);
}

void python_exec(void)
{
	char *script = node_helper_path("python_node.py");

	execl(BENCH_PYTHON, BENCH_PYTHON, script, NULL);
	node_die("cannot run " BENCH_PYTHON ": %s", strerror(errno));
}

const struct workload ps_lite_workload = {.round = measure_ps_lite};
const struct workload python_workload = {0};

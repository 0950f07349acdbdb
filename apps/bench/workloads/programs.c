/* Cases that run other programs, and what /proc says of one. */
#include "harness/machine.h"
#include "workloads/workloads.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

double process_bytes(pid_t pid, const char *field)
{
	char path[64], line[256], name[64];
	double kibibytes = 0;
	bool found = false;

	snprintf(path, sizeof(path), "/proc/%d/status", pid);

	FILE *file = fopen(path, "r");

	while (file && !found && fgets(line, sizeof(line), file))
		found = sscanf(line, "%63[^:]: %lf", name, &kibibytes) == 2 && !strcmp(name, field);
	if (!found)
		node_die("%s has no %s", path, field);
	fclose(file);
	return kibibytes * KiB;
}

double process_memory(pid_t pid)
{
	return process_bytes(pid, "RssAnon") + process_bytes(pid, "RssShmem");
}

/* Run `tillite run ARGUMENTS` on both cores to its end, and give what it printed. */
static const char *run_job(const char **argv)
{
	static char output[4096];
	int ends[2], status = -1;
	size_t length = 0;

	setenv("TILLITE_PROFILE", "local", 1);
	setenv("TILLITE_LOG_LEVEL", "error", 0);
	node_check(machine_confine(node.cpus[0], node.cpus[1]));

	char *tillite = node_companion("tillite");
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

int first_request_main(void)
{
	struct til_ps_table_options options = summing_table(1);
	struct til_ps_table *table;
	struct til_ps *ps;
	float value = 1;

	options.name = "first";
	options.consistency = TIL_PS_SYNC;
	node_check(til_ps_open(NULL, &ps));
	node_check(til_ps_table_open(ps, &options, &table));
	node_check(til_ps_push_pull(table, &value, &value));
	if (!til_ps_rank(ps))
		printf("sum %g at %ju\n", value, (uintmax_t)til_clock_ns());
	return node_check(til_ps_close(ps));
}

/* From the command to the end of the first sync round. */
static void measure_start(uint64_t duration_ns)
{
	uintmax_t began = til_clock_ns(), answered;
	const char *output = run_job(
	        (const char *[]){"tillite", "run", "-w", "2", "-s", "1", "--", node.argv[0], "--first-request", NULL});
	float sum;

	(void)duration_ns;
	if (!strstr(output, "sum ") || sscanf(strstr(output, "sum "), "sum %f at %ju", &sum, &answered) != 2)
		node_die("the job printed \"%s\"", output);
	node.wrong += sum != 2;
	node_metric("seconds", "s", (answered - began) / 1e9);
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
	char *program = node_companion("ps-lite-latency"), requests[32];

	snprintf(requests, sizeof(requests), "%ju", (uintmax_t)(duration_ns / 2000));

	const char *output = run_job(
	        (const char *[]){"tillite", "run", "--ps-lite", "-w", "1", "-s", "1", "--", program, requests, NULL});

	node.wrong += figure_after(output, "wrong ");
	node_metric("p50", "us", figure_after(output, "p50 ") / 1e3);
	free(program);
}

void python_exec(void)
{
	char *script = node_companion("python_node.py");

	execl(BENCH_PYTHON, BENCH_PYTHON, script, NULL);
	node_die("cannot run " BENCH_PYTHON ": %s", strerror(errno));
}

const struct workload start_workload = {.round = measure_start};
const struct workload ps_lite_workload = {.round = measure_ps_lite};
const struct workload python_workload = {0};

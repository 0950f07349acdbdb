/* What a job costs besides its work: the time to start, CPU when idle, and memory. */
#include "process.h"
#include "workloads/workloads.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

/* After traffic both ways, so that every buffer has been touched. The worker's own two tensors do not count. */
static void measure_idle(uint64_t duration_ns)
{
	push_gigabits(20 * MILLISECOND);

	double worker = process_cpu_ns(getpid()), server = process_cpu_ns(node.server_pid);
	uint64_t began = til_clock_ns();

	usleep(duration_ns / 1000);

	double percent = 100.0 / (til_clock_ns() - began);

	node_metric("worker-cpu", "%", (process_cpu_ns(getpid()) - worker) * percent);
	node_metric("server-cpu", "%", (process_cpu_ns(node.server_pid) - server) * percent);
	node_metric("worker-memory", "MiB", (process_bytes(getpid(), "VmRSS") - 2 * node.bench_case->size) / MiB);
}

const struct workload start_workload = {.round = measure_start};
const struct workload idle_workload = {one_table, make_tensors, measure_idle};

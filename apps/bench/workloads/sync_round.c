/* What a round of a sync dense table costs all the servers together. Every worker makes a push-pull of all of it. */
#include "harness/machine.h"
#include "process.h"
#include "systems/cluster.h"
#include "workloads/tensor.h"
#include "workloads/workloads.h"

static struct tensor tensors[MAX_WORKERS];

static unsigned describe_table(struct til_ps_table_options *tables)
{
	for (unsigned worker = 0; worker < node_workers(); worker++) {
		one_table(&tables[worker]);
		tables[worker].name = "shared";
		tables[worker].consistency = TIL_PS_SYNC;
	}
	return node_workers();
}

static void prepare(void)
{
	for (unsigned worker = 0; worker < node_workers(); worker++)
		tensor_make(&tensors[worker], worker, 0);
}

static void run_round(void)
{
	struct tensor *end = tensors + node_workers();

	for (struct tensor *tensor = tensors; tensor < end; tensor++)
		request_start(tensor_request(tensor, TIL_PS_PUSH_PULL));
	for (struct tensor *tensor = tensors; tensor < end; tensor++)
		request_wait(&tensor->request);
	for (struct tensor *tensor = tensors; tensor < end; tensor++) {
		tensor->pushes += node_workers() - 1; /* The others have pushed the same values. */
		tensor_check(tensor);
	}
}

/* The time in passes of their loops that did some work. CPU time would also count polling while the workers compute. */
static double servers_busy_ns(void)
{
	double sum = 0;

	for (unsigned rank = 0; rank < node.bench_case->servers; rank++)
		sum += process_figure(cluster_server(rank), "lcore_pass", 0).sum;
	return sum;
}

static double servers_cpu_ns(void)
{
	double sum = 0;

	for (unsigned rank = 0; rank < node.bench_case->servers; rank++)
		sum += process_cpu_ns(cluster_server(rank));
	return sum;
}

static void measure(uint64_t duration_ns)
{
	run_round(); /* A pass that the harness stopped has now ended. */

	double busy_ns = -servers_busy_ns(), cpu_ns = -servers_cpu_ns();
	uint64_t began = til_clock_ns(), elapsed, rounds = 0;

	do {
		run_round();
		rounds++;
		elapsed = til_clock_ns() - began;
	} while (elapsed < duration_ns);
	cpu_ns += servers_cpu_ns();
	busy_ns += servers_busy_ns();
	node_metric("cycles/round", "cycles", busy_ns * machine_cycles_per_ns() / rounds);
	node_metric("cpu-cycles/round", "cycles", cpu_ns * machine_cycles_per_ns() / rounds);
	node_metric("rounds/s", "rounds/s", rounds * 1e9 / elapsed);
}

const struct workload sync_round_workload = {describe_table, prepare, measure};

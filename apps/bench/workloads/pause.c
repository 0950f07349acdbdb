/* The longest gap between answers when a server is lost. Each round has a job of its own, with default time-outs. */
#include "process.h"
#include "systems/cluster.h"
#include "workloads/tensor.h"
#include "workloads/workloads.h"

#include <signal.h>
#include <sys/wait.h>

static struct tensor tensor; /* Every shard holds a part of it. */
static uint64_t answered_ns, longest_gap_ns;

static void prepare(void)
{
	tensor_make(&tensor, 0, 0);
	node.system->launch();
}

static void start_push_pull(void)
{
	request_start(tensor_request(&tensor, TIL_PS_PUSH_PULL));
}

static void await_answer(void)
{
	request_wait(&tensor.request);

	uint64_t now = til_clock_ns();

	longest_gap_ns = til_max(longest_gap_ns, now - answered_ns);
	answered_ns = now;
	tensor_check(&tensor);
}

static void push_pull_for(uint64_t duration_ns)
{
	uint64_t end = til_clock_ns() + duration_ns;

	do {
		start_push_pull();
		await_answer();
	} while (answered_ns < end);
}

static bool has_died_or_stopped(pid_t pid)
{
	siginfo_t event = {0};

	return waitid(P_PID, pid, &event, WEXITED | WSTOPPED | WNOHANG | WNOWAIT) || event.si_pid;
}

static double count_failovers(unsigned victim)
{
	double count = 0;

	for (unsigned rank = 0; rank < node.bench_case->servers; rank++)
		if (rank != victim)
			count += process_figure(cluster_server(rank), "ps_failovers_total", 0).sum;
	return count;
}

static void measure_pause(int signal_number, uint64_t duration_ns)
{
	static unsigned rounds;
	unsigned victim = rounds++ % node.bench_case->servers;

	node.system->connect();
	tensor.pushes = 0;
	push_pull_for(duration_ns / 2);
	longest_gap_ns = 0;
	start_push_pull();
	kill(cluster_server(victim), signal_number);
	await_answer();
	/* A signal takes time, and the server may answer meanwhile. */
	while (!has_died_or_stopped(cluster_server(victim)))
		push_pull_for(0);
	push_pull_for(0);
	/* The survivors now copy the shards that lack a backup, which might pause the worker again. */
	push_pull_for(duration_ns / 2);
	node_metric("pause", "ms", (double)longest_gap_ns / MILLISECOND);
	if (!count_failovers(victim))
		node_die("server %u was lost, and no other has taken over from it", victim);
	cluster_kill_server(victim);
	node.system->close();
}

static void measure_crash(uint64_t duration_ns)
{
	measure_pause(SIGKILL, duration_ns);
}

static void measure_silence(uint64_t duration_ns)
{
	measure_pause(SIGSTOP, duration_ns);
}

const struct workload crash_workload = {one_table, prepare, measure_crash};
const struct workload silent_host_workload = {one_table, prepare, measure_silence};

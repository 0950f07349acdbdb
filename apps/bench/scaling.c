/* The scaling cases that are too large for processes: many queue pairs, and a simulated cluster. */
#include "harness/machine.h"
#include "in_memory.h"
#include "process.h"
#include "ps_round.h"
#include "report.h"
#include "selection.h"
#include "suites.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define ROUNDS 31
#define BATCHES 4096

static int measure_queue_pairs(void)
{
	static const char *const names[] = {"1-queue-pair", "256-queue-pairs"};
	static const unsigned workers[] = {1, 256};
	struct in_memory *jobs[2] = {0};
	double cycles[2][ROUNDS];
	uint64_t wrong[2] = {0};
	int status = 0;

	for (unsigned i = 0; !status && i < 2; i++)
		if (bench_wants(names[i], "tillite"))
			status = in_memory_create(workers[i], 16, true, &jobs[i]);
	for (unsigned round = 0; !status && round < 2 * ROUNDS; round++) {
		struct in_memory_totals totals = {0};

		if (!jobs[round % 2])
			continue;
		status = in_memory_run(jobs[round % 2], BATCHES, IN_MEMORY_DEPTH, &totals);
		cycles[round % 2][round / 2] =
		        in_memory_replay(jobs[round % 2], &totals) * machine_cycles_per_ns() / totals.requests;
		wrong[round % 2] += totals.wrong;
	}
	for (unsigned i = 0; i < 2; i++) {
		if (!jobs[i])
			continue;
		if (!status)
			bench_report_rounds(
			        (struct bench_row){names[i], "tillite", "cycles/request", "cycles", .wrong = wrong[i]},
			        cycles[i], ROUNDS);
		in_memory_destroy(jobs[i]);
	}
	return status;
}

static int run_simulator(const char *workers, const char *servers, struct sim_round_result *round)
{
	char output[128] = "";
	int ends[2];

	if (pipe(ends))
		return til_fail(-errno, "cannot start the simulator: %s", strerror(errno));

	pid_t pid = process_fork(SIGKILL);

	if (!pid) {
		dup2(ends[1], STDOUT_FILENO);
		process_exec((const char *[]){"simulated-round", workers, servers, NULL});
	}
	close(ends[1]);
	process_reap(pid, "the simulator");

	bool has_result = read(ends[0], output, sizeof(output) - 1) > 0 &&
	                  sscanf(output, "%" SCNu64 " %" SCNu64 " %" SCNu64, &round->round_ns, &round->bound_ns,
	                         &round->wrong) == 3;

	close(ends[0]);
	return has_result ? 0 : til_fail(-EIO, "the simulator printed no result");
}

static int simulate_cluster(void)
{
	const char *name = selection.is_short ? "128x8" : "1024x64";
	struct sim_round_result round = {0};

	if (!bench_wants(name, "tillite"))
		return 0;

	int status = selection.is_short ? run_simulator("128", "8", &round) : run_simulator("1024", "64", &round);

	if (status)
		return status;
	bench_report(&(struct bench_row){name, "tillite", "time", "us", round.round_ns / 1e3, .wrong = round.wrong,
	                                 .simulated = true});
	bench_report(&(struct bench_row){name, "tillite", "time/bound", "ratio",
	                                 (double)round.round_ns / round.bound_ns, .wrong = round.wrong,
	                                 .simulated = true});
	return 0;
}

int bench_scaling(void)
{
	int status = measure_queue_pairs();

	return status ? status : simulate_cluster();
}

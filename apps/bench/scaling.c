/* The scaling cases that are too large for processes: many queue pairs, and a simulated cluster. */
#include "harness/machine.h"
#include "in_memory.h"
#include "ps_round.h"
#include "report.h"
#include "selection.h"
#include "suites.h"

#include <malloc.h>
#include <stdlib.h>
#include <sys/mman.h>

#define ROUNDS 31
#define BATCHES 4096
#define SIMULATOR_BYTES ((size_t)2 << 30)
#define HUGEPAGE_BYTES ((size_t)2 << 20)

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

/* The simulator reads 1.5 GiB at random, and on small pages spends a quarter of its time on TLB misses. */
static void put_heap_on_hugepages(void)
{
	mallopt(M_MMAP_MAX, 0);
	mallopt(M_TRIM_THRESHOLD, -1);

	void *room = aligned_alloc(HUGEPAGE_BYTES, SIMULATOR_BYTES);

	if (room)
		madvise(room, SIMULATOR_BYTES, MADV_HUGEPAGE);
	free(room);
}

static void simulate_cluster(void)
{
	const char *name = selection.is_short ? "128x8" : "1024x64";

	if (!bench_wants(name, "tillite"))
		return;
	put_heap_on_hugepages();

	struct sim_round_result round = selection.is_short ? sim_ps_round(128, 8) : sim_ps_round(1024, 64);

	malloc_trim(0);
	bench_report(&(struct bench_row){name, "tillite", "time", "us", round.round_ns / 1e3, .wrong = round.wrong,
	                                 .simulated = true});
	bench_report(&(struct bench_row){name, "tillite", "time/bound", "ratio",
	                                 (double)round.round_ns / round.bound_ns, .wrong = round.wrong,
	                                 .simulated = true});
}

int bench_scaling(void)
{
	int status = measure_queue_pairs();

	simulate_cluster();
	return status;
}

/* Two workers sum a tensor in place. They start each sum together, and refill and check it untimed. */
#include "workloads/workloads.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static struct barrier {
	atomic_uint arrivals;
	atomic_uint last_step;
} * barrier;

static float *values;
static uint32_t count, step, expected_arrivals;
static struct til_histogram times;

static void prepare(void)
{
	const char *path = node_path("barrier");
	int file = open(path, O_RDWR | O_CREAT, 0600);

	if (file < 0 || ftruncate(file, sizeof(*barrier)) ||
	    (barrier = mmap(NULL, sizeof(*barrier), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)) == MAP_FAILED)
		node_die("cannot share %s: %s", path, strerror(errno));
	close(file);
	count = node.bench_case->size / sizeof(float);
	values = node_alloc(node.bench_case->size);
}

/*
 * Wait for the other worker. After a sum, pass @yields, in case the system's own thread still has bytes to send. Before
 * a sum, do not: a worker inside sched_yield() would start a microsecond late, and the other's time would include that.
 */
static void barrier_wait(bool yields)
{
	barrier->arrivals++;
	for (expected_arrivals += 2; barrier->arrivals < expected_arrivals;)
		if (yields)
			sched_yield();
}

static inline float pattern(uint32_t i, uint32_t seed)
{
	return (int)(((i ^ i >> 10) + seed) & 0xffff);
}

static void fill(uint32_t seed, float scale)
{
	for (uint32_t i = 0, n = count; i < n; i++)
		values[i] = pattern(i, seed) * scale;
}

static void check(uint32_t seed, float scale)
{
	unsigned differences = 0;

	for (uint32_t i = 0, n = count; i < n; i++)
		differences += values[i] != pattern(i, seed) * scale;
	node.wrong += differences != 0;
}

static void measure(uint64_t duration_ns)
{
	uint64_t end = til_clock_ns() + duration_ns;

	memset(&times, 0, sizeof(times));
	do {
		fill(++step, node.rank + 1);
		if (!node.rank && times.count >= 2 && til_clock_ns() >= end)
			barrier->last_step = step;
		barrier_wait(false);

		uint64_t began = til_clock_ns();

		node.system->allreduce(values, count);
		til_histogram_record(&times, til_clock_ns() - began);
		barrier_wait(true);
		check(step, 3);
	} while (barrier->last_step != step);
	/* The harness adds the workers' figures, which gives their mean. */
	node_metric("p50", "us", til_histogram_quantile(&times, 0.5) / 2e3);
}

const struct workload allreduce_workload = {.prepare = prepare, .round = measure};

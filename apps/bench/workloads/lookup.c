/* Looking up batches of random rows, one batch at a time, as a service that recommends does. */
#include "workloads/workloads.h"

#include <stdlib.h>
#include <string.h>

#define RELOAD_TIMEOUT_NS (120000 * MILLISECOND)

static struct batch batch;
static struct til_histogram times;
static unsigned version; /* Of the latest answer. */

/* Every row must be whole and right, and of the same version as the first. */
static void check_rows(const uint32_t *rows)
{
	version = batch.pulled[0][0] != lookup_value(rows[0], 0, 0);
	for (unsigned i = 0; i < BATCH_IDS; i++) {
		unsigned right = 0;

		for (unsigned column = 0; column < ROW_LENGTH; column++)
			right += batch.pulled[i][column] == lookup_value(rows[i], column, version);
		node.wrong += right != ROW_LENGTH;
	}
}

static void look_up(void)
{
	static unsigned short seed[3] = {1, 2, 3};
	uint32_t rows[BATCH_IDS];

	for (unsigned i = 0; i < BATCH_IDS; i++) {
		rows[i] = (uint32_t)((uint64_t)nrand48(seed) * row_count() >> 31);
		batch.ids[i] = id_of(rows[i]);
	}

	uint64_t began = til_clock_ns();

	request_call(batch_request(&batch, 0, TIL_PS_PULL, BATCH_IDS));
	til_histogram_record(&times, til_clock_ns() - began);
	check_rows(rows);
}

static void measure_lookups(uint64_t duration_ns)
{
	uint64_t end = til_clock_ns() + duration_ns;

	do
		look_up();
	while (til_clock_ns() < end);
	node_metric("keys/s", "keys/s", (double)times.count * BATCH_IDS * 1e9 / (double)times.sum);
	node_quantile("p50", &times, 0.5);
	node_quantile("p99", &times, 0.99);
	node_quantile("p99.9", &times, 0.999);
	memset(&times, 0, sizeof(times));
}

/* A round is one whole reload, and then @duration_ns in which the server frees the old rows. */
static void measure_reload(uint64_t duration_ns)
{
	static unsigned rounds;
	uint64_t began = til_clock_ns();
	/* The first round only warms up, and a reload takes seconds. */
	unsigned next = rounds++ ? !version : version;

	if (next != version)
		node.system->serve_version(next);
	while (version != next) {
		if (til_clock_ns() - began > RELOAD_TIMEOUT_NS)
			node_die("the server has not switched to the other checkpoint");
		look_up();
	}

	uint64_t reload_ns = til_clock_ns() - began;

	measure_lookups(duration_ns);
	node.wrong += version != next;
	node_metric("reload", "s", (double)reload_ns / 1e9);
}

const struct workload lookup_workload = {.round = measure_lookups};
const struct workload reloading_workload = {.round = measure_reload};

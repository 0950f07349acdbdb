/* 64-byte push-pulls: one at a time, at a fixed rate, and as fast as they go. */
#include "harness/machine.h"
#include "workloads/workloads.h"

#include <string.h>

#define OPEN_LOOP_GAP_NS 100000
/* Sums must stay exact in a float, so every so many pushes one takes the table back to zero. */
#define CYCLE 1024

static struct slot {
	_Alignas(64) float result[SMALL_LENGTH];
	struct request request;
	unsigned pushes;
	uint64_t intended_ns;
} slots[SMALL_SLOTS];

static _Alignas(64) float step[SMALL_LENGTH], reset[SMALL_LENGTH];
static struct til_histogram times;

struct til_ps_table_options summing_table(uint64_t length)
{
	return (struct til_ps_table_options){
	        .size = sizeof(struct til_ps_table_options),
	        .length = length,
	        .consistency = TIL_PS_ASYNC,
	        .optimizer = til_ps_optimizer_defaults(TIL_PS_SUM, 0),
	};
}

unsigned small_tables(struct til_ps_table_options *tables)
{
	for (unsigned i = 0; i < SMALL_LENGTH; i++) {
		step[i] = i + 1;
		reset[i] = (1 - CYCLE) * step[i];
	}
	for (unsigned i = 0; i < SMALL_SLOTS; i++) {
		tables[i] = summing_table(SMALL_LENGTH);
		slots[i].request = (struct request){TIL_PS_PUSH_PULL, i, .result = slots[i].result};
	}
	return SMALL_SLOTS;
}

static inline struct request *next_request(struct slot *slot)
{
	slot->pushes = (slot->pushes + 1) % CYCLE;
	slot->request.values = slot->pushes ? step : reset;
	return &slot->request;
}

static inline void check(const struct slot *slot)
{
	float pushes = slot->pushes;
	unsigned differences = 0;

#pragma GCC unroll 1 /* Or it is unrolled before it can be vectorised. */
	for (unsigned i = 0; i < SMALL_LENGTH; i++)
		differences += slot->result[i] != pushes * step[i];
	node.wrong += differences != 0;
}

void report_quantile(const char *name, const struct til_histogram *nanoseconds, double quantile)
{
	node_metric(name, "us", til_histogram_quantile(nanoseconds, quantile) / 1e3);
}

static void measure_round_trip(uint64_t duration_ns)
{
	uint64_t end = til_clock_ns() + duration_ns, began;

	memset(&times, 0, sizeof(times));
	do {
		struct request *request = next_request(&slots[0]);

		began = til_clock_ns();
		request_call(request);
		til_histogram_record(&times, til_clock_ns() - began);
		check(&slots[0]);
	} while (began < end);
	report_quantile("p50", &times, 0.5);
}

const struct til_histogram *small_open_loop(uint64_t duration_ns, bool (*meanwhile)(void))
{
	unsigned started = 0, ended = 0;

	memset(&times, 0, sizeof(times));

	uint64_t intended = til_clock_ns() + OPEN_LOOP_GAP_NS, end = intended + duration_ns;

	while (intended <= end || ended != started) {
		uint64_t now = til_clock_ns();

		for (; ended != started && request_is_done(&slots[ended % SMALL_SLOTS].request); ended++) {
			til_histogram_record(&times, til_clock_ns() - slots[ended % SMALL_SLOTS].intended_ns);
			check(&slots[ended % SMALL_SLOTS]);
		}
		for (; intended <= now && intended <= end && started - ended < SMALL_SLOTS;
		     intended += OPEN_LOOP_GAP_NS) {
			struct slot *slot = &slots[started++ % SMALL_SLOTS];

			slot->intended_ns = intended;
			slot->request.urgent = meanwhile != NULL;
			request_start(next_request(slot));
		}
		if (meanwhile && intended <= end && !meanwhile())
			end = 0;
		node.system->poll(intended > now ? intended : now + OPEN_LOOP_GAP_NS);
	}
	return &times;
}

static void measure_latency(uint64_t duration_ns)
{
	measure_round_trip(duration_ns / 9);
	small_open_loop(duration_ns - duration_ns / 9, NULL);
	report_quantile("open-p50", &times, 0.5);
	report_quantile("p90", &times, 0.9);
	report_quantile("p99", &times, 0.99);
	report_quantile("p99.9", &times, 0.999);
	node_share_times(&times);
}

static double requests_per_second(uint64_t duration_ns)
{
	uint64_t began = til_clock_ns(), requests = 0;
	bool more = true;

	for (struct slot *slot = slots; slot < slots + SMALL_SLOTS; slot++)
		request_start(next_request(slot));
	for (; more; requests += SMALL_SLOTS) {
		more = til_clock_ns() - began < duration_ns;
		for (struct slot *slot = slots; slot < slots + SMALL_SLOTS; slot++) {
			request_wait(&slot->request);
			check(slot);
			if (more)
				request_start(next_request(slot));
		}
	}
	return requests * 1e9 / (til_clock_ns() - began);
}

static void measure_rate(uint64_t duration_ns)
{
	node_metric("requests/s", "requests/s", requests_per_second(duration_ns));
}

static void measure_cost(uint64_t duration_ns)
{
	node_metric("cycles/request", "cycles", machine_cycles_per_ns() * 1e9 / requests_per_second(duration_ns));
}

const struct workload round_trip_workload = {small_tables, .round = measure_round_trip};
const struct workload latency_workload = {small_tables, .round = measure_latency};
const struct workload rate_workload = {small_tables, .round = measure_rate};
const struct workload request_cost_workload = {small_tables, .round = measure_cost};

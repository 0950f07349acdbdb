/* 64-byte push-pulls: one at a time, at a fixed rate, as fast as they go, and at shares of that from many workers. */
#include "harness/machine.h"
#include "workloads/workloads.h"

#include <math.h>
#include <stdlib.h>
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
	node_quantile("p50", &times, 0.5);
}

static uint64_t time_call(struct request *request, enum til_ps_operation operation)
{
	uint64_t began = til_clock_ns();

	request->operation = operation;
	request_call(request);
	return til_clock_ns() - began;
}

/* Each pull checks the push before it. */
static void measure_push_and_pull(uint64_t duration_ns)
{
	static struct til_histogram pull_times;
	uint64_t end = til_clock_ns() + duration_ns;

	memset(&times, 0, sizeof(times));
	memset(&pull_times, 0, sizeof(pull_times));
	do {
		til_histogram_record(&times, time_call(next_request(&slots[0]), TIL_PS_PUSH));
		til_histogram_record(&pull_times, time_call(&slots[0].request, TIL_PS_PULL));
		check(&slots[0]);
	} while (til_clock_ns() < end);
	node_quantile("push-p50", &times, 0.5);
	node_quantile("pull-p50", &pull_times, 0.5);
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
	node_quantile("open-p50", &times, 0.5);
	node_quantile("p90", &times, 0.9);
	node_quantile("p99", &times, 0.99);
	node_quantile("p99.9", &times, 0.999);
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

/* One worker's requests. They end in the order started, and each uses the next of the worker's slots. */
struct arrivals {
	double next_ns; /* When the next should start, counted from the start of the run. */
	unsigned started, ended;
};

static struct slot *slot_of(unsigned worker, unsigned request)
{
	return &slots[(request * node_workers() + worker) % SMALL_SLOTS];
}

/* Exponential with a mean of 1. The gaps are drawn beforehand, since a logarithm costs a good part of a request. */
static float next_gap(void)
{
	enum {
		GAPS = 4096
	};
	static unsigned short seed[3] = {1, 2, 3};
	static float gaps[GAPS];
	static unsigned next;
	double sum = 0;

	if (!gaps[0]) {
		for (unsigned i = 0; i < GAPS; i++)
			sum += gaps[i] = -log1p(-erand48(seed));
		for (unsigned i = 0; i < GAPS; i++)
			gaps[i] *= GAPS / sum;
	}
	return gaps[next++ % GAPS];
}

/*
 * Each worker is a Poisson source of its share of @per_second. A request that is due while all its worker's slots are
 * taken starts late, and is still timed from when it was due. An infinite rate keeps every slot taken.
 * Returns how many were answered in each second.
 */
static double offer_load(double per_second, uint64_t duration_ns)
{
	unsigned count = til_min(node_workers(), MAX_WORKERS), depth = SMALL_SLOTS / count;
	double mean_gap_ns = count * 1e9 / per_second;
	struct arrivals workers[MAX_WORKERS];

	memset(&times, 0, sizeof(times));
	for (unsigned i = 0; i < count; i++)
		workers[i] = (struct arrivals){mean_gap_ns * next_gap()};
	for (uint64_t began = til_clock_ns();;) {
		uint64_t now = til_clock_ns() - began, wake = duration_ns + MILLISECOND;
		bool busy = false;

		for (unsigned i = 0; i < count; i++) {
			struct arrivals *worker = &workers[i];

			for (struct slot *slot; worker->ended != worker->started &&
			                        request_is_done(&(slot = slot_of(i, worker->ended))->request);
			     worker->ended++) {
				til_histogram_record(&times, now - slot->intended_ns);
				check(slot);
			}
			while (worker->next_ns <= til_min(now, duration_ns) &&
			       worker->started - worker->ended < depth) {
				struct slot *slot = slot_of(i, worker->started++);

				slot->intended_ns = worker->next_ns;
				worker->next_ns = mean_gap_ns ? worker->next_ns + mean_gap_ns * next_gap() : now;
				request_start(next_request(slot));
			}
			if (worker->next_ns <= duration_ns && worker->started - worker->ended < depth)
				wake = til_min(wake, (uint64_t)worker->next_ns);
			busy |= worker->next_ns <= duration_ns || worker->ended != worker->started;
		}
		if (!busy)
			return times.count * 1e9 / til_max(now, 1);
		node.system->poll(began + (wake > now ? wake : now + MILLISECOND));
	}
}

static void measure_load(uint64_t duration_ns)
{
	static const unsigned percents[] = {10, 30, 50, 70, 90};
	uint64_t step_ns = duration_ns / (COUNT_OF(percents) + 1);
	double capacity = offer_load(INFINITY, step_ns);
	char name[32];

	node_metric("capacity", "requests/s", capacity);
	for (unsigned i = 0; i < COUNT_OF(percents); i++) {
		offer_load(capacity * percents[i] / 100, step_ns);
		snprintf(name, sizeof(name), "p50@%u%%", percents[i]);
		node_quantile(name, &times, 0.5);
		snprintf(name, sizeof(name), "p99@%u%%", percents[i]);
		node_quantile(name, &times, 0.99);
	}
}

const struct workload load_workload = {small_tables, .round = measure_load};
const struct workload round_trip_workload = {small_tables, .round = measure_round_trip};
const struct workload push_and_pull_workload = {small_tables, .round = measure_push_and_pull};
const struct workload latency_workload = {small_tables, .round = measure_latency};
const struct workload rate_workload = {small_tables, .round = measure_rate};
const struct workload request_cost_workload = {small_tables, .round = measure_cost};

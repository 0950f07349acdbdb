/* Results in perftest's columns and units, so that scripts written for it read them. */
#include "perf.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define MEBIBYTE 1048576.0

static const char rule[] = "---------------------------------------------------------------------------------------";

void report_heading(const struct perf_arguments *arguments, const struct endpoint *endpoint)
{
	char own[TIL_ADDRESS_TEXT_MAX], peer[TIL_ADDRESS_TEXT_MAX];

	printf("%s\n %s from %s to %s, RC, path MTU %u\n%s\n", rule, arguments->name,
	       til_address_format(til_engine_address(endpoint->engine), own),
	       til_address_format(&endpoint->connection.peer, peer), til_qp_path_mtu(endpoint->connection.qp), rule);
	if (arguments->test.latency)
		puts(" #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    "
		     "t_stdev[usec]"
		     "   99% percentile[usec]   99.9% percentile[usec]");
	else
		puts(" #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]");
}

static int ascending(const void *a, const void *b)
{
	uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;

	return (left > right) - (left < right);
}

static double percentile(const uint64_t *sorted, size_t count, size_t per_mille)
{
	size_t rank = (count * per_mille + 999) / 1000;

	return (double)sorted[rank - 1];
}

static void report_latency(const struct perf_test *test, uint64_t *samples)
{
	/* A SEND or a WRITE is timed there and back, and counts half. */
	double to_us = test->operation <= PERF_WRITE ? 0.5e-3 : 1e-3;
	size_t count = test->count;
	double mean = (double)(samples[count] - samples[0]) / (double)count, squares = 0;

	for (size_t i = 0; i < count; i++) {
		samples[i] = samples[i + 1] - samples[i];
		squares += ((double)samples[i] - mean) * ((double)samples[i] - mean);
	}
	qsort(samples, count, sizeof(*samples), ascending);
	printf(" %-7u %-13u %-14.2f %-12.2f %-18.2f %-14.2f %-15.2f %-22.2f %.2f\n", test->size, test->count,
	       (double)samples[0] * to_us, (double)samples[count - 1] * to_us, percentile(samples, count, 500) * to_us,
	       mean * to_us, sqrt(squares / (double)count) * to_us, percentile(samples, count, 990) * to_us,
	       percentile(samples, count, 999) * to_us);
}

static void report_bandwidth(const struct perf_test *test, const uint64_t *times_ns)
{
	/* Completions come in bursts, so a peak over less than a few queues' worth would be an artefact. */
	size_t span = 4 * (size_t)test->depth;
	double average = 1e9 * test->count / (double)(times_ns[test->count] - times_ns[0]), peak = average;

	for (size_t i = 0; i + span <= test->count; i++)
		peak = fmax(peak, 1e9 * (double)span / (double)(times_ns[i + span] - times_ns[i]));
	printf(" %-10u %-16u %-18.2f %-18.2f %.6f\n", test->size, test->count, peak * test->size / MEBIBYTE,
	       average * test->size / MEBIBYTE, average / 1e6);
}

void report_row(const struct perf_test *test, uint64_t *times_ns)
{
	if (test->latency)
		report_latency(test, times_ns);
	else
		report_bandwidth(test, times_ns);
	fflush(stdout);
}

/* Runs the systems of one case in alternating rounds, so that a drift in the machine's speed affects all alike. */
#include "harness/comparison.h"
#include "cases.h"
#include "harness/distance.h"
#include "harness/machine.h"
#include "harness/session.h"
#include "harness/veth.h"
#include "report.h"
#include "selection.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_SYSTEMS 8
#define MAX_ROUNDS 96
#define MAX_TUNINGS 8
#define MAX_TRIALS 3
#define SHORT_ROUNDS 3
#define MAX_SLEEPS 20
#define SLEEP_US 2000
#define WARM_UP_NS (20 * MILLISECOND)

struct candidate {
	const struct bench_case *bench_case;
	const struct system *system;
	struct session *session; /* NULL once it has failed. */
	unsigned tuning;
	uint64_t wrong;
	struct round rounds[MAX_ROUNDS];
	double ping_pong_ns[MAX_ROUNDS][2];
	unsigned round_count;
	struct til_histogram pooled[UNCLEAR + 1]; /* The times of all rounds, by distance. */
};

struct comparison {
	const struct bench_case *bench_case; /* Of two paired cases, the first. It sets the number of rounds. */
	int cpus[2];
	struct candidate candidates[MAX_SYSTEMS];
	unsigned candidate_count;
	int status;
};

static struct round_trips round_trips;

static void drop_candidate(struct comparison *comparison, struct candidate *candidate, int status)
{
	if (status != -EINTR)
		fprintf(stderr, "tillite-bench: %s %s: %s failed: %s\n", candidate->bench_case->suite,
		        candidate->bench_case->name, candidate->system->name, til_last_error());
	if (candidate->session)
		session_end(candidate->session);
	candidate->session = NULL;
	comparison->status = status;
}

static bool run_round(struct comparison *comparison, struct candidate *candidate, uint64_t duration_ns, unsigned tuning,
                      struct round *round)
{
	if (!candidate->session)
		return false;

	int status = session_round(candidate->session, duration_ns, tuning, round);

	candidate->wrong += round->wrong;
	if (status)
		drop_candidate(comparison, candidate, status);
	return !status;
}

static enum distance distance_of(const struct candidate *candidate, unsigned round)
{
	enum distance before = distance_of_trip(&round_trips, candidate->ping_pong_ns[round][0]);

	return before == distance_of_trip(&round_trips, candidate->ping_pong_ns[round][1]) ? before : UNCLEAR;
}

static unsigned count_rounds(const struct candidate *candidate, enum distance distance)
{
	unsigned count = 0;

	for (unsigned i = 0; i < candidate->round_count; i++)
		count += distance_of(candidate, i) == distance;
	return count;
}

static double probe(const struct comparison *comparison)
{
	double ping_pong_ns = machine_ping_pong_ns(comparison->cpus);

	distance_note(&round_trips, ping_pong_ns);
	return ping_pong_ns;
}

/*
 * Wait briefly for the two cores to be near: a hypervisor may move a virtual CPU while it sleeps. Returns the latest
 * round trip between them.
 */
static double await_cores(const struct comparison *comparison, bool accept_far)
{
	for (unsigned sleeps = 0;; sleeps++) {
		double ping_pong_ns = probe(comparison);
		enum distance distance = distance_of_trip(&round_trips, ping_pong_ns);

		if (distance == NEAR || (distance == FAR && accept_far) || sleeps == MAX_SLEEPS)
			return ping_pong_ns;
		usleep(SLEEP_US);
	}
}

static uint64_t round_ns(const struct candidate *candidate)
{
	return candidate->bench_case->round_ms * MILLISECOND / (selection.is_short ? 4 : 1);
}

/* Warm up, then find the system's best configuration for this case, by the median of its trials. */
static void tune(struct comparison *comparison, struct candidate *candidate)
{
	unsigned tunings = til_min(candidate->system->tunings, MAX_TUNINGS);
	unsigned trials = til_min(candidate->bench_case->trials, selection.is_short ? 1 : MAX_TRIALS);
	double scores[MAX_TUNINGS][MAX_TRIALS], best = -INFINITY;
	struct round round;

	run_round(comparison, candidate, WARM_UP_NS, 0, &round);
	for (unsigned pass = 0; pass < trials * tunings; pass++) {
		const struct metric *first = &round.metrics[0];

		await_cores(comparison, false);
		if (!run_round(comparison, candidate, round_ns(candidate), pass % tunings, &round))
			return;
		scores[pass % tunings][pass / tunings] = strstr(first->unit, "/s") ? first->value : -first->value;
	}
	for (unsigned tuning = 0; trials && tuning < tunings; tuning++) {
		double score = bench_median(scores[tuning], trials);

		if (score > best) {
			best = score;
			candidate->tuning = tuning;
		}
	}
}

static void measure_round(struct comparison *comparison, struct candidate *candidate)
{
	double *probes = candidate->ping_pong_ns[candidate->round_count];
	bool has_far_rounds = count_rounds(candidate, FAR) >= SHORT_ROUNDS || candidate->bench_case->any_distance;

	if (!candidate->session)
		return;
	probes[0] = await_cores(comparison, !has_far_rounds);
	if (!run_round(comparison, candidate, round_ns(candidate), candidate->tuning,
	               &candidate->rounds[candidate->round_count]))
		return;
	probes[1] = probe(comparison);
	session_pool_times(candidate->session, &candidate->pooled[distance_of(candidate, candidate->round_count)]);
	candidate->round_count++;
}

static bool lacks_near_rounds(const struct comparison *comparison, unsigned wanted)
{
	for (unsigned i = 0; i < comparison->candidate_count && !comparison->bench_case->any_distance; i++)
		if (comparison->candidates[i].session && count_rounds(&comparison->candidates[i], NEAR) < wanted)
			return true;
	return false;
}

static void alternate(struct comparison *comparison)
{
	unsigned planned = comparison->bench_case->rounds, count = comparison->candidate_count;

	if (selection.is_short && planned > SHORT_ROUNDS)
		planned = SHORT_ROUNDS;

	unsigned most = planned ? til_min(planned * 3 / 2, MAX_ROUNDS) : 1, least = planned ? planned : 1;

	for (unsigned pass = 0; pass < least || (pass < most && lacks_near_rounds(comparison, planned / 2 + 1)); pass++)
		for (unsigned i = 0; i < count; i++)
			measure_round(comparison, &comparison->candidates[(pass + i) % count]);
}

/* Report each metric's median over the rounds whose distance is in the bit mask @distances. */
static void report_rounds(const struct candidate *candidate, unsigned distances, const char *case_name)
{
	for (unsigned m = 0; m < candidate->rounds[0].metric_count; m++) {
		const struct metric *metric = &candidate->rounds[0].metrics[m];
		const char *system = *metric->baseline ? metric->baseline : candidate->system->name;
		double values[MAX_ROUNDS];
		unsigned n = 0;

		for (unsigned i = 0; i < candidate->round_count; i++)
			if (distances & 1u << distance_of(candidate, i))
				values[n++] = candidate->rounds[i].metrics[m].value;
		if (n)
			bench_report_rounds((struct bench_row){case_name, system, metric->name, metric->unit,
			                                       .wrong = candidate->wrong},
			                    values, n);
	}
}

/* Report tail latencies over all rounds together. A median of rounds would hide a stall that hits only a few. */
static void report_pooled(const struct candidate *candidate, enum distance distance, const char *case_name)
{
	const struct til_histogram *times = &candidate->pooled[distance];
	const char *system = candidate->system->name;

	if (!times->count)
		return;
	bench_report(&(struct bench_row){case_name, system, "pooled-p99", "us",
	                                 til_histogram_quantile(times, 0.99) / 1e3, .wrong = candidate->wrong});
	bench_report(&(struct bench_row){case_name, system, "pooled-p99.9", "us",
	                                 til_histogram_quantile(times, 0.999) / 1e3, .wrong = candidate->wrong});
}

static void report(const struct comparison *comparison)
{
	const struct candidate *end = comparison->candidates + comparison->candidate_count;
	char far_name[64];

	for (const struct candidate *candidate = comparison->candidates; candidate < end; candidate++) {
		report_rounds(candidate, candidate->bench_case->any_distance ? ~0u : 1u << NEAR,
		              candidate->bench_case->name);
		report_pooled(candidate, NEAR, candidate->bench_case->name);
	}
	for (const struct candidate *candidate = comparison->candidates; candidate < end; candidate++) {
		/* If no round was clearly near or far, report the unclear ones rather than nothing. */
		bool always_unclear = count_rounds(candidate, UNCLEAR) == candidate->round_count;

		snprintf(far_name, sizeof(far_name), "%s/far", candidate->bench_case->name);
		if (!candidate->bench_case->any_distance)
			report_rounds(candidate, 1u << (always_unclear ? UNCLEAR : FAR), far_name);
		report_pooled(candidate, always_unclear ? UNCLEAR : FAR, far_name);
	}
}

static void start_systems(struct comparison *comparison, const struct bench_case *bench_case)
{
	char name[32];
	int used;

	for (const char *list = bench_case->systems; sscanf(list, "%31s%n", name, &used) == 1; list += used) {
		if (!bench_wants(bench_case->name, name) || bench_interrupted)
			continue;

		const struct system *system = system_named(bench_case, name);

		if (system->lacks && system->lacks()) {
			fprintf(stderr, "tillite-bench: SKIPPED %s in %s %s: %s\n", name, bench_case->suite,
			        bench_case->name, system->lacks());
			continue;
		}

		struct candidate *candidate = &comparison->candidates[comparison->candidate_count++];

		candidate->bench_case = bench_case;
		candidate->system = system;

		int status = session_start(bench_case, candidate->system, comparison->cpus, &candidate->session);

		if (status)
			drop_candidate(comparison, candidate, status);
		if (bench_case->rounds)
			tune(comparison, candidate);
	}
}

int comparison_run(const struct bench_case *bench_case)
{
	static struct comparison comparison;
	const struct bench_case *next = bench_case + 1;
	bool has_paired_case = next < bench_cases + bench_case_count && next->beside_previous;

	if (!bench_wants(bench_case->name, NULL) && !(has_paired_case && bench_wants(next->name, NULL)))
		return 0;
	memset(&comparison, 0, sizeof(comparison));
	comparison.bench_case = bench_case;
	round_trips.on_amd = machine_is_amd();

	int status = machine_choose_cpus(comparison.cpus);

	if (!status && bench_case->veth_mtu)
		status = veth_create(bench_case->veth_mtu);
	if (status == -EPERM) {
		fprintf(stderr, "tillite-bench: SKIPPED %s %s: %s\n", bench_case->suite, bench_case->name,
		        til_last_error());
		return 0;
	}
	if (status)
		return status;
	start_systems(&comparison, bench_case);
	if (has_paired_case)
		start_systems(&comparison, next);
	alternate(&comparison);
	for (unsigned i = 0; i < comparison.candidate_count; i++)
		if (comparison.candidates[i].session)
			session_end(comparison.candidates[i].session);
	veth_destroy();
	report(&comparison);
	return comparison.status ? til_fail(comparison.status, "%s is incomplete", bench_case->name) : 0;
}

#include "harness/contest.h"
#include "harness/distance.h"
#include "harness/machine.h"
#include "harness/session.h"
#include "harness/veth.h"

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
#define MOST_NAPS 20
#define NAP_US 2000
#define WARM_UP_NS (20 * MILLISECOND)

struct entrant {
	const struct bench_case *bench_case;
	const struct system *system;
	struct session *session; /* NULL once it has failed. */
	unsigned tuning;
	uint64_t wrong;
	struct round rounds[MAX_ROUNDS];
	double ping_pong_ns[MAX_ROUNDS][2];
	unsigned round_count;
	struct til_histogram pooled[NEITHER + 1]; /* The times of all rounds, by distance. */
};

struct contest {
	const struct bench_case *bench_case; /* The first, which sets the number of rounds. */
	int cpus[2];
	struct entrant entrants[MAX_SYSTEMS];
	unsigned entrant_count;
	int status;
};

static struct round_trips round_trips;

static void retire(struct contest *contest, struct entrant *entrant, int status)
{
	if (status != -EINTR)
		fprintf(stderr, "tillite-bench: %s %s: %s failed: %s\n", entrant->bench_case->suite,
		        entrant->bench_case->name, entrant->system->name, til_last_error());
	if (entrant->session)
		session_end(entrant->session);
	entrant->session = NULL;
	contest->status = status;
}

static bool play(struct contest *contest, struct entrant *entrant, uint64_t duration_ns, unsigned tuning,
                 struct round *round)
{
	if (!entrant->session)
		return false;

	int status = session_round(entrant->session, duration_ns, tuning, round);

	entrant->wrong += round->wrong;
	if (status)
		retire(contest, entrant, status);
	return !status;
}

static enum distance distance_of(const struct entrant *entrant, unsigned round)
{
	enum distance before = distance_of_trip(&round_trips, entrant->ping_pong_ns[round][0]);

	return before == distance_of_trip(&round_trips, entrant->ping_pong_ns[round][1]) ? before : NEITHER;
}

static unsigned count_rounds(const struct entrant *entrant, enum distance distance)
{
	unsigned count = 0;

	for (unsigned i = 0; i < entrant->round_count; i++)
		count += distance_of(entrant, i) == distance;
	return count;
}

static double probe(const struct contest *contest)
{
	double ping_pong_ns = machine_ping_pong_ns(contest->cpus);

	distance_note(&round_trips, ping_pong_ns);
	return ping_pong_ns;
}

/* A host moves cores when they sleep, so naps may change their distance. Returns the latest probe. */
static double await_cores(const struct contest *contest, bool far_will_do)
{
	for (unsigned naps = 0;; naps++) {
		double ping_pong_ns = probe(contest);
		enum distance distance = distance_of_trip(&round_trips, ping_pong_ns);

		if (distance == NEAR || (distance == FAR && far_will_do) || naps == MOST_NAPS)
			return ping_pong_ns;
		usleep(NAP_US);
	}
}

static uint64_t round_ns(const struct entrant *entrant)
{
	return entrant->bench_case->round_ms * MILLISECOND / (bench_is_short() ? 4 : 1);
}

/* Warm up, then find the system's best configuration for this case, by the median of its trials. */
static void tune(struct contest *contest, struct entrant *entrant)
{
	unsigned tunings = til_min(entrant->system->tunings, MAX_TUNINGS);
	unsigned trials = til_min(entrant->bench_case->trials, bench_is_short() ? 1 : MAX_TRIALS);
	double merits[MAX_TUNINGS][MAX_TRIALS], best = -INFINITY;
	struct round round;

	play(contest, entrant, WARM_UP_NS, 0, &round);
	for (unsigned turn = 0; turn < trials * tunings; turn++) {
		const struct metric *first = &round.metrics[0];

		await_cores(contest, false);
		if (!play(contest, entrant, round_ns(entrant), turn % tunings, &round))
			return;
		merits[turn % tunings][turn / tunings] = strstr(first->unit, "/s") ? first->value : -first->value;
	}
	for (unsigned tuning = 0; trials && tuning < tunings; tuning++) {
		double merit = bench_median(merits[tuning], trials);

		if (merit > best) {
			best = merit;
			entrant->tuning = tuning;
		}
	}
}

static void take_turn(struct contest *contest, struct entrant *entrant)
{
	double *probes = entrant->ping_pong_ns[entrant->round_count];
	bool has_far_rounds = count_rounds(entrant, FAR) >= SHORT_ROUNDS || entrant->bench_case->any_distance;

	if (!entrant->session)
		return;
	probes[0] = await_cores(contest, !has_far_rounds);
	if (!play(contest, entrant, round_ns(entrant), entrant->tuning, &entrant->rounds[entrant->round_count]))
		return;
	probes[1] = probe(contest);
	session_pool_times(entrant->session, &entrant->pooled[distance_of(entrant, entrant->round_count)]);
	entrant->round_count++;
}

static bool lacks_near_rounds(const struct contest *contest, unsigned wanted)
{
	for (unsigned i = 0; i < contest->entrant_count; i++)
		if (contest->entrants[i].session && count_rounds(&contest->entrants[i], NEAR) < wanted)
			return true;
	return false;
}

static void alternate(struct contest *contest)
{
	unsigned planned = contest->bench_case->rounds, count = contest->entrant_count;

	if (bench_is_short() && planned > SHORT_ROUNDS)
		planned = SHORT_ROUNDS;

	unsigned most = planned ? til_min(planned * 3 / 2, MAX_ROUNDS) : 1, least = planned ? planned : 1;

	for (unsigned turn = 0; turn < least || (turn < most && lacks_near_rounds(contest, planned / 2 + 1)); turn++)
		for (unsigned i = 0; i < count; i++)
			take_turn(contest, &contest->entrants[(turn + i) % count]);
}

/* @distances is a mask. */
static void report_rounds(const struct entrant *entrant, unsigned distances, const char *case_name)
{
	for (unsigned m = 0; m < entrant->rounds[0].metric_count; m++) {
		const struct metric *metric = &entrant->rounds[0].metrics[m];
		double values[MAX_ROUNDS];
		unsigned n = 0;

		for (unsigned i = 0; i < entrant->round_count; i++)
			if (distances & 1u << distance_of(entrant, i))
				values[n++] = entrant->rounds[i].metrics[m].value;
		if (n)
			bench_report_rounds((struct bench_row){case_name, entrant->system->name, metric->name,
			                                       metric->unit, .wrong = entrant->wrong},
			                    values, n);
	}
}

/* A rare stall spoils few rounds, so it hardly moves their median. Here it counts in full. */
static void report_pooled(const struct entrant *entrant, enum distance distance, const char *case_name)
{
	const struct til_histogram *times = &entrant->pooled[distance];
	const char *system = entrant->system->name;

	if (!times->count)
		return;
	bench_report(&(struct bench_row){case_name, system, "pooled-p99", "us",
	                                 til_histogram_quantile(times, 0.99) / 1e3, .wrong = entrant->wrong});
	bench_report(&(struct bench_row){case_name, system, "pooled-p99.9", "us",
	                                 til_histogram_quantile(times, 0.999) / 1e3, .wrong = entrant->wrong});
}

static void report(const struct contest *contest)
{
	const struct entrant *end = contest->entrants + contest->entrant_count;
	char far_name[64];

	for (const struct entrant *entrant = contest->entrants; entrant < end; entrant++) {
		report_rounds(entrant, entrant->bench_case->any_distance ? ~0u : 1u << NEAR, entrant->bench_case->name);
		report_pooled(entrant, NEAR, entrant->bench_case->name);
	}
	for (const struct entrant *entrant = contest->entrants; entrant < end; entrant++) {
		/* A system is never left with no figure at all. */
		bool always_neither = count_rounds(entrant, NEITHER) == entrant->round_count;

		snprintf(far_name, sizeof(far_name), "%s/far", entrant->bench_case->name);
		if (!entrant->bench_case->any_distance)
			report_rounds(entrant, 1u << (always_neither ? NEITHER : FAR), far_name);
		report_pooled(entrant, always_neither ? NEITHER : FAR, far_name);
	}
}

static void enter_systems(struct contest *contest, const struct bench_case *bench_case)
{
	char name[32];
	int used;

	for (const char *list = bench_case->systems; sscanf(list, "%31s%n", name, &used) == 1; list += used) {
		if (!bench_wants(bench_case->name, name) || session_interrupted)
			continue;

		struct entrant *entrant = &contest->entrants[contest->entrant_count++];

		entrant->bench_case = bench_case;
		entrant->system = system_named(name);

		int status = session_start(bench_case, entrant->system, contest->cpus, &entrant->session);

		if (status)
			retire(contest, entrant, status);
		if (bench_case->rounds)
			tune(contest, entrant);
	}
}

int contest_run(const struct bench_case *bench_case)
{
	static struct contest contest;
	const struct bench_case *next = bench_case + 1;
	bool has_rival = next < bench_cases + bench_case_count && next->beside_previous;

	if (!bench_wants(bench_case->name, NULL) && !(has_rival && bench_wants(next->name, NULL)))
		return 0;
	memset(&contest, 0, sizeof(contest));
	contest.bench_case = bench_case;
	round_trips.on_amd = machine_is_amd();

	int status = machine_choose_cpus(contest.cpus);

	if (!status && bench_case->over_veth)
		status = veth_create();
	if (status == -EPERM) {
		fprintf(stderr, "tillite-bench: SKIPPED %s %s: %s\n", bench_case->suite, bench_case->name,
		        til_last_error());
		return 0;
	}
	if (status)
		return status;
	enter_systems(&contest, bench_case);
	if (has_rival)
		enter_systems(&contest, next);
	alternate(&contest);
	for (unsigned i = 0; i < contest.entrant_count; i++)
		if (contest.entrants[i].session)
			session_end(contest.entrants[i].session);
	veth_destroy();
	report(&contest);
	return contest.status ? til_fail(contest.status, "%s is incomplete", bench_case->name) : 0;
}

#include "base/relaxed.h"
#include "engine/engine.h"

enum {
	SHORTEST_GAP_NS = 5000, /* Less may be an empty pass, which is not timed. */
	PERIOD_BITS = 32,       /* 4.3 s. The longest stall is that of this period and the one before. */
};

static inline void record(struct durations *durations, uint64_t from_ns, uint64_t to_ns, const char *activity)
{
	uint64_t period = to_ns >> PERIOD_BITS, duration_ns = to_ns - from_ns;
	struct longest_stall *longest = &durations->longest[period % 2];

	til_histogram_record(&durations->histogram, duration_ns);
	if (til_likely(duration_ns <= PEEK(longest->duration_ns) && period == PEEK(longest->period)))
		return;
	POKE(longest->duration_ns, duration_ns);
	POKE(longest->activity, activity);
	POKE(longest->period, period);
}

void til_lcore_end_pass(struct til_lcore *lcore, unsigned work)
{
	struct lcore_stalls *stalls = &lcore->stalls;
	const char *gap_activity = PEEK(stalls->gap_activity);
	uint64_t began_ns = lcore_now(lcore);

	if (til_unlikely(began_ns >= stalls->ran_until_ns + SHORTEST_GAP_NS) && gap_activity && stalls->ran_until_ns)
		record(&stalls->gaps, stalls->ran_until_ns, began_ns, gap_activity);
	POKE(stalls->gap_activity, NULL);
	stalls->ran_until_ns = began_ns;
	if (!work && !pass_activity)
		return;
	stalls->ran_until_ns = til_max(loop_clock_read(&lcore->clock), began_ns);
	record(&stalls->passes, began_ns, stalls->ran_until_ns, pass_activity ? pass_activity : "requests");
	pass_activity = NULL;
}

static void report_longest(const struct durations *durations, const char *name, const char *lcore,
                           struct til_metrics *metrics)
{
	uint64_t period = til_clock_ns() >> PERIOD_BITS, most_ns = 0;
	const char *activity = NULL;

	for (const struct longest_stall *longest = durations->longest; longest < durations->longest + 2; longest++) {
		if (PEEK(longest->period) + 1 >= period && PEEK(longest->duration_ns) > most_ns) {
			most_ns = PEEK(longest->duration_ns);
			activity = PEEK(longest->activity);
		}
	}
	if (activity)
		til_metrics_gauge(metrics, name, (const char *[]){"lcore", lcore, "activity", activity, NULL},
		                  (double)most_ns / 1e9);
}

void stalls_report(const struct lcore_stalls *stalls, const char *lcore, struct til_metrics *metrics)
{
	const char *const labels[] = {"lcore", lcore, NULL};

	til_metrics_latency(metrics, "lcore_pass", labels, &stalls->passes.histogram);
	til_metrics_latency(metrics, "lcore_gap", labels, &stalls->gaps.histogram);
	report_longest(&stalls->passes, "lcore_longest_pass_seconds", lcore, metrics);
	report_longest(&stalls->gaps, "lcore_longest_gap_seconds", lcore, metrics);
}

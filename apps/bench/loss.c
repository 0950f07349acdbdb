/* The `loss` suite: selective repeat beside go-back-N on a simulated 100 Gbit/s network with a 10 us round trip. */
#include "report.h"
#include "selection.h"
#include "streams.h"
#include "suites.h"

struct recovery {
	const char *name;
	bool selective;
};

static const struct recovery recoveries[] = {{"selective-repeat", true}, {"go-back-n", false}};

static void report(const char *case_name, const struct recovery *recovery, const char *metric, const char *unit,
                   double value, const struct streams_result *result)
{
	bench_report(&(struct bench_row){case_name, recovery->name, metric, unit, value, .wrong = result->wrong,
	                                 .simulated = true});
}

static int measure_loss(const char *case_name, const struct recovery *recovery, double loss, bool reads)
{
	struct streams_options options = {
	        .selective = recovery->selective,
	        .reads = reads,
	        .senders = 1,
	        .duration_ns = (selection.is_short ? 5 : 40) * SIM_MS,
	};
	struct streams_result lossless, lossy;

	if (!bench_wants(case_name, recovery->name))
		return 0;
	int error = streams_run(&options, &lossless);

	options.loss = loss;
	if (!error)
		error = streams_run(&options, &lossy);
	if (error)
		return error;
	lossy.wrong += lossless.wrong;
	report(case_name, recovery, "goodput", "%", 100 * lossy.gigabits / lossless.gigabits, &lossy);
	report(case_name, recovery, "Gbit/s", "Gbit/s", lossy.gigabits, &lossy);
	return 0;
}

static int measure_incast(const char *case_name, const struct recovery *recovery, bool ecn)
{
	struct streams_options options = {
	        .selective = recovery->selective,
	        .senders = 64,
	        .buffer_bytes = 1 << 20,
	        .ecn = ecn,
	        .duration_ns = (selection.is_short ? 10 : 40) * SIM_MS,
	};
	struct streams_result result;

	if (!bench_wants(case_name, recovery->name))
		return 0;
	int error = streams_run(&options, &result);

	if (error)
		return error;
	report(case_name, recovery, "utilisation", "%", 100 * result.utilisation, &result);
	report(case_name, recovery, "fairness", "Jain", result.fairness, &result);
	report(case_name, recovery, "failed", "connections", result.failed, &result);
	report(case_name, recovery, "dropped", "%", 100 * result.drop_rate, &result);
	return 0;
}

int bench_loss(void)
{
	int error = 0;

	for (const struct recovery *recovery = recoveries; !error && recovery < recoveries + COUNT_OF(recoveries);
	     recovery++) {
		error = measure_loss("0.1%", recovery, 0.001, false);
		error = error ? error : measure_loss("1%", recovery, 0.01, false);
		error = error ? error : measure_loss("1%-read", recovery, 0.01, true);
		error = error ? error : measure_loss("5%", recovery, 0.05, false);
		error = error ? error : measure_incast("incast-64", recovery, false);
		error = error ? error : measure_incast("incast-64-ecn", recovery, true);
	}
	return error;
}

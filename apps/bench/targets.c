/* What tillite promises, as bounds on the figures of one run. */
#include "targets.h"
#include "report.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum bound {
	AT_LEAST,
	AT_MOST
};

/* A bound on one figure, or on the ratio of two systems' or two cases' figures. */
struct target {
	const char *suite;
	const char *case_name;
	const char *metric;
	const char *system;
	const char *over_system;
	enum bound bound;
	double limit;
	const char *over_case;
	bool by_difference;
	bool shows_jitter;       /* The machine's own tail is shown beside the ratio. It does not change the verdict. */
	const char *over_metric; /* Of the same system and case. */
};

static const struct target targets[] = {
        {"latency", "64B", "p50", "zeromq", "tillite", AT_LEAST, 50},
        {"latency", "64B", "p50", "tcp", "tillite", AT_LEAST, 8},
        {"latency", "64B", "p50", "tillite", "link", AT_MOST, 2.5},
        {"latency", "64B", "p99", "zeromq", "tillite", AT_LEAST, 30, .shows_jitter = true},
        {"latency", "64B", "p99.9", "zeromq", "tillite", AT_LEAST, 20, .shows_jitter = true},
        {"rate", "64B", "requests/s", "tillite", "zeromq", AT_LEAST, 10},
        {"rate", "64B", "requests/s", "tillite", "link-packed", AT_LEAST, 0.4},
        {"dense", "4MiB", "Gbit/s", "tillite", "zeromq", AT_LEAST, 2},
        {"dense", "4MiB", "Gbit/s", "tillite", "tcp", AT_LEAST, 1.3},
        {"dense", "4MiB", "Gbit/s", "tillite", "link", AT_LEAST, 0.9},
        {"dense", "resnet50", "Gbit/s", "tillite", "zeromq", AT_LEAST, 2},
        {"dense", "resnet50", "Gbit/s", "tillite", "tcp", AT_LEAST, 1.3},
        {"dense", "resnet50", "Gbit/s", "tillite", "link", AT_LEAST, 0.9},
        {"dense", "vgg16", "Gbit/s", "tillite", "zeromq", AT_LEAST, 2},
        {"dense", "vgg16", "Gbit/s", "tillite", "tcp", AT_LEAST, 1.3},
        {"dense", "vgg16", "Gbit/s", "tillite", "link", AT_LEAST, 0.9},
        {"sparse", "1024x16", "keys/s", "tillite", "zeromq", AT_LEAST, 2.5},
        {"sparse", "1024x16", "keys/s", "tillite", "tcp", AT_LEAST, 1.6},
        {"sparse", "10M-rows", "memory/row-bytes", "tillite", NULL, AT_MOST, 1.4},
        /* The ratios below say nothing unless this holds: stalls during `steady` make them all small. */
        {"sparse", "10M-rows", "steady-p99", "tillite", "tillite", AT_MOST, 10, .over_metric = "steady-p50"},
        {"sparse", "10M-rows", "growth-p99", "tillite", "tillite", AT_MOST, 3, .over_metric = "steady-p99"},
        {"sparse", "10M-rows", "growth-p99.9", "tillite", "tillite", AT_MOST, 3, .over_metric = "steady-p99.9"},
        {"sparse", "10M-rows", "checkpoint-p99", "tillite", "tillite", AT_MOST, 3, .over_metric = "steady-p99"},
        {"sparse", "10M-rows", "checkpoint-p99.9", "tillite", "tillite", AT_MOST, 3, .over_metric = "steady-p99.9"},
        {"sparse", "10M-rows", "eviction-p99", "tillite", "tillite", AT_MOST, 3, .over_metric = "steady-p99"},
        {"sparse", "10M-rows", "eviction-p99.9", "tillite", "tillite", AT_MOST, 3, .over_metric = "steady-p99.9"},
        {"sparse", "10M-rows", "new-table-p99", "tillite", "tillite", AT_MOST, 3, .over_metric = "steady-p99"},
        {"sparse", "10M-rows", "new-table-p99.9", "tillite", "tillite", AT_MOST, 3, .over_metric = "steady-p99.9"},
        {"sparse", "10M-rows", "scrape-p99", "tillite", "tillite", AT_MOST, 3, .over_metric = "steady-p99"},
        {"sparse", "10M-rows", "scrape-p99.9", "tillite", "tillite", AT_MOST, 3, .over_metric = "steady-p99.9"},
        {"sparse", "10M-resumed", "steady-p99", "tillite", "tillite", AT_MOST, 10, .over_metric = "steady-p50"},
        {"sparse", "10M-resumed", "join-p99", "tillite", "tillite", AT_MOST, 3, .over_metric = "steady-p99"},
        {"sparse", "10M-resumed", "join-p99.9", "tillite", "tillite", AT_MOST, 3, .over_metric = "steady-p99.9"},
        {"sparse", "10M-resumed", "restore-p99", "tillite", "tillite", AT_MOST, 3, .over_metric = "steady-p99"},
        {"sparse", "10M-resumed", "restore-p99.9", "tillite", "tillite", AT_MOST, 3, .over_metric = "steady-p99.9"},
        {"sparse", "100M-requests", "server-growth", "tillite", NULL, AT_MOST, 1},
        {"sparse", "100M-requests", "worker-growth", "tillite", NULL, AT_MOST, 1},
        {"mixed", "64B", "p99", "zeromq", "tillite", AT_LEAST, 10},
        {"allreduce", "4KiB", "p50", "gloo", "tillite", AT_LEAST, 3},
        {"allreduce", "4KiB", "p50", "mpi", "tillite", AT_LEAST, 3},
        {"allreduce", "256KiB", "p50", "gloo", "tillite", AT_LEAST, 1.3},
        {"allreduce", "256KiB", "p50", "mpi", "tillite", AT_LEAST, 1.3},
        {"allreduce", "4MiB", "p50", "gloo", "tillite", AT_LEAST, 1.3},
        {"allreduce", "4MiB", "p50", "mpi", "tillite", AT_LEAST, 1.3},
        {"allreduce", "64MiB", "p50", "gloo", "tillite", AT_LEAST, 1.3},
        {"allreduce", "64MiB", "p50", "mpi", "tillite", AT_LEAST, 1.3},
        {"allreduce", "4KiB", "p50", "tillite", "mpi-shm", AT_MOST, 1},
        {"allreduce", "256KiB", "p50", "tillite", "mpi-shm", AT_MOST, 1},
        {"allreduce", "4MiB", "p50", "tillite", "mpi-shm", AT_MOST, 1},
        {"allreduce", "64MiB", "p50", "tillite", "mpi-shm", AT_MOST, 1},
        {"collectives", "reduce-scatter", "p50", "gloo", "tillite", AT_LEAST, 2},
        {"collectives", "allgather", "p50", "gloo", "tillite", AT_LEAST, 2},
        {"collectives", "alltoall", "p50", "gloo", "tillite", AT_LEAST, 2},
        {"collectives", "broadcast", "p50", "gloo", "tillite", AT_LEAST, 2},
        {"collectives", "reduce-scatter@1500", "p50", "tillite", "gloo", AT_MOST, 1},
        {"collectives", "allgather@1500", "p50", "tillite", "gloo", AT_MOST, 1},
        {"collectives", "alltoall@1500", "p50", "tillite", "gloo", AT_MOST, 1},
        {"collectives", "broadcast@1500", "p50", "tillite", "gloo", AT_MOST, 1},
        {"train", "ddp", "samples/s", "tillite", "gloo", AT_LEAST, 1.2},
        {"recommender", "26-tables", "samples/s", "tillite", "gloo", AT_LEAST, 2},
        {"recommender", "26-tables", "samples/s", "tillite", "fused", AT_LEAST, 0.85},
        {"recommender", "lookup", "keys/s", "tillite", "redis", AT_LEAST, 3},
        {"recommender", "lookup-reloading", "p99", "tillite", "tillite", AT_MOST, 3, "lookup"},
        {"interfaces", "64B", "p50", "ps-lite", "tillite", AT_MOST, 2},
        {"interfaces", "64B", "p50", "python", "tillite", AT_MOST, 5, .by_difference = true},
        {"network", "64B", "p50", "tillite", "tcp", AT_MOST, 1},
        {"network", "64B", "p50", "zeromq", "tillite", AT_LEAST, 5},
        {"network", "4MiB@1500", "Gbit/s", "tillite", "tcp", AT_LEAST, 0.6},
        {"network", "4MiB@1500", "Gbit/s", "tillite", "link", AT_LEAST, 0.85},
        {"network", "4MiB@4200", "Gbit/s", "tillite", "tcp", AT_LEAST, 0.75},
        {"network", "4MiB@4200", "Gbit/s", "tillite", "link", AT_LEAST, 0.85},
        {"network", "allreduce-64KiB", "p50", "tillite", "gloo", AT_MOST, 1},
        {"network", "allreduce-4MiB", "p50", "tillite", "gloo", AT_MOST, 1},
        {"network", "allreduce-25MiB", "p50", "tillite", "gloo", AT_MOST, 1},
        {"network", "ddp", "samples/s", "tillite", "gloo", AT_LEAST, 1.1},
        {"scaling", "8-workers", "requests/s", "tillite", "tillite", AT_LEAST, 0.5, "1-worker"},
        {"scaling", "256-queue-pairs", "cycles/request", "tillite", "tillite", AT_MOST, 1.25, "1-queue-pair"},
        {"scaling", "1024x64", "time/bound", "tillite", NULL, AT_MOST, 1.25},
        {"failover", "crash", "pause", "tillite", NULL, AT_MOST, 250},
        {"failover", "silent-host", "pause", "tillite", NULL, AT_MOST, 2000},
        {"failover", "sync-dense", "cycles/round", "tillite", "single", AT_MOST, 2.2},
        {"failover", "new-backup", "p99", "tillite", "steady", AT_MOST, 3},
        {"footprint", "start", "seconds", "tillite", NULL, AT_MOST, 1},
        {"footprint", "idle", "worker-cpu", "tillite", NULL, AT_MOST, 2},
        {"footprint", "idle", "server-cpu", "tillite", NULL, AT_MOST, 2},
        {"footprint", "idle", "worker-memory", "tillite", NULL, AT_MOST, 64},
        {"verbs", "ib_send_lat", "p50", "tillite", "native", AT_MOST, 1.5},
        {"verbs", "ib_send_lat", "p50", "tcp", "tillite", AT_LEAST, 5},
        {"verbs", "ib_write_lat", "p50", "tcp-blocking", "tillite", AT_LEAST, 1},
        {"verbs", "ib_write_bw", "Gbit/s", "tillite", "native", AT_LEAST, 0.85},
        {"verbs", "ucx-tag_lat", "p50", "tcp", "tillite", AT_LEAST, 4},
        {"verbs", "ucx-tag_bw", "Gbit/s", "tillite", "tcp", AT_LEAST, 1.3},
        {"loss", "1%", "goodput", "selective-repeat", NULL, AT_LEAST, 90},
        {"loss", "incast-64", "utilisation", "selective-repeat", NULL, AT_LEAST, 90},
        {"loss", "incast-64", "fairness", "selective-repeat", NULL, AT_LEAST, 0.95},
        {"loss", "incast-64", "failed", "selective-repeat", NULL, AT_MOST, 0},
};

/* The figure, ratio or difference that @target bounds. A ratio has the smaller of its two figures' round counts. */
static struct figure measure(const struct target *target)
{
	struct figure own = report_figure(target->suite, target->case_name, target->system, target->metric);

	if (!target->over_system)
		return own;

	struct figure other =
	        report_figure(target->suite, target->over_case ? target->over_case : target->case_name,
	                      target->over_system, target->over_metric ? target->over_metric : target->metric);

	return (struct figure){target->by_difference ? own.value - other.value : own.value / other.value,
	                       (unsigned)til_min(own.rounds, other.rounds)};
}

static bool is_measured(const struct target *target)
{
	return !isnan(measure(target).value);
}

static bool is_met(const struct target *target)
{
	double value = measure(target).value;

	return target->bound == AT_LEAST ? value >= target->limit : value <= target->limit;
}

/* The figures of tillite, of the raw link and of a loop that sends nothing. Empty unless all three were measured. */
static void describe_jitter(const struct target *target, char *text, size_t size)
{
	double own = report_figure(target->suite, target->case_name, "tillite", target->metric).value;
	double link = report_figure(target->suite, target->case_name, "link", target->metric).value;
	double loop = report_figure(target->suite, target->case_name, "jitter", target->metric).value;

	if (!isnan(own + link + loop))
		snprintf(text, size, " (tillite %.1f us, link %.1f, jitter %.1f)", own, link, loop);
}

static void judge(const struct target *target, const char *remark)
{
	struct figure figure = measure(target);
	char name[256], wanted[32], ratio[64] = "", jitter[96] = "";

	if (target->shows_jitter)
		describe_jitter(target, jitter, sizeof(jitter));
	if (target->over_case || target->over_metric)
		snprintf(ratio, sizeof(ratio), ", over %s",
		         target->over_case ? target->over_case : target->over_metric);
	else if (target->over_system)
		snprintf(ratio, sizeof(ratio), ", %s %s %s", target->system, target->by_difference ? "less" : "over",
		         target->over_system);
	snprintf(name, sizeof(name), "%s %s: %s%s%s%s%s", target->suite, target->case_name, target->metric, ratio,
	         jitter, remark, target->over_system && figure.rounds == 1 ? " (one round)" : "");
	snprintf(wanted, sizeof(wanted), "%s %g", target->bound == AT_LEAST ? "at least" : "at most", target->limit);
	report_target(name, wanted, figure.value, is_met(target));
}

static bool is_against_zeromq(const struct target *target)
{
	return target->over_system && (!strcmp(target->system, "zeromq") || !strcmp(target->over_system, "zeromq"));
}

/* Whether the two figures of a ratio were both measured, but one with the cores near and the other with them far. */
static bool both_ran(const struct target *near, const struct target *far)
{
	struct target near_over_far = *near, far_over_near = *far;

	near_over_far.over_case = far->over_case ? far->over_case : far->case_name;
	far_over_near.over_case = near->over_case ? near->over_case : near->case_name;
	return is_measured(&near_over_far) || is_measured(&far_over_near);
}

/*
 * Targets apply to rounds with the cores near, or to far rounds if there were no near ones. With the cores far apart,
 * tillite must also be no worse than ZeroMQ.
 */
static void judge_near_and_far(const struct target *target)
{
	struct target far = *target;
	char name[64], over_name[64];

	snprintf(name, sizeof(name), "%s/far", target->case_name);
	snprintf(over_name, sizeof(over_name), "%s/far", target->over_case ? target->over_case : "");
	far.case_name = name;
	far.over_case = target->over_case ? over_name : NULL;
	if (is_measured(target))
		judge(target, "");
	else if (is_measured(&far))
		judge(&far, " (no near rounds)");
	else if (both_ran(target, &far))
		judge(target, " (no rounds at the same distance)");
	far.limit = 1;
	if (is_against_zeromq(target) && is_measured(&far))
		judge(&far, "");
}

void targets_judge(void)
{
	for (unsigned i = 0; i < COUNT_OF(targets); i++)
		judge_near_and_far(&targets[i]);
}

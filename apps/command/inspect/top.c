/* `tillite top`: what running processes did in the last interval. */
#include "inspect/top.h"
#include "commands.h"
#include "inspect/targets.h"
#include "interrupt.h"
#include "options.h"

#include <errno.h>
#include <getopt.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char usage[] =
        "usage: tillite top [OPTION...] [PID|NAME...]\n\n"
        "Show the rates, latencies, retransmissions and tables of your running tillite processes, and which\n"
        "worker keeps the others waiting. In a job with replicas, also show each shard's primary, backup and lag.\n"
        "The name \"server\" stands for server-0, server-1 and so on.\n\n"
        "  -i, --interval TIME  the time that each report covers (default 1s)\n"
        "  -n, --count N        stop after N reports (default: never on a terminal, otherwise 1)\n"
        "  -a, --all            also list every counter that has moved\n"
        "  --json               print a JSON object a line, for each process and report\n"
        "  --prometheus         print one process's metrics as Prometheus text, once\n"
        "  -h, --help           show this\n";

struct view {
	int64_t interval_ns, count;
	bool all, json, prometheus;
	char **wanted;
	int wanted_count;
};

struct reading {
	struct til_figures *figures; /* NULL if the process could not be read. */
	uint64_t time_ns;
	int error;
	char why[TIL_ERROR_MAX];
};

/* @return 1 after --help. */
static int parse_options(struct view *view, int argc, char **argv)
{
	static const struct option options[] = {
	        {"interval", required_argument, NULL, 'i'},
	        {"count", required_argument, NULL, 'n'},
	        {"all", no_argument, NULL, 'a'},
	        {"json", no_argument, NULL, 'J'},
	        {"prometheus", no_argument, NULL, 'P'},
	        {"help", no_argument, NULL, 'h'},
	        {NULL},
	};
	int result = 0;

	for (int found; !result && (found = getopt_long(argc, argv, ":i:n:ah", options, NULL)) != -1;) {
		view->all |= found == 'a';
		view->json |= found == 'J';
		view->prometheus |= found == 'P';
		if (found == 'i')
			result = parse_positive("--interval", OPTION_TIME, optarg, &view->interval_ns);
		else if (found == 'n')
			result = parse_positive("--count", OPTION_COUNT, optarg, &view->count);
		else if (found == '?' || found == ':')
			result = refuse_flag_without_settings(found, argv, options);
		else if (found == 'h')
			result = fputs(usage, stdout) != EOF;
	}
	view->wanted = argv + optind;
	view->wanted_count = argc - optind;
	return result;
}

static void take_reading(const struct til_process *process, struct reading *reading)
{
	reading->error = til_figures_read(process, &reading->figures);
	reading->time_ns = til_clock_ns();
	if (reading->error)
		snprintf(reading->why, sizeof(reading->why), "%s", til_last_error());
}

/* Append a report on each target to @p reports. @return 0 if any could be read, or else the last one's error. */
static int measure(const struct view *view, const struct til_process *targets, int count, json_t *reports)
{
	struct reading *first = calloc((size_t)count, sizeof(*first));
	int error = -ESRCH;

	if (!first)
		return til_fail(-ENOMEM, "out of memory");
	for (int i = 0; i < count; i++)
		take_reading(&targets[i], &first[i]);
	sleep_ns((uint64_t)view->interval_ns);
	for (int i = 0; i < count; i++) {
		struct reading second = {0};
		const struct reading *latest = first[i].error ? &first[i] : &second;

		if (!first[i].error)
			take_reading(&targets[i], &second);
		if (!latest->error)
			json_array_append_new(reports, top_report(&targets[i], first[i].figures, second.figures,
			                                          (double)(second.time_ns - first[i].time_ns) * 1e-9));
		else if (latest->error != -ESRCH)
			json_array_append_new(reports, top_error_report(&targets[i], latest->why));
		if (error)
			error = latest->error ? til_fail(latest->error, "%s", latest->why) : 0;
		til_figures_free(first[i].figures);
		til_figures_free(second.figures);
	}
	free(first);
	return error;
}

static void print_reports(const struct view *view, const json_t *reports)
{
	if (view->json) {
		for (size_t i = 0; i < json_array_size(reports); i++) {
			json_dumpf(json_array_get(reports, i), stdout, JSON_REAL_PRECISION(6));
			putchar('\n');
		}
		return;
	}
	if (view->count != 1)
		fputs(isatty(STDOUT_FILENO) ? "\033[H\033[2J" : "\n", stdout);
	top_show(reports, view->all);
}

/* Processes come and go, so each report looks for them afresh. */
static int report_once(const struct view *view)
{
	struct til_process *targets;
	int count = find_targets(view->wanted, view->wanted_count, &targets);

	if (count < 0)
		return count;
	json_t *reports = json_array();
	int error = measure(view, targets, count, reports);

	if (!error && !interrupted)
		print_reports(view, reports);
	json_decref(reports);
	free(targets);
	return error;
}

static int watch(const struct view *view)
{
	for (int64_t done = 0; !interrupted && (!view->count || done < view->count); done++) {
		int error = report_once(view);

		if (error)
			return done && error == -ESRCH ? 0 : error;
		if (fflush(stdout) != 0)
			return errno == EPIPE ? 0 : til_fail(-errno, "cannot write the report: %s", strerror(errno));
	}
	return 0;
}

static int print_prometheus(const struct view *view)
{
	struct til_figures *figures = NULL;
	struct til_process *targets;
	int count = find_targets(view->wanted, view->wanted_count, &targets);

	if (count < 0)
		return count;
	int error = count == 1 ? til_figures_read(targets, &figures)
	                       : til_fail(-EINVAL, "--prometheus shows one process, and %d match; give a pid", count);
	char *page = error ? NULL : til_figures_prometheus(figures);

	if (!error && (!page || fputs(page, stdout) == EOF || fflush(stdout) != 0))
		error = til_fail(-EIO, "cannot write the metrics: %s", strerror(errno));
	free(page);
	til_figures_free(figures);
	free(targets);
	return error;
}

int command_top(int argc, char **argv)
{
	struct view view = {.interval_ns = 1000000000, .count = !isatty(STDOUT_FILENO)};
	int result = parse_options(&view, argc, argv);

	if (result > 0)
		return 0;
	catch_interruptions();
	if (!result)
		result = view.prometheus ? print_prometheus(&view) : watch(&view);
	if (result)
		fprintf(stderr, "tillite top: %s\n", til_last_error());
	return !result ? 0 : result == -EINVAL ? EXIT_USAGE : EXIT_FAILURE;
}

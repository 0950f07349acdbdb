#include "cases.h"
#include "harness/comparison.h"
#include "node_main.h"
#include "report.h"
#include "selection.h"
#include "suites.h"
#include "targets.h"
#include "workloads/workloads.h"

#include <getopt.h>
#include <stdlib.h>
#include <string.h>

#define EXIT_USAGE 2

static const struct suite {
	const char *name;
	const char *summary;
	int (*in_process)(void); /* If set, runs further cases that are not in bench_cases. */
} suites[] = {
        {"latency", "a 64-byte push-pull: the median, and the open-loop tail"},
        {"rate", "64-byte push-pulls, 64 outstanding"},
        {"load", "their open-loop latency from eight workers, at 10% to 90% of capacity"},
        {"dense", "4 MiB pushes, and push-pulls of two models' layers"},
        {"sizes", "pushes of other sizes"},
        {"sparse", "embedding steps; memory, growth and checkpoints of 10 million rows"},
        {"mixed", "urgent requests beside a saturating dense stream"},
        {"allreduce", "two workers and no server"},
        {"collectives", "other collectives of 4 MiB, through torch.distributed"},
        {"train", "PyTorch's DistributedDataParallel"},
        {"recommender", "embedding tables over a veth pair: training a DLRM, and serving rows"},
        {"interfaces", "the round trip from C, ps/ps.h and Python"},
        {"network", "the udp profile and its peers over one veth pair, with no privilege"},
        {"verbs", "perftest and UCX under `tillite verbs`, within one host"},
        {"veth", "the kernel profile and TCP over one veth pair"},
        {"cost", "cycles per request, packet and byte"},
        {"scaling", "more workers, queue pairs and shards", bench_scaling},
        {"failover", "the pause when a server is lost, a new backup, and what replicas cost"},
        {"footprint", "start-up time, idle CPU and a worker's memory"},
        {"loss", "goodput under loss and incast, simulated", bench_loss},
};

static struct {
	const char *save_path;
	bool json;
} options;

static void print_usage(FILE *out)
{
	fputs("usage: tillite-bench SUITE... [OPTION...]\n\n"
	      "Measure tillite beside its peers, which take turns on the same two cores. Every result is checked.\n\n",
	      out);
	for (unsigned i = 0; i < COUNT_OF(suites); i++)
		fprintf(out, "  %-12s%s\n", suites[i].name, suites[i].summary);
	fputs("  all         every suite\n\n"
	      "  --case NAMES     only these cases, with commas between\n"
	      "  --system NAMES   only these systems, with commas between\n"
	      "  --short          fewer, shorter rounds and smaller tables, for a rough figure\n"
	      "  --json           print a JSON object a line instead of tables\n"
	      "  --save FILE      also write the JSON lines there, with the machine and the targets\n"
	      "  -h, --help       print this text\n\n"
	      "It uses the first two CPUs that it may; choose others with taskset. The exit status is 1 if a system\n"
	      "failed or a result was wrong. A missed target does not change it.\n",
	      out);
}

static void parse_options(int argc, char **argv)
{
	static const struct option known[] = {
	        {"case", required_argument, NULL, 'c'}, {"system", required_argument, NULL, 's'},
	        {"save", required_argument, NULL, 'o'}, {"short", no_argument, NULL, 'q'},
	        {"json", no_argument, NULL, 'j'},       {"help", no_argument, NULL, 'h'},
	        {"version", no_argument, NULL, 'v'},    {0},
	};

	for (int option; (option = getopt_long(argc, argv, "h", known, NULL)) != -1;) {
		switch (option) {
		case 'c':
			selection.cases = optarg;
			break;
		case 's':
			selection.systems = optarg;
			break;
		case 'o':
			options.save_path = optarg;
			break;
		case 'q':
			selection.is_short = true;
			break;
		case 'j':
			options.json = true;
			break;
		case 'h':
			print_usage(stdout);
			exit(0);
		case 'v':
			printf("tillite-bench %s\n", til_version());
			exit(0);
		default:
			fputs("`tillite-bench --help` lists the options.\n", stderr);
			exit(EXIT_USAGE);
		}
	}
}

/* A mask of the suites, or 0 if a name is wrong. */
static unsigned parse_suites(char **names)
{
	unsigned chosen = 0;

	for (; *names; names++) {
		unsigned mask = strcmp(*names, "all") ? 0 : ~0u;

		for (unsigned i = 0; i < COUNT_OF(suites); i++)
			mask |= (unsigned)!strcmp(*names, suites[i].name) << i;
		if (!mask) {
			fprintf(stderr, "tillite-bench: there is no suite \"%s\"\n\n", *names);
			return 0;
		}
		chosen |= mask;
	}
	return chosen;
}

static bool succeeded(int status)
{
	if (status && !bench_interrupted)
		fprintf(stderr, "tillite-bench: %s\n", til_last_error());
	return !status;
}

static void note_signal(int signal_number)
{
	bench_interrupted = signal_number;
}

static void on_signals(void (*handler)(int))
{
	signal(SIGINT, handler);
	signal(SIGTERM, handler);
	signal(SIGHUP, handler);
}

static bool run_suite(const struct suite *suite)
{
	bool good = true;

	report_begin_suite(suite->name);
	/* While cases run, a signal must not skip the removal of their processes and files. */
	on_signals(note_signal);
	for (const struct bench_case *each = bench_cases; each < bench_cases + bench_case_count; each++)
		if (!strcmp(each->suite, suite->name) && !each->beside_previous)
			good &= succeeded(comparison_run(each));
	on_signals(SIG_DFL);
	if (suite->in_process)
		good &= succeeded(suite->in_process());
	return good;
}

static void explain_no_match(unsigned chosen)
{
	fputs("tillite-bench: nothing matches --case and --system\n", stderr);
	for (unsigned i = 0; i < COUNT_OF(suites); i++)
		for (const struct bench_case *each = bench_cases; each < bench_cases + bench_case_count; each++)
			if (chosen >> i & 1 && !strcmp(each->suite, suites[i].name))
				fprintf(stderr, "  %s has case %s, on %s\n", each->suite, each->name, each->systems);
}

int main(int argc, char **argv)
{
	if (argc == 2 && !strcmp(argv[1], "--node"))
		return node_main(argv);
	if (argc == 2 && !strcmp(argv[1], "--first-request"))
		return first_request_main();
	parse_options(argc, argv);

	unsigned chosen = parse_suites(argv + optind);
	bool good = true;

	if (!chosen) {
		print_usage(stderr);
		return EXIT_USAGE;
	}
	if (!succeeded(report_open(options.json, options.save_path)))
		return 1;
	for (unsigned i = 0; i < COUNT_OF(suites); i++)
		if (chosen >> i & 1)
			good &= run_suite(&suites[i]);
	if (bench_interrupted)
		return 128 + bench_interrupted;
	targets_judge();
	good &= succeeded(report_close());
	if (good && !selection.matched && bench_is_narrowed()) {
		explain_no_match(chosen);
		return EXIT_USAGE;
	}
	return !good;
}

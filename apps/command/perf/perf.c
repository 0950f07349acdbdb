/* The command line of `tillite perf`. */
#include "perf.h"
#include "commands.h"
#include "options.h"

#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	PERF_SERVICE = 18515,
	RPING_SERVICE = 7174,
	MAX_COUNT = 100000000,
	ATOMIC_SIZE = 8,
	WANTS_HELP = 1,
};

static const char usage[] =
        "usage: tillite perf [TEST] --listen [OPTION...]\n"
        "       tillite perf TEST --connect ADDRESS [OPTION...]\n"
        "\n"
        "Measure RDMA operations between two tillite endpoints, or be either end of Linux's rping.\n"
        "TEST is send_lat, write_lat, read_lat, atomic_lat, send_bw, write_bw, read_bw, atomic_bw or rping.\n"
        "The client chooses the test; only an rping listener must name it.\n"
        "\n"
        "  -l, --listen            wait for one client, and exit when it is done\n"
        "  -c, --connect ADDRESS   the listener, as 192.0.2.1 or 192.0.2.1:4792\n"
        "  -s, --size BYTES        of a message (default: 2 for latency, 64K for bandwidth, 64 for rping)\n"
        "  -a, --all               every power of two from 2 bytes to 8M\n"
        "  -n, --count N           operations (default: 1000 for latency, 5000 for bandwidth, no end for rping)\n"
        "  -t, --depth N           operations in flight in a bandwidth test (default: 128)\n"
        "  -m, --path-mtu BYTES    256, 512, 1024, 2048 or 4096 (default: the largest that both ends carry)\n"
        "  -p, --service PORT      the rdma_cm port (default: 18515, or 7174 for rping)\n"
        "  -v, --verbose           print the text of each rping round\n"
        "  -h, --help              show this\n"
        "\n";

static const struct option flags[] = {
        {"listen", no_argument, NULL, 'l'},
        {"connect", required_argument, NULL, 'c'},
        {"size", required_argument, NULL, 's'},
        {"all", no_argument, NULL, 'a'},
        {"count", required_argument, NULL, 'n'},
        {"depth", required_argument, NULL, 't'},
        {"path-mtu", required_argument, NULL, 'm'},
        {"service", required_argument, NULL, 'p'},
        {"verbose", no_argument, NULL, 'v'},
        {"help", no_argument, NULL, 'h'},
        {0},
};

static int read_number(const char *flag, int64_t most, uint32_t *number)
{
	int64_t value = 0;
	int error = parse_in_range(flag, OPTION_SIZE, optarg, 1, most, &value);

	*number = (uint32_t)value;
	return error;
}

static int read_flag(int option, char **argv, struct perf_arguments *arguments)
{
	switch (option) {
	case 'l':
		arguments->listen = true;
		return 0;
	case 'c':
		arguments->peer = optarg;
		return til_address_parse(optarg, &(struct til_address){0});
	case 'a':
		arguments->all_sizes = true;
		return 0;
	case 'v':
		arguments->verbose = true;
		return 0;
	case 's':
		return read_number("--size", TIL_MAX_MESSAGE, &arguments->test.size);
	case 'n':
		return read_number("--count", MAX_COUNT, &arguments->test.count);
	case 't':
		return read_number("--depth", PERF_MAX_DEPTH, &arguments->test.depth);
	case 'p':
		return read_number("--service", UINT16_MAX, &arguments->service);
	case 'm':
		if (read_number("--path-mtu", 4096, &arguments->path_mtu) || arguments->path_mtu < 256 ||
		    arguments->path_mtu & (arguments->path_mtu - 1))
			return til_fail(-EINVAL, "--path-mtu takes 256, 512, 1024, 2048 or 4096, not '%s'", optarg);
		return 0;
	case 'h':
		return WANTS_HELP;
	default:
		return refuse_flag(option, argv, flags);
	}
}

static void default_to(uint32_t *value, uint32_t otherwise)
{
	if (!*value)
		*value = otherwise;
}

static int settle_rping(struct perf_arguments *arguments)
{
	arguments->rping = true;
	default_to(&arguments->service, RPING_SERVICE);
	default_to(&arguments->test.size, 64);
	if (arguments->all_sizes || arguments->test.size < RPING_MIN_SIZE || arguments->test.size > RPING_MAX_SIZE)
		return til_fail(-EINVAL, "rping takes one --size from %d to %d bytes", RPING_MIN_SIZE, RPING_MAX_SIZE);
	return 0;
}

static int settle_test(struct perf_arguments *arguments)
{
	static const char *const names[2 * PERF_OPERATIONS] = {"send_bw", "send_lat", "write_bw",  "write_lat",
	                                                       "read_bw", "read_lat", "atomic_bw", "atomic_lat"};
	struct perf_test *test = &arguments->test;
	unsigned index = 0;

	default_to(&arguments->service, PERF_SERVICE);
	if (!arguments->name)
		return arguments->listen ? 0
		                         : til_fail(-EINVAL, "name a test, as in `tillite perf write_bw --connect %s`",
		                                    arguments->peer);
	while (index < 2 * PERF_OPERATIONS && strcmp(names[index], arguments->name) != 0)
		index++;
	if (index == 2 * PERF_OPERATIONS)
		return til_fail(-EINVAL,
		                "there is no test '%s'; choose rping, or send, write, read or atomic with _lat or _bw",
		                arguments->name);
	test->operation = index / 2;
	test->latency = index % 2;
	default_to(&test->size, test->operation == PERF_ATOMIC ? ATOMIC_SIZE : test->latency ? 2 : 65536);
	default_to(&test->count, test->latency ? 1000 : 5000);
	default_to(&test->depth, 128);
	if (test->operation == PERF_ATOMIC && (arguments->all_sizes || test->size != ATOMIC_SIZE))
		return til_fail(-EINVAL, "an atomic operation is always 8 bytes; leave out --size and --all");
	return 0;
}

static int read_arguments(int argc, char **argv, struct perf_arguments *arguments)
{
	for (int option; (option = getopt_long(argc, argv, ":lc:s:an:t:m:p:vh", flags, NULL)) != -1;) {
		int status = read_flag(option, argv, arguments);

		if (status)
			return status;
	}
	if (argc - optind > 1)
		return til_fail(-EINVAL, "'%s' is one word too many; an address goes after --connect",
		                argv[optind + 1]);
	if (arguments->listen == (arguments->peer != NULL))
		return til_fail(-EINVAL, "give either --listen or --connect ADDRESS");
	arguments->name = optind < argc ? argv[optind] : NULL;
	return arguments->name && strcmp(arguments->name, "rping") == 0 ? settle_rping(arguments)
	                                                                : settle_test(arguments);
}

static int run(const struct til_settings *settings, const struct perf_arguments *arguments)
{
	struct endpoint endpoint;
	int error = endpoint_open(&endpoint, settings);

	if (!error && arguments->rping)
		error = arguments->listen ? rping_run_server(&endpoint, arguments)
		                          : rping_run_client(&endpoint, arguments);
	else if (!error)
		error = arguments->listen ? perf_run_server(&endpoint, arguments)
		                          : perf_run_client(&endpoint, arguments);
	if (error)
		fprintf(stderr, "tillite perf: %s\n", til_last_error());
	endpoint_close(&endpoint, error != 0);
	return error ? EXIT_FAILURE : EXIT_SUCCESS;
}

int command_perf(int argc, char **argv)
{
	struct perf_arguments arguments = {0};
	struct til_settings *settings = NULL;
	int status = til_settings_load(&argc, argv, &settings);

	if (!status)
		status = read_arguments(argc, argv, &arguments);
	if (status == WANTS_HELP) {
		fputs(usage, stdout);
		til_settings_print_help(stdout);
		status = EXIT_SUCCESS;
	} else if (status) {
		fprintf(stderr, "tillite perf: %s\n", til_last_error());
		status = EXIT_USAGE;
	} else {
		status = run(settings, &arguments);
	}
	til_settings_free(settings);
	return status;
}

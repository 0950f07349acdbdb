#include "options.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum flag {
	IDX = 256,
	LIBSVM,
	TEST,
	EPOCHS,
	STEPS,
	BATCH,
	HIDDEN,
	SEED,
	LEARNING_RATE,
	L1,
	L2,
	DETERMINISTIC
};

static const struct option flags[] = {
        {"idx", required_argument, NULL, IDX},
        {"libsvm", required_argument, NULL, LIBSVM},
        {"test", required_argument, NULL, TEST},
        {"epochs", required_argument, NULL, EPOCHS},
        {"steps", required_argument, NULL, STEPS},
        {"batch", required_argument, NULL, BATCH},
        {"hidden", required_argument, NULL, HIDDEN},
        {"seed", required_argument, NULL, SEED},
        {"learning-rate", required_argument, NULL, LEARNING_RATE},
        {"l1", required_argument, NULL, L1},
        {"l2", required_argument, NULL, L2},
        {"deterministic", no_argument, NULL, DETERMINISTIC},
        {"help", no_argument, NULL, 'h'},
        {NULL},
};

void options_print_help(void)
{
	puts("usage: tillite-train --idx DIR [OPTION...]\n"
	     "       tillite-train --libsvm FILE --test FILE [OPTION...]\n"
	     "\n"
	     "One worker of a training job. To run a whole job on this machine:\n"
	     "  tillite run -w 2 -s 1 -- tillite-train --idx /usr/share/datasets/fashion-mnist\n"
	     "\n"
	     "  --idx DIR             train a small network on the IDX files in DIR\n"
	     "  --libsvm FILE         train sparse logistic regression with FTRL on FILE\n"
	     "  --test FILE           the LIBSVM file on which accuracy is measured\n"
	     "  --epochs N            passes over the data (default 5)\n"
	     "  --steps N             stop after this many steps\n"
	     "  --batch N             examples per step, over all workers (default 64; 32 with --libsvm)\n"
	     "  --learning-rate X     default 0.08; with --libsvm it follows from the size of the values\n"
	     "  --hidden N            the network's hidden units (default 128)\n"
	     "  --seed N              for the network's first weights and the order of its examples (default 1)\n"
	     "  --l1 X                FTRL's L1 penalty (default 0)\n"
	     "  --l2 X                FTRL's L2 penalty (default 1)\n"
	     "  --deterministic       sum gradients in rank order, so that runs repeat bit for bit\n"
	     "  -h, --help            show this text\n"
	     "\n"
	     "With --checkpoint-dir, training resumes from the newest checkpoint there and saves one at its end.\n");
	til_settings_print_help(stdout);
}

static int parse_whole(const char *name, uint64_t least, uint64_t most, uint64_t *value)
{
	char *end;

	errno = 0;
	*value = strtoull(optarg, &end, 10);
	if (!isdigit((unsigned char)*optarg) || *end || errno || *value < least || *value > most)
		return til_fail(-EINVAL, "--%s takes a whole number from %" PRIu64 " to %" PRIu64 ", not \"%s\"", name,
		                least, most, optarg);
	return 0;
}

static int parse_real(const char *name, bool allow_zero, double *value)
{
	char *end;

	*value = strtod(optarg, &end);
	if (end == optarg || *end || !isfinite(*value) || *value < 0 || (*value == 0 && !allow_zero))
		return til_fail(-EINVAL, "--%s takes a number %s, such as 0.01, not \"%s\"", name,
		                allow_zero ? "that is not negative" : "above 0", optarg);
	return 0;
}

static int refuse_flag(const char *given)
{
	const char *names[sizeof(flags) / sizeof(flags[0])];

	for (size_t i = 0; i < sizeof(names) / sizeof(names[0]); i++)
		names[i] = flags[i].name;
	return til_settings_unknown_flag(given, names);
}

static int take_flag(struct options *options, int flag, const char *name, const char *given)
{
	switch (flag) {
	case IDX:
		options->idx = optarg;
		return 0;
	case LIBSVM:
		options->libsvm = optarg;
		return 0;
	case TEST:
		options->test = optarg;
		return 0;
	case EPOCHS:
		return parse_whole(name, 1, 1000000, &options->epochs);
	case STEPS:
		return parse_whole(name, 0, UINT64_MAX, &options->steps);
	case BATCH:
		return parse_whole(name, 1, 1 << 24, &options->batch);
	case HIDDEN:
		return parse_whole(name, 1, 1 << 16, &options->hidden);
	case SEED:
		return parse_whole(name, 0, UINT64_MAX, &options->seed);
	case LEARNING_RATE:
		return parse_real(name, false, &options->learning_rate);
	case L1:
		return parse_real(name, true, &options->l1);
	case L2:
		return parse_real(name, true, &options->l2);
	case DETERMINISTIC:
		options->deterministic = true;
		return 0;
	case 'h':
		options->help = true;
		return 0;
	case ':':
		return til_fail(-EINVAL, "%s needs a value", given);
	case 1:
		return til_fail(-EINVAL, "\"%s\" belongs to no option; name the data with --idx or --libsvm", given);
	default:
		return refuse_flag(given);
	}
}

static int check_data(const struct options *options)
{
	if (!options->idx == !options->libsvm)
		return til_fail(-EINVAL, "name the data with either --idx DIR or --libsvm FILE --test FILE");
	if (options->libsvm && !options->test)
		return til_fail(-EINVAL, "--libsvm needs --test FILE, on which accuracy is measured");
	if (options->idx && options->test)
		return til_fail(-EINVAL, "--test goes with --libsvm; --idx finds its test files in its folder");
	return 0;
}

int options_parse(int argc, char **argv, struct options *options)
{
	*options = (struct options){.epochs = 5, .steps = UINT64_MAX, .hidden = 128, .seed = 1, .l2 = 1};

	int status = til_settings_load(&argc, argv, &options->settings);

	for (int at = optind, flag, index = 0; !status && (flag = getopt_long(argc, argv, "-:h", flags, &index)) != -1;
	     at = optind)
		status = take_flag(options, flag, flags[index].name, argv[at]);
	if (!options->batch)
		options->batch = options->idx ? 64 : 32;
	if (options->idx && options->learning_rate == 0)
		options->learning_rate = 0.08;
	return status || options->help ? status : check_data(options);
}

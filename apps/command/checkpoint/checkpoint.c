/* tillite checkpoint: list, describe, verify, export and import checkpoints. */
#include "commands.h"
#include "options.h"

#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/ps_checkpoint_files.h>
#include <time.h>

struct request {
	const char *path;
	const char *file;
	const char **tables; /* Ended by NULL. */
	size_t table_count;
	const char **options; /* Ended by NULL. */
	size_t option_count;
	unsigned export_flags;
	unsigned import_flags;
	bool help;
};

static const char usage[] =
        "usage: tillite checkpoint list PATH\n"
        "       tillite checkpoint show PATH\n"
        "       tillite checkpoint verify PATH\n"
        "       tillite checkpoint export PATH FILE [--table NAME]... [--optimizer]\n"
        "       tillite checkpoint import FILE PATH [--table NAME]... [--option NAME=VALUE]...\n"
        "\n"
        "PATH is a job's checkpoint-dir, or the folder of one checkpoint in it.\n"
        "`list` and `verify` take every checkpoint there; `show` and `export` take the newest.\n"
        "`export` joins the tables into one safetensors file.\n"
        "`import` makes the first checkpoint of a new checkpoint-dir from such a file, or from any\n"
        "other in the safetensors format.\n"
        "\n"
        "  --table NAME          only this table; may be repeated. An import takes NAME=TENSOR too\n"
        "  --optimizer           export the optimizers' state too\n"
        "  --option NAME=VALUE   give the imported tables an option, such as rule=adagrad\n"
        "  --values-only         import no optimizer state\n"
        "  -h, --help            show this text\n"
        "\n"
        "The exit status is 1 if a checkpoint is missing or damaged.\n";

static int report(int status)
{
	fflush(stdout);
	if (status)
		fprintf(stderr, "tillite checkpoint: %s\n", til_last_error());
	return status ? EXIT_FAILURE : EXIT_SUCCESS;
}

static const char *size_text(uint64_t bytes, char text[static 16])
{
	static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
	double size = (double)bytes;
	int unit = 0;

	for (; size >= 1024; unit++)
		size /= 1024;
	snprintf(text, 16, "%.*f %s", unit > 0, size, units[unit]);
	return text;
}

static int print_row(const struct til_ps_saved *saved, uint64_t passed)
{
	const struct til_ps_saved_info *info = til_ps_saved_info(saved);
	time_t time = (time_t)info->time;
	char when[32] = "?", size[16];
	struct tm parts;

	(void)passed;
	if (gmtime_r(&time, &parts))
		strftime(when, sizeof(when), "%F %T", &parts);
	printf("%6" PRIu64 "  %10" PRIu64 "  %-19s  %6" PRIu32 "  %6" PRIu32 "  %10s  %s", info->number, info->step,
	       when, info->table_count, info->shard_count, size_text(info->bytes, size), info->folder);
	if (til_ps_saved_parent(saved))
		printf("  (changes since %" PRIu64 ")", til_ps_saved_parent(saved));
	putchar('\n');
	return 0;
}

static void print_heading(void)
{
	printf("%6s  %10s  %-19s  %6s  %6s  %10s  %s\n", "NUMBER", "STEP", "FINISHED (UTC)", "TABLES", "SHARDS", "SIZE",
	       "FOLDER");
}

static int verify_one(const struct til_ps_saved *saved, uint64_t passed)
{
	int status = til_ps_saved_parent(saved) == passed ? til_ps_saved_verify_own(saved) : til_ps_saved_verify(saved);

	if (!status)
		printf("%s is whole\n", til_ps_saved_info(saved)->folder);
	return status;
}

/* Reports a damaged checkpoint and goes on to the others. @visit gets the number of the last one that passed. */
static int each_checkpoint(const char *path, void (*first)(void), int (*visit)(const struct til_ps_saved *, uint64_t))
{
	uint64_t *numbers, passed = 0;
	size_t count;
	int exit_status = report(til_ps_saved_list(path, &numbers, &count));

	if (exit_status)
		return exit_status;
	for (size_t i = 0; i < count || i == 0; i++) {
		struct til_ps_saved *saved = NULL;
		int status = til_ps_saved_open(path, count ? numbers[i] : 0, &saved);

		if (!status && first) {
			first();
			first = NULL;
		}
		if (!status && !(status = visit(saved, passed)) && count)
			passed = numbers[i];
		exit_status |= report(status);
		til_ps_saved_close(saved);
	}
	free(numbers);
	return exit_status;
}

static int list(const struct request *request)
{
	return each_checkpoint(request->path, print_heading, print_row);
}

static int verify(const struct request *request)
{
	return each_checkpoint(request->path, NULL, verify_one);
}

static void print_table(const struct til_ps_saved *saved, uint32_t index)
{
	const struct til_ps_saved_table *table = til_ps_saved_table(saved, index);
	const struct til_ps_table_options *options = table->options;
	const struct til_ps_saved_tensor *tensor;

	printf("\n%s: %s %s, %s after %" PRIu64 " steps", options->name, options->length ? "dense" : "sparse",
	       til_ps_type_name(options->type), til_ps_rule_name(options->optimizer.rule), table->steps);
	if (options->optimizer.rule >= TIL_PS_SGD)
		printf(", learning rate %g", table->learning_rate);
	putchar('\n');
	for (uint32_t i = 0; (tensor = til_ps_saved_tensor(saved, index, i)); i++) {
		char shape[48], size[16];

		snprintf(shape, sizeof(shape), tensor->dimension_count == 2 ? "%" PRIu64 " x %" PRIu64 : "%" PRIu64,
		         tensor->shape[0], tensor->shape[1]);
		printf("  %-16s %-8s %20s  %10s\n", tensor->name, til_ps_type_name(tensor->type), shape,
		       size_text(tensor->bytes, size));
	}
}

static int show(const struct request *request)
{
	struct til_ps_saved *saved;

	if (report(til_ps_saved_open(request->path, 0, &saved)))
		return EXIT_FAILURE;
	print_heading();
	print_row(saved, 0);
	for (uint32_t i = 0; i < til_ps_saved_info(saved)->table_count; i++)
		print_table(saved, i);
	til_ps_saved_close(saved);
	return EXIT_SUCCESS;
}

static int export_file(const struct request *request)
{
	struct til_ps_saved *saved = NULL;
	int status = til_ps_saved_open(request->path, 0, &saved);

	if (!status)
		status = til_ps_saved_export(saved, request->file, request->table_count ? request->tables : NULL,
		                             request->export_flags);
	if (!status)
		printf("exported %s to %s\n", til_ps_saved_info(saved)->folder, request->file);
	til_ps_saved_close(saved);
	return report(status);
}

static int import_file(const struct request *request)
{
	int status = til_ps_saved_import(request->file, request->path, request->tables, request->options,
	                                 request->import_flags);

	return status ? report(status) : show(request);
}

static const struct action {
	const char *name;
	int (*run)(const struct request *request);
} actions[] = {{"list", list},          {"show", show},          {"verify", verify},
               {"export", export_file}, {"import", import_file}, {NULL}};

static int parse_flags(int argc, char **argv, struct request *request)
{
	static const struct option flags[] = {
	        {"table", required_argument, NULL, 't'},  {"optimizer", no_argument, NULL, 'o'},
	        {"option", required_argument, NULL, 'O'}, {"values-only", no_argument, NULL, 'v'},
	        {"help", no_argument, NULL, 'h'},         {NULL},
	};

	for (int flag; (flag = getopt_long(argc, argv, ":h", flags, NULL)) != -1;) {
		if (flag == 't')
			request->tables[request->table_count++] = optarg;
		else if (flag == 'o')
			request->export_flags |= TIL_PS_EXPORT_OPTIMIZER;
		else if (flag == 'O')
			request->options[request->option_count++] = optarg;
		else if (flag == 'v')
			request->import_flags |= TIL_PS_IMPORT_VALUES_ONLY;
		else if (flag == 'h')
			request->help = true;
		else
			return refuse_flag_without_settings(flag, argv, flags);
	}
	return 0;
}

static int parse_words(int count, char **words, struct request *request, const struct action **action)
{
	if (!count)
		return til_fail(-EINVAL, "say what to do");
	for (*action = actions; (*action)->name && strcmp((*action)->name, words[0]) != 0;)
		++*action;
	if (!(*action)->name)
		return til_fail(-EINVAL, "there is no action \"%s\"", words[0]);

	bool exports = (*action)->run == export_file, imports = (*action)->run == import_file;

	if (count != 2 + (exports || imports))
		return til_fail(-EINVAL, "%s takes %s", words[0],
		                exports   ? "a PATH and a FILE"
		                : imports ? "a FILE and a PATH"
		                          : "one PATH");
	if (!exports && !imports && request->table_count)
		return til_fail(-EINVAL, "only export and import take --table");
	if (!exports && request->export_flags)
		return til_fail(-EINVAL, "only export takes --optimizer");
	if (!imports && (request->option_count || request->import_flags))
		return til_fail(-EINVAL, "only import takes --option and --values-only");
	request->path = words[1 + imports];
	request->file = exports || imports ? words[1 + exports] : NULL;
	return 0;
}

int command_checkpoint(int argc, char **argv)
{
	struct request request = {.tables = calloc((size_t)argc, sizeof(*request.tables)),
	                          .options = calloc((size_t)argc, sizeof(*request.options))};
	const struct action *action = NULL;
	int status = request.tables && request.options ? parse_flags(argc, argv, &request)
	                                               : til_fail(-ENOMEM, "out of memory");
	int exit_status = EXIT_SUCCESS;

	if (!status && !request.help)
		status = parse_words(argc - optind, argv + optind, &request, &action);
	if (status) {
		fprintf(stderr, "tillite checkpoint: %s\n\n%s", til_last_error(), usage);
		exit_status = EXIT_USAGE;
	} else if (request.help) {
		fputs(usage, stdout);
	} else {
		exit_status = action->run(&request);
	}
	free(request.tables);
	free(request.options);
	return exit_status;
}

/* `tillite drain`: take a server out of a running job with replicas. */
#include "commands.h"
#include "options.h"
#include "run/run.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/ps_control.h>

enum {
	MAX_RANK = 8191
};

static void print_help(void)
{
	puts("usage: tillite drain [OPTION...] RANK\n\n"
	     "Move every shard off the server with that rank while training goes on, and wait until it has left.\n"
	     "The job must have replicas, and keep at least two servers. It is found by the settings `scheduler` and\n"
	     "`token`; without them, it is the one that you are running on this machine with `tillite run`.\n"
	     "After `timeout` this command gives up waiting, and the drain goes on.\n\n"
	     "  -h, --help  show this help\n");
	til_settings_print_help(stdout);
}

static int read_rank(int argc, char **argv, int64_t *rank)
{
	for (int i = 1; i < argc; i++)
		if (!strncmp(argv[i], "--", 2))
			return til_settings_unknown_flag(argv[i], (const char *[]){"help", NULL});
	if (argc != 2)
		return til_fail(-EINVAL, "give the rank of one server, as in: tillite drain 2");
	return parse_in_range("the rank", OPTION_COUNT, argv[1], 0, MAX_RANK, rank);
}

/* Takes the address and the token from a job that `tillite run` has started, if no setting names a job. */
static int find_job(struct til_settings *settings)
{
	char path[PATH_MAX], name[] = "tillite", flag[] = "--config", *arguments[] = {name, flag, path, NULL};
	struct til_settings *found = NULL;
	int count = 3;

	if (til_settings_given(settings, "scheduler"))
		return 0;
	int status = workspace_find_job_settings(settings, path);

	if (status <= 0)
		return status;
	if (!(status = til_settings_load(&count, arguments, &found)) &&
	    !(status = til_settings_set(settings, "scheduler", til_settings_text(found, "scheduler"))))
		status = til_settings_set(settings, "token", til_settings_text(found, "token"));
	til_settings_free(found);
	return status;
}

int command_drain(int argc, char **argv)
{
	struct til_settings *settings = NULL;
	int exit_status = EXIT_SUCCESS;
	int64_t rank = 0;

	if (asks_for_help(argc, argv)) {
		print_help();
		return EXIT_SUCCESS;
	}
	if (til_settings_load(&argc, argv, &settings) || read_rank(argc, argv, &rank) || find_job(settings))
		exit_status = EXIT_USAGE;
	else if (til_ps_drain(settings, (int)rank, (uint64_t)til_settings_number(settings, "timeout")))
		exit_status = EXIT_FAILURE;
	if (exit_status)
		fprintf(stderr, "tillite drain: %s\n", til_last_error());
	else
		printf("server %d has left the job\n", (int)rank);
	til_settings_free(settings);
	return exit_status;
}

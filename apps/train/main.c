/* tillite-train: one worker of a training job. To see how the library is used, read train_dense.c first. */
#include "run.h"

#include <stdlib.h>

enum {
	EXIT_USAGE = 2
};

int main(int argc, char **argv)
{
	struct options options;
	int exit_status = EXIT_SUCCESS;

	if (options_parse(argc, argv, &options))
		exit_status = EXIT_USAGE;
	else if (options.help)
		options_print_help();
	else if (options.idx ? train_dense(&options) : train_sparse(&options))
		exit_status = EXIT_FAILURE;

	if (exit_status != EXIT_SUCCESS)
		fprintf(stderr, "tillite-train: %s\n", til_last_error());
	til_settings_free(options.settings);
	return exit_status;
}

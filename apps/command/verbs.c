/* `tillite verbs`: start a program so that the loader gives it tillite's libibverbs and librdmacm. */
#include "commands.h"
#include "options.h"

#include <dlfcn.h>
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/host.h>
#include <unistd.h>

#define PATHS_LIBRARY "libtillite-verbs-paths.so"

static void print_help(void)
{
	puts("usage: tillite verbs [OPTION...] -- COMMAND [ARGUMENT...]\n\n"
	     "Run COMMAND, a program written for libibverbs or librdmacm, with the RoCEv2 device tillite0 beside any\n"
	     "real ones, and exit with its status. The programs that it starts get the device, and every setting, "
	     "too.\n\n"
	     "  -h, --help        show this help\n");
	til_settings_print_help(stdout);
}

/* The layer lies beside libtillite, which the loader found relative to this program. */
static int find_layer(char folder[PATH_MAX])
{
	static const char *const installed_or_built[] = {"tillite/ibverbs", "ibverbs"};
	char library[PATH_MAX], path[PATH_MAX];
	Dl_info found;

	snprintf(library, sizeof(library), "%s", dladdr(til_version(), &found) ? found.dli_fname : "");
	const char *libraries = dirname(library);

	for (size_t i = 0; i < sizeof(installed_or_built) / sizeof(installed_or_built[0]); i++) {
		snprintf(path, sizeof(path), "%s/%s/" PATHS_LIBRARY, libraries, installed_or_built[i]);
		if (!realpath(path, folder))
			continue;
		if (strpbrk(dirname(folder), ":;"))
			return til_fail(-EINVAL,
			                "the loader cannot search %s, whose name has a colon or a semicolon; install "
			                "tillite elsewhere",
			                folder);
		return 0;
	}
	return til_fail(-ENOENT, "the verbs libraries are missing from %s/%s; install tillite again", libraries,
	                installed_or_built[0]);
}

static int add_to_list(const char *variable, const char *entry, bool in_front)
{
	const char *old = getenv(variable);
	char *joined = NULL;

	if (old && *old && asprintf(&joined, "%s:%s", in_front ? entry : old, in_front ? old : entry) < 0)
		return til_fail(-ENOMEM, "no memory to set %s", variable);
	int failed = setenv(variable, joined ? joined : entry, 1);

	free(joined);
	return failed ? til_fail(-ENOMEM, "no memory to set %s", variable) : 0;
}

static int prepare_environment(const struct til_settings *settings)
{
	struct til_interface interface = {.size = sizeof(interface)};
	char folder[PATH_MAX], preload[PATH_MAX];
	int error;

	if ((error = til_host_shared_interface(settings, &interface)) || (error = find_layer(folder)) ||
	    (error = til_settings_export(settings)) || (error = add_to_list("LD_LIBRARY_PATH", folder, true)))
		return error;
	/* A space would split the entry, and a bare name is looked up in LD_LIBRARY_PATH. */
	snprintf(preload, sizeof(preload), "%s/" PATHS_LIBRARY, folder);
	if ((error = add_to_list("LD_PRELOAD", strchr(folder, ' ') ? PATHS_LIBRARY : preload, false)))
		return error;
	/* For stack/ibverbs/paths.c, which is loaded into every program and so does without libtillite. */
	return setenv("TIL_VERBS_NETDEV", interface.name, 1) ? til_fail(-ENOMEM, "no memory for the environment") : 0;
}

static int read_command_line(int argc, char **argv, struct til_settings **settings, char ***command)
{
	int error = til_settings_load(&argc, argv, settings);

	if (error)
		return error;
	if (argc > 1 && argv[1][0] == '-' && strcmp(argv[1], "--") != 0)
		return til_settings_unknown_flag(argv[1], (const char *[]){"help", NULL});
	if (argc < 3 || strcmp(argv[1], "--") != 0)
		return til_fail(-EINVAL, "give the program after --, as in `tillite verbs -- ibv_devinfo`");
	argv[argc] = NULL;
	*command = argv + 2;
	return 0;
}

int command_verbs(int argc, char **argv)
{
	struct til_settings *settings = NULL;
	char **command = NULL;
	int exit_status = EXIT_USAGE;

	if (asks_for_help(argc, argv)) {
		print_help();
		return EXIT_SUCCESS;
	}
	til_log_set_name("verbs");
	if (!read_command_line(argc, argv, &settings, &command) && command) {
		exit_status = EXIT_FAILURE;
		if (!prepare_environment(settings)) {
			execvp(command[0], command);
			exit_status = errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
			til_fail(-errno, "cannot run %s: %s", command[0], strerror(errno));
		}
	}
	til_log(TIL_LOG_ERROR, "%s", til_last_error());
	til_settings_free(settings);
	return exit_status;
}

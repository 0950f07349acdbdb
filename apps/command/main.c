#include "commands.h"

#include <stdio.h>
#include <string.h>
#include <tillite/base.h>

static const struct command {
	const char *name;
	int (*run)(int argc, char **argv);
	const char *summary;
} commands[] = {
        {"run", command_run, "run a whole job on this machine"},
        {"drain", command_drain, "take a server out of a running job with replicas"},
        {"top", command_top, "show the rates, latencies and tables of running processes"},
        {"capture", command_capture, "capture a running process's frames"},
        {"doctor", command_doctor, "check this host, or the path to a peer"},
        {"setup", command_setup, "prepare this host for the mlx5 profile"},
        {"perf", command_perf, "measure the transport between two hosts"},
        {"verbs", command_verbs, "run an RDMA program on tillite's stack"},
        {"checkpoint", command_checkpoint, "list, verify and export checkpoints"},
};

enum {
	COMMAND_COUNT = sizeof(commands) / sizeof(commands[0])
};

static void print_usage(FILE *out)
{
	fputs("usage: tillite COMMAND [OPTION...]\n\n", out);
	for (int i = 0; i < COMMAND_COUNT; i++)
		fprintf(out, "  %-12s%s\n", commands[i].name, commands[i].summary);
	fputs("\n`tillite COMMAND --help` describes one; `tillite --version` gives the release.\n", out);
}

int main(int argc, char **argv)
{
	if (argc < 2) {
		print_usage(stderr);
		return EXIT_USAGE;
	}
	if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help")) {
		print_usage(stdout);
		return 0;
	}
	if (!strcmp(argv[1], "--version")) {
		printf("tillite %s\n", til_version());
		return 0;
	}
	for (int i = 0; i < COMMAND_COUNT; i++)
		if (!strcmp(argv[1], commands[i].name))
			return commands[i].run(argc - 1, argv + 1);
	fprintf(stderr, "tillite: there is no command \"%s\"\n\n", argv[1]);
	print_usage(stderr);
	return EXIT_USAGE;
}

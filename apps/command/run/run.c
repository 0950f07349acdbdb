#include "run/run.h"

#include "commands.h"
#include "options.h"
#include "run/trim.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <tillite/stack.h>

enum {
	MAX_PROCESSES = 4096,
	MAX_RESTARTS = 1000000
};

static void print_help(void)
{
	puts("usage: tillite run [OPTION...] -- COMMAND [ARGUMENT...]\n\n"
	     "Run a whole job on this machine: COMMAND as each worker, beside tillite-server. If a part fails\n"
	     "the rest are ended, and no process is left behind. Every setting is passed on to all of them.\n\n"
	     "  -w, --workers N   how many workers to start (default 1, at most 64)\n"
	     "  -s, --servers N   how many servers to start (default 1, at most 64); with 0, each worker hosts a "
	     "shard\n"
	     "  --ps-lite         start COMMAND as the scheduler, servers and workers, under DMLC_* variables\n"
	     "  --restarts N      after a failure, start the job again from its last checkpoint, up to N times;\n"
	     "                    with --elastic, a lost worker alone is started again\n"
	     "  --replicas 2      keep a backup of each shard, so that the job survives a lost server; -s is then\n"
	     "                    2 by default, and --restarts also starts up to N lost servers again\n"
	     "  -h, --help        show this help\n");
	til_settings_print_help(stdout);
}

static int read_count(const char *flag, const char *text, int least, int most, int *count)
{
	int64_t value = 0;
	int error = parse_in_range(flag, OPTION_COUNT, text, least, most, &value);

	*count = (int)value;
	return error;
}

/* The value of -w2, -w 2, --restarts=2 or --restarts 2. */
static const char *take_value(char ***argument, const char *flag)
{
	const char *rest = **argument + strlen(flag);

	if (*rest)
		return rest + (*rest == '=');
	return (*argument)[1] && strcmp((*argument)[1], "--") != 0 ? *++*argument : NULL;
}

static int read_flag(char ***argument, struct job *job)
{
	const char *flag = **argument;

	if (!strncmp(flag, "-w", 2))
		return read_count("-w", take_value(argument, "-w"), 1, MAX_PROCESSES, &job->workers);
	if (!strncmp(flag, "-s", 2))
		return read_count("-s", take_value(argument, "-s"), 0, MAX_PROCESSES, &job->servers);
	if (!strcmp(flag, "--restarts") || !strncmp(flag, "--restarts=", 11))
		return read_count("--restarts", take_value(argument, "--restarts"), 0, MAX_RESTARTS, &job->restarts);
	if (!strcmp(flag, "--ps-lite")) {
		job->ps_lite = true;
		return 0;
	}
	if (*flag != '-')
		return til_fail(-EINVAL, "put -- before the command, as in: tillite run -w 2 -s 1 -- %s", flag);
	return til_settings_unknown_flag(flag, (const char *[]){"ps-lite", "restarts", "help", NULL});
}

static int count_or(const struct til_settings *settings, const char *name, int otherwise)
{
	return til_settings_given(settings, name) ? (int)til_settings_number(settings, name) : otherwise;
}

/* How many of an endpoint's links its network ports take at the least. A bond may take more. */
static int count_port_links(const struct til_settings *settings)
{
	const char *profile = til_settings_text(settings, "profile");
	int count = 1;

	if (!strcmp(profile, "local"))
		return 0;
	/* On one host the auto profile opens no port for DMLC_INTERFACE's sake. */
	if (!strcmp(profile, "auto") && (!til_settings_given(settings, "interface") ||
	                                 !strcmp(til_settings_place(settings, "interface"), "DMLC_INTERFACE")))
		return 0;
	for (const char *at = til_settings_text(settings, "interface"); *at; at++)
		count += *at == ',';
	return count;
}

/*
 * A process needs a shared-memory link to each process that it talks to. Without servers a worker has one peer fewer,
 * but needs a spare link for when two ask each other at once. Workers on the verbs transport use none.
 */
static int check_link_limit(const struct job *job)
{
	int most = TIL_MAX_LINKS - count_port_links(job->settings);
	bool workers_fit = job->workers <= most;

	if ((workers_fit && job->servers <= most) || !strcmp(til_settings_text(job->settings, "transport"), "verbs"))
		return 0;
	return til_fail(-EMLINK,
	                "%d %s are too many for one host, which takes %d, as a process has at most %d links; "
	                "start fewer, or spread the job over several hosts",
	                workers_fit ? job->servers : job->workers, workers_fit ? "servers" : "workers", most,
	                TIL_MAX_LINKS);
}

/* The same rule as in ps/ps.h, so that the supervisor spares the workers that the scheduler spares. */
static int read_ps_lite_heartbeat(struct job *job)
{
	const char *seconds = getenv("PS_HEARTBEAT_TIMEOUT");

	if (!job->ps_lite || !seconds || strtol(seconds, NULL, 10) <= 0 || til_settings_given(job->settings, "elastic"))
		return 0;
	return til_settings_set(job->settings, "elastic", "on");
}

static int read_job(int argc, char **argv, struct job *job)
{
	int status = til_settings_load(&argc, argv, &job->settings);
	char **argument = argv + 1;

	if (status)
		return status;
	argv[argc] = NULL;
	job->workers = count_or(job->settings, "workers", 1);
	job->replicated = til_settings_number(job->settings, "replicas") > 1;
	job->servers = count_or(job->settings, "servers", job->replicated ? 2 : 1);
	for (; *argument && strcmp(*argument, "--") != 0; argument++)
		if ((status = read_flag(&argument, job)))
			return status;
	if (!*argument || !argument[1])
		return til_fail(-EINVAL, "there is no command to run; try: tillite run -w 2 -s 1 -- COMMAND");
	job->command = argument + 1;
	if (job->workers > MAX_PROCESSES || job->servers > MAX_PROCESSES)
		return til_fail(-EINVAL, "one machine takes at most %d workers and as many servers", MAX_PROCESSES);
	if ((status = read_ps_lite_heartbeat(job)))
		return status;
	if (til_settings_number(job->settings, "elastic") && !job->servers)
		return til_fail(-EINVAL, "--elastic needs servers: without them a worker's shard would die with it");
	if (job->replicated && job->ps_lite)
		return til_fail(-EINVAL,
		                "a ps-lite program cannot have replicas, because its handlers keep their state "
		                "where tillite cannot copy it; leave out --replicas");
	if (job->replicated && job->servers < 2)
		return til_fail(-EINVAL, "--replicas 2 keeps each shard on two servers; give -s 2 or more");
	return check_link_limit(job);
}

/* Block the signals that the supervisor takes with sigtimedwait(), so that none can end it before it has cleaned up. */
static void block_signals(sigset_t *signals)
{
	struct sigaction hangup;

	sigemptyset(signals);
	sigaddset(signals, SIGCHLD);
	sigaddset(signals, SIGINT);
	sigaddset(signals, SIGQUIT);
	sigaddset(signals, SIGTERM);
	if (!sigaction(SIGHUP, NULL, &hangup) && hangup.sa_handler != SIG_IGN)
		sigaddset(signals, SIGHUP);
	sigprocmask(SIG_BLOCK, signals, NULL);
	signal(SIGCHLD, SIG_DFL);
	signal(SIGPIPE, SIG_IGN);
}

static int run_job(struct job *job)
{
	int exit_status = EXIT_FAILURE;
	struct workspace workspace;
	sigset_t signals;

	block_signals(&signals);
	prctl(PR_SET_CHILD_SUBREAPER, 1);
	if (workspace_open(job, &workspace))
		til_log(TIL_LOG_ERROR, "%s", til_last_error());
	else
		exit_status = supervise(job, &workspace, &signals);
	workspace_close(&workspace);
	if (til_settings_given(job->settings, "pcap"))
		trim_pcap_folder(til_settings_text(job->settings, "pcap"));
	return exit_status;
}

int command_run(int argc, char **argv)
{
	int exit_status = EXIT_USAGE;
	struct job job = {0};

	if (asks_for_help(argc, argv)) {
		print_help();
		return EXIT_SUCCESS;
	}
	til_log_set_name("run");
	if (read_job(argc, argv, &job))
		til_log(TIL_LOG_ERROR, "%s", til_last_error());
	else
		exit_status = run_job(&job);
	til_settings_free(job.settings);
	return exit_status;
}

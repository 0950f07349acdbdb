/* tillite-server: the dedicated server. Workers create the tables, so it serves any model. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <systemd/sd-daemon.h>
#include <tillite/ps_checkpoint.h>
#include <tillite/ps_control.h>

enum {
	EXIT_USAGE = 2,
	EXIT_INTERRUPTED = 128 + SIGINT
};

static const char stopped_reason[] = "it was stopped by SIGTERM";

static volatile sig_atomic_t got_sigint, got_sigterm;

struct server {
	bool serves_checkpoints;
	bool announced;
	bool saving; /* A repeated SIGTERM must not spoil the checkpoint that the first asked for. */
	uint64_t watchdog_period_ns;
	uint64_t watchdog_due_ns;
};

static void print_help(void)
{
	puts("usage: tillite-server [OPTION...]\n\n"
	     "Serve one job's tables, and exit when its last worker has left. Server 0 also hosts the job's\n"
	     "scheduler. On SIGTERM it saves a checkpoint, if the job has a checkpoint-dir, and stops the job.\n\n"
	     "  --serve        have no workers: serve the newest checkpoint in checkpoint-dir to readers, until "
	     "stopped\n"
	     "  -h, --help     show this help\n"
	     "  --version      show the release\n");
	til_settings_print_help(stdout);
}

static void on_signal(int number)
{
	if (number == SIGINT)
		got_sigint = true;
	else
		got_sigterm = true;
}

/* The library calls this in every wait. Its first wait is for the other nodes, which is when systemd is told READY. */
static bool poll_signals(void *context)
{
	struct server *server = context;

	if (!server->announced)
		sd_notify(false, "READY=1\nSTATUS=waiting for the job's other nodes");
	server->announced = true;
	if (server->watchdog_period_ns && til_clock_ns() >= server->watchdog_due_ns) {
		sd_notify(false, "WATCHDOG=1");
		server->watchdog_due_ns = til_clock_ns() + server->watchdog_period_ns;
	}
	return got_sigint || (got_sigterm && !server->saving);
}

static int report(int status)
{
	if (got_sigint)
		return EXIT_INTERRUPTED;
	/* When every server is signalled, the first to finish stops the job for all. */
	if (!status || (got_sigterm && (status == -EINTR || strstr(til_last_error(), stopped_reason))))
		return EXIT_SUCCESS;
	til_log(TIL_LOG_ERROR, "%s", til_last_error());
	return EXIT_FAILURE;
}

static int save(struct server *server, struct til_ps *ps)
{
	server->saving = true;
	int status = til_ps_checkpoint_begin(ps);

	/* The job has no `checkpoint-dir`. */
	if (status == -EINVAL)
		return 0;
	sd_notify(false, "STATUS=saving a checkpoint");
	if (!status)
		status = til_ps_checkpoint_wait(ps);
	/* -EPIPE is no failure if the job has finished by itself meanwhile. */
	if (status != -EPIPE)
		return status;
	char cause[TIL_ERROR_MAX];

	snprintf(cause, sizeof(cause), "%s", til_last_error());
	return til_ps_serve(ps, 0) ? til_fail(status, "%s", cause) : 0;
}

static int serve(struct server *server, struct til_ps *ps)
{
	int status;

	if (server->serves_checkpoints)
		sd_notifyf(false, "STATUS=serving checkpoints as server %d", til_ps_server_rank(ps));
	else
		sd_notifyf(false, "STATUS=serving %d workers as server %d", til_ps_worker_count(ps),
		           til_ps_server_rank(ps));
	while ((status = til_ps_serve(ps, TIL_NEVER)) == -EAGAIN)
		continue;
	sd_notify(false, "STOPPING=1");
	bool stopped = status == -EINTR;

	if (stopped && !got_sigint && !server->serves_checkpoints)
		status = save(server, ps);
	int exit_status = report(status);

	if (stopped)
		til_ps_abort(ps, got_sigint ? "it was interrupted" : stopped_reason);
	status = til_ps_close(ps);
	return exit_status || stopped ? exit_status : report(status);
}

static int run(const struct til_settings *settings, bool serves_checkpoints)
{
	struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
	struct server server = {serves_checkpoints};
	struct til_ps_options options = {.size = sizeof(options),
	                                 .settings = settings,
	                                 .roles = TIL_PS_SERVER,
	                                 .interrupted = poll_signals,
	                                 .interrupted_context = &server,
	                                 .serves_checkpoints = serves_checkpoints};
	uint64_t watchdog_us;
	struct til_ps *ps;

	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);
	signal(SIGPIPE, SIG_IGN);
	if (sd_watchdog_enabled(false, &watchdog_us) > 0)
		server.watchdog_period_ns = watchdog_us * 1000 / 4;
	int status = til_ps_open(&options, &ps);

	/* Before the job has formed there is nothing to lose, however the others took their own signals. */
	if (status && got_sigterm)
		return report(0);
	return status ? report(status) : serve(&server, ps);
}

static bool has_flag(int argc, char **argv, const char *flag)
{
	for (int i = 1; i < argc; i++)
		if (!strcmp(argv[i], flag))
			return true;
	return false;
}

/* Check what the settings have left of the command line. */
static int parse_own_flags(int argc, char **argv, const struct til_settings *settings, bool *serves_checkpoints)
{
	for (int i = 1; i < argc; i++)
		if (strcmp(argv[i], "--serve") != 0)
			return til_settings_unknown_flag(argv[i], (const char *[]){"help", "serve", "version", NULL});
	*serves_checkpoints = argc > 1;
	if (*serves_checkpoints && !*til_settings_text(settings, "checkpoint-dir"))
		return til_fail(-EINVAL, "--serve needs --checkpoint-dir, the folder to serve");
	return 0;
}

int main(int argc, char **argv)
{
	struct til_settings *settings = NULL;
	bool serves_checkpoints = false;
	int exit_status = EXIT_USAGE;

	if (has_flag(argc, argv, "--help") || has_flag(argc, argv, "-h")) {
		print_help();
		return EXIT_SUCCESS;
	}
	if (has_flag(argc, argv, "--version")) {
		printf("tillite-server %s\n", til_version());
		return EXIT_SUCCESS;
	}
	til_log_set_name("server");
	if (til_settings_load(&argc, argv, &settings) || parse_own_flags(argc, argv, settings, &serves_checkpoints))
		til_log(TIL_LOG_ERROR, "%s", til_last_error());
	else
		exit_status = run(settings, serves_checkpoints);
	til_settings_free(settings);
	return exit_status;
}

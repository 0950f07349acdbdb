/* tillite-server: the dedicated server. Workers create the tables, so it serves any model. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sysexits.h>
#include <systemd/sd-daemon.h>
#include <tillite/ps_checkpoint.h>
#include <tillite/ps_control.h>

enum {
	EXIT_USAGE = 2,
	EXIT_INTERRUPTED = 128 + SIGINT
};

#define ASK_AGAIN_NS UINT64_C(100000000)

static const char stopped_reason[] = "it was stopped by SIGTERM";
/* Part of the error of a scheduler that was paused or cut off. */
static const char resigned_reason[] = "so the job goes on without it";

static volatile sig_atomic_t got_sigint, got_sigterm;

struct server {
	const struct til_settings *settings;
	bool serves_checkpoints;
	bool scheduler_only;
	bool announced;
	bool stopping; /* A repeated SIGTERM must not spoil the checkpoint or the drain that the first asked for. */
	uint64_t watchdog_period_ns;
	uint64_t watchdog_due_ns;
};

static void print_help(void)
{
	puts("usage: tillite-server [OPTION...]\n\n"
	     "Serve one job's tables, and exit when its last worker has left. Server 0 also hosts the job's\n"
	     "scheduler, unless that is a process of its own. SIGTERM saves a checkpoint, if the job has a\n"
	     "checkpoint-dir, and stops the job. A server that a job with replicas can spare hands over its shards\n"
	     "instead, and leaves.\n\n"
	     "  --scheduler-only  be the job's scheduler and hold no tables; a job with replicas needs one\n"
	     "  --serve           have no workers: serve the newest checkpoint in checkpoint-dir to readers, until "
	     "stopped\n"
	     "  -h, --help        show this help\n"
	     "  --version         show the release\n");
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
	return got_sigint || (got_sigterm && !server->stopping);
}

static int report(int status)
{
	if (got_sigint)
		return EXIT_INTERRUPTED;
	/* When every server is signalled, the first to finish stops the job for all. */
	if (!status || (got_sigterm && (status == -EINTR || strstr(til_last_error(), stopped_reason))))
		return EXIT_SUCCESS;
	til_log(TIL_LOG_ERROR, "%s", til_last_error());
	return strstr(til_last_error(), resigned_reason) ? EX_TEMPFAIL : EXIT_FAILURE;
}

static int save(struct til_ps *ps)
{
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

/*
 * Serves until its shards have moved. Returns -EINTR if the job cannot spare it. It keeps asking, because a restarted
 * scheduler knows of no drain, and because the loss of another server may call the drain off.
 */
static int drain(struct server *server, struct til_ps *ps)
{
	uint64_t timeout_ns = (uint64_t)til_settings_number(server->settings, "timeout"), accepted_ns = til_clock_ns();
	int status;

	sd_notify(false, "STATUS=handing over its shards");
	while ((status = til_ps_serve(ps, ASK_AGAIN_NS)) == -EAGAIN) {
		if (poll_signals(server))
			return -EINTR;
		status = til_ps_drain(server->settings, til_ps_server_rank(ps), 0);
		if (status == -EBUSY) {
			til_log(TIL_LOG_INFO, "stopping the whole job: %s", til_last_error());
			return -EINTR;
		}
		if (!status || status == -EINPROGRESS) {
			accepted_ns = til_clock_ns();
		} else if (til_clock_ns() - accepted_ns >= timeout_ns) {
			/* The job may well survive this, so it is not stopped. */
			til_fail(status, "it leaves undrained, %.3g s (timeout) after SIGTERM: %s",
			         (double)timeout_ns / 1e9, til_last_error());
			til_ps_fail(ps, til_last_error());
			return til_ps_status(ps);
		}
	}
	return status;
}

static int await_end(struct til_ps *ps)
{
	int status;

	while ((status = til_ps_serve(ps, TIL_NEVER)) == -EAGAIN)
		continue;
	return status;
}

static int serve(struct server *server, struct til_ps *ps)
{
	if (server->scheduler_only)
		sd_notifyf(false, "STATUS=scheduling %d workers", til_ps_worker_count(ps));
	else if (server->serves_checkpoints)
		sd_notifyf(false, "STATUS=serving checkpoints as server %d", til_ps_server_rank(ps));
	else
		sd_notifyf(false, "STATUS=serving %d workers as server %d", til_ps_worker_count(ps),
		           til_ps_server_rank(ps));
	int status = await_end(ps);

	sd_notify(false, "STOPPING=1");
	server->stopping = true;
	if (status == -EINTR && !got_sigint && !server->scheduler_only && til_ps_replica_count(ps) > 1)
		status = drain(server, ps);
	bool stopped = status == -EINTR;

	if (stopped && !got_sigint && !server->serves_checkpoints)
		status = save(ps);
	int exit_status = report(status);

	/* A job with replicas survives a server's failure, but not its abort. */
	if (stopped && got_sigint)
		til_ps_fail(ps, "it was interrupted");
	else if (stopped)
		til_ps_abort(ps, stopped_reason);
	status = til_ps_close(ps);
	return exit_status || stopped ? exit_status : report(status);
}

static int run(struct server *server)
{
	struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
	struct til_ps_options options = {.size = sizeof(options),
	                                 .settings = server->settings,
	                                 .roles = server->scheduler_only ? TIL_PS_SCHEDULER : TIL_PS_SERVER,
	                                 .interrupted = poll_signals,
	                                 .interrupted_context = server,
	                                 .serves_checkpoints = server->serves_checkpoints};
	uint64_t watchdog_us;
	struct til_ps *ps;

	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);
	signal(SIGPIPE, SIG_IGN);
	if (sd_watchdog_enabled(false, &watchdog_us) > 0)
		server->watchdog_period_ns = watchdog_us * 1000 / 4;
	int status = til_ps_open(&options, &ps);

	/* Before the job has formed there is nothing to lose, however the others took their own signals. */
	if (status && got_sigterm)
		return report(0);
	return status ? report(status) : serve(server, ps);
}

static bool has_flag(int argc, char **argv, const char *flag)
{
	for (int i = 1; i < argc; i++)
		if (!strcmp(argv[i], flag))
			return true;
	return false;
}

/* Check what the settings have left of the command line. */
static int parse_own_flags(int argc, char **argv, const struct til_settings *settings, struct server *server)
{
	static const char *const own_flags[] = {"help", "scheduler-only", "serve", "version", NULL};

	server->settings = settings;
	for (int i = 1; i < argc; i++) {
		if (!strcmp(argv[i], "--serve"))
			server->serves_checkpoints = true;
		else if (!strcmp(argv[i], "--scheduler-only"))
			server->scheduler_only = true;
		else
			return til_settings_unknown_flag(argv[i], own_flags);
	}
	if (server->serves_checkpoints && !*til_settings_text(settings, "checkpoint-dir"))
		return til_fail(-EINVAL, "--serve needs --checkpoint-dir, the folder to serve");
	if (server->scheduler_only && !til_settings_given(settings, "servers"))
		return til_fail(-EINVAL, "--scheduler-only needs --servers, the number that the job starts with");
	return 0;
}

int main(int argc, char **argv)
{
	struct til_settings *settings = NULL;
	struct server server = {0};
	int exit_status = EXIT_USAGE;

	if (has_flag(argc, argv, "--help") || has_flag(argc, argv, "-h")) {
		print_help();
		return EXIT_SUCCESS;
	}
	if (has_flag(argc, argv, "--version")) {
		printf("tillite-server %s\n", til_version());
		return EXIT_SUCCESS;
	}
	til_log_set_name(has_flag(argc, argv, "--scheduler-only") ? "scheduler" : "server");
	if (til_settings_load(&argc, argv, &settings) || parse_own_flags(argc, argv, settings, &server))
		til_log(TIL_LOG_ERROR, "%s", til_last_error());
	else
		exit_status = run(&server);
	til_settings_free(settings);
	return exit_status;
}

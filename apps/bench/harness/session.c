#include "harness/session.h"
#include "harness/unprivileged.h"
#include "harness/veth.h"
#include "selection.h"

#include <errno.h>
#include <ftw.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define REPLY_TIMEOUT_NS (180000 * MILLISECOND)
#define EXIT_TIMEOUT_NS (5000 * MILLISECOND)

struct session {
	const struct bench_case *bench_case;
	const struct system *system;
	int cpus[2];
	char folder[72];
	unsigned ports[2];
	int listener;
	pid_t server; /* A pid here is 0 if the process was never started or has been reaped. */
	pid_t children[MAX_WORKERS];
	/* With a launcher such as mpirun, the workers are its children and not ours. */
	struct {
		int socket;
		pid_t pid;
	} workers[MAX_WORKERS];
	unsigned worker_count;
	bool failed;
};

static void signal_all(const struct session *session, int signal_number)
{
	bool launched = session->system->starts_own_workers;

	if (session->server)
		kill(session->server, signal_number);
	/*
	 * A launcher is only ever killed: it is idle during rounds, and would forward any other signal. A worker's own
	 * servers are in its process group.
	 */
	for (unsigned i = 0; (!launched || signal_number == SIGKILL) && i < MAX_WORKERS; i++)
		if (session->children[i])
			kill(session->bench_case->servers ? -session->children[i] : session->children[i],
			     signal_number);
	for (unsigned i = 0; launched && i < session->worker_count; i++)
		kill(session->workers[i].pid, signal_number);
}

static bool has_ended(pid_t *child, int options)
{
	if (!*child || waitpid(*child, NULL, options) != *child)
		return false;
	*child = 0;
	return true;
}

static int await_input(struct session *session, int descriptor)
{
	for (uint64_t deadline = til_clock_ns() + REPLY_TIMEOUT_NS; til_clock_ns() < deadline;) {
		if (bench_interrupted)
			return til_fail(-EINTR, "interrupted");
		if (poll(&(struct pollfd){descriptor, POLLIN}, 1, 1000) > 0)
			return 0;
		if (has_ended(&session->server, WNOHANG))
			return til_fail(-ECHILD, "its server ended");
		for (unsigned i = 0; i < MAX_WORKERS; i++)
			if (has_ended(&session->children[i], WNOHANG))
				return til_fail(-ECHILD, "its worker %u ended", i);
	}
	return til_fail(-ETIMEDOUT, "it said nothing for %" PRIu64 " s", REPLY_TIMEOUT_NS / 1000 / MILLISECOND);
}

static int read_line(struct session *session, int descriptor, char *line, size_t size)
{
	for (size_t length = 0; length < size - 1; length++) {
		int status = await_input(session, descriptor);

		if (status)
			return status;
		if (read(descriptor, &line[length], 1) != 1)
			return til_fail(-ECHILD, "a worker ended");
		if (line[length] == '\n') {
			line[length] = '\0';
			return 0;
		}
	}
	return til_fail(-EPROTO, "a worker's line is too long");
}

static void choose_ports(unsigned ports[2])
{
	int sockets[2];

	for (unsigned i = 0; i < 2; i++) {
		struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};

		sockets[i] = socket(AF_INET, SOCK_STREAM, 0);
		if (!bind(sockets[i], (struct sockaddr *)&address, sizeof(address)))
			getsockname(sockets[i], (struct sockaddr *)&address, &(socklen_t){sizeof(address)});
		ports[i] = ntohs(address.sin_port);
	}
	close(sockets[0]);
	close(sockets[1]);
}

static int make_folder(struct session *session)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	const char *parent = getenv("TMPDIR");

	/* The folder will hold Unix sockets, whose paths are limited to 108 bytes. */
	if (!parent || !*parent || strlen(parent) > 32)
		parent = "/tmp";
	snprintf(session->folder, sizeof(session->folder), "%s/tillite-bench.XXXXXX", parent);
	if (!mkdtemp(session->folder)) {
		session->folder[0] = '\0';
		return til_fail(-errno, "cannot make a folder in %s: %s; set TMPDIR", parent, strerror(errno));
	}
	snprintf(address.sun_path, sizeof(address.sun_path), "%s/control", session->folder);
	session->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (bind(session->listener, (struct sockaddr *)&address, sizeof(address)) ||
	    listen(session->listener, MAX_WORKERS))
		return til_fail(-errno, "cannot listen on %s: %s", address.sun_path, strerror(errno));
	if (!session->bench_case->unprivileged)
		return 0;

	int status = unprivileged_give(address.sun_path);

	return status ? status : unprivileged_give(session->folder);
}

TIL_PRINTF(2, 3) static void set_variable(const char *name, const char *format, ...)
{
	char value[128];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(value, sizeof(value), format, arguments);
	va_end(arguments);
	setenv(name, value, 1);
}

static _Noreturn void exec_node(const struct session *session, bool is_server, unsigned rank)
{
	const struct bench_case *bench_case = session->bench_case;
	char *self = realpath("/proc/self/exe", NULL);

	prctl(PR_SET_PDEATHSIG, SIGKILL);
	dup2(STDERR_FILENO, STDOUT_FILENO);
	set_variable("BENCH_SUITE", "%s", bench_case->suite);
	set_variable("BENCH_CASE", "%s", bench_case->name);
	set_variable("BENCH_SYSTEM", "%s", session->system->name);
	set_variable("BENCH_ROLE", "%s", is_server ? "server" : "worker");
	set_variable("BENCH_RANK", "%u", rank);
	set_variable("BENCH_FOLDER", "%s", session->folder);
	set_variable("BENCH_HOST", "%s", bench_case->veth_mtu ? VETH_SERVER_IP : "127.0.0.1");
	set_variable("BENCH_PORTS", "%u,%u", session->ports[0], session->ports[1]);
	set_variable("BENCH_CPUS", "%d,%d", session->cpus[0], session->cpus[1]);
	set_variable("BENCH_SERVER_PID", "%d", session->server);
	set_variable("BENCH_SHORT", "%d", selection.is_short);
	set_variable("BENCH_SIZE", "%" PRIu64, bench_case->size);
	set_variable("BENCH_INTERFACE", "%s", bench_case->veth_mtu ? VETH_INTERFACE : "lo");

	int status = self ? 0 : til_fail(-errno, "cannot find this program: %s", strerror(errno));

	/* With no server, worker 0 has the server's address. */
	if (self && bench_case->veth_mtu)
		status = veth_enter(is_server || (bench_case->no_server && !rank));
	if (!status && bench_case->unprivileged)
		status = unprivileged_become(session->folder, &self);
	if (self && !status && execl(self, self, "--node", NULL))
		til_fail(-errno, "cannot run %s: %s", self, strerror(errno));
	fprintf(stderr, "tillite-bench: cannot start a node: %s\n", til_last_error());
	_exit(1);
}

static int spawn(struct session *session, bool is_server, unsigned rank)
{
	pid_t pid = fork();

	if (pid < 0)
		return til_fail(-errno, "cannot start a process: %s", strerror(errno));
	/* Ctrl-C is the harness's to handle. Parent and child both make the group, as either may run first. */
	setpgid(pid, pid);
	if (!pid)
		exec_node(session, is_server, rank);
	*(is_server ? &session->server : &session->children[rank]) = pid;
	return 0;
}

static int accept_worker(struct session *session)
{
	int status = await_input(session, session->listener);
	struct ucred peer;
	char line[16];

	if (status)
		return status;
	int connection = accept4(session->listener, NULL, NULL, SOCK_CLOEXEC);

	if (connection < 0 || getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)}))
		return til_fail(-errno, "cannot accept a worker: %s", strerror(errno));
	session->workers[session->worker_count].socket = connection;
	session->workers[session->worker_count++].pid = peer.pid;
	return read_line(session, connection, line, sizeof(line));
}

static int start_nodes(struct session *session)
{
	const struct bench_case *bench_case = session->bench_case;
	unsigned workers = bench_case->workers ? bench_case->workers : 1;
	int status = make_folder(session);

	choose_ports(session->ports);
	if (!status && session->system->serve && !bench_case->no_server && !bench_case->own_job && !bench_case->servers)
		status = spawn(session, true, 0);
	for (unsigned rank = 0; !status && rank < (session->system->starts_own_workers ? 1 : workers); rank++)
		status = spawn(session, false, rank);
	while (!status && session->worker_count < workers)
		status = accept_worker(session);
	return status;
}

int session_start(const struct bench_case *bench_case, const struct system *system, const int cpus[2],
                  struct session **started)
{
	struct session *session = malloc(sizeof(*session));

	if (!session)
		return til_fail(-ENOMEM, "out of memory");
	*session = (struct session){bench_case, system, {cpus[0], cpus[1]}, .listener = -1};

	int status = start_nodes(session);

	if (status) {
		session->failed = true;
		session_end(session);
		return status;
	}
	signal_all(session, SIGSTOP);
	*started = session;
	return 0;
}

static void add_metric(struct round *round, const struct metric *metric)
{
	for (unsigned i = 0; i < round->metric_count; i++) {
		if (!strcmp(round->metrics[i].name, metric->name) &&
		    !strcmp(round->metrics[i].baseline, metric->baseline)) {
			round->metrics[i].value += metric->value;
			return;
		}
	}
	if (round->metric_count < MAX_METRICS)
		round->metrics[round->metric_count++] = *metric;
}

static int collect(struct session *session, int descriptor, struct round *round)
{
	char line[128];
	uint64_t wrong;
	int status;

	while (!(status = read_line(session, descriptor, line, sizeof(line)))) {
		if (sscanf(line, "done %" SCNu64, &wrong) == 1) {
			round->wrong += wrong;
			return 0;
		}

		struct metric metric = {0};

		if (sscanf(line, "metric %31s %15s %lf %15s", metric.name, metric.unit, &metric.value,
		           metric.baseline) < 3)
			return til_fail(-EPROTO, "a worker said \"%s\"", line);
		add_metric(round, &metric);
	}
	return status;
}

int session_round(struct session *session, uint64_t duration_ns, unsigned tuning, struct round *round)
{
	char command[64];
	int length = snprintf(command, sizeof(command), "go %" PRIu64 " %u\n", duration_ns, tuning), status = 0;

	*round = (struct round){0};
	for (unsigned i = 0; i < session->worker_count; i++)
		send(session->workers[i].socket, command, length, MSG_NOSIGNAL);
	signal_all(session, SIGCONT);
	for (unsigned i = 0; !status && i < session->worker_count; i++)
		status = collect(session, session->workers[i].socket, round);
	session->failed = status != 0;
	if (!status)
		signal_all(session, SIGSTOP);
	return status;
}

void session_pool_times(const struct session *session, struct til_histogram *pool)
{
	static struct til_histogram times;
	char path[128];

	snprintf(path, sizeof(path), "%s/" TIMES_FILE, session->folder);

	FILE *file = fopen(path, "re");

	if (!file)
		return;
	if (fread(&times, sizeof(times), 1, file) == 1) {
		pool->count += times.count;
		for (unsigned i = 0; i < TIL_HISTOGRAM_BUCKETS; i++)
			pool->buckets[i] += times.buckets[i];
	}
	fclose(file);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
	(void)status, (void)kind, (void)place;
	remove(path);
	return 0;
}

/* Workers exit when their socket closes. Give them time: killed MPI workers would leave shared memory behind. */
static void stop_workers(struct session *session)
{
	uint64_t deadline = til_clock_ns() + (session->failed ? 0 : EXIT_TIMEOUT_NS);

	signal_all(session, session->failed ? SIGKILL : SIGCONT);
	while (session->worker_count)
		close(session->workers[--session->worker_count].socket);
	for (unsigned i = 0; i < MAX_WORKERS; i++)
		while (session->children[i] && !has_ended(&session->children[i], WNOHANG) && til_clock_ns() < deadline)
			usleep(1000);
}

void session_end(struct session *session)
{
	stop_workers(session);
	signal_all(session, SIGKILL);
	has_ended(&session->server, 0);
	for (unsigned i = 0; i < MAX_WORKERS; i++)
		has_ended(&session->children[i], 0);
	close(session->listener);
	if (session->folder[0])
		nftw(session->folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
	free(session);
}

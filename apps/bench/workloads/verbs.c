/* perftest and UCX under `tillite verbs`, beside `tillite perf` and TCP. Each end is a process on a core of its own. */
#include "harness/machine.h"
#include "process.h"
#include "workloads/workloads.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
	MOST_WORDS = 32,
	MOST_COLUMNS = 9,
	/* perftest's default, which `tillite perf` shares. */
	LATENCY_BYTES = 2,
	/* Columns in a row of perftest or `tillite perf`, and in the last one of `ucx_perftest -f -v`. */
	PERFTEST_MEDIAN_US = 4,
	PERFTEST_MIB_PER_S = 3,
	UCX_MEDIAN_US = 1,
	UCX_MIB_PER_S = 5,
};

#define UCX_ON_TILLITE "verbs -- env UCX_TLS=rc_verbs,ud_verbs UCX_NET_DEVICES=tillite0:1 ucx_perftest"
#define UCX_ON_TCP "UCX_TLS=tcp UCX_NET_DEVICES=lo ucx_perftest"
#define NATIVE "perf --idle spin"

struct end {
	pid_t pid;
	FILE *output;
};

static bool is_system(const char *name)
{
	return !strcmp(node.system->name, name);
}

static pid_t fork_on(int cpu)
{
	pid_t pid = process_fork(SIGKILL);

	if (!pid)
		node_check(machine_confine(cpu, cpu));
	return pid;
}

/* Run `tillite` or, for UCX on TCP, `env`, with the words of @format. */
TIL_PRINTF(2, 3) static struct end start(int cpu, const char *format, ...)
{
	char line[256], *argv[MOST_WORDS] = {is_system("tcp") ? "env" : helper_path("tillite")};
	int ends[2], count = 1;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(line, sizeof(line), format, arguments);
	va_end(arguments);
	for (char *word = strtok(line, " "); word; word = strtok(NULL, " "))
		argv[count++] = word;
	if (pipe2(ends, O_CLOEXEC))
		node_die("cannot make a pipe: %s", strerror(errno));
	pid_t pid = fork_on(cpu);

	if (!pid) {
		setenv("TILLITE_PROFILE", "local", 1);
		/* Programs take the packet size from the interface. Loopback gives 4,096 bytes, as `native` has. */
		if (is_system("tillite"))
			setenv("TILLITE_INTERFACE", "lo", 1);
		dup2(ends[1], STDOUT_FILENO);
		execvp(argv[0], argv);
		node_die("cannot run %s: %s", argv[0], strerror(errno));
	}
	if (!is_system("tcp"))
		free(argv[0]);
	close(ends[1]);
	return (struct end){pid, fdopen(ends[0], "r")};
}

static bool is_listening(unsigned port)
{
	FILE *sockets = fopen("/proc/net/tcp", "re");
	char line[256];
	unsigned local_port, state;
	bool found = false;

	while (sockets && !found && fgets(line, sizeof(line), sockets))
		found = sscanf(line, "%*d: %*x:%x %*x:%*x %x", &local_port, &state) == 2 && local_port == port &&
		        state == TCP_LISTEN;
	if (sockets)
		fclose(sockets);
	return found;
}

static void await_listener(const struct end *server)
{
	while (!is_listening(node.ports[0])) {
		if (waitpid(server->pid, NULL, WNOHANG))
			node_die("the server ended at once; the suite needs the packages perftest and ucx-utils");
		usleep(2000);
	}
}

/* Wait for its end. Returns that column of the last row of numbers that it printed, or 0. */
static double finish(struct end end, unsigned column)
{
	char line[512];
	double figure = 0;

	while (fgets(line, sizeof(line), end.output)) {
		double columns[MOST_COLUMNS];
		unsigned count = 0;

		for (char *at = line, *next; count < MOST_COLUMNS; at = next + (*next == ','), count++) {
			columns[count] = strtod(at, &next);
			if (next == at)
				break;
		}
		if (count > column)
			figure = columns[column];
	}
	fclose(end.output);
	process_reap(end.pid, "one end");
	return figure;
}

static double finish_both(struct end server, struct end client, unsigned column)
{
	double figure = finish(client, column);

	finish(server, column);
	if (figure <= 0)
		node_die("the client printed no figure");
	return figure;
}

static double run_native(const char *test, uint64_t size, uint64_t count, unsigned column)
{
	struct end server = start(node.cpus[1], NATIVE " --listen");
	char line[128], address[64];

	if (!fgets(line, sizeof(line), server.output) || sscanf(line, "listening on %63[^,]", address) != 1)
		node_die("`tillite perf` did not start");
	return finish_both(server,
	                   start(node.cpus[0], NATIVE " %s -s %ju -n %ju --connect %s", test, size, count, address),
	                   column);
}

static double run_perftest(const char *test, uint64_t size, uint64_t count, unsigned column)
{
	char command[128];

	if (is_system("native"))
		return run_native(test, size, count, column);
	/* Finding the peak takes time that grows with the square of the count. */
	snprintf(command, sizeof(command), "verbs -- ib_%s -d tillite0 -F -p %u -s %ju -n %ju%s", test, node.ports[0],
	         size, count, strstr(test, "_bw") ? " --noPeak" : "");
	struct end server = start(node.cpus[1], "%s", command);

	await_listener(&server);
	return finish_both(server, start(node.cpus[0], "%s %s", command, node.host), column);
}

static double run_ucx(const char *test, uint64_t size, uint64_t count, unsigned column)
{
	const char *command = is_system("tcp") ? UCX_ON_TCP : UCX_ON_TILLITE;
	struct end server = start(node.cpus[1], "%s -p %u -c %d", command, node.ports[0], node.cpus[1]);

	await_listener(&server);
	return finish_both(server,
	                   start(node.cpus[0], "%s %s -p %u -c %d -f -v -t %s -s %ju -n %ju -w %ju", command, node.host,
	                         node.ports[0], node.cpus[0], test, size, count, count / 10),
	                   column);
}

/* Returns false at the end of the stream. */
static bool receive_message(int connection, uint16_t *message)
{
	int flags = is_system("tcp") ? MSG_DONTWAIT : 0;
	ssize_t got;

	while ((got = recv(connection, message, sizeof(*message), flags)) < 0 && errno == EAGAIN)
		;
	return got == sizeof(*message);
}

static void connect_pair(int ends[2])
{
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	ends[0] = socket(AF_INET, SOCK_STREAM, 0);
	if (bind(listener, (struct sockaddr *)&address, sizeof(address)) || listen(listener, 1) ||
	    getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof(address)}) ||
	    connect(ends[0], (struct sockaddr *)&address, sizeof(address)) ||
	    (ends[1] = accept(listener, NULL, NULL)) < 0)
		node_die("cannot connect over loopback: %s", strerror(errno));
	close(listener);
	for (int i = 0; i < 2; i++)
		setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

/* Half of the median round trip, as perftest reports it, in microseconds. */
static double run_tcp(uint64_t duration_ns)
{
	static struct til_histogram times;
	uint16_t sent = 0, echo;
	int ends[2];

	_Static_assert(sizeof(sent) == LATENCY_BYTES, "TCP carries as much as perftest");
	connect_pair(ends);
	pid_t server = fork_on(node.cpus[1]);

	close(ends[!!server]);
	if (!server) {
		while (receive_message(ends[1], &echo))
			send(ends[1], &echo, sizeof(echo), MSG_NOSIGNAL);
		_exit(0);
	}
	node_check(machine_confine(node.cpus[0], node.cpus[0]));
	memset(&times, 0, sizeof(times));
	for (uint64_t now = til_clock_ns(), end = now + duration_ns, began; (began = now) < end; sent++) {
		send(ends[0], &sent, sizeof(sent), MSG_NOSIGNAL);
		node.wrong += !receive_message(ends[0], &echo) || echo != sent;
		now = til_clock_ns();
		til_histogram_record(&times, now - began);
	}
	close(ends[0]);
	process_reap(server, "the echoing end");
	return til_histogram_quantile(&times, 0.5) / 2e3;
}

/* The programs take a count and not a time, so these allow about a round for it at the given cost of one operation. */
static uint64_t count_for(uint64_t duration_ns, uint64_t operation_ns)
{
	return til_max(duration_ns / operation_ns, 100);
}

static void measure_latency(const char *test, uint64_t duration_ns)
{
	bool on_tcp = is_system("tcp") || is_system("tcp-blocking");

	node_metric("p50", "us",
	            on_tcp ? run_tcp(duration_ns)
	                   : run_perftest(test, LATENCY_BYTES, count_for(duration_ns, 4000), PERFTEST_MEDIAN_US));
}

static void measure_send_lat(uint64_t duration_ns)
{
	measure_latency("send_lat", duration_ns);
}

static void measure_write_lat(uint64_t duration_ns)
{
	measure_latency("write_lat", duration_ns);
}

static void report_bandwidth(double mebibytes_per_second)
{
	node_metric("Gbit/s", "Gbit/s", mebibytes_per_second * MiB * 8 / 1e9);
}

static void measure_write_bw(uint64_t duration_ns)
{
	report_bandwidth(
	        run_perftest("write_bw", node.bench_case->size, count_for(duration_ns, 8000), PERFTEST_MIB_PER_S));
}

static void measure_tag_lat(uint64_t duration_ns)
{
	node_metric("p50", "us", run_ucx("tag_lat", 8, count_for(duration_ns, 10000), UCX_MEDIAN_US));
}

static void measure_tag_bw(uint64_t duration_ns)
{
	report_bandwidth(run_ucx("tag_bw", node.bench_case->size, count_for(duration_ns, 200000), UCX_MIB_PER_S));
}

const struct workload send_lat_workload = {.round = measure_send_lat};
const struct workload write_lat_workload = {.round = measure_write_lat};
const struct workload write_bw_workload = {.round = measure_write_bw};
const struct workload tag_lat_workload = {.round = measure_tag_lat};
const struct workload tag_bw_workload = {.round = measure_tag_bw};

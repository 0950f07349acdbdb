/* Tillite as a user runs it: the public interface against an ordinary tillite-server. */
#include "harness/veth.h"
#include "process.h"
#include "systems/cluster.h"
#include "systems/systems.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <tillite/ps_collective.h>
#include <tillite/settings.h>
#include <unistd.h>

/* Made in the folder to tell the worker that the first of two jobs has ended. */
#define ENDED_MARK "ended"

static struct worker {
	struct til_ps *ps;
	/* Counts of requests, kept only where the process is several workers. */
	unsigned started, started_at_last_poll;
	atomic_uint ended;
} workers[MAX_WORKERS];

static struct til_ps_table *tables[MAX_TABLES];
static atomic_bool one_ended;

struct til_ps *tillite_handle(void)
{
	return workers->ps;
}

static void set_number(const char *variable, unsigned value)
{
	char text[16];

	snprintf(text, sizeof(text), "%u", value);
	setenv(variable, text, 1);
}

static void describe_job(void)
{
	const struct bench_case *bench_case = node.bench_case;
	char text[128];

	snprintf(text, sizeof(text), "%s:%u", node.host, node.ports[0]);
	setenv("TILLITE_SCHEDULER", text, 1);
	setenv("TILLITE_TOKEN", node.folder, 1);
	setenv("TILLITE_RUNTIME_DIR", node.folder, 1);
	setenv("TILLITE_FAILURE_DIR", "none", 0);
	setenv("TILLITE_LOG_LEVEL", "error", 0);
	set_number("TILLITE_WORKERS", bench_case->workers ? bench_case->workers : node_workers());
	set_number("TILLITE_SERVERS", bench_case->servers ? bench_case->servers : !bench_case->no_server);
	if (bench_case->servers) {
		setenv("TILLITE_SCHEDULER_PROCESS", "on", 1);
		set_number("TILLITE_REPLICAS", node.system == &single_system ? 1 : 2);
	}
	set_number("TILLITE_RANK", node.rank);
	setenv("TILLITE_PROFILE", bench_case->unprivileged ? "udp" : bench_case->veth_mtu ? "kernel" : "local", 1);
	if (bench_case->veth_mtu)
		setenv("TILLITE_INTERFACE", VETH_INTERFACE, 1);
	setenv("TILLITE_IDLE", bench_case->shared_cores ? "shared" : "spin", 0);
	if (node.is_server && !bench_case->shared_cores)
		set_number("TILLITE_CORES", node_cpu());
	/* A job that outlasts its round is stopped while other systems run, which must not count as a failure. */
	if (!bench_case->own_job) {
		setenv("TILLITE_HEARTBEAT_TIMEOUT", "10m", 1);
		setenv("TILLITE_FAILOVER_TIMEOUT", "10m", 1);
		setenv("TILLITE_PEER_TIMEOUT", "10m", 1);
	}
	if (bench_case->elastic)
		setenv("TILLITE_ELASTIC", "on", 1);
	if (bench_case->checkpoints)
		setenv("TILLITE_CHECKPOINT_DIR", node_path("checkpoints"), 1);
}

static void serve(void)
{
	static const char *const command[] = {"tillite-server", NULL};

	if (node.bench_case->resumes) {
		pid_t first = process_fork(SIGKILL);

		if (!first)
			process_exec(command);
		process_reap(first, "the job that makes the checkpoint");
		if (mkdir(node_path(ENDED_MARK), 0700))
			node_die("cannot write in %s: %s", node.folder, strerror(errno));
	}
	process_exec(command);
}

static void *open_worker(void *context)
{
	struct worker *worker = context;
	struct til_settings *settings;
	char rank[16];

	snprintf(rank, sizeof(rank), "%u", node.rank + (unsigned)(worker - workers));
	node_check(til_settings_load(NULL, NULL, &settings));
	node_check(til_settings_set(settings, "rank", rank));
	node_check(til_ps_open(&(struct til_ps_options){sizeof(struct til_ps_options), settings}, &worker->ps));
	til_settings_free(settings);
	return NULL;
}

/* Each worker waits for the others to join, so all but the first need a thread for it. */
static void open_workers(void)
{
	pthread_t threads[MAX_WORKERS];
	unsigned count = node_workers();

	for (unsigned i = 1; i < count; i++)
		if (pthread_create(&threads[i], NULL, open_worker, &workers[i]))
			node_die("cannot start a thread");
	open_worker(workers);
	for (unsigned i = 1; i < count; i++)
		pthread_join(threads[i], NULL);
}

static void join(void)
{
	if (node.bench_case->servers)
		cluster_start();
	open_workers();
	for (unsigned i = 0; i < node.table_count; i++) {
		struct til_ps_table_options options = node.tables[i];
		char name[32];

		snprintf(name, sizeof(name), "worker%u.table%u", node.rank, i);
		options.name = options.name ? options.name : name;
		node_check(til_ps_table_open(workers[i % node_workers()].ps, &options, &tables[i]));
	}
}

static void on_end(void *context, int status)
{
	node_check(status);
	request_set_done(context, true);
	atomic_store_explicit(&one_ended, true, memory_order_release);
}

static void on_end_among_workers(void *context, int status)
{
	struct request *request = context;

	node_check(status);
	request_set_done(request, true);
	workers[request->table % node_workers()].ended++;
}

static void start(struct request *request)
{
	struct til_ps_how how = {sizeof(how), .priority = request->urgent, .done = on_end, .context = request};
	struct til_ps_table *table = tables[request->table];

	if (node_workers() > 1) {
		workers[request->table % node_workers()].started++;
		how.done = on_end_among_workers;
	}
	if (request->ids)
		node_check(til_ps_start_rows(table, request->operation, request->ids, request->id_count,
		                             request->values, request->result, &how, NULL));
	else
		node_check(til_ps_start(table, request->operation, request->values, request->result, &how, NULL));
}

static bool has_one_ended(void *context)
{
	(void)context;
	return atomic_load_explicit(&one_ended, memory_order_acquire);
}

/* The condition is asked once before the first pass of the loop, and then after each. */
static bool has_made_a_pass(void *asked)
{
	return ++*(unsigned *)asked > 1;
}

/* A worker is polled after each start even if its progress thread was quicker, or that thread would never stand by. */
static void poll_workers(void)
{
	for (struct worker *worker = workers; worker < workers + node_workers(); worker++) {
		if (worker->started == worker->ended && worker->started == worker->started_at_last_poll)
			continue;
		worker->started_at_last_poll = worker->started;
		node_check(til_ps_wait_until(worker->ps, has_made_a_pass, &(unsigned){0}, TIL_NEVER));
	}
}

static void poll_requests(uint64_t until_ns)
{
	uint64_t wait_ns = TIL_NEVER;

	if (node_workers() > 1) {
		poll_workers();
		return;
	}
	if (until_ns != TIL_NEVER) {
		uint64_t now = til_clock_ns();

		wait_ns = until_ns > now ? until_ns - now : 0;
	}

	int status = til_ps_wait_until(workers->ps, has_one_ended, NULL, wait_ns);

	if (status == -EAGAIN)
		return;
	node_check(status);
	atomic_exchange(&one_ended, false);
}

static void call(struct request *request)
{
	struct til_ps_table *table = tables[request->table];

	if (request->ids && request->operation == TIL_PS_PULL)
		node_check(til_ps_pull_rows(table, request->ids, request->id_count, request->result));
	else if (request->ids)
		node_check(til_ps_push_rows(table, request->ids, request->id_count, request->values));
	else if (request->operation == TIL_PS_PUSH_PULL)
		node_check(til_ps_push_pull(table, request->values, request->result));
	else if (request->operation == TIL_PS_PUSH)
		node_check(til_ps_push(table, request->values));
	else
		node_check(til_ps_pull(table, request->result));
}

static void allreduce(float *values, size_t count)
{
	struct til_ps_request *request;

	node_check(til_ps_allreduce(workers->ps, values, values, count, TIL_PS_FLOAT32, TIL_PS_REDUCE_SUM, NULL,
	                            &request));
	node_check(til_ps_wait(request));
}

static void leave(void)
{
	for (unsigned i = 0; i < node_workers(); i++)
		node_check(til_ps_close(workers[i].ps));
	if (node.bench_case->servers)
		cluster_end();
}

void tillite_resume(void)
{
	leave();
	while (access(node_path(ENDED_MARK), F_OK))
		usleep(1000);
	join();
}

const struct system tillite_system = {
        "tillite",    .launch = describe_job, .serve = serve, .connect = join, .start = start, .poll = poll_requests,
        .call = call, .allreduce = allreduce, .close = leave,
};

/* The same servers with no replica. */
const struct system single_system = {
        "single",     .launch = describe_job, .connect = join, .start = start, .poll = poll_requests,
        .call = call, .close = leave,
};

const struct system python_system = {"python", .launch = describe_job, .serve = serve, .connect = process_exec_python};

/* Tillite with one embedding table in place of many. */
const struct system fused_system = {"fused", .launch = describe_job};

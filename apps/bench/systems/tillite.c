/* Tillite as a user runs it: the public interface against an ordinary tillite-server. */
#include "harness/veth.h"
#include "systems/systems.h"
#include "workloads/workloads.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/ps_collective.h>
#include <unistd.h>

static struct til_ps *ps;
static struct til_ps_table *tables[MAX_TABLES];
static atomic_bool one_ended;

struct til_ps *tillite_handle(void)
{
	return ps;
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
	set_number("TILLITE_WORKERS", bench_case->workers ? bench_case->workers : 1);
	set_number("TILLITE_SERVERS", !bench_case->no_server);
	set_number("TILLITE_RANK", node.rank);
	setenv("TILLITE_PROFILE", bench_case->unprivileged ? "udp" : bench_case->veth_mtu ? "kernel" : "local", 1);
	if (bench_case->veth_mtu)
		setenv("TILLITE_INTERFACE", VETH_INTERFACE, 1);
	setenv("TILLITE_IDLE", bench_case->shared_cores ? "shared" : "spin", 0);
	if (node.is_server && !bench_case->shared_cores)
		set_number("TILLITE_CORES", node_cpu());
	/* The job's processes are stopped while other systems run, which must not count as a failure. */
	setenv("TILLITE_HEARTBEAT_TIMEOUT", "10m", 1);
	setenv("TILLITE_PEER_TIMEOUT", "10m", 1);
	if (bench_case->workload == &growth_workload) {
		snprintf(text, sizeof(text), "%s/checkpoints", node.folder);
		setenv("TILLITE_CHECKPOINT_DIR", text, 1);
	}
}

static void serve(void)
{
	char *program = node_helper_path("tillite-server");

	execl(program, program, NULL);
	node_die("cannot run %s: %s", program, strerror(errno));
}

static void join(void)
{
	node_check(til_ps_open(NULL, &ps));
	for (unsigned i = 0; i < node.table_count; i++) {
		struct til_ps_table_options options = node.tables[i];
		char name[32];

		snprintf(name, sizeof(name), "worker%u.table%u", node.rank, i);
		options.name = name;
		node_check(til_ps_table_open(ps, &options, &tables[i]));
	}
}

static void on_end(void *context, int status)
{
	node_check(status);
	request_set_done(context, true);
	atomic_store_explicit(&one_ended, true, memory_order_release);
}

static void start(struct request *request)
{
	struct til_ps_how how = {sizeof(how), .priority = request->urgent, .done = on_end, .context = request};
	struct til_ps_table *table = tables[request->table];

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

static void poll_requests(uint64_t until_ns)
{
	uint64_t wait_ns = TIL_NEVER;

	if (until_ns != TIL_NEVER) {
		uint64_t now = til_clock_ns();

		wait_ns = until_ns > now ? until_ns - now : 0;
	}

	int status = til_ps_wait_until(ps, has_one_ended, NULL, wait_ns);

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

	node_check(til_ps_allreduce(ps, values, values, count, TIL_PS_FLOAT32, TIL_PS_REDUCE_SUM, NULL, &request));
	node_check(til_ps_wait(request));
}

static void leave(void)
{
	node_check(til_ps_close(ps));
}

const struct system tillite_system = {
        "tillite",    .launch = describe_job, .serve = serve, .connect = join, .start = start, .poll = poll_requests,
        .call = call, .allreduce = allreduce, .close = leave,
};

const struct system python_system = {"python", .workload = &python_workload, .launch = describe_job, .serve = serve};

const struct system ps_lite_system = {"ps-lite", .workload = &ps_lite_workload};

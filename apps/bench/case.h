/* A case is one workload on several systems. Each system runs it in processes of its own, its nodes. */
#ifndef BENCH_CASE_H
#define BENCH_CASE_H

#include "bench.h"

#include <stdatomic.h>
#include <sys/types.h>
#include <tillite/ps.h>

#define KiB (UINT64_C(1) << 10)
#define MiB (UINT64_C(1) << 20)
#define MILLISECOND UINT64_C(1000000)
#define MAX_TABLES 192
#define MAX_WORKERS 8
#define TIMES_FILE "times"

struct bench_case {
	const char *suite;
	const char *name;
	const struct workload *workload;
	const char *systems; /* Names, with spaces between. */
	uint64_t size;       /* The workload's own measure: bytes, rows or requests. */
	unsigned round_ms;
	unsigned rounds; /* 0 for a case that runs once, as long as it takes. */
	unsigned trials; /* Of each configuration of a peer, to find its best. */
	unsigned workers;
	bool no_server;
	bool shared_cores; /* No process is pinned, and none may spin for ever. */
	bool over_veth;
	bool own_job;         /* The workload starts what it measures. */
	bool any_distance;    /* It matters little whether the cores are near. */
	bool beside_previous; /* It takes turns with the case before it, with which it is compared. */
};

extern const struct bench_case bench_cases[];
extern const unsigned bench_case_count;

/* In a node. Whatever fails there calls node_die(). */

struct workload {
	/* Describe the tables, to the server as well. Returns how many. */
	unsigned (*tables)(struct til_ps_table_options *tables);
	void (*prepare)(void);
	/* Work for about that long, with node_metric() for each figure. Tunings are compared by the first. */
	void (*round)(uint64_t duration_ns);
	bool uses_urgent;
};

struct request {
	enum til_ps_operation operation;
	unsigned table;
	const void *values;
	void *result;
	const uint64_t *ids; /* NULL on a dense table. */
	size_t id_count;
	bool urgent;
	atomic_bool done;
};

/* Requests of one priority end in the order started. Members that a system's cases do not use are NULL. */
struct system {
	const char *name;
	/* How many configurations it has. The harness tries each, as node.tuning, and keeps the best. */
	unsigned tunings;
	bool starts_own_workers;
	const struct workload *workload; /* In place of the case's. */
	/* First, in every node. It may hand the process over to another program. */
	void (*launch)(void);
	void (*serve)(void);
	void (*connect)(void);
	void (*start)(struct request *request);
	/* Move requests along. Returns when one has ended, or at @until_ns, or sooner. */
	void (*poll)(uint64_t until_ns);
	/* A blocking call, where that is not simply start and poll. */
	void (*call)(struct request *request);
	void (*allreduce)(float *values, size_t count);
	void (*close)(void);
};

const struct system *system_named(const char *name);

extern struct node {
	const struct bench_case *bench_case;
	const struct system *system;
	char **argv;
	bool is_server;
	unsigned rank;
	const char *folder; /* Private to this system's nodes. */
	const char *host;   /* The server's, with its two ports. */
	unsigned ports[2];
	int cpus[2];
	pid_t server_pid;
	bool is_short;
	unsigned tuning;
	struct til_ps_table_options tables[MAX_TABLES];
	unsigned table_count;
	uint64_t wrong;
} node;

int node_main(char **argv);
void node_metric(const char *name, const char *unit, double value);
/* Give the harness the round's times, which it pools with those of the other rounds. */
void node_share_times(const struct til_histogram *nanoseconds);
_Noreturn void node_die(const char *format, ...) TIL_PRINTF(1, 2);
/* Die of a negative @status, with til_last_error(). Returns any other. */
int node_check(int status);
/* Zeroed and touched, on huge pages where the kernel has them. */
void *node_alloc(size_t bytes);
/* The CPU that is this node's own. */
int node_cpu(void);
/* The path of a program or script that comes with tillite-bench. */
char *node_companion(const char *name);

static inline bool request_is_done(const struct request *request)
{
	return atomic_load_explicit(&request->done, memory_order_acquire);
}

static inline void request_set_done(struct request *request, bool done)
{
	atomic_store_explicit(&request->done, done, memory_order_release);
}

static inline void request_start(struct request *request)
{
	request_set_done(request, false);
	node.system->start(request);
}

static inline void request_wait(const struct request *request)
{
	while (!request_is_done(request))
		node.system->poll(TIL_NEVER);
}

static inline void request_call(struct request *request)
{
	if (node.system->call) {
		node.system->call(request);
		return;
	}
	request_start(request);
	request_wait(request);
}

#endif

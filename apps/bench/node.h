/* What workloads and systems use inside a node, which is one process of the system being measured. */
#ifndef BENCH_NODE_H
#define BENCH_NODE_H

#include "case.h"

#include <sys/types.h>

extern struct node {
	const struct bench_case *bench_case;
	const struct system *system;
	char **argv;
	bool is_server;
	unsigned rank;
	const char *folder; /* Private to this system's nodes. */
	const char *host;   /* The server's address. */
	unsigned ports[2];
	int cpus[2];
	pid_t server_pid;
	bool is_short;
	unsigned tuning;
	struct til_ps_table_options tables[MAX_TABLES];
	unsigned table_count;
	const char *baseline; /* While set, figures are reported under this name and not the system's. */
	uint64_t wrong;       /* Results of the current round that failed their check. */
	int control;          /* The socket to the harness. */
} node;

/* Give the harness one figure of the current round. */
void node_metric(const char *name, const char *unit, double value);
/* The same for a quantile of times, in microseconds. */
void node_quantile(const char *name, const struct til_histogram *nanoseconds, double quantile);
/* Give the harness the round's times, which it pools with those of the other rounds. */
void node_share_times(const struct til_histogram *nanoseconds);
_Noreturn void node_die(const char *format, ...) TIL_PRINTF(1, 2);
/* If @status is negative, call node_die() with til_last_error(). Otherwise return it. */
int node_check(int status);
/* Allocate zeroed memory that is already faulted in, on huge pages where the kernel has them. */
void *node_alloc(size_t bytes);
/* The path of @name in the node's folder. It lasts until the next call. */
const char *node_path(const char *name);
/* The CPU that this node is pinned to. */
int node_cpu(void);

static inline unsigned node_workers(void)
{
	return node.bench_case->workers_in_process ? node.bench_case->workers_in_process : 1;
}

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

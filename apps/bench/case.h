/* A case is one workload on several systems. Each system runs it in processes of its own, its nodes. */
#ifndef BENCH_CASE_H
#define BENCH_CASE_H

#include "bench.h"

#include <stdatomic.h>
#include <tillite/ps.h>

#define MAX_TABLES 192
#define MAX_WORKERS 8
#define TIMES_FILE "times"

struct bench_case {
	const char *suite;
	const char *name;
	const struct workload *workload;
	const char *systems; /* Names, with spaces between. */
	uint64_t size;       /* What the workload counts: bytes, rows or requests. */
	unsigned round_ms;
	unsigned rounds; /* 0 for a case that runs once, as long as it takes. */
	unsigned trials; /* How many rounds each of a system's configurations gets, to find the best. */
	unsigned workers;
	/* If set, one process is this many workers, each with its own connection. Table t is worker t % this one's. */
	unsigned workers_in_process;
	/* If set, the worker starts this many servers and a scheduler, and `tillite` has replicas. */
	unsigned servers;
	const struct system *variant; /* If set, it stands in for the usual system of its name. */
	unsigned veth_mtu;            /* If set, the two ends are network namespaces joined by a veth pair. */
	bool no_server;
	bool shared_cores; /* No process is pinned, and none may spin for ever. */
	bool unprivileged; /* Over a veth pair: no process has a capability, and tillite uses the udp profile. */
	bool own_job;      /* The workload starts and ends its own jobs, so the harness starts no server. */
	bool elastic;
	bool checkpoints; /* The job has a checkpoint-dir. */
	bool resumes;     /* After the first job, the server runs a second from its checkpoint. */
	bool reloads;     /* There are two versions of the served table. */
	/* Report all rounds together, whether the two cores were near or far; see harness/distance.h. */
	bool any_distance;
	bool beside_previous; /* Its rounds alternate with those of the case before it, with which it is compared. */
};

/* Workloads and systems run inside a node. Their functions return no errors: they call node_die(). */

struct workload {
	/* Describe the tables, to the server as well. Workers share those that have a name. Returns how many. */
	unsigned (*tables)(struct til_ps_table_options *tables);
	void (*prepare)(void);
	/* Run for about @duration_ns and call node_metric() for each figure. The first figure picks the best tuning. */
	void (*round)(uint64_t duration_ns);
	bool uses_urgent;
	/* If set, it replaces the worker with another program, which joins the job and runs the rounds. */
	void (*exec)(void);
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
	const struct workload *workload; /* If set, it runs instead of the case's workload. */
	/* Says what is missing, if the system cannot run on this machine. Otherwise returns NULL. */
	const char *(*lacks)(void);
	/* Called first in every node. It may exec another program, such as mpirun. */
	void (*launch)(void);
	void (*serve)(void);
	void (*connect)(void);
	void (*start)(struct request *request);
	/* Move requests along. Returns when one has ended, or at @until_ns, or sooner. */
	void (*poll)(uint64_t until_ns);
	/* A blocking call, where that is not simply start and poll. */
	void (*call)(struct request *request);
	void (*allreduce)(float *values, size_t count);
	/* Have the server load version 0 or 1 of the table that it serves. */
	void (*serve_version)(unsigned version);
	void (*close)(void);
};

#endif

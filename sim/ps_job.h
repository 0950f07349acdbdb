/** @file A whole parameter-server job in the simulator: real workers and shards, each on a node of its own. */
#ifndef SIM_PS_JOB_H
#define SIM_PS_JOB_H

#include "server/call.h"
#include "server/shard.h"
#include "sim.h"
#include "worker/worker.h"

/** Zero means the default for every member after the counts. */
struct sim_job_options {
	uint32_t workers;
	uint32_t shards;
	uint32_t spare_ranks; /**< For workers that join later. */
	uint32_t credits;
	uint32_t ring_depth; /**< Shards grant only the credits that fit a receive ring this deep. */
	bool bulk_only;      /**< Make no urgent connections. */
	bool hosted; /**< Worker 0 shares shard 0's node, and reaches it directly. It cannot be started again. */
	/** Workers whose entries are equal and not 0 share memory. NULL if none do. */
	const uint32_t *hosts;
	uint32_t cannot_open; /**< A bit for each worker that fails to open the others' memory. */
	bool leaders_shards;  /**< Place rounds as a job without servers does. It needs a shard for each worker. */
	uint64_t timeout_ns;
	struct sim_options sim;
	struct sim_node_options shard_node; /**< With a ring delay, shards answer without a copy where they can. */
	void (*called)(void *context, struct ps_call *call);
};

#define SIM_ANNOUNCED_TABLES 4

struct sim_worker {
	struct sim_node *node;
	struct ps_transport *transport;
	struct ps_worker *worker;
	struct sim_shard *own_shard; /**< The shard that it hosts and shares a node with, or NULL. */
	char failure[TIL_ERROR_MAX]; /**< Why the worker failed, or empty. */
	struct sim_job *job;
	uint64_t held_step;                              /**< The step that it last announced during a hold. */
	uint64_t announced_rounds[SIM_ANNOUNCED_TABLES]; /**< The same for the first tables' sync rounds, by id. */
	uint64_t reached_step; /**< The step at which it has stopped for a checkpoint, or TIL_NEVER. */
};

struct sim_shard {
	struct sim_node *node;
	struct ps_transport *transport;
	struct ps_transport *direct; /**< The transport to the hosting worker, or NULL. */
	struct ps_shard *shard;
	char name[32];
	char failure[TIL_ERROR_MAX]; /**< Empty unless it has reported a broken connection. */
};

struct sim_job {
	struct sim_job_options options;
	struct sim *sim;
	struct sim_worker *workers;
	struct sim_shard *shards;
	uint32_t table_count;
	uint32_t incarnation; /**< The one that the shards expect of the next worker to start. Every worker claims 0. */
};

/** Shared memory between simulated workers. */
extern const struct ps_segment_ops sim_segment_ops;

/** Every worker is connected on return, and only then do the faults begin. Like the simulator, it aborts on misuse. */
struct sim_job *sim_job_create(const struct sim_job_options *options);
void sim_job_destroy(struct sim_job *job);
/** Start worker @p rank, which has no process. @p token NULL is the job's. @return Whether it connected. */
bool sim_job_start_worker(struct sim_job *job, uint32_t rank, const char *token);
/** End a worker, which closes its connections. */
void sim_job_end_worker(struct sim_job *job, uint32_t rank);
/** The same, and tell the shards and the other workers, as the scheduler would. */
void sim_job_remove_worker(struct sim_job *job, uint32_t rank, bool died);

/** Make a table on every shard. @return Its id. */
uint32_t sim_job_add_table(struct sim_job *job, const struct til_ps_table_options *options, struct ps_table_spec *spec);
/** The same, with each worker's handle in @p tables. */
void sim_job_open_table(struct sim_job *job, const struct til_ps_table_options *options, struct til_ps_table **tables);

/** Submit a request that ps_request_create() made and a ps_prepare_*() call filled, with that call's @p status. */
struct til_ps_request *sim_job_submit(struct til_ps_request *request, int status, const struct til_ps_how *how);
/** Run until the request ends. @return Its status, or -EAGAIN if it still runs after @p limit_ns. */
int sim_job_wait(struct sim_job *job, struct til_ps_request *request, uint64_t limit_ns);

#endif

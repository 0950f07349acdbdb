/** @file A whole parameter-server job in the simulator: a scheduler, servers, workers and readers, a node for each. */
#ifndef SIM_PS_JOB_H
#define SIM_PS_JOB_H

#include "ps_process.h"

/** How long a control message takes at least. */
#define SIM_CONTROL_NS (10 * SIM_US)
/** Room for servers that join with new ranks. */
#define SIM_SPARE_SERVERS 4

/** Zero means the default for every member after the counts. */
struct sim_job_options {
	uint32_t workers;
	uint32_t servers;
	uint32_t readers;
	uint32_t lcores; /**< Of each server. */
	uint32_t replicas;
	uint32_t spare_ranks; /**< For workers that join later. */
	bool elastic;         /**< The job outlives a worker's death. Spare ranks imply it. */
	uint32_t credits;     /**< The hosts' ports have room for this many on each worker's connection. */
	uint32_t ring_depth;  /**< The hosts' ports have a receive ring this deep. */
	bool hosted;          /**< Worker 0 and server 0 are one process. */
	/** Workers whose entries are equal and not 0 share memory. NULL if none do. */
	const uint32_t *hosts;
	uint32_t cannot_open; /**< A bit for each worker that fails to open the others' memory. */
	uint64_t timeout_ns;
	uint64_t jitter_ns;          /**< Each control message, background task and disk job is late by up to this. */
	const char *const *settings; /**< More settings for every process: names and values in turn, then NULL. */
	struct sim_options sim;
	struct sim_node_options server_node; /**< With a ring delay, shards answer without a copy where they can. */
};

/** Sees each control message once it has left. */
typedef void sim_tap_fn(void *context, struct sim_process *from, struct sim_process *to,
                        const struct ps_message *message);

struct sim_job {
	struct sim_job_options options;
	struct sim *sim;
	/* The latest process of each rank, or NULL. */
	struct sim_process *scheduler;
	struct sim_process **servers;
	struct sim_process **workers;
	struct sim_process **readers;
	sim_tap_fn *tap;
	void *tap_context;

	SLIST_HEAD(, sim_process) processes; /**< All that were ever started. */
	uint32_t process_count;
	uint32_t table_count;
};

/** Every process runs on return, and only then do the faults begin. Like the simulator, it aborts on misuse. */
struct sim_job *sim_job_create(const struct sim_job_options *options);
void sim_job_destroy(struct sim_job *job);
uint64_t sim_job_jitter(struct sim_job *job);

/** Run until @p process has joined and connected, or has failed to. @return Whether it runs. */
bool sim_job_await_start(struct sim_process *process);
/** Start worker @p rank, which has no process, and wait as above. */
bool sim_job_start_worker(struct sim_job *job, uint32_t rank);
/** Have a worker leave, or kill it, and run until the others have heard. The memory of its requests may be freed. */
void sim_job_remove_worker(struct sim_job *job, uint32_t rank, bool died);
/** The shard of the first lcore of server @p rank, in a job without replicas. */
struct ps_shard *sim_job_shard(const struct sim_job *job, uint32_t rank);

/** Have the first running worker open a table. Tables without a name are "table", "table 2" and so on. @return Its id.
 */
uint32_t sim_job_add_table(struct sim_job *job, const struct til_ps_table_options *options, struct ps_table_spec *spec);
/** The same, with each initial worker's handle in @p tables. */
void sim_job_open_table(struct sim_job *job, const struct til_ps_table_options *options, struct til_ps_table **tables);
/** Run until the scheduler has answered a request that @p process has begun. @return Its result. */
int sim_job_await_reply(struct sim_process *process, struct ps_control_request *request);

/** Submit a request that ps_request_create() made and a ps_prepare_*() call filled, with that call's @p status. */
struct til_ps_request *sim_job_submit(struct til_ps_request *request, int status, const struct til_ps_how *how);
/** Run until the request ends. @return Its status, or -EAGAIN if it still runs after @p limit_ns. */
int sim_job_wait(struct sim_job *job, struct til_ps_request *request, uint64_t limit_ns);

#endif

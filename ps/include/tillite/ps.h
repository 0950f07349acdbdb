/**
 * @file The parameter server: join a job, make tables, push and pull.
 *
 * Errors: a call returns a negative errno, and til_last_error() gives the cause and the cure. Any call may return
 *   -EINVAL        a bad argument; nothing was sent.
 *   -ETIMEDOUT     its deadline passed; the error says what it waited for.
 *   -ECONNABORTED  the job has failed or dropped this process; the error says why. Only til_ps_close() is left.
 *   -ECHILD        the handle came from the parent of this forked process.
 * Threading: every call but til_ps_close() may come from any thread.
 * Memory: any memory may be pushed or pulled into. It must stay valid, and a source unchanged, until the request ends.
 *
 * ps_collective.h, ps_call.h and ps_checkpoint.h build on this header.
 */
#ifndef TILLITE_PS_H
#define TILLITE_PS_H

#include <tillite/metrics.h>
#include <tillite/settings.h>

/** The size of a buffer for the longest name of a table or tensor, including the terminating NUL. */
#define TIL_PS_NAME_MAX 128

TIL_BEGIN_DECLS

/** This process's handle to a job. */
struct til_ps;
struct til_ps_table;
struct til_ps_request;

/* The job */

/** A process may have several roles, ORed together. A set of roles also selects who takes part in a barrier. */
enum til_ps_role {
	TIL_PS_SCHEDULER = 1,
	TIL_PS_SERVER = 2,
	TIL_PS_WORKER = 4,
	TIL_PS_READER = 8 /**< Combines with no other role, and takes part in no barrier. See ps_reader.h. */
};

struct til_ps_options {
	size_t size;                         /**< sizeof(struct til_ps_options). */
	const struct til_settings *settings; /**< Copied. NULL reads the environment and the INI file. */
	unsigned roles;                      /**< Default: TIL_PS_WORKER. */
	/** Polled while joining and in blocking calls. Returning true ends the wait with -EINTR, as for Ctrl-C. */
	bool (*interrupted)(void *context);
	void *interrupted_context;
	/**
	 * For a process that runs several workers as threads: returns how many of the `workers` setting it accounts
	 * for. Polled while joining, with interrupted_context. NULL means one.
	 */
	unsigned (*worker_seats)(void *context);
	/** For servers and the scheduler: the job has no workers, and serves its `checkpoint-dir` to readers. */
	bool serves_checkpoints;
};

/** Join the job that the settings or the launcher describe, and wait for its other nodes. @p options may be NULL. */
TIL_API int til_ps_open(const struct til_ps_options *options, struct til_ps **ps);
/**
 * Finish this process's requests, leave the job and free the handle and its tables. A worker that hosts a shard
 * serves until the others have left.
 * @return 0, the job's failure, or else the first error of a request that had neither a handle nor a callback.
 * @retval -EDEADLK It was called from one of the handle's callbacks or handlers, and has done nothing.
 */
TIL_API int til_ps_close(struct til_ps *ps);
/** Fail the whole job, with @p reason in every node's error. Requests end at once. til_ps_close() must follow. */
TIL_API void til_ps_abort(struct til_ps *ps, const char *reason);
/**
 * Say that this process cannot go on. If it is a reader, a worker of an elastic job or a server of a job with replicas,
 * the job drops it alone and logs @p reason. Otherwise this is til_ps_abort(). Requests end at once. til_ps_close()
 * must follow.
 */
TIL_API void til_ps_fail(struct til_ps *ps, const char *reason);
/**
 * Serve until every worker has left, or this server has been drained (til_ps_drain()). For servers and the scheduler.
 * @retval -EAGAIN @p wait_ns passed first.
 */
TIL_API int til_ps_serve(struct til_ps *ps, uint64_t wait_ns);

/** This process's rank as a worker or, if it is not a worker, its rank as a server. */
TIL_API int til_ps_rank(const struct til_ps *ps);
/** This process's rank as a server, or -1 if it is not one. */
TIL_API int til_ps_server_rank(const struct til_ps *ps);
TIL_API int til_ps_worker_count(const struct til_ps *ps);
/** How many servers the job started with. With replicas they come and go, and a later one may have a higher rank. */
TIL_API int til_ps_server_count(const struct til_ps *ps);
/** Wait until every worker has called it. */
TIL_API int til_ps_barrier(struct til_ps *ps);
/** A histogram of how long this worker's successful requests took, in nanoseconds. */
TIL_API const struct til_histogram *til_ps_latency(const struct til_ps *ps);

/* Tables */

/** The type of a table's elements in the caller's memory and on the wire. Servers compute 16-bit floats in float32. */
enum til_ps_type {
	TIL_PS_FLOAT32,
	TIL_PS_FLOAT64,
	TIL_PS_FLOAT16,
	TIL_PS_BFLOAT16,
	TIL_PS_INT32,
	TIL_PS_INT64,
	/* The rest are for collectives only. */
	TIL_PS_INT8,
	TIL_PS_UINT8,
	TIL_PS_INT16,
	TIL_PS_BOOL,               /**< One byte, 0 or 1. */
	TIL_PS_FLOAT32_AS_BFLOAT16 /**< float32 in memory and in sums, but rounded to bfloat16 between hosts. */
};

enum til_ps_consistency {
	TIL_PS_SYNC,  /**< Applied once per round, to the sum of all workers' pushes. A push ends when its round has. */
	TIL_PS_ASYNC, /**< Applied on arrival. */
	TIL_PS_STALE, /**< Applied on arrival; a pull waits for workers more than `staleness` pushes behind. */
};

/** How a push updates the table. g is one worker's values or, in a sync table, the sum of the round. */
enum til_ps_rule {
	TIL_PS_SUM,    /**< value += g */
	TIL_PS_ASSIGN, /**< value = g */
	TIL_PS_MEAN,   /**< value = g / the workers in the round */
	TIL_PS_SGD,
	TIL_PS_ADAGRAD,
	TIL_PS_ROWWISE_ADAGRAD,
	TIL_PS_ADAM, /**< On a sparse table, as torch.optim.SparseAdam. */
	TIL_PS_ADAMW,
	TIL_PS_FTRL,
};

/** The formulas and names are torch.optim's. Start from til_ps_optimizer_defaults(). */
struct til_ps_optimizer {
	enum til_ps_rule rule;
	bool nesterov;
	double learning_rate; /**< FTRL's alpha. */
	double momentum;
	double dampening;
	double weight_decay;
	double learning_rate_decay;
	double initial_accumulator;
	double beta1; /**< For FTRL, this is its beta. */
	double beta2;
	double epsilon;
	double l1;
	double l2;
	double reserved[4];
};

TIL_API struct til_ps_optimizer til_ps_optimizer_defaults(enum til_ps_rule rule, double learning_rate);

/**
 * How values start. They depend only on these options, the seed, and their index or id, not on the number of servers.
 */
enum til_ps_initializer {
	TIL_PS_CONSTANT, /**< initial_mean */
	TIL_PS_UNIFORM,  /**< initial_mean, give or take initial_scale */
	TIL_PS_NORMAL,   /**< initial_scale is the standard deviation */
};

enum til_ps_table_flags {
	TIL_PS_AVERAGE = 1 << 0,       /**< Divide a round's sum by its workers before the optimizer. */
	TIL_PS_DETERMINISTIC = 1 << 1, /**< Sum a round in rank order, at the price of buffering it. */
	TIL_PS_CHECK_FINITE = 1 << 2,  /**< Refuse a push that holds a NaN or an infinity, with -EDOM. */
	/** At the memory limit, drop rows that have long been unused instead of failing with -ENOSPC. */
	TIL_PS_EVICT = 1 << 3,
	TIL_PS_CONTINUE_WITHOUT_LEAVERS = 1 << 4, /**< Rounds go on without a worker that has closed its handle. */
};

/** How the servers hold a sparse table's values. An optimizer's state always keeps its full width. */
enum til_ps_storage {
	TIL_PS_STORE_FULL, /**< In the table's type, or as float32 if that has 16 bits. */
	/* Each update is computed in float32, and rounded up or down by random numbers that depend on the seed. */
	TIL_PS_STORE_BFLOAT16,
	TIL_PS_STORE_FLOAT16,
};

struct til_ps_table_options {
	size_t size; /**< sizeof(struct til_ps_table_options). */
	const char *name;
	uint64_t length;     /**< Elements of a dense table; 0 for a sparse one. */
	uint32_t row_length; /**< Elements per row. A dense table needs it only for row-wise Adagrad. */
	enum til_ps_type type;
	enum til_ps_consistency consistency;
	uint32_t staleness;
	uint32_t flags;
	enum til_ps_initializer initializer;
	double initial_mean;
	double initial_scale;
	uint64_t seed;
	uint64_t memory_limit; /**< Bytes of a sparse table over all servers, not counting backups; 0 for none. */
	struct til_ps_optimizer optimizer;

	/* The rest are for sparse tables. A step is a round of a sync table, and otherwise any worker's push. */
	enum til_ps_storage storage;
	/** Unless 0, an id gets a row only when this many steps have pushed it, or by a set. */
	uint32_t admit_after;
	/** Bytes for the counts of admit_after, over all servers. Default: 32 MiB, or memory_limit if that is less. */
	uint64_t admit_memory;
	/** Unless 0, a row is removed once this many steps have passed without a push or set to it. At most 2^28. */
	uint64_t expire_after;
};

/**
 * Create a table, or open it if another worker has created it or a checkpoint holds it. The handle is valid until
 * til_ps_close().
 * @retval -EEXIST It exists with other options; the error names both workers and the difference.
 */
TIL_API int til_ps_table_open(struct til_ps *ps, const struct til_ps_table_options *options,
                              struct til_ps_table **table);
/**
 * Remove a table from the job, and wait until the servers have freed it. Its name may then be opened again, with any
 * options. Requests on the old handles, every worker's, fail with -ENOENT. Dropping it again does nothing.
 */
TIL_API int til_ps_table_drop(struct til_ps_table *table);
/** Whether the table's values were restored from a checkpoint. */
TIL_API bool til_ps_table_restored(const struct til_ps_table *table);
/** Change the optimizer's learning rate. It applies to every worker's pushes that arrive after this call returns. */
TIL_API int til_ps_set_learning_rate(struct til_ps_table *table, double learning_rate);

/*
 * Blocking requests. A request on a dense table always covers the whole table. A pull of a sync table gives the result
 * of exactly one round, even to a worker that joined later and takes no part in the rounds.
 */

TIL_API int til_ps_push(struct til_ps_table *table, const void *values);
TIL_API int til_ps_pull(struct til_ps_table *table, void *result);
/** Push, then pull, in one exchange. @p result may be @p values. */
TIL_API int til_ps_push_pull(struct til_ps_table *table, const void *values, void *result);
/**
 * Overwrite the values, bypassing rounds and the optimizer. To load initial weights, call it on one worker and then
 * call til_ps_barrier() on all.
 */
TIL_API int til_ps_set(struct til_ps_table *table, const void *values);

/** Push @p count rows to a sparse table. Ids may be in any order; the rows of a repeated id are summed first. */
TIL_API int til_ps_push_rows(struct til_ps_table *table, const uint64_t *ids, size_t count, const void *rows);
/** Pull @p count rows, and make those that do not exist yet. */
TIL_API int til_ps_pull_rows(struct til_ps_table *table, const uint64_t *ids, size_t count, void *rows);
/**
 * A read-only pull: it makes no row, evicts none, and does not count as a use of any. An id that has no row gives its
 * initial values. It does not wait for the slower workers of a TIL_PS_STALE table.
 */
TIL_API int til_ps_read_rows(struct til_ps_table *table, const uint64_t *ids, size_t count, void *rows);
/** Remove rows, with their optimizer state, outside any round. Ids that have no row are ignored. */
TIL_API int til_ps_delete_rows(struct til_ps_table *table, const uint64_t *ids, size_t count);
TIL_API int til_ps_count_rows(struct til_ps_table *table, uint64_t *count);
/**
 * The ids that have rows, in ascending order, in an array to free(). Rows that other workers make or remove meanwhile
 * may or may not be listed.
 */
TIL_API int til_ps_list_ids(struct til_ps_table *table, uint64_t **ids, size_t *count);

/* Asynchronous requests */

/**
 * A request's completion callback. It runs once, with no lock held, on a thread that is waiting in the library or on
 * the library's own thread. It may start requests. If @p status is negative, til_last_error() says why.
 */
typedef void til_ps_done_fn(void *context, int status);

/** How to run a request. All zeros, or NULL, is the default. */
struct til_ps_how {
	size_t size; /**< sizeof(struct til_ps_how). */
	/** Above 0 is urgent: it overtakes other requests. Requests of the same urgency stay in order. */
	int priority;
	uint64_t timeout_ns; /**< Default: the `timeout` setting. */
	til_ps_done_fn *done;
	void *context;
};

enum til_ps_operation {
	TIL_PS_PUSH = 1,
	TIL_PS_PULL = 2,
	TIL_PS_PUSH_PULL = 3,
	TIL_PS_SET = 4,
	TIL_PS_READ = 8 | TIL_PS_PULL, /**< As til_ps_read_rows(). Only for sparse tables. */
};

/**
 * Start an operation on a dense table. If it returns 0, the request ends exactly once.
 * @param request Gets a handle to pass to til_ps_wait(). NULL if nobody will wait.
 */
TIL_API int til_ps_start(struct til_ps_table *table, enum til_ps_operation operation, const void *values, void *result,
                         const struct til_ps_how *how, struct til_ps_request **request);
/** As til_ps_start(), for @p count rows of a sparse table. */
TIL_API int til_ps_start_rows(struct til_ps_table *table, enum til_ps_operation operation, const uint64_t *ids,
                              size_t count, const void *rows, void *result, const struct til_ps_how *how,
                              struct til_ps_request **request);
/**
 * Wait until the request has ended and its callback has run, then free it. The calling thread polls the network
 * meanwhile.
 * @return The request's status.
 * @retval -EINTR The wait was interrupted. The request is still running, and its handle is still valid.
 */
TIL_API int til_ps_wait(struct til_ps_request *request);
/**
 * As til_ps_wait(), but for at most @p wait_ns. With 0 it polls the network once.
 * @retval -EAGAIN The request is still running, and its handle is still valid.
 */
TIL_API int til_ps_wait_for(struct til_ps_request *request, uint64_t wait_ns);
/**
 * Poll the network and run callbacks until @p ready returns true. @p ready is called often, with no lock held. Its
 * result should change only in a callback, or in a thread that then calls til_ps_wake().
 * @retval -EAGAIN @p wait_ns passed first.
 */
TIL_API int til_ps_wait_until(struct til_ps *ps, bool (*ready)(void *context), void *context, uint64_t wait_ns);
TIL_API void til_ps_wake(struct til_ps *ps);

/* Registered memory */

enum til_ps_memory_flags {
	/** The CPU must not access it. Only for dense requests and collectives on the `verbs` transport. */
	TIL_PS_DEVICE_MEMORY = 1 << 0,
};

/**
 * Let the NIC move a buffer without a copy. Optional, except for device memory.
 * @param dmabuf_fd The dma-buf that @p address maps, from its start, or -1.
 */
TIL_API int til_ps_register(struct til_ps *ps, void *address, size_t bytes, unsigned flags, int dmabuf_fd);
/** Undo til_ps_register(). No running request may be using the buffer. */
TIL_API int til_ps_unregister(struct til_ps *ps, void *address);

TIL_END_DECLS

#endif

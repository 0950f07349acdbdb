/*
 * A worker: it cuts requests into one leg per shard, sends them as credits allow, and puts the answers in place.
 * It reads no clock and starts no thread, and reaches the network only through channels. One thread at a time.
 */
#ifndef PS_WORKER_H
#define PS_WORKER_H

#include "protocol/message.h"
#include "protocol/table_spec.h"
#include "transport/channel.h"
#include <tillite/ps_collective.h>

/* From this many requests in flight, small ones are bundled and wait for ps_worker_flush(). */
#define PS_DEEP_PIPELINE 8u

struct ps_worker;

struct ps_shard_address {
	struct ps_transport *transport;
	struct til_address peer;
	uint16_t service;
	uint16_t lcore;
	const char *name; /* Of its process, for errors. It must outlast the worker. */
};

struct ps_worker_options {
	uint32_t rank;
	uint32_t worker_count;
	uint32_t worker_capacity;
	uint32_t shard_count;
	uint8_t token[PS_TOKEN_BYTES];
	uint64_t timeout_ns;
	uint64_t first_step;
	void *context;
	/* The worker cannot go on. The host answers with ps_worker_fail(), now or soon. */
	void (*broken)(void *context, const char *why);
	/* It has come to rest at the step that ps_worker_advance_to() named. */
	void (*reached)(void *context, uint64_t step);
};

/* One thread writes these; any may read. */
struct ps_worker_figures {
	uint64_t pushed_bytes;
	uint64_t pulled_bytes;
	struct til_histogram latency;
};

int ps_worker_create(const struct ps_worker_options *options, struct ps_worker **worker);
/* Also destroys its channels, tables and requests. Call ps_worker_fail() first if any is running. */
void ps_worker_destroy(struct ps_worker *worker);
/* One for each shard, before connecting. */
void ps_worker_set_shards(struct ps_worker *worker, const struct ps_shard_address *shards);
/* Start the connections of one priority to every shard. */
int ps_worker_connect(struct ps_worker *worker, bool urgent, uint64_t timeout_ns);
bool ps_worker_is_connected(const struct ps_worker *worker);
/* Stop the channels and end every request, now and in future, with -ECONNABORTED and @why. */
void ps_worker_fail(struct ps_worker *worker, const char *why);

/* Send what credits allow, end requests and watch deadlines. Returns how much it did; call it after every receive. */
unsigned ps_worker_work(struct ps_worker *worker, uint64_t now_ns);
/* Only the sending. */
unsigned ps_worker_flush(struct ps_worker *worker);
uint64_t ps_worker_next_deadline(const struct ps_worker *worker);
/* Requests that have started and not ended, counting those whose callback has not returned. */
uint32_t ps_worker_running(const struct ps_worker *worker);
/* Whether some request that has not ended moves more than a chunk, pushed and pulled together. */
bool ps_worker_is_streaming(const struct ps_worker *worker);
const struct ps_worker_figures *ps_worker_figures(const struct ps_worker *worker);
/* 0, or the first error of a request that had neither a handle nor a callback. */
int ps_worker_unheard_error(const struct ps_worker *worker);

/* Gives the same table for the same id. */
int ps_worker_table(struct ps_worker *worker, uint32_t id, const struct ps_table_spec *spec, bool restored,
                    struct til_ps_table **table);
/* Whether preparing a dense push reads all its values. */
bool ps_table_checks_values(const struct til_ps_table *table);
/* The context of the worker's options. */
void *ps_table_host(const struct til_ps_table *table);
void *ps_request_host(const struct til_ps_request *request);
/* Memory that only the NIC may touch. */
int ps_worker_add_device_memory(struct ps_worker *worker, void *address, size_t bytes);
void ps_worker_remove_device_memory(struct ps_worker *worker, void *address);

/*
 * A request is made, prepared by one of the ps_prepare_*() calls, and submitted or discarded. Preparing touches
 * only the request, so it may run beside the worker's thread.
 */
struct til_ps_request *ps_request_create(struct ps_worker *worker);
/* @held: the caller keeps the request, to collect. On failure the request is gone. */
int ps_request_submit(struct til_ps_request *request, const struct til_ps_how *how, bool held);
void ps_request_discard(struct til_ps_request *request);
/* Any thread. */
bool ps_request_has_ended(const struct til_ps_request *request);
/* Free an ended request and return its status, with its sentence. */
int ps_request_collect(struct til_ps_request *request);
/* End it early. If it still uses the caller's memory, the worker breaks with @why. */
void ps_request_cancel(struct til_ps_request *request, int error, const char *why);

/*
 * Callbacks, by one thread at a time: retire those that have run and say whether more are due; then run some.
 * Running touches nothing else of the worker's, so it needs no lock, and a callback may do both in turn.
 */
bool ps_worker_gather_callbacks(struct ps_worker *worker);
void ps_worker_run_callbacks(struct ps_worker *worker);

int ps_prepare_dense(struct til_ps_request *request, struct til_ps_table *table, enum til_ps_operation operation,
                     const void *values, void *result);
int ps_prepare_rows(struct til_ps_request *request, struct til_ps_table *table, enum til_ps_operation operation,
                    const uint64_t *ids, size_t count, const void *rows, void *result);
int ps_prepare_rate(struct til_ps_request *request, struct til_ps_table *table, double learning_rate);
/* @values is this worker's contribution alone; @result is the whole, or NULL. */
int ps_prepare_collective(struct til_ps_request *request, const struct ps_collective_extension *shape,
                          const void *values, void *result);
int ps_prepare_call(struct til_ps_request *request, uint32_t shard, unsigned service,
                    const struct til_ps_message *message, struct til_ps_message *reply);
int ps_prepare_put(struct til_ps_request *request, int to, const char *name, const void *data, size_t bytes);
int ps_prepare_take(struct til_ps_request *request, int from, const char *name, void **data, size_t *bytes);

/* Steps, for checkpoints: from a hold to its release, whatever would change a table at a later step waits. */

/* Count a step. Only when ps_worker_may_step(). */
void ps_worker_step(struct ps_worker *worker);
bool ps_worker_may_step(const struct ps_worker *worker);
/* The caller waits for a checkpoint, so it is not going to mark a step first. */
void ps_worker_pause(struct ps_worker *worker);
uint64_t ps_worker_steps(const struct ps_worker *worker);
/* Hold at the earliest step that has not begun, and return it. */
uint64_t ps_worker_hold(struct ps_worker *worker);
/* TIL_NEVER, for a job with no sync table, reports nothing and holds only a sync table made meanwhile. */
void ps_worker_advance_to(struct ps_worker *worker, uint64_t step);
void ps_worker_release(struct ps_worker *worker);
/* From now on only ps_worker_step() counts, not pushes. */
void ps_worker_count_steps_by_hand(struct ps_worker *worker);

#endif

#include "ps_job.h"

#include "protocol/layout.h"
#include "transport/direct/direct_transport.h"
#include "transport/outbox.h"
#include "transport/stack/stack_transport.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TOKEN "the job's token"

static void require(bool holds)
{
	if (holds)
		return;
	fprintf(stderr, "simulated job: %s\n", til_last_error());
	abort();
}

static uint32_t capacity(const struct sim_job *job)
{
	return job->options.workers + job->options.spare_ranks;
}

/* A pass that did something may have left more to do, as a real loop would find on its next. */
static uint64_t next_poll(unsigned work, uint64_t now_ns, uint64_t deadline_ns)
{
	return work ? now_ns + 1 : deadline_ns;
}

static uint64_t poll_shard(void *context, uint64_t now_ns)
{
	struct sim_shard *host = context;
	unsigned work = host->transport->ops->poll(host->transport);

	if (host->direct)
		work += host->direct->ops->poll(host->direct);
	work += ps_shard_work(host->shard, now_ns);
	return next_poll(work, now_ns, ps_shard_next_deadline(host->shard));
}

static uint64_t poll_worker(void *context, uint64_t now_ns)
{
	struct sim_worker *host = context;
	uint64_t shard_due_ns = host->own_shard ? poll_shard(host->own_shard, now_ns) : TIL_NEVER;
	unsigned work;

	if (!host->worker)
		return shard_due_ns;
	work = host->transport->ops->poll(host->transport);
	work += ps_worker_work(host->worker, now_ns);
	while (ps_worker_gather_callbacks(host->worker))
		ps_worker_run_callbacks(host->worker);
	return next_poll(work, now_ns, til_min(shard_due_ns, ps_worker_next_deadline(host->worker)));
}

static void on_broken(void *context, const char *why)
{
	struct sim_worker *host = context;

	snprintf(host->failure, sizeof(host->failure), "%s", why);
	ps_worker_fail(host->worker, why);
}

static void on_broken_connection(void *context, uint32_t rank, const char *why)
{
	struct sim_shard *host = context;

	snprintf(host->failure, sizeof(host->failure), "worker %u: %s", rank, why);
}

static void on_held(void *context, uint64_t step, const struct ps_round *rounds, size_t count)
{
	struct sim_worker *worker = context;

	worker->held_step = step;
	for (size_t i = 0; i < count && rounds[i].table < SIM_ANNOUNCED_TABLES; i++)
		worker->announced_rounds[rounds[i].table] = rounds[i].number;
}

static void on_reached(void *context, uint64_t step)
{
	((struct sim_worker *)context)->reached_step = step;
}

static void start_shard(struct sim_job *job, uint32_t index)
{
	struct sim_shard *host = &job->shards[index];
	struct ps_shard_options options = {
	        .index = index,
	        .count = job->options.shards,
	        .worker_count = job->options.workers,
	        .worker_capacity = capacity(job),
	        .credits = job->options.credits,
	        .ring_senders = job->options.workers,
	        .ring_depth = job->options.ring_depth,
	        .numa_node = -1,
	        .token = TOKEN,
	        .slow_ns = job->options.timeout_ns / 4,
	        .message_max = PS_MAX_MESSAGE_BYTES,
	        .context = host,
	        .broken = on_broken_connection,
	        .called = job->options.called,
	};
	struct ps_acceptor acceptor;

	snprintf(host->name, sizeof(host->name), "server %u", index);
	host->node = sim_add_node(job->sim, &job->options.shard_node);
	require(!ps_shard_create(&options, &host->shard));
	acceptor = ps_shard_acceptor(host->shard);
	require(!ps_stack_transport_create(sim_stack(host->node), 2 * (capacity(job) + options.count), options.credits,
	                                   &host->transport));
	require(!ps_stack_transport_listen(host->transport, ps_service(0, 1), &acceptor));
	require(!job->options.hosted || index || !ps_direct_transport_create(&acceptor, &host->direct));
	sim_set_app(host->node, poll_shard, host);
}

static void connect_worker(struct sim_job *job, struct sim_worker *host)
{
	struct ps_shard_address *addresses = calloc(job->options.shards, sizeof(*addresses));

	require(addresses);
	for (uint32_t index = 0; index < job->options.shards; index++)
		addresses[index] = (struct ps_shard_address){host->transport, *sim_address(job->shards[index].node),
		                                             ps_service(0, 1), 0, job->shards[index].name};
	if (host->own_shard)
		addresses[0].transport = host->own_shard->direct;
	ps_worker_set_shards(host->worker, addresses);
	free(addresses);
	require(!ps_worker_connect(host->worker, false, 0));
	require(job->options.bulk_only || !ps_worker_connect(host->worker, true, 0));
}

static bool is_connected_or_broken(void *context)
{
	const struct sim_worker *host = context;

	return host->failure[0] || ps_worker_is_connected(host->worker);
}

bool sim_job_start_worker(struct sim_job *job, uint32_t rank, const char *token)
{
	struct sim_worker *host = &job->workers[rank];
	struct ps_worker_options options = {
	        .rank = rank,
	        .worker_count = job->options.workers,
	        .worker_capacity = capacity(job),
	        .shard_count = job->options.shards,
	        .timeout_ns = job->options.timeout_ns,
	        .slow_ns = job->options.timeout_ns / 4,
	        .hosts_shard = job->options.leaders_shards,
	        .segments = job->options.hosts && job->options.hosts[rank] ? &sim_segment_ops : NULL,
	        .context = host,
	        .broken = on_broken,
	        .held = on_held,
	        .reached = on_reached,
	};

	snprintf((char *)options.token, sizeof(options.token), "%s", token ? token : TOKEN);
	for (uint32_t index = 0; index < job->options.shards; index++)
		ps_shard_worker_joined(job->shards[index].shard, rank, job->incarnation);
	if (host->node)
		sim_set_app(host->node, NULL, NULL);
	if (job->options.hosted && !rank) {
		*host = (struct sim_worker){job->shards->node, job->shards->transport, .own_shard = job->shards};
	} else {
		*host = (struct sim_worker){.node = sim_add_node(job->sim, NULL)};
		require(!ps_stack_transport_create(sim_stack(host->node), 2 * job->options.shards, job->options.credits,
		                                   &host->transport));
	}
	host->job = job;
	host->reached_step = TIL_NEVER;
	require(!ps_worker_create(&options, &host->worker));
	connect_worker(job, host);
	sim_set_app(host->node, poll_worker, host);
	return sim_run_until(job->sim, is_connected_or_broken, host, 10 * SIM_S) && !host->failure[0];
}

struct sim_job *sim_job_create(const struct sim_job_options *options)
{
	struct sim_job *job = calloc(1, sizeof(*job));
	struct sim_options calm = options->sim;

	require(job);
	job->options = *options;
	job->options.credits = options->credits ? options->credits : PS_MAX_CREDITS;
	job->options.timeout_ns = options->timeout_ns ? options->timeout_ns : 60 * SIM_S;
	calm.faults = (struct sim_faults){0};
	job->sim = sim_create(&calm);
	job->workers = calloc(capacity(job), sizeof(*job->workers));
	job->shards = calloc(options->shards, sizeof(*job->shards));
	require(job->workers && job->shards);
	for (uint32_t index = 0; index < options->shards; index++)
		start_shard(job, index);
	for (uint32_t rank = 0; rank < options->workers; rank++)
		if (!sim_job_start_worker(job, rank, NULL))
			require(!til_fail(-1, "worker %u did not connect: %s", rank, job->workers[rank].failure));
	sim_set_faults(job->sim, &options->sim.faults);
	return job;
}

void sim_job_end_worker(struct sim_job *job, uint32_t rank)
{
	struct sim_worker *host = &job->workers[rank];

	if (!host->worker)
		return;
	ps_worker_fail(host->worker, "the worker has ended");
	poll_worker(host, sim_now(job->sim));
	ps_worker_destroy(host->worker);
	if (!host->own_shard)
		host->transport->ops->destroy(host->transport);
	host->worker = NULL;
}

void sim_job_remove_worker(struct sim_job *job, uint32_t rank, bool died)
{
	sim_isolate(job->workers[rank].node, died);
	sim_job_end_worker(job, rank);
	for (uint32_t index = 0; index < job->options.shards; index++)
		ps_shard_worker_gone(job->shards[index].shard, rank, died);
	for (uint32_t other = 0; other < capacity(job); other++)
		if (job->workers[other].worker)
			ps_worker_note_loss(job->workers[other].worker, rank, died);
}

void sim_job_destroy(struct sim_job *job)
{
	for (uint32_t rank = 0; rank < capacity(job); rank++)
		sim_job_end_worker(job, rank);
	for (uint32_t index = 0; index < job->options.shards; index++) {
		ps_shard_destroy(job->shards[index].shard);
		job->shards[index].transport->ops->destroy(job->shards[index].transport);
	}
	if (job->shards->direct)
		job->shards->direct->ops->destroy(job->shards->direct);
	sim_destroy(job->sim);
	free(job->workers);
	free(job->shards);
	free(job);
}

static void start_zero_copy(const struct sim_shard *host, struct ps_table *table)
{
	struct til_ps_part values = ps_table_zero_copy_values(table);

	if (!values.bytes)
		return;
	sim_register_memory(host->node, values.data, values.bytes);
	require(!ps_table_start_zero_copy(table, sim_stack(host->node)));
}

uint32_t sim_job_add_table(struct sim_job *job, const struct til_ps_table_options *options, struct ps_table_spec *spec)
{
	struct til_ps_table_options named = *options;

	named.size = sizeof(named);
	named.name = options->name ? options->name : "table";
	require(!ps_spec_from_options(&named, spec));
	for (uint32_t index = 0; index < job->options.shards; index++) {
		struct ps_table *table;

		require(!ps_table_create(job->shards[index].shard, job->table_count, spec, &table));
		if (job->options.shard_node.port.ring_delay_ns)
			start_zero_copy(&job->shards[index], table);
		ps_shard_add_table(job->shards[index].shard, table);
	}
	return job->table_count++;
}

void sim_job_open_table(struct sim_job *job, const struct til_ps_table_options *options, struct til_ps_table **tables)
{
	struct ps_table_spec spec;
	uint32_t id = sim_job_add_table(job, options, &spec);

	for (uint32_t rank = 0; rank < job->options.workers; rank++)
		require(!job->workers[rank].worker ||
		        !ps_worker_table(job->workers[rank].worker, id, &spec, false, &tables[rank]));
}

struct til_ps_request *sim_job_submit(struct til_ps_request *request, int status, const struct til_ps_how *how)
{
	static const struct til_ps_how plain;

	require(!status && !ps_request_submit(request, how ? how : &plain, !how || !how->done));
	return request;
}

static bool has_ended(void *request)
{
	return ps_request_has_ended(request);
}

int sim_job_wait(struct sim_job *job, struct til_ps_request *request, uint64_t limit_ns)
{
	if (!ps_request_has_ended(request) && !sim_run_until(job->sim, has_ended, request, limit_ns))
		return -EAGAIN;
	return ps_request_collect(request);
}

#include "in_memory.h"
#include "protocol/buffer.h"
#include "server/shard.h"
#include "transport/outbox.h"
#include "transport/stack/stack_transport.h"
#include "worker/worker.h"

#include <stdlib.h>
#include <string.h>
#include <tillite/stack.h>

#define BURST 32
#define STEP_NS 1000
#define MOST_STEPS 1000000
#define TIMEOUT_NS UINT64_C(100000000000)

struct host {
	struct til_stack *stack;
	struct ps_transport *transport;
	struct ps_worker *worker; /* NULL at the server. */
	struct til_ps_table *table;
};

struct burst {
	struct til_frame frames[BURST];
	unsigned count;
	_Alignas(64) uint8_t buffers[BURST][(TIL_MAX_FRAME + 63) / 64 * 64];
};

/* The header of one recorded server pass. Its frames follow, each as a 16-bit length and then the bytes. */
struct pass {
	uint64_t now_ns;
	unsigned frames;
};

struct in_memory {
	struct burst to_server, to_workers;
	struct ps_shard *shard;
	struct ps_table_spec spec;
	float *values[2]; /* All 1 and all -1. Batches alternate between them, so that sums stay small. */
	float *results;
	uint64_t now_ns;
	struct in_memory *replayer; /* The second server, which has no workers; or NULL. */
	struct ps_buffer record;    /* The server's input, for the replayer. */
	size_t recorded;
	uint64_t sent_sum; /* The sum of the ICRCs sent, which the replayer must match. */
	uint64_t batch;
	unsigned worker_count;
	struct host hosts[]; /* The server, then the workers. A host's MAC and IP addresses derive from its index. */
};

static struct til_address address_of(unsigned number)
{
	return (struct til_address){{[10] = 0xff, 0xff, 10, 0, (number + 1) >> 8, (number + 1) & 0xff},
	                            TIL_ROCE_UDP_PORT};
}

static void transmit(struct in_memory *job, struct til_stack *stack, struct burst *burst)
{
	for (unsigned i = 0; i < BURST; i++)
		burst->frames[i].data = burst->buffers[i];
	burst->count =
	        til_stack_links_ready(stack) ? til_stack_transmit(stack, 0, burst->frames, BURST, job->now_ns) : 0;
}

/* A function of its own, which callgrind can count by name. */
void in_memory_server_pass(struct in_memory *job);
__attribute__((noinline)) void in_memory_server_pass(struct in_memory *job)
{
	struct host *server = job->hosts;

	til_stack_receive(server->stack, 0, job->to_server.frames, job->to_server.count, job->now_ns);
	til_stack_advance(server->stack, job->now_ns);
	server->transport->ops->poll(server->transport);
	ps_shard_work(job->shard, job->now_ns);
	transmit(job, server->stack, &job->to_workers);
}

static void deliver_to_workers(struct in_memory *job, struct host *current)
{
	struct burst *burst = &job->to_workers;

	for (unsigned first = 0, n; first < burst->count; first += n) {
		const uint8_t *mac = burst->frames[first].data;
		unsigned number = mac[4] << 8 | mac[5];

		for (n = 1; first + n < burst->count && !memcmp(burst->frames[first + n].data, mac, 6);)
			n++;
		til_stack_receive(number <= job->worker_count ? job->hosts[number].stack : current->stack, 0,
		                  burst->frames + first, n, job->now_ns);
	}
}

static void sum_sent(struct in_memory *job)
{
	for (unsigned i = 0; i < job->to_workers.count; i++) {
		const struct til_frame *frame = &job->to_workers.frames[i];
		uint32_t icrc;

		memcpy(&icrc, frame->data + frame->length - sizeof(icrc), sizeof(icrc));
		job->sent_sum += icrc;
	}
}

/* If memory runs out the pass is not recorded, and the replay is then counted as wrong. */
static void record_pass(struct in_memory *job)
{
	const struct burst *burst = &job->to_server;

	if (ps_buffer_reserve(&job->record, job->recorded + sizeof(struct pass) + sizeof(*burst)))
		return;

	char *next = mempcpy((char *)job->record.data + job->recorded, &(struct pass){job->now_ns, burst->count},
	                     sizeof(struct pass));

	for (const struct til_frame *frame = burst->frames; frame < burst->frames + burst->count; frame++)
		next = mempcpy(mempcpy(next, &frame->length, sizeof(frame->length)), frame->data, frame->length);
	job->recorded = next - (char *)job->record.data;
	sum_sent(job);
}

static const char *take(const char *from, void *to, size_t bytes)
{
	memcpy(to, from, bytes);
	return from + bytes;
}

uint64_t in_memory_replay(struct in_memory *job, struct in_memory_totals *totals)
{
	struct in_memory *replayer = job->replayer;
	struct burst *burst = &replayer->to_server;
	uint64_t spent_ns = 0;

	for (const char *next = job->record.data, *end = next + job->recorded; next < end;) {
		struct pass pass;

		next = take(next, &pass, sizeof(pass));
		replayer->now_ns = pass.now_ns;
		for (burst->count = 0; burst->count < pass.frames; burst->count++) {
			struct til_frame *frame = &burst->frames[burst->count];

			frame->data = burst->buffers[burst->count];
			next = take(next, &frame->length, sizeof(frame->length));
			next = take(next, frame->data, frame->length);
		}

		uint64_t began = til_clock_ns();

		in_memory_server_pass(replayer);
		spent_ns += til_clock_ns() - began;
		sum_sent(replayer);
	}
	job->recorded = 0;
	totals->wrong += replayer->sent_sum != job->sent_sum;
	return spent_ns;
}

/* One pass of a worker, and one of the server. Returns whether any frame moved. */
static bool step(struct in_memory *job, struct host *host)
{
	job->now_ns += STEP_NS;
	til_stack_advance(host->stack, job->now_ns);
	host->transport->ops->poll(host->transport);
	ps_worker_work(host->worker, job->now_ns);
	transmit(job, host->stack, &job->to_server);
	in_memory_server_pass(job);
	if (job->replayer)
		record_pass(job);
	deliver_to_workers(job, host);
	return job->to_server.count || job->to_workers.count;
}

static int run_until_idle(struct in_memory *job, struct host *host)
{
	for (unsigned steps = 0; steps < MOST_STEPS; steps++)
		if (!step(job, host) && ps_worker_is_connected(host->worker) && !ps_worker_running(host->worker))
			return 0;
	return til_fail(-ETIMEDOUT, "the job in memory has stalled");
}

static void worker_broke(void *context, const char *why)
{
	ps_worker_fail(((struct host *)context)->worker, why);
}

static void connection_broke(void *context, uint32_t rank, const char *why)
{
	(void)context;
	til_log(TIL_LOG_ERROR, "the shard lost worker %u: %s", rank, why);
}

static int open_end(struct in_memory *job, unsigned number)
{
	struct host *host = &job->hosts[number];
	struct til_stack_options stack = {sizeof(stack), address_of(number), .seed = number + 1};
	struct til_link_options link = {
	        sizeof(link), {2, [4] = number >> 8, number & 0xff}, .mtu = 4200, .prefix_length = 8};
	int status = til_stack_create(&stack, &host->stack);

	if (!status)
		status = til_stack_link_up(host->stack, 0, &link);
	return status ? status
	              : ps_stack_transport_create(host->stack, number ? 1 : job->worker_count, PS_MAX_CREDITS,
	                                          &host->transport);
}

static int open_server(struct in_memory *job)
{
	struct ps_shard_options options = {
	        .count = 1,
	        .worker_count = job->worker_count,
	        .worker_capacity = job->worker_count,
	        .credits = PS_MAX_CREDITS,
	        .numa_node = -1,
	        .slow_ns = TIMEOUT_NS,
	        .message_max = PS_MAX_MESSAGE_BYTES,
	        .broken = connection_broke,
	};
	struct ps_table *table;
	int status = open_end(job, 0);

	if (!status)
		status = ps_shard_create(&options, &job->shard);
	if (!status)
		status = ps_table_create(job->shard, 0, &job->spec, &table);
	if (status)
		return status;
	ps_shard_add_table(job->shard, table);

	struct ps_acceptor acceptor = ps_shard_acceptor(job->shard);

	return ps_stack_transport_listen(job->hosts->transport, ps_service(0, 1), &acceptor);
}

static int open_worker(struct in_memory *job, unsigned rank)
{
	struct host *host = &job->hosts[rank + 1];
	struct ps_worker_options options = {
	        .rank = rank,
	        .worker_count = job->worker_count,
	        .worker_capacity = job->worker_count,
	        .shard_count = 1,
	        .timeout_ns = TIMEOUT_NS,
	        .context = host,
	        .broken = worker_broke,
	};
	int status = open_end(job, rank + 1);
	struct ps_shard_address shard = {host->transport, address_of(0), ps_service(0, 1), .name = "the shard"};

	if (!status)
		status = ps_worker_create(&options, &host->worker);
	if (status)
		return status;
	ps_worker_move_shard(host->worker, 0, &shard);
	status = ps_worker_table(host->worker, 0, &job->spec, false, &host->table);
	if (!status)
		status = ps_worker_connect(host->worker, false, TIMEOUT_NS);
	return status ? status : run_until_idle(job, host);
}

static int create_server(unsigned workers, size_t length, struct in_memory **created)
{
	struct til_ps_table_options table = {sizeof(table), "sums", length, .consistency = TIL_PS_ASYNC};
	size_t size = (sizeof(struct in_memory) + (workers + 1) * sizeof(struct host) + 63) / 64 * 64;
	struct in_memory *job = aligned_alloc(64, size);
	float *memory = calloc((2 + IN_MEMORY_DEPTH) * length, sizeof(float));

	if (!job || !memory) {
		free(job);
		free(memory);
		return til_fail(-ENOMEM, "out of memory");
	}
	memset(job, 0, size);
	job->worker_count = workers;
	job->values[0] = memory;
	job->values[1] = memory + length;
	job->results = memory + 2 * length;
	for (size_t i = 0; i < 2 * length; i++)
		memory[i] = i < length ? 1 : -1;

	int status = ps_spec_from_options(&table, &job->spec);

	if (!status)
		status = open_server(job);
	if (status)
		in_memory_destroy(job);
	else
		*created = job;
	return status;
}

int in_memory_create(unsigned workers, size_t length, bool with_replay, struct in_memory **created)
{
	struct in_memory *job = NULL;
	int status = create_server(workers, length, &job);

	if (!job)
		return status;
	if (with_replay)
		status = create_server(workers, length, &job->replayer);
	for (unsigned rank = 0; !status && rank < workers; rank++)
		status = open_worker(job, rank);
	if (status)
		in_memory_destroy(job);
	else
		*created = job;
	return status;
}

static int start(struct in_memory *job, struct host *host, float *result)
{
	struct til_ps_request *request = ps_request_create(host->worker);

	if (!request)
		return -ENOMEM;

	int status = ps_prepare_dense(request, host->table, TIL_PS_PUSH_PULL, job->values[job->batch % 2], result);

	if (status)
		ps_request_discard(request);
	return status ? status : ps_request_submit(request, &(struct til_ps_how){0}, false);
}

/* An async pull sees its own push and the earlier ones, and perhaps later ones of the same batch. */
static uint64_t count_wrong(const struct in_memory *job, unsigned depth)
{
	size_t length = job->spec.options.length;
	bool down = job->batch % 2;
	uint64_t wrong = 0;

	for (unsigned i = 0; i < depth; i++) {
		float least = down ? 0 : i + 1, most = down ? depth - i - 1 : depth;
		const float *result = job->results + i * length;

		wrong += result[0] < least || result[0] > most ||
		         memcmp(result, result + 1, (length - 1) * sizeof(float));
	}
	return wrong;
}

int in_memory_run(struct in_memory *job, unsigned batches, unsigned depth, struct in_memory_totals *totals)
{
	int status = 0;

	for (; !status && batches--; job->batch++) {
		struct host *host = &job->hosts[1 + job->batch % job->worker_count];

		for (unsigned i = 0; !status && i < depth; i++)
			status = start(job, host, job->results + i * job->spec.options.length);
		if (!status)
			status = run_until_idle(job, host);
		if (!status)
			status = ps_worker_unreported_error(host->worker);
		for (host = job->hosts + 1; host <= job->hosts + job->worker_count; host++)
			if (til_stack_next_deadline(host->stack) <= job->now_ns || til_stack_links_ready(host->stack))
				step(job, host);
		totals->requests += depth;
		totals->wrong += count_wrong(job, depth);
	}
	return status;
}

void in_memory_destroy(struct in_memory *job)
{
	if (job->replayer)
		in_memory_destroy(job->replayer);
	ps_buffer_free(&job->record);
	if (job->shard)
		ps_shard_destroy(job->shard);
	for (struct host *host = job->hosts; host <= job->hosts + job->worker_count; host++) {
		if (host->worker) {
			ps_worker_fail(host->worker, "the job has ended");
			ps_worker_destroy(host->worker);
		}
		if (host->transport)
			host->transport->ops->destroy(host->transport);
		if (host->stack)
			til_stack_destroy(host->stack);
	}
	free(job->values[0]);
	free(job);
}

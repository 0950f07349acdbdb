/* The client of `tillite perf`, which runs a test and times it. */
#include "perf.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
	LARGEST_OF_ALL_SIZES = 8 << 20,
	PING_PONG_DEPTH = 64,
	WARM_UP_OPERATIONS = 16
};

struct run {
	struct endpoint *endpoint;
	struct connection *connection;
	const struct perf_test *test;
	struct til_send_wr wr;
	uint64_t posted;
};

static int post(struct run *run)
{
	bool fetches = run->test->operation == PERF_READ || run->test->operation == PERF_ATOMIC;

	run->posted++;
	return endpoint_post_send(run->endpoint, run->wr, fetches ? run->connection->in : run->connection->out,
	                          run->test->size);
}

static int exchange_sends(struct run *run)
{
	int error = post(run);

	if (!error)
		error = endpoint_await(run->endpoint, 0, run->posted);
	return error ? error : endpoint_post_recv(run->endpoint, run->connection->in, run->test->size);
}

/* As in perftest, each end watches the last byte. */
static int exchange_writes(struct run *run)
{
	uint8_t mark = (uint8_t)(run->posted + 1);
	uint32_t last = run->test->size - 1;

	run->connection->out[last] = mark;

	int error = post(run);

	while (!error && run->connection->in[last] != mark)
		error = endpoint_poll(run->endpoint);
	return error;
}

static int round_trip(struct run *run)
{
	if (run->test->operation == PERF_SEND)
		return exchange_sends(run);
	if (run->test->operation == PERF_WRITE)
		return exchange_writes(run);

	int error = post(run);

	return error ? error : endpoint_await(run->endpoint, run->posted, 0);
}

static int measure_latency(struct run *run, uint32_t count, uint64_t *times_ns)
{
	int error = 0;

	times_ns[0] = til_clock_ns();
	for (uint64_t i = 1; i <= count && !error; i++) {
		error = round_trip(run);
		times_ns[i] = til_clock_ns();
	}
	return error;
}

static int measure_bandwidth(struct run *run, uint32_t count, uint64_t *times_ns)
{
	const uint64_t first = run->posted;
	uint64_t done = 0;
	int error = 0;

	times_ns[0] = til_clock_ns();
	while (!error && done < count) {
		while (!error && run->posted - first < count && run->posted - first - done < run->test->depth)
			error = post(run);
		if (!error)
			error = endpoint_await(run->endpoint, first + done + 1, 0);
		for (uint64_t now_ns = til_clock_ns(); done < run->connection->sends_done - first;)
			times_ns[++done] = now_ns;
	}
	return error;
}

/* Check the test's effect, by comparing the server's memory with what it should now hold. */
static int check_result(struct run *run)
{
	struct connection *connection = run->connection;
	uint32_t size = run->test->size;
	struct til_send_wr read = run->wr;
	int error = 0;

	read.opcode = TIL_WR_RDMA_READ;
	read.flags = TIL_SEND_SIGNALED;
	if (run->test->operation != PERF_READ) {
		memset(connection->in, 0, size);
		error = endpoint_post_send(run->endpoint, read, connection->in, size);
		if (!error)
			error = endpoint_await(run->endpoint, connection->sends_done + 1, 0);
	}
	if (run->test->operation == PERF_ATOMIC)
		memcpy(connection->out, &run->posted, sizeof(run->posted));
	if (!error && memcmp(connection->in, connection->out, size) != 0)
		return til_fail(-EIO, "wrong data after %llu operations of %u bytes", (unsigned long long)run->posted,
		                size);
	return error;
}

static int start(struct run *run, const struct perf_arguments *arguments, bool last)
{
	static const enum til_wr_opcode opcodes[PERF_OPERATIONS] = {TIL_WR_SEND, TIL_WR_RDMA_WRITE, TIL_WR_RDMA_READ,
	                                                            TIL_WR_ATOMIC_FETCH_AND_ADD};
	const struct perf_test *test = run->test;
	struct connection *connection = run->connection;
	uint32_t depth = test->latency ? PING_PONG_DEPTH : test->depth;
	int error = endpoint_prepare(run->endpoint, test->size, depth);

	if (error)
		return error;
	for (size_t i = 0; i < test->size; i++)
		connection->out[i] = perf_pattern(i);

	struct perf_region region = {htobe64((uintptr_t)connection->in), htobe32(connection->mr->rkey)};
	struct perf_request request = {
	        htobe32(PERF_MAGIC), test->operation, test->latency, last, htobe32(test->size), htobe32(depth), region,
	};
	struct til_cm_options options = {
	        .size = sizeof(options),
	        .private_data = &request,
	        .private_length = sizeof(request),
	        .path_mtu = arguments->path_mtu,
	};

	error = endpoint_post_recv(run->endpoint, connection->in, test->size);
	if (!error)
		error = endpoint_connect(run->endpoint, arguments->peer, arguments->service, &options);
	memcpy(&region, connection->private_data, sizeof(region));
	run->wr = (struct til_send_wr){
	        .opcode = opcodes[test->operation],
	        .flags = test->latency && test->operation <= PERF_WRITE ? 0 : TIL_SEND_SIGNALED,
	        .remote_address = be64toh(region.address),
	        .rkey = be32toh(region.rkey),
	        .atomic.compare_add = 1,
	};
	return error;
}

static int measure(struct run *run, uint64_t *times_ns)
{
	int (*method)(struct run *, uint32_t, uint64_t *) = run->test->latency ? measure_latency : measure_bandwidth;
	uint32_t count = run->test->count;
	int error = method(run, count < WARM_UP_OPERATIONS ? count : WARM_UP_OPERATIONS, times_ns);

	if (!error)
		error = method(run, count, times_ns);
	return error ? error : check_result(run);
}

int perf_run_client(struct endpoint *endpoint, const struct perf_arguments *arguments)
{
	struct perf_test test = arguments->test;
	size_t bytes = ((size_t)test.count + 1) * sizeof(uint64_t);
	uint64_t *times_ns = malloc(bytes);
	int error = 0;

	if (!times_ns)
		return til_fail(-ENOMEM, "out of memory for %u samples; use a smaller --count", test.count);
	memset(times_ns, 0xff, bytes); /* No page fault while timing. */
	if (arguments->all_sizes)
		test.size = 2;
	for (bool first = true, last = false; !error && !last; first = false, test.size *= 2) {
		struct run run = {.endpoint = endpoint, .connection = &endpoint->connection, .test = &test};

		last = !arguments->all_sizes || test.size == LARGEST_OF_ALL_SIZES;
		error = start(&run, arguments, last);
		if (!error && first)
			report_heading(arguments, endpoint);
		if (!error && !(error = measure(&run, times_ns))) {
			report_row(&test, times_ns);
			endpoint_disconnect(endpoint);
		}
	}
	free(times_ns);
	return error;
}

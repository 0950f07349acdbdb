/* The server of `tillite perf`. The client's connection request names the test. */
#include "perf.h"

#include <endian.h>
#include <errno.h>
#include <string.h>

/* Extra receives, so that a burst of SENDs finds some posted before those of the previous burst are reposted. */
enum {
	SPARE_RECEIVES = 128
};

static bool read_request(const struct perf_request *request, struct perf_test *test)
{
	*test = (struct perf_test){
	        .operation = request->operation,
	        .latency = request->latency,
	        .size = be32toh(request->size),
	        .depth = be32toh(request->depth),
	};
	return be32toh(request->magic) == PERF_MAGIC && request->operation < PERF_OPERATIONS && test->size >= 1 &&
	       test->size <= TIL_MAX_MESSAGE && test->depth >= 1 && test->depth <= PERF_MAX_DEPTH;
}

static int accept_test(struct endpoint *endpoint, const struct perf_test *test, uint32_t path_mtu)
{
	struct connection *connection = &endpoint->connection;
	uint32_t depth = test->depth + SPARE_RECEIVES;
	int error = endpoint_prepare(endpoint, test->size, depth);

	for (uint32_t i = 0; !error && test->operation == PERF_SEND && i < depth; i++)
		error = endpoint_post_recv(endpoint, connection->in, test->size);
	if (error)
		return error;
	for (size_t i = 0; test->operation == PERF_READ && i < test->size; i++)
		connection->in[i] = perf_pattern(i);

	struct perf_region region = {htobe64((uintptr_t)connection->in), htobe32(connection->mr->rkey)};
	struct til_cm_options options = {.size = sizeof(options),
	                                 .private_data = &region,
	                                 .private_length = sizeof(region),
	                                 .path_mtu = path_mtu};

	return til_cm_accept(connection->id, connection->qp, &options);
}

static int answer_sends(struct endpoint *endpoint, const struct perf_test *test)
{
	struct connection *connection = &endpoint->connection;
	int error = 0;

	for (uint64_t next = 1; !error && !(error = endpoint_await(endpoint, 0, next)); next++) {
		if (test->latency)
			error = endpoint_post_send(endpoint, (struct til_send_wr){.opcode = TIL_WR_SEND},
			                           connection->out, test->size);
		if (!error)
			error = endpoint_post_recv(endpoint, connection->in, test->size);
	}
	return error;
}

static int answer_writes(struct endpoint *endpoint, const struct perf_test *test, const struct perf_region *client)
{
	const struct til_send_wr write = {
	        .opcode = TIL_WR_RDMA_WRITE, .remote_address = be64toh(client->address), .rkey = be32toh(client->rkey)};
	struct connection *connection = &endpoint->connection;
	uint32_t last = test->size - 1;
	int error = 0;

	while (!error && !(error = endpoint_poll(endpoint))) {
		if (connection->in[last] != connection->out[last]) {
			connection->out[last] = connection->in[last];
			error = endpoint_post_send(endpoint, write, connection->out, test->size);
		}
	}
	return error;
}

static int serve(struct endpoint *endpoint, const struct perf_test *test, const struct perf_region *client)
{
	int error = 0;

	if (test->operation == PERF_SEND)
		error = answer_sends(endpoint, test);
	else if (test->operation == PERF_WRITE && test->latency)
		error = answer_writes(endpoint, test, client);
	while (!error)
		error = endpoint_poll(endpoint);
	return endpoint->connection.orderly ? 0 : error;
}

int perf_run_server(struct endpoint *endpoint, const struct perf_arguments *arguments)
{
	int error = endpoint_listen(endpoint, arguments->service);

	for (bool last = false; !error && !last && !(error = endpoint_await_request(endpoint));) {
		struct perf_request request;
		struct perf_test test;
		char peer[TIL_ADDRESS_TEXT_MAX];

		memcpy(&request, endpoint->connection.private_data, sizeof(request));
		if (read_request(&request, &test)) {
			last = request.last;
			error = accept_test(endpoint, &test, arguments->path_mtu);
			if (!error)
				error = serve(endpoint, &test, &request.region);
		} else {
			til_log(TIL_LOG_WARNING,
			        "refused %s, which is not running `tillite perf`; for rping, listen with `tillite perf "
			        "rping`",
			        til_address_format(&endpoint->connection.peer, peer));
		}
		if (!error)
			endpoint_disconnect(endpoint);
	}
	return error;
}
